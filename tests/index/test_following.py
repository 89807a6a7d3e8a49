"""An Index follows a LiveTable or a Collection."""

import os
import pickle
import threading
import warnings

import numpy as np
import pytest
from index_reference import checked_recall, embeddings, graph_of, graph_recall
from numpy.testing import assert_array_equal
from search_reference import METRICS

import pyembed as pe
from pyembed._index.builder import Builder


def catalogue(rng, count, first=0, format="fp32"):
    items = pe.Collection(32, format, columns={"bias": "f4", "shelf": "i2"})
    stock(items, rng, np.arange(first, first + count))
    return items


def stock(items, rng, keys):
    columns = {"bias": rng.normal(0, 0.1, len(keys)), "shelf": rng.integers(0, 4, len(keys))}
    items.upsert(keys, rows := embeddings(rng, len(keys)), columns)
    return rows


def nearest(index, rows):
    return index.top_k(rows, 1, beam=30)[1][:, 0]


def test_updates_and_appends_show_in_the_next_search(rng):
    live = pe.LiveTable(pe.quantize(embeddings(rng, 1000), "int8"))
    index, rows = pe.Index(live, "l2"), embeddings(rng, 40)
    live.update(np.arange(20) * 7, rows[:20])
    added = live.append(rows[20:])
    assert_array_equal(nearest(index, rows), [*np.arange(20) * 7, *added])
    assert checked_recall(index, rows, 10, where=rng.random(1020) < 0.5, beam=30) > 0.95
    assert graph_recall(index, rows) > 0.95


def test_what_it_cannot_follow_is_refused(rng):
    live = pe.LiveTable(embeddings(rng, 50))
    with pytest.raises(TypeError, match="slice"):
        pe.Index(live[:10])
    index = pe.Index(live, bias=np.ones(50))
    live.append(embeddings(rng, 1))
    with pytest.raises(ValueError, match="bias for 50 rows"):
        index.top_k(np.ones(32), 1)


@pytest.mark.parametrize("name", [int, "item {}".format], ids=["integers", "strings"])
def test_upserts_and_removals_show_in_the_next_search(rng, name):
    items, keys = pe.Collection(32), [name(7 * each) for each in range(1200)]
    index, rows = pe.Index(items, "cosine"), embeddings(rng, 1200)
    assert checked_recall(index, rows[:2], 3, beam=9) == 1
    for start, stop in (0, 1), (1, 2), (2, 900), (900, 901), (901, 1200):
        items.upsert(keys[start:stop], rows[start:stop])
        assert nearest(index, rows[start:stop]).tolist() == keys[start:stop]
    items.remove(keys[:300])
    assert checked_recall(index, rows[:50], 10, exclude=keys[250:400], beam=30) > 0.95
    assert graph_recall(index, rows[:50]) > 0.95
    items.remove(keys[2:])
    assert checked_recall(index, rows[:5], 3, beam=9) == 1


@pytest.mark.parametrize("metric", METRICS)
def test_any_series_of_writes(rng, metric):
    items, queries = catalogue(rng, 500, format="int8"), embeddings(rng, 25)
    index, recalls = pe.Index(items, metric, "bias"), []
    for _ in range(40):
        for action in rng.integers(0, 4, 2):
            keys = rng.integers(0, 900, rng.choice([1, 20, 150]))
            if action == 0:
                items.remove(keys)
            elif action == 1:
                items.upsert(items.keys()[: len(keys)], columns={"bias": rng.normal(0, 0.3)})
            else:
                stock(items, rng, keys)
        where = {"shelf": [1, 2]} if rng.random() < 0.3 else None
        recalls.append(checked_recall(index, queries, 5, "bias", where=where, beam=30))
    assert min(recalls) > 0.9 and graph_recall(index, queries) > 0.97


def test_a_row_that_training_moves_is_linked_again_only_when_it_is_far(rng):
    live = pe.LiveTable(rows := embeddings(rng, 800))
    index, optimizer = pe.Index(live, "l2"), pe.Optimizer(pe.TableBatch([live]), "sgd", 0.01)
    goals, edges = embeddings(rng, 30), graph_of(index).edges[0].copy()
    for step in range(100):
        optimizer.step(rows[:30] - goals, np.arange(30), np.arange(31))
        index.top_k(goals[0], 1, beam=1)
        if step == 2:
            assert_array_equal(graph_of(index).edges[0], edges)
    assert_array_equal(nearest(index, goals), np.arange(30))


def test_a_replica_follows_files_of_changes(rng, tmp_path):
    source, replica, path = catalogue(rng, 600), catalogue(rng, 0), tmp_path / "changes"
    index, version = pe.Index(replica, "l2"), 0
    for first in 1000, 2000, 3000:
        rows = stock(source, rng, keys := np.arange(first, first + 30))
        source.remove(np.arange(first // 100))
        version = source.save_changes(path, since=0 if first == 3000 else version)
        replica.apply_changes(path)
        assert_array_equal(nearest(index, rows), keys)
        assert graph_recall(index, rows) > 0.95


def test_replacing_the_catalogue_piece_by_piece_keeps_its_recall_and_size(rng):
    items, queries = catalogue(rng, 2000), embeddings(rng, 300) + 2
    index, sizes = pe.Index(items, "l2"), []
    for first in range(0, 4000, 50):
        items.remove(np.arange(first, first + 50))
        items.upsert(np.arange(first, first + 50) + 2000, embeddings(rng, 50) + first / 2000)
        index.top_k(queries[0], 1, beam=1)
        sizes.append(index.nbytes)
    assert sizes[-1] == sizes[10] < 1.15 * pe.Index(items, "l2").nbytes
    fresh = graph_recall(pe.Index(items, "l2"), queries, beam=15)
    assert graph_recall(index, queries, beam=15) > fresh - 0.02
    assert graph_of(index).frame.centre > 0.3  # it has followed the mean


def test_a_catalogue_that_dwindles_stays_connected(rng):
    items, queries = catalogue(rng, 3000), embeddings(rng, 200)
    index = pe.Index(items, "cosine")
    while len(items) > 150:
        items.remove(rng.choice(items.keys(), len(items) // 3))
        assert graph_recall(index, queries, beam=30) > 0.97


def test_it_calibrates_as_the_table_grows(rng):
    index = pe.Index(items := catalogue(rng, 10))
    assert "0.9: exact" in repr(index)
    stock(items, rng, np.arange(4000))
    index.top_k(np.ones(32), 1)
    assert "0.9: exact" not in repr(index)


@pytest.mark.parametrize("method", ["recode", "_unlink", "_link"])
def test_an_interrupted_search_leaves_the_rest_to_the_next(rng, monkeypatch, method):
    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    items, original = catalogue(rng, 600), getattr(Builder, method)
    index, keys = pe.Index(items, "l2"), np.arange(550, 650)
    items.remove(np.arange(60))
    rows = stock(items, rng, keys)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Builder, method, interrupted)
        index.top_k(rows[0], 1)
    assert_array_equal(nearest(index, rows), keys)
    assert graph_recall(index, rows) > 0.97


def test_no_search_waits_for_ever_on_one_that_is_catching_up(rng, monkeypatch):
    """Neither in its own thread, as in a signal handler, nor in another, nor in a forked child."""

    def look():
        found.append(nearest(index, rows).tolist())

    def stalled(*arguments):
        patch.undo()
        look()
        with pytest.raises(RuntimeError, match="signal handler"):
            pickle.dumps(index)
        (thread := threading.Thread(target=fork_and_look)).start()
        thread.join()
        return Builder.relink(*arguments)

    def fork_and_look():
        look()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                try:
                    os._exit(int(graph_recall(index, rows, 1) < 1))
                finally:
                    os._exit(2)
        found.append(os.waitpid(child, 0)[1])

    index, found = pe.Index(items := catalogue(rng, 300), "l2"), []
    rows = stock(items, rng, [1000, 1001])
    with monkeypatch.context() as patch:
        patch.setattr(Builder, "relink", stalled)
        look()
    assert found == [[1000, 1001], [1000, 1001], 0, [1000, 1001]]


def test_searches_beside_a_writer(rng):
    """Keys below `low` are gone before a search starts, and a key always has the same row."""
    items, rows = pe.Collection(32), embeddings(rng, 2500)
    items.upsert(np.arange(1000), rows[:1000])
    index, state, errors = pe.Index(items, "l2"), {"low": 0, "done": False}, []

    def search():
        try:
            while not state["done"]:
                low = state["low"]
                queries = rows[low + 990 : low + 1000]
                scores, keys = index.top_k(queries, 5, beam=30)
                assert keys.min() >= low and all(len(set(each)) == 5 for each in keys.tolist())
                assert_array_equal(scores, pe.score(queries, rows, keys, metric="l2"))
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=search) for _ in range(3)]
    for thread in threads:
        thread.start()
    for low in range(10, 1500, 10):
        items.upsert(np.arange(low + 990, low + 1000), rows[low + 990 : low + 1000])
        items.remove(np.arange(low - 10, low))
        state["low"] = low
        assert nearest(index, rows[low + 995][None]) == low + 995
    state["done"] = True
    for thread in threads:
        thread.join()
    assert not errors and graph_recall(index, rows[:100]) > 0.95
