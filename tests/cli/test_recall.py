"""The recall that `pyembed quantize` reports."""

import numpy as np
import pytest
from click.testing import CliRunner

import pyembed as pe
from pyembed._interchange import conversion
from pyembed.cli import _recall
from pyembed.cli._quantize import quantize


def true_recall(values, decoded):
    def neighbours(rows):
        cosines = values @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)).T
        np.fill_diagonal(cosines, -np.inf)
        return np.argsort(-cosines)[:, :10]

    pairs = zip(neighbours(values), neighbours(decoded), strict=True)
    return np.mean([len({*true} & {*found}) for true, found in pairs]) / 10


def saved(folder, values):
    np.save(folder / "w.npy", values)
    return folder / "w.npy"


def reported(path, *options):
    done = CliRunner().invoke(quantize, [str(path), str(path.with_name("t")), *options])
    assert done.exit_code == 0, done.output
    *_, header, row = done.stdout.splitlines()
    assert header.split()[-1] == "recall@10"
    return row.split()[-1]


@pytest.mark.parametrize(("fmt", "layout"), [("fp32", "torch"), ("int4", "tbe"), ("int2", "torch")])
def test_a_small_table_is_its_own_sample(tmp_path, rng, fmt, layout):
    values = rng.standard_normal((150, 21))
    expected = true_recall(values, pe.quantize(values, fmt).dequantize())
    found = reported(saved(tmp_path, values), "--format", fmt, "--layout", layout)
    assert float(found) == pytest.approx(expected, abs=0.002)


def test_too_few_rows_have_no_recall(tmp_path):
    assert reported(saved(tmp_path, np.eye(11)), "--format=int8") == "-"
    assert reported(saved(tmp_path, np.zeros((12, 3))), "--format=int8") == "1.000"


@pytest.mark.parametrize("name", ["w.npy", "w.bin"])
def test_neighbours_are_sought_in_the_whole_table(tmp_path, monkeypatch, rng, name):
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 32 * 70)
    monkeypatch.setattr(_recall, "_HELD_VALUES", 32 * 200)
    centres = rng.permutation(np.repeat(rng.standard_normal((25, 32)), 64, 0))
    values = np.float32(centres + 0.1 * rng.standard_normal(centres.shape))
    pe.export(tmp_path / name, values, None if name == "w.npy" else range(len(values)))
    expected = true_recall(values, pe.quantize(values, "int4").dequantize())
    assert expected < 0.7
    assert float(reported(tmp_path / name, "--format=int4")) == pytest.approx(expected, abs=0.03)


def test_the_queries_come_from_all_over_a_matrix(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 32 * 70)
    monkeypatch.setattr(_recall, "_HELD_VALUES", 32 * 70)
    values = rng.standard_normal((1000, 32))
    values[200:] = values[0] + values[200:] / 50
    expected = true_recall(values, pe.quantize(values, "int4").dequantize())
    assert float(reported(saved(tmp_path, values), "--format=int4")) == pytest.approx(
        expected, abs=0.04
    )
