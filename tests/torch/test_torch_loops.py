"""Ordinary training loops give a torch model and its converted twin the same weights."""

import copy
import functools
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import bag_collection, make_features, opened, saved

import pyembed as pe
from pyembed.torch import EmbeddingBag, Optimizer, convert

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.1, eps=0.01),
}


class Ranker(nn.Module):
    """Each kind of table, and a head that is tied to one."""

    def __init__(self):
        super().__init__()
        self.tokens, self.tags = nn.Embedding(10, 16, padding_idx=0), nn.EmbeddingBag(10, 16)
        self.sparse, self.mix, self.head = bag_collection(), nn.Linear(112, 16), nn.Linear(16, 10)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, tags, ids, lengths):
        features = torchrec.KeyedJaggedTensor(list("dxcba"), ids, lengths=lengths)
        parts = self.tokens(tokens).mean(1), self.tags(tags), self.sparse(features).values()
        return self.head(self.mix(torch.hstack(parts)).tanh()).float().square().mean()


def batches(seed):
    torch.manual_seed(seed)
    for features in [make_features() for _ in range(4)]:
        yield (
            torch.randint(10, (6, 100)),
            torch.randint(10, (6, 3)),
            features.values(),
            features.lengths(),
        )


def plain(model, make, data, before_step=lambda: None, optimizer=None):
    optimizer = optimizer or make(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        model(*batch).backward()
        before_step()
        optimizer.step()


def accumulation(model, make, data):
    optimizer = make(model.parameters())
    for number, batch in enumerate(data):
        model(*batch).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def clipping(model, make, data):
    plain(model, make, data, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def loss_scaling(model, make, data):
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu")
    for batch, overflow in zip(data, [1, 1e38, 1, 1], strict=True):
        optimizer.zero_grad()
        scaler.scale(model(*batch) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


def autocast(model, make, data):
    forward = torch.autocast("cpu", torch.bfloat16)(model)
    plain(forward, make, data, optimizer=make(model.parameters()))


def hooks(model, make, data):
    for weight in model.tags.weight, model.sparse.embedding_bags.t1.weight:
        weight.register_hook(lambda gradient: gradient * (torch.arange(10) % 2)[:, None])
    model.tokens.weight.register_post_accumulate_grad_hook(lambda w: w.grad.mul_(2) is None or None)
    plain(model, make, data)


def scheduler(model, make, data):
    groups = [{"params": model.sparse.parameters(), "lr": 0.5}, {"params": model.tags.parameters()}]
    optimizer = make(groups)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for batch in data:
        plain(model, make, [batch], optimizer=optimizer)
        schedule.step()


def freezing(model, make, data):
    optimizer, tables = make(model.parameters()), [model.tags, model.sparse.embedding_bags.t0]
    for batch, (forward, backward) in zip(data, [(0, 0), (1, 0), (1, 1), (0, 1)], strict=True):
        optimizer.zero_grad()
        nn.ModuleList(tables).requires_grad_(bool(forward))
        loss = model(*batch)
        nn.ModuleList(tables).requires_grad_(bool(backward))
        loss.backward()
        optimizer.step()


def other_gradients(model, make, data):
    """Asking for a gradient is no step."""
    for batch in data:
        torch.autograd.grad(model(*batch), model.tags.weight)
        model(*batch).backward(inputs=[model.mix.weight])
        model.eval()(*batch).backward()
    plain(model.train(), make, data)


def checkpoints(model, make, data):
    optimizer, one = make(model.parameters()), torch.ones((), requires_grad=True)
    for reentrant in False, True:

        def forward(*batch, reentrant=reentrant):
            return checkpoint(lambda x: x * model(*batch), one, use_reentrant=reentrant)

        plain(forward, make, data, optimizer=optimizer)


def resume(model, make, data):
    first = copy.deepcopy(model)
    plain(first, make, data[:2], optimizer=(optimizer := make(first.parameters())))
    states, optimizer = (
        opened(saved([first.state_dict(), optimizer.state_dict()])),
        make(model.parameters()),
    )
    model.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    plain(model, make, data[2:], optimizer=optimizer)


def twins(loop, method, is_own, seed=1):
    """The state dicts after a loop on torch's model and on ours."""
    torch.manual_seed(0)
    theirs = Ranker()
    ours, data, before = convert(copy.deepcopy(theirs)), list(batches(seed)), copy.deepcopy(theirs)
    own = functools.partial(Optimizer, method=method, lr=0.1, eps=0.01)
    loop(theirs, OPTIMIZERS[method], data)
    loop(ours, own if is_own else OPTIMIZERS[method], data)
    assert not torch.equal(ours.tags.weight, before.tags.weight)
    return theirs.state_dict(), ours.state_dict()


def on_a_rank(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/ranks", timeout=timedelta(seconds=60), rank=rank, world_size=2
    )

    def replicated(model, make, data):
        plain(nn.parallel.DistributedDataParallel(model), make, data)

    found = {case: twins(replicated, *case, seed=rank) for case in CASES}

    # DDP's constructor and a distributed checkpoint write to the tensors that they are shown.
    from torch.distributed import checkpoint as files

    bag = EmbeddingBag(pe.load(folder / "table", mmap=True)["t"])
    model = nn.parallel.DistributedDataParallel(nn.Sequential(bag, nn.Linear(8, 1)))
    model(torch.tensor([[1]])).sum().backward()
    files.save(
        EmbeddingBag(pe.quantize(torch.ones(4, 8), "int8")).state_dict(), checkpoint_id=folder / "c"
    )
    files.load(state := bag.state_dict(), checkpoint_id=folder / "c")
    bag.load_state_dict(state)
    assert bag(torch.tensor([[1]]))[0, 0] == 1
    with pytest.raises((RuntimeError, ValueError)):  # each rank would admit other ids
        nn.parallel.DistributedDataParallel(
            nn.Sequential(EmbeddingBag(pe.Collection(8)), nn.Linear(8, 1))
        )
    torch.save(found, folder / str(rank))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    pe.save(folder / "table", {"t": pe.quantize(torch.zeros(4, 8), "int8")})
    before = (folder / "table").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.multiprocessing.spawn(on_a_rank, (folder,), 2)
    assert (folder / "table").read_bytes() == before
    return [torch.load(folder / rank) for rank in "01"]


CASES = [("adagrad", False), ("sgd", True), ("adagrad", True)]
LOOPS = [plain, accumulation, clipping, loss_scaling, autocast, hooks, scheduler, freezing]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("loop", [*LOOPS, other_gradients, checkpoints, resume, "two ranks"])
def test_a_loop_gives_the_same_weights(loop, case, request):
    if loop == "two ranks":
        (theirs, ours), (_, other) = (each[case] for each in request.getfixturevalue("ranks"))
        torch.testing.assert_close(ours, other, atol=0, rtol=0)
    else:
        theirs, ours = twins(loop, *case)
    torch.testing.assert_close(ours, theirs, atol=5e-3 if loop is autocast else 2e-5, rtol=0)
