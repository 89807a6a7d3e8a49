"""Every converted module under every tracer: the same outputs, through our operators."""

import io
import itertools

import pytest
import torch
import torchrec
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    assert_same,
    bag_collection,
    fbgemm_module,
    make_features,
    opened,
    quantized_module,
    saved,
    sequence_collection,
)

from pyembed.torch import EmbeddingBag, convert

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*deprecated")]
INT8 = torch.qint8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class OnTensors(nn.Module):
    """A collection between plain tensors, as programs that are exported have it."""

    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, ids, lengths, weights):
        features = torchrec.KeyedJaggedTensor(["d", "x", "c", "b", "a"], ids, weights, lengths)
        result = self.collection(features)
        if hasattr(self.collection, "embedding_bags"):
            return result.values()
        else:  # TorchScript compiles only the branch that applies
            return torch.cat([result["b@t1"].values(), result["d"].values()])


class Pruned(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = convert(quantized_module())
        self.bag.pruned_weights = True

    def forward(self, ids, offsets, weights, mapping):
        return self.bag(ids, offsets, weights, mapping)


def bags():
    return [(IDS.repeat(n), torch.arange(0, 6 * n + 1, 2)) for n in (2, 3)]


def features():
    return [
        (each.values(), each.lengths(), each.weights())
        for each in (make_features(batch=n) for n in (6, 9))
    ]


def mapped_bags():
    return [(*each, torch.rand(len(each[0])), torch.arange(-1, 9).int()) for each in bags()]


KINDS = {
    "float": (lambda: convert(Model()), bags),
    "int4": (lambda: convert(Model(), "int4"), bags),
    "bare bag": (lambda: convert(Model().bfloat16().bag, "int8"), bags),
    "torch.ao": (Pruned, mapped_bags),
    "fbgemm": (lambda: convert(fbgemm_module("mean", "array")), bags),
    "fbgemm unpooled": (lambda: convert(fbgemm_module("none")), bags),
    "pooled": (lambda: OnTensors(convert(bag_collection(True), {"t1": "int4"})), features),
    "pooled int8": (lambda: OnTensors(convert(bag_collection(dtype=INT8))), features),
    "quantised rows": (
        lambda: OnTensors(convert(sequence_collection(dtype=INT8))),
        features,
    ),
    "sequences": (lambda: OnTensors(convert(sequence_collection(), {"t1": "int4"})), features),
}


def through_a_file(save, load, value):
    file = io.BytesIO()
    save(value, file)
    file.seek(0)
    return load(file)


def exported(module, inputs, strict=False):
    sizes = [{0: Dim.AUTO} for _ in inputs]
    program = torch.export.export(module, inputs, dynamic_shapes=sizes, strict=strict)
    assert "pyembed" in str(program.graph)
    return through_a_file(torch.export.save, torch.export.load, program).module()


def compiled(module, _, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, dynamic=True, backend=backend)


def symbolically_traced(module, _):
    traced = torchrec.fx.symbolic_trace(module)
    assert "torch.ops.pyembed" in traced.code or "torch.embedding(" in traced.code
    return opened(saved(traced))


TRACERS = {
    "compile": compiled,
    "export": exported,
    "strict export": lambda module, inputs: exported(module, inputs, strict=True),
    "fx": symbolically_traced,
    "script": lambda m, _: through_a_file(torch.jit.save, torch.jit.load, torch.jit.script(m)),
    "fx and script": lambda module, _: torch.jit.script(torchrec.fx.symbolic_trace(module)),
}


@pytest.mark.parametrize(
    ("kind", "tracer"),
    [
        *itertools.product(KINDS, ["compile", "export", "fx", "script"]),
        *itertools.product(["int4", "pooled", "sequences"], ["strict export", "fx and script"]),
    ],
)
def test_the_same_outputs_at_any_size(kind, tracer):
    module, inputs = (make() for make in KINDS[kind])
    traced = TRACERS[tracer](module, inputs[0])
    for each in inputs:
        assert_same(traced(*each), module(*each))


def test_inductor():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.collection = KINDS["bare bag"][0](), KINDS["pooled"][0]()

        def forward(self, bags, features):
            return self.bag(*bags), self.collection(*features)

    module = Both()
    traced = compiled(module, None, "inductor")
    for each in zip(bags(), features(), strict=True):
        assert_same(traced(*each), module(*each))


@pytest.mark.parametrize("kind", ["float", "int4", "fbgemm"])
def test_tracers_that_run_the_model_record_no_constant(kind):
    module, inputs = (make() for make in KINDS[kind])
    for traced in torch.jit.trace(module, inputs[0]), make_fx(module)(*inputs[0]):
        assert_same(traced(*inputs[1]), module(*inputs[1]))


@pytest.mark.parametrize("build", [bag_collection, sequence_collection])
@pytest.mark.parametrize("tracer", ["compile", "fx", "script"])
def test_collections_on_keyed_tensors(build, tracer):
    theirs = build(True)
    traced = TRACERS[tracer](convert(theirs), None)
    for each in make_features(), make_features("abcd", batch=3):
        assert_same(traced(each), theirs(each))


@pytest.mark.parametrize("kind", ["float", "int4", "pooled"])
@pytest.mark.parametrize("trace", [lambda m: compiled(m, None), torch.fx.symbolic_trace])
def test_a_graph_follows_a_load(kind, trace):
    build, inputs = KINDS[kind][0], KINDS[kind][1]()[0]
    module, source = build(), build()
    traced = trace(module)
    traced(*inputs)
    module.load_state_dict(source.state_dict())
    assert_same(traced(*inputs), source(*inputs))


@pytest.mark.parametrize("tracer", ["compile", "export", "fx"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_a_frozen_graph_gives_sample_weights_their_gradient(tracer, format):
    bag = nn.EmbeddingBag(10, 16, mode="sum", include_last_offset=True)
    module, weights = convert(bag, format, trainable=False), torch.rand(6, requires_grad=True)
    traced = TRACERS[tracer](module, (IDS, OFFSETS, torch.rand(6)))
    assert not traced(IDS, OFFSETS, torch.rand(6)).requires_grad
    traced(IDS, OFFSETS, weights).sum().backward()
    assert_same(weights.grad, bag.weight[IDS].sum(1), atol=0.1, rtol=0)


def test_vmap():
    module, ids = EmbeddingBag(torch.randn(10, 4)), torch.randint(10, (5, 3, 2))
    assert_same(torch.vmap(module)(ids), torch.stack([module(each) for each in ids]))
