"""What a model of the transformers library needs beyond swapped modules. It is never imported."""

import re
from collections import defaultdict
from typing import Any

from torch.nn import Module

from ._patterns import Tree
from ._rows import StoredRows

_POSITIONS = re.compile(
    r"position|(^|_)(wpe|pos|rel|relative|distance|row|column|segment|(token|task)_type)(_|$)"
)


def _is_theirs(module: Module, tree: Tree) -> bool:
    classes = {cls for around in tree.ancestors(module) for cls in type(around).__mro__}
    return hasattr(module, "_is_hf_initialized") or any(
        cls.__module__.startswith("transformers.") for cls in classes
    )


def is_position_table(module: Module, tree: Tree) -> bool:
    """Positions, relative positions or token types: few rows, which every token's vector feels."""
    # The items of a ModuleList go by the list's name.
    names = [path.rstrip(".0123456789").rpartition(".")[2] for path in tree.paths[module]]
    return any(map(_POSITIONS.search, names)) and _is_theirs(module, tree)


def ties_of(tree: Tree) -> dict[Any, dict[str, str]]:
    """For each transformers model, the names of its tied tensors and their sources."""
    models: list[Any] = [m for m in tree.paths if hasattr(m, "get_expanded_tied_weights_keys")]
    return {model: model.get_expanded_tied_weights_keys() for model in models}


def _retie(model: Any, former: dict[str, str]) -> None:
    """transformers ties tensors, and saves them once, by a map of their names. Packed rows have
    another name, and are tied only to each other."""
    groups = defaultdict(list)
    for target, source in former.items():
        groups[source].append(target)
    ties, is_changed = {}, False
    for source, targets in groups.items():
        first: dict[Any, str] = {}
        for name in source, *targets:
            path = name.rpartition(".")[0]
            owner, kind = model.get_submodule(path), None
            if isinstance(owner, StoredRows) and owner._row_format:
                name, kind, is_changed = f"{path}.packed", owner._row_format, True
            if first.setdefault(kind, name) != name:
                ties[name] = first[kind]
    if is_changed:
        model._tied_weights_keys = ties


def adapt(tree: Tree, ties: dict[Any, dict[str, str]]) -> None:
    """`tree` is the converted model's, and `ties` are from before."""
    for module in tree.paths:
        if isinstance(module, StoredRows) and _is_theirs(module, tree):
            # from_pretrained fills a table that it does not find with random numbers.
            module._saves_placeholder = bool(module._row_format)
            # Version 1 packed these, and its state dicts must load.
            module._loads_packed = not module._row_format and is_position_table(module, tree)
    for model, former in ties.items():
        _retie(model, former)
    for model in ties:
        if any("_tied_weights_keys" in vars(part) for part in model.modules()):
            model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
