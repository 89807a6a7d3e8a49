"""`restore` gives modules that work as the converted ones did, and load without pyembed."""

import pytest
import torch
import torchrec
import transformers
from torch import nn
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    assert_same,
    bag_collection,
    fbgemm_module,
    make_features,
    opened,
    quantized_module,
    saved,
    sequence_collection,
    shared_model,
    tied_model,
)
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.quant.embedding_modules import EmbeddingCollection as QuantizedCollection

import pyembed as pe
from pyembed.torch import EmbeddingBag, convert, restore

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(grow|deprecated)")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bags():
    return IDS.int(), OFFSETS.int()


def features():
    return (make_features(),)


KINDS = {
    "float": (Model, None, bags),
    "int4": (Model, "int4", bags),
    "half int8": (lambda: Model("max").half(), "int8", bags),
    "torch.ao bag": (quantized_module, None, bags),
    "torch.ao 4 bits": (lambda: quantized_module(bits=4), None, bags),
    "torch.ao rows": (lambda: quantized_module(bag=False), None, lambda: (IDS,)),
    "fbgemm": (fbgemm_module, None, bags),
    "fbgemm remapped": (lambda: fbgemm_module("mean", "hash", "fp32"), None, bags),
    "pooled": (lambda: bag_collection(True), {"t1": "int8"}, features),
    "pooled int8": (lambda: bag_collection(dtype=torch.qint8), None, features),
    "sequences": (lambda: sequence_collection(True), None, features),
    "sequences int8": (lambda: sequence_collection(dtype=torch.qint8), None, features),
    "dlrm": (
        lambda: DLRM(
            torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(10, 16, "a")]),
            4,
            [16],
            [8, 1],
        ),
        None,
        lambda: (torch.rand(6, 4), *features()),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_outputs_without_pyembed(kind):
    build, format, draw = KINDS[kind]
    original, inputs = build().eval(), draw()
    kinds, keys = list(map(type, original.modules())), list(original.state_dict())
    model = convert(original, format)
    expected, model = model(*inputs), restore(model)
    assert_same(model(*inputs), expected, atol=2e-3, rtol=2e-3)
    assert not any(each.training for each in model.modules())
    assert not any("pyembed" in type(each).__module__ for each in model.modules())
    if "int8" not in kind or format:
        assert (list(map(type, model.modules())), list(model.state_dict())) == (kinds, keys)
    if kind != "dlrm" and "torch.ao" not in kind and "fbgemm" not in kind:
        assert b"pyembed." not in saved(model)
        assert_same(opened(saved(model))(*inputs), expected, atol=2e-3, rtol=2e-3)


def test_a_collection_of_mixed_formats_keeps_the_keys_of_its_result():
    kinds = {"x": torchrec.DataType.INT8, "y": torchrec.DataType.FP16}
    configs = [
        torchrec.EmbeddingConfig(10, 16, name, kind, ["a", "b" if name == "x" else "c"])
        for name, kind in kinds.items()
    ]
    theirs, inputs = QuantizedCollection(configs, torch.device("cpu")), features()
    assert list(restore(convert(theirs))(*inputs)) == list(theirs(*inputs)) == ["a", "b", "c"]


def test_parameters_ties_and_attachments_are_kept():
    model = tied_model()
    weight, model[0].scale = model[0].weight, 3
    restore(convert(model))
    assert (type(model[0]), model[0].scale) == (nn.Embedding, 3)
    assert model[0].weight is model[1].weight is weight
    shared = restore(convert(shared_model(), "int8"))
    assert shared[0].weight is shared[1].weight and not shared[0].weight.requires_grad


def test_a_table_that_was_given_is_copied():
    for table in torch.ones(4, 8).numpy(), pe.LiveTable(torch.ones(4, 8)):
        module = EmbeddingBag(table)
        restored = restore(module)
        assert restored(IDS[None, :2]).unique() == 1
        nn.init.zeros_(restored.weight)
        assert module(IDS[None, :2]).unique() == 1


def test_a_refusal_changes_nothing():
    model = convert(nn.Sequential(nn.Embedding(4, 4), quantized_module()))
    model[1].mode, before = "mean", list(model)
    with pytest.raises(ValueError, match=r"cannot restore model\.1: .*no mode 'mean'"):
        restore(model)
    assert list(model) == before
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"cannot restore model\.0: it has forward hooks"):
        restore(model)


def test_a_transformers_model_is_saved_for_plain_transformers(tmp_path):
    config = transformers.T5Config(vocab_size=10, d_model=16, d_ff=4, num_layers=1, num_heads=1)
    model = convert(transformers.T5Model(config).eval(), "int8")
    expected = model(IDS[None], decoder_input_ids=IDS[None])[0]
    restore(model).save_pretrained(tmp_path)
    loaded = transformers.T5Model.from_pretrained(tmp_path)
    assert_same(loaded(IDS[None], decoder_input_ids=IDS[None])[0], expected)


def fused_ones():
    config = torchrec.EmbeddingBagConfig(4, 4, "a", feature_names=["f"])
    collection = FusedEmbeddingBagCollection([config], torch.optim.SGD, {"lr": 0.25})
    collection.embedding_bags["a"].weight.data.fill_(1)
    return nn.Sequential(collection)


def row_after_a_step(model):
    features = torchrec.KeyedJaggedTensor(["f"], torch.tensor([1]), lengths=torch.tensor([1]))
    model(features).values().sum().backward()
    return model(features).values()[0, 0].item()


@pytest.mark.parametrize("again", [lambda model: model, convert], ids=["once", "converted again"])
def test_a_fused_optimizer_from_before_still_sets_the_rate(again):
    model = fused_ones()
    optimizer = model[0].fused_optimizer()
    again(restore(convert(model)))
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert row_after_a_step(model) == 0.5


def test_a_frozen_fused_table_stays_as_it_is():
    assert row_after_a_step(restore(convert(fused_ones(), trainable=False))) == 1
