"""Valid calls are bent out of shape. Each must give the oracle's answer or a clear error.

FUZZ_EXAMPLES sets the number of cases for each test.
"""

import functools

import numpy as np
import pytest
import reference
from fuzzing import BENDS, attempt, cases, fuzz, ints, poke, random_table
from helpers import make_bags, make_table
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from reference import KINDS, offsets_of

import pyembed as pe
from pyembed._files.table_file import open_tables


def assert_offsets(offsets, count):
    assert offsets.ndim == 1 and offsets[0] == 0 and offsets[-1] == count
    assert (offsets[1:] >= offsets[:-1]).all()


def as_table(value):
    return value if isinstance(value, pe.Table) else np.asarray(value)


def as_weights(value):
    return None if value is None else np.asarray(value).astype("f8").ravel()


@fuzz
@cases
def test_embedding_bag(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    ids, offsets = make_bags(rng, 8, rng.integers(0, 7, 4), rng.choice(["i4", "i8"]))
    mode = str(rng.choice(["sum", "mean", "max"]))
    weights = None if mode == "max" else rng.random(len(ids), "f4")
    given = {"input": ids, "weight": random_table(rng), "offsets": offsets, "mode": mode}
    given |= {"per_sample_weights": weights, "include_last_offset": True, "padding_idx": 2}
    result, a = attempt(pe.embedding_bag, given, bends, isa, out)
    if result is not None:
        ids, table = ints(a["input"]), as_table(a["weight"])
        if ids.ndim == 2:
            offsets = np.arange(len(ids) + 1) * ids.shape[1]
        else:
            offsets = (
                ints(a["offsets"])
                if a["include_last_offset"]
                else np.append(ints(a["offsets"]), ids.size)
            )
        assert_offsets(offsets, ids.size)
        assert (ids >= 0).all()
        mode = a["mode"] or "mean"
        assert a["mode"] or a["per_sample_weights"] is None
        padding = None if a["padding_idx"] is None else a["padding_idx"] % len(table)
        reference.assert_pooled(
            result, table, ids.ravel(), offsets, mode, as_weights(a["per_sample_weights"]), padding
        )


@fuzz
@cases
def test_embedding(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    given = {"input": rng.integers(0, 8, (3, 4)), "weight": random_table(rng)}
    result, a = attempt(pe.embedding, given, bends, isa, out)
    if result is not None:
        ids = ints(a["input"])
        assert (ids >= 0).all()
        expected = reference.decode(as_table(a["weight"]))[ids]
        np.testing.assert_allclose(
            result.astype("f8"), expected, rtol=2**-8 if result.itemsize == 2 else 2**-24, atol=1e-7
        )


@fuzz
@cases
def test_table_batch(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    ids, offsets = make_bags(rng, 8, rng.integers(0, 7, 6))

    def look_up(tables, feature_table_map, index_remapping, indices, **rest):
        options = {"feature_table_map": feature_table_map, "index_remapping": [index_remapping]}
        return pe.TableBatch([tables], pooling="mean", on_missing="prune", **options)(
            indices, **rest
        )

    given = {"tables": random_table(rng), "feature_table_map": np.zeros(2, int), "indices": ids}
    given |= {"index_remapping": rng.integers(-1, 8, 8), "offsets": offsets}
    result, a = attempt(
        look_up, given | {"per_sample_weights": rng.random(len(ids))}, bends, isa, out
    )
    if result is not None:
        ids, offsets, table = ints(a["indices"]), ints(a["offsets"]), as_table(a["tables"])
        assert_offsets(offsets, len(ids))
        assert (ids >= -1).all()
        if a["index_remapping"] is not None:
            ids = np.append(ints(a["index_remapping"]), -1)[ids]
        count = 1 if a["feature_table_map"] is None else len(a["feature_table_map"])
        stacked = np.vstack(np.hsplit(result, count))
        reference.assert_pooled(
            stacked, table, ids, offsets, "mean", as_weights(a["per_sample_weights"])
        )


@fuzz
@cases
def test_quantize_and_from_packed(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    fmt, layout = KINDS[rng.integers(len(KINDS))]
    matrix = rng.standard_normal((3, rng.integers(1, 40)), "f4")
    as_peers = functools.partial(pe.quantize, method="minmax", exponent_bias=7)
    table, a = attempt(as_peers, {"matrix": matrix, "format": fmt, "layout": layout}, bends, isa)
    if table is not None:
        assert_array_equal(
            table.packed, reference.encode(np.array(a["matrix"], order="C"), fmt, layout)
        )
    given = {"rows": reference.encode(matrix, fmt, layout), "dim": matrix.shape[1], "format": fmt}
    table, _ = attempt(pe.Table.from_packed, given | {"layout": layout}, bends, isa)
    if table is not None:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                table.dequantize(), reference.decode(table).astype("f4"), 2**-23
            )


@fuzz
@cases
def test_reordering(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    shared, candidates = bool(rng.integers(2)), rng.integers(0, 6, 3)
    lengths = rng.integers(0, 4, 2 * (3 if shared else candidates.sum()))
    values = rng.integers(0, 99, lengths.sum())
    moved_lengths, _ = reference.reorder(lengths, values, candidates, [shared] * 2)

    def expect(lengths, values, candidates, shared):
        assert (lengths >= 0).all() and (candidates >= 0).all() and lengths.sum() == len(values)
        each = len(candidates) if shared else sum(candidates.tolist())
        return reference.reorder(
            lengths, values, candidates, [shared] * (len(lengths) // max(each, 1))
        )

    given = {"cat_ad_offsets": offsets_of(lengths).astype("i4"), "cat_ad_indices": values}
    given |= {"reordered_cat_ad_offsets": offsets_of(moved_lengths).astype("i4")}
    given |= {"batch_offsets": offsets_of(candidates), "broadcast_indices": shared}
    given |= {"num_ads_in_batch": None, "num_indices_after_broadcast": None}
    result, a = attempt(pe.reorder_batched_ad_indices, given, bends, isa, out)
    if result is not None:
        source, target, requests = (ints(a[name]) for name in given if name.endswith("offsets"))
        due = expect(
            np.diff(source),
            np.asarray(a["cat_ad_indices"]),
            np.diff(requests),
            a["broadcast_indices"],
        )
        assert_array_equal(target, offsets_of(due[0]))
        assert_array_equal(result, due[1])
    if not any(BENDS[bend] is poke for _, bend, _ in bends):  # billions of candidates are valid
        given = {
            "lengths": lengths,
            "values": values,
            "candidates": candidates,
            "broadcast": shared,
        }
        result, a = attempt(pe.reorder_requests, given, bends, isa)
        if result is not None and not np.iterable(a["broadcast"]):
            due = expect(
                ints(a["lengths"]), np.asarray(a["values"]), ints(a["candidates"]), a["broadcast"]
            )
            assert_array_equal(result[0], due[1])
            assert_array_equal(result[1], offsets_of(due[0]))


@fuzz
@cases
def test_reordering_lengths_pieces_and_rows(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    lengths, requests = rng.integers(0, 3, 6), np.array([0, 2, 3])
    given = {"cat_ad_lengths": lengths, "batch_offsets": requests, "num_ads_in_batch": 3}
    result, a = attempt(pe.reorder_batched_ad_lengths, given, bends, isa, out)
    if result is not None:
        items, candidates = np.asarray(a["cat_ad_lengths"]), np.diff(ints(a["batch_offsets"]))
        flags = [False] * (len(items) // max(candidates.sum(), 1))
        assert_array_equal(result, reference.reorder([1] * len(items), items, candidates, flags)[1])
    rows, source = rng.random((lengths.sum(), 3)), offsets_of(lengths)
    target = offsets_of(reference.reorder(lengths, rows, [2, 1], [False] * 2)[0])

    def cat(cat_ad_indices, **rest):
        return pe.cat_reorder_batched_ad_indices(
            cat_ad_indices=[cat_ad_indices, rows[source[4] :]], **rest
        )

    for function, names, first in [
        (
            pe.reorder_batched_sequence_embeddings,
            ["cat_sequence_embeddings", "cat_sequence_embeddings_offsets"],
            rows,
        ),
        (cat, ["cat_ad_indices", "cat_ad_offsets"], rows[: source[4]]),
    ]:
        given = {
            names[0]: first,
            names[1]: source,
            f"reordered_{names[1]}": target,
            "batch_offsets": requests,
        }
        result, a = attempt(function, given, bends, isa, out)
        if result is not None and result.size:
            pieces = [np.asarray(a[names[0]]), rows[len(first) :]]
            values = np.concatenate([piece for piece in pieces if len(piece)])
            sizes, candidates = np.diff(ints(a[names[1]])), np.diff(ints(a["batch_offsets"]))
            flags = [False] * (len(sizes) // candidates.sum())
            assert_array_equal(result, reference.reorder(sizes, values, candidates, flags)[1])


@fuzz
@cases
def test_jagged_helpers(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 4, 6).astype("i4")
    values, offsets = rng.integers(0, 99, lengths.sum()), offsets_of(lengths)
    result, a = attempt(pe.lengths_to_offsets, {"lengths": lengths}, bends, isa, out)
    if result is not None:
        assert_offsets(result, ints(a["lengths"]).sum())
        assert_array_equal(np.diff(result), ints(a["lengths"]))
    result, a = attempt(
        pe.jagged_to_padded, {"values": values, "offsets": offsets}, bends, isa, out
    )
    if result is not None:
        assert_offsets(starts := ints(a["offsets"]), len(a["values"]))
        used = np.arange(result.shape[1]) < np.diff(starts)[:, None]
        assert_array_equal(result[used], a["values"])
        assert not result[~used].any()
    result, a = attempt(
        pe.padded_to_jagged, {"padded": rng.random((6, 3)), "offsets": offsets}, bends, isa, out
    )
    if result is not None:
        assert_offsets(starts := ints(a["offsets"]), len(result))
        padded = np.asarray(a["padded"])
        assert_array_equal(result, padded[np.arange(padded.shape[1]) < np.diff(starts)[:, None]])
    given = {"permute": rng.integers(0, 3, 4), "lengths": lengths.reshape(3, 2), "values": values}
    result, a = attempt(pe.permute_features, given, bends, isa)
    if result is not None:
        items, order = np.asarray(a["values"]), ints(a["permute"])
        assert (order >= 0).all()
        features = np.split(items, offsets_of(ints(a["lengths"]).sum(1))[1:-1])
        assert_array_equal(result[1], np.concatenate([items[:0], *(features[f] for f in order)]))


@fuzz
@cases
def test_gather_and_index_select(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    source, dim = rng.random((3, 3, 3)), int(rng.integers(-3, 3))
    for function, shape in (pe.gather, (2, 3, 2)), (pe.index_select, 4):
        given = {"input": source, "dim": dim, "index": rng.integers(0, 3, shape)}
        result, a = attempt(function, given, bends, isa, out)
        if result is not None and result.size:
            values, index = np.atleast_1d(a["input"]), np.atleast_1d(ints(a["index"]))
            assert (index >= 0).all()
            due = (
                reference.gather(values, a["dim"], index)
                if function is pe.gather
                else values.take(index, a["dim"])
            )
            assert_array_equal(np.atleast_1d(result), due)


@pytest.fixture(scope="module")
def table_file(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("fuzz") / "tables", np.random.default_rng(0)
    tables = {"a": make_table(rng, "int4", 5, "tbe", 2), "b": make_table(rng, "fp8", 3, rows=4)}
    pe.save(path, tables)
    return path, path.read_bytes(), tables


@fuzz
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, 900),
            st.integers(0, 2),
            st.binary(max_size=2) | st.sampled_from([b"0", b"1", b"9", b"-"]),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_damaged_files(table_file, edits):
    path, whole, tables = table_file
    damaged = bytearray(whole)
    for at, count, new in edits:
        damaged[at % len(whole) : at % len(whole) + count] = new
    path.unlink()
    path.write_bytes(damaged)
    try:
        with open_tables(path) as file:
            mapped = pe.load(path, mmap=True, verify=False)
            loaded = {name: (mapped[name], file.is_intact(name)) for name in mapped}
    except ValueError as error:
        assert str(path) in str(error)
        return
    assert loaded.keys() == tables.keys()
    for name, (table, is_intact) in loaded.items():
        assert (table.dequantize().shape, table.format) == (tables[name].shape, tables[name].format)
        assert is_intact == np.array_equal(table.packed, tables[name].packed)
