"""What version 1 saved opens and gives the outputs that it gave then.

Run as a script, this file writes its fixture. That was done with version 1, and is never redone.
"""

import gzip
import re

import pytest
import torch
import torchrec
import transformers
from helpers import ROOT
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    bag_collection,
    fbgemm_module,
    opened,
    quantized_module,
    saved,
    shared_model,
    tied_model,
)

import pyembed as pe
from pyembed.torch import Embedding, EmbeddingBag, convert, restore

FIXTURE = ROOT / "tests/data/version-1-modules.pt.gz"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*grow")]


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 4, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=10, num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    return transformers.BertModel(config, add_pooling_layer=False).eval()


def on_bags(module):
    return module(IDS, OFFSETS)


def on_ids(module):
    return module(IDS[None])


def on_features(module):
    lengths = torch.tensor([1, 0, 2, 1, 0, 1, 0, 1])
    return module(torchrec.KeyedJaggedTensor(list("dcba"), IDS, IDS / 4, lengths)).values()


def packed(format, **options):
    return pe.quantize(torch.randn(10, 5), format, **options)


KINDS = {
    "float": (lambda: convert(Model()), on_bags),
    "bfloat16": (lambda: convert(Model("max").bfloat16()), on_bags),
    "int4": (lambda: convert(Model("sum"), "int4"), on_bags),
    "int8 in half": (lambda: convert(Model().half(), "int8"), on_bags),
    "tied": (lambda: convert(tied_model()), on_ids),
    "tied int8": (lambda: convert(tied_model(), "int8"), on_ids),
    "shared int2": (lambda: convert(shared_model(), "int2"), lambda m: on_ids(m[0]) + on_ids(m[1])),
    "array": (lambda: Embedding(torch.randn(10, 5).numpy(), dtype=torch.float16), on_ids),
    "fp8": (lambda: EmbeddingBag(packed("fp8", exponent_bits=5, exponent_bias=15)), on_ids),
    "tbe layout": (lambda: Embedding(packed("int4", layout="tbe"), padding_idx=-1), on_ids),
    "torch.ao bag": (lambda: convert(quantized_module(bits=4)), on_bags),
    "torch.ao rows": (lambda: convert(quantized_module(bag=False)), on_ids),
    "fbgemm": (lambda: convert(fbgemm_module()), on_bags),
    "fbgemm remapped": (lambda: convert(fbgemm_module("mean", "array")), on_bags),
    "fbgemm hashed": (lambda: convert(fbgemm_module("none", "hash", "bf16")), on_bags),
    "torchrec": (lambda: convert(bag_collection()), on_features),
    "torchrec int8": (lambda: convert(bag_collection(weighted=True), "int8"), on_features),
    "torchrec quantised": (lambda: convert(bag_collection(dtype=torch.quint4x2)), on_features),
    "bert": (lambda: convert(bert()), lambda model: on_ids(model)[0]),
    "bert int8": (lambda: convert(bert(), "int8"), lambda model: on_ids(model)[0]),
}


@pytest.fixture(scope="module")
def stored():
    return opened(gzip.decompress(FIXTURE.read_bytes()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_module_opens_and_can_be_saved_again(stored, kind):
    module, run = opened(stored[kind]["module"]), KINDS[kind][1]
    torch.testing.assert_close(run(module), stored[kind]["output"])
    module.load_state_dict(opened(stored[kind]["state"]))
    again = saved(module)
    torch.testing.assert_close(run(opened(again)), stored[kind]["output"])
    assert not re.search(rb"pyembed(\.torch)?\._", again)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_loads(stored, kind):
    build, run = KINDS[kind]
    module = build()
    module.load_state_dict(opened(stored[kind]["state"]))
    torch.testing.assert_close(run(module), stored[kind]["output"])


def test_an_old_collection_has_the_whole_interface(stored):
    ours, theirs = opened(stored["torchrec"]["module"]), bag_collection()
    for config, expected in zip(*(m.embedding_bag_configs() for m in (ours, theirs)), strict=True):
        for field in "name", "num_embeddings", "embedding_dim", "feature_names", "pooling":
            assert getattr(config, field) == getattr(expected, field)
    quantized = convert(ours, "int8")
    torch.testing.assert_close(
        on_features(quantized), stored["torchrec"]["output"], atol=0.01, rtol=0
    )


def test_an_old_model_with_tied_rows_can_be_tied_loaded_and_restored():
    """Version 2 wrote this T5Model, which it had converted to int8, with its output."""
    model, output = opened(gzip.decompress(FIXTURE.with_name("version-2-t5.pt.gz").read_bytes()))
    ids, state = torch.tensor([[1, 2]]), opened(saved(model.state_dict()))
    model.tie_weights()
    model.load_state_dict(state)
    assert "shared.packed" in state and model.shared.packed is model.encoder.embed_tokens.packed
    for each in opened(saved(model)), restore(model):
        each.tie_weights()
        torch.testing.assert_close(each(ids, decoder_input_ids=ids)[0], output)
    assert model.shared.weight is model.encoder.embed_tokens.weight


if __name__ == "__main__":
    torch.manual_seed(0)
    entries = {}
    for kind, (build, run) in KINDS.items():
        module = build()
        output = run(module).detach()
        entries[kind] = {"module": saved(module), "state": saved(module.state_dict())}
        entries[kind]["output"] = output
    FIXTURE.write_bytes(gzip.compress(saved(entries), mtime=0))
