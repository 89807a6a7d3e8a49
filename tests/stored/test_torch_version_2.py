"""What `0300b8e` saved of torch's modules and programs opens, and gives the outputs of then.

Modules that it trained with `optimizer=` had taken two steps, on `loss_of` their output, at a
learning rate of 0.25. Their entries also hold the output after a third.
"""

import gzip
import io

import pytest
import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from helpers import ROOT
from test_torch_stored import KINDS as FIRST_KINDS
from test_torch_stored import on_bags, on_features, on_ids, packed
from torch import nn
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    bag_collection,
    loss_of,
    opened,
    saved,
    sequence_collection,
    shared_model,
)

import pyembed as pe
from pyembed.torch import EmbeddingBag, Optimizer, convert, tables

FIXTURE = ROOT / "tests/data/version-2-modules.pt.gz"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(grow|deprecated|no longer steps)"),
]


def on_sequences(module):
    lengths = torch.tensor([1, 0, 2, 1, 0, 1, 0, 1])
    result = module(torchrec.KeyedJaggedTensor(list("dcba"), IDS, None, lengths))
    return torch.cat([result[key].values() for key in sorted(result)])


def fbgemm_trainer(method):
    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(10, 8, *place), (12, 4, *place)],
        [0, 0, 1],
        optimizer=fbgemm.OptimType[method],
        device=torch.device("cpu"),
        learning_rate=0.25,
    )
    module.init_embedding_weights_uniform(-1, 1)
    return module


KINDS = FIRST_KINDS | {
    "trainable": (lambda: convert(Model(), trainable=True), on_bags),
    "sparse": (lambda: convert(nn.Embedding(10, 4, sparse=True), trainable=True), on_ids),
    "live": (lambda: EmbeddingBag(pe.LiveTable(packed("int8"))), on_ids),
    "fp8 converted": (lambda: convert(Model(), "fp8"), on_bags),
    "sequences": (lambda: convert(sequence_collection()), on_sequences),
    "sequences int4": (lambda: convert(sequence_collection(), "int4"), on_sequences),
    "sequences quantised": (lambda: convert(sequence_collection(dtype=torch.qint8)), on_sequences),
}
# What was converted with `optimizer=`, the method, and how it is called.
FUSED = {
    "sgd": (Model, "sgd", on_bags),
    "adagrad": (Model, "adagrad", on_bags),
    "rowwise_adagrad": (Model, "rowwise_adagrad", on_bags),
    "adam": (Model, "adam", on_bags),
    "shared adam": (
        lambda: shared_model().requires_grad_(),
        "adam",
        lambda model: on_ids(model[0]) + on_ids(model[1]),
    ),
    "torchrec adagrad": (bag_collection, "adagrad", on_features),
    "sequences adam": (sequence_collection, "adam", on_sequences),
    "fbgemm sgd": (lambda: fbgemm_trainer("EXACT_SGD"), "sgd", on_bags),
    "fbgemm rowwise": (lambda: fbgemm_trainer("EXACT_ROWWISE_ADAGRAD"), "rowwise_adagrad", on_bags),
}
RUNS = {kind: each[-1] for kind, each in (KINDS | FUSED).items()}
TRACED = ["float", "int4", "trainable", "torch.ao bag", "fbgemm remapped"]


@pytest.fixture(scope="module")
def stored():
    return opened(gzip.decompress(FIXTURE.read_bytes()))


@pytest.mark.parametrize("kind", RUNS)
def test_a_whole_module_opens_and_can_be_saved_again(stored, kind):
    module = opened(stored[kind]["module"])
    torch.testing.assert_close(RUNS[kind](module), stored[kind]["output"])
    torch.testing.assert_close(RUNS[kind](opened(saved(module))), stored[kind]["output"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_loads(stored, kind):
    module = KINDS[kind][0]()
    module.load_state_dict(opened(stored[kind]["state"]))
    torch.testing.assert_close(RUNS[kind](module), stored[kind]["output"])


@pytest.mark.parametrize("source", ["module", "state"])
@pytest.mark.parametrize("kind", FUSED)
def test_a_run_goes_on_from_its_optimisers_state(stored, kind, source):
    build, method, run = FUSED[kind]
    if source == "module":
        module = opened(stored[kind]["module"])
    else:
        module = convert(build())
        module.load_state_dict(opened(stored[kind]["state"]))
    weights = dict.fromkeys(module.get_submodule(name).weight for name in tables(module))
    optimizer = Optimizer(list(weights), method, lr=0.25)
    loss_of(run(module)).backward()
    optimizer.step()
    torch.testing.assert_close(run(module), stored[kind]["next output"])


def test_a_module_that_stepped_in_backward_says_how_to_go_on(stored):
    with pytest.warns(UserWarning, match=r"Optimizer\(its parameters, 'adam', lr=0.25\)"):
        module = opened(stored["adam"]["module"])
    state = Optimizer(opened(saved(module)).bag.parameters(), "adam").state_dict()["state"][0]
    assert (state["step"], sorted(state)) == (2, ["exp_avg", "exp_avg_sq", "step"])


@pytest.mark.parametrize("kind", TRACED)
@pytest.mark.parametrize("form", ["exported", "scripted", "fx"])
def test_a_program_runs(stored, kind, form):
    if torch.__version__ < stored["torch"]:
        pytest.skip("torch does not open the programs of its later versions")
    file = io.BytesIO(stored[kind][form])
    if form == "exported":
        program = torch.export.load(file).module()
    else:
        program = torch.jit.load(file) if form == "scripted" else opened(file.read())
    torch.testing.assert_close(program(IDS, OFFSETS), stored[kind]["output"])
