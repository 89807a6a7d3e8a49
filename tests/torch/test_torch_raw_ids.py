"""Modules over a Collection, which take raw ids, and over a LiveTable. Both learn."""

import copy
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, W
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import assert_same, loss_of, opened, saved

import pyembed as pe
from pyembed.torch import Embedding, EmbeddingBag, Optimizer, restore

sys.path.insert(0, str(ROOT / "asv_bench"))

from benchmarks.modules import raw_id_bags, skewed_ids

pytestmark = pytest.mark.slow
KEYS = torch.tensor([-(2**63) + 1, -1, 0, 7, 2**31, 2**40, 2**63 - 1, 99])
OFFSETS = torch.tensor([0, 3, 3, 8])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ids(*values):
    return torch.tensor([values])


def first_column(table, *keys):
    return pytest.approx(pe.embedding(list(keys), table)[:, 0].tolist(), abs=1e-5)


def step(module, optimizer, *keys):
    optimizer.zero_grad()
    module(ids(*keys)).sum().backward()
    optimizer.step()


OPTIMIZERS = {
    "adagrad": (
        lambda p: Optimizer(p, "adagrad", 0.1),
        lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-8),
    ),
    "torch's sgd": (lambda p: torch.optim.SGD(p, 0.1, momentum=0.5),) * 2,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["none", "sum", "mean", "max"])
@pytest.mark.parametrize("by_key", [False, True])
def test_a_loop_gives_the_rows_of_torchs_module(by_key, mode, optimizer):
    """With accumulation, loss scaling, sample weights and padding, which is the last key."""
    options = {} if mode == "none" else {"mode": mode}
    theirs = (nn.EmbeddingBag if options else nn.Embedding)(8, 4, padding_idx=7, **options)
    start, names = theirs.weight.detach().clone(), KEYS if by_key else torch.arange(8)
    table = pe.Collection.from_table(start[:7], KEYS[:7]) if by_key else pe.LiveTable(start)
    ours = (EmbeddingBag if options else Embedding)(table, padding_idx=int(names[7]), **options)
    batches, found = [(torch.randint(8, (10,)), torch.rand(10)) for _ in range(6)], []
    for module, make in zip((ours, theirs), OPTIMIZERS[optimizer], strict=True):
        each, scaler = make(module.parameters()), torch.amp.GradScaler("cpu")
        for number, (rows, weights) in enumerate(copy.deepcopy(batches)):
            rest = [OFFSETS] * bool(options) + [weights.requires_grad_()] * (mode == "sum")
            result = module(names[rows] if module is ours else rows, *rest)
            with torch.no_grad():
                assert_same(module(names[rows] if module is ours else rows, *rest), result)
            scaler.scale(loss_of(result)).backward()
            found.append(result)
            found.append(weights.grad / scaler.get_scale() if mode == "sum" else None)
            if number % 2:
                scaler.step(each)
                scaler.update()
                each.zero_grad()
    assert_same(found[:12], found[12:])
    assert_same(torch.tensor(pe.embedding(names[:7], table)), theirs.weight[:7])
    assert len(table) == 8 - by_key


@pytest.mark.parametrize("gradients", [False, True])
def test_training_admits_and_eval_changes_nothing(gradients):
    items = pe.Collection(8, capacity=3)
    bag, rows = EmbeddingBag(items, std=1), Embedding(items).eval()
    with torch.set_grad_enabled(gradients):
        assert not rows(ids(5)).any() and not len(items)
        seen = bag(ids(5, -5))
        assert (sorted(items), bag.num_embeddings, bool(seen.all())) == ([-5, 5], 2, True)
        version, bag = items.version, bag.eval()
        assert_same(bag(ids(5, 6, -5)), seen)
        assert rows(ids(6, 5))[0].any(1).tolist() == [False, True]
        assert not bag(ids(6)).any() and items.version == version
        assert bag.train()(torch.arange(10, 20)[None]).all() and len(items) == 3
        assert bag(torch.zeros(2, 0).long()).shape == (2, 8)


def test_an_id_waits_for_its_count_and_gets_no_gradient_meanwhile():
    items = pe.Collection(8)
    bag = EmbeddingBag(items, mode="sum", std=0, min_count=2)
    for _ in range(2):
        bag(ids(5)).sum().backward()
    Optimizer(bag.parameters(), "sgd", 1).step()
    assert first_column(items, 5) == [-1]


@pytest.mark.parametrize(
    "make", [lambda p: Optimizer(p, "adagrad", 1), lambda p: torch.optim.SGD(p, 1)]
)
def test_an_evicted_id_passes_its_gradient_to_nobody(make):
    items = pe.Collection(8, capacity=2)
    bag = EmbeddingBag(items, mode="sum", std=0)
    step(bag, optimizer := make(bag.parameters()), 1, 2)
    optimizer.zero_grad()
    loss = bag(ids(1, 2)).sum()
    items.admit([3], std=0)
    (loss + bag(ids(3, 4))[0, 0] * 0).backward()
    optimizer.step()
    assert (sorted(items), first_column(items, 3, 4)) == ([3, 4], [0, 0])
    step(bag, optimizer, 3)
    assert first_column(items, 3) == [-1]


def test_modules_on_one_collection_take_one_step():
    items = pe.Collection(8)
    model = nn.ModuleList([EmbeddingBag(items, std=0), Embedding(items)])
    for each in copy.deepcopy(model), model:
        (3 * each[0](ids(1)).sum() + 4 * each[1](ids(1)).sum()).backward()
        Optimizer(each.parameters(), "adagrad", 1).step()
        assert each[0].table is each[1].table and first_column(each[0].table, 1) == [-1]


def test_hashes_keep_their_rows_through_a_change_of_sign():
    keys = np.uint64([2**63 + 5, 7])
    items = pe.Collection.from_table(W[:2], keys)
    bag = EmbeddingBag(items, mode="sum")
    step(bag, Optimizer(bag.parameters(), "sgd", 1), *keys.view("i8").tolist(), -3)
    assert (pe.embedding(keys, items)[:, 0].tolist(), len(items)) == ([0, 9], 3)
    bag.load_state_dict(opened(saved(bag.state_dict())))
    assert len(items) == 3


@pytest.mark.parametrize("table", [lambda: pe.Collection(8), lambda: pe.LiveTable(W)])
@pytest.mark.parametrize(
    "make",
    [
        *(torch.optim.Adagrad, torch.optim.Adam, torch.optim.SparseAdam, torch.optim.RMSprop),
        lambda parameters: torch.optim.SGD(parameters, weight_decay=0.1),
    ],
)
def test_other_optimisers_refuse(table, make):
    model = nn.Sequential(EmbeddingBag(table()), nn.Linear(8, 1))
    model(ids(1))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        (TypeError, ValueError, RuntimeError), match=r"pyembed\.torch\.Opt|dense|strided"
    ):
        step(model, make(model.parameters()), 1)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_step_by_hand_is_refused():
    bag = EmbeddingBag(pe.Collection(8))
    bag(ids(1)).sum().backward()
    with torch.no_grad():
        for each in bag.parameters():
            each.add_(each.grad, alpha=-1)
    with pytest.raises(RuntimeError, match="only an optimiser's step"):
        bag(ids(1))


def test_a_compiled_function_may_take_the_step():
    bag = EmbeddingBag(items := pe.Collection(1), mode="sum", std=0)
    optimizer = Optimizer(bag.parameters(), "adagrad", 1)
    bag(ids(1)).sum().backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert first_column(items, 1) == [-1]


def test_a_closure_does_not_hide_a_step_from_the_refusal():
    module = Embedding(pe.LiveTable(W))
    with pytest.raises(TypeError, match="cannot train a LiveTable"):
        torch.optim.SGD(module.parameters(), weight_decay=0.5).step(module(ids(1)).sum().backward)


def test_a_load_that_does_not_fit_changes_nothing():
    small, large = (EmbeddingBag(pe.Collection(8, capacity=count)) for count in (2, 3))
    small(ids(9)), large(ids(1, 2, 3))
    state = large.state_dict()
    for bad, message in (state, "capacity"), (state | {"keys": state["keys"][:2]}, "2 entries"):
        with pytest.raises(RuntimeError, match=message):
            small.load_state_dict(bad)
    assert list(small.table) == [9]


def test_graphs_serve_and_only_compile_trains():
    items = pe.Collection(8)
    bag = EmbeddingBag(items, mode="sum", std=0)
    step(torch.compile(bag, backend="aot_eager"), Optimizer(bag.parameters(), "sgd", 1), 1)
    tracers = [
        *(torch.fx.symbolic_trace, torch.jit.script),
        lambda module: torch.export.export(module, (ids(1, 2),)).module(),
    ]
    model = nn.Sequential(bag)
    for trace in tracers:
        with pytest.raises(ValueError, match="cannot admit ids"):
            trace(model.train())
    for trace in *tracers, torch.compile(backend="aot_eager", fullgraph=True):
        with torch.no_grad():
            assert trace(model.eval())(ids(1, 2))[0, 0] == -1
    with pytest.raises(ValueError, match="cannot learn in a traced graph"):
        torch.fx.symbolic_trace(Embedding(pe.LiveTable(W)))


def test_refusals():
    items = pe.Collection.from_table(W, [1, 2, 3, 4])
    with pytest.raises(ValueError, match="offsets"):
        EmbeddingBag(items)(torch.tensor([8, 9]), torch.tensor([0, 5]))
    assert len(items) == 4
    for weight, options, error, message in [
        (items, {"padding_idx": 1}, ValueError, "is a key"),
        (items, {"min_count": 0}, ValueError, "min_count"),
        (W, {"min_count": 2}, TypeError, "unexpected keyword argument 'min_count'"),
        (pe.Collection.from_table(W, list("abcd")), {}, TypeError, "strings"),
    ]:
        with pytest.raises(error, match=message):
            EmbeddingBag(weight, **options)
    with pytest.raises(ValueError, match="no module that takes raw ids"):
        restore(Embedding(items))
    assert not list(Embedding(pe.quantize(items, "int8")).parameters())


def online_loss(module, call, drift, steps=200):
    """The log loss on each batch before its step, over the last half. Each id has its own chance
    of a click, and with `drift` a hundredth of the ids are replaced at every step."""
    rng, optimizer, losses = np.random.default_rng(0), torch.optim.SGD(module.parameters(), 0.1), []
    for number in range(steps):
        keys = skewed_ids(rng, (512, 1), 100_000)
        keys ^= (keys % 100 + number * drift) // 100 << 40
        logits = torch.tensor((keys[:, 0] >> 40) % 7 - 3.0)
        clicks = torch.tensor(rng.random(512)) < logits.sigmoid()
        predicted = call(torch.tensor(keys))[:, 0]
        each = nn.functional.binary_cross_entropy_with_logits(
            predicted, clicks.float(), reduction="none"
        )
        each.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(each.mean().item())
    return np.mean(losses[steps // 2 :])


@pytest.mark.parametrize("drift", [0, 1])
def test_it_is_as_accurate_as_managed_collisions(drift):
    theirs = online_loss(*raw_id_bags(4000, 4, interval=1), drift)
    assert theirs < 0.62  # a guess loses 0.69
    assert online_loss(*raw_id_bags(4000, 4, None), drift) < 1.025 * theirs
    assert online_loss(*raw_id_bags(4000, 4, None, min_count=2), drift) < 1.005 * theirs


def test_two_modules_over_one_collection_take_one_step():
    table = pe.Collection(1)
    first, second = EmbeddingBag(table, mode="sum", std=0), Embedding(table, std=0)
    optimizer = Optimizer([*first.parameters(), *second.parameters()], "adagrad", 1)
    for modules in [first, second], [second], [first, second]:
        optimizer.zero_grad()
        sum(module(ids(1)).sum() for module in modules).backward()
        optimizer.step()
    assert first_column(table, 1) == [-(1 + 1 / 5**0.5 + 2 / 3)]


def test_a_gradient_that_two_tables_share_is_unscaled_once():
    tables = [pe.Collection(1), pe.Collection(1)]
    modules = nn.ModuleList(EmbeddingBag(table, mode="sum", std=0) for table in tables)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(((modules[0](ids(1)) + modules[1](ids(1))) * torch.ones(1)).sum()).backward()
    scaler.step(torch.optim.SGD(modules.parameters(), 1))
    assert [pe.embedding(1, table).item() for table in tables] == [-1, -1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_counts_an_id_once(reentrant):
    module = EmbeddingBag(table := pe.Collection(1), mode="sum", min_count=2)
    scale = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: module(ids(1)) * x, scale, use_reentrant=reentrant).sum().backward()
    assert not len(table)


def test_an_average_of_weights_is_refused():
    module = EmbeddingBag(pe.LiveTable(W), mode="sum")
    average = torch.optim.swa_utils.AveragedModel(module)
    average.update_parameters(module)
    with pytest.raises(RuntimeError, match="only an optimiser's step"):
        average(ids(1))


@pytest.mark.parametrize(
    "make", [lambda p: Optimizer(p, "sgd", 1), lambda p: torch.optim.SGD(p, 1)]
)
def test_a_gradient_grows_after_a_step_on_an_empty_batch(make):
    module = Embedding(table := pe.Collection(1), std=0)
    optimizer = make(module.parameters())
    for batch in torch.arange(0), ids(3):
        module(batch).sum().backward()
        optimizer.step()
    assert first_column(table, 3) == [-1]
