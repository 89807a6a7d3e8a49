"""Print the recall table of docs/formats.md: each format on MiniLM's token table, beside faiss."""

from typing import Any

import faiss
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import pyembed as pe

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
METRICS = "dot", "cosine", "l2"
FAISS_NAMES = {"fp16": "QT_fp16", "bf16": "QT_bf16", "int8": "QT_8bit", "int4": "QT_4bit"}


def recall(true: Any, found: Any) -> str:
    return f"{(true[:, :, None] == found[:, None]).any(2).mean():.3f}"


def faiss_neighbours(values: Any, own: Any, name: str, metric: str) -> Any:
    """faiss has no cosine, so for that it stores unit rows."""
    if metric == "cosine":
        values = values / np.linalg.norm(values, axis=1, keepdims=True)
    kind = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexScalarQuantizer(values.shape[1], getattr(faiss.ScalarQuantizer, name), kind)
    index.train(values)
    index.add(values)
    found = index.search(values[own], 11)[1]
    return np.array([rows[rows != row][:10] for row, rows in zip(own, found, strict=True)])


def main() -> None:
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    values = tensors["embeddings.word_embeddings.weight"]
    own = np.random.default_rng(0).choice(len(values), 1000, replace=False)

    def neighbours(table: Any, metric: str) -> Any:
        return pe.top_k(values[own], table, 10, metric=metric, exclude=own[:, None])[1]

    true = {metric: neighbours(values, metric) for metric in METRICS}
    print("| Format | Method | Bytes a row |", " | ".join(METRICS), "|\n" + "|---" * 6 + "|")
    for format in "fp16", "bf16", "fp8", "int8", "int4", "int2":
        for method in ["minmax", "mse"] if "int" in format else [""]:
            table = pe.quantize(values, format, method=method or "minmax")
            cells = [recall(true[metric], neighbours(table, metric)) for metric in METRICS]
            print(f"| {format} | {method} | {table.packed.shape[1]} |", " | ".join(cells), "|")
        if name := FAISS_NAMES.get(format):
            cells = [recall(true[m], faiss_neighbours(values, own, name, m)) for m in METRICS]
            size = values.shape[1] * int(format.lstrip("fpbint")) // 8
            print(f"| faiss `{name}` | | {size} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
