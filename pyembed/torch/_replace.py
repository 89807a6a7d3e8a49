"""Builds the stand-in for each kind of module, and says what it cannot take over."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _peers
from ._batched import ManyTables, TableBatchedEmbeddingBags
from ._fused import SplitTableBatchedEmbeddingBags, group_of, share_state
from ._interaction import InteractionArch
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
_SETTINGS = "norm_type", "scale_grad_by_freq", "sparse", "pruned_weights"
_OTHER_HOOKS = (
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def kind_of(module: torch.nn.Module) -> tuple[str | None, Any]:
    """Which kind of embedding module this is, if any, and the class that makes it so."""
    if isinstance(module, ManyTables):
        return "converted collection", type(module)
    for package, names, kind in _KINDS:
        for name in names.split():
            if isinstance(module, base := getattr(sys.modules.get(package), name, ())):
                return kind, base
    return None, type(module)


def members_of(collection: Any) -> Any:
    """The ModuleDict of a collection's tables."""
    return collection._modules.get("embedding_bags", collection._modules.get("embeddings"))


def check_replaceable(module: Any, warn: Callable[[str], None]) -> None:
    kind, base = kind_of(module)
    if kind == "sharded":
        raise ValueError("its tables are sharded by TorchRec")
    for name in "forward", "__call__":
        if getattr(type(module), name) is not getattr(base, name) or name in vars(module):
            raise ValueError(f"{type(module).__name__} has a {name} of its own")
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
    if kind == "torch.ao" and getattr(module, "mode", "sum") != "sum":
        warn(
            f"gives other results: torch's quantised EmbeddingBag sums although its mode is "
            f"{module.mode!r}, and pyembed honours the mode. Set mode to 'sum' to keep them"
        )


def take_over(new: Any, old: Any, without: Iterable[str] = ()) -> Any:
    """Gives `new` whatever a user or a library has attached to `old`."""
    # A qconfig has served its purpose, and often cannot be pickled.
    left = {"weight", "parametrizations", "qconfig", "_compiled_call_impl", "_pyembed", *without}
    left.update(vars(old).get("_verbatim", ()))
    for store in "__dict__", "_parameters", "_buffers", "_modules":
        for name, value in getattr(old, store).items():
            if name not in left:
                getattr(new, store).setdefault(name, value)
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set - left
    return new


def made_like(old: Any, kind: Any, *arguments: Any, **named: Any) -> Any:
    """A module of one table, with the settings of another. Its class checks how it pools."""
    pooling = ("mode", "include_last_offset") if kind.__name__.endswith("Bag") else ()
    new = kind(*arguments, **named, **{name: getattr(old, name) for name in pooling})
    vars(new).update({name: getattr(old, name) for name in _SETTINGS if hasattr(old, name)})
    return new


def from_float(module: Any, rows: Any) -> Any:
    """`rows` is the module's own weight, or a Table made from it."""
    asked = module._asked_dtype() if isinstance(module, StoredRows) else None
    dtype = asked or (None if isinstance(rows, torch.Tensor) else module.weight.dtype)
    kind = Embedding if isinstance(module, torch.nn.Embedding) else EmbeddingBag
    new = made_like(module, kind, rows, padding_idx=module.padding_idx, dtype=dtype)
    return take_over(new, module)


def from_interaction(module: Any, base: Any) -> torch.nn.Module | None:
    """None if anything would be lost: it holds no table, so it may as well stay."""
    hooks = "_forward_hooks", "_forward_pre_hooks", *_OTHER_HOOKS
    has_hooks = any(getattr(module, name) for name in hooks)
    if has_hooks or type(module) is not base or "forward" in vars(module):
        return None
    return take_over(InteractionArch(module), module)  # type: ignore[no-any-return]


def from_torch_ao(module: Any) -> Any:
    kind = QuantizedEmbeddingBag if hasattr(module, "mode") else QuantizedEmbedding
    return made_like(module, kind, _peers.table_of_quantized_weight(module.weight()))


def _collection(module: Any, *arguments: Any) -> Any:
    from . import _torchrec  # each stand-in has the name of its original

    return getattr(_torchrec, kind_of(module)[1].__name__)(module, *arguments)


def from_collection(module: Any, tables: dict[str, Any]) -> Any:
    """None unless one lookup in `tables` gives what the float collection gets from each in turn."""
    for table in tables.values():
        is_bag = type(table) is EmbeddingBag and table.include_last_offset
        is_plain_bag = is_bag and table.padding_idx is None
        fits = is_plain_bag if hasattr(module, "embedding_bags") else type(table) is Embedding
        if not fits or "store" in table._modules:
            return None
    return take_over(_collection(module, tables), module) if tables else None


def _table_for(config: Any, rows: Any) -> StoredRows:
    if not hasattr(config, "pooling"):
        return Embedding(rows)
    return EmbeddingBag(rows, mode=config.pooling.name.lower(), include_last_offset=True)


def from_quantized_collection(module: Any) -> Any:
    configs = [config for group in module._key_to_tables.values() for config in group]
    if any(getattr(config, "use_virtual_table", False) for config in configs):
        raise ValueError("use_virtual_table keeps its rows in a store that pyembed cannot read")
    stored = [table for tbe in module._emb_modules for table in _peers.tables_of_tbe(tbe)]
    tables = {each.name: _table_for(each, rows) for each, rows in zip(configs, stored, strict=True)}
    return _collection(module, tables, _peers.plan_of_tbe(module._emb_modules[0]))


def from_fused_collection(module: Any) -> Any:
    """It has one of FBGEMM's modules for each kind of pooling, and their results in that order."""
    tables, groups = dict[str, Any](), []
    for configs, lookups in zip(module._key_to_tables.values(), module._emb_modules, strict=True):
        inner, names = lookups._emb_module, [config.name for config in configs]
        groups.append(group_of(inner, names))
        for config, rows in zip(configs, inner.split_embedding_weights(), strict=True):
            weight = module.embedding_bags[config.name].weight
            if weight.data_ptr() != rows.data_ptr():  # in a copy, the lookups no longer read it
                weight = torch.nn.Parameter(rows, weight.requires_grad)
            table = tables[config.name] = _table_for(config, weight)
            # TorchRec has these in the state dict of `fused_optimizer()`.
            table._non_persistent_buffers_set |= {"optimizer_sum", "optimizer_step"}
        share_state([tables[name] for name in names], inner)
    new = _collection(module, tables, _peers.plan_of_tbe(inner))
    new._groups, new._widths = groups, module._length_per_key
    return take_over(new, module, ["_emb_modules", "_key_to_tables"])


# For the kinds whose stand-ins need only the original.
BUILDERS: dict[str, Callable[[Any], Any]] = {
    "torch.ao": from_torch_ao,
    "fbgemm": TableBatchedEmbeddingBags,
    "fbgemm training": SplitTableBatchedEmbeddingBags,
    "quantized collection": from_quantized_collection,
    "fused collection": from_fused_collection,
}
