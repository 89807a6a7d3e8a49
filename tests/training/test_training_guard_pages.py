"""Backward passes with every array flush against a page that faults."""

import contextlib
import threading

import numpy as np
import pytest
import reference
from guard import Guarded
from helpers import make_table
from reference import FLOAT_DTYPES, KINDS
from training_reference import METHODS, Model, assert_gradient, backward

import pyembed as pe
from pyembed._training.backward import weights_gradient

WIDTHS = [*range(1, 35), 47, 63, 64, 65, 127, 128, 129, 255]
IDS, OFFSETS = np.array([0, 2, 1, 2, 2]), np.array([0, 1, 1, 5])
ROOMS = [Guarded() for _ in range(7)]


def placed(at_end, *arrays):
    return [room.place(array, at_end) for room, array in zip(ROOMS, arrays, strict=False)]


@pytest.mark.parametrize("fmt", FLOAT_DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_steps(isa, rng, method, fmt):
    for dim in WIDTHS:
        values = rng.standard_normal((3, dim)).astype(FLOAT_DTYPES[fmt])
        grad, weights = rng.standard_normal((3, dim), "f4"), rng.random(5, "f4")
        decay = {"weight_decay": 0.5, "weight_decay_mode": "l2"} if dim % 3 == 0 else {}
        model = Model(values, method, 0.5, eps=0.1, **decay)
        zeros = [np.zeros(state.shape, "f4") for state in model.state.values()]
        model.step(backward(values, grad, IDS, OFFSETS, "sum", weights))
        for at_end in False, True:
            ids = IDS if at_end else IDS.astype("i4")
            table, *arrays = placed(at_end, values, grad, ids, OFFSETS, weights, *zeros)
            optimizer = pe.Optimizer(pe.TableBatch([table]), method, 0.5, eps=0.1, **decay)
            optimizer._adopt_state(0, dict(zip(model.state, arrays[4:], strict=True)))
            optimizer.step(*arrays[:4])
            assert np.abs(table.astype("f8") - model.values).max() < 0.04


@pytest.mark.parametrize(("fmt", "layout"), KINDS)
def test_gradients_that_read_the_table(isa, rng, fmt, layout):
    for dim in WIDTHS[:: 1 if layout == "torch" else 3]:
        stored, grad = (
            make_table(rng, fmt, dim, layout, rows=3),
            rng.standard_normal((3, dim), "f4"),
        )
        values = reference.decode(stored).astype("f4")
        expected = backward(values, grad, IDS, OFFSETS, "max")
        for at_end in False, True:
            packed, gradient, ids, offsets = placed(at_end, stored.packed, grad, IDS, OFFSETS[:-1])
            call = gradient, ids, pe.Table.from_packed(packed, fmt, dim=dim, layout=layout), offsets
            assert_gradient(pe.embedding_bag_backward(*call, mode="max"), expected, dim)
            dots = (values[IDS] * grad[[0, 2, 2, 2, 2]]).sum(1)
            assert np.abs(weights_gradient(*call, mode="sum") - dots).max() < 1e-3


def test_arguments_that_another_thread_rewrites_stay_inside(rng):
    pe.set_num_threads(3)
    (table,) = placed(True, np.zeros((50, 16), "f4"))
    optimizer = pe.Optimizer(pe.TableBatch([table], pooling="max"), "adagrad")
    ids, offsets = rng.integers(0, 50, 40_000), np.arange(0, 40_001, 20)
    grad, done = np.ones((2000, 16), "f4"), threading.Event()

    def meddle():
        while not done.is_set():
            for array in ids, offsets:
                array[1:-1] ^= 1 << 40
                array[1:-1] ^= 1 << 40

    meddler = threading.Thread(target=meddle)
    meddler.start()
    try:
        for _ in range(40):
            with contextlib.suppress(IndexError, ValueError):
                optimizer.step(grad, ids, offsets)
    finally:
        done.set()
        meddler.join()
    assert np.isfinite(table).all()
    assert table.any() == (optimizer.steps > 0)
