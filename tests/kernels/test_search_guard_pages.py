"""Scoring and search read and write nothing outside their arrays."""

import numpy as np
import pytest
from guard import Guarded
from search_reference import KIND_NAMES, KINDS, METRICS, random_table, sieve

import pyembed as pe

ROOMS = [Guarded() for _ in range(6)]


def guarded_table(table, at_end):
    if isinstance(table, np.ndarray):
        return ROOMS[0].place(table, at_end)
    exponent = {"exponent_bits": table.exponent_bits, "exponent_bias": table.exponent_bias}
    packed = ROOMS[0].place(table.packed, at_end)
    return pe.Table.from_packed(
        packed, table.format, dim=table.shape[1], layout=table.layout, **exponent
    )


@pytest.mark.parametrize("kind", KINDS, ids=KIND_NAMES)
def test_every_array_against_a_guard_page(isa, rng, kind):
    for dim in [*range(1, 20), 31, 33, 63, 65, 127, 129, 255, 257]:
        count, metric = int(rng.choice([1, 3, 17, 64, 65, 70])), METRICS[dim % 3]
        free = random_table(rng, kind, count, dim)
        arrays = [
            rng.standard_normal((rng.choice([1, 5]), dim), np.float32),
            rng.standard_normal(count, np.float32),
            np.append(rng.integers(0, count, rng.integers(0, 20)), [0, count - 1]).astype("i4"),
            rng.integers(0, count, 3),
        ]
        expected = pe.score(arrays[0], free, metric=metric, bias=arrays[1])
        best = pe.top_k(arrays[0], free, 2, metric=metric, bias=arrays[1], exclude=arrays[3])
        for at_end in True, dim % 4 != 0:
            table = guarded_table(free, at_end)
            placed = [room.place(a, at_end) for room, a in zip(ROOMS[1:], arrays, strict=False)]
            queries, bias, rows, exclude = placed
            options = {"metric": metric, "bias": bias}
            for given, due in (None, expected), (rows, expected[:, rows]):
                out = ROOMS[5].place(np.zeros_like(due), at_end)
                assert np.array_equal(pe.score(queries, table, given, out=out, **options), due)
            for name in "row", "panel", "dot":
                with sieve(name):
                    pe.top_k(queries, table, 2, rows=rows, **options)
                    result = pe.top_k(queries, table, 2, exclude=exclude, **options)
                assert np.array_equal(result, best)
