"""The oracle for training: plain loops in float64, written from the formulas."""

import numpy as np

METHODS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def backward(values, grad, ids, offsets, mode, weights=None, padding=None):
    """{row: gradient}. Offsets are closed. The id -1 adds nothing but counts in a mean."""
    sums = {}
    for bag, own in enumerate(np.asarray(grad, np.float64)):
        counted = [at for at in range(offsets[bag], offsets[bag + 1]) if ids[at] != padding]
        used = [at for at in counted if ids[at] != -1]
        winners = values[[ids[at] for at in used]].argmax(0) if used and mode == "max" else None
        for place, at in enumerate(used):
            share = np.where(winners == place, own, 0) if mode == "max" else own
            factor = 1 if weights is None else float(weights[at])
            factor /= len(counted) if mode == "mean" else 1
            sums[int(ids[at])] = sums.get(int(ids[at]), 0) + share * factor
    return sums


def joined(*gradients):
    rows = {row for each in gradients for row in each}
    return {row: sum(each[row] for each in gradients if row in each) for row in rows}


def assert_gradient(actual, expected, dim, tolerance=1e-5):
    rows, sums = actual
    assert rows.dtype == np.int64
    assert rows.tolist() == sorted(expected)
    due = np.array([expected[row] for row in sorted(expected)]).reshape(len(rows), dim)
    assert sums.shape == due.shape
    np.testing.assert_allclose(sums, due, 0, tolerance * np.abs(due).max(initial=1))


class Model:
    """One table and its optimiser."""

    def __init__(self, values, method, learning_rate, eps=1e-8, betas=(0.9, 0.999), **decay):
        self.values, self.method = values.astype(np.float64), method
        self.rate, self.eps, self.betas, self.steps = learning_rate, eps, betas, 0
        self.decay, self.is_l2 = decay.get("weight_decay", 0), "weight_decay_mode" in decay
        self.first, self.second = np.zeros((2, *values.shape))

    def step(self, gradients):
        self.steps += 1
        for row, gradient in gradients.items():
            if self.is_l2:
                gradient = gradient + self.decay * self.values[row]
            else:
                self.values[row] *= 1 - self.rate * self.decay
            self.values[row] -= self.rate * self._direction(row, gradient)

    def _direction(self, row, gradient):
        if self.method == "sgd":
            return gradient
        if self.method != "adam":
            self.first[row] += gradient**2 if self.method == "adagrad" else np.mean(gradient**2)
            return gradient / (np.sqrt(self.first[row]) + self.eps)
        one, two = self.betas
        self.first[row] = one * self.first[row] + (1 - one) * gradient
        self.second[row] = two * self.second[row] + (1 - two) * gradient**2
        correction = np.sqrt(1 - two**self.steps) / (1 - one**self.steps)
        return correction * self.first[row] / (np.sqrt(self.second[row]) + self.eps)

    @property
    def state(self):
        return {
            "sgd": {},
            "adagrad": {"sum": self.first},
            "rowwise_adagrad": {"sum": self.first[:, 0]},
            "adam": {"exp_avg": self.first, "exp_avg_sq": self.second},
        }[self.method]
