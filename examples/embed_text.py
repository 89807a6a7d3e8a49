"""Embed sentences by averaging their tokens' rows in MiniLM's table, quantised to 4 bits.

    python examples/embed_text.py "A cat sleeps." "The kitten naps." "Stocks fell."

Needs huggingface_hub and tokenizers 1.0 or later.
This uses the model's first layer alone, not its transformer.
"""

import argparse
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

import pyembed as pe

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def load_table() -> pe.Table:
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as model:
        matrix = model.get_tensor("embeddings.word_embeddings.weight")
    return pe.quantize(matrix, "int4", method="mse")


def tokenize(sentences: list[str]) -> tuple[list[int], Any]:
    """All the token ids, and where each sentence starts."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(
        sentences, add_special_tokens=False, padding=None, truncation=None
    )
    tokens = [encoding.ids for encoding in encodings]
    offsets = pe.lengths_to_offsets([len(ids) for ids in tokens])[:-1]
    return [token for ids in tokens for token in ids], offsets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+")
    sentences = parser.parse_args().sentences
    table = load_table()
    ids, offsets = tokenize(sentences)
    vectors = pe.embedding_bag(ids, table, offsets, mode="mean")
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    print(f"{table}, {table.nbytes / 1e6:.1f} MB")
    for sentence, vector, cosine in zip(sentences, vectors, units @ units[0], strict=True):
        start = " ".join(f"{value:+.4f}" for value in vector[:4])
        print(f"[{start} ...]  cosine to the first {cosine:+.2f}  {sentence!r}")


if __name__ == "__main__":
    main()
