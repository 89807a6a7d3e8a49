"""The stand-ins for torch.ao's, FBGEMM's and TorchRec's modules, against those modules."""

import copy
import sys

import pytest
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from helpers import ROOT, make_bags, make_table, run_python
from peers import assert_close, make_tbe
from tensordict import TensorDict
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch_models import (
    IDS,
    OFFSETS,
    assert_same,
    bag_collection,
    fbgemm_module,
    make_features,
    opened,
    quantized_collection,
    quantized_module,
    saved,
    sequence_collection,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias,
    quant_prep_enable_register_tbes,
)

from pyembed.torch import convert, tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.*deprecated")]
DTYPES = [None, torch.qint8, torch.quint4x2, torch.quint2x4, torch.float16]
COLLECTIONS = [bag_collection, sequence_collection]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("pruned", [False, True])
def test_the_arguments_of_torchs_quantised_bag(bits, pruned):
    theirs = quantized_module(bits=bits)
    theirs.pruned_weights = pruned
    ours, mapping = convert(theirs), torch.tensor([3, 5, -1, 0, -1, 1, 1, 1, 1, 9]).int()
    for weights in None, torch.rand(6):
        named = {"per_sample_weights": weights, "compressed_indices_mapping": mapping}
        named |= {"indices": IDS.int(), "offsets": OFFSETS.int()}
        assert_close(ours(**named), theirs(**named))


def test_torchs_quantised_modules_load_the_originals_state():
    ours, theirs = convert(quantized_module(bag=False)), quantized_module(bag=False)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(indices=IDS), theirs(indices=IDS))


@pytest.mark.parametrize("pooling", ["mean", "none"])
@pytest.mark.parametrize("remapping", [None, "array", "hash"])
def test_fbgemms_module(rng, pooling, remapping):
    tables = [make_table(rng, fmt, 20, "tbe") for fmt in ["int4", "int8", "fp16"]]
    options = {"row_alignment": 16, "use_array_for_index_remapping": remapping != "hash"}
    options["bounds_check_mode"] = BoundsCheckMode.IGNORE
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


def test_the_interface_of_fbgemms_module():
    theirs = fbgemm_module("mean")
    ours = opened(saved(convert(theirs)))
    for name in "embedding_specs", "feature_table_map", "pooling_mode", "output_dtype":
        assert getattr(ours, name) == getattr(theirs, name)
    for split in False, True:
        assert_same(ours.split_embedding_weights(split), theirs.split_embedding_weights(split))
    assert_same(ours(IDS.numpy(), OFFSETS.tolist()), ours(IDS, OFFSETS))


@pytest.mark.parametrize("build", COLLECTIONS)
@pytest.mark.parametrize("option", [False, True], ids=["plain", "with weights or indices"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_torchrec_collections(build, option, dtype):
    theirs = build(option, dtype)
    ours = convert(theirs)
    assert type(ours).__module__ == "pyembed.torch"
    for features in make_features(), make_features("abcd", batch=1):
        assert_same(ours(features), theirs(features))
    assert_same(opened(saved(ours))(features), theirs(features))
    with pytest.raises((ValueError, KeyError), match="'d'"):
        ours(make_features("abc"))


@pytest.mark.parametrize("dtype", [None, torch.qint8], ids=str)
def test_the_interface_of_collections(dtype):
    for theirs, methods in [
        (bag_collection(True, dtype), ["embedding_bag_configs", "is_weighted"]),
        (
            sequence_collection(True, dtype),
            ["embedding_configs", "need_indices", "embedding_dim", "embedding_names_by_table"],
        ),
    ]:
        ours = convert(theirs)
        for name in methods + ["output_dtype"] * bool(dtype):
            assert getattr(ours, name)() == getattr(theirs, name)()
        assert ours.device == theirs.device


@pytest.mark.parametrize("build", COLLECTIONS)
def test_a_float_collection_keeps_its_parameters(build):
    theirs, features = build(), make_features()
    ours = convert(theirs)
    assert isinstance(ours, type(theirs))
    assert list(map(id, ours.parameters())) == list(map(id, theirs.parameters()))
    for change in "reset_parameters", "share_memory", "double", "half":
        ours(features)
        getattr(ours, change)()
        assert_same(ours(features), theirs(features), atol=2e-3, rtol=0)


def test_a_table_of_a_collection_can_be_called():
    theirs = bag_collection()
    assert_same(
        convert(theirs).embedding_bags.t1(IDS, OFFSETS), theirs.embedding_bags.t1(IDS, OFFSETS)
    )


@pytest.mark.parametrize("build", COLLECTIONS)
def test_other_forms_of_features(build):
    theirs, features = build(), make_features()
    ours, expected = convert(theirs), theirs(features)
    nested = {
        key: torch.nested.nested_tensor_from_jagged(each.values(), each.offsets())
        for key, each in features.to_dict().items()
    }
    assert_same(ours(TensorDict(nested)), expected)
    offsets = features.offsets().int()
    by_offsets = torchrec.KeyedJaggedTensor(
        features.keys(), features.values().int(), offsets=offsets
    )
    assert_same(ours(by_offsets), theirs(by_offsets))


@pytest.mark.parametrize("build", COLLECTIONS)
def test_variable_strides(build):
    strides, flat, theirs = [2, 1, 3, 4], make_features("a", batch=10), build(True)
    inverse = list("abcd"), torch.stack([torch.randint(n, (5,)) for n in strides[::-1]])
    features = torchrec.KeyedJaggedTensor(
        *(list("dcba"), flat.values(), flat.weights(), flat.lengths()),
        stride_per_key_per_rank=[[stride] for stride in strides],
        inverse_indices=inverse,
    )
    assert_same(convert(theirs)(features), theirs(features))


@pytest.mark.parametrize("build", COLLECTIONS)
@pytest.mark.parametrize("format", [None, "int8"])
def test_minus_one_is_an_error_unless_fbgemm_took_it(build, format):
    def features(*ids):
        return torchrec.KeyedJaggedTensor(
            list("abcdx"), torch.tensor(ids), None, torch.ones(5).int()
        )

    ours = convert(build(), format)
    ours(features(0, 1, 2, 3, -1))
    for bad in -1, -2, 10:
        with pytest.raises(IndexError, match=f"= {bad} .*table (.t[01].|of 10)"):
            ours(features(0, bad, 2, 3, 4))
    theirs = bag_collection(dtype=torch.qint8)
    assert_same(convert(theirs)(features(0, -1, 2, 3, 4)), theirs(features(0, -1, 2, 3, 4)))


@pytest.mark.parametrize("build", COLLECTIONS)
def test_the_order_of_conversions_does_not_matter(build):
    model, features = build(), make_features()
    expected = convert(model, "int4")(features)
    again = convert(model)
    again(features)
    assert_same(convert(again, "int4")(features), expected)
    convert(next(model.children()), "int4")
    assert_same(model(features), expected)
    assert type(convert(model)) is type(again)
    assert_same(convert(model)(features), expected)


def test_a_collection_with_an_unusual_table_is_converted_table_by_table():
    model, features = bag_collection(), make_features()
    model.embedding_bags.t1.padding_idx = 3
    expected = model(features)
    assert len(tables(convert(model))) == 3
    assert_same(model(features), expected)


@pytest.mark.parametrize("build", COLLECTIONS)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("option", [None, "split", "register_tbes"])
def test_a_collection_loads_the_originals_state(build, dtype, option):
    def make():
        collection = build()
        if option == "split":
            quant_prep_enable_quant_state_dict_split_scale_bias(collection)
        elif option:
            quant_prep_enable_register_tbes(collection, [type(collection)])
        return quantized_collection(collection, dtype)

    theirs, ours, features = make(), convert(make()), make_features()
    ours(features)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(features), theirs(features))


def test_a_collection_with_a_local_init_fn_can_be_saved():
    config = torchrec.EmbeddingBagConfig(10, 4, "a", init_fn=lambda weight: weight.data.fill_(2))
    module = opened(saved(convert(torchrec.EmbeddingBagCollection([config]))))
    assert module.embedding_bags.a.weight.unique() == 2


def dlrm(dtype=None):
    configs = [torchrec.EmbeddingBagConfig(10, 16, name=key) for key in "abcd"]
    collection = quantized_collection(torchrec.EmbeddingBagCollection(configs), dtype)
    return DLRM(collection, 4, [16], [8, 1])


@pytest.mark.parametrize(
    ("dtype", "format"), [(None, None), (None, "int8"), (torch.quint4x2, None)]
)
def test_dlrm_is_converted_saved_and_loaded(dtype, format):
    model, inputs = dlrm(dtype), (torch.rand(6, 4), make_features())
    expected = copy.deepcopy(model)
    for name, table in tables(convert(model, format)).items() if format else ():
        expected.get_submodule(name).weight.data = torch.from_numpy(table.dequantize())
    assert len(tables(convert(model))) == 4
    fresh = convert(dlrm(dtype), format)
    fresh.load_state_dict(opened(saved(model.state_dict())))
    for each in model, fresh, opened(saved(model)):
        assert_same(each(*inputs), expected(*inputs))


def test_without_what_torch_2_6_and_torchrec_1_1_lack():
    code = """
        import sys, torch
        from torch_models import assert_same, bag_collection, make_features
        sys.modules["torchrec.sparse.tensor_dict"] = None
        vars(torch.compiler).pop("is_exporting", None)
        from pyembed.torch import convert
        theirs, features = bag_collection(), make_features()
        assert_same(convert(theirs)(features), theirs(features))
        print("same")
    """
    assert run_python(code, PYTHONPATH=f"{ROOT}:{ROOT}/tests/support").stdout == "same\n"


def test_a_sharded_model_is_refused_or_left_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rank", rank=0, world_size=1)
    try:
        model = DistributedModelParallel(dlrm(), device=torch.device("cpu"))
        inputs = torch.rand(6, 4), make_features("abcd")
        expected = model(*inputs)
        with pytest.raises(ValueError, match="sharded by TorchRec"):
            convert(model, "int8")
        with pytest.warns(UserWarning, match="stays as it is: .*sharded by TorchRec"):
            assert_same(convert(model)(*inputs), expected)
    finally:
        torch.distributed.destroy_process_group()
