import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from helpers import BLOCK_ROWS, W, make_bags, make_table, read_only
from reference import BF16, FORMATS, KINDS, assert_pooled

import pyembed as pe


def random_tables(rng, count, dim=None):
    kinds = [KINDS[k] for k in rng.integers(len(KINDS), size=count)]
    tables = [make_table(rng, f, dim or int(rng.integers(1, 200)), layout) for f, layout in kinds]
    return [*tables, rng.standard_normal((50, dim or 9)).astype(rng.choice(["f2", "f4", "f8"]))]


def remap(rng, kind, ids):
    """An index_remapping entry, and ids that it takes to the given rows."""
    if kind == "none":
        return None, ids
    rows = np.append(rng.permutation(50), -1)
    keys = np.arange(51) if kind.startswith("i") else rng.integers(-(2**63), 2**63 - 1, 51)
    key_of = dict(zip(rows.tolist(), keys.tolist(), strict=True))
    entry = {"pair": (keys, rows), "dict": dict(zip(keys, rows, strict=True))}.get(kind)
    return entry or rows.astype(kind), np.array([key_of[i] for i in ids.tolist()], np.int64)


@pytest.mark.parametrize("seed", range(12))
def test_pooled_lookups_match_the_oracle(isa, rng, seed):
    tables, batch = random_tables(rng, 3), int(rng.choice([1, 7, 150]))
    table_map, weighted = rng.integers(0, 4, 6), seed % 2
    poolings = rng.choice(["sum", "mean"] if weighted else ["sum", "mean", "max"], 6)
    ids, offsets = make_bags(rng, 51, np.minimum(rng.zipf(1.7, 6 * batch) - 1, 400))
    ids -= 1
    weights = rng.standard_normal(len(ids), "f4") if weighted else None
    dtype = ["float32", "float16", "bfloat16"][seed % 3]
    pe.set_num_threads(1 + seed % 4)
    lookup = pe.TableBatch(
        tables, feature_table_map=table_map, pooling=poolings, dtype=dtype, on_missing="prune"
    )
    result = lookup(ids, offsets, weights)
    assert (result.dtype.name, result.shape) == (dtype, (batch, lookup.columns[-1].stop))
    for f, columns in enumerate(lookup.columns):
        own = offsets[f * batch : (f + 1) * batch + 1]
        assert_pooled(result[:, columns], tables[table_map[f]], ids, own, poolings[f], weights)


@pytest.mark.parametrize("kind", ["none", "i4", "i8", "i2", "pair", "dict"])
@pytest.mark.parametrize("dtype", ["f4", "f2", BF16], ids=str)
def test_sequences_and_remapping(isa, rng, kind, dtype):
    tables = random_tables(rng, 2, dim=37)[:2]
    rows = [rng.integers(-1, 50, count) for count in (2700, 90)]
    entries, ids = zip(*(remap(rng, kind, each) for each in rows), strict=True)
    lengths = [[300, 2400], [0, 90]]
    lookup = pe.TableBatch(tables, pooling="none", dtype=dtype, index_remapping=entries)
    parts = [reference.sequence(reference.decode(t), r) for t, r in zip(tables, rows, strict=True)]
    result = pickle.loads(pickle.dumps(lookup))(np.hstack(ids), lengths=lengths)
    assert result.tobytes() == np.vstack(parts).astype("f4").astype(dtype).tobytes()
    mapped = pe.TableBatch(tables, pooling="mean", index_remapping=entries)
    direct = pe.TableBatch(tables, pooling="mean")
    np.testing.assert_array_equal(
        mapped(np.hstack(ids), lengths=lengths), direct(np.hstack(rows), lengths=lengths)
    )


@pytest.mark.parametrize("fmt", FORMATS)
def test_pruned_entries(isa, fmt):
    table = pe.quantize(W[:3] * np.float32([[1], [1], [0.96]]), fmt)
    lookup = pe.TableBatch([table] * 3, pooling=["sum", "mean", "sum"], on_missing="prune")
    result = lookup([0, -1, 2] * 2 + [-1], [0, 3, 6, 7], [2, 5, 3] * 2 + [1])
    assert result[0, ::8].tolist() == [290, np.float32(290 / 3), 0]


def test_max_ignores_pruned_entries(isa):
    result = pe.TableBatch([-W], pooling="max")([1, -1, -1], [0, 2, 3])
    assert result[:, 0].tolist() == [-10, 0]


def test_unknown_sparse_ids_are_pruned_and_unsigned_ids_work():
    lookup = pe.TableBatch([W], index_remapping=[{2**63 + 5: 2, 7: 1}])
    ids = np.array([2**63 + 5, 8, 7, 2**64 - 1], np.uint64)
    assert lookup(ids, [0, 4])[0, 0] == 110
    with pytest.raises(IndexError, match="18446744073709551615"):
        pe.TableBatch([W])(ids[3:], [0, 1])


def test_names():
    lookup = pe.TableBatch(
        {"user": W[:, :2], "item": W},
        feature_table_map={"seen": "item", "who": "user", "bought": 1},
        pooling={"who": "sum", "seen": "mean", "bought": "max"},
        index_remapping={"user": [3, 2]},
    )
    assert lookup.features == ("seen", "who", "bought")
    assert lookup.columns == (slice(0, 8), slice(8, 10), slice(10, 18))
    assert lookup([0, 1, 0, 1, 2], lengths=[2, 1, 2])[0, [0, 8, 10]].tolist() == [5.5, 1000, 100]
    with pytest.raises(
        IndexError, match=r"indices\[3\] = 4 \(feature 'bought', sample 1\).* 4 rows"
    ):
        lookup([0, 0, 0, 4], lengths=[[1, 0], [0, 1], [1, 1]])
    with pytest.raises(IndexError, match=r"feature 'who'.* 2 ids"):
        lookup([2], lengths=[0, 1, 0])


@pytest.mark.parametrize(("policy", "expected"), [("skip", [10, 0, 0]), ("row0", [10, 1, 1])])
def test_bad_indices_can_be_counted_instead(isa, policy, expected):
    ids = read_only(np.array([1, 4, -2]))
    for pooling in ["sum", "none"]:
        lookup = pe.TableBatch([W], pooling=pooling, on_bad_index=policy)
        assert lookup(ids, [0, 1, 2, 3])[:, 0].tolist() == expected
        lookup([-1, 9], [0, 2])
        assert pickle.loads(pickle.dumps(lookup)).bad_index_count == 3
        with pytest.raises(ValueError, match=r"offsets\[2\] = 1 is below"):
            lookup(ids, [0, 2, 1, 3])


def test_row0_goes_through_the_remapping_and_spares_empty_tables():
    lookup = pe.TableBatch([W, W[:0]], index_remapping=[[2, 1], None], on_bad_index="row0")
    assert lookup([5, 0], [0, 1, 2])[0, ::8].tolist() == [100, 0]


@pytest.mark.parametrize("dim", [8, 11000])
def test_each_bad_index_is_counted_once(isa, rng, dim):
    lookup = pe.TableBatch([np.ones((4, dim), "f4")], on_bad_index="skip")
    ids, offsets = make_bags(rng, 6, rng.integers(0, 2 * BLOCK_ROWS + 90, 12))
    pe.set_num_threads(3)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: lookup(ids, offsets).tobytes(), range(8)))
    assert (len(set(results)), lookup.bad_index_count) == (1, 8 * (ids >= 4).sum())


def test_a_remapping_changed_later_is_still_checked():
    mapping = np.array([0, 1])
    lookup = pe.TableBatch([W], index_remapping=[mapping])
    mapping[1] = 99
    with pytest.raises(ValueError, match=r"index_remapping\[0\]\[1\] = 99"):
        lookup([1], [0, 1])


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_take_gives_stored_rows(isa, rng, fmt, layout):
    tables = [make_table(rng, fmt, 13, layout) for _ in range(2)]
    taken = pe.TableBatch(tables, pooling="none").take([3, -1, 4], [0, 2, 3])
    assert (taken.shape, taken.format, taken.layout) == ((3, 13), fmt, layout)
    np.testing.assert_array_equal(taken.packed[::2], [tables[0].packed[3], tables[1].packed[4]])
    assert not taken.dequantize()[1].any()


def test_empty_batch_and_out():
    lookup = pe.TableBatch([W, W])
    assert lookup([], [0]).shape == (0, 16)
    wide = np.full((1, 20), -1, "f4")
    lookup([1, 2], [0, 1, 2], out=wide[:, 2:18])
    assert wide[0].tolist() == [-1] * 2 + [10] * 8 + [100] * 8 + [-1] * 2


@pytest.mark.parametrize(
    ("tables", "options", "error", "message"),
    [
        ([], {}, ValueError, "tables is empty"),
        (W, {}, TypeError, "put one in a list"),
        ([W, W.T], {}, ValueError, r"tables\[1\] cannot be read in place"),
        ([W], {"feature_table_map": [1]}, ValueError, "asks for table 1"),
        ([W], {"feature_table_map": [-1]}, ValueError, "asks for table -1"),
        ([W], {"pooling": ["sum", "sum"]}, ValueError, "2 entries for 1 features"),
        ([W, W], {"pooling": ["sum", "none"]}, ValueError, "all features"),
        ([W, W[:, :3]], {"pooling": "none"}, ValueError, "one width"),
        ([W], {"dtype": "float64"}, TypeError, "dtype must be"),
        ([W], {"on_bad_index": "warn"}, ValueError, "on_bad_index"),
        ([W], {"index_remapping": [[0, 4]]}, ValueError, "4 rows"),
        ([W], {"index_remapping": {"x": [0]}}, ValueError, "names no table"),
        ([W], {"index_remapping": [([5, 5], [0, 1])]}, ValueError, "twice"),
        ([W], {"index_remapping": [{-1: 0}]}, ValueError, "means pruned"),
    ],
)
def test_bad_settings_are_named(tables, options, error, message):
    with pytest.raises(error, match=message):
        pe.TableBatch(tables, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f([0], [0, 1]), ValueError, "2 features need"),
        (lambda f: f([0, 1], [1, 1, 2]), ValueError, "must be 0"),
        (lambda f: f([0, 1], [0, 1, 1]), ValueError, "leaves out"),
        (lambda f: f([0]), TypeError, "either offsets or lengths"),
        (lambda f: f([0], lengths=[1, 1]), ValueError, "add up to 2"),
        (lambda f: f([0], lengths=[2, -1]), ValueError, r"lengths\[1\] = -1"),
        (lambda f: f([0], lengths=[[1, 0]]), ValueError, "lengths has shape"),
        (lambda f: f([0], [0, 1, 1], [1, 1]), ValueError, "one weight for each"),
        (lambda f: f([0], [0, 1, 1], out=np.empty((1, 16), "f2")), TypeError, "out has dtype"),
    ],
)
def test_bad_calls_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pe.TableBatch([W, W]))


@pytest.mark.parametrize("pooling", ["max", "none"])
def test_weights_are_never_ignored(pooling):
    with pytest.raises(ValueError, match="per_sample_weights"):
        pe.TableBatch([W], pooling=pooling)([0], [0, 1], [2.0])
