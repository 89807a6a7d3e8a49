"""The recall that `pyembed quantize` reports."""

import numpy as np
import pytest
from click.testing import CliRunner

import pyembed as pe
from pyembed._table.formats import row_format
from pyembed.cli import _recall
from pyembed.cli._quantize import quantize


def true_recall(values, decoded):
    def neighbours(rows):
        cosines = values @ (rows / np.linalg.norm(rows, axis=1, keepdims=True)).T
        np.fill_diagonal(cosines, -np.inf)
        return np.argsort(-cosines)[:, :10]

    pairs = zip(neighbours(values), neighbours(decoded), strict=True)
    return np.mean([len({*true} & {*found}) for true, found in pairs]) / 10


def reported(folder, values, *options):
    np.save(folder / "w.npy", values)
    done = CliRunner().invoke(quantize, [str(folder / "w.npy"), str(folder / "t"), *options])
    assert done.exit_code == 0, done.output
    *_, header, row = done.stdout.splitlines()
    assert header.split()[-1] == "recall@10"
    return row.split()[-1]


@pytest.mark.parametrize(("fmt", "layout"), [("fp32", "torch"), ("int4", "tbe"), ("int2", "torch")])
def test_a_small_table_is_its_own_sample(tmp_path, rng, fmt, layout):
    values = rng.standard_normal((150, 21))
    expected = true_recall(values, pe.quantize(values, fmt).dequantize())
    found = reported(tmp_path, values, "--format", fmt, "--layout", layout)
    assert float(found) == pytest.approx(expected, abs=0.002)


def test_too_few_rows_have_no_recall(tmp_path):
    assert reported(tmp_path, np.eye(11), "--format=int8") == "-"
    assert reported(tmp_path, np.zeros((12, 3)), "--format=int8") == "1.000"


def test_a_large_table_is_thinned_evenly(monkeypatch, rng):
    monkeypatch.setattr(_recall, "_MOST_VALUES", 200 * 16)
    values = rng.standard_normal((1500, 16), np.float32)
    table, sample = (
        pe.quantize(values, "int2"),
        _recall.RecallSample(row_format("int2", "torch", 4, 7)),
    )
    for start in range(0, 1500, 77):
        sample.add(values[start : start + 77], table[start : start + 77])
    assert sample.recall() == pytest.approx(true_recall(values[::8], table.dequantize()[::8]))
