import pickle
import tracemalloc

import numpy as np
import pytest
import reference
from helpers import W, awkward_rows, byte_swapped, make_table, spread, unaligned
from reference import BF16, INT_BITS, KINDS

import pyembed as pe


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_minmax_gives_the_defined_bytes(isa, rng, fmt, layout):
    for dim in [*range(1, 67), 127, 384, 4099]:
        matrix = awkward_rows(rng, dim, 1.5 if fmt == "fp8" else 3)
        table = pe.quantize(matrix, fmt, layout=layout, method="minmax", exponent_bias=7)
        np.testing.assert_array_equal(table.packed, reference.encode(matrix, fmt, layout))
        assert (table.shape, table.format, table.layout) == (matrix.shape, fmt, layout)


@pytest.mark.parametrize(
    ("fmt", "layout", "stored"),
    [
        ("int8", "torch", "005580ff c1c0403c 000080bf"),
        ("int8", "tbe", "0622 00bc 005580ff"),
        ("int4", "torch", "50f8 6632 00bc"),
        ("int4", "tbe", "6632 00bc 50f8"),
        ("int2", "torch", "e4 003c 00bc"),
    ],
)
def test_known_bytes(isa, fmt, layout, stored):
    table = pe.quantize([[-1, 0, 0.5, 2]], fmt, layout=layout, method="minmax")
    assert table.packed.tobytes() == bytes.fromhex(stored)


@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize(
    "change",
    [
        *(unaligned, spread, byte_swapped, np.asfortranarray),
        *(lambda x, dtype=dtype: x.astype(dtype) for dtype in ["f2", "f8", BF16]),
    ],
)
def test_matrices_as_users_have_them(isa, rng, change, method):
    matrix = change(rng.standard_normal((33, 37), "f4"))
    clean = np.ascontiguousarray(matrix, np.float32)
    np.testing.assert_array_equal(
        pe.quantize(matrix, "int4", method=method).packed,
        pe.quantize(clean, "int4", method=method).packed,
    )


@pytest.mark.parametrize(
    ("bits", "bias"), [(4, 7), (4, 15), (5, 15), (5, 31), (1, 0), (3, 119), (7, 63)]
)
def test_fp8_variants(isa, bits, bias):
    options = {"exponent_bits": bits, "exponent_bias": bias}
    values = reference.fp8_values(bits, bias)
    every_code = pe.Table.from_packed(np.arange(256, dtype=np.uint8)[None], "fp8", **options)
    assert every_code.dequantize().tobytes() == values.astype("f4").tobytes()
    ties = ((values[:127] + values[1:128]) / 2).astype("f4")
    matrix = np.hstack([values, ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)])[None]
    np.testing.assert_array_equal(
        pe.quantize(matrix, "fp8", **options).packed, reference.encode_fp8(matrix, bits, bias)
    )


def row_errors(table, matrix):
    return ((table.dequantize().astype("f8") - matrix) ** 2).sum(1)


@pytest.mark.parametrize("fmt", INT_BITS)
@pytest.mark.parametrize("layout", ["torch", "tbe"])
def test_mse_is_never_worse_and_is_the_same_on_every_isa(isa, rng, fmt, layout):
    for dim in [1, 2, 5, 64, 4200]:
        matrix = awkward_rows(rng, dim)
        table = pe.quantize(matrix, fmt, layout=layout, method="mse")
        plain = pe.quantize(matrix, fmt, layout=layout)
        assert (row_errors(table, matrix) <= row_errors(plain, matrix)).all()
        with pe.use_isa(pe.available_isas()[0]):
            best = pe.quantize(matrix, fmt, layout=layout, method="mse")
        np.testing.assert_array_equal(table.packed, best.packed)


@pytest.mark.parametrize(("fmt", "limit"), [("int4", 0.1), ("int2", 0.345)])
def test_mse_nears_the_best_uniform_grid_for_gaussian_rows(rng, fmt, limit):
    matrix = rng.standard_normal((500, 256), "f4")
    error = row_errors(pe.quantize(matrix, fmt, method="mse"), matrix).sum()
    assert np.sqrt(error) < limit * np.linalg.norm(matrix)


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_name_their_row(isa, fmt, layout, bad):
    for dim, column in [(3, 2), (40, 0), (40, 17), (40, 39)]:
        matrix = np.ones((50, dim), "f4")
        matrix[[37, 44], column] = bad
        with pytest.raises(ValueError, match=f"row 37 .* column {column}"):
            pe.quantize(matrix, fmt, layout=layout)


@pytest.mark.parametrize(
    ("fmt", "layout", "row"),
    [
        ("int4", "torch", [-7e4, 0, 1, 7e4]),
        ("int2", "tbe", [0, 1e6]),
        ("int8", "tbe", [-7e4, 0]),
        ("int8", "torch", [-3e38, 3e38]),
        ("fp16", "torch", [7e4]),
        ("bf16", "torch", [3.4e38]),
        ("fp8", "torch", [-7e4]),
        ("fp32", "torch", [1e300]),
    ],
)
def test_values_too_large_name_their_row(isa, fmt, layout, row):
    with pytest.raises(ValueError, match=r"row 1 .* too large"):
        pe.quantize([[0] * len(row), row], fmt, layout=layout)


def test_threads_agree_on_the_bytes_and_on_the_first_bad_row(rng):
    matrix = rng.standard_normal((9001, 64), "f4")
    pe.set_num_threads(1)
    alone = pe.quantize(matrix, "int4", method="mse").packed
    pe.set_num_threads(5)
    np.testing.assert_array_equal(pe.quantize(matrix, "int4", method="mse").packed, alone)
    matrix[4000:, 5] = np.nan
    with pytest.raises(ValueError, match="row 4000 "):
        pe.quantize(matrix, "int4", method="mse")


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_tables_decode_take_and_pickle(isa, rng, fmt, layout):
    table = make_table(rng, fmt, 21, layout)
    values = reference.decode(table).astype("f4")
    np.testing.assert_array_equal(table.dequantize(), values)
    np.testing.assert_array_equal(table.take([7, 7, 0]).packed, table.packed[[7, 7, 0]])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(table)).dequantize(), values)


def test_from_packed_shares_strided_and_padded_rows():
    packed = pe.quantize(W, "int4", layout="tbe").packed
    padded = np.pad(packed, [(0, 0), (0, 8)], constant_values=255)
    table = pe.Table.from_packed(padded[::2], "int4", dim=8, layout="tbe")
    assert np.shares_memory(table.packed, padded)
    assert (table.shape, table.nbytes) == ((2, 8), 32)
    assert table.dequantize()[:, 0].tolist() == [1, 100]


def test_tables_are_immutable_and_may_be_empty():
    table = pe.quantize(W[:0], "int2")
    assert table.dequantize().shape == (0, 8)
    with pytest.raises(AttributeError):
        table.format = "int4"


ROWS = np.zeros((2, 10), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pe.quantize(W, "int3"), ValueError, "format must be one of"),
        (lambda: pe.quantize(W, "int4", layout="x"), ValueError, "layout must be one of"),
        (lambda: pe.quantize(W, "int4", method="x"), ValueError, "method must be one of"),
        (lambda: pe.quantize(W[0], "int4"), ValueError, "2 dimensions"),
        (lambda: pe.quantize(ROWS, "int4"), TypeError, "from_packed"),
        (lambda: pe.quantize(W, "int4", exponent_bits=5), ValueError, "apply to 'fp8'"),
        (lambda: pe.quantize(W, "fp8", exponent_bits=8), ValueError, "exponent_bits"),
        (lambda: pe.quantize(W, "fp8", exponent_bias=200), ValueError, "exponent_bias"),
        (lambda: pe.Table.from_packed(W, "int4"), TypeError, "uint8"),
        (lambda: pe.Table.from_packed(ROWS, "fp32"), ValueError, "10 bytes long"),
        (lambda: pe.Table.from_packed(ROWS[:, :4], "int4"), ValueError, "4 bytes long"),
        (lambda: pe.Table.from_packed(ROWS, "int4", dim=8), ValueError, "take 8"),
        (lambda: pe.Table.from_packed(ROWS, "int4", dim=13, layout="tbe"), ValueError, "take 11"),
        (lambda: pe.Table.from_packed(ROWS[:, ::2], "int4"), ValueError, "ascontiguousarray"),
        (lambda: pe.quantize(W, "int4").take([4]), IndexError, r"indices\[0\] = 4"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("source", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("target", ["fp32", "fp8", "int2"])
def test_a_table_is_requantised_as_its_values_would_be(rng, source, target):
    table = pe.quantize(rng.standard_normal((9, 37)), source, layout="tbe")[::-2]
    expected = pe.quantize(table.dequantize(), target, method="mse")
    assert np.array_equal(pe.quantize(table, target, method="mse").packed, expected.packed)
    assert pe.quantize(table[:0], target).shape == (0, 37)


def test_requantising_makes_no_float_copy_and_names_a_bad_row():
    values = np.zeros((40_000, 256), np.float16)
    values[-2, 5] = np.inf
    table = pe.Table.from_packed(values.view(np.uint8), "fp16")
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"row 39998 .* holds inf in column 5"):
        pe.quantize(table, "int2")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.size * 4 / 3


def test_a_slice_of_a_table_is_a_view(rng):
    table = pe.quantize(rng.standard_normal((9, 5)), "int4")
    part = table[2:-1]
    assert part.shape == (6, 5) and np.shares_memory(part.packed, table.packed)
    assert np.array_equal(pe.embedding_bag([[0, 5]], part), pe.embedding_bag([[2, 7]], table))
    with pytest.raises(IndexError, match="6 rows"):
        pe.embedding([6], part)
    with pytest.raises(TypeError, match="slice of rows"):
        table[0]
