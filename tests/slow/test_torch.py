import copy
import io

import pandas as pd
import pytest
import torch
import torchrec
from helpers import W, make_bags, make_table
from peers import assert_close, make_tbe
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torchrec.inference.modules import quantize_embeddings
from torchrec.models.dlrm import DLRM

import pyembed as pe
from pyembed.torch import Embedding, EmbeddingBag, convert

IDS, OFFSETS = torch.tensor([1, 2, 2, 0, 9, 4]), torch.tensor([0, 3, 3, 6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, mode="mean"):
        super().__init__()
        self.bag = nn.EmbeddingBag(10, 8, mode=mode, padding_idx=2, include_last_offset=True)
        self.more = nn.Sequential(nn.Embedding(10, 8, padding_idx=0), nn.Linear(8, 8))

    def forward(self, ids, offsets):
        return self.bag(ids, offsets) + self.more(ids).sum(0)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convert_keeps_results_and_shares_weights(mode, dtype):
    model = Model(mode).to(dtype)
    expected, address, keys = (
        model(IDS, OFFSETS),
        model.bag.weight.data_ptr(),
        list(model.state_dict()),
    )
    assert convert(model) is model
    assert (type(model.bag), type(model.more[0])) == (EmbeddingBag, Embedding)
    assert (model.bag.weight.data_ptr(), list(model.state_dict())) == (address, keys)
    assert_close(model(IDS, OFFSETS).detach(), expected)


def test_convert_quantises_and_keeps_ties():
    first, second = nn.Embedding(10, 8), nn.EmbeddingBag(10, 8)
    second.weight = first.weight
    model = convert(nn.ModuleList([first, second, first]), "int4")
    assert model[0] is model[2]
    assert model[0].packed.data_ptr() == model[1].packed.data_ptr()
    assert not hasattr(model[0], "weight")
    assert_close(pe.quantize(first.weight, "int4").dequantize()[IDS], model[0](IDS))
    assert model.double()[1](IDS[None]).dtype == torch.float64
    assert model.half()[0](IDS).dtype == torch.float16


@pytest.mark.parametrize("format", [None, "int4"])
def test_state_dicts_round_trip(format):
    source, target, stored = convert(Model(), format), convert(Model(), format), io.BytesIO()
    torch.save(source.state_dict(), stored)
    stored.seek(0)
    target.load_state_dict(torch.load(stored))
    assert torch.equal(target(IDS, OFFSETS), source(IDS, OFFSETS))
    assert torch.equal(copy.deepcopy(target)(IDS, OFFSETS), source(IDS, OFFSETS))


def test_a_state_dict_of_another_format_is_refused():
    with pytest.raises(RuntimeError, match="row_format"):
        Embedding(pe.quantize(W, "fp16")).load_state_dict(
            Embedding(pe.quantize(W, "bf16")).state_dict()
        )


def test_loading_a_state_dict_spares_a_mapped_file(tmp_path):
    pe.save(tmp_path / "t", {"w": pe.quantize(W, "int8")})
    table = pe.load(tmp_path / "t")["w"]
    module = Embedding(table)
    module.load_state_dict(Embedding(pe.quantize(-W, "int8")).state_dict())
    assert (module(torch.tensor(1))[0], table.dequantize()[1, 0]) == (-10, 10)


@pytest.mark.parametrize("format", [None, "int4"])
def test_compiles_as_one_graph_and_traces(format):
    model = convert(Model(), format)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.no_grad():
        traced = torch.jit.trace(model, (IDS, OFFSETS))
        for ids, offsets in (IDS, OFFSETS), (IDS[:4], torch.tensor([0, 1, 4])):
            assert_close(compiled(ids, offsets), model(ids, offsets))
            assert_close(traced(ids, offsets), model(ids, offsets))


def test_memory_that_torch_moves_is_never_read(rng):
    original, tbe = (
        nn.Embedding(200_000, 64),
        make_tbe([make_table(rng, "int8", 64, "tbe", 200_000)]),
    )
    module, batched = convert(original), convert(tbe)
    expected = batched(IDS, OFFSETS)
    packed = torch.zeros(200_000, 68, dtype=torch.uint8)
    table, lookup = pe.Table.from_packed(packed, "int4"), pe.TableBatch([original.weight])
    for tensor in original.weight, packed, tbe.weights_host:
        tensor.share_memory_()
    assert torch.equal(module(IDS), original(IDS))
    assert torch.equal(batched(IDS, OFFSETS), expected)
    for call in table.dequantize, lambda: pe.embedding([0], table), lambda: lookup([0], [0, 1]):
        with pytest.raises(ValueError, match="torch has moved"):
            call()


def test_labelled_containers_are_read_by_label():
    tables = nn.ParameterDict({"a": torch.tensor(W), "b": torch.tensor(W)})
    pooling, mapping = pd.Series({"b": "max", "a": "sum"}), pd.Series({2: 0, 0: 1, 1: 2})
    lookup = pe.TableBatch(tables, pooling=pooling, index_remapping={"a": mapping})
    assert lookup([0, 1, 0, 1], [0, 2, 4])[0, ::8].tolist() == [110, 10]


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def hooked():
    module = nn.Embedding(4, 4)
    module.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Embedding(4, 4, max_norm=1), "max_norm"),
        (Scaled(4, 4), "forward of its own"),
        (hooked(), "hooks"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_nothing_changes(module, message):
    model = nn.Sequential(nn.Embedding(4, 4), module)
    with pytest.raises(ValueError, match=rf"model\.1: .*{message}"):
        convert(model)
    assert type(model[0]) is nn.Embedding


def test_gradients_are_refused():
    module, weights = EmbeddingBag(W, mode="sum"), torch.ones(1, 2, requires_grad=True)
    with pytest.raises(ValueError, match="requires_grad"):
        module.requires_grad_()
    with pytest.raises(ValueError, match="per_sample_weights has requires_grad"):
        module(torch.tensor([[0, 1]]), per_sample_weights=weights)
    with torch.no_grad():
        assert module(torch.tensor([[0, 1]]), per_sample_weights=weights)[0, 0] == 11


@pytest.mark.parametrize(
    "qconfig",
    [
        quantization.float_qparams_weight_only_qconfig,
        quantization.float_qparams_weight_only_qconfig_4bit,
    ],
)
def test_torchs_quantised_modules(qconfig):
    bag, rows = nn.EmbeddingBag(10, 12, mode="sum", include_last_offset=True), nn.Embedding(10, 12)
    bag.qconfig = rows.qconfig = qconfig
    bag, rows = quantized.EmbeddingBag.from_float(bag), quantized.Embedding.from_float(rows)
    assert_close(convert(bag)(IDS, OFFSETS), bag(IDS, OFFSETS))
    # torch's own Embedding reads 4-bit rows as 8-bit ones, so ask its bag for single rows.
    bag.set_weight(rows.weight())
    assert_close(convert(rows)(IDS), bag(IDS, torch.arange(7)))
    bag.mode = "mean"
    with pytest.warns(UserWarning, match="sums although"):
        assert_close(convert(bag)(IDS, OFFSETS) * 3, bag(IDS, OFFSETS))


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize("remapping", [None, "array", "hash"])
def test_fbgemms_module(rng, pooling, remapping):
    tables = [make_table(rng, fmt, 20, "tbe") for fmt in ["int4", "int8", "fp16"]]
    options = {"row_alignment": 16, "use_array_for_index_remapping": remapping != "hash"}
    options["index_remapping"] = remapping and [
        torch.randint(-1, 50, (50,), dtype=torch.int32) for _ in tables
    ]
    theirs = make_tbe(tables, pooling, "fp16", **options)
    ids, offsets = (torch.from_numpy(x).int() for x in make_bags(rng, 52, rng.integers(0, 9, 30)))
    ours = convert(theirs)
    assert_close(ours(ids, offsets), theirs(ids.clone(), offsets))
    assert_close(
        copy.deepcopy(ours).share_memory()(indices=ids, offsets=offsets), theirs(ids, offsets)
    )


def make_collection(weighted=False):
    mean = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    tables = [
        ("t0", ["a", "b"], torchrec.PoolingType.SUM),
        ("t1", ["b", "c"], mean),
        ("t2", ["d"], torchrec.PoolingType.SUM),
    ]
    configs = [
        torchrec.EmbeddingBagConfig(
            num_embeddings=50, embedding_dim=24, name=name, feature_names=keys, pooling=pooling
        )
        for name, keys, pooling in tables
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)


def make_features(keys, batch=6):
    lengths = torch.randint(0, 5, (len(keys) * batch,))
    count = int(lengths.sum())
    return torchrec.KeyedJaggedTensor(
        keys, torch.randint(0, 50, (count,)), torch.rand(count), lengths
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "dtype", [None, torch.qint8, torch.quint4x2, torch.quint2x4, torch.float16], ids=str
)
def test_torchrec_collections(weighted, dtype):
    model = nn.Sequential(make_collection(weighted))
    theirs = quantize_embeddings(model, dtype, inplace=True)[0] if dtype else model[0]
    features = make_features(["d", "unused", "c", "b", "a"])
    expected, ours = theirs(features), convert(theirs)
    result = ours(features)
    assert (result.keys(), result.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_close(result.values(), expected.values())
    assert_close(torch.compile(ours, backend="eager")(features).values(), expected.values())
    with pytest.raises(ValueError, match="no key 'd'"):
        ours(make_features(["a", "b", "c"]))


def test_a_collection_follows_its_state_dict():
    theirs, ours, features = (
        make_collection(),
        convert(make_collection()),
        make_features(list("abcd")),
    )
    ours(features)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(features).values(), theirs(features).values())


@pytest.mark.parametrize("dtype", [None, torch.quint4x2], ids=str)
def test_dlrm_scores_are_the_same(dtype):
    keys = [f"f{number}" for number in range(5)]
    configs = [torchrec.EmbeddingBagConfig(50, 16, name=key, feature_names=[key]) for key in keys]
    model = DLRM(torchrec.EmbeddingBagCollection(configs), 4, [16], [8, 1])
    model = quantize_embeddings(model, dtype, inplace=True) if dtype else model
    inputs = torch.rand(6, 4), make_features(keys)
    with torch.no_grad():
        expected = model(*inputs)
        assert_close(convert(model)(*inputs), expected)
    assert type(model.sparse_arch.embedding_bag_collection).__module__.startswith("pyembed")
