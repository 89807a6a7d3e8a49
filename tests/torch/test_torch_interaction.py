"""The stand-in for TorchRec's InteractionArch, against that module."""

import copy
import io
import itertools
import pickle

import pytest
import torch
import torchrec
from torch.autograd import forward_ad
from torch.testing import assert_close
from torchrec.models import dlrm

import pyembed.torch
from pyembed.torch import convert

pytestmark = pytest.mark.slow

DTYPES = torch.float32, torch.float16, torch.bfloat16
COUNT, DIM = 4, 10
ORIGINAL = dlrm.InteractionArch(COUNT)


@pytest.fixture
def ours():
    torch.manual_seed(0)
    torch.compiler.reset()
    return convert(dlrm.InteractionArch(COUNT))


def inputs(batch=3, dtypes=(torch.float32, torch.float32), count=COUNT):
    """Small whole numbers, whose sums are exact even in bfloat16."""
    shapes = (batch, DIM), (batch, count, DIM)
    return tuple(
        torch.randint(-3, 4, shape).to(dtype).requires_grad_()
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )


def with_gradients(module, given):
    result = module(*given)
    weights = (torch.arange(result.numel()) % 7 - 3).reshape(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, [x for x in given if x.requires_grad], weights)


def assert_same(module, given):
    assert_close(with_gradients(module, given), with_gradients(ORIGINAL, given), rtol=0, atol=0)


def operators_run_by(call, *arguments):
    with torch.profiler.profile() as profile:
        call(*arguments)
    return {event.name for event in profile.events()}


def assert_kernels_run(module):
    names = operators_run_by(with_gradients, module, inputs())
    assert {"pyembed::interact", "pyembed::interact_backward"} <= names
    assert "aten::bmm" not in names


@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, repeat=2)), ids=str)
def test_results_and_gradients_in_every_dtype(ours, dtypes):
    given = inputs(dtypes=dtypes)
    assert_same(ours, given)
    with torch.inference_mode():
        assert_close(ours(dense_features=given[0], sparse_features=given[1]), ORIGINAL(*given))


def test_the_kernels_do_the_work(ours):
    assert_kernels_run(ours)
    with torch.no_grad():
        assert "aten::bmm" not in operators_run_by(ours, *inputs())


@pytest.mark.parametrize("cast", DTYPES[1:], ids=str)
def test_autocast(ours, cast):
    with torch.autocast("cpu", cast):
        for dtypes in itertools.product([torch.float32, cast], repeat=2):
            assert_same(ours, inputs(dtypes=dtypes))
            with torch.no_grad():
                given = inputs(dtypes=dtypes)
                assert_close(ours(*given), ORIGINAL(*given))
        assert_kernels_run(ours)


def test_odd_inputs(ours):
    dense, sparse = inputs()
    for given in (
        (dense.detach(), sparse),
        (dense, sparse.detach()),
        (dense[:1].expand(3, DIM), sparse.mT.contiguous().mT),
        (torch.nn.Parameter(dense), sparse.transpose(0, 1).contiguous().transpose(0, 1)),
        (dense, torch.complex(sparse, sparse).conj().imag),  # negated by a flag alone
        (dense[:, :0], sparse[:, :, :0]),
        inputs(batch=0),
        inputs(count=COUNT + 1),
        inputs(dtypes=[torch.float64] * 2),
    ):
        assert_same(ours, given)
        with torch.no_grad():
            assert_close(ours(*given), ORIGINAL(*given))
    assert_close(ours(dense.long(), sparse.long()), ORIGINAL(dense.long(), sparse.long()))
    assert ours(dense.to("meta"), sparse.to("meta")).shape == (3, 20)
    assert convert(dlrm.InteractionArch(0))(dense, sparse[:, :0]) is dense
    with pytest.raises(IndexError):
        ours(dense, sparse[:, 1:])


def test_a_module_that_chose_other_pairs_keeps_them():
    original, given = dlrm.InteractionArch(COUNT), inputs()
    original.triu_indices = torch.tril_indices(COUNT + 1, COUNT + 1, -1)
    converted = convert(copy.deepcopy(original))
    for module in converted, converted.restored():
        assert_close(with_gradients(module, given), with_gradients(original, given))


def test_a_feature_that_changes_before_backward_is_an_error(ours):
    dense, sparse = (each.clone() for each in inputs())
    result = ours(dense, sparse)
    sparse += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def penalty_gradients(module, dense, sparse):
    derivatives = dense, sparse
    loss = module(dense, sparse).square().sum()
    for _ in range(3):
        derivatives = torch.autograd.grad(loss, (dense, sparse), create_graph=True)
        loss = sum(each.square().mean() for each in derivatives) * 1e-3
    return derivatives


def tangent_of_result(module, dense, sparse):
    with forward_ad.dual_level():
        result = module(dense.detach(), forward_ad.make_dual(sparse.detach(), sparse.flip(1)))
        return forward_ad.unpack_dual(result).tangent


def tangent_of_gradient(module, dense, sparse):
    result = module(dense, sparse)
    with forward_ad.dual_level():
        weights = forward_ad.make_dual(result.detach(), result.detach().flip(1))
        return forward_ad.unpack_dual(torch.autograd.grad(result, sparse, weights)[0]).tangent


@pytest.mark.parametrize(
    "derive",
    [
        penalty_gradients,
        tangent_of_result,
        tangent_of_gradient,
        lambda m, *given: torch.autograd.functional.jacobian(m, given, vectorize=True),
        lambda m, *given: torch.func.hessian(lambda *x: m(*x).square().sum(), (0, 1))(*given),
        lambda m, *given: torch.func.vmap(m)(*(each[:, None] for each in given)),
        lambda m, *given: with_gradients(
            lambda *x: torch.utils.checkpoint.checkpoint(m, *x, use_reentrant=False), given
        ),
        lambda m, *given: torch.compile(
            torch.func.grad(lambda *x: m(*x).square().sum()), backend="aot_eager"
        )(*given),
    ],
)
def test_other_derivatives(ours, derive):
    given = inputs()
    assert_close(derive(ours, *given), derive(ORIGINAL, *given), rtol=1e-4, atol=1e-4)


def test_the_operators_keep_torchs_rules():
    dense, sparse = inputs(dtypes=(torch.bfloat16, torch.float32))
    checks = torch.library.opcheck(torch.ops.pyembed.interact, (dense, sparse, torch.float32))
    given = torch.ones(3, 20), dense.detach(), sparse.detach()
    checks_back = torch.library.opcheck(torch.ops.pyembed.interact_backward, given)
    assert {*checks.values(), *checks_back.values()} == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(ours, backend):
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for batch in 3, 5, 700:
        assert_same(compiled, inputs(batch))
    assert_kernels_run(compiled)
    with torch.autocast("cpu"):
        assert_same(compiled, inputs(dtypes=(torch.bfloat16, torch.float32)))


@pytest.mark.parametrize("strict", [False, True])
def test_export(ours, strict):
    batch, file = {0: torch.export.Dim("batch")}, io.BytesIO()
    given = tuple(each.detach() for each in inputs())
    program = torch.export.export(ours, given, dynamic_shapes=(batch, batch), strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same(loaded, inputs(7))
    assert_kernels_run(loaded)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(loaded, given, given)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        torch.fx.symbolic_trace,
        torchrec.fx.symbolic_trace,
        torch.jit.script,
        lambda module: torch.jit.script(torchrec.fx.symbolic_trace(module)),
        lambda module: torch.jit.trace(module, inputs()),
    ],
)
def test_copies_and_traces(ours, remake):
    assert_same(remake(ours), inputs(5))


def test_pickles_name_a_public_path(ours):
    assert b"_interaction" not in pickle.dumps(ours)


def test_a_whole_dlrm_trains_as_before_and_is_restored():
    torch.manual_seed(0)
    keys = [f"f{number}" for number in range(COUNT)]
    tables = [torchrec.EmbeddingBagConfig(9, DIM, name=key) for key in keys]
    original = dlrm.DLRM(torchrec.EmbeddingBagCollection(tables), 3, [DIM], [6, 1])
    model = convert(copy.deepcopy(original))
    assert type(model.inter_arch) is pyembed.torch.InteractionArch
    lengths = torch.full((COUNT * 5,), 2)
    batch = torch.randn(5, 3), torchrec.KeyedJaggedTensor(keys, torch.arange(40) % 9, None, lengths)
    for each in model, original:
        optimizer = torch.optim.SGD(each.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            each(*batch).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), original.state_dict())
    restored = pyembed.torch.restore(model.eval())
    assert type(restored.inter_arch) is dlrm.InteractionArch and not restored.inter_arch.training
    assert_close(restored(*batch), original(*batch))


def test_what_convert_leaves_alone():
    class Doubled(dlrm.InteractionArch):
        def forward(self, dense, sparse):
            return 2 * super().forward(dense, sparse)

    hooked, skipped, shared = (dlrm.InteractionArch(COUNT) for _ in range(3))
    hooked.register_forward_hook(lambda module, given, result: -result)
    staying = [Doubled(COUNT), hooked, skipped]
    model = convert(torch.nn.ModuleList([*staying, shared, torch.nn.Sequential(shared)]), skip="2")
    assert list(model[:3]) == staying
    assert type(model[3]) is pyembed.torch.InteractionArch and model[4][0] is model[3]
