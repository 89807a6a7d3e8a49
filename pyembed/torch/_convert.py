"""Swaps a model's embedding modules for pyembed's."""

import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from .._inputs.arrays import Array, as_choice, as_flag
from .._ops.quantize import quantize
from .._table.formats import FORMATS, METHODS
from .._table.table import Table
from . import _replace, _transformers
from ._patterns import Tree
from ._rows import StoredRows
from ._views import address_of, identity_of

_Formats = str | Mapping[str, str | None] | None
_QUANTIZED = "torch.ao", "fbgemm", "quantized collection"
_LEARNING = "fbgemm training", "fused collection", "sharded"  # they lose nothing by staying
_TABLE_PARAMETER = re.compile(r"(embedding(_bag)?s\.[^.]+\.)?(weight|store|parametrizations)\b")
_OPAQUE = "quantized collection", *_LEARNING


def check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


class _Conversion:
    """Builds every replacement before the model changes, so that a refusal changes nothing."""

    def __init__(
        self, model: Module, format: _Formats, method: str, skip: list[str], trainable: bool | None
    ) -> None:
        self._trainable, self._is_reached = trainable, False
        self._tree, self._format, self._method, self._skip = Tree(model), format, method, skip
        self._tree.check(skip, "skip", self._tree.paths)
        if isinstance(format, Mapping):
            self._tree.check(format, "format", self._tree.tables)
        self._replaced: dict[Any, Any] = {}
        # For the rows that modules share, and each format: the first module to hold them so.
        self._packed: dict[Any, dict[str, StoredRows]] = {}
        self._quantized: dict[Module, Tensor] = {}  # with its floats
        self.warnings: list[str] = []
        self.root = self._visit(model) or model
        asked = format.values() if isinstance(format, Mapping) else [format]
        if any(asked) and not self._is_reached:
            raise ValueError(
                f"format={format!r} reaches no table: the model has none that convert knows, "
                "or each is skipped or spared"
            )
        self._warn_of_ties()
        models = _transformers.models_in(self._tree) if self._quantized else ()
        self._ties = {model: model.get_expanded_tied_weights_keys() for model in models}

    def _name(self, module: Module) -> str:
        return f"model.{self._tree.paths[module][0]}".rstrip(".")

    def _warn(self, module: Module, message: str) -> None:
        self.warnings.append(f"{self._name(module)} {message}")

    def _is_skipped(self, module: Module) -> bool:
        return bool(self._skip) and self._tree.first_match(module, self._skip) is not None

    def _format_of(self, module: Module) -> str | None:
        if isinstance(self._format, Mapping):
            pattern = self._tree.first_match(module, self._format)
            format = None if pattern is None else self._format[pattern]
        else:
            is_spared = self._format and _transformers.is_position_table(module, self._tree)
            format = None if is_spared else self._format
        self._is_reached |= format is not None
        return format

    def _visit(self, module: Module) -> Any:
        if module not in self._replaced:
            new = self._replaced[module] = None if self._is_skipped(module) else self._build(module)
            if new is not None:
                new.train(module.training)
            elif not self._is_skipped(module) and _replace.kind_of(module)[0] not in _OPAQUE:
                for child in module.children():
                    self._visit(child)
        return self._replaced[module]

    def _build(self, module: Any) -> Any:
        """The module's replacement, or None if it stays."""
        kind, base = _replace.kind_of(module)
        if kind == "interaction":
            return _replace.from_interaction(module, base)
        members = _replace.members_of(module) if kind and kind.endswith("collection") else {}
        if not kind or kind.startswith("converted") or any(map(self._is_skipped, members.values())):
            return None
        if kind == "collection":  # outside the handler below, since each table names itself
            tables = {name: self._visit(each) or each for name, each in members.items()}
        formats = {each: self._format_of(each) for each in members.values() or [module]}
        is_asked = any(formats.values())
        if kind in _QUANTIZED or hasattr(module, "packed"):
            self._warn_of_formats(formats)
        is_done = isinstance(module, StoredRows) and (module._row_format or not is_asked)
        if is_done or (kind == "table" and is_parametrized(module) and not is_asked):
            return None
        warn = functools.partial(self._warn, module)
        try:
            _replace.check_replaceable(module, warn)
            if kind == "table":
                return self._from_float(module, module)
            if kind == "collection":
                return _replace.from_collection(module, tables)
            new = _replace.BUILDERS[kind](module)
            for name, holder in list(new._holders().items()) if kind in _LEARNING else ():
                if formats[known_as := members[name] if members else module]:
                    new.embedding_bags[name] = self._from_float(holder, known_as)
            return new
        except ValueError as error:
            if kind in _LEARNING and not is_asked and self._trainable is None:
                warn(f"stays as it is: {error}")
                return None
            path = self._tree.paths[module][0]
            advice = f" (skip=[{path!r}] leaves it as it is)" if path else ""
            raise ValueError(f"cannot convert {self._name(module)}: {error}{advice}") from None

    def _from_float(self, module: Any, known_as: Module) -> Any:
        weight, format = module.weight, self._format_of(known_as)
        if format is None:
            return _replace.from_float(module, weight)
        if self._trainable and weight.requires_grad and isinstance(self._format, str):
            raise ValueError(
                f"a table cannot be trained as {format}; freeze it, or choose its format by pattern"
            )
        self._quantized[known_as] = weight
        holders = self._packed.setdefault(identity_of(weight), {})
        if format in holders:
            new = _replace.from_float(module, holders[format].table)
            new.packed = holders[format].packed
            return new
        table = quantize(weight, format, method=self._method)
        if table.nbytes > weight.nbytes:
            sizes = table.nbytes // len(table), weight.nbytes // len(table)
            self._warn(
                known_as,
                f"would grow: a row takes {sizes[0]} bytes as {format}, against {sizes[1]} as "
                "floats; give it the format None",
            )
        if holders:
            self._warn(
                known_as,
                f"is tied to a table that becomes {next(iter(holders))}, so the tie ends and the "
                "model would grow by a second copy; give both one format",
            )
        holders[format] = _replace.from_float(module, table)
        return holders[format]

    def _warn_of_formats(self, quantized: Mapping[Module, str | None]) -> None:
        for table, format in quantized.items() if isinstance(self._format, Mapping) else ():
            if format and not (isinstance(table, StoredRows) and table.table.format == format):
                self._warn(table, f"is quantised already and keeps its bytes: {format} is ignored")

    def _warn_of_ties(self) -> None:
        staying = {
            address_of(tensor): f"{paths[0]}.{name}".lstrip(".")
            for module, paths in self._tree.paths.items()
            if self._quantized and module not in self._quantized
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and address_of(tensor)
        }
        for module, weight in self._quantized.items():
            if other := staying.pop(address_of(weight), None):
                self._warn(
                    module,
                    f"is tied to {other}, which stays float, so the tie ends and the model would "
                    "grow by the packed rows; give it the format None to keep one copy",
                )

    def commit(self) -> None:
        for old, built in self._replaced.items():
            for name, child in list(old._modules.items()) if built is None else ():
                if self._replaced.get(child) is not None:
                    setattr(old, name, self._replaced[child])
            vars(old).pop("_pyembed", None)  # its notes may view tables that it no longer has
            kind = None if self._is_skipped(old) else _replace.kind_of(old)[0]
            if built is not None and kind == "fused collection":
                built._steer(map(built._handle, built._groups))
            is_ours = kind == "table" or (kind and built is not None)
            if self._trainable is False and is_ours:
                for name, each in (old if built is None else built).named_parameters():
                    if _TABLE_PARAMETER.match(name):
                        each.requires_grad_(False)
        _transformers.adapt(Tree(self.root), self._ties)


def convert(
    model: Module,
    format: _Formats = None,
    *,
    method: str = "auto",
    skip: Iterable[str] = (),
    trainable: bool | None = None,
) -> Module:
    """Swap the embedding modules in `model` for pyembed's, in place, and return it.

    If `model` is itself such a module, its replacement is returned. Warnings, which come before
    anything changes, name what would grow or be lost.

    Args:
        model: It may hold torch's float or quantised embeddings, FBGEMM's table-batched
            modules, TorchRec's float, fused or quantised collections, and converted modules.
        format: What to quantise float tables to. None keeps their Parameters. A mapping gives
            formats by pattern, such as `{"*.user": "int8"}`: the first match wins, and other tables
            stay float. Rows that are already quantised keep their bytes, and modules that shared
            a weight share the new rows.
        method: As for `pyembed.quantize`.
        skip: Patterns for modules to leave as they are, with all that is inside them.
        trainable: By default, a float table learns as it did before. False freezes it, with any
            layer that is tied to it. True refuses a single format that would stop it from learning.

    Raises:
        ValueError: A module cannot be converted, a pattern matches nothing, or `format` reaches no
            table. No module is swapped then.

    Example:
        >>> import torch, pyembed.torch
        >>> bag = pyembed.torch.convert(torch.nn.EmbeddingBag(100, 64), "int8")
        >>> bag.table.format
        'int8'
    """
    check_model(model)
    if isinstance(format, Mapping):
        format = {
            pattern: None if each is None else as_choice(each, f"format[{pattern!r}]", FORMATS)
            for pattern, each in format.items()
        }
    elif format is not None:
        format = as_choice(format, "format", FORMATS)
    as_choice(method, "method", METHODS)
    if not isinstance(skip, Iterable | None):
        raise TypeError(f"skip must be a list of patterns, not {type(skip).__name__}")
    trainable = None if trainable is None else as_flag(trainable, "trainable")
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    conversion = _Conversion(model, format, method, patterns, trainable)
    for message in conversion.warnings:
        warnings.warn(message, stacklevel=2)
    conversion.commit()
    return conversion.root


def tables(model: Module) -> dict[str, Table | Array]:
    """Return views of the converted modules' tables, by path, ready for `pyembed.save`.

    Modules that share a table give one object. If `model` is itself a table, its name is "weight".

    Example:
        >>> import torch, pyembed.torch
        >>> model = torch.nn.ModuleDict({"user": torch.nn.Embedding(100, 64)})
        >>> list(pyembed.torch.tables(pyembed.torch.convert(model, "int8")))
        ['user']
    """
    check_model(model)
    found: dict[str, Table | Array] = {}
    by_tensor: dict[Any, Table | Array] = {}
    for path, module in model.named_modules():
        if isinstance(module, StoredRows):
            place = identity_of(module._rows()), module._row_format
            found[path or "weight"] = by_tensor.setdefault(place, module.table)
    return found
