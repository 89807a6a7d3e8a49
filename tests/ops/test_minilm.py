"""A real model's token table, from the Hugging Face Hub."""

import itertools
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, run, run_python, snippets
from huggingface_hub import hf_hub_download
from model2vec import StaticModel
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import pyembed as pe

pytestmark = pytest.mark.slow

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
    embed = EXAMPLE["TextEmbedder"]()
    tokenizer = Tokenizer.from_file(hf_hub_download(EXAMPLE["MODEL"], "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    bags = [each.ids for each in tokenizer.encode_batch(SENTENCES, add_special_tokens=False)]
    theirs = torch.nn.functional.embedding_bag(
        torch.tensor([token for bag in bags for token in bag]),
        torch.tensor(embed.table.dequantize()),
        torch.tensor(np.cumsum([0, *map(len, bags[:-1])])),
    )
    np.testing.assert_allclose(embed(SENTENCES), theirs, atol=2e-6)
    lines = run(sys.executable, ROOT / "examples/embed_text.py", *SENTENCES).stdout.splitlines()
    assert [float(line[1:].split()[0]) for line in lines[1:]] == pytest.approx(
        theirs[:, 0].tolist(), abs=1e-4
    )


@pytest.mark.parametrize("shares_rows", [False, True])
def test_the_example_gives_the_vectors_of_model2vec(tmp_path, rng, shares_rows):
    tokenizer = Tokenizer.from_file(hf_hub_download(EXAMPLE["MODEL"], "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    model = StaticModel(
        rng.standard_normal((99 if shares_rows else size, 16), np.float32),
        tokenizer,
        weights=rng.random(size, np.float32),
        token_mapping=rng.integers(0, 99, size) if shares_rows else None,
        normalize=not shares_rows,
    )
    model.save_pretrained(tmp_path)
    embed = EXAMPLE["TextEmbedder"](str(tmp_path), "fp32")
    odd = [
        " A\tcat,  \u0301asleep\n",
        "☃ [CLS] 猫が",
        "☃ a b " * 300,
        "internationalization " * 300,
    ]
    for by_words, sentences in itertools.product([True, False], [SENTENCES[:3], odd + SENTENCES]):
        embed.tokenize.splits_at_spaces = by_words
        np.testing.assert_allclose(embed(sentences), model.encode(sentences), atol=1e-5)


def test_from_a_model_id_to_sentence_vectors_as_the_docs_say(tmp_path):
    page = (ROOT / "docs/importing.md").read_text()
    (command,) = (
        line.split() for line in page.splitlines() if line.startswith("pyembed quantize sentence")
    )
    (code,) = (snippet for snippet in snippets("docs/importing.md") if "Tokenizer" in snippet)
    run(sys.executable, "-m", *command, cwd=tmp_path)
    check = "print(len(bags[0]), len(encode(['word ' * 600], add_special_tokens=False)[0].ids))"
    done = run_python(f"import sys; sys.modules['torch'] = None\n{code}\n{check}", cwd=tmp_path)
    assert done.stdout == "(2, 384)\n4 600\n"
