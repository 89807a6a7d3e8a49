"""The optimiser's state of a Collection or a LiveTable: how it is saved, copied and resumed."""

import copy

import pytest
import torch
from helpers import W
from test_torch_raw_ids import first_column, ids, step
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch_models import assert_same, opened, saved
from torchrec.optim.keyed import KeyedOptimizerWrapper

import pyembed as pe
from pyembed.torch import Embedding, EmbeddingBag, Optimizer

pytestmark = pytest.mark.slow


def trainer(by_key):
    table = pe.Collection(8, columns={"bias": "f4"}, capacity=4) if by_key else pe.LiveTable(W)
    bag = EmbeddingBag(table, mode="sum")
    return bag, Optimizer(bag.parameters(), "adam", 0.1)


def loaded(bag, optimizer):
    new = trainer(isinstance(bag.table, pe.Collection))
    step(*new, 3, 2)
    for each, old in zip(new, (bag, optimizer), strict=True):
        each.load_state_dict(opened(saved(old.state_dict())))
    return new


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize(
    "resume",
    [loaded, lambda *both: opened(saved(both)), lambda *both: copy.deepcopy(both)],
    ids=["state_dict", "pickle", "deepcopy"],
)
def test_resuming(by_key, resume):
    first, batches = trainer(by_key), [(1, 0), (2, 1), (0,), (3, 1), (1, 2)]
    for keys in batches[:3]:
        step(*first, *keys)
    if by_key:
        first[0].table.upsert([1], columns={"bias": 0.5})
    second = resume(*first)
    for module, optimizer in first, second:
        for keys in batches[3:]:
            step(module.half().float().share_memory(), optimizer, *keys)
    assert first[0].table is not second[0].table and b"pyembed.torch._" not in saved(second)
    assert_same(*(each[0](torch.arange(4)[:, None]) for each in (first, second)))
    assert not by_key or second[0].table.column("bias", [1]) == 0.5


def by_torchrec(old, new):
    wrappers = [
        KeyedOptimizerWrapper(dict(model.named_parameters()), lambda _, own=own: own)
        for model, own in (old, new)
    ]
    wrappers[1].load_state_dict(opened(saved(wrappers[0].state_dict())))


def by_checkpoint(old, new, **options):
    options = {"options": checkpoints.StateDictOptions(**options)}
    state = checkpoints.get_optimizer_state_dict(*old, **options)
    checkpoints.set_optimizer_state_dict(*new, opened(saved(state)), **options)


HELPERS = {
    "torchrec": by_torchrec,
    "checkpoint": by_checkpoint,
    "flat checkpoint": lambda *both: by_checkpoint(*both, flatten_optimizer_state_dict=True),
}


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("first_learns", [False, True])
@pytest.mark.parametrize("table", [lambda: pe.Collection(8), lambda: pe.LiveTable(W)])
def test_other_libraries_resume_two_modules_on_one_table(table, first_learns, helper):
    def start(rows):
        model = nn.ModuleList([Embedding(rows).requires_grad_(first_learns), Embedding(rows)])
        return model, Optimizer(model.parameters(), "adagrad", 1)

    old, new = start(table()), start(table())
    for keys, (model, optimizer) in ((1, 1, 2), old), ((3,), new):
        step(model[1], optimizer, *keys)
    new[0].load_state_dict(old[0].state_dict())
    HELPERS[helper](old, new)
    for model, optimizer in old, new:
        step(model[1], optimizer, 1, 3)
    assert_same(*(model[1](ids(1, 2, 3)) for model, _ in (old, new)))


def model_first(bag, optimizer):
    new = EmbeddingBag(pe.Collection(1, capacity=2), mode="sum", std=0)
    pairs = (new, bag), (Optimizer(new.parameters(), "adagrad"), optimizer)
    for each, old in pairs:
        each.load_state_dict(old.state_dict())
    return new, pairs[1][0]


def optimizer_first(bag, optimizer):
    new = EmbeddingBag(pe.Collection(1, capacity=2), mode="sum", std=0)
    (loading := Optimizer(new.parameters(), "adagrad")).load_state_dict(optimizer.state_dict())
    new.load_state_dict(bag.state_dict())
    return new, loading


@pytest.mark.parametrize("is_evicted", [False, True])
@pytest.mark.parametrize(
    "resume",
    [model_first, optimizer_first, lambda *both: copy.deepcopy(both)],
    ids=["model first", "optimiser first", "deepcopy"],
)
def test_a_resumed_id_keeps_its_state_until_it_is_evicted(resume, is_evicted):
    bag = EmbeddingBag(pe.Collection(1, capacity=2), mode="sum", std=0)
    step(bag, optimizer := Optimizer(bag.parameters(), "adagrad", 1), 1)
    bag, optimizer = resume(bag, optimizer)
    for key in [2, 3] * is_evicted:
        bag(ids(key))
    step(bag, optimizer, 1)
    assert first_column(bag.table, 1) == [-1 if is_evicted else -1 - 0.5**0.5]


TABLES = {
    "plain": lambda: nn.Parameter(torch.tensor(W)),
    "live": lambda: pe.LiveTable(W),
    "by key": lambda: pe.Collection.from_table(W, range(4)),
}


@pytest.mark.parametrize("source", TABLES)
@pytest.mark.parametrize("target", TABLES)
def test_state_passes_between_tables_that_go_by_row(source, target):
    old, new = (EmbeddingBag(TABLES[kind](), mode="sum") for kind in (source, target))
    step(old, trained := Optimizer(old.parameters(), "adagrad", 1), 1)
    optimizer = Optimizer(new.parameters(), "adagrad", 1)
    if (source == "by key") != (target == "by key"):
        with pytest.raises(ValueError, match="goes by key"):
            optimizer.load_state_dict(trained.state_dict())
        assert not optimizer.state
    else:
        optimizer.load_state_dict(trained.state_dict())
        step(new, optimizer, 1)
        assert first_column(new.table, 1) == [10 - 0.5**0.5]


def test_a_table_has_its_state_saved_once_and_only_if_it_has_learnt():
    frozen, live = Embedding(pe.LiveTable(W)).requires_grad_(False), pe.LiveTable(W)
    model, seen = nn.ModuleList([frozen, Embedding(live), Embedding(live)]), []
    step(model[1], optimizer := Optimizer(model.parameters(), "adagrad"), 1)
    optimizer.register_state_dict_post_hook(lambda _, given: seen.append(given["state"]))
    optimizer.state_dict()
    sums = {key: state["rows"]["adagrad"]["sum"] for key, state in seen[0].items()}
    assert list(sums) == [1, 2] and sums[1] is sums[2]


def test_a_method_finds_its_state_again():
    bag = EmbeddingBag(items := pe.Collection(1), mode="sum", std=0)
    optimizer = Optimizer(bag.parameters(), "adagrad", 1)
    for method in "adagrad", "sgd", "adagrad":
        optimizer.param_groups[0]["method"] = method
        step(bag, optimizer, 1)
    assert first_column(items, 1) == [-2 - 0.5**0.5]
