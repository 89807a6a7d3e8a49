"""Valid training calls are bent out of shape. Each must follow the lookup, or change nothing."""

import numpy as np
import reference
from fuzzing import BENDS, SCALARS, attempt, cases, fuzz, ints, random_table
from helpers import make_bags
from training_reference import METHODS, Model, assert_gradient, backward, joined

import pyembed as pe


@fuzz
@cases
def test_embedding_bag_backward(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    table, mode = random_table(rng), ["sum", "mean", "max"][seed % 3]
    ids, offsets = make_bags(rng, len(table), rng.integers(0, 6, rng.integers(1, 5)))
    arguments = {"grad_output": rng.standard_normal((len(offsets) - 1, table.shape[1]))}
    arguments |= {"input": ids, "offsets": offsets[:-1]}
    if mode != "max" and out:
        arguments["per_sample_weights"] = rng.random(len(ids))

    def differentiate(**given):
        return pe.embedding_bag_backward(weight=table, mode=mode, **given)

    result, bent = attempt(differentiate, arguments, bends, isa)
    if result is not None and bent["offsets"] is not None:
        ids, weights = ints(bent["input"]), bent.get("per_sample_weights")
        offsets, values = [*ints(bent["offsets"]), len(ids)], reference.decode(table).astype("f4")
        weights = None if weights is None else np.array(weights, "f8")
        expected = backward(values, bent["grad_output"], ids, offsets, mode, weights)
        assert_gradient(result, expected, table.shape[1])


@fuzz
@cases
def test_step(seed, bends, isa, out):
    rng = np.random.default_rng(seed)
    method, poolings = METHODS[seed % 4], list(rng.choice(["sum", "mean", "max"], 3))
    tables = [rng.standard_normal((9, rng.integers(1, 70)), "f4") for _ in range(2)]
    models = [Model(table, method, 0.5, eps=0.1) for table in tables]
    lookup = pe.TableBatch(
        tables, feature_table_map=[0, 1, 0], pooling=poolings, on_missing="prune"
    )
    optimizer, batch = pe.Optimizer(lookup, method, 0.5, eps=0.1), rng.integers(0, 4)
    ids, offsets = make_bags(rng, 10, rng.integers(0, 6, 3 * batch))
    given = {"grad_output": rng.standard_normal((batch, lookup.columns[-1].stop))}
    given |= {"indices": ids - 1, "offsets": offsets}
    if "max" not in poolings:
        given["per_sample_weights"] = rng.random(len(ids))
    for which, bend, number in bends:
        value = given[name := list(given)[which % len(given)]]
        with np.errstate(all="ignore"):
            is_array = isinstance(value, np.ndarray)
            given[name] = BENDS[bend](value, number) if is_array else SCALARS[number % len(SCALARS)]
    try:
        with pe.use_isa(isa):
            optimizer.step(**given)
    except (TypeError, ValueError, IndexError) as error:
        message = str(error)
    else:
        message, grad = None, np.array(given.pop("grad_output"), "f8")
        assert lookup(**given).shape == grad.shape
        ids, offsets, batch = ints(given["indices"]), ints(given["offsets"]), len(grad)
        weights = given.get("per_sample_weights")
        weights = None if weights is None else np.array(weights, "f8")
        found = [
            backward(models[f % 2].values, grad[:, at], ids, offsets[f * batch :], pooling, weights)
            for f, (at, pooling) in enumerate(zip(lookup.columns, poolings, strict=True))
        ]
        models[0].step(joined(found[0], found[2]))
        models[1].step(found[1])
    assert message is None or (bends and any(name in message for name in given))
    assert optimizer.steps == (message is None)
    for table, model in zip(tables, models, strict=True):
        np.testing.assert_allclose(table, model.values, *((0, 0) if message else (1e-4, 1e-4)))
