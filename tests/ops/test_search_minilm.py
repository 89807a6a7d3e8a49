"""Search in a real model's token table, beside faiss's flat index."""

import faiss
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import pyembed as pe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def matrix():
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    return load_file(path)["embeddings.word_embeddings.weight"]


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2"])
def test_neighbours_match_faiss(matrix, rng, fmt):
    table, queries = pe.quantize(matrix, fmt), matrix[rng.choice(len(matrix), 40)]
    for metric in "dot", "cosine", "l2":
        values, given = table.dequantize(), queries.copy()
        if metric == "cosine":
            faiss.normalize_L2(values)
            faiss.normalize_L2(given)
        index = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(values.shape[1])
        index.add(values)
        their_scores, their_rows = index.search(given, 11)
        scores, rows = pe.top_k(queries, table, 10, metric=metric)
        np.testing.assert_allclose(scores, their_scores[:, :10], atol=1e-5)
        # Rows that are as good as each other to within rounding may change places.
        is_apart = np.abs(np.diff(their_scores, prepend=np.inf)) > 1e-5
        is_clear = is_apart[:, :10] & is_apart[:, 1:]
        assert is_clear.mean() > 0.9
        assert np.array_equal(rows[is_clear], their_rows[:, :10][is_clear])
        alone = pe.top_k(queries[0], table, 10, metric=metric)
        assert np.array_equal(alone, (scores[0], rows[0]))
