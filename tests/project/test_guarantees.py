"""Promises of docs/guarantees.md that belong to no one op."""

import numpy as np
import pytest
from helpers import W

import pyembed as pe


@pytest.mark.parametrize(
    "call",
    [
        lambda out: pe.embedding_bag([0, 1], W, [0, 1], mode="summ", out=out),
        lambda out: pe.embedding_bag([0, 1], W, [0, 1], per_sample_weights=[1.0], out=out),
        lambda out: pe.embedding_bag([0, 1], W, [0, 1], padding_idx=9, out=out),
        lambda out: pe.embedding([0, 1, 2], W, out=out),
        lambda out: pe.embedding([0.5, 1], W, out=out),
        lambda out: pe.TableBatch([W])([0, 1], [0, 1, 2], [1.0], out=out),
    ],
)
def test_errors_other_than_a_bad_index_or_offset_leave_out_untouched(call):
    out = np.full((2, 8), 7, "f4")
    with pytest.raises((ValueError, TypeError)):
        call(out)
    assert (out == 7).all()


def test_the_limit_on_threads():
    pe.set_num_threads(1024)
    assert (pe.embedding_bag(np.ones((2000, 50), "i4"), W) == 10).all()
    with pytest.raises(ValueError, match="from 1 to 1024"):
        pe.set_num_threads(1025)
