"""What a model of the transformers library needs beyond swapped modules. It is never imported."""

import re
from collections import defaultdict
from typing import Any

from torch.nn import Module

from .. import _stored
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


def models_in(tree: Tree) -> list[Any]:
    return [each for each in tree.paths if hasattr(each, "get_expanded_tied_weights_keys")]


def _retie(model: Any, former: dict[str, str]) -> None:
    """transformers ties tensors by a map of their names, which must leave out packed rows."""
    groups = defaultdict(list)
    for target, source in former.items():
        groups[source].append(target)
    floats, packed = dict[str, str](), dict[str, str]()
    for source, targets in groups.items():
        first: dict[Any, str] = {}
        for name in source, *targets:
            kind = getattr(model.get_submodule(name.rpartition(".")[0]), "_row_format", ())
            if first.setdefault(kind, name) != name:
                (packed if kind else floats)[name] = first[kind]
    if floats != former:
        model._tied_weights_keys = floats
        model._packed_ties = vars(model).get("_packed_ties", {}) | packed


def _expand_ties(models: list[Any]) -> None:
    for model in models:
        if any("_tied_weights_keys" in vars(part) for part in model.modules()):
            model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def adapt(tree: Tree, ties: dict[Any, dict[str, str]]) -> None:
    """`tree` is the converted model's, and `ties` has each model's tied names from before."""
    for module in tree.paths:
        if isinstance(module, StoredRows) and _is_theirs(module, tree):
            # from_pretrained fills a table that it does not find with random numbers.
            module._saves_placeholder = bool(module._row_format)
            is_spared = not module._row_format and is_position_table(module, tree)
            vars(module)["_loads_packed"] = is_spared  # see `_stored.unpack_position_table`
    for model, former in ties.items():
        _retie(model, former)
        first: dict[int, str] = {}  # packed rows that modules share are saved once
        for path, part in model.named_modules(remove_duplicate=False):
            if "packed" in vars(part) and first.setdefault(id(part.packed), path) != path:
                ignored = model._keys_to_ignore_on_save or ()
                model._keys_to_ignore_on_save = {*ignored, f"{path}.packed"}
    _expand_ties(list(ties))


def restore_ties(tree: Tree) -> None:
    for model in (models := models_in(tree)):
        if isinstance(ties := vars(model).get("_tied_weights_keys"), dict):
            packed = vars(model).pop("_packed_ties", {})
            model._tied_weights_keys = _stored.ties_by_weight(ties) | packed
    _expand_ties(models)
