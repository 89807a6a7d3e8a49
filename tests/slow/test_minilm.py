"""A real model's token table, from the Hugging Face Hub."""

import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, run, run_python, snippets
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import pyembed as pe

EXAMPLE = runpy.run_path(str(ROOT / "examples/embed_text.py"))
SENTENCES = ["A cat sleeps.", "", "The kitten naps by the café.", "word " * 600]


@pytest.mark.parametrize(("fmt", "limit"), [("int4", 0.102), ("int2", 0.35)])
def test_mse_error(fmt, limit):
    matrix = load_file(hf_hub_download(EXAMPLE["MODEL"], "model.safetensors"))[
        "embeddings.word_embeddings.weight"
    ]
    best, plain = (
        np.square(pe.quantize(matrix, fmt, method=method).dequantize() - matrix, dtype="f8").sum(1)
        for method in ("mse", "minmax")
    )
    assert np.sqrt(best.sum()) <= limit * np.linalg.norm(matrix.astype("f8"))
    assert (best <= plain).all()


def test_the_example_matches_torch():
    table, (ids, offsets) = EXAMPLE["load_table"](), EXAMPLE["tokenize"](SENTENCES)
    theirs = torch.nn.functional.embedding_bag(
        torch.tensor(ids), torch.tensor(table.dequantize()), torch.tensor(offsets)
    )
    np.testing.assert_allclose(pe.embedding_bag(ids, table, offsets), theirs, atol=2e-6)
    lines = run(sys.executable, ROOT / "examples/embed_text.py", *SENTENCES).stdout.splitlines()
    assert [float(line[1:].split()[0]) for line in lines[1:]] == pytest.approx(
        theirs[:, 0].tolist(), abs=1e-4
    )


def test_from_a_model_id_to_sentence_vectors_as_the_docs_say(tmp_path):
    page = (ROOT / "docs/importing.md").read_text()
    (command,) = (
        line.split() for line in page.splitlines() if line.startswith("pyembed quantize sentence")
    )
    (code,) = (snippet for snippet in snippets("docs/importing.md") if "Tokenizer" in snippet)
    run(sys.executable, "-m", *command, cwd=tmp_path)
    done = run_python(f"import sys; sys.modules['torch'] = None\n{code}", cwd=tmp_path)
    assert done.stdout == "(2, 384)\n"
