"""What `quantize` does unless told otherwise, and what a table remembers of it."""

import copy
import pickle

import numpy as np
import pytest
import reference

import pyembed as pe
from pyembed._table.encoding import fit_exponent_bias
from pyembed._table.formats import row_format

INTEGER_KINDS = [("int8", "torch"), ("int8", "tbe"), ("int4", "torch"), ("int2", "tbe")]


def errors_of(table, matrix):
    """Of each row, as a share of the error that zeros would have."""
    values = matrix.astype(np.float32).astype(np.float64)
    lengths = np.linalg.norm(values, axis=1)
    return np.linalg.norm(table.dequantize() - values, axis=1) / np.where(lengths, lengths, 1)


def hard_rows(rng, dim):
    sizes = 10.0 ** rng.uniform(-44, 3, (150, 1))
    sizes[:60] = 10.0 ** rng.uniform(-9, -4, (60, 1))
    matrix = rng.standard_normal((150, dim))
    matrix[::3] *= 0.001  # but for two outliers
    matrix[::3, [0, -1]] = -1, 1
    matrix[1::9] += 5
    return (matrix * sizes).astype(np.float32)


@pytest.mark.parametrize("method", ["auto", "mse"])
@pytest.mark.parametrize(("fmt", "layout"), INTEGER_KINDS)
def test_no_row_is_worse_than_zeros_or_than_the_peers(isa, rng, fmt, layout, method):
    for dim in [1, 2, 7, 64, 700, 4100]:
        matrix = hard_rows(rng, dim)
        table = pe.quantize(matrix, fmt, layout=layout, method=method)
        peers = pe.quantize(matrix, fmt, layout=layout, method="minmax")
        np.testing.assert_array_equal(peers.packed, reference.encode(matrix, fmt, layout))
        assert (errors_of(table, matrix) <= np.minimum(errors_of(peers, matrix) * 1.001, 1)).all()
        with pe.use_isa("scalar"):  # in other groups of rows, too
            other = pe.quantize(matrix[3:], fmt, layout=layout, method=method)
        np.testing.assert_array_equal(table.packed[3:], other.packed)


@pytest.mark.parametrize(
    ("fmt", "layout", "sigma", "most"),
    [
        ("int8", "torch", 1e-8, 0.01),
        ("int8", "torch", 1e-20, 0.01),
        ("int8", "torch", 1e-34, 0.01),
        ("int8", "tbe", 2e-6, 0.02),
        ("int4", "torch", 5e-8, 0.5),
        ("int4", "tbe", 5e-7, 0.15),
    ],
)
def test_faint_rows_keep_what_the_format_can_hold(isa, rng, fmt, layout, sigma, most):
    matrix = rng.normal(0, sigma, (100, 64))
    assert errors_of(pe.quantize(matrix, fmt, layout=layout), matrix).max() < most


@pytest.mark.parametrize(("fmt", "layout"), INTEGER_KINDS)
def test_the_default_is_mse_at_two_bits_and_otherwise_minmax(isa, rng, fmt, layout):
    matrix = rng.normal(0, 0.02, (50, 1000))
    matrix[:2] = [[0], [0.3]]
    told = pe.quantize(matrix, fmt, layout=layout, method="mse" if fmt == "int2" else "minmax")
    np.testing.assert_array_equal(pe.quantize(matrix, fmt, layout=layout).packed, told.packed)


@pytest.mark.parametrize("bits", [3, 4, 5])
@pytest.mark.parametrize("sigma", [1e-30, 1e-8, 1e-4, 3e-3, 0.1, 1, 50])
def test_fp8_takes_its_bias_from_the_values(isa, rng, sigma, bits):
    matrix = rng.normal(0, sigma, (200, 64))
    matrix[5] = 0
    table = pe.quantize(matrix, "fp8", exponent_bits=bits)
    assert errors_of(table, matrix).max() < 0.65 * 2.0 ** (bits - 8) * 1.5
    told = pe.quantize(matrix, "fp8", exponent_bits=bits, exponent_bias=table.exponent_bias)
    np.testing.assert_array_equal(table.packed, told.packed)
    fitted = fit_exponent_bias(row_format("fp8", "torch", bits, 7), np.split(matrix, 4))
    assert fitted.exponent_bias == table.exponent_bias


def test_fp8_leaves_the_usual_bias_only_for_cause(isa, rng):
    def bias_for(rows, **options):
        return pe.quantize(np.float32(rows), "fp8", **options).exponent_bias

    assert bias_for(rng.standard_normal((50, 64))) == bias_for([[0]]) == bias_for([[495]]) == 7
    assert bias_for(np.zeros((0, 3))) == bias_for([[1e-4]], exponent_bias=7) == 7
    assert bias_for([[496], [1e-9]]) == 6
    assert bias_for([[1], [1e-4]]) == 15  # a faint row counts, beside a strong one
    assert bias_for([[1e-44]]) == 119
    for rows, cause in [([[1], [1e6]], "too large for fp8"), ([[1e-4], [np.nan]], "holds nan")]:
        with pytest.raises(ValueError, match=f"row 1 .* {cause}"):
            bias_for(rows)


@pytest.mark.parametrize(("fmt", "method"), [("int4", "mse"), ("int2", "minmax"), ("int2", "auto")])
def test_an_update_is_encoded_as_its_table_was(rng, tmp_path, fmt, method):
    matrix = rng.standard_normal((6, 40))
    table = pe.quantize(matrix, fmt, method=method)
    pe.save(tmp_path / "table", {"t": table})
    for each in [
        table,
        table[:6],
        table.take(range(6)),
        pe.TableBatch([table]).take(np.arange(6), [0, 6]),
        pe.load(tmp_path / "table")["t"],
        copy.deepcopy(table),
        pickle.loads(pickle.dumps(pe.LiveTable(table))),
        pickle.loads(pickle.dumps(pe.LiveTable(table)[:6])),
        pe.Table.from_packed(table.packed, fmt, method=method),
    ]:
        live = pe.LiveTable(each)
        assert each.method == live.method == method
        live.update(range(6), matrix[::-1])
        live.append(matrix[0])
        np.testing.assert_array_equal(live.packed, table.packed[[5, 4, 3, 2, 1, 0, 0]])


@pytest.mark.parametrize(("fmt", "padded"), [("int8", 16), ("int4", 16), ("fp16", 32), ("fp8", 12)])
def test_rows_that_may_be_padded_need_their_width(rng, fmt, padded):
    table = pe.quantize(rng.standard_normal((3, 8)), fmt, layout="tbe")
    rows = np.pad(table.packed, [(0, 0), (0, padded - table.packed.shape[1])])
    with pytest.raises(ValueError, match=r"dim is required.*padding"):
        pe.Table.from_packed(rows, fmt, layout="tbe")
    np.testing.assert_array_equal(pe.Table.from_packed(rows, fmt, layout="tbe", dim=8), table)
    assert pe.Table.from_packed(rows[:, :10], fmt, layout="tbe").packed.shape == (3, 10)


def test_numpy_reads_a_tables_values(rng):
    table = pe.quantize(rng.standard_normal((5, 9)), "int4")
    for each in [table, pe.LiveTable(table)]:
        np.testing.assert_array_equal(np.asarray(each), table.dequantize(), strict=True)
    assert np.array(table, np.float64).dtype == np.float64
    np.testing.assert_array_equal(pe.score(table, table), pe.score(table.dequantize(), table))
    with pytest.raises(ValueError, match="decoded into a copy"):
        table.__array__(copy=False)
    with pytest.raises(TypeError, match="must hold integers"):
        pe.embedding(table, table)


@pytest.mark.parametrize("bias", [0, 6, 7, 8, 40, 119])
def test_every_op_reads_fp8_of_any_bias(isa, bias):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    usual = pe.Table.from_packed(codes, "fp8").dequantize()
    table, values = (
        pe.Table.from_packed(codes, "fp8", exponent_bias=bias),
        usual * 2.0 ** (7 - bias),
    )
    np.testing.assert_array_equal(table, values)
    np.testing.assert_array_equal(pe.score(np.eye(32), table), values.T)
    for mode, pool in [("sum", np.sum), ("max", np.max)]:
        pooled = pe.embedding_bag([[0, 1, 6]], table, mode=mode)
        np.testing.assert_array_equal(pooled[0], pool(values[[0, 1, 6]], 0))
