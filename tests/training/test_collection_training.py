"""Steps on a Collection give the bits of steps on a matrix, whatever becomes of its keys."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyembed as pe

METHODS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "dim", "pooling"), [("f4", 37, "max"), ("f2", 64, "mean")])
def test_the_bits_are_those_of_a_matrix(isa, rng, method, dtype, dim, pooling):
    matrix, keys = rng.standard_normal((900, dim)).astype(dtype), rng.permutation(10**6)[:900]
    items = pe.Collection.from_table(matrix, keys, columns={"n": np.arange(900)})
    live, options = pe.LiveTable(matrix), {"weight_decay": 0.1, "weight_decay_mode": "l2"}
    plain, keyed, numbered = (
        pe.Optimizer(pe.TableBatch([each], pooling=pooling), method, 0.1, **options)
        for each in (matrix, items, live)
    )
    for step in range(6):
        pe.set_num_threads(1 + step % 3)
        rows, gradient = rng.zipf(1.1, (400, 20)) % 900, rng.standard_normal((400, dim))
        plain.step(gradient, {0: rows}), numbered.step(gradient, {0: rows})
        keyed.step(gradient, {0: keys[rows]})
    assert_array_equal(pe.embedding(keys, items), matrix)
    assert_array_equal(live.dequantize(), matrix)
    assert (items.version, items.column("n", keys).tolist()) == (7, list(range(900)))
    for name, state in plain.state[0].items():
        assert_array_equal(keyed.state[0][name], state)
        assert_array_equal(numbered.state[0][name], state)


def adagrad_over(items):
    return pe.Optimizer(pe.TableBatch([items]), "adagrad", 1.0, eps=0)


def sums(optimizer):
    keys = optimizer.lookup.tables[0].keys().tolist()
    return dict(zip(keys, optimizer.state[0]["sum"][:, 0].tolist(), strict=True))


def test_a_key_in_a_removed_ones_place_starts_afresh(rng):
    items, due = pe.Collection(2, capacity=300), {}
    optimizer = adagrad_over(items)
    for step in range(60):
        keys = [str(key) for key in np.unique(rng.integers(0, 20 * step + 50, 100))]
        for key in [*items.admit(keys), *keys[:5]]:
            due.pop(key, None)
        items.remove(keys[:5]), items.admit(keys[:3])
        optimizer.step(np.ones((1, 2)), {0: [keys]})
        due |= {key: due.get(key, 0) + 1 for key in keys[:3] + keys[5:]}
        if step % 7 == 6:
            assert sums(optimizer) == due


@pytest.mark.parametrize("spell", [int, str])
def test_a_key_that_goes_during_a_step_passes_its_gradient_to_nobody(spell):
    keys = list(map(spell, range(40)))
    items = pe.Collection.from_table(np.zeros((2, 2), "f4"), keys[:2])

    class Late:
        def __array__(self, *arguments, **options):
            items.remove(keys[0])
            for _ in range(3):  # until there is a generation in which its id is free
                items.upsert(keys[2:], np.zeros((38, 2)))
            return np.ones((1, 2), "f4")

    (optimizer := adagrad_over(items)).step(Late(), {0: [keys[:2]]})
    assert pe.embedding(keys[1:], items)[:, 0].tolist() == [-1] + [0] * 38
    assert sums(optimizer) == dict.fromkeys(keys[2:], 0) | {keys[1]: 1}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("way", ["pickle", "file", "mapped"])
def test_a_run_resumes_from_a_checkpoint(tmp_path, rng, method, way):
    items = pe.Collection(5, capacity=200)
    optimizer = pe.Optimizer(pe.TableBatch({"item": items}), method, 0.1)
    batches = [rng.integers(0, 1000, (10, 6)).astype(str) for _ in range(12)]

    def train(run, batches):
        for batch in batches:
            run["items"].admit(batch)
            run["optimizer"].step(run["optimizer"].lookup({"item": batch}) + 1, {"item": batch})

    train(run := {"items": items, "optimizer": optimizer}, batches[:8])
    items.remove(batches[7][0])
    pe.save(tmp_path / "run", run)
    resumed = pe.load(tmp_path / "run", mmap=way == "mapped", live=True)
    resumed = pickle.loads(pickle.dumps(run)) if way == "pickle" else resumed
    for each in run, resumed:
        train(each, batches[6:8] * 2)
    keys = np.concatenate(batches[6:8])
    assert_array_equal(pe.embedding(keys, resumed["items"]), pe.embedding(keys, items))


def test_a_gradient_that_is_too_large_names_its_key():
    optimizer = adagrad_over(pe.Collection.from_table(np.zeros((1, 2), "f4"), ["tea"]))
    with pytest.raises(ValueError, match="gives key 'tea' of table 0"):
        optimizer.step(np.full((1, 2), 1e30), {0: [["tea"]]})
    assert (optimizer.steps, optimizer.lookup.tables[0].version) == (0, 1)
