import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import W, make_bags, read_only
from reference import BF16, FLOAT_DTYPES, offsets_of
from training_reference import METHODS, Model, backward, joined

import pyembed as pe


def columns_of(values, width=8):
    return np.repeat(np.float32(values)[:, None], width, axis=1)


def start(method, dtype="f4", batch={}, **options):  # noqa: B006
    table = W.astype(dtype)
    return table, pe.Optimizer(pe.TableBatch([table], **batch), method, 1, **options)


def snapshot(optimizer):
    tables = [getattr(t, "packed", t) for t in optimizer.lookup._tables.values()]
    states = [array for state in optimizer.state.values() for array in state.values()]
    return [array.tobytes() for array in (*tables, *states)], optimizer.steps


def test_weights_and_means(isa):
    for pooling, rows in ("sum", [1, 8, 97, 1000]), ("mean", [1, 9, 98.5, 1000]):
        table, optimizer = start("sgd", batch={"pooling": pooling})
        optimizer.step(columns_of([1]), [1, 2], [0, 2], [2, 3])
        np.testing.assert_array_equal(table, columns_of(rows))


def test_gradients_are_summed_before_they_are_squared(isa):
    for features, grad in ([0], columns_of([3, 4])), ([0, 0], columns_of([3, 4]).reshape(1, 16)):
        table, optimizer = start("adagrad", batch={"feature_table_map": features})
        optimizer.step(grad, [1, 1], [0, 1, 2])
        assert (table[1, 0], optimizer.state[0]["sum"][:, 0].tolist()) == (9, [0, 49, 0, 0])


def test_several_calls_make_one_step():
    table, optimizer = start("adagrad")
    sequences = pe.TableBatch([table], pooling="none")
    calls = [
        (optimizer.lookup, columns_of([3]), [1], [0, 1]),
        (sequences, columns_of([4]), [1], [0, 1]),
    ]
    optimizer._step_together(calls)
    assert (table[1, 0], optimizer.state[0]["sum"][1, 0], optimizer.steps) == (9, 49, 1)


@pytest.mark.parametrize("eps", [1e-8, 0])
def test_tiny_gradients(isa, eps):
    table, optimizer = start("adagrad", "f2", eps=eps, stochastic_rounding=False)
    optimizer.step(columns_of([0, 1e-4]), [1, 2], [0, 1, 2])
    np.testing.assert_array_equal(table, columns_of([1, 10, 99, 1000]))
    optimizer.step(columns_of([1e-30]), [0], [0, 1])
    assert table[0, 0] == 1


def test_weight_decay(isa):
    table, optimizer = start("rowwise_adagrad", weight_decay=0.1)
    optimizer.step(columns_of([1]), [1], [0, 1])
    assert (table[:, 0].tolist(), optimizer.state[0]["sum"][1]) == ([1, 8, 100, 1000], 1)


def test_a_gradient_with_a_stride_of_zero():
    table, optimizer = start("sgd")
    optimizer.step(np.broadcast_to(np.float32([[2], [3]]), (2, 8)), [0, 1, 2], [0, 2, 3])
    assert table[:, 0].tolist() == [-1, 8, 97, 1000]


def test_a_gradient_that_lies_in_the_table_is_read_first():
    table, optimizer = start("sgd")
    optimizer.step(table[:2], [3, 0, 2], [0, 2, 3])
    assert table[:, 0].tolist() == [0, 10, 90, 999]


def test_clipping_comes_before_the_sum(isa):
    table, optimizer = start("sgd", max_gradient=2)
    optimizer.step(columns_of([5, -7, 1]), [1, 1, 2, 3], [0, 2, 3, 4])
    assert table[:, 0].tolist() == [1, 6, 102, 999]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fmt", FLOAT_DTYPES)
def test_against_the_oracle(isa, rng, method, fmt):
    dims, feature_tables = [3, 64, 45], [0, 1, 2, 1, 0]
    poolings = ["mean", "sum", "max", "max", "sum"]
    options = {"eps": 1e-2, "betas": (0.8, 0.9), "weight_decay": 0.25}
    options |= {"weight_decay_mode": "l2"} if fmt == "bf16" else {}
    tables = [rng.standard_normal((30, dim)).astype(FLOAT_DTYPES[fmt]) for dim in dims]
    lookup = pe.TableBatch(
        tables, feature_table_map=feature_tables, pooling=poolings, on_missing="prune"
    )
    optimizer = pe.Optimizer(lookup, method, 0.1, stochastic_rounding=False, **options)
    models = [Model(table, method, 0.1, **options) for table in tables]
    unit = {"fp32": 1e-5, "fp16": 2**-11, "bf16": 2**-8}[fmt] * 1.01
    for step in range(3):
        bags = [make_bags(rng, 31, [*rng.integers(0, 4, 4), 900 * (step == 1)]) for _ in poolings]
        bags = [(np.where(ids % 2, ids, 0) - 1 + (len(ids) > 99), o) for ids, o in bags]
        grad = rng.standard_normal((5, lookup.columns[-1].stop), "f4")
        found = [[] for _ in tables]
        for t, pooling, columns, bag in zip(
            feature_tables, poolings, lookup.columns, bags, strict=True
        ):
            found[t].append(backward(models[t].values, grad[:, columns], *bag, pooling))
        lengths = [np.diff(offsets) for _, offsets in bags]
        optimizer.step(grad, np.hstack([ids for ids, _ in bags]), lengths=lengths)
        for t, (table, model) in enumerate(zip(tables, models, strict=True)):
            before, touched = model.values.copy(), joined(*found[t])
            model.step(touched)
            np.testing.assert_allclose(table.astype("f8"), model.values, unit, 1e-4)
            untouched = [row not in touched for row in range(30)]
            np.testing.assert_array_equal(table.astype("f8")[untouched], before[untouched])
            assert optimizer.state[t].keys() == model.state.keys()
            for key, state in model.state.items():
                np.testing.assert_allclose(optimizer.state[t][key], state, 1e-4, 1e-4)
            model.values, model.rate = table.astype("f8"), 0.05
        optimizer.learning_rate = 0.05


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_wider_than_the_scratch(rng, threads):
    pe.set_num_threads(threads)
    table, grad = np.zeros((5, 70_001), "f4"), rng.standard_normal((4, 70_001), "f4")
    ids, offsets = make_bags(rng, 5, [4] * 4)
    model = Model(table, "rowwise_adagrad", 1)
    model.step(backward(table, grad, ids, offsets, "sum"))
    pe.Optimizer(pe.TableBatch([table]), "rowwise_adagrad", 1).step(grad, ids, offsets)
    np.testing.assert_allclose(table, model.values, atol=1e-4)


def test_sequences():
    first, second = W.copy(), W.copy()
    optimizer = pe.Optimizer(pe.TableBatch([first, second], pooling="none"), "sgd", 1)
    optimizer.step(columns_of([1, 2, 3, 4, 5]), [1, -1, 1, 0, 2], [0, 1, 3, 3, 5])
    assert (first[:, 0].tolist(), second[:, 0].tolist()) == ([1, 6, 100, 1000], [-3, 10, 95, 1000])


def test_ids_reach_the_rows_that_the_lookup_read():
    for batch, ids, rows in [
        ({"index_remapping": [[3, -1, 1]]}, [0, 1, 2], [1, 8, 100, 998]),
        ({"index_remapping": [{2**40: 2}]}, [2**40, 5, 2**40], [1, 10, 96, 1000]),
        ({"index_remapping": pe.Vocabulary(["a", "b"])}, ["b", "?"], [1, 7, 100, 1000]),
        ({"on_bad_index": "skip"}, [9, 1], [1, 7, 100, 1000]),
        ({"on_bad_index": "row0"}, [9, 1], [-2, 7, 100, 1000]),
        ({"on_missing": "drop"}, [-1, 1], [1, 4, 100, 1000]),
        ({"on_missing": 3}, [-1, 1], [1, 7, 100, 997]),
        ({"padding_idx": 2}, [2, 1], [1, 4, 100, 1000]),
    ]:
        for call in (ids, [0, len(ids)]), ({0: [ids]},):
            table, optimizer = start(
                "sgd", batch={"pooling": "mean", "on_missing": "prune", **batch}
            )
            optimizer.step(columns_of([6]), *call)
            assert table[:, 0].tolist() == rows
            assert (optimizer.lookup.bad_index_count, optimizer.lookup.missing_counts) == (
                0,
                {0: 0},
            )


def test_updates_under_half_a_unit_add_up(isa):
    table = columns_of([1000], 2000).astype("f2")
    optimizer = pe.Optimizer(pe.TableBatch([table]), "sgd", 1)
    for _ in range(400):
        optimizer.step(np.full((1, 2000), 0.125, "f4"), [0], [0, 1])
    values = table[0].astype("f8")
    assert abs(values.mean() - 950) < 0.4
    assert abs(values.std() - 4.33) < 0.3
    assert all(abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.1 for lag in (1, 2, 8, 16))


@pytest.mark.parametrize(
    ("dtype", "value", "unit"),
    [("f2", 0, 2**-24), ("f2", -(2**-20), 2**-24), ("f2", -3, 2**-9), (BF16, 3, 2**-6)],
)
def test_stochastic_rounding_has_no_bias(isa, dtype, value, unit):
    table = np.full((1000, 37), value, dtype)
    call = np.full((1, 37), 0.3 * unit, "f4"), np.arange(1000), [0, 1000]
    pe.Optimizer(pe.TableBatch([table]), "sgd", 1, stochastic_rounding=False).step(*call)
    assert (table == value).all()
    pe.Optimizer(pe.TableBatch([table]), "sgd", 1).step(*call)
    moves = (value - table.astype("f8")) / unit
    assert set(np.unique(moves)) == {0, 1}
    assert abs(moves.mean() - 0.3) < 0.01
    assert np.abs(moves.mean(0) - 0.3).max() < 0.07


@pytest.mark.parametrize("method", METHODS)
def test_the_seed_and_not_the_threads_decide_the_bits(rng, method):
    tables = [rng.standard_normal((rows, 20)).astype("f2") for rows in (9000, 3, 500)]
    lengths = np.repeat([[40], [2], [3]], 1500, axis=1)
    ids = np.hstack([rng.zipf(1.2, n.sum()) % len(t) for n, t in zip(lengths, tables, strict=True)])
    grad, results = rng.standard_normal((1500, 60), "f4"), []
    for threads, seed in (1, 0), (2, 0), (7, 0), (1, 1):
        pe.set_num_threads(threads)
        optimizer = pe.Optimizer(pe.TableBatch(copy.deepcopy(tables)), method, seed=seed)
        optimizer.step(grad, ids, offsets_of(lengths))
        results.append(snapshot(optimizer))
    assert results[0] == results[1] == results[2] != results[3]


def test_steps_from_many_threads_are_all_taken():
    table, optimizer = start("sgd")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: optimizer.step(columns_of([1]), [3], [0, 1]), range(200)))
    assert (table[3, 0], optimizer.steps) == (800, 200)


def test_an_error_changes_nothing(isa):
    lookup = pe.TableBatch({"a": W.copy(), "b": W.copy(), "frozen": W})
    optimizer = pe.Optimizer(lookup, "adam", tables=["a", "b"])
    good = {"grad_output": np.ones((1, 24)), "indices": [0, 1, 2], "offsets": [0, 1, 2, 3]}
    optimizer.step(**good)
    before, last = snapshot(optimizer), np.arange(24)[None] == 23
    for change, error, message in [
        ({"indices": [0, 4, 2]}, IndexError, r"indices\[1\] = 4 \(feature 'b', sample 0\)"),
        ({"indices": [0, 1, 4]}, IndexError, "table 'frozen' of 4 rows"),
        ({"offsets": [0, 2, 1, 3]}, ValueError, r"offsets\[2\] = 1 is below"),
        ({"offsets": [0, 1, 2, 2]}, ValueError, "leaves out"),
        ({"offsets": [0, 1, 3]}, ValueError, "offsets has 3 entries"),
        ({"grad_output": np.ones((1, 16))}, ValueError, r"result has shape \(1, 24\)"),
        ({"grad_output": np.ones(24)}, ValueError, "grad_output has shape"),
        ({"grad_output": [["x"] * 24]}, TypeError, "grad_output must hold real numbers"),
        ({"grad_output": np.where(last, np.nan, 1)}, ValueError, r"grad_output\[0, 23\] = nan"),
        ({"grad_output": np.where(last, -1e300, 1)}, ValueError, "not a finite float32"),
        ({"grad_output": np.full((1, 24), 1e25)}, ValueError, "row 0 of table 'a' .* too large"),
        ({"per_sample_weights": [1, np.inf, 1]}, ValueError, r"per_sample_weights\[1\] = inf"),
        ({"per_sample_weights": [1, 1e25, 1]}, ValueError, "row 1 of table 'b' .* too large"),
        ({"per_sample_weights": [1, 1]}, ValueError, "per_sample_weights"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(**good | change)
        assert snapshot(optimizer) == before


def test_large_gradients_are_refused_only_if_their_sum_overflows():
    table, optimizer = start("sgd")
    with pytest.raises(ValueError, match="row 1 of table 0"):
        optimizer.step(columns_of([3e38]), [0, 1, 1], [0, 3])
    optimizer.step(columns_of([3e38, -3e38]), [1, 1], [0, 1, 2])
    np.testing.assert_array_equal(table, W)


def test_tables_limits_it():
    tables = {
        "a": W.copy(),
        "b": pe.quantize(W, "int4"),
        "c": W.copy(),
        "d": pe.quantize(W, "bf16"),
    }
    for choice in ["c", "d"], [3, 2]:
        optimizer = pe.Optimizer(pe.TableBatch(tables), "sgd", 1, tables=choice)
        optimizer.step(np.ones((1, 32)), [1] * 4, lengths=[1] * 4)
        assert list(optimizer.state) == ["c", "d"]
    assert (tables["a"][1, 0], tables["c"][1, 0], tables["d"].dequantize()[1, 0]) == (10, 8, 8)


def test_tables_that_cannot_be_trained_are_refused_by_name(tmp_path):
    pe.save(tmp_path / "w", {"w": W})
    first = W.copy()
    for table, message in [
        (pe.quantize(W, "int8"), "table 'b' is int8"),
        (pe.quantize(W / 8, "fp8"), "table 'b' is fp8"),
        (W.astype("f8"), "table 'b' is float64"),
        (read_only(W), "table 'b' is read-only"),
        (pe.load(tmp_path / "w", mmap=True)["w"], "table 'b' is read-only"),
        (np.lib.stride_tricks.as_strided(W.copy(), (4, 8), (4, 4)), "rows of table 'b' overlap"),
        (first[1:], "tables 'a' and 'b' share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            pe.Optimizer(pe.TableBatch({"a": first, "b": table}), "sgd")
    with pytest.raises(ValueError, match="share memory"):
        pe.Optimizer(pe.TableBatch([first, first]), "sgd", tables=0)


def test_views_are_trained_in_place():
    wide = np.hstack([W, W, W])
    optimizer = pe.Optimizer(pe.TableBatch([wide[:, :5], wide[::-1, 5:11]]), "adagrad", 1)
    optimizer.step(np.ones((1, 11)), [1, 1], [0, 1, 2])
    expected = np.hstack([W, W, W])
    expected[1, :5], expected[2, 5:11] = 9, 99
    np.testing.assert_array_equal(wide, expected)


def test_one_matrix_under_two_names_is_one_table():
    table = W.copy()
    optimizer = pe.Optimizer(pe.TableBatch([table, table]), "adagrad", 1)
    for each in pickle.loads(pickle.dumps(optimizer)), optimizer:
        each.step(columns_of([3, 4]).reshape(1, 16), [1, 1], [0, 1, 2])
        assert (each.lookup([1, 1], [0, 1, 2]) == 9).all()
        assert each.state[0]["sum"][1, 0] == each.state[1]["sum"][1, 0] == 49


def test_bad_settings():
    for options, error, message in [
        ({"lookup": W}, TypeError, "lookup must be a TableBatch"),
        ({"method": "lamb"}, ValueError, "method must be one of"),
        ({"learning_rate": -1}, ValueError, "learning_rate must be at least 0"),
        ({"learning_rate": np.nan}, ValueError, "learning_rate"),
        ({"learning_rate": "1"}, TypeError, "learning_rate must be a number"),
        ({"eps": np.inf}, ValueError, "eps"),
        ({"betas": (0.9, 1)}, ValueError, r"betas\[1\]"),
        ({"betas": 0.9}, ValueError, "betas must be a pair"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay"),
        ({"seed": -1}, ValueError, "seed"),
        ({"stochastic_rounding": "no"}, TypeError, "stochastic_rounding"),
        ({"tables": ["x"]}, ValueError, "tables asks for table 'x'"),
        ({"tables": []}, ValueError, "tables is empty"),
    ]:
        with pytest.raises(error, match=message):
            pe.Optimizer(**{"lookup": pe.TableBatch([W.copy()]), "method": "sgd", **options})
    with pytest.raises(ValueError, match="learning_rate"):
        start("sgd")[1].learning_rate = np.inf


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(rng, method):
    tables = {"a": W.astype("f2"), "frozen": pe.quantize(W, "int8"), "b": pe.quantize(W, "bf16")}
    lookup = pe.TableBatch(tables, pooling="mean")
    optimizer = pe.Optimizer(
        lookup, method, 0.3, seed=2**63 + 5, tables=["a", "b"], weight_decay=0.01
    )
    call = rng.standard_normal((2, 24)), rng.integers(0, 4, 12), np.arange(7) * 2
    optimizer.step(*call)
    optimizer.learning_rate = 0.2
    stored = pickle.dumps(optimizer)
    assert b"pyembed._" not in stored
    copies = [
        pickle.loads(stored),
        pickle.loads(pickle.dumps(optimizer, 5)),
        copy.deepcopy(optimizer),
    ]
    for each in optimizer, *copies:
        each.step(*call)
    assert all(snapshot(each) == snapshot(optimizer) for each in copies)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_from_a_file(rng, tmp_path, method):
    tables = {"a": W.astype("f2"), "live": pe.LiveTable(W), "frozen": pe.quantize(W, "int8")}
    lookup, path = pe.TableBatch(tables), tmp_path / "checkpoint"
    optimizer = pe.Optimizer(lookup, method, 0.3, seed=2**63 + 5, tables=["a", "live"])
    call = rng.standard_normal((2, 24)), rng.integers(0, 4, 12), np.arange(7) * 2
    resumed = optimizer
    for _ in range(3):
        pe.save(path, {"optimizer": resumed, "model": resumed.lookup})
        stored, loaded = path.read_bytes(), pe.load(path, verify=True)
        resumed = loaded["optimizer"]
        assert resumed.lookup is loaded["model"]
        for each in optimizer, resumed:
            each.step(*call)
        assert snapshot(resumed) == snapshot(optimizer)
        assert path.read_bytes() == stored


def test_adam_resumed(tmp_path):
    _, optimizer = start("adam")
    optimizer.step(columns_of([1]), [1], [0, 1])
    pe.save(tmp_path / "adam", {"adam": optimizer})
    resumed = pe.load(tmp_path / "adam")["adam"]
    resumed.step(columns_of([1]), [1], [0, 1])
    np.testing.assert_allclose(resumed.lookup([1], [0, 1]), 8, rtol=1e-6)
