"""The oracle for scores and searches, in float64 NumPy, and the inputs that their tests share."""

import contextlib
import types

import numpy as np
import reference
from helpers import make_table

import pyembed as pe
from pyembed._kernels import search

METRICS = ["dot", "cosine", "l2"]
KINDS = [*reference.KINDS, ("fp8", "e5m2"), ("fp64", "matrix")]
KIND_NAMES = ["-".join(kind) for kind in KINDS]
UNIT = 2.0**-24


def table_of(values, kind):
    fmt, variant = kind
    if fmt == "fp64":
        return values.astype(np.float64)
    if variant == "e5m2":
        packed = reference.encode_fp8(values, 5, 15)
        return pe.Table.from_packed(packed, "fp8", exponent_bits=5, exponent_bias=15)
    packed = reference.encode(values, fmt, variant)
    return pe.Table.from_packed(packed, fmt, dim=values.shape[1], layout=variant)


def random_table(rng, kind, rows, dim):
    """The bits after a row's last code are set: they mean nothing."""
    if kind[0] not in ("int4", "int2") or not (spare := -dim * int(kind[0][3]) % 8):
        return table_of(rng.standard_normal((rows, dim)), kind)
    packed = make_table(rng, kind[0], dim, kind[1], rows).packed.copy()
    packed[:, -1 if kind[1] == "tbe" else -5] |= np.uint8(0xFF00 >> spare & 0xFF)
    return pe.Table.from_packed(packed, kind[0], dim=dim, layout=kind[1])


def scores_and_bounds(queries, table, metric, bias=None):
    """Each is (queries, rows). The bounds are those of docs/guarantees.md."""
    queries = np.atleast_2d(queries).astype(np.float32).astype(np.float64)
    values = reference.decode(table).astype(np.float32).astype(np.float64)
    margin = (values.shape[1] / 4 + 16) * UNIT
    if metric == "l2":
        scores = np.array([np.square(values - query).sum(1) for query in queries])
        bounds = margin * scores
    elif metric == "cosine":
        lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(values, axis=1))
        scores = queries @ values.T / np.where(lengths == 0, 1, lengths)
        bounds = np.full_like(scores, 2 * margin)
    else:
        sizes = np.abs(values)
        if getattr(table, "format", None) in reference.INT_BITS:
            _, scale, low = reference.split_row(
                table.packed, table.format, table.layout, table.shape[1]
            )
            sizes = 0 * sizes + np.abs(scale) * (2 ** reference.INT_BITS[table.format] - 1)
            sizes += np.abs(low)
        scores, bounds = queries @ values.T, margin * np.abs(queries) @ sizes.T
    if bias is not None:
        scores = scores + np.asarray(bias).astype(np.float32)
        bounds = bounds + UNIT * np.abs(scores)
    return scores, bounds


def assert_scored(actual, queries, table, metric, bias=None):
    expected, bounds = scores_and_bounds(queries, table, metric, bias)
    assert actual.dtype == np.float32
    assert actual.shape == (*np.shape(queries)[:-1], len(table))
    wrong = ~(np.abs(actual - expected) <= bounds)
    assert not wrong.any(), (np.argwhere(wrong)[:3], (actual - expected)[wrong][:3])


def best_of(scores, k, metric, rows=None, exclude=()):
    """Ranks one query's scores of every row."""
    rows = np.setdiff1d(np.arange(len(scores)) if rows is None else rows, exclude).astype(np.int64)
    rows = rows[~np.isnan(scores[rows])]
    rows = rows[np.argsort(scores[rows] if metric == "l2" else -scores[rows], kind="stable")][:k]
    worst = np.full(k - len(rows), np.inf if metric == "l2" else -np.inf, np.float32)
    return np.append(scores[rows], worst), np.append(rows, np.full(len(worst), -(2**63)))


def assert_best(result, queries, table, k, metric="dot", rows=None, exclude=None, bias=None):
    """Compares with the scores of each query alone. `rows` and `exclude` have a bag for each."""
    assert [(part.dtype, part.shape) for part in result] == [
        (dtype, (len(queries), k)) for dtype in (np.float32, np.int64)
    ]
    for q, query in enumerate(queries):
        alone = pe.score(query, table, metric=metric, bias=bias)
        bags = None if rows is None else rows[q], () if exclude is None else exclude[q]
        scores, best = best_of(alone, k, metric, *bags)
        assert np.array_equal(result[1][q], best), (q, result[1][q], best)
        assert np.array_equal(result[0][q], scores), q


@contextlib.contextmanager
def sieve(name=None):
    """Forces a first pass. Afterwards, `discarded` is how many pairs it ruled out."""
    probe = types.SimpleNamespace()
    search.start_probe(name)
    try:
        yield probe
    finally:
        probe.discarded = search.stop_probe()
