"""An Index over a table that does not change."""

import io
import os
import signal
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from index_reference import checked_recall, embeddings, graph_of, graph_recall
from numpy.testing import assert_array_equal
from search_reference import KIND_NAMES, KINDS, METRICS, scores_and_bounds, table_of

import pyembed as pe
from pyembed._index import builder, follower


@pytest.fixture(scope="module")
def rows():
    return embeddings(np.random.default_rng(0), 3000)


@pytest.fixture(scope="module")
def index(rows):
    return pe.Index(rows)


@pytest.fixture
def queries(rng):
    return embeddings(rng, 60)


@pytest.mark.parametrize("metric", METRICS)
def test_it_finds_the_rows_of_a_numpy_oracle(isa, rng, queries, metric):
    rows, bias = embeddings(rng, 600), rng.normal(5, 0.2, 600)
    index = pe.Index(rows, metric, bias)
    expected, bounds = scores_and_bounds(queries, rows, metric, bias.astype("f4"))
    scores, found = index.top_k(queries, 5, beam=60)
    at = np.arange(len(queries))[:, None], found
    assert (np.abs(scores - expected[at]) <= bounds[at]).all()
    best = np.argsort(expected if metric == "l2" else -expected)[:, :5]
    assert (found[:, :, None] == best[:, None]).any(2).mean() > 0.98
    assert graph_recall(index, queries) > 0.97


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
def test_every_format(rng, queries, kind):
    index = pe.Index(table_of(embeddings(rng, 400), kind), METRICS[KINDS.index(kind) % 3])
    assert checked_recall(index, queries, 10, beam=40) > 0.95
    assert graph_recall(index, queries) > 0.95


@pytest.mark.parametrize("dim", [1, 2, 7, 96, 97, 224, 225, 1000])
def test_every_width_within_its_memory(rng, dim):
    index = pe.Index(embeddings(rng, 640, dim), "l2")
    assert checked_recall(index, embeddings(rng, 20, dim), 3, beam=40) > 0.9
    assert graph_recall(index, embeddings(rng, 20, dim), 3) > 0.9
    assert index.nbytes <= 640 * (dim / 2 + 280) + 1000


def test_rows_too_wide_for_a_graph_are_searched_exactly(rng):
    rows = rng.standard_normal((20, 16353), np.float32)
    assert checked_recall(index := pe.Index(rows), rows[:3], 4, beam=4) == 1
    assert index.nbytes == 0 < pe.Index(rows[:, 1:]).nbytes


def test_the_graph_is_the_same_on_any_isa_and_any_threads(isa, rows):
    pe.set_num_threads(3)
    ours = graph_of(pe.Index(rows[:1500]))
    pe.set_num_threads(1)
    with pe.use_isa(pe.available_isas()[0]):
        theirs = graph_of(pe.Index(rows[:1500]))
    assert_array_equal(ours.records, theirs.records)
    assert_array_equal(np.concatenate(ours.edges), np.concatenate(theirs.edges))


def test_a_query_gets_the_same_alone_and_in_any_form(index, queries):
    pe.set_num_threads(3)
    scores, found = index.top_k(queries, 7, beam=12)
    for at in 0, 59:
        assert_array_equal(index.top_k(queries[at], 7, beam=12)[1], found[at])
    for form in queries.astype("f8"), np.asfortranarray(queries), queries.tolist():
        assert_array_equal(index.top_k(form, 7, beam=12)[0], scores)
    assert index.top_k(queries[:0], 7, beam=12)[1].shape == (0, 7)


def test_a_batch_too_large_to_propose_at_once(index, queries):
    many = np.tile(queries, (5, 1))
    nodes, offsets = graph_of(index).propose(many, 2, 8000, 100)  # each walk gives up early
    assert not len(nodes) and not offsets.any()
    hidden = np.arange(len(many), dtype=np.uint32)
    graph = graph_of(pe.Index(many))
    nodes, offsets = graph.propose(many, 300, 8000, 1 << 40, hidden)
    for at in 0, 261, 262, 299:
        alone = graph.propose(many[at], 300, 8000, 1 << 40, hidden[at : at + 1])[0]
        assert_array_equal(nodes[offsets[at] : offsets[at + 1]], alone)
        assert len(alone) and at not in alone


@pytest.mark.parametrize("form", ["shared", "matrix", "lists"])
def test_leaving_out_the_best_rows(index, rows, queries, form):
    best = pe.top_k(queries, rows, 50)[1]
    lists = [each[: 5 * (at % 11)].tolist() for at, each in enumerate(best)]
    lists[3] = list(range(2995))  # which leaves it short
    exclude = {"shared": best[:8].ravel(), "matrix": best, "lists": lists}[form]
    assert checked_recall(index, queries, 10, exclude=exclude, beam=25) > 0.97


@pytest.mark.parametrize("share", [0, 0.002, 0.1, 0.5, 1])
def test_filters(index, rows, queries, rng, share):
    by_chance, by_place = rng.random(3000), rows[:, 0].argsort().argsort() / 3000
    for place in by_chance, by_place:
        assert checked_recall(index, queries, 10, where=place < share, beam=30) > 0.95
    seen = pe.top_k(queries, rows, 4)[1]
    assert checked_recall(index, queries, 10, where=by_chance < share, exclude=seen, beam=30) > 0.95


def awkward(rng, name):
    rows = embeddings(rng, 1240)
    if name == "copies":
        rows[::2] = rows[rng.integers(0, 9, 620) * 2 + 1]
    elif name == "zeros":
        rows[40::2] = 0
    elif name == "clusters":
        rows += 8 * rng.standard_normal((16, 32), np.float32)[np.arange(1240) % 16]
    elif name == "not finite":
        rows[40::50, 3], rows[41::50, 5] = np.nan, -np.inf
        rows[:40, 5] = np.abs(rows[:40, 5])
    else:
        rows = {"far off": rows + 30, "tiny": rows * 1e-15, "huge": rows * 1e15}[name]
    return rows[:40], rows[40:]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "name", ["copies", "zeros", "clusters", "not finite", "far off", "tiny", "huge"]
)
def test_awkward_rows(rng, name, metric):
    queries, rows = awkward(rng, name)
    assert checked_recall(pe.Index(rows, metric), queries, 10, beam=80) > 0.9


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    count=st.integers(0, 70),
    dim=st.integers(1, 9),
    metric=st.sampled_from(METRICS),
    k=st.integers(1, 12),
    beam=st.integers(1, 30),
    seed=st.integers(0, 1000),
)
def test_only_the_choice_of_rows_is_approximate(count, dim, metric, k, beam, seed):
    rng = np.random.default_rng(seed)
    values = [0, 0, 1, -1, 0.5, 3e37, 1e-40, np.nan, np.inf][: rng.integers(1, 10)]
    rows = rng.choice(values, (count, dim)).astype("f4")
    bias = rng.choice([*values, -np.inf], count).astype("f4") if seed % 2 else None
    filters = {"where": rng.random(count) < 0.8, "exclude": rng.integers(0, count or 1, count // 4)}
    queries = rng.choice([0, 1, -2.5, 1e30], (4, dim))
    checked_recall(pe.Index(rows, metric, bias), queries, k, bias, beam=beam, **filters)


def test_three_rows_and_none():
    index = pe.Index([[1.0, 0.0], [0.0, 2.0], [0.0, 0.0]], "l2")
    for effort in {}, {"beam": 1}:
        scores, rows = index.top_k([0.0, 1.5], 4, **effort)
        assert (scores.tolist(), rows.tolist()) == (
            [0.25, 2.25, 3.25, np.inf],
            [1, 2, 0, pe.NO_ROW],
        )
        assert pe.Index(np.empty((0, 2))).top_k([0.0, 1.0], 1, **effort)[1] == pe.NO_ROW


@pytest.mark.parametrize(
    "queries, options",
    [
        (np.ones((2, 31)), {}),
        (np.ones((2, 2, 32)), {}),
        (np.ones(()), {}),
        (np.float32([[0] * 32, [np.inf] * 32]), {}),
        (np.ones((2, 32)), {"k": 0}),
        (np.ones((2, 32)), {"k": 1.5}),
        (np.ones((2, 32)), {"k": 1 << 70}),
        (np.ones((2, 32)), {"exclude": [3000]}),
        (np.ones((2, 32)), {"exclude": [[1], [-1]]}),
        (np.ones((2, 32)), {"exclude": [[1], [2], [3, 4]]}),
        (np.ones((2, 32)), {"exclude": np.ones((3, 1), int)}),
        (np.ones((2, 32)), {"where": [True]}),
    ],
)
def test_it_refuses_what_exact_search_does_in_its_words(index, rows, queries, options):
    options = {"k": 3} | options
    with pytest.raises((ValueError, TypeError, IndexError)) as exact:
        pe.top_k(queries, rows, **options)
    for effort in {}, {"beam": 10}:
        with pytest.raises(exact.type) as ours:
            index.top_k(queries, **options, **effort)
        assert str(ours.value) == str(exact.value)


@pytest.mark.parametrize(
    "option", [{"recall": 0}, {"recall": 95}, {"recall": np.nan}, {"recall": "1"}, {"beam": 0}]
)
def test_a_bad_effort_is_named(index, rows, option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        index.top_k(rows[0], 3, **option)


@pytest.mark.parametrize(
    "option",
    [
        {"items": np.ones(4)},
        {"items": np.ones((4, 2), int)},
        {"metric": "angle"},
        {"bias": np.ones(3)},
        {"bias": "price"},
        {"queries": np.ones((3, 3))},
        {"queries": np.ones((0, 2))},
        {"queries": [[1.0, np.nan]]},
    ],
)
def test_a_bad_argument_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option)).replace("items", "table")):
        pe.Index(**{"items": np.ones((4, 2))} | option)


def test_it_keeps_its_own_bias_and_shape(rows, queries):
    table, bias = rows[:500].copy(), np.linspace(0, 1, 500, dtype="f4")
    index = pe.Index(table, bias=bias)
    expected = index.top_k(queries, 3, beam=9)
    bias[:] = 0
    table.resize((1000, 16), refcheck=False)
    assert_array_equal(index.top_k(queries, 3, beam=9), expected)


def test_a_build_shows_progress_only_on_a_terminal_and_stops_at_ctrl_c(rows, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    def link(self, nodes):
        rounds.append(len(nodes))
        if len(rounds) == 30:
            os.kill(os.getpid(), signal.SIGINT)
        original(self, nodes)

    original = builder.Builder._link
    monkeypatch.setattr(builder.Builder, "_link", link)
    monkeypatch.setattr(follower, "_ROWS_WORTH_A_BAR", 0)
    monkeypatch.setattr(follower, "_SECONDS_BEFORE_A_BAR", 0)
    for is_terminal in True, False:
        rounds = []
        monkeypatch.setattr(sys, "stderr", screen := Screen())
        with pytest.raises(KeyboardInterrupt):
            pe.Index(rows)
        assert len(rounds) == 30
        assert ("/3000" in screen.getvalue()) == is_terminal
