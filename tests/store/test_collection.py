"""A Collection is held to a dict, and every op on it to the same op on a plain table."""

import copy
import os
import pickle

import numpy as np
import pyarrow as pa
import pytest
import reference
from helpers import W
from numpy.testing import assert_array_equal
from reference import KINDS

import pyembed as pe

COLUMNS = {"bias": "f4", "shelf": "i2", "in_stock": bool}
SPELLINGS = {
    "integers": lambda number: int(number) * 7919 - 5000,
    "unsigned": lambda number: 2**64 - 1 - int(number),
    "strings": lambda number: f"{'é' * (number % 3)}{'sku-' * (number % 7)}{number}",
}


def shop(keys=("tea", "rye", "oat", "jam"), fmt="fp32"):
    columns = {"bias": np.float32([0, 0.1, 0, 5]), "shelf": np.int16([3, 5, 3, 9])}
    columns["in_stock"] = [True, True, False, True]
    return pe.Collection.from_table(pe.quantize(W, fmt), list(keys), columns=columns)


def assert_holds(items, model, fmt, layout):
    keys = items.keys().tolist()
    assert (len(items), sorted(keys)) == (len(model), sorted(model))
    if not keys:
        return
    due = reference.encode(np.array([model[key]["row"] for key in keys]), fmt, layout)
    assert_array_equal(pe.TableBatch([items]).take(keys, [0, len(keys)]).packed, due)
    for name in COLUMNS:
        assert items.column(name, keys).tolist() == [model[key][name] for key in keys]
        assert_array_equal(items.column(name), items.column(name, keys))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_EXAMPLES", 300)) // 50))
def test_any_series_of_calls_agrees_with_a_dict(tmp_path, spelling, seed):
    rng, spell = np.random.default_rng(seed), SPELLINGS[spelling]
    (fmt, layout), dim, most = KINDS[seed * 5 % len(KINDS)], 3 + seed, (20, 300, 3000)[seed % 3]
    options = {"columns": COLUMNS, "layout": layout, "method": "minmax"}
    items, follower = pe.Collection(dim, fmt, **options), pe.Collection(dim, fmt, **options)
    model, frozen, sent = {}, [], 0
    for _ in range(120):
        keys = [spell(number) for number in rng.integers(0, most, rng.integers(most // 4))]
        known = [key for key in keys if key in model]
        match rng.choice(["upsert"] * 4 + ["remove"] * 3 + ["columns", "hold", "reload", "send"]):
            case "upsert":
                rows, shelves = (
                    rng.standard_normal((len(keys), dim)),
                    rng.integers(9, size=len(keys)),
                )
                items.upsert(keys, rows, {"shelf": shelves})
                for key, row, shelf in zip(keys, rows, shelves, strict=True):
                    old = model.get(key, {"bias": 0, "in_stock": False})
                    model[key] = old | {"row": row, "shelf": shelf}
            case "remove":
                assert items.remove(keys) == len(set(known))
                model = {key: each for key, each in model.items() if key not in set(keys)}
            case "columns":
                items.upsert(known, columns={"bias": 0.5, "in_stock": True})
                model |= {key: model[key] | {"bias": 0.5, "in_stock": True} for key in known}
            case "hold":
                frozen = [*frozen[rng.integers(2) :], (items._frozen(), dict(model))]
            case "reload" if rng.random() < 0.5:
                items, sent = pickle.loads(pickle.dumps(items)), 0
            case "reload":
                pe.save(tmp_path / "items", {"items": items})
                items, sent = pe.load(tmp_path / "items", mmap=bool(seed % 2))["items"], 0
            case "send":
                sent = items.save_changes(tmp_path / "changes", sent)
                assert follower.apply_changes(tmp_path / "changes") == sent == items.version
                assert_holds(follower, model, fmt, layout)
        assert [key in items for key in keys] == [key in model for key in keys]
        assert_holds(items, model, fmt, layout)
    for version, then in frozen:
        assert_holds(version, then, fmt, layout)


def churned(rng, fmt, spell, count=2500, dim=21):
    """A collection whose rows lie in no order, and a plain table in the order of its keys."""
    items = pe.Collection(dim, fmt, columns=COLUMNS)
    for _ in range(4):
        keys = [spell(number) for number in rng.integers(0, 2 * count, count)]
        columns = {"bias": rng.standard_normal(count), "shelf": rng.integers(0, 50, count)}
        columns["in_stock"] = rng.random(count) < 0.9
        items.upsert(keys, rng.standard_normal((count, dim)) * 3, columns)
        items.remove(keys[: count // 3])
    return items, items.keys(), items._packed(items.keys())


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_lookups_give_the_bits_of_a_plain_table(isa, rng, fmt, spelling):
    items, keys, table = churned(rng, fmt, SPELLINGS[spelling])
    rows, weights = rng.integers(0, len(keys), (90, 37)), rng.random((90, 37), np.float32)
    assert_array_equal(pe.embedding(keys[rows], items), pe.embedding(rows, table))
    for mode in "sum", "mean", "max":
        ours = pe.embedding_bag(keys[rows], items, mode=mode, padding_idx=keys[rows[0, 0]])
        assert_array_equal(ours, pe.embedding_bag(rows, table, mode=mode, padding_idx=rows[0, 0]))
        batches = (pe.TableBatch({"x": each}, pooling=mode) for each in (items, table))
        assert_array_equal(next(batches)({"x": keys[rows]}), next(batches)({"x": rows}))
        gradient = rng.standard_normal((90, 21), np.float32)
        found, sums = pe.embedding_bag_backward(gradient, keys[rows], items, mode=mode)
        numbers, due = pe.embedding_bag_backward(gradient, rows, table, mode=mode)
        assert_array_equal(found, keys[numbers])
        assert_array_equal(sums, due)
    options = {"mode": "sum", "per_sample_weights": weights}
    assert_array_equal(
        pe.embedding_bag(keys[rows], items, row_weights="bias", **options),
        pe.embedding_bag(rows, table, row_weights=items.column("bias"), **options),
    )


FILTERS = [
    (None, lambda shelf, in_stock: shelf >= 0),
    ({"in_stock": True}, lambda shelf, in_stock: in_stock),
    (
        {"shelf": [3, 5], "in_stock": True},
        lambda shelf, in_stock: np.isin(shelf, [3, 5]) & in_stock,
    ),
    ({"shelf": slice(10, 40)}, lambda shelf, in_stock: (shelf >= 10) & (shelf < 40)),
    ({"shelf": range(0, 50, 2)}, lambda shelf, in_stock: shelf % 2 == 0),
]


@pytest.mark.parametrize("fmt", ["fp32", "int8", "int2"])
@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.parametrize("count", [1, 30])
def test_search_finds_what_sorting_the_scores_finds(isa, rng, fmt, metric, count):
    items, keys, table = churned(rng, fmt, SPELLINGS["strings" if count == 1 else "integers"])
    queries, options = rng.standard_normal((count, 21)), {"metric": metric}
    scores = pe.score(queries, table, bias=items.column("bias"), **options)
    assert_array_equal(pe.score(queries, items, bias="bias", **options), scores)
    assert_array_equal(
        pe.score(queries, items, keys[::-3], bias="bias", **options), scores[:, ::-3]
    )
    order = np.argsort(scores if metric == "l2" else -scores, kind="stable")
    for where, test in FILTERS:
        passes = test(items.column("shelf"), items.column("in_stock"))
        assert_array_equal(items.keys(where), keys[passes])
        due = np.array([best[2:][passes[best[2:]]][:7] for best in order])
        seen = order[:, :2]
        found = pe.top_k(queries, items, 7, exclude=keys[seen], bias="bias", where=where, **options)
        assert_array_equal(found[1], keys[due])
        assert_array_equal(found[0], np.take_along_axis(scores, due, 1))
        plain = {"exclude": seen, "bias": items.column("bias"), "where": passes, **options}
        assert_array_equal(pe.top_k(queries, table, 7, **plain)[1], due)
        assert_array_equal(pe.top_k(queries, table, 7, rows=order, **plain)[1], due)


@pytest.mark.parametrize(
    ("keys", "filler"),
    [([7, -1, 0, 9], pe.NO_ROW), (list("abcd"), None), ([2**63 + 1, 1, 2, 3], None)],
)
def test_a_short_result_is_filled_and_can_be_given_back(keys, filler):
    items = shop(keys)
    scores, found = pe.top_k(np.ones(8), items, 4, where={"shelf": 3})
    assert found.tolist() == [keys[2], keys[0], filler, filler]
    assert scores.tolist() == [800, 8, -np.inf, -np.inf]
    assert pe.top_k(np.ones(8), items, 2, exclude=found)[1].tolist() == [keys[3], keys[1]]
    assert pe.top_k(np.ones((1, 8)), items, 1, rows=found[None])[1].tolist() == [[keys[2]]]


@pytest.mark.parametrize("keys", [list("abcd"), [2**64 - n for n in range(1, 5)]])
def test_a_short_result_can_be_removed_or_excluded_as_a_list(keys):
    items = shop(keys)
    found = pe.top_k(W[:1], items, 3, where={"shelf": 3})[1]
    assert found[0, 2] is None
    for given in found.tolist(), found[0].tolist():
        assert set(pe.top_k(W[:1], items, 2, exclude=given)[1][0]) == {keys[1], keys[3]}
    assert items.remove(found[0]) == 2


def test_a_pair_is_neither_a_range_nor_two_values():
    with pytest.raises(TypeError, match="give a slice or a list"):
        shop().keys({"shelf": (3, 9)})


def test_any_scalar_can_be_looked_for():
    for key in np.int8(2), np.array(2), pa.scalar(2):
        assert key in shop([1, 2, 3, 4])
    assert pa.scalar("tea") in shop()


def test_a_large_integer_stays_exact_beside_a_float():
    items = pe.Collection(8, columns={"stamp": "i8"})
    items.upsert([1, 2], W[:2], {"stamp": [2**53 + 1, 1.0]})
    assert items.column("stamp", [1, 2]).tolist() == [2**53 + 1, 1]


def test_a_column_may_come_as_objects():
    items = shop()
    items.upsert(["tea", "rye"], columns={"in_stock": np.array([False, True], object)})
    assert items.column("in_stock", ["tea", "rye"]).tolist() == [False, True]


def test_an_admission_that_fails_counts_nobody():
    items = pe.Collection(4, "fp16")
    with pytest.raises(ValueError, match="std"):
        items.admit([1], std=1e9, min_count=2)
    items.admit([1], min_count=2)
    assert not len(items)


def test_an_empty_collection_answers_every_call():
    items = pe.Collection(8, "int4", columns=COLUMNS)
    assert pe.top_k(np.ones(8), items, 2, where={"shelf": 1})[1].tolist() == [pe.NO_ROW] * 2
    assert pe.score(np.ones(8), items).shape == (0,)
    assert not pe.TableBatch([items])({0: [["tea"], []]}).any()
    assert not pe.embedding_bag([[0]], items, mode="sum", padding_idx=0, row_weights="bias").any()
    assert (items.remove(["tea"]), items.remove([]), list(items), items.version) == (0, 0, [], 0)
    assert (items.shape, "tea" in items, 3 in items) == ((0, 8), False, False)


@pytest.mark.parametrize(
    "call",
    [
        lambda items: pe.embedding(["tea", "fig"], items),
        lambda items: pe.embedding_bag([["tea"], ["fig"]], items),
        lambda items: pe.embedding_bag_backward(np.ones((1, 8)), [["fig"]], items),
        lambda items: pe.score(np.ones(8), items, ["fig"]),
        lambda items: pe.top_k(np.ones(8), items, 1, rows=["tea", "fig"]),
        lambda items: pe.TableBatch([items], on_missing="raise")({0: ["fig"]}),
        lambda items: items.column("shelf", "fig"),
        lambda items: items.upsert(["tea", "fig"], columns={"shelf": 1}),
    ],
)
@pytest.mark.parametrize("was_here", [False, True])
def test_an_unknown_key_is_a_key_error(call, was_here):
    items = shop()
    if was_here:
        items.upsert("fig", np.ones(8))
        held = items._frozen()
        assert (items.remove("fig"), "fig" in held) == (1, True)
    with pytest.raises(KeyError, match="'fig'"):
        call(items)
    assert items.column("shelf", "tea") == 3


def test_a_batch_takes_keys_for_its_padding_and_its_substitute():
    items, bags = shop(), {0: [["tea", "fig", ""], ["", "rye"]]}

    def means(**options):
        return pe.TableBatch([items], pooling="mean", padding_idx="", **options)(bags)[
            :, 0
        ].tolist()

    assert means() == [1, 10]
    assert means(on_missing="prune") == [0.5, 10]
    assert means(on_missing="oat") == [50.5, 10]
    lookup = pe.TableBatch([items], on_missing="oat")
    items.remove("oat")
    with pytest.raises(KeyError, match=r"fig.*nor has the key 'oat' that on_missing names"):
        pickle.loads(pickle.dumps(lookup))(bags)
    with pytest.raises(ValueError, match="on_missing='dorp'"):
        pe.TableBatch([items], on_missing="dorp")
    with pytest.raises(ValueError, match="keys of its own"):
        pe.TableBatch([items], index_remapping=pe.Vocabulary(["tea"]))


def test_keys_come_in_every_form_beside_other_tables():
    items = shop([-1, 0, 2**40, 7])
    lookup = pe.TableBatch({"item": items, "plain": W})
    assert lookup([-1, 7, 5, 1], lengths=[3, 1])[0, ::8].tolist() == [1001, 10]
    frame = pa.table({"item": [[2**40], None], "plain": [0, 3]})
    assert lookup(frame)[:, ::8].tolist() == [[100, 1], [0, 1000]]
    ranked = lookup.for_requests([2, 1, 1], [0, 7, 0, 1], [2], broadcast=[True, False])
    assert ranked[:, ::8].tolist() == [[1010, 1], [1010, 10]]
    assert pe.embedding(np.int8([[-1], [7]]), items)[..., 0].tolist() == [[1], [1000]]
    assert pe.embedding(7, items).shape == (8,)
    assert lookup.missing_counts == {"item": 1, "plain": 0}


def test_a_hash_finds_its_row_whatever_its_sign():
    hashes = np.uint64([2**63 + 5, 7, 8, 9])
    items = shop(hashes)
    assert pe.embedding(hashes.view("i8"), items)[:, 0].tolist() == [1, 10, 100, 1000]
    items.admit(np.uint64([2**64 - 3]).view("i8"))
    assert items.keys().tolist() == [*hashes.tolist(), 2**64 - 3]
    with pytest.raises(ValueError, match="sign"):
        items.upsert([-3], np.ones(8))


@pytest.mark.parametrize(
    ("where", "due"),
    [
        ({"bias": 0.1}, ["rye"]),
        ({"bias": slice(0.1, None)}, ["rye", "jam"]),
        ({"bias": slice(None, 0.1)}, ["tea", "oat"]),
        ({"bias": [1e300, 10**400]}, []),
        ({"shelf": 3.5}, []),
        ({"shelf": 3 + 2**16}, []),
        ({"shelf": np.array([5.0, 9.0])}, ["rye", "jam"]),
        ({"shelf": {9}}, ["jam"]),
        ({"shelf": []}, []),
        ({"shelf": slice(3.5, 10**30)}, ["rye", "jam"]),
        ({"shelf": slice(-np.inf, 5)}, ["tea", "oat"]),
        ({"in_stock": np.False_}, ["oat"]),
        ({"in_stock": [0, 1]}, ["tea", "rye", "oat", "jam"]),
        ({}, ["tea", "rye", "oat", "jam"]),
    ],
)
def test_filters(where, due):
    assert shop().keys(where).tolist() == due


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda c: c.upsert(["a", "b"], W[:2], {"shelf": [1, 40000]}),
            ValueError,
            r"\[1\] = 40000",
        ),
        (lambda c: c.upsert("tea", None, {"shelf": 1.5}), ValueError, "int16 cannot hold"),
        (lambda c: c.upsert("tea", None, {"shelf": np.nan}), ValueError, "cannot hold"),
        (lambda c: c.upsert("tea", None, {"shelf": np.uint16(65535)}), ValueError, "cannot hold"),
        (lambda c: c.upsert("tea", None, {"shelf": 2**70}), ValueError, "64-bit"),
        (lambda c: c.upsert("tea", None, {"in_stock": 2}), ValueError, "bool cannot hold"),
        (lambda c: c.upsert("tea", None, {"bias": 1e300}), ValueError, "float32 cannot hold"),
        (lambda c: c.upsert("tea", None, {"bias": "1"}), TypeError, "numbers or bools"),
        (lambda c: c.upsert("tea", None, {"bias": [None]}), ValueError, "null"),
        (lambda c: c.upsert("tea", None, {"bias": [1, 2]}), ValueError, "there are 1 keys"),
        (lambda c: c.upsert("tea", None, {"aisle": 1}), ValueError, "names 'aisle'"),
        (lambda c: c.upsert(["a", "b"], [W[0], W[1] * np.inf]), ValueError, "row 1 of vectors"),
        (lambda c: c.upsert(["a", "b"], W), ValueError, "vectors has 4 rows"),
        (lambda c: c.upsert({"a", "b"}, W[:2]), TypeError, "set"),
        (lambda c: c.upsert([["a"], ["b"]], W[:2]), ValueError, "1 dimension"),
        (lambda c: c.upsert("a" * 2**24, W[0]), ValueError, "a key may take"),
        (lambda c: c.upsert([1], W[:1]), TypeError, "keys are strings"),
        (lambda c: c.upsert([pe.NO_ROW], W[:1]), ValueError, "NO_ROW"),
        (lambda c: c.upsert("tea"), TypeError, "vectors, columns or both"),
        (lambda c: c.remove([1]), TypeError, "keys are strings"),
        (lambda c: c.admit([1]), TypeError, "keys are strings"),
        (lambda c: c.admit("a", std=-1), ValueError, "std"),
        (lambda c: c.admit("a", min_count=0), ValueError, "min_count"),
        (lambda c: pe.embedding([0], c), TypeError, "keys are strings"),
        (lambda c: pe.top_k(W[0], c, 1, bias=np.zeros(4)), TypeError, "bias must name"),
        (lambda c: pe.top_k(W[0], c, 1, where=[True] * 4), TypeError, "where must be a mapping"),
        (lambda c: pe.top_k(W[0], c, 1, where={"shelf": "3"}), TypeError, r"where\['shelf'\]"),
        (lambda c: pe.top_k(W[0], c, 1, where={"shelf": slice(0, 9, 2)}), ValueError, "step"),
        (lambda c: pe.top_k(W[0], W, 1, where={"shelf": 3}), TypeError, "only a Collection"),
        (lambda c: pe.top_k(W[0], W, 1, where=[0, 1, 2, 3]), TypeError, "must hold bools"),
        (lambda c: pe.top_k(W[0], W, 1, where=[True]), ValueError, "4 rows"),
        (lambda c: pe.gather(c, 0, [[0]]), ValueError, "go by key"),
        (lambda c: shop("abca"), ValueError, r"keys\[3\] repeats keys\[0\], which is 'a'"),
        (lambda c: shop("abc"), ValueError, "keys has 3 entries"),
        (lambda c: pe.Collection(0), ValueError, "dim"),
        (lambda c: pe.Collection(4, columns={"name": str}), TypeError, r"columns\['name'\]"),
        (lambda c: pe.Collection(4, capacity=0), ValueError, "capacity"),
    ],
)
def test_an_error_names_its_cause_and_changes_nothing(call, error, message):
    items = shop()
    before = pickle.dumps(items)
    with pytest.raises(error, match=message):
        call(items)
    assert pickle.dumps(items) == before


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_and_the_source_of_a_collection_are_separate(duplicate):
    matrix = W.copy()
    items = pe.Collection.from_table(matrix, pe.Vocabulary(list("abcd")))
    twin = duplicate(items)
    items.upsert("a", W[3])
    matrix[1] = 0
    assert pe.embedding(["a", "b"], twin)[:, 0].tolist() == [1, 10]
    assert (matrix[0, 0], pe.embedding("b", items)[0]) == (1, 10)


def test_quantising_keeps_the_keys_and_the_columns():
    items = pe.quantize(shop(), "int8")
    assert (items.format, items.keys({"shelf": 5}).tolist()) == ("int8", ["rye"])
    assert pe.embedding("oat", items)[0] == 100


# Admission and eviction


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_new_rows_depend_on_the_key_and_the_seed_alone(spelling):
    keys = list(map(SPELLINGS[spelling], range(3000)))
    first, second, other = (pe.Collection(33) for _ in range(3))
    first.admit(keys, 0.5)
    for part in np.array_split(np.array(keys[::-1] * 2, object), 7):
        second.admit(part.tolist(), 0.5)
    other.admit(keys, 0.5, seed=1)
    rows = pe.embedding(keys, first)
    assert_array_equal(pe.embedding(keys, second), rows)
    assert abs(rows.std() - 0.5) < 0.01 and abs(rows.mean()) < 0.01
    assert abs(np.mean(np.abs(rows) < 0.5) - 0.6827) < 0.01
    correlations = np.corrcoef(np.hstack([rows, pe.embedding(keys, other)]).T)
    assert np.abs(correlations - np.eye(66)).max() < 0.1


def test_a_key_waits_until_it_has_come_often_enough(rng):
    items, seen = pe.Collection(2), np.zeros(5000, int)
    for _ in range(12):
        batch = rng.integers(0, 5000, (50, 20))
        assert len(items.admit(batch, min_count=3)) == 0
        np.add.at(seen, batch, 1)
        assert sorted(items.keys()) == np.flatnonzero(seen >= 3).tolist()


def test_counting_admits_nobody_early_when_it_overflows():
    items = pe.Collection(2)
    items.admit(np.arange(3_000_000), min_count=2)
    assert len(items) == 0
    items.admit([2_999_999], min_count=2)
    assert list(items) == [2_999_999]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_keys_unused_for_longest_are_evicted(rng, spelling):
    items, used, spell = pe.Collection(2, capacity=400), {}, SPELLINGS[spelling]
    for moment in range(1, 200):
        keys = [spell(number) for number in rng.zipf(1.2, 60) % 5000]
        before = set(items)
        if moment % 3:
            evicted = items.admit(keys).tolist()
            assert sorted(evicted) == sorted(before - set(items))
        else:
            items.upsert(keys, np.ones((60, 2)))
            evicted = list(before - set(items))
        if moment % 50 == 0:
            items = pickle.loads(pickle.dumps(items))
        used |= dict.fromkeys(keys, moment)
        gone = [used.pop(key) for key in evicted]
        assert set(items) == set(used) and len(used) == (400 if gone else len(items))
        assert max(gone, default=0) <= min(used.values()) + 1


def test_more_keys_than_the_capacity():
    items = pe.Collection(2, capacity=3)
    items.admit([1, 2])
    assert items.admit([9, 2, 9, 8, 7, 6]).tolist() == [1]
    assert sorted(items) == [2, 8, 9]
    items.upsert([5] * 9, np.ones((9, 2)))
    with pytest.raises(ValueError, match="4 distinct keys, but the capacity is 3"):
        items.upsert([1, 2, 3, 4], np.ones((4, 2)))
    assert len(items) == 3 and 5 in items


def test_first_rows_that_fp8_would_erase_are_refused():
    rows, items = np.full((2, 8), 3e-4), pe.Collection(8, "fp8")
    items.upsert([0], np.zeros((1, 8)))
    with pytest.raises(ValueError, match=r"exponent_bias=\d+$") as refusal:
        items.upsert([1, 2], rows)
    assert len(items) == 1
    items = pe.Collection(8, "fp8", exponent_bias=int(str(refusal.value).rpartition("=")[2]))
    items.upsert([1, 2], rows)
    np.testing.assert_allclose(pe.embedding([1, 2], items), rows, rtol=0.07)


def test_fp8_admits_any_first_key():
    for key in range(20):
        (items := pe.Collection(2, "fp8")).admit([key])
        assert key in items
