"""Collections and changes in format 3. They must keep opening, with the meaning of today."""

import numpy as np
import pytest
from helpers import ROOT

import pyembed as pe


@pytest.fixture(params=[False, True])
def stored(request):
    return pe.load(ROOT / "tests/data/version-3-collections.safetensors", mmap=request.param)


def contents(items):
    return {key: round(float(pe.embedding([key], items)[0, 0]), 3) for key in items}


def test_keys_rows_and_columns(stored):
    assert contents(stored["items"]) == {"tea": 0.5, "rye": 10, "thé": 100}
    assert stored["items"].column("shelf", ["thé", "tea"]).tolist() == [9, 3]
    assert contents(stored["hashes"]) == {7: 1, 2**64 - 1: 10, 0: 100}


def test_the_order_of_eviction(stored):
    assert stored["items"].admit(["jam"]).tolist() == ["rye"]


def test_training_resumes(stored):
    stored["optimizer"].step(np.full((1, 4), 2, "f4"), ["tea"], [0, 1])
    assert contents(stored["items"])["tea"] == round(0.5 - 0.5 * 2 / 8**0.5, 3)


def test_changes_apply_once(stored):
    for _ in range(2):
        assert stored["items"].apply_changes(ROOT / "tests/data/version-3.changes") == 6
    assert contents(stored["items"]) == {"tea": 0.5, "thé": 100, "oat": 200}
