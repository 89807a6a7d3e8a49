"""The interaction and its gradients in float64, by whole matrix products."""

import numpy as np


def _features(dense, pooled):
    dense = np.asarray(dense).astype("f8")
    return np.hstack([dense, np.asarray(pooled).astype("f8").reshape(len(dense), -1)]).reshape(
        len(dense), -1, dense.shape[1]
    )


def interact(dense, pooled):
    features = _features(dense, pooled)
    first, second = np.triu_indices(features.shape[1], 1)
    return np.hstack([features[:, 0], (features @ features.swapaxes(1, 2))[:, first, second]])


def interact_backward(gradient, dense, pooled):
    features, gradient = _features(dense, pooled), np.asarray(gradient).astype("f8")
    batch, count, dim = features.shape
    first, second = np.triu_indices(count, 1)
    weights = np.zeros((batch, count, count))
    weights[:, first, second] = weights[:, second, first] = gradient[:, dim:]
    sums = weights @ features
    return sums[:, 0] + gradient[:, :dim], sums[:, 1:].reshape(np.shape(pooled))


def whole_numbers(rng, batch, count, dim, dtypes=("f4", "f4", "f4")):
    """A gradient, dense and pooled whose sums are exact in float32, in any order."""
    widths = dim + count * (count + 1) // 2, dim, count * dim
    return [
        rng.integers(-9, 10, (batch, width)).astype(dtype)
        for width, dtype in zip(widths, dtypes, strict=True)
    ]
