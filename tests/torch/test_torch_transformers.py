"""Models of the transformers library, converted, saved and loaded."""

import copy
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_model
from torch import nn

import pyembed as pe
from pyembed.torch import convert, tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:model.* is tied")]
IDS = torch.tensor([[1, 5, 9, 3, 2], [7, 7, 8, 4, 2]])
_TOKENS = {"vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = _TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODER = _SIZES | {"intermediate_size": 8, "max_position_embeddings": 16}
_T5 = {"d_kv": 8, "d_ff": 8, "decoder_start_token_id": 0, "num_decoder_layers": 1}
MODELS = {
    "bert": ("BertForMaskedLM", _ENCODER),
    "distilbert": ("DistilBertModel", _SIZES | {"hidden_dim": 8}),
    "gpt2": ("GPT2LMHeadModel", _SIZES),
    "t5": ("T5ForConditionalGeneration", _SIZES | _T5),
    "llama": ("LlamaForCausalLM", _ENCODER),
    "clip": ("CLIPTextModel", _ENCODER),
    "deberta": ("DebertaV2Model", _ENCODER | {"relative_attention": True, "type_vocab_size": 2}),
}


def build(name):
    torch.manual_seed(0)
    kind = getattr(hf, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1])).eval()


@torch.no_grad()
def run(model):
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, **more)[0]


def with_rounded_tokens(model):
    """What quantising should give: rounded token rows, under a head that keeps the floats."""
    model = copy.deepcopy(model)
    tokens = model.get_input_embeddings().weight
    rounded = nn.Parameter(torch.from_numpy(pe.quantize(tokens, "int8").dequantize()))
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight is tokens:
            module.weight = rounded
    return model


def check_round_trip(model, format, folder):
    expected = run(with_rounded_tokens(model) if format else model)
    convert(model, format)
    assert not any(type(module) is nn.Embedding for module in model.modules())
    torch.testing.assert_close(run(model), expected)

    model.save_pretrained(folder, save_original_format=False)
    kind = type(model)
    loaded = convert(kind(hf.AutoConfig.from_pretrained(folder)).eval(), format)
    load_model(loaded, folder / "model.safetensors")
    assert torch.equal(run(loaded), run(model))
    if format:
        with pytest.raises(RuntimeError, match="mismatch"):
            kind.from_pretrained(folder)
    else:
        torch.testing.assert_close(run(kind.from_pretrained(folder)), expected)


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("name", MODELS)
def test_convert_save_and_load(name, format, tmp_path):
    model = build(name)
    check_round_trip(model, format, tmp_path)
    expected = run(model)
    model.tie_weights()
    torch.save(model, tmp_path / "whole.pt")
    assert torch.equal(run(torch.load(tmp_path / "whole.pt", weights_only=False)), expected)


@pytest.mark.parametrize("format", [None, "int8"])
def test_distilgpt2(format, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    expected = model.generate(IDS[:1], max_new_tokens=3, pad_token_id=0)
    check_round_trip(model, format, tmp_path)
    assert torch.equal(model.generate(IDS[:1], max_new_tokens=3, pad_token_id=0), expected)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize("name", MODELS)
def test_resizing_a_float_model(name):
    theirs, ours = build(name), convert(build(name))
    for size in 40, 20:
        for model in theirs, ours:
            run(model)
            torch.manual_seed(1)
            model.resize_token_embeddings(size, mean_resizing=False)
        torch.testing.assert_close(run(ours), run(theirs))
    with pytest.raises(IndexError):
        ours.get_input_embeddings()(torch.tensor([20]))


def test_a_tied_head_is_announced_and_an_untied_one_is_not():
    with pytest.warns(UserWarning, match=r"wte is tied to lm_head\.weight.*grow"):
        convert(build("gpt2"), "int8")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "model")
        for name in "llama", "clip", "deberta":
            convert(build(name), "int8")


def test_a_pattern_can_pack_a_position_table():
    model = convert(build("distilbert"), {"*": "int8"})
    assert [table.format for table in tables(model).values()] == ["int8", "int8"]


def test_a_position_table_of_another_model_is_packed():
    model = convert(nn.ModuleDict({"position_embeddings": nn.Embedding(4, 16)}), "int8")
    assert list(model.state_dict()) == [
        f"position_embeddings.{k}" for k in ("packed", "row_format")
    ]


def test_no_way_of_loading_leaves_random_rows(tmp_path):
    model = build("llama")
    model.set_input_embeddings(convert(model.get_input_embeddings(), "fp8"))
    with pytest.raises(RuntimeError, match="mismatch"):
        build("llama").load_state_dict(model.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="row_format"):
        convert(build("llama")).load_state_dict(model.state_dict(), strict=False)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(RuntimeError, match="mismatch"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)
