"""Swaps a model's embedding modules for pyembed's."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._args.arrays import as_choice
from .._ops.quantize import METHODS, quantize
from .._table.formats import FORMATS
from . import _peers
from ._batched import EmbeddingBagCollection, TableBatchedEmbeddingBags
from ._modules import Embedding, EmbeddingBag

# Gives what a module should hold in place of a float weight.
_Store = Callable[[torch.Tensor], Any]


def _from_float(module: Any, store: _Store) -> torch.nn.Module:
    if module.max_norm is not None:
        raise ValueError("max_norm rewrites the table during lookups; clip the rows beforehand")
    weight, dtype = store(module.weight), module.weight.dtype
    if isinstance(module, torch.nn.Embedding):
        return Embedding(weight, padding_idx=module.padding_idx, dtype=dtype)
    return EmbeddingBag(
        weight,
        mode=module.mode,
        include_last_offset=module.include_last_offset,
        padding_idx=module.padding_idx,
        dtype=dtype,
    )


def _from_quantized(module: Any, _: _Store) -> torch.nn.Module:
    table = _peers.table_of_quantized_module(module)
    if not hasattr(module, "mode"):
        return Embedding(table)
    if module.mode != "sum":
        warnings.warn(
            f"torch's quantised EmbeddingBag sums although its mode is {module.mode!r}; "
            "pyembed honours the mode, so results change. Set mode to 'sum' to keep them.",
            stacklevel=2,
        )
    return EmbeddingBag(table, mode=module.mode, include_last_offset=module.include_last_offset)


def _from_tbe(module: Any, _: _Store) -> torch.nn.Module:
    tables, remappings = _peers.tables_of_tbe(module), _peers.remappings_of_tbe(module)
    return TableBatchedEmbeddingBags(tables, remappings, **_peers.settings_of_tbe(module))


def _collection(
    module: Any, configs: list[Any], tables: list[Any], **settings: Any
) -> torch.nn.Module:
    """`configs` and `tables` are in the order of the output's columns."""
    features = [(config, key) for config in configs for key in config.feature_names]
    return EmbeddingBagCollection(
        {config.name: table for config, table in zip(configs, tables, strict=True)},
        [key for _, key in features],
        module.is_weighted(),
        feature_table_map={
            name: config.name
            for name, (config, _) in zip(module._embedding_names, features, strict=True)
        },
        pooling=[config.pooling.name.lower() for config, _ in features],
        **settings,
    )


def _from_collection(module: Any, store: _Store) -> torch.nn.Module:
    configs = module.embedding_bag_configs()
    weights = [store(module.embedding_bags[config.name].weight) for config in configs]
    return _collection(module, configs, weights)


def _from_quantized_collection(module: Any, _: _Store) -> torch.nn.Module:
    configs = [config for group in module._key_to_tables.values() for config in group]
    if any(getattr(config, "use_virtual_table", False) for config in configs):
        raise ValueError("use_virtual_table keeps its rows in a store that pyembed cannot read")
    tables = [table for tbe in module._emb_modules for table in _peers.tables_of_tbe(tbe)]
    settings = _peers.settings_of_tbe(module._emb_modules[0])
    return _collection(
        module, configs, tables, dtype=settings["dtype"], on_bad_index=settings["on_bad_index"]
    )


# By name, since a model can only hold classes whose packages are imported already.
_CONVERTERS = [
    ("torch.nn", "Embedding", _from_float),
    ("torch.nn", "EmbeddingBag", _from_float),
    ("torch.ao.nn.quantized", "EmbeddingBag", _from_quantized),
    ("torch.ao.nn.quantized", "Embedding", _from_quantized),
    (
        "fbgemm_gpu.split_table_batched_embeddings_ops_inference",
        "IntNBitTableBatchedEmbeddingBagsCodegen",
        _from_tbe,
    ),
    ("torchrec.modules.embedding_modules", "EmbeddingBagCollection", _from_collection),
    ("torchrec.quant.embedding_modules", "EmbeddingBagCollection", _from_quantized_collection),
]


def _replacement(module: torch.nn.Module, store: _Store) -> torch.nn.Module | None:
    for package, name, converter in _CONVERTERS:
        kind: Any = getattr(sys.modules.get(package), name, ())
        if not isinstance(module, kind):
            continue
        if type(module).forward is not kind.forward or "forward" in vars(module):
            raise ValueError(f"{type(module).__name__} has a forward of its own")
        if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
            raise ValueError("it has forward hooks, which would be lost")
        return converter(module, store).train(module.training)
    return None


def convert(
    model: torch.nn.Module, format: str | None = None, *, method: str = "minmax"
) -> torch.nn.Module:
    """Swap the embedding modules in `model` for pyembed's, in place, and return it.

    If `model` is itself such a module, its replacement is returned. If any module is refused,
    none is swapped.

    Args:
        model: It may hold torch's float or quantised embeddings, FBGEMM's table-batched
            inference module, and TorchRec's float or quantised `EmbeddingBagCollection`.
        format: What to quantise float weights to; None shares them as they are. Rows that are
            quantised already keep their bytes.
        method: As in `pyembed.quantize`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    format = None if format is None else as_choice(format, "format", FORMATS)
    as_choice(method, "method", METHODS)
    stored: dict[torch.Tensor, Any] = {}  # so that tied weights and shared modules stay shared
    replaced: dict[torch.nn.Module, torch.nn.Module | None] = {}
    swaps = []

    def store(weight: Any) -> Any:
        if weight not in stored:
            stored[weight] = weight if format is None else quantize(weight, format, method=method)
        return stored[weight]

    def visit(module: torch.nn.Module, path: str) -> torch.nn.Module | None:
        if module not in replaced:
            try:
                replaced[module] = _replacement(module, store)
            except ValueError as error:
                raise ValueError(f"cannot convert {path}: {error}") from None
            for name, child in () if replaced[module] else module._modules.items():
                if child is not None and (new := visit(child, f"{path}.{name}")) is not None:
                    swaps.append((module, name, new))
        return replaced[module]

    root = visit(model, "model")
    for parent, name, new in swaps:
        setattr(parent, name, new)
    return model if root is None else root
