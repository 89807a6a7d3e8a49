"""Data for approximate search, and what every result of an Index must satisfy."""

import numpy as np
from numpy.testing import assert_array_equal

import pyembed as pe


def embeddings(rng, count, dim=32):
    """Near a space of few dimensions, as real rows are, and of varied lengths."""
    basis = np.random.default_rng(dim).standard_normal((8, dim))
    rows = rng.standard_normal((count, 8)) @ basis + 0.5 * rng.standard_normal((count, dim))
    return (rows * rng.lognormal(0, 0.2, (count, 1)) / 3).astype(np.float32)


def checked_recall(index, queries, k, bias=None, exclude=None, where=None, **effort):
    """Holds the result to exact search in all but the choice of rows, and returns its recall."""
    items, metric, filters = index.items, index.metric, {"exclude": exclude, "where": where}
    scores, rows = index.top_k(queries, k, **filters, **effort)
    best, best_rows = pe.top_k(queries, items, k, metric=metric, bias=bias, **filters)
    is_row = np.not_equal(best_rows, pe.NO_ROW) & np.not_equal(best_rows, None)
    assert rows.dtype == best_rows.dtype
    assert_array_equal(rows[~is_row], best_rows[~is_row])
    # Among its own rows, exact search drops repeats and whatever is filtered, and sorts the rest.
    own = [each[kept].tolist() for each, kept in zip(rows, is_row, strict=True)]
    again = pe.top_k(queries, items, k, metric=metric, bias=bias, rows=own, **filters)
    assert_array_equal(again[1], rows)
    assert again[0].tobytes() == scores.tobytes()
    return (scores <= best[:, -1:] if metric == "l2" else scores >= best[:, -1:]).mean()


def graph_of(index):
    return index._follower.builder.graph


def graph_recall(index, queries, k=10, beam=40):
    """Of the graph's own proposals, with no exact search to fall back on."""
    index.top_k(queries[0], 1, beam=1)
    rows = index._follower.rows()
    nodes, offsets = graph_of(index).propose(queries, k, beam, 1 << 40)
    names = rows.keys_at(nodes) if isinstance(index.items, pe.Collection) else nodes
    options = {"metric": index.metric, "bias": index.bias}
    best = pe.top_k(queries, index.items, k, **options)[1]
    found = np.split(names, offsets[1:-1])
    return np.mean([np.isin(due, got).mean() for due, got in zip(best, found, strict=True)])
