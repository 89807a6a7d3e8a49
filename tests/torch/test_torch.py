"""What `convert` makes of torch's own modules, and how tables are chosen."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import W, make_table
from peers import assert_close, make_tbe
from torch import nn
from torch_models import IDS, OFFSETS, Model, bag_collection, shared_model, tied_model

import pyembed as pe
from pyembed.torch import Embedding, EmbeddingBag, convert, tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:model")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convert_keeps_results_and_shares_weights(mode, dtype):
    model = Model(mode).to(dtype)
    expected, address, keys = (
        model(IDS, OFFSETS),
        model.bag.weight.data_ptr(),
        list(model.state_dict()),
    )
    assert convert(model) is model
    assert (type(model.bag), type(model.more[0])) == (EmbeddingBag, Embedding)
    assert (model.bag.weight.data_ptr(), list(model.state_dict())) == (address, keys)
    assert_close(model(IDS, OFFSETS).detach(), expected)


def test_convert_quantises_and_keeps_ties():
    first, second = nn.Embedding(10, 8), nn.EmbeddingBag(10, 8)
    second.weight = first.weight
    model = convert(nn.ModuleList([first, second, first]), "int4")
    assert model[0] is model[2]
    assert model[0].packed.data_ptr() == model[1].packed.data_ptr()
    assert not hasattr(model[0], "weight")
    assert_close(pe.quantize(first.weight, "int4").dequantize()[IDS], model[0](IDS))
    assert model.double()[1](IDS[None]).dtype == torch.float64
    assert model.half()[0](IDS).dtype == torch.float16


def test_memory_that_torch_moves_is_never_read(rng):
    original, tbe = (
        nn.Embedding(200_000, 64),
        make_tbe([make_table(rng, "int8", 64, "tbe", 200_000)]),
    )
    module, batched = convert(original), convert(tbe)
    expected = batched(IDS, OFFSETS)
    packed = torch.zeros(200_000, 68, dtype=torch.uint8)
    table, lookup = pe.Table.from_packed(packed, "int4"), pe.TableBatch([original.weight])
    for tensor in original.weight, packed, tbe.weights_host:
        tensor.share_memory_()
    assert torch.equal(module(IDS), original(IDS))
    assert torch.equal(batched(IDS, OFFSETS), expected)
    for call in table.dequantize, lambda: pe.embedding([0], table), lambda: lookup([0], [0, 1]):
        with pytest.raises(ValueError, match="torch has moved"):
            call()


def test_labelled_containers_are_read_by_label():
    tables = nn.ParameterDict({"a": torch.tensor(W), "b": torch.tensor(W)})
    pooling, mapping = pd.Series({"b": "max", "a": "sum"}), pd.Series({2: 0, 0: 1, 1: 2})
    lookup = pe.TableBatch(tables, pooling=pooling, index_remapping={"a": mapping})
    assert lookup([0, 1, 0, 1], [0, 2, 4])[0, ::8].tolist() == [110, 10]


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def hooked():
    module = nn.Embedding(4, 4)
    module.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Embedding(4, 4, max_norm=1), "max_norm"),
        (Scaled(4, 4), "forward of its own"),
        (hooked(), "hooks"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_nothing_changes(module, message):
    model = nn.Sequential(nn.Embedding(4, 4), module)
    with pytest.raises(ValueError, match=rf"model\.1: .*{message}"):
        convert(model)
    assert type(model[0]) is nn.Embedding
    convert(model, skip=["1"])
    assert (type(model[0]), model[1]) == (Embedding, module)


def test_an_array_cannot_learn_but_sample_weights_can():
    module, weights = EmbeddingBag(W, mode="sum"), torch.ones(1, 2, requires_grad=True)
    with pytest.raises(ValueError, match="requires_grad"):
        module.requires_grad_()
    module(torch.tensor([[0, 1]]), per_sample_weights=weights).mean().backward()
    assert weights.grad.tolist() == [[1, 10]]


@pytest.mark.parametrize("count", [1, 1000])
def test_ids_of_any_type_and_out_of_range(count):
    module, ids = convert(nn.Embedding(10, 4)), IDS.repeat(count)
    assert torch.equal(module(ids.to(torch.uint8)), module.weight[ids])
    for bad in -1, 10:
        with pytest.raises(IndexError, match=f"= {bad} "):
            module(torch.tensor([bad] * count))


def test_a_float_module_keeps_its_parameter():
    model = Model()
    before = dict(model.named_parameters())
    convert(model).requires_grad_()
    assert all(before[name] is each for name, each in model.named_parameters())
    assert (len(before), list(model.buffers())) == (len(list(model.parameters())), [])
    assert isinstance(model.bag, nn.EmbeddingBag) and isinstance(model.more[0], nn.Embedding)


CHANGES = {
    "half": lambda model: model.half(),
    "double": lambda model: model.double(),
    "only the head": lambda model: model[1].bfloat16() and model,
    "share_memory": lambda model: model.share_memory(),
    "deepcopy": copy.deepcopy,
    "in place": lambda model: nn.init.eye_(model[1].weight) is None or model,
    "new data": lambda model: setattr(model[1].weight, "data", torch.eye(12, 16)) or model,
    "same address": lambda m: setattr(m[1].weight, "data", m[1].weight.data.view(20, 8)) or m,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tie_follows_every_change(change):
    theirs = tied_model()
    ours = convert(copy.deepcopy(theirs))
    ours(IDS)
    ours, theirs = CHANGES[change](ours), CHANGES[change](theirs)
    assert ours[0].weight is ours[1].weight
    torch.testing.assert_close(ours(IDS), theirs(IDS))


def test_other_weights_can_be_swapped_in():
    module, other = convert(nn.Embedding(10, 4)), torch.randn(10, 4)
    own = module(IDS)
    assert torch.equal(torch.func.functional_call(module, {"weight": other}, IDS), other[IDS])
    assert torch.equal(module(IDS), own)
    module.weight = nn.Parameter(other)
    assert torch.equal(module(IDS), other[IDS])


def test_nested_tensors():
    ids = torch.nested.nested_tensor_from_jagged(IDS, OFFSETS)
    weights = torch.nested.nested_tensor_from_jagged(torch.rand(6), ids.offsets())
    bag, rows = nn.EmbeddingBag(10, 8, mode="sum"), nn.Embedding(10, 8)
    torch.testing.assert_close(convert(bag)(ids, None, weights), bag(ids, None, weights))
    torch.testing.assert_close(convert(rows)(ids).unbind(), rows(ids).unbind())


def test_what_was_attached_to_a_module_comes_along():
    module = nn.Embedding(10, 8, sparse=True).eval()
    module.scale, module.bias, module.norm = 3, nn.Parameter(torch.ones(8)), nn.LayerNorm(8)
    module.register_buffer("counts", torch.zeros(10), persistent=False)
    new = convert(module)
    assert list(new.state_dict()) == list(module.state_dict())
    assert (new.scale, new.sparse, new.training) == (3, True, False)
    assert new.counts is module.counts and new.bias is module.bias and new.norm is module.norm


class Nearest(nn.Embedding):
    def nearest(self, query):
        return (self.weight @ query).argmax()


def test_reading_the_weight_of_a_quantised_table_says_what_to_do():
    with pytest.raises(AttributeError, match=r"no float weight.*the format None"):
        _ = convert(nn.Embedding(10, 16), "int8").weight


def parametrized():
    return nn.utils.parametrize.register_parametrization(nn.Embedding(4, 4), "weight", nn.Tanh())


def with_state_hook():
    module = nn.Embedding(4, 16)
    module.register_state_dict_post_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("build", "format", "message"),
    [
        (tied_model, "int8", r"model\.0 is tied to 1\.weight.*grow"),
        (shared_model, {"0": "int8"}, r"model\.0 is tied to 1\.weight.*grow"),
        (shared_model, {"0": "int8", "1": "int4"}, r"model\.1 is tied to a table.*grow"),
        (lambda: nn.Embedding(10, 1), "int8", "grow: a row takes 9 bytes as int8, against 4"),
        (lambda: nn.Embedding(10, 16).half(), "fp32", "grow: a row takes 64 bytes"),
        (lambda: Nearest(4, 16), None, "loses what Nearest adds to its class: nearest"),
        (with_state_hook, None, "loses its state-dict"),
        (parametrized, "fp16", "loses its parametrizations"),
    ],
)
def test_a_loss_is_announced_before_anything_changes(build, format, message):
    model = build()
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=message):
        warnings.simplefilter("error")
        convert(model, format)
    assert not tables(model)
    with pytest.warns(UserWarning, match=message) as caught:
        assert tables(convert(model, format))
    assert [warning.filename for warning in caught] == [__file__]


def towers():
    def tower():
        return nn.ModuleDict({"user": nn.Embedding(10, 16), "bias": nn.Embedding(10, 1)})

    parts = {"left": tower(), "right": tower(), "item": nn.EmbeddingBag(10, 16)}
    return nn.ModuleDict({**parts, "sparse": bag_collection(), "head": nn.Linear(2, 2)})


def formats(model):
    short = {name.replace("sparse.embedding_bags.", ""): t for name, t in tables(model).items()}
    return {name: table.format for name, table in short.items() if isinstance(table, pe.Table)}


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ({}, {}),
        ({"*.item": "int4", "*.bias": None}, {"item": "int4"}),
        ({"left.u*": "int2", "*.user": "int8"}, {"left.user": "int2", "right.user": "int8"}),
        ({"*.user": "int8", "left.user": "int2"}, {"left.user": "int8", "right.user": "int8"}),
        ({"left": "int4", "*.bias": None}, {"left.user": "int4"}),
        ({"t0": "int4", "*.t1": "int8"}, {"t0": "int4", "t1": "int8"}),
        ({"sparse.t0": "fp16", "sparse.embedding_bags.t1": "fp8"}, {"t0": "fp16", "t1": "fp8"}),
        ({"t1": None, "sparse": "int4"}, {"t0": "int4", "t2": "int4"}),
    ],
    ids=str,
)
def test_formats_by_pattern(format, expected):
    model = convert(towers(), format)
    assert (formats(model), len(tables(model))) == (expected, 8)


def test_skip_leaves_modules_and_what_is_in_them():
    model = towers()
    kept = [model.left.user, model.left.bias, model.right.bias, model.sparse.embedding_bags.t1]
    convert(model, "int4", skip=["left", "*.bias", "t1"])
    assert set(kept) <= set(model.modules())
    assert formats(model) == dict.fromkeys(["right.user", "item", "t0", "t2"], "int4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": {"*.usr": "int8"}}, ValueError, r"'\*\.usr' in format .* 'left\.user'"),
        ({"format": {"head": "int8"}}, ValueError, "'head' in format matches nothing"),
        ({"skip": ["item", "nothing"]}, ValueError, "'nothing' in skip matches nothing"),
        ({"format": {"item": "int3"}}, ValueError, r"format\['item'\] must be one of"),
        ({"format": {0: "int8"}}, TypeError, "must be strings"),
        ({"format": "int8", "skip": "*"}, ValueError, "'int8' reaches no table"),
        ({"format": {"item": "int8"}, "skip": "item"}, ValueError, "reaches no table"),
        ({"optimizer": "sgd"}, TypeError, "unexpected keyword argument 'optimizer'"),
        ({"skip": 3}, TypeError, "skip must be a list"),
    ],
)
def test_bad_patterns_change_nothing(arguments, error, message):
    model = towers()
    with pytest.raises(error, match=message):
        convert(model, **arguments)
    assert not tables(model)


def test_a_format_needs_a_table():
    model = nn.Linear(2, 2)
    assert convert(model) is model
    with pytest.raises(ValueError, match="reaches no table"):
        convert(model, "int8")


def test_converting_again_quantises_the_float_tables():
    model = towers()
    at_once = convert(copy.deepcopy(model), {"*.bias": None, "item": "int8", "*": "int4"})
    convert(convert(model, {"item": "int8"}), "int4", skip="*.bias")
    torch.testing.assert_close(model.state_dict(), at_once.state_dict())
    with pytest.warns(UserWarning, match=r"model\.item is quantised already"):
        convert(model, {"item": "int2"})
    assert formats(model)["item"] == "int8"


def test_tables_are_ready_to_save(tmp_path):
    model = convert(nn.ModuleDict({"a": shared_model(), "b": Model()}), {"a": "int4"})
    found = tables(model)
    assert list(found) == ["a.0", "a.1", "b.bag", "b.more.0"] and found["a.0"] is found["a.1"]
    assert np.shares_memory(found["b.bag"], model.b.bag.weight.detach().numpy())
    pe.save(tmp_path / "t", found | tables(model.b.bag))
    loaded = pe.load(tmp_path / "t")
    assert torch.equal(Embedding(loaded["a.1"])(IDS), model.a[0](IDS))
    assert torch.equal(Embedding(loaded["weight"])(IDS), model.b.bag.weight[IDS])
