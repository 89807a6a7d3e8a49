"""The first passes of top_k must discard most rows, and never one of the best."""

from itertools import product

import numpy as np
import pytest
from search_reference import (
    KIND_NAMES,
    KINDS,
    METRICS,
    assert_best,
    random_table,
    sieve,
    table_of,
)

import pyembed as pe

PANELS = "panel", "dot"
SIEVED = [(name, kind) for name in PANELS for kind in KINDS]
SIEVED += [("row", kind) for kind in KINDS if "int" in kind[0]]
each_sieve = pytest.mark.parametrize(
    ("name", "kind"), SIEVED, ids=[f"{name}-{'-'.join(kind)}" for name, kind in SIEVED]
)


def assert_same_as_unsieved(name, queries, table, k, **options):
    with sieve("none"):
        expected = pe.top_k(queries, table, k, **options)
    with sieve(name) as probe:
        result = pe.top_k(queries, table, k, **options)
    assert np.array_equal(result[1], expected[1]), options
    assert np.array_equal(result[0], expected[0]), options
    return probe.discarded / len(queries) / len(table)


@each_sieve
def test_most_rows_are_discarded(isa, rng, name, kind):
    for dim in 7, 32, 77, 128, 270:
        table = random_table(rng, kind, 601, dim)
        queries = rng.standard_normal((6, dim), np.float32)
        for metric in METRICS:
            assert assert_same_as_unsieved(name, queries, table, 2, metric=metric) > 0.75
            options = {"rows": rng.integers(0, 601, 333), "bias": rng.standard_normal(601) / 9}
            assert assert_same_as_unsieved(name, queries, table, 5, metric=metric, **options) > 0.3


def hard_tables(rng, dim):
    normal = rng.standard_normal((200, dim))
    yield normal[0] + normal * 10.0 ** rng.uniform(-7, -1)  # closer than the sieve can tell
    yield normal / 4 + 200  # far from the origin
    yield normal * 10.0 ** rng.uniform(-6, 2, (200, 1))
    yield normal * (rng.random((200, dim)) < 0.03)
    yield np.repeat(normal[:, :1], dim, axis=1)
    yield (rng.random((200, dim)) < 0.97) * rng.uniform(1, 1.1, (200, 1))  # the largest sums


def hard_queries(rng, rows):
    dim = rows.shape[1]
    normal, spike = rng.standard_normal(dim), np.eye(dim)[rng.integers(dim)]
    sizes = [normal * size for size in (0, 1e-30, 1e-11, 1e10, 1e25)]
    same_sign = [np.ones(dim), -np.ones(dim), np.abs(normal)]
    return np.float32([normal, rows[0], -rows[-1], normal + 1000 * spike, *same_sign, *sizes])


@each_sieve
def test_hard_tables(isa, rng, name, kind):
    for dim in int(rng.integers(1, 40)), int(rng.integers(120, 300)):
        for values in hard_tables(rng, dim):
            table, queries = table_of(values, kind), hard_queries(rng, values)
            for metric in METRICS:
                assert_same_as_unsieved(name, queries, table, 3, metric=metric)


@pytest.mark.parametrize(("name", "fmt"), [("row", "int8"), *product(PANELS, ["int8", "int4"])])
def test_rows_that_gain_all_that_rounding_the_query_loses(isa, rng, name, fmt):
    """Beside its spike the query rounds to zeros, so its residue is all that tells rows apart."""
    signs = rng.choice([-1.0, 1.0], 64)
    query = np.append(1000, signs[1:])[None]
    values = np.tile(signs, (300, 1))
    values[:, 0] = signs[0] = 1
    gains = np.linspace(0, 0.3, 300)  # each row is a little better than the last
    with sieve(name):
        result = pe.top_k(query, table := pe.quantize(values, fmt), 1, bias=gains)
    assert_best(result, query, table, 1, bias=gains)
    assert result[1] == 299


@pytest.mark.parametrize("name", PANELS)
def test_rows_that_gain_all_that_rounding_them_loses(isa, rng, name):
    """Beside its spike a float row rounds to zeros."""
    query = np.append(0, rng.choice([-1.0, 1.0], 63))[None]
    table = np.float32(query * np.linspace(0.9, 1, 300)[:, None])
    table[:, 0] = 200
    with sieve(name):
        assert pe.top_k(query, table, 1)[1] == 299


@pytest.mark.parametrize("name", ["row", *PANELS])
@pytest.mark.parametrize("metric", METRICS)
def test_any_bits_in_a_scale_a_value_or_a_bias(isa, rng, name, metric):
    queries = hard_queries(rng, rng.standard_normal((2, 12)))
    bias = rng.choice([0, 0, 0, 1e9, -np.inf, np.nan], 900)
    for fmt, size in ("int8", 20), ("int4", 10), ("int2", 7), ("fp32", 48), ("fp16", 24):
        table = pe.Table.from_packed(rng.integers(0, 256, (900, size), np.uint8), fmt)
        for k in 1, 200:
            assert_same_as_unsieved(name, queries, table, k, metric=metric)
            assert_same_as_unsieved(name, queries, table, k, metric=metric, bias=bias)


@pytest.mark.parametrize(
    ("name", "fmt"), [("row", "int8"), *product(PANELS, ["int8", "int4", "fp16"])]
)
def test_the_widest_rows(isa, rng, name, fmt):
    values = (rng.random((130, 4096)) < 0.99) * rng.uniform(0.5, 2, (130, 1))
    table, queries = pe.quantize(values, fmt), hard_queries(rng, values)[:7]
    assert sum(assert_same_as_unsieved(name, queries, table, 1, metric=m) for m in METRICS) > 0.2


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
def test_large_searches_are_sieved(rng, kind):
    table, queries = random_table(rng, kind, 4000, 16), rng.standard_normal((30, 16))
    for count in [1, 30] if "int" in kind[0] else [30]:
        with sieve() as probe:
            pe.top_k(queries[:count], table, 5)
        assert probe.discarded > 0.9 * count * 4000
