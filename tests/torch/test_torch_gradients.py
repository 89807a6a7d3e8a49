"""Converted modules give torch's gradients."""

import copy

import pytest
import torch
import torchrec
from torch import nn
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    assert_same,
    bag_collection,
    fbgemm_module,
    gradients_of,
    loss_of,
    make_features,
    opened,
    saved,
    sequence_collection,
    tied_model,
)

from pyembed.torch import Embedding, EmbeddingBag, convert, tables

pytestmark = pytest.mark.slow
MANY = IDS.repeat(200)  # few ids are left to torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(module, **options):
    return convert(copy.deepcopy(module), **options), module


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
@pytest.mark.parametrize(
    "ids", [IDS, MANY, MANY.view(2, -1, 3).mT, IDS[:0]], ids=lambda x: x.numel()
)
@pytest.mark.parametrize("width", [5, 300])
def test_rows(options, ids, width):
    ours, theirs = pair(nn.Embedding(10, width, padding_idx=0, **options))
    assert_same(gradients_of(ours, ids), gradients_of(theirs, ids), atol=1e-4, rtol=0)


def test_sparse_gradients_add_up_after_an_empty_one():
    module = convert(nn.EmbeddingBag(10, 1, mode="sum", sparse=True))
    for ids in IDS[:0], IDS, IDS[:0], IDS:
        module(ids, OFFSETS[:1]).sum().backward()
    assert module.weight.grad.to_dense()[:3, 0].tolist() == [2, 2, 4]


def test_a_bag_scales_by_the_frequency_in_the_batch():
    module = convert(nn.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True))
    module(torch.tensor([[3, 3], [1, 3]])).backward(torch.tensor([[3.0], [6.0]]))
    assert module.weight.grad.flatten().tolist() == [0, 6, 0, 4]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_gradcheck(mode):
    original = nn.EmbeddingBag(10, 3, mode=mode, include_last_offset=True, dtype=torch.float64)
    module = convert(original)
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
    module = opened(saved(convert(convert(nn.Embedding(10, 4)))))
    assert module(IDS).requires_grad
    with torch.no_grad():
        assert not module(IDS).requires_grad
    assert not module.requires_grad_(False)(IDS).requires_grad
    for model in Model(), convert(Model()), bag_collection(), convert(bag_collection()):
        learning = [
            n for n, p in convert(model, trainable=False).named_parameters() if p.requires_grad
        ]
        assert learning in ([], ["more.1.weight", "more.1.bias"])
    assert not convert(nn.Embedding(4, 4).requires_grad_(False), trainable=True)(
        IDS[:1]
    ).requires_grad


@pytest.mark.parametrize("wrap", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_weight_that_was_given_gets_its_gradient(wrap):
    weight = wrap(torch.zeros(10, 1))
    (EmbeddingBag(weight, mode="sum")(IDS[None]).sum() + Embedding(weight)(MANY).sum()).backward()
    assert weight.grad[:3, 0].tolist() == [201, 201, 402]


def test_a_parametrised_table_goes_on_learning():
    theirs = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.EmbeddingBag(10, 4)))
    kept = theirs[0]
    assert convert(theirs)[0] is kept
    for build, inputs in (Model, (IDS, OFFSETS)), (bag_collection, (make_features(),)):
        models = pair(build())
        for model in models:
            model(*inputs)
            nn.utils.parametrizations.weight_norm(
                next(m for m in model.modules() if isinstance(m, nn.EmbeddingBag))
            )
        assert_same(*(gradients_of(model, *inputs) for model in models), equal_nan=True)


def test_a_table_may_change_before_backward_unless_its_values_count():
    for mode in "sum", "max":
        module = convert(nn.EmbeddingBag(10, 4, mode=mode))
        loss = module(IDS[None]).sum()
        nn.init.ones_(module.weight)
        if mode == "max":
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()
        else:
            loss.backward()
            assert module.weight.grad[2, 0] == 2


def penalty_gradient(module, *inputs):
    """The gradient of a loss that holds the norm of another gradient."""
    scale, weight = torch.tensor(2.0, requires_grad=True), next(module.parameters())
    loss = loss_of(module(*inputs)) * scale
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    return torch.autograd.grad(loss + gradient.square().sum(), scale)


@pytest.mark.parametrize("trace", [lambda module: module, torchrec.fx.symbolic_trace])
def test_a_second_derivative_is_right_or_refused(trace):
    ours, theirs = pair(nn.Embedding(10, 4, padding_idx=0))
    assert_same(
        penalty_gradient(trace(ours), MANY), penalty_gradient(theirs, MANY), rtol=1e-4, atol=0
    )
    for module, inputs in (Model(), (IDS, OFFSETS)), (bag_collection(), (make_features(),)):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            penalty_gradient(trace(convert(module)), *inputs)


def forward_derivative(module, *inputs):
    with torch.autograd.forward_ad.dual_level():
        duals = {
            name: torch.autograd.forward_ad.make_dual(each.detach(), torch.ones_like(each))
            for name, each in module.named_parameters()
        }
        loss = loss_of(torch.func.functional_call(module, duals, inputs))
        return torch.autograd.forward_ad.unpack_dual(loss).tangent


def as_function(module, *inputs):
    def loss(weights):
        return loss_of(torch.func.functional_call(module, weights, inputs))

    return loss, {name: each.detach() for name, each in module.named_parameters()}


def jvp(module, *inputs):
    loss, weights = as_function(module, *inputs)
    return torch.func.jvp(loss, (weights,), (weights,))


@pytest.mark.parametrize("derivative", [forward_derivative, jvp])
def test_a_forward_derivative_is_right_or_refused(derivative):
    assert_same(*(derivative(module, MANY) for module in pair(nn.Embedding(10, 4))))
    features = make_features()
    for module, inputs in [
        (nn.EmbeddingBag(10, 4), IDS[None]),
        (bag_collection(), features),
    ]:
        with pytest.raises(NotImplementedError, match="forward"):
            derivative(convert(module), inputs)


def test_a_vectorised_jacobian():
    def jacobian(module):
        def call(weight):
            return torch.func.functional_call(module, {"weight": weight}, (IDS[None],))

        return torch.autograd.functional.jacobian(call, torch.ones(10, 3), vectorize=True)

    assert_same(jacobian(convert(nn.EmbeddingBag(10, 3))), jacobian(nn.EmbeddingBag(10, 3)))


def test_functional_gradients():
    for module, inputs in (Model(), (IDS, OFFSETS)), (sequence_collection(), (make_features(),)):
        functions = [as_function(model, *inputs) for model in pair(module)]
        torch.testing.assert_close(*(torch.func.grad(loss)(given) for loss, given in functions))
    loss, weights = as_function(convert(bag_collection()), make_features())
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(loss)(weights)


def test_a_table_that_moves_before_backward():
    (ours, theirs), features = pair(bag_collection(True)), make_features()
    gradients = []
    for module in ours, theirs:
        weights = features.weights().clone().requires_grad_()
        parts = features.keys(), features.values(), weights, features.lengths()
        loss = loss_of(module(torchrec.KeyedJaggedTensor(*parts)))
        module.share_memory()
        gradients.append(torch.autograd.grad(loss, [weights, *module.parameters()]))
    assert_same(*gradients)


def test_a_quantised_table_is_frozen_but_its_sample_weights_are_not():
    model = nn.Sequential(nn.EmbeddingBag(10, 16, mode="sum"))
    with pytest.raises(ValueError, match=r"model\.0: a table cannot be trained as int8"):
        convert(model, "int8", trainable=True)
    ours = convert(model, {"0": "int8"}, trainable=True)[0]
    theirs = nn.EmbeddingBag.from_pretrained(torch.tensor(ours.table.dequantize()), mode="sum")
    inputs = IDS, OFFSETS[:-1], torch.rand(6, requires_grad=True)
    assert_same(gradients_of(ours, *inputs), gradients_of(theirs, *inputs))

    batched = convert(fbgemm_module(output="fp32"))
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


def test_a_table_that_the_loss_leaves_out_gets_no_gradient():
    module = convert(sequence_collection())
    module(make_features())["d"].values().sum().backward()
    assert [each.grad is None for each in module.parameters()] == [True, True, False]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, scale):
        return self.table(torch.arange(3)) * scale


def test_a_graph_with_constant_ids_gives_the_gradient():
    ours, theirs = pair(Positions())
    traced, scale = torch.fx.symbolic_trace(ours), torch.tensor(2.0)
    assert_same(gradients_of(traced, scale), gradients_of(theirs, scale))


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


@pytest.mark.parametrize("build", [bag_collection, sequence_collection])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("tracer", ["eager", "compile", "fx", "script"])
def test_a_collection_in_a_graph_gives_the_gradients(tracer, sparse, build):
    theirs, features = build(True), make_features()
    table = next(theirs.children()).t1
    table.sparse = sparse
    next(theirs.children()).t2.requires_grad_(False)
    features.weights().requires_grad_(build is bag_collection)
    ours = convert(copy.deepcopy(theirs))
    compile = torch.compile(backend="aot_eager", fullgraph=not sparse)
    traced = (TRACERS | {"compile": compile, "eager": lambda module: module})[tracer](ours)
    assert_same(gradients_of(traced, copy.deepcopy(features)), gradients_of(theirs, features))
    loss_of(traced(make_features())).backward()
    assert next(ours.children()).t1.weight.grad.is_sparse == sparse


@pytest.mark.parametrize("build", [bag_collection, sequence_collection])
def test_variable_strides(build):
    flat, picks = make_features("a", batch=10), torch.randint(2, (4, 5))

    def gradients(module):
        weights = flat.weights().clone().requires_grad_(build is bag_collection)
        features = torchrec.KeyedJaggedTensor(
            *(list("dcba"), flat.values(), weights, flat.lengths()),
            stride_per_key_per_rank=[[2], [3], [3], [2]],
            inverse_indices=(list("abcd"), picks),
        )
        return gradients_of(module, features)

    assert_same(*map(gradients, pair(build(True))))
