"""`trainable=True` gives torch's gradients."""

import copy

import pytest
import torch
from torch import nn
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    assert_same,
    bag_collection,
    fbgemm_module,
    gradients_of,
    make_features,
    opened,
    saved,
    sequence_collection,
    tied_model,
)

from pyembed.torch import convert, tables

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(module, **options):
    return convert(copy.deepcopy(module), trainable=True, **options), module


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(
    ("mode", "sparse"),
    [("sum", False), ("sum", True), ("mean", False), ("mean", True), ("max", False)],
)
def test_bags(mode, sparse, padding_idx, dtype):
    options = {"mode": mode, "sparse": sparse, "padding_idx": padding_idx, "dtype": dtype}
    ours, theirs = pair(nn.EmbeddingBag(10, 5, **options))
    weights = torch.rand(6, dtype=dtype, requires_grad=True) if mode == "sum" else None
    close = {"atol": 0.05, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    for inputs in (IDS, OFFSETS[:-1], weights), (IDS.view(2, 3).int(),):
        assert_same(gradients_of(ours, *inputs), gradients_of(theirs, *inputs), **close)
    ours(IDS[None]).sum().backward()
    assert (ours.weight.grad.is_sparse, ours.weight.grad.dtype) == (sparse, dtype)


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("ids", [IDS, IDS.view(1, 3, 2).mT, IDS[:0]], ids=lambda x: x.dim())
def test_rows(options, ids):
    ours, theirs = pair(nn.Embedding(10, 5, padding_idx=0, **options))
    assert_same(gradients_of(ours, ids), gradients_of(theirs, ids))


def test_a_bag_scales_by_the_frequency_in_the_batch():
    module = convert(nn.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True), trainable=True)
    module(torch.tensor([[3, 3], [1, 3]])).backward(torch.tensor([[3.0], [6.0]]))
    assert module.weight.grad.flatten().tolist() == [0, 6, 0, 4]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_gradcheck(mode):
    original = nn.EmbeddingBag(10, 3, mode=mode, include_last_offset=True, dtype=torch.float64)
    module = convert(original, trainable=True)
    weights = None if mode == "max" else torch.rand(6, dtype=torch.float64, requires_grad=True)

    def look_up(weight, weights):
        return torch.func.functional_call(module, {"weight": weight}, (IDS, OFFSETS, weights))

    assert torch.autograd.gradcheck(look_up, (original.weight, weights))


def test_a_tie_gets_both_gradients_and_any_optimiser_works():
    models = pair(tied_model())
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(IDS), IDS.flip(0)).backward()
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_no_gradient_where_none_is_asked_for():
    module = opened(saved(convert(convert(nn.Embedding(10, 4)), trainable=True)))
    assert module(IDS).requires_grad
    with torch.no_grad():
        assert not module(IDS).requires_grad
    assert not module.requires_grad_(False)(IDS).requires_grad


def test_a_table_may_change_before_backward_unless_its_values_count():
    for mode in "sum", "max":
        module = convert(nn.EmbeddingBag(10, 4, mode=mode), trainable=True)
        loss = module(IDS[None]).sum()
        nn.init.ones_(module.weight)
        if mode == "max":
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()
        else:
            loss.backward()
            assert module.weight.grad[2, 0] == 2


def test_second_derivatives_are_refused():
    module = convert(nn.Embedding(10, 4), trainable=True)
    (gradient,) = torch.autograd.grad(module(IDS).square().sum(), module.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_a_quantised_table_is_frozen_but_its_sample_weights_are_not():
    model = nn.Sequential(nn.EmbeddingBag(10, 16, mode="sum"))
    with pytest.raises(ValueError, match=r"model\.0: a table cannot be trained as int8"):
        convert(model, "int8", trainable=True)
    ours = convert(model, {"0": "int8"}, trainable=True)[0]
    theirs = nn.EmbeddingBag.from_pretrained(torch.tensor(ours.table.dequantize()), mode="sum")
    inputs = IDS, OFFSETS[:-1], torch.rand(6, requires_grad=True)
    assert_same(gradients_of(ours, *inputs), gradients_of(theirs, *inputs))

    batched = convert(fbgemm_module(output="fp32"), trainable=True)
    batched(IDS, OFFSETS, inputs[2]).sum().backward()
    first, _, last = (table.dequantize().sum(1) for table in tables(batched).values())
    assert_same(inputs[2].grad, torch.tensor([*first[IDS[:3]], *last[IDS[3:]]]))


@pytest.mark.parametrize("build", [bag_collection, sequence_collection])
@pytest.mark.parametrize("option", [False, True])
def test_collections(build, option):
    ours, theirs = pair(build(option))
    features = make_features()
    features.weights().requires_grad_(option and build is bag_collection)
    copied = copy.deepcopy(features)
    assert_same(gradients_of(ours, features), gradients_of(theirs, copied))


TRACERS = {
    "compile": lambda m: torch.compile(m, fullgraph=True, dynamic=True, backend="aot_eager"),
    "fx": torch.fx.symbolic_trace,
    "script": torch.jit.script,
    "export": lambda m: torch.export.export(m, (IDS, OFFSETS)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_graphs_give_the_gradients(tracer):
    ours, theirs = pair(Model("max"))
    assert_same(
        gradients_of(TRACERS[tracer](ours), IDS, OFFSETS), gradients_of(theirs, IDS, OFFSETS)
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_inductor_gives_the_gradients(sparse):
    ours, theirs = pair(nn.EmbeddingBag(10, 4, mode="sum", sparse=sparse))
    inputs = IDS, OFFSETS, torch.rand(6, requires_grad=True)
    compiled = torch.compile(ours, fullgraph=not sparse)
    assert_same(gradients_of(compiled, *inputs), gradients_of(theirs, *inputs))


@pytest.mark.parametrize("tracer", ["compile", "fx", "script"])
def test_a_collection_in_a_graph_gives_the_gradients(tracer):
    (ours, theirs), features = pair(bag_collection()), make_features()
    assert_same(gradients_of(TRACERS[tracer](ours), features), gradients_of(theirs, features))
