"""An optimiser over a LiveTable that grows, and is read, while it trains."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import W
from training_reference import METHODS, Model

import pyembed as pe


@pytest.mark.parametrize("method", METHODS)
def test_appended_rows_get_fresh_state(rng, method):
    live = pe.LiveTable(W[:0])
    optimizer = pe.Optimizer(pe.TableBatch([live]), method, 0.5, eps=0.1)
    model = Model(np.ones((300, 8)), method, 0.5, eps=0.1)
    for count in 1, 2, 70, 71, 300:
        live.append(np.ones((count - len(live), 8)))
        grad = rng.standard_normal((count, 8))
        optimizer.step(grad, {0: np.arange(count)})
        model.step(dict(enumerate(grad)))
    live.append(W)
    for each in optimizer, pickle.loads(pickle.dumps(optimizer)):
        np.testing.assert_allclose(each.lookup({0: np.arange(300)}), model.values, atol=1e-5)
        for key, state in each.state[0].items():
            np.testing.assert_allclose(state[:300], model.state[key], 1e-5, 1e-6)
            assert (len(state), state[300:].any()) == (304, False)


def test_its_source_never_changes(tmp_path):
    pe.save(tmp_path / "w", {"w": W})
    mapped = pe.load(tmp_path / "w", mmap=True)["w"]
    live = pe.LiveTable(mapped)
    pe.Optimizer(pe.TableBatch([live]), "sgd", 1).step(np.ones((1, 8)), [1], [0, 1])
    assert (live.dequantize()[1, 0], mapped.dequantize()[1, 0]) == (9, 10)
    with pytest.raises(ValueError, match="table 0 is read-only"):
        pe.Optimizer(pe.TableBatch([live[:2]]), "sgd")


def test_readers_get_whole_rows_and_no_step_is_lost_to_an_append():
    live, rows = pe.LiveTable(np.zeros((64, 8192), "f4")), np.arange(64)
    optimizer, grad = pe.Optimizer(pe.TableBatch([live]), "sgd", 1), -np.ones((1, 8192), "f4")

    def train():
        for _ in range(100):
            optimizer.step(grad, rows, [0, 64])

    with ThreadPoolExecutor(1) as threads:
        training = threads.submit(train)
        while not training.done():
            seen = pe.embedding(rows, live)
            assert (seen == seen[:, :1]).all()
            if len(live) < 300:
                live.append(np.zeros((10, 8192)))
        training.result()
    assert (pe.embedding(rows, live) == 100).all()


def test_a_checkpoint_during_training_has_rows_and_state_of_one_moment(tmp_path):
    live, rows = pe.LiveTable(np.zeros((500, 64), "f4")), np.arange(500)
    optimizer = pe.Optimizer(pe.TableBatch([live]), "rowwise_adagrad", 1, eps=0)
    totals = np.cumsum([0, *np.arange(1, 301) ** -0.5])

    def train():
        for _ in range(300):
            optimizer.step(-np.ones((1, 64), "f4"), rows, [0, 500])

    with ThreadPoolExecutor(1) as threads:
        training = threads.submit(train)
        for _ in range(5):
            pe.save(tmp_path / "checkpoint", {"table": live, "optimizer": optimizer})
            loaded = pe.load(tmp_path / "checkpoint")
            steps = loaded["optimizer"].steps
            assert (loaded["optimizer"].state[0]["sum"] == steps).all()
            np.testing.assert_allclose(loaded["table"].dequantize(), totals[steps], 1e-4)
        training.result()


@pytest.mark.parametrize("method", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_a_checkpoint_resumes_on_live_tables(tmp_path, method):
    optimizer = pe.Optimizer(pe.TableBatch([W.copy()]), method, learning_rate=1)
    step = np.ones((1, 8), "f4"), [1], [0, 1]
    optimizer.step(*step)
    pe.save(tmp_path / "run", {"optimizer": optimizer})
    resumed = pe.load(tmp_path / "run", live=True)["optimizer"]
    optimizer.step(*step)
    resumed.step(*step)
    assert resumed.lookup(*step[1:]).tobytes() == optimizer.lookup(*step[1:]).tobytes()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_made_together_still_share_a_matrix(duplicate):
    matrix = W.copy()
    together = matrix, pe.TableBatch([matrix]), pe.Optimizer(pe.TableBatch([matrix]), "sgd", 1)
    copied, serving, optimizer = duplicate(together)
    optimizer.step(np.ones((1, 8), "f4"), [1], [0, 1])
    assert (copied[1, 0], serving([1], [0, 1])[0, 0], matrix[1, 0]) == (9, 9, 10)
