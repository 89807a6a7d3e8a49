"""Steps near the ends of a format's range, and tables that lie among each other."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from training_reference import METHODS

import pyembed as pe


def step(table, gradient, method, rate, count=1, **options):
    optimizer = pe.Optimizer(pe.TableBatch([table]), method, rate, **options)
    for _ in range(count):
        optimizer.step(np.float32(gradient), [0], [0, 1])
    return optimizer.state[0]


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_a_step_stops_at_the_largest_finite_value(isa, dtype, stochastic):
    largest, signs = float(finfo(dtype).max), np.resize([1.0, -1.0], (1, 37))
    table = (signs * largest * 0.99).astype(dtype)
    table[0, 5] = np.nan
    step(table, signs * -largest, "sgd", 2, stochastic_rounding=stochastic)
    np.testing.assert_array_equal(
        table.astype(float), np.where(np.arange(37) == 5, np.nan, signs * largest)
    )


@pytest.mark.parametrize("mode", ["decoupled", "l2"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_no_method_stores_infinity_or_nan(isa, dtype, method, mode):
    table = np.full((1, 19), finfo(dtype).max, dtype)
    gradient = np.resize([1, -1], (1, 19)) * (3e38 if method == "sgd" else 2e18)
    state = step(table, gradient, method, 1e6, 200, weight_decay=100, weight_decay_mode=mode)
    assert all(np.isfinite(each.astype(float)).all() for each in [table, *state.values()])


def test_column_slices_are_not_compared_in_pairs(monkeypatch):
    matrix, compared, shares = np.zeros((4, 4000), np.float32), [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *both: compared.append(1) or shares(*both))
    pe.Optimizer(pe.TableBatch(np.split(matrix, 2000, axis=1)), "sgd")
    assert len(compared) < 2000


def test_views_are_refused_just_when_they_share_memory(rng):
    flat = np.zeros(400, np.float32)
    for _ in range(300):
        views = []
        for width in rng.integers(1, 5, 3):
            pitch, start = rng.choice([12, 24, 24, 36]), rng.integers(100)
            rows = flat[start : start + pitch * rng.integers(1, 6)].reshape(-1, pitch)
            views.append(rows[:: rng.choice([1, -1]), :width])
        batch = pe.TableBatch(views)
        pairs = [(views[a], views[b]) for a, b in [(0, 1), (0, 2), (1, 2)]]
        if any(a.ctypes.data == b.ctypes.data and a.shape == b.shape for a, b in pairs):
            continue  # they may be one table
        if any(np.shares_memory(*pair) for pair in pairs):
            with pytest.raises(ValueError, match="share memory"):
                pe.Optimizer(batch, "sgd")
        else:
            pe.Optimizer(batch, "sgd")
