"""Builds the stand-in for each kind of module, and says what it cannot take over."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _peers
from ._batched import ManyTables, TableBatchedEmbeddingBags
from ._fused import group_of, share_state
from ._interaction import InteractionArch
from ._lookups import Plan
from ._modules import Embedding, EmbeddingBag, QuantizedEmbedding, QuantizedEmbeddingBag
from ._rows import StoredRows

# By name, since a model can only hold classes whose packages are imported already. Subclasses
# come before their bases.
_TBE = "fbgemm_gpu.split_table_batched_embeddings_ops_"
_TABLES, _COLLECTIONS = "EmbeddingBag Embedding", "EmbeddingBagCollection EmbeddingCollection"
_KINDS = [
    (__package__, f"QuantizedEmbeddingBag QuantizedEmbedding {_TABLES}", "table"),
    ("torch.nn", _TABLES, "table"),
    ("torch.ao.nn.quantized", _TABLES, "torch.ao"),
    (_TBE + "inference", "IntNBitTableBatchedEmbeddingBagsCodegen", "fbgemm"),
    (_TBE + "training", "SplitTableBatchedEmbeddingBagsCodegen", "fbgemm training"),
    ("torchrec.modules.embedding_modules", _COLLECTIONS, "collection"),
    ("torchrec.quant.embedding_modules", _COLLECTIONS, "quantized collection"),
    ("torchrec.modules.fused_embedding_modules", "FusedEmbeddingBagCollection", "fused collection"),
    ("torchrec.distributed.types", "ShardedModule", "sharded"),
    ("torchrec.models.dlrm", "InteractionArch", "interaction"),
]
_OTHER_HOOKS = (
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
Warn = Callable[[str], None]


def kind_of(module: torch.nn.Module) -> tuple[str | None, Any]:
    """Which kind of embedding module this is, if any, and the class that makes it so."""
    if isinstance(module, ManyTables):
        return "converted collection", type(module)
    for package, names, kind in _KINDS:
        for name in names.split():
            if isinstance(module, base := getattr(sys.modules.get(package), name, ())):
                return kind, base
    return None, None


def members_of(collection: Any) -> Any:
    """The ModuleDict of a collection's tables."""
    return collection.embedding_bags if _pools(collection) else collection.embeddings


def _pools(collection: Any) -> bool:
    return hasattr(collection, "embedding_bags")


def check_replaceable(module: Any, base: Any, warn: Warn) -> None:
    if type(module).forward is not base.forward or "forward" in vars(module):
        raise ValueError(f"{type(module).__name__} has a forward of its own")
    if type(module).__call__ is not base.__call__:
        raise ValueError(f"{type(module).__name__} has a __call__ of its own")
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        raise ValueError("it has forward hooks, which would be lost")
    if getattr(module, "max_norm", None) is not None:
        raise ValueError("max_norm rewrites the table during lookups; clip the rows beforehand")
    if any(getattr(module, hooks) for hooks in _OTHER_HOOKS):
        warn("loses its state-dict and backward hooks; register them again")
    added = {name for cls in type(module).__mro__ if cls not in base.__mro__ for name in vars(cls)}
    if torch.nn.utils.parametrize.is_parametrized(module):
        warn("loses its parametrizations, and keeps the weight that they give at present")
    elif lost := sorted(name for name in added if not name.startswith("__")):
        warn(f"loses what {type(module).__name__} adds to its class: {', '.join(lost)}")


def take_over(new: Any, old: Any, without: Iterable[str] = ()) -> Any:
    """Gives `new` whatever a user or a library has attached to `old`."""
    # A qconfig has served its purpose, and often cannot be pickled.
    left = {"weight", "parametrizations", "qconfig", "_compiled_call_impl", *without}
    left.update(vars(old).get("_verbatim", ()))
    for store in "__dict__", "_parameters", "_buffers", "_modules":
        for name, value in getattr(old, store).items():
            if name not in left:
                getattr(new, store).setdefault(name, value)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set - left
    return new


def from_float(module: Any, rows: Any) -> StoredRows:
    """`rows` is the module's own weight, or a Table made from it."""
    asked = module._asked_dtype() if isinstance(module, StoredRows) else None
    dtype = asked or (None if isinstance(rows, torch.Tensor) else module.weight.dtype)
    options = {"padding_idx": module.padding_idx, "dtype": dtype}
    if isinstance(module, torch.nn.Embedding):
        new: Any = Embedding(rows, **options)
    else:
        closed = module.include_last_offset
        new = EmbeddingBag(rows, mode=module.mode, include_last_offset=closed, **options)
    for name in "norm_type", "scale_grad_by_freq", "sparse":
        setattr(new, name, getattr(module, name))
    return take_over(new, module)  # type: ignore[no-any-return]


def from_interaction(module: Any, base: Any) -> torch.nn.Module | None:
    """None if anything would be lost: it holds no table, so it may as well stay."""
    hooks = "_forward_hooks", "_forward_pre_hooks", *_OTHER_HOOKS
    has_hooks = any(getattr(module, name) for name in hooks)
    if has_hooks or type(module) is not base or "forward" in vars(module):
        return None
    return take_over(InteractionArch(module), module)  # type: ignore[no-any-return]


def from_torch_ao(module: Any, warn: Warn) -> StoredRows:
    table = _peers.table_of_quantized_weight(module.weight())
    if not hasattr(module, "mode"):
        return QuantizedEmbedding(table)
    if module.mode != "sum":
        warn(
            f"gives other results: torch's quantised EmbeddingBag sums although its mode is "
            f"{module.mode!r}, and pyembed honours the mode. Set mode to 'sum' to keep them"
        )
    closed = module.include_last_offset
    new = QuantizedEmbeddingBag(table, mode=module.mode, include_last_offset=closed)
    new.pruned_weights = module.pruned_weights
    return new


def from_fbgemm(module: Any) -> TableBatchedEmbeddingBags:
    features = list(module.feature_table_map)
    return TableBatchedEmbeddingBags(
        _peers.tables_of_tbe(module),
        _peers.remappings_of_tbe(module),
        [spec[0] for spec in module.embedding_specs],
        feature_tables=features,
        pooling=[_peers.pooling_of_tbe(module)] * len(features),
        **_peers.settings_of_tbe(module),
    )


def _collection(
    module: Any, tables: dict[str, Any], configs: list[Any], names: list[str], **settings: Any
) -> torch.nn.Module:
    """`configs` and `names` are in the order of the result."""
    from ._torchrec import EmbeddingBagCollection, EmbeddingCollection, FusedEmbeddingBagCollection

    order = list(tables)
    features = [(config.name, key) for config in configs for key in config.feature_names]
    plan = Plan(
        order,
        [order.index(table) for table, _ in features],
        [getattr(tables[table], "mode", "none") for table, _ in features],
        keys=[key for _, key in features],
        **settings,
    )
    if _pools(module):
        configs, weighted = module.embedding_bag_configs(), module.is_weighted()
        is_fused = kind_of(module)[0] == "fused collection"
        kind = FusedEmbeddingBagCollection if is_fused else EmbeddingBagCollection
        return kind(tables, plan, configs, names, weighted=weighted)
    return EmbeddingCollection(
        tables, plan, module.embedding_configs(), names, module.need_indices()
    )


def can_join(collection: Any, tables: dict[str, Any]) -> bool:
    """Whether one lookup in `tables` gives what the float collection gets from each in turn."""
    if any("store" in table._modules for table in tables.values()):
        return False
    if not _pools(collection):
        return bool(tables) and all(type(table) is Embedding for table in tables.values())
    return bool(tables) and all(
        type(table) is EmbeddingBag and table.padding_idx is None and table.include_last_offset
        for table in tables.values()
    )


def from_collection(module: Any, tables: dict[str, Any]) -> torch.nn.Module:
    if _pools(module):
        configs, names = module.embedding_bag_configs(), module._embedding_names
    else:
        configs = module.embedding_configs()
        names = [name for group in module.embedding_names_by_table() for name in group]
    return take_over(_collection(module, tables, configs, names), module)  # type: ignore[no-any-return]


def from_quantized_collection(module: Any) -> torch.nn.Module:
    configs = [config for group in module._key_to_tables.values() for config in group]
    if any(getattr(config, "use_virtual_table", False) for config in configs):
        raise ValueError("use_virtual_table keeps its rows in a store that pyembed cannot read")
    stored = [table for tbe in module._emb_modules for table in _peers.tables_of_tbe(tbe)]
    pairs, tables = zip(configs, stored, strict=True), dict[str, Any]()
    if _pools(module):
        names = module._embedding_names
        for config, table in pairs:
            mode = config.pooling.name.lower()
            tables[config.name] = EmbeddingBag(table, mode=mode, include_last_offset=True)
    else:
        names = [n for group in module._embedding_names_by_batched_tables.values() for n in group]
        tables = {config.name: Embedding(table) for config, table in pairs}
    settings = _peers.settings_of_tbe(module._emb_modules[0])
    return _collection(module, tables, configs, names, **settings)


def from_fused_collection(module: Any) -> Any:
    """It has one of FBGEMM's modules for each kind of pooling, and their results in that order."""
    tables: dict[str, Any] = {}
    configs, groups = [], []
    for own, lookups in zip(module._key_to_tables.values(), module._emb_modules, strict=True):
        inner, names = lookups._emb_module, [config.name for config in own]
        groups.append(group_of(inner, names))
        for name, rows in zip(names, inner.split_embedding_weights(), strict=True):
            weight = module.embedding_bags[name].weight
            if weight.data_ptr() != rows.data_ptr():  # in a copy, the lookups no longer read it
                weight = torch.nn.Parameter(rows, weight.requires_grad)
            mode = _peers.pooling_of_tbe(inner)
            tables[name] = EmbeddingBag(weight, mode=mode, include_last_offset=True)
            # TorchRec has these in the state dict of `fused_optimizer()`.
            tables[name]._non_persistent_buffers_set |= {"optimizer_sum", "optimizer_step"}
        share_state([tables[name] for name in names], inner)
        configs += own
    settings = _peers.settings_of_tbe(inner)
    new: Any = _collection(module, tables, configs, module._embedding_names, **settings)
    new._groups, new._widths = groups, module._length_per_key
    return take_over(new, module, ["_emb_modules", "_key_to_tables"])
