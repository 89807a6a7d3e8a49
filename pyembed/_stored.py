"""Every old name and every upgrade that stored data needs. No other module knows the past.

To move or rename something that pickles name, add a row to `NAMES`. To change what an object's
`__setstate__` takes, add a row to `UPGRADES`, so that the method sees only today's state.
"Version 1" is the release `ae91193`, and "version 2" is `0300b8e`.
`tests/data` has what they wrote.
"""

import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

State = dict[str, Any]

# These import optional packages, so each calls `keep_readable` itself when it is imported.
FRONT_ENDS = "pyembed.torch", "pyembed.distributed"


def _public(module: str, names: str) -> dict[str, str]:
    return {f"pyembed.{module}:{name}": f"pyembed:{name}" for name in names.split()}


@functools.lru_cache(maxsize=64)  # a pickle may name thousands of tables in one file
def _catalog_of(path: str, *version: int) -> Any:
    from ._files.table_file import open_tables

    with open_tables(path) as file:
        return file


def _table_in_file(path: str, name: str, fingerprint: str) -> Any:
    """A table that `load` had mapped was pickled as a reference to its file. It is now read."""
    import hashlib

    status = os.stat(path)
    catalog = _catalog_of(path, status.st_ino, status.st_size, status.st_ctime_ns)
    if entry := catalog.tables.get(stored := catalog.contents.names.get(name, name)):
        with open(path, "rb") as file:
            data, _ = catalog.read(file, stored)
        fields = *entry.format, entry.rows, entry.dim, entry.stored_row_bytes
        text = " ".join([*map(str, fields), hashlib.sha256(data).hexdigest()])
        if hashlib.sha256(text.encode()).hexdigest() == fingerprint:
            return entry.table_of(data)
    raise ValueError(f"{path} has been replaced or damaged since table {name!r} was loaded from it")


def _batch(state: State) -> State:
    return {"on_missing": "prune", "padding_idx": None, **state}  # version 1 had no other


def _sharded_batch(state: State) -> State:
    pruning = {feature.table: "prune" for feature in state["_features"]}
    added: State = {"_stored_as": None, "_remainder": None, "_vocabularies": {}, "_hashed": {}}
    return added | {"_on_missing": pruning} | state


# Where a Parameter keeps the state of version 2's `convert(optimizer=)` for an optimiser to resume.
RESUMED = "_optimizer_state"


def take_optimizer_state(tensors: State, prefix: str = "") -> State:
    """Takes that state out of a state dict or a module's buffers, as attributes for a Parameter."""
    if prefix + "optimizer_step" not in tensors:
        return {}
    keys = {name: f"{prefix}optimizer_{name}" for name in ("sum", "exp_avg", "exp_avg_sq")}
    state = {name: tensors.pop(key).clone() for name, key in keys.items() if key in tensors}
    return {RESUMED: state | {"step": int(tensors.pop(prefix + "optimizer_step"))}}


def _resuming(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a torch optimiser. It takes that state late, since the model may be loaded after it."""

    @functools.wraps(method)
    def resume_first(optimizer: Any, *arguments: Any, **named: Any) -> Any:
        for group in optimizer.param_groups:
            for each in group["params"]:
                if RESUMED in vars(each):
                    optimizer.state[each] = vars(each).pop(RESUMED)
        return method(optimizer, *arguments, **named)

    return resume_first


def unpack_position_table(module: Any, state: State, prefix: str) -> None:
    """Version 1 quantised the position tables of transformers models, which now stay float."""
    packed, row_format = prefix + "packed", prefix + "row_format"
    if vars(module).get("_loads_packed") and packed in state and row_format in state:
        from .torch._views import view_rows

        table = view_rows(state.pop(packed).cpu(), state.pop(row_format).tolist())
        state[prefix + "weight"] = module.weight.new_tensor(table.dequantize())


def ties_by_weight(ties: dict[str, str]) -> dict[str, str]:
    """Of a transformers model. Versions 1 and 2 named the packed rows among them."""
    rename = functools.partial(re.sub, r"\.packed$", ".weight")
    return {rename(target): rename(source) for target, source in ties.items()}


class _FusedOptimizer:
    """Version 2 stepped inside backward, for `convert(optimizer=)` and for FBGEMM's module."""

    def __setstate__(self, state: State) -> None:
        method, tables, options = state["_method"], state["_holders"], dict(state["_options"])
        options = {"lr": options.pop("learning_rate"), **options}
        if "0" in tables:  # FBGEMM's tables go by number. `_torch_tables` collects this.
            vars(tables["0"])["_group"] = {"method": method, **options}
        elif tables:
            given = "".join(f", {name}={value!r}" for name, value in options.items())
            warnings.warn(
                f"{next(iter(tables))} no longer steps inside backward. To train it, use "
                f"pyembed.torch.Optimizer(its parameters, {method!r}{given}), which resumes "
                "its state",
                stacklevel=2,
            )


def _torch_table(state: State) -> State:
    if "_verbatim" in state:
        return state
    buffers, names = state["_buffers"], ("packed", "row_format", "index_remapping")
    kept = {name: buffers.pop(name) for name in names if name in buffers}
    if state.get("_saves_placeholder"):  # its transformers model ties `packed`, as a buffer
        buffers["packed"] = kept["packed"]
        state["_non_persistent_buffers_set"].add("packed")
    if resumed := take_optimizer_state(buffers):
        vars(state["_parameters"]["weight"]).update(resumed)
    for name in "_view", "_rows_name", "_is_trainable", "fused_optimizer":
        state.pop(name, None)
    settings = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
    return {**settings, **state, **kept, "_verbatim": tuple(kept)}


def _first_plan(state: State, tables: State) -> State:
    """Version 1 saved the arguments of a TableBatch in place of a plan, and no configs."""
    import json

    settings, names, keys = state.pop("_settings"), list(tables), state.get("_inputs", [])
    features, pooling = settings["feature_table_map"], settings["pooling"]
    numbers = list(map(names.index, features.values())) if isinstance(features, dict) else features
    pooling = [pooling] * len(numbers) if isinstance(pooling, str) else pooling
    plan = {
        "tables": names,
        "feature_tables": numbers,
        "pooling": pooling,
        "keys": keys,
        **{name: settings[name] for name in ("dtype", "on_bad_index") if name in settings},
        "prunes": "on_bad_index" in settings,
        "remapped": [n for n, name in enumerate(names) if hasattr(tables[name], "index_remapping")],
    }
    if not keys:
        return {"_plan": json.dumps(plan), "_names": [""] * len(names)}
    import torchrec

    configs = []
    for number, (name, table) in enumerate(tables.items()):
        own = [at for at, each in enumerate(numbers) if each == number]
        configs.append(torchrec.EmbeddingBagConfig(table.num_embeddings, table.embedding_dim, name))
        configs[-1].feature_names = [keys[at] for at in own]
        configs[-1].pooling = torchrec.PoolingType[pooling[own[0]].upper()]
    return {
        "_plan": json.dumps(plan),
        "_feature_tables": numbers,
        "_embedding_bag_configs": configs,
        "_feature_names": [config.feature_names for config in configs],
    }


def _torch_tables(state: State) -> State:
    tables = getattr(state["_modules"].get("embedding_bags"), "_modules", {})
    if "_settings" in state:
        state |= _first_plan(state, tables)
    if "_decays" in state:  # FBGEMM's training module
        import torch

        old, count = vars(tables["0"]).pop("_group"), torch.tensor(0)
        mode = {"l2": "L2", "decoupled": "DECOUPLE"}[old.pop("weight_decay_mode")]
        old |= {"tables": list(tables), "decay": mode if state.pop("_decays") else "NONE"}
        limit, old["method"] = old["max_gradient"], f"EXACT_{old['method'].upper()}"
        clipping = {"gradient_clipping": limit is not None, "max_gradient": limit or 0.0}
        state["_groups"] = [old | clipping]
        for table in tables.values():
            resumed = vars(table._rows()).pop(RESUMED, {"step": count})
            count.fill_(resumed.pop("step"))
            table._keep(**{f"optimizer_{name}": each for name, each in resumed.items()})
            table._keep(optimizer_step=count)
    if "_names" in state:  # FBGEMM's inference module
        import json

        state.setdefault("feature_table_map", json.loads(state["_plan"])["feature_tables"])
    if "_weighted" in state:
        state["_is_weighted"] = state.pop("_weighted")
    gone = "_is_trainable", "_modes", "_cached", "_starts"
    return {name: value for name, value in state.items() if name not in gone}


# From "module:name" as a pickle has it to where that is now.
NAMES = {
    # Version 1
    **_public("_bag", "embedding embedding_bag"),
    **_public("_batched", "TableBatch"),
    **_public("_dispatch", "available_isas get_isa use_isa"),
    **_public("_files", "load save"),
    **_public("_gather", "gather index_select"),
    **_public("_info", "show_runtime"),
    **_public("_jagged", "jagged_to_padded lengths_to_offsets padded_to_jagged permute_features"),
    **_public("_quantize", "quantize"),
    **_public("_reorder", "cat_reorder_batched_ad_indices reorder_batched_ad_indices"),
    **_public("_reorder", "reorder_batched_ad_lengths reorder_batched_sequence_embeddings"),
    **_public("_reorder", "reorder_requests"),
    **_public("_table", "Table"),
    **_public("_threads", "get_num_threads set_num_threads"),
    "pyembed._features:Feature": "pyembed._batched.features:Feature",
    "pyembed._files:_map_again": "pyembed._stored:_table_in_file",
    "pyembed._kernels.bag:IdMap": "pyembed._store.id_map:IdMap",
    "pyembed._placement:Split": "pyembed.distributed._placement:Split",
    "pyembed._table:_unpickle": "pyembed:Table._restore",
    "pyembed.torch._batched:EmbeddingBagCollection": "pyembed.torch:EmbeddingBagCollection",
    # Version 2
    "pyembed.torch:FusedOptimizer": "pyembed._stored:_FusedOptimizer",
    "pyembed:load._map_again": "pyembed._stored:_table_in_file",
    "pyembed._kernels.arrays:ResultTooLarge": "pyembed._kernels.buffers:ResultTooLarge",
    "pyembed._kernels.vocabulary:RepeatedKey": "pyembed._store.key_index:RepeatedKey",
}

# For a class, a function from a state of any version, today's included, to today's.
UPGRADES: dict[str, Callable[[Any], Any]] = {
    "pyembed:TableBatch": _batch,
    "pyembed.distributed:ShardedTableBatch": _sharded_batch,
    "pyembed.torch._rows:StoredRows": _torch_table,
    "pyembed.torch._batched:ManyTables": _torch_tables,
}

# For a class, its methods that must first take in what an earlier version has left, and how.
WRAPPERS = {"pyembed.torch:Optimizer": ("_step state_dict load_state_dict __getstate__", _resuming)}


def _find(path: str) -> Any:
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _answer_for_old_names(name: str) -> None:
    """Makes the module if it is gone. A new place is imported only when it is asked for."""
    parent = importlib.import_module(name.rpartition(".")[0] or name)
    if name not in sys.modules and not PathFinder.find_spec(name, parent.__path__):
        sys.modules[name] = ModuleType(name)
    module = importlib.import_module(name)
    own = vars(module).get("__getattr__")

    def look_up(attribute: str) -> Any:
        if new := NAMES.get(f"{name}:{attribute}"):
            return _find(new)
        if own:
            return own(attribute)
        raise AttributeError(f"module {name!r} has no attribute {attribute!r}")

    vars(module)["__getattr__"] = look_up


def _upgrade_states(kind: Any, upgrade: Callable[[Any], Any]) -> None:
    restore = getattr(kind, "__setstate__", lambda self, state: self.__dict__.update(state))
    kind.__setstate__ = lambda self, state: restore(self, upgrade(state))


def keep_readable(package: str) -> None:
    """Applies the rows of one of `FRONT_ENDS` or, for "pyembed", all the others."""

    def is_ours(path: str) -> bool:
        return next(filter(path.startswith, FRONT_ENDS), "pyembed") == package

    old_names = (path.split(":") for path in NAMES if is_ours(path))
    for module in {module for module, name in old_names if "." not in name}:
        _answer_for_old_names(module)
    for path in filter(is_ours, UPGRADES):
        _upgrade_states(_find(path), UPGRADES[path])
    for path in filter(is_ours, WRAPPERS):
        kind, (names, wrap) = _find(path), WRAPPERS[path]
        for name in names.split():
            setattr(kind, name, wrap(getattr(kind, name)))


def keep_members(owner: Any) -> None:
    """Applies the rows that name a member of this function or class."""
    prefix = f"{owner.__module__}:{owner.__qualname__}."
    for old in NAMES:
        if old.startswith(prefix):
            setattr(owner, old.removeprefix(prefix), _find(NAMES[old]))
