"""An Index in files and pickles, whole or damaged."""

import copy
import pickle

import numpy as np
import pytest
from guard import Guarded
from index_reference import checked_recall, embeddings, graph_of, graph_recall
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._index.builder import Builder


@pytest.fixture(params=["pickle", "deepcopy", "file", "mapped"])
def again(request, tmp_path, monkeypatch):
    """Stores and restores some objects together, and fails if that links a node."""

    def restored(**objects):
        if request.param in ("file", "mapped"):
            pe.save(tmp_path / "saved", objects)
        with monkeypatch.context() as patch:
            patch.setattr(Builder, "_link", None)
            if request.param in ("file", "mapped"):
                return pe.load(tmp_path / "saved", mmap=request.param == "mapped", live=is_live)
            is_pickle = request.param == "pickle"
            return pickle.loads(pickle.dumps(objects)) if is_pickle else copy.deepcopy(objects)

    is_live = "live_table" in request.node.name
    return restored


@pytest.fixture(scope="module", params=["f4", "f8", "int4"])
def index_and_queries(request):
    rng, format = np.random.default_rng(0), request.param
    rows, queries = embeddings(rng, 3000), embeddings(rng, 30)
    table = pe.quantize(rows, format) if format == "int4" else rows.astype(format)
    return pe.Index(table, "l2", rng.random(3000), queries), queries


def test_it_comes_back_with_its_table(index_and_queries, again):
    index, queries = index_and_queries
    restored = again(index=index)["index"]
    assert repr(restored) == repr(index)
    assert_array_equal(restored.top_k(queries, 5, beam=6), index.top_k(queries, 5, beam=6))
    assert_array_equal(restored._follower.queries, queries)


def test_a_mapped_graph_is_not_copied(rng, tmp_path):
    pe.save(tmp_path / "saved", {"index": pe.Index(embeddings(rng, 333, 5))})
    graph = graph_of(pe.load(tmp_path / "saved", mmap=True)["index"])
    assert not any(each.flags.writeable for each in (graph.records, *graph.edges))


def test_it_goes_on_following_a_live_table(rng, again):
    index = pe.Index(live := pe.LiveTable(embeddings(rng, 500)), "l2")
    live.append(rows := embeddings(rng, 9))
    index.top_k(rows, 1)
    restored = again(index=index)["index"]
    restored.items.update([3], -rows[:1])
    found = restored.top_k([-rows[0], rows[8]], 1, beam=20)[1]
    assert found.tolist() == [[3], [508]]


@pytest.mark.parametrize("removed", [0, 400])
def test_it_goes_on_following_a_collection(rng, again, removed):
    rows, keys = embeddings(rng, 1281), [f"key {at}" for at in range(1280)]
    items = pe.Collection.from_table(rows[1:], keys, columns={"bias": np.zeros(1280, "f4")})
    index = pe.Index(items, "l2", "bias")
    items.remove([keys[at] for at in rng.choice(1280, removed, replace=False)])
    expected = graph_recall(index, rows[:200], beam=12)
    restored = again(items=items, index=index)
    assert restored["index"].items is restored["items"]
    assert graph_recall(restored["index"], rows[:200], beam=12) > expected - 0.02
    assert (graph_of(restored["index"]).edges[1][:, 0] < 1280).mean() > 0.9
    restored["items"].upsert("new", rows[:1])
    assert restored["index"].top_k(rows[0], 1, beam=20)[1] == ["new"]


def test_a_table_that_was_stored_at_another_moment(rng):
    items = pe.Collection.from_table(embeddings(rng, 900), np.arange(900))
    state = pe.Index(items, "l2").__getstate__()
    items.remove([899, 898])
    items.upsert([5, 6], rows := embeddings(rng, 2))
    index = object.__new__(pe.Index)
    index.__setstate__(pickle.loads(pickle.dumps(state)))
    assert index.top_k(rows, 1, beam=20)[1].tolist() == [[5], [6]]
    assert graph_recall(index, embeddings(rng, 50)) > 0.97


def restored_with(state, **changes):
    index = object.__new__(pe.Index)
    index.__setstate__(state | {"graph": state["graph"] | changes})
    return index


def test_a_graph_of_the_wrong_shape_is_refused(rng):
    state = pe.Index(embeddings(rng, 100)).__getstate__()
    graph = state["graph"]
    for changes in (
        {"records": graph["records"][:50]},
        {"records": graph["records"][:, :32]},
        {"records": graph["records"].view("u4")},
        {"records": graph["records"].ravel()},
        {"edges": graph["edges"][:2]},
        {"edges": graph["edges"][::-1]},
        {"edges": [each.astype("u2") for each in graph["edges"]]},
        {"axis": graph["axis"][:32]},
        {"signs": graph["signs"][1:]},
        {"drift": np.zeros(3, "f4")},
    ):
        with pytest.raises(ValueError, match="index"):
            restored_with(state, **changes)
    with pytest.raises(ValueError, match="100 nodes"):
        restored_with(state | {"items": state["items"][:99]})


@pytest.mark.parametrize("share", [0.01, 1])
@pytest.mark.parametrize("dim", [5, 100])
def test_a_damaged_graph_between_guard_pages_gives_only_right_scores(isa, rng, dim, share):
    def damaged(array, room):
        array = room.place(array, at_end=share == 1)
        raw = array.reshape(-1).view(np.uint8)
        raw[...] = np.where(rng.random(len(raw)) < share, rng.integers(0, 256, len(raw)), raw)
        if array.dtype == np.uint32 and array.ndim == 2:
            array[::2] %= 203
        return array

    live, queries = pe.LiveTable(embeddings(rng, 200, dim)), embeddings(rng, 10, dim)
    state, rooms = pe.Index(live, "l2").__getstate__(), iter([Guarded() for _ in range(9)])
    graph = state["graph"]
    changes = {name: damaged(graph[name], next(rooms)) for name in ("records", "signs")}
    changes["edges"] = [damaged(each, next(rooms)) for each in graph["edges"]]
    changes["axis"] = (damaged if dim == 5 else lambda axis, _: axis)(graph["axis"], next(rooms))
    with np.errstate(all="ignore"):
        index = restored_with(state, **changes, is_current=True)
        for beam in 1, 30, 3000:
            checked_recall(index, queries, 5, beam=beam, where=rng.random(200) < 0.9)
            live.update(rng.integers(0, 200, 9), embeddings(rng, 9, dim))
