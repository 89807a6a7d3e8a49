"""The stand-ins for FBGEMM's and TorchRec's fused modules step in backward, as those do."""

import copy

import pytest
import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch_models import IDS, OFFSETS, assert_same, loss_of, make_features, opened, saved
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from pyembed.torch import convert, restore, tables

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def training_module(method="EXACT_ROWWISE_ADAGRAD", pooling="SUM", **options):
    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(10, 8, *place), (12, 8 if pooling == "NONE" else 4, *place)],
        [0, 0, 1],
        optimizer=fbgemm.OptimType[method],
        pooling_mode=fbgemm.PoolingMode[pooling],
        device=torch.device("cpu"),
        **{"learning_rate": 0.1, "eps": 0.01} | options,
    )
    module.init_embedding_weights_uniform(-1, 1)
    return module


def assert_same_tables(ours, theirs):
    for name in "split_embedding_weights", "split_optimizer_states":
        assert_same(getattr(ours, name)(), getattr(theirs, name)())


@pytest.mark.parametrize(
    "options",
    [
        {"method": "EXACT_SGD", "weight_decay": 0.5},
        {"method": "EXACT_SGD", "pooling": "NONE"},
        {"method": "EXACT_SGD", "gradient_clipping": True, "max_gradient": 0.3},
        {"method": "EXACT_ADAGRAD", "pooling": "MEAN"},
        {"weight_decay": 0.5},
    ],
    ids=str,
)
def test_fbgemms_training_module(options):
    theirs, twin = training_module(**options), training_module(**options)
    loss_of(theirs(IDS, OFFSETS)).backward()
    twin.load_state_dict(theirs.state_dict())
    ours = convert(twin)
    for rate in 0.1, 0.3:
        ids, offsets = torch.randint(10, (12,)), torch.tensor([0, 3, 3, 4, 8, 10, 12])
        for module in ours, theirs:
            module.set_learning_rate(rate)
            loss_of(module(ids, offsets)).backward()
        assert_same_tables(ours, theirs)
        ours = opened(saved(ours))
    fresh = convert(training_module(**options))
    fresh.load_state_dict(theirs.state_dict())
    assert_same_tables(fresh, theirs)


@pytest.mark.parametrize("mode", ["L2", "DECOUPLE"])
def test_fbgemms_weight_decay_and_sample_weights(mode):
    """Only the first table, since FBGEMM forgets the decay of one that has a single feature."""
    options = {"weight_decay_mode": fbgemm.WeightDecayMode[mode], "weight_decay": 0.1}
    theirs, ours = training_module(**options), convert(training_module(**options))
    ours.load_state_dict(theirs.state_dict())
    gradients = []
    for module in ours, theirs:
        module.update_hyper_parameters({"lr": 0.2, "weight_decay": 0.5})
        weights = torch.arange(6.0, requires_grad=True)
        loss_of(
            module(IDS, torch.tensor([0, 2, 4, 6]), weights, torch.tensor([1, 0, 1]).int())
        ).backward()
        gradients.append(weights.grad)
    assert_same(*gradients)
    assert_same(*(module.split_embedding_weights()[0] for module in (ours, theirs)))


def test_what_cannot_be_taken_over_stays_or_is_refused():
    module = training_module("EMAINPLACE_ROWWISE_ADAGRAD")
    with pytest.warns(UserWarning, match="stays as it is: its optimizer EMAINPLACE"):
        assert convert(module) is module
    for options in {"trainable": True}, {"format": "int8"}:
        with pytest.raises(ValueError, match="EMAINPLACE_ROWWISE_ADAGRAD is none of"):
            convert(module, **options)
    old = training_module()
    del old.table_names
    with pytest.raises(ValueError, match="too old to have table_names"):
        convert(old, trainable=True)


def test_a_bad_id_is_row_0_only_where_that_was_chosen():
    ids, offsets = torch.tensor([99, 1, 1]), torch.arange(4)
    with pytest.raises(IndexError, match="99"):
        convert(training_module())(ids, offsets)
    module = convert(training_module(bounds_check_mode=fbgemm.BoundsCheckMode.IGNORE))
    assert_same(module(ids, offsets)[0, :8], module.split_embedding_weights()[0][0])


RESUMPTIONS = {
    "state_dict": lambda m: (
        new := convert(training_module()),
        new.load_state_dict(m.state_dict()),
    ),
    "deepcopy": lambda m: [copy.deepcopy(m)],
    "share_memory": lambda m: [m.share_memory()],
    "restore": lambda m: [restore(m)],
}


@pytest.mark.parametrize("way", RESUMPTIONS)
def test_resuming(way):
    theirs, ours = training_module(), convert(training_module())
    ours.load_state_dict(theirs.state_dict())
    for _ in range(2):
        for module in ours, theirs:
            loss_of(module(IDS, OFFSETS)).backward()
        assert_same_tables(ours, theirs)
        ours = RESUMPTIONS[way](ours)[0]


def test_the_state_stays_float32_and_a_frozen_table_stays_put():
    module = convert(training_module()).half()
    before = copy.deepcopy(module.split_embedding_weights())
    loss = loss_of(module(IDS, OFFSETS))
    module.embedding_bags["0"].requires_grad_(False)
    loss.backward()
    same = list(map(torch.equal, module.split_embedding_weights(), before))
    assert (same, module.split_optimizer_states()[1][0].dtype) == ([True, False], torch.float32)
    assert not convert(training_module(), trainable=False)(IDS, OFFSETS).requires_grad


def fused_collection(kind=torchrec.optim.RowWiseAdagrad, weighted=False):
    torch.manual_seed(1)
    features = {"t0": ["a", "b"], "t1": ["b", "c"], "t2": ["d"]}
    configs = [
        torchrec.EmbeddingBagConfig(10, 16, name=name, feature_names=keys)
        for name, keys in features.items()
    ]
    configs[1].pooling = torchrec.PoolingType["SUM" if weighted else "MEAN"]
    return FusedEmbeddingBagCollection(configs, kind, {"lr": 0.1, "eps": 0.01}, weighted)


WAYS = {
    "eager": lambda module: module,
    "compiled": torch.compile(backend="aot_eager"),
    "saved": lambda module: opened(saved(module)),
    "restored": restore,
}


@pytest.mark.parametrize(
    ("kind", "weighted", "way"),
    [
        (torch.optim.SGD, True, "eager"),
        (torch.optim.Adagrad, False, "eager"),
        *((torchrec.optim.RowWiseAdagrad, False, way) for way in WAYS),
    ],
)
def test_torchrecs_fused_collection(kind, weighted, way):
    theirs, ours = fused_collection(kind, weighted), convert(fused_collection(kind, weighted))
    assert type(ours).__module__ == "pyembed.torch" and ours.optimizer_type() is kind
    for rate in 0.1, 0.3, 0.2:
        features, results = make_features(), []
        for module in ours, theirs:
            module.fused_optimizer().param_groups[0]["lr"] = rate
            module.fused_optimizer().zero_grad()
            results.append(module(features))
            loss_of(results[-1]).backward()
        assert_same(*results)
        torch.testing.assert_close(
            *(each.fused_optimizer().state_dict() for each in (ours, theirs))
        )
        ours = WAYS[way](ours) if rate == 0.1 else ours
    torch.testing.assert_close(getattr(ours, "_orig_mod", ours).state_dict(), theirs.state_dict())


def test_a_fused_collection_and_its_optimiser_load_the_originals_state():
    theirs, twin, features = fused_collection(), fused_collection(), make_features()
    optimizer, ours = twin.fused_optimizer(), convert(twin)
    loss_of(theirs(features)).backward()
    ours.load_state_dict(theirs.state_dict())
    optimizer.load_state_dict(theirs.fused_optimizer().state_dict())
    for module, each in (ours, optimizer), (theirs, theirs.fused_optimizer()):
        each.param_groups[0]["lr"] = 0.7
        each.step()
        loss_of(module(features)).backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda both: opened(saved(both))])
def test_a_copied_optimiser_steers_the_copied_collection(copied):
    original, features, stayed = convert(fused_collection()), make_features(), []
    module, optimizer = copied((original, original.fused_optimizer()))
    for group in optimizer.param_groups:
        group["lr"] = 0
    optimizer.step()
    for each in original, module:
        loss_of(before := each(features)).backward()
        stayed.append(torch.equal(each(features).values(), before.values()))
    assert stayed == [False, True]


def test_bad_calls_in_fbgemms_form():
    module, wanted = convert(training_module()), torch.tensor([1, 0, 1]).int()
    with pytest.raises(ValueError, match="offsets"):
        module(IDS, torch.tensor([0, 10**7, 4, 6]), torch.ones(6), wanted)
    with pytest.raises(ValueError, match="batch_size_per_feature_per_rank is not supported"):
        module(IDS, OFFSETS, batch_size_per_feature_per_rank=((1,), (1,), (1,)))


def test_fused_modules_are_quantised():
    theirs, features = fused_collection(), make_features()
    ours = convert(fused_collection(), "int8")
    assert {table.format for table in tables(ours).values()} == {"int8"}
    for module in ours, torchrec.fx.symbolic_trace(ours):
        assert_same(module(features), theirs(features), atol=0.01, rtol=0)
    theirs = training_module()
    assert_same(convert(theirs, "fp16")(IDS, OFFSETS), theirs(IDS, OFFSETS), atol=0.01, rtol=0)


@pytest.mark.parametrize("trace", [torchrec.fx.symbolic_trace, torch.jit.script])
@pytest.mark.parametrize("is_collection", [False, True])
def test_no_graph_is_traced_that_would_not_learn(is_collection, trace):
    module = convert(fused_collection() if is_collection else training_module())
    inputs = (make_features(),) if is_collection else (IDS, OFFSETS)
    with pytest.raises(ValueError, match="cannot learn in a traced graph"):
        trace(module.train())
    assert_same(trace(module.eval())(*inputs), module(*inputs))


GRAPHS = {
    "script": lambda module, _: torch.jit.script(module),
    "trace": torch.jit.trace,
    "fx": lambda module, _: opened(saved(torch.fx.symbolic_trace(module))),
    "export": lambda module, inputs: torch.export.export(
        module, inputs, dynamic_shapes=[*[[torch.export.Dim.DYNAMIC]] * 3, None]
    ).module(),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_graph_gives_no_gradient_to_the_weights_of_a_feature_that_asks_for_none(graph):
    module, wanted = convert(training_module(), trainable=False), torch.tensor([1, 0, 1]).int()
    example, found = (torch.arange(9), torch.arange(10), torch.ones(9), wanted), []
    for each in module, GRAPHS[graph](module, example):
        weights = torch.arange(6.0, requires_grad=True)
        result = each(IDS, torch.tensor([0, 2, 2, 3, 4, 4, 6]), weights, wanted)
        found += torch.autograd.grad(loss_of(result), weights)
    assert_same(*found)
    assert found[1].bool().tolist() == [True, True, False, False, True, True]
