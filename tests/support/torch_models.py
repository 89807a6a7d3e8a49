"""Small models of every kind that `convert` takes, and inputs for them."""

import io

import numpy as np
import torch
import torchrec
from helpers import make_table
from peers import make_tbe
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torchrec.inference.modules import quantize_embeddings

IDS, OFFSETS = torch.tensor([1, 2, 2, 0, 9, 4]), torch.tensor([0, 3, 3, 6])


class Model(nn.Module):
    def __init__(self, mode="mean"):
        super().__init__()
        self.bag = nn.EmbeddingBag(10, 16, mode=mode, padding_idx=2, include_last_offset=True)
        self.more = nn.Sequential(nn.Embedding(10, 16, padding_idx=0), nn.Linear(16, 16))

    def forward(self, ids, offsets):
        return self.bag(ids, offsets) + self.more(ids).sum(0)


def shared_model(same_parameter=True):
    weight = torch.randn(10, 16)
    first, second = nn.Embedding.from_pretrained(weight), nn.EmbeddingBag.from_pretrained(weight)
    if same_parameter:
        second.weight = first.weight
    return nn.ModuleList([first, second])


def tied_model():
    model = nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 10, bias=False))
    model[1].weight = model[0].weight
    return model


def quantized_module(bag=True, bits=8):
    if bag:
        module = nn.EmbeddingBag(10, 12, mode="sum", include_last_offset=True)
    else:
        module = nn.Embedding(10, 12)
    name = "float_qparams_weight_only_qconfig" + ("_4bit" if bits == 4 else "")
    module.qconfig = getattr(quantization, name)
    return (quantized.EmbeddingBag if bag else quantized.Embedding).from_float(module)


def fbgemm_module(pooling="sum", remapping=None, output="fp16"):
    rng = np.random.default_rng(int(torch.randint(1 << 30, ())))
    tables = [make_table(rng, fmt, 20, "tbe", 10) for fmt in ["int4", "int8", "fp16"]]
    maps = [torch.randint(-1, 10, (10,), dtype=torch.int32) for _ in tables]
    return make_tbe(
        tables,
        pooling,
        output,
        row_alignment=16,
        use_array_for_index_remapping=remapping != "hash",
        index_remapping=remapping and maps,
    )


def quantized_collection(collection, dtype):
    if dtype is None:
        return collection
    kind = type(collection)
    mapping = {kind: getattr(torchrec.quant.embedding_modules, kind.__name__)}
    return quantize_embeddings(nn.Sequential(collection), dtype, True, [kind], mapping)[0]


_TABLES = {"t0": ["a", "b"], "t1": ["b", "c"], "t2": ["d"]}


def bag_collection(weighted=False, dtype=None):
    configs = [
        torchrec.EmbeddingBagConfig(10, 16, name=name, feature_names=list(keys))
        for name, keys in _TABLES.items()
    ]
    if not weighted:
        configs[1].pooling = torchrec.PoolingType.MEAN
    return quantized_collection(torchrec.EmbeddingBagCollection(configs, weighted), dtype)


def sequence_collection(need_indices=False, dtype=None):
    configs = [
        torchrec.EmbeddingConfig(10, 16, name=name, feature_names=list(keys))
        for name, keys in _TABLES.items()
    ]
    collection = torchrec.EmbeddingCollection(configs, need_indices=need_indices)
    return quantized_collection(collection, dtype)


def make_features(keys="dxcba", batch=6):
    lengths = torch.randint(0, 5, (len(keys) * batch,))
    count = int(lengths.sum())
    return torchrec.KeyedJaggedTensor(
        list(keys), torch.randint(0, 10, (count,)), torch.rand(count), lengths
    )


def outputs_of(result):
    """A module's result as something that torch.testing can compare."""
    if isinstance(result, torchrec.KeyedTensor):
        return {(at, key): part for at, (key, part) in enumerate(result.to_dict().items())}
    if isinstance(result, dict):
        return {
            (at, key): (rows.values(), rows.lengths(), rows.weights_or_none())
            for at, (key, rows) in enumerate(result.items())
        }
    return result


def assert_same(ours, theirs, **options):
    torch.testing.assert_close(outputs_of(ours), outputs_of(theirs), **options)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def opened(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def loss_of(result):
    """A sum in which every value has a factor of its own."""
    if isinstance(result, dict):
        return sum(loss_of(rows.values()) for rows in result.values())
    values = result.values() if isinstance(result, torchrec.KeyedTensor) else result
    return (values * torch.arange(values.numel()).view(values.shape).cos().to(values.dtype)).sum()


def gradients_of(module, *inputs):
    """The result, and dense gradients for each parameter and input that asks for one."""
    given = [x.weights() if isinstance(x, torchrec.KeyedJaggedTensor) else x for x in inputs]
    leaves = [x for x in (*module.parameters(), *given) if x is not None and x.requires_grad]
    result = module(*inputs)
    found = torch.autograd.grad(loss_of(result), leaves)
    return outputs_of(result), [each.to_dense() for each in found]
