"""What is done to a converted model either takes effect, or is refused."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch_models import assert_same, bag_collection, loss_of, make_features

from pyembed.torch import Optimizer, convert

pytestmark = pytest.mark.slow


def tied_fp8(scale):
    weight = nn.Parameter(scale * torch.randn(20, 64, generator=torch.manual_seed(0)))
    return convert(nn.ModuleList(nn.Embedding(20, 64, _weight=weight) for _ in "ab"), "fp8")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("prepare", [lambda model: model, copy.deepcopy], ids=["new", "copy"])
def test_fp8_rows_bring_their_exponent_bias(prepare, assign):
    source, model, ids = tied_fp8(1e-3), prepare(tied_fp8(1)), torch.arange(20)
    assert model[0].table.exponent_bias != source[0].table.exponent_bias
    model[1](ids)
    first = {name: each for name, each in source.state_dict().items() if name.startswith("0.")}
    model.load_state_dict(first, strict=False, assign=assign)
    for each in model:
        assert torch.equal(each(ids), source[0](ids))
    assert model.state_dict()["1.row_format"].tolist() == first["0.row_format"].tolist()


def test_a_collection_loads_fp8_rows_of_another_bias():
    small = bag_collection()
    for each in small.parameters():
        each.data *= 1e-3
    source, model = convert(small, "fp8"), convert(bag_collection(), "fp8")
    model(features := make_features())
    model.load_state_dict(source.state_dict())
    assert_same(model(features), source(features), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["quantise", "assign"])
def test_tables_that_are_replaced_before_backward_get_their_gradients_and_are_freed(change):
    theirs, features = bag_collection(), make_features()
    model = convert(copy.deepcopy(theirs))
    old, losses = list(model.parameters()), [loss_of(each(features)) for each in (model, theirs)]
    if change == "quantise":
        convert(model, "int8")
    else:
        model.load_state_dict(bag_collection().state_dict(), assign=True)
    sum(losses).backward()
    assert_same([each.grad for each in old], [each.grad for each in theirs.parameters()])
    memory = StorageWeakRef(old[0].untyped_storage())
    del old, losses
    gc.collect()
    assert memory.expired()


@pytest.mark.parametrize("format", [None, "int8"])
def test_ids_on_meta_give_no_numbers(format):
    assert convert(nn.EmbeddingBag(20, 64), format)(torch.ones(2, 3).long().to("meta")).is_meta


def test_a_hook_on_one_table_of_a_collection_is_refused():
    model, features = convert(bag_collection()), make_features()
    expected = model(features)
    hook = next(iter(model.embedding_bags.values())).register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="hook on one would never run"):
        model(features)
    hook.remove()
    assert_same(model(features), expected)


@pytest.mark.parametrize("name", ["max_norm", "weight"])
def test_an_attribute_that_would_be_ignored_is_refused(name):
    with pytest.raises(AttributeError, match=f"would ignore {name}"):
        setattr(convert(nn.Embedding(20, 64), "int8"), name, nn.Parameter(torch.ones(20, 64)))


def test_how_a_bag_pools_is_checked():
    with pytest.raises(ValueError, match="mode must be one of"):
        convert(nn.EmbeddingBag(4, 4, mode="median"))
    assert convert(nn.EmbeddingBag(4, 4, include_last_offset=1)).include_last_offset is True


def test_a_subclass_with_its_own_call_is_refused():
    class Scaled(nn.Embedding):
        def __call__(self, input):
            return 10 * super().__call__(input)

    with pytest.raises(ValueError, match="__call__ of its own"):
        convert(nn.Sequential(Scaled(4, 4)))


def test_an_option_that_the_optimizer_lacks_is_refused():
    with pytest.raises(ValueError, match="maximize"):
        Optimizer([{"params": [torch.ones(1)], "maximize": True}], "sgd")
