"""`optimizer=` takes one step inside each backward."""

import copy

import pytest
import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from helpers import W
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    assert_same,
    bag_collection,
    loss_of,
    make_features,
    opened,
    saved,
    sequence_collection,
    shared_model,
    tied_model,
)

from pyembed.torch import convert, tables

pytestmark = pytest.mark.slow

ONE = torch.tensor([[1]])
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.SparseAdam,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bag(method="adagrad", mode="sum", **options):
    module = nn.EmbeddingBag.from_pretrained(torch.tensor(W), freeze=False, mode=mode)
    return convert(module, optimizer=method, **{"learning_rate": 1} | options)


def rows_of(module):
    return pytest.approx(module.weight[:, 0].tolist(), abs=1e-4)


def check_against_torch(theirs, method, draw, run=lambda module: module, **options):
    ours = convert(copy.deepcopy(theirs), optimizer=method, learning_rate=0.1, eps=1e-3, **options)
    embeddings = [m for m in theirs.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    weights = [m.weight for m in embeddings if m.weight.requires_grad]
    optimizer = OPTIMIZERS[method](weights, 0.1, **{} if method == "sgd" else {"eps": 1e-3})
    for module in embeddings:
        module.sparse = method == "adam"
    running = run(ours)
    for _ in range(3):
        inputs = draw()
        optimizer.zero_grad()
        for module in theirs, running:
            loss_of(module(*copy.deepcopy(inputs))).backward()
        optimizer.step()
    for name, table in tables(ours).items():
        assert ours.get_submodule(name).weight.grad is None
        assert_same(torch.tensor(table), theirs.get_submodule(name).weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "mode"), [("sgd", "max"), ("adagrad", "mean"), ("adagrad", "sum"), ("adam", "mean")]
)
def test_the_steps_are_torchs(method, mode):
    check_against_torch(Model(mode), method, lambda: (torch.randint(10, (6,)), OFFSETS))


@pytest.mark.parametrize("method", OPTIMIZERS)
@pytest.mark.parametrize("build", [bag_collection, sequence_collection])
@pytest.mark.parametrize("option", [False, True])
def test_collections(method, build, option):
    collection = build(option)
    next(collection.children()).t2.requires_grad_(option)
    check_against_torch(collection, method, lambda: (make_features(),))


@pytest.mark.parametrize("build", [Model, bag_collection])
def test_under_compile(build):
    def draw():
        return (IDS, OFFSETS) if build is Model else (make_features(),)

    check_against_torch(build(), "adagrad", draw, torch.compile(backend="aot_eager"))


def test_variable_strides():
    def draw():
        flat, inverse = make_features("a", batch=10), torch.randint(2, (4, 5))
        strides = {"stride_per_key_per_rank": [[2], [3], [3], [2]]}
        arguments = list("abcd"), flat.values(), None, flat.lengths()
        return (
            torchrec.KeyedJaggedTensor(
                *arguments, **strides, inverse_indices=(list("abcd"), inverse)
            ),
        )

    check_against_torch(bag_collection(), "adagrad", draw)


def test_sample_weights_of_a_collection_beside_a_quantised_table():
    ours = convert(bag_collection(True), {"t1": "int8"}, optimizer="sgd")
    theirs, features = bag_collection(True), make_features()
    for name, table in tables(ours).items():
        values = table.dequantize() if name.endswith("t1") else table
        theirs.get_submodule(name).weight.data = torch.tensor(values)
    both = [copy.deepcopy(features) for _ in range(2)]
    for module, each in zip((ours, theirs), both, strict=True):
        each.weights().requires_grad_()
        loss_of(module(each)).backward()
    assert_same(both[0].weights().grad, both[1].weights().grad)


@pytest.mark.parametrize(
    ("mode", "gradient", "rows"),
    [("sum", [80, 800], [1, 8, 97, 1000]), ("mean", [40, 400], [1, 9, 98.5, 1000])],
)
def test_the_gradient_of_sample_weights_uses_the_old_rows(mode, gradient, rows):
    module, weights = bag("sgd", mode), torch.tensor([2.0, 3.0], requires_grad=True)
    module(torch.tensor([1, 2]), torch.tensor([0]), weights).sum().backward()
    assert (weights.grad.tolist(), rows_of(module)) == (gradient, rows)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_step_for_each_backward(reentrant):
    module, factor = bag(), torch.tensor(4.0, requires_grad=True)

    def second(factor):
        return factor * module(ONE)

    first = 3 * module(ONE)
    other = (
        second(factor) if reentrant is None else checkpoint(second, factor, use_reentrant=reentrant)
    )
    loss = (first + other).sum()
    loss.backward(retain_graph=True)
    assert (rows_of(module), module.optimizer_sum[1, 0]) == ([1, 9, 100, 1000], 49)
    loss.backward()
    assert (module.optimizer_sum[1, 0], module.optimizer_step) == (98, 2)


@pytest.mark.parametrize("same_parameter", [True, False])
def test_modules_on_one_table_take_one_step(same_parameter):
    model = convert(
        shared_model(same_parameter).requires_grad_(), optimizer="adagrad", learning_rate=1
    )
    for each in copy.deepcopy(model), model:
        before = each[1].weight[1, 0].item()
        (3 * each[0](ONE).sum() + 4 * each[1](ONE).sum()).backward()
        assert each[1].weight[1, 0].item() == pytest.approx(before - 1)
    assert model[0].optimizer_sum[1, 0] == 49


def test_the_callers_ids_may_change_before_backward():
    module, ids = bag("sgd"), ONE.clone()
    loss = module(ids).sum()
    ids += 1
    loss.backward()
    assert rows_of(module) == [1, 9, 100, 1000]


RESUMPTIONS = {
    "state_dict": lambda m: (
        new := bag("adam"),
        new.load_state_dict(opened(saved(m.state_dict()))),
    )[0],
    "assign": lambda m: (new := bag("adam"), new.load_state_dict(m.state_dict(), assign=True))[0],
    "pickle": lambda m: opened(saved(m)),
    "deepcopy": copy.deepcopy,
    "share_memory": lambda m: m.share_memory(),
    "to half and back": lambda m: m.half().float(),
    "convert again": lambda m: convert(m, optimizer="adam", learning_rate=1),
}


@pytest.mark.parametrize("way", RESUMPTIONS)
def test_resuming(way):
    module = bag("adam")
    module(ONE).sum().backward()
    module = RESUMPTIONS[way](module)
    module(ONE).sum().backward()
    assert (rows_of(module), module.optimizer_step) == ([1, 8, 100, 1000], 2)
    assert module.optimizer_exp_avg[1, 0].item() == pytest.approx(0.19, 1e-6)
    assert b"pyembed.torch._" not in saved(module)


def test_state_dicts_of_the_original_and_of_another_method():
    module = bag()
    module.load_state_dict({"weight": torch.zeros(4, 8)})
    with pytest.raises(RuntimeError, match="optimizer_sum has shape"):
        module.load_state_dict(bag("rowwise_adagrad").state_dict())
    assert rows_of(module) == [0] * 4


def test_settings_reach_the_step():
    module = bag("rowwise_adagrad", weight_decay=0.1)
    module(ONE).sum().backward()
    assert (rows_of(module), module.optimizer_sum[1]) == ([1, 8, 100, 1000], 1)
    module.fused_optimizer.learning_rate = 0
    module(ONE).sum().backward()
    assert rows_of(module) == [1, 8, 100, 1000]


def test_rows_that_are_added_get_fresh_state():
    module = bag()
    module(ONE).sum().backward()
    module.weight.data = torch.cat([module.weight.data, torch.zeros(1, 8)])
    module(torch.tensor([[1, 4]])).sum().backward()
    assert module.optimizer_sum[:, 0].tolist() == [0, 2, 0, 0, 1]


def test_a_failed_backward_changes_nothing_and_leaves_nothing_behind():
    module = bag("sgd")
    with pytest.raises(ValueError, match="finite"):
        (module(ONE) * torch.nan).sum().backward()
    early = torch.ones((), requires_grad=True) * 1
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (early + module(ONE)).sum().backward()
    loss = module(ONE).sum()
    module.share_memory()
    with pytest.raises(RuntimeError, match="moved or replaced"):
        loss.backward()
    module(ONE).sum().backward()
    assert rows_of(module) == [1, 9, 100, 1000]


def test_after_training():
    model = convert(Model(), optimizer="adam")
    with pytest.raises(ValueError, match="call its eval"):
        torch.fx.symbolic_trace(model)
    program = torch.export.export(model.eval(), (IDS, OFFSETS))
    assert_same(program.module()(IDS, OFFSETS), model(IDS, OFFSETS))
    for again, format in (
        (convert(copy.deepcopy(model), trainable=True), None),
        (convert(model, "int8"), "int8"),
    ):
        assert list(again.state_dict()) == list(convert(Model(), format).state_dict())


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (tied_model, {}, ValueError, r"model\.0: it is tied to 1\.weight"),
        (lambda: shared_model().requires_grad_(), {"skip": "1"}, ValueError, r"tied to 1\.weight"),
        (lambda: Model().double(), {}, ValueError, r"model\.bag.* is float64"),
        (shared_model, {}, ValueError, r"nothing to train.*model\.0"),
        (lambda: nn.Embedding(4, 4, scale_grad_by_freq=True), {}, ValueError, "scale_grad_by_freq"),
        (Model, {"format": "int8"}, ValueError, r"model\.bag: a table cannot be trained"),
        (Model, {"optimizer": "lamb"}, ValueError, "optimizer must be one of"),
        (Model, {"learning_rate": -1}, ValueError, "learning_rate"),
        (Model, {"lr": 1}, TypeError, "'lr'"),
        (Model, {"optimizer": None, "eps": 1}, TypeError, "'eps' without optimizer="),
    ],
)
def test_refusals(build, options, error, message):
    model = build()
    with pytest.raises(error, match=message):
        convert(model, **{"optimizer": "sgd"} | options)
    assert not tables(model)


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
    assert convert(twin) is twin
    ours = convert(twin, trainable=True)
    for rate in 0.1, 0.3:
        ids, offsets = torch.randint(10, (12,)), torch.tensor([0, 3, 3, 4, 8, 10, 12])
        for module in ours, theirs:
            module.set_learning_rate(rate)
            loss_of(module(ids, offsets)).backward()
        assert_same_tables(ours, theirs)
        ours = opened(saved(ours))
    fresh = convert(training_module(**options), trainable=True)
    fresh.load_state_dict(theirs.state_dict())
    assert_same_tables(fresh, theirs)


@pytest.mark.parametrize("mode", ["L2", "DECOUPLE"])
def test_fbgemms_weight_decay_and_sample_weights(mode):
    """Only the first table, since FBGEMM forgets the decay of one that has a single feature."""
    options = {"weight_decay_mode": fbgemm.WeightDecayMode[mode], "weight_decay": 0.1}
    theirs, ours = training_module(**options), convert(training_module(**options), trainable=True)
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


def test_an_old_fbgemms_module_is_refused():
    module = training_module()
    del module.table_names
    with pytest.raises(ValueError, match="too old to have table_names"):
        convert(module, trainable=True)


def test_fbgemms_module_keeps_its_own_optimiser_or_is_refused():
    with pytest.warns(UserWarning, match="keeps the settings of its own .*rowwise_adagrad"):
        assert convert(training_module(), optimizer="sgd").get_learning_rate() == pytest.approx(0.1)
    with pytest.raises(ValueError, match="EMAINPLACE_ROWWISE_ADAGRAD is none of"):
        convert(training_module("EMAINPLACE_ROWWISE_ADAGRAD"), trainable=True)
