"""`pyembed.torch.Optimizer`, against torch's optimisers and `pyembed.Optimizer`."""

import copy
import gc
import io

import numpy as np
import pytest
import torch
from helpers import W
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch_models import loss_of, opened, saved

import pyembed as pe
from pyembed.torch import Optimizer, convert

pytestmark = pytest.mark.slow
ONE = torch.tensor([[1]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bag(sparse=False):
    return convert(
        nn.EmbeddingBag.from_pretrained(torch.tensor(W), False, mode="sum", sparse=sparse)
    )


def step(module, optimizer, ids=ONE):
    optimizer.zero_grad()
    module(ids).sum().backward()
    optimizer.step()
    return pytest.approx(module.weight[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_adam_is_sparse_adam_and_each_table_counts_its_own_steps(sparse, converted):
    theirs = nn.ModuleList([nn.Embedding(10, 4, sparse=True), nn.EmbeddingBag(10, 5, sparse=True)])
    ours = convert(copy.deepcopy(theirs)) if converted else copy.deepcopy(theirs)
    ours[0].sparse = ours[1].sparse = sparse
    optimizers = (
        Optimizer(ours.parameters(), "adam", 0.1),
        torch.optim.SparseAdam(theirs.parameters(), 0.1),
    )
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, 0.5, 9) for each in optimizers]
    for used in [0], [0, 1], [1], [0, 1], [0, 1]:
        ids = torch.randint(10, (2, 3))
        for model, optimizer, schedule in zip((ours, theirs), optimizers, schedules, strict=True):
            optimizer.zero_grad()
            sum(loss_of(model[number](ids)) for number in used).backward()
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))


@pytest.mark.parametrize("method", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"weight_decay": 0.3, "eps": 0.1, "betas": (0.5, 0.6)}),
        (torch.float32, {"weight_decay": 0.3, "weight_decay_mode": "l2", "max_gradient": 0.5}),
        (torch.float32, {}),
        (torch.float16, {"seed": 7}),
        (torch.bfloat16, {"stochastic_rounding": False}),
    ],
    ids=str,
)
def test_the_options_are_those_of_the_kernels_optimiser(method, sparse, dtype, options):
    module = nn.Embedding(10, 8, sparse=sparse, dtype=dtype)
    twin, optimizer = (
        module.weight.detach().clone(),
        Optimizer(module.parameters(), method, 0.1, **options),
    )
    expected = pe.Optimizer(pe.TableBatch([twin], pooling="none"), method, 0.1, **options)
    for _ in range(3):
        ids, gradient = torch.randperm(10)[:4], torch.randn(4, 8).to(dtype)
        optimizer.zero_grad()
        module(ids.repeat(2)).backward(gradient.repeat(2, 1))
        optimizer.step()
        expected.step(2 * gradient, ids, [0, 4])
    torch.testing.assert_close(module.weight.detach(), twin)


def test_parameters_of_any_shape():
    def train(make):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 1))
        model.scale, model.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(0))
        optimizer, inputs = make(model.named_parameters()), torch.randn(2, 5)

        def closure():
            optimizer.zero_grad()
            (loss := model(inputs).square().sum() * model.scale + model.unused.sum()).backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)], model.state_dict()

    ours = train(lambda given: Optimizer(given, "adagrad", 0.1))
    torch.testing.assert_close(ours, train(lambda given: torch.optim.Adagrad(given, 0.1)))


def test_groups_have_their_own_methods():
    first, second = bag(), bag(sparse=True)
    optimizer = Optimizer(first.parameters(), "sgd", 2)
    optimizer.add_param_group({"params": second.parameters(), "method": "adagrad", "lr": 1})
    assert (step(first, optimizer), step(second, optimizer)) == (
        [1, 8, 100, 1000],
        [1, 9, 100, 1000],
    )


def loaded(module, optimizer):
    new = Optimizer(module.parameters(), "sgd")
    new.load_state_dict(torch.load(io.BytesIO(saved(optimizer.state_dict()))))
    return module, new


RESUMPTIONS = {
    "state_dict": loaded,
    "state_dict in half": lambda m, o: (new := loaded(m.half(), o)[1], (m.float(), new))[1],
    "pickle": lambda *both: opened(saved(both)),
    "deepcopy": lambda *both: copy.deepcopy(both),
    "share_memory": lambda m, o: (m.share_memory(), o),
    "to half and back": lambda m, o: (m.half().float(), o),
}


@pytest.mark.parametrize("way", RESUMPTIONS)
def test_resuming(way):
    module = bag()
    step(module, optimizer := Optimizer(module.parameters(), "adam", 1))
    module, optimizer = RESUMPTIONS[way](module, optimizer)
    assert step(module, optimizer) == [1, 8, 100, 1000]
    state = optimizer.state[module.weight]
    assert (state["step"], state["exp_avg"][1, 0].item()) == (2, pytest.approx(0.19, 1e-6))
    assert b"pyembed.torch._" not in saved(optimizer)


def test_a_loaded_state_is_not_shared_and_a_cleared_one_is_fresh():
    module = bag()
    first, second = (Optimizer(module.parameters(), "adagrad", 1) for _ in range(2))
    step(module, first)
    second.load_state_dict(first.state_dict())
    step(module, second)
    assert [each.state[module.weight]["sum"][1, 0] for each in (first, second)] == [1, 2]
    second.state.clear()
    step(module, second)
    assert second.state[module.weight]["sum"][1, 0] == 1


def test_hooks_on_a_load_see_the_state():
    module, seen = bag().half(), []
    step(module, first := Optimizer(module.parameters(), "adagrad", 1))
    second, state = Optimizer(module.parameters(), "adagrad"), first.state_dict()

    def scaled(_, given):
        return given | {"state": {0: {"step": 1, "sum": given["state"][0]["sum"] * 4097}}}

    second.register_load_state_dict_pre_hook(scaled)
    second.register_load_state_dict_post_hook(lambda o: seen.append(o.state[module.weight]["sum"]))
    second.load_state_dict(state)
    assert (seen[0][1, 0].item(), state["state"][0]["sum"][1, 0].item()) == (4097, 1)


@pytest.mark.parametrize("sparse", [False, True])
def test_two_parameters_on_one_storage_each_take_a_step(sparse):
    def train(make):
        rows = torch.tensor(W)
        modules = [nn.Embedding.from_pretrained(rows, False, sparse=sparse) for _ in range(2)]
        optimizer = make([each.weight for each in modules])
        for used in modules, modules[1:], modules:
            optimizer.zero_grad()
            sum(each(ONE).sum() * (n + 1) for n, each in enumerate(used)).backward()
            optimizer.step()
        return rows

    ours = train(lambda given: Optimizer(given, "adagrad", 1))
    torch.testing.assert_close(ours, train(lambda given: torch.optim.Adagrad(given, 1)))


def ones(count):
    return [nn.Parameter(torch.ones(2, 1)) for _ in range(count)]


def step_on(optimizer, *parameters):
    optimizer.zero_grad()
    sum(each.square().sum() for each in parameters).backward()
    optimizer.step()


def shortened(make):
    first, second, third = ones(3)
    step_on(optimizer := make([first, second, third]), second, third)
    del optimizer.param_groups[0]["params"][0]
    step_on(optimizer, third)
    return second, third


def listed_twice(make):
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = make(parameters := ones(1) * 2)
    for _ in range(3):
        step_on(optimizer, *parameters)
    return parameters


def compiled(make):
    optimizer = make(parameters := ones(1))
    parameters[0].sum().backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    return parameters


@pytest.mark.parametrize("loop", [shortened, listed_twice, compiled])
def test_unusual_loops(loop):
    ours = loop(lambda given: Optimizer(given, "adam", 0.1))
    torch.testing.assert_close(
        ours, loop(lambda given: torch.optim.Adam(given, 0.1, foreach=False))
    )


def test_an_overflow_in_a_later_group_changes_nothing():
    first, second = ones(2)
    (first + 1e30 * second).sum().backward()
    with pytest.raises(ValueError, match=r"too large.*nothing was changed"):
        Optimizer([{"params": first}, {"params": second}], "adagrad").step()
    assert (first == 1).all()


def test_each_parameter_gets_its_own_copy_of_a_loaded_view():
    optimizer = Optimizer(parameters := ones(2), "adagrad", 1)
    state = {"step": torch.tensor(1.0), "sum": torch.full((2, 9), 12.0, requires_grad=True)[:, :1]}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state, 1: state}})
    step_on(optimizer, *parameters)
    assert (torch.cat(parameters).unique().tolist(), state["step"]) == ([0.5], 1)


def test_a_hook_may_give_the_same_state_to_two_loads():
    step_on(optimizer := Optimizer(parameters := ones(1), "adagrad"), *parameters)
    state = copy.deepcopy(optimizer.state_dict())
    optimizer.register_load_state_dict_pre_hook(lambda *_: state)
    for _ in range(2):
        step_on(optimizer, *parameters)
        optimizer.load_state_dict({})
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"])


def test_the_state_of_another_method_is_freed_with_its_entry():
    step_on(optimizer := Optimizer(parameters := ones(1), "adam"), *parameters)
    memory = StorageWeakRef(optimizer.state[parameters[0]]["exp_avg"].untyped_storage())
    optimizer.param_groups[0]["method"] = "adagrad"
    optimizer.state.clear()
    step_on(optimizer, *parameters)
    gc.collect()
    assert memory.expired()


def test_a_graph_that_saved_a_table_sees_the_step():
    module = bag()
    loss = module.weight.square().sum()
    step(module, Optimizer(module.parameters(), "sgd"))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("method", ["sgd", "adam"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_that_is_not_finite_changes_nothing(grouped, sparse, method):
    modules = bag(sparse), bag(sparse)
    weights = [{"params": each.weight} if grouped else each.weight for each in modules]
    optimizer = Optimizer(weights, method)
    (modules[0](ONE) + modules[1](ONE) * torch.nan).sum().backward()
    with pytest.raises(ValueError, match=r"finite.*nothing was changed"):
        optimizer.step()
    assert all(np.array_equal(each.table, W) for each in modules)
    assert not any(state["step"] for state in optimizer.state.values())


def test_refusals():
    weights = list(bag().parameters())
    with pytest.raises(ValueError, match="method must be one of"):
        Optimizer(weights, "lamb")
    with pytest.raises(ValueError, match="lr must be at least 0"):
        Optimizer([{"params": weights, "lr": -1}], "sgd")
    with pytest.raises(ValueError, match=r"not torch\.float64"):
        Optimizer(bag().double().parameters(), "sgd")
    with pytest.raises(ValueError, match="another kind of optimiser"):
        Optimizer(weights, "sgd").load_state_dict(torch.optim.SGD(weights).state_dict())
    module = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    with pytest.raises(ValueError, match="must be contiguous"):
        step(module, Optimizer(module.parameters(), "adam"), torch.ones(1, 3, 2, 2))
