"""Embed sentences by averaging their tokens' rows in a table that is quantised to 4 bits.

    python examples/embed_text.py "A cat sleeps." "The kitten naps." "Stocks fell."

For the same table and weights, these are the vectors that model2vec gives. The default table is
MiniLM's first layer, without its transformer; --model takes a model2vec folder or model id too.
Needs huggingface_hub and tokenizers.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

import pyembed as pe

Array: TypeAlias = NDArray[Any]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TABLE_NAMES = ("embeddings", "embeddings.word_embeddings.weight")  # model2vec's, and BERT's


def file_of(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


class CachedTokenizer:
    """Tokenising takes far longer than pooling, so each word is tokenised once.

    That needs a tokenizer whose tokens never span a space, such as BERT's. With any other, whole
    sentences take the place of words. The cache only grows, and is for one thread.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        plain = json.dumps(settings | {"padding": None, "truncation": None})
        tokenizer: Any = Tokenizer.from_str(plain)
        is_version_1 = hasattr(tokenizer, "compile")  # transformers installs an earlier one
        self.encode = (
            tokenizer.compile().encode_batch if is_version_1 else tokenizer.encode_batch_fast
        )
        self.splits_at_spaces = (
            (settings["pre_tokenizer"] or {}).get("type") == "BertPreTokenizer"
            and (settings["normalizer"] or {}).get("type") == "BertNormalizer"
            and not any(" " in token["content"] for token in settings["added_tokens"])
        )
        self.words = pe.Vocabulary()
        self.lengths, self.ids = np.empty(0, np.int32), np.empty(0, np.int32)

    def __call__(self, sentences: list[str]) -> tuple[Array, Array]:
        """All the token ids, and how many each sentence has."""
        words, counts = sentences, [1] * len(sentences)
        if self.splits_at_spaces and sentences:
            words = " ".join(sentences).split(" ")
            counts = [sentence.count(" ") + 1 for sentence in sentences]
        rows = self.words.extend(words)
        if unseen := self.words.keys(np.arange(len(self.lengths), len(self.words))).tolist():
            bags = [encoding.ids for encoding in self.encode(unseen, add_special_tokens=False)]
            self.ids = np.append(self.ids, np.array([i for bag in bags for i in bag], np.int32))
            self.lengths = np.append(self.lengths, np.array(list(map(len, bags)), np.int32))
        starts, lengths = pe.lengths_to_offsets(self.lengths)[rows], self.lengths[rows]
        offsets = pe.lengths_to_offsets(lengths)
        ids = self.ids[np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])]
        return ids, np.diff(offsets[pe.lengths_to_offsets(counts)])


class TextEmbedder:
    def __init__(self, model: str = MODEL, format: str = "int4") -> None:
        with safe_open(file_of(model, "model.safetensors"), "numpy") as file:
            wanted = {*TABLE_NAMES, "weights", "mapping"}.intersection(file.keys())
            tensors = {name: file.get_tensor(name) for name in wanted}
        (matrix,) = (tensors[name] for name in TABLE_NAMES if name in tensors)
        self.table = pe.quantize(matrix.astype(np.float32, copy=False), format, method="mse")
        if "mapping" in tensors:  # tokens share rows, but each has its own weight
            self.table = self.table.take(tensors["mapping"])
        self.weights = tensors.get("weights")

        config = json.loads(file_of(model, "config.json").read_bytes())
        settings = json.loads(file_of(model, "tokenizer.json").read_bytes())
        self.tokenize, self.normalize = CachedTokenizer(settings), bool(config.get("normalize"))
        tokens, unknown = dict(settings["model"]["vocab"]), settings["model"].get("unk_token")
        self.unknown_id = settings["model"].get("unk_id") if unknown is None else tokens[unknown]
        # model2vec cuts a long text twice: by characters, and then by tokens.
        self.max_tokens = config.get("max_length", 512) or 2**31 - 1
        self.max_characters = self.max_tokens * int(statistics.median(map(len, tokens)))

    def __call__(self, sentences: list[str]) -> Array:
        ids, lengths = self.tokenize([sentence[: self.max_characters] for sentence in sentences])
        if lengths.max(initial=0) > self.max_tokens:
            ids = pe.jagged_to_padded(ids, pe.lengths_to_offsets(lengths), self.max_tokens)
        return pe.embedding_bag(
            ids,
            self.table,
            lengths=np.minimum(lengths, self.max_tokens),
            mode="mean",
            padding_idx=self.unknown_id,
            row_weights=self.weights,
            normalize=self.normalize,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face model id")
    parser.add_argument("--format", default="int4", help="fp32 keeps the table exact")
    arguments = parser.parse_args()
    embed = TextEmbedder(arguments.model, arguments.format)
    vectors = embed(arguments.sentences)
    cosines = pe.score(vectors[0], vectors, metric="cosine")
    print(f"{embed.table}, {embed.table.nbytes / 1e6:.1f} MB")
    for sentence, vector, cosine in zip(arguments.sentences, vectors, cosines, strict=True):
        start = " ".join(f"{value:+.4f}" for value in vector[:4])
        print(f"[{start} ...]  cosine to the first {cosine:+.2f}  {sentence!r}")


if __name__ == "__main__":
    main()
