"""Swaps a model's embedding modules for pyembed's."""

import functools
import inspect
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._inputs.arrays import Array, as_choice, as_flag
from .._ops.quantize import METHODS, quantize
from .._table.formats import FORMATS
from .._table.table import Table
from .._training.optimizer import Optimizer
from .._training.settings import STATE_NAMES
from . import _losses, _replace, _transformers
from ._batched import ManyTables
from ._fbgemm_training import SplitTableBatchedEmbeddingBags
from ._patterns import Tree
from ._rows import StoredRows
from ._trainers import Trainers
from ._views import address_of, identity_of

_Formats = str | Mapping[str, str | None] | None


def _check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


class _Conversion:
    """Builds every replacement before the model changes, so that a refusal changes nothing."""

    def __init__(
        self, model: Module, format: _Formats, method: str, skip: list[str], trains: bool
    ) -> None:
        self._model, self._trains = model, trains
        self._tree, self._format, self._method, self._skip = Tree(model), format, method, skip
        self._tree.check(skip, "skip", self._tree.paths)
        if isinstance(format, Mapping):
            self._tree.check(format, "format", self._tree.tables)
        self._replaced: dict[Module, Module | None] = {}
        # For the rows that modules share, and each format: the first module to hold them so.
        self._packed: dict[Any, dict[str, StoredRows]] = {}
        self._quantized: dict[Module, Tensor] = {}  # with its floats
        self._swaps: list[tuple[Module, str, Module]] = []
        self.warnings: list[str] = []
        self.root = self._visit(model) or model
        self._warn_of_ties()
        self._ties = _transformers.ties_of(self._tree) if self._quantized else {}

    def _name(self, module: Module) -> str:
        return f"model.{self._tree.paths[module][0]}".rstrip(".")

    def _warn(self, module: Module, message: str) -> None:
        self.warnings.append(f"{self._name(module)} {message}")

    def _is_skipped(self, module: Module) -> bool:
        return bool(self._skip) and self._tree.first_match(module, self._skip) is not None

    def _format_of(self, module: Module) -> str | None:
        if isinstance(self._format, Mapping):
            pattern = self._tree.first_match(module, self._format)
            return None if pattern is None else self._format[pattern]
        is_spared = self._format and _transformers.is_position_table(module, self._tree)
        return None if is_spared else self._format

    def _visit(self, module: Module) -> Module | None:
        if module not in self._replaced:
            new = self._replaced[module] = None if self._is_skipped(module) else self._build(module)
            if new is not None:
                new.train(module.training)
            elif (
                not self._is_skipped(module)
                and _replace.kind_of(module)[0] != "quantized collection"
            ):
                for name, child in module._modules.items():
                    if child is not None and (new_child := self._visit(child)) is not None:
                        self._swaps.append((module, name, new_child))
        return self._replaced[module]

    def _build(self, module: Any) -> Module | None:
        """The module's replacement, or None if it stays."""
        kind, base = _replace.kind_of(module)
        members = _replace.members_of(module) if kind and kind.endswith("collection") else {}
        if kind == "fbgemm training" and not self._trains:
            return None
        if kind in (None, "converted collection") or any(map(self._is_skipped, members.values())):
            return None
        is_packed = kind != "table" or hasattr(module, "packed")
        if is_packed and kind not in ("collection", "fbgemm training"):
            self._warn_of_formats(members.values() or [module])
        if isinstance(module, StoredRows) and (is_packed or self._format_of(module) is None):
            return None
        # Outside the handler below, since each table names itself in its errors.
        tables = (
            {n: self._visit(m) or m for n, m in members.items()} if kind == "collection" else {}
        )
        warn = functools.partial(self._warn, module)
        try:
            _replace.check_replaceable(module, base, warn)
            if kind == "table":
                return self._from_float(module)
            if kind == "collection":
                can_join = _replace.can_join(module, tables)
                return _replace.from_collection(module, tables) if can_join else None
            if kind == "torch.ao":
                return _replace.from_torch_ao(module, warn)
            if kind == "fbgemm training":
                return SplitTableBatchedEmbeddingBags(module)
            if kind == "fbgemm":
                return _replace.from_fbgemm(module)
            return _replace.from_quantized_collection(module)
        except ValueError as error:
            path = self._tree.paths[module][0]
            advice = f" (skip=[{path!r}] leaves it as it is)" if path else ""
            raise ValueError(f"cannot convert {self._name(module)}: {error}{advice}") from None

    def _from_float(self, module: Any) -> StoredRows:
        weight, format = module.weight, self._format_of(module)
        if format is None:
            return _replace.from_float(module, weight)
        if self._trains and weight.requires_grad and isinstance(self._format, str):
            raise ValueError(
                f"a table cannot be trained as {format}; freeze it, or choose its format by pattern"
            )
        if reader := _losses.reader_of_weight(module, self._tree):
            self._warn(
                module,
                f"has no weight once it is quantised, but {type(reader).__name__} reads that; "
                "give it the format None",
            )
        self._quantized[module] = weight
        holders = self._packed.setdefault(identity_of(weight), {})
        if format in holders:
            new = _replace.from_float(module, holders[format].table)
            new.packed = holders[format].packed
            return new
        table = quantize(weight, format, method=self._method)
        if table.nbytes > weight.nbytes:
            sizes = table.nbytes // len(table), weight.nbytes // len(table)
            self._warn(
                module,
                f"would grow: a row takes {sizes[0]} bytes as {format}, against {sizes[1]} as "
                "floats; give it the format None",
            )
        if holders:
            self._warn(
                module,
                f"is tied to a table that becomes {next(iter(holders))}, so the tie ends and the "
                "model would grow by a second copy; give both one format",
            )
        holders[format] = _replace.from_float(module, table)
        return holders[format]

    def _warn_of_formats(self, quantized: Iterable[Module]) -> None:
        for table in quantized if isinstance(self._format, Mapping) else ():
            format = self._format_of(table)
            if format and not (isinstance(table, StoredRows) and table.table.format == format):  # type: ignore[union-attr]
                self._warn(table, f"is quantised already and keeps its bytes: {format} is ignored")

    def _warn_of_ties(self) -> None:
        staying = (
            _losses.floats_that_stay(self._tree, set(self._quantized)) if self._quantized else {}
        )
        for module, weight in self._quantized.items():
            if other := staying.pop(address_of(weight), None):
                self._warn(
                    module,
                    f"is tied to {other}, which stays float, so the tie ends and the model would "
                    "grow by the packed rows; give it the format None to keep one copy",
                )

    def trainers(self, method: str | None, options: Mapping[str, Any]) -> Trainers:
        names: dict[Module, str] = {}
        for old, new in self._replaced.items():
            if not self._is_skipped(old):
                names[new or old] = self._name(old)
        for module, name in list(names.items()):
            if isinstance(module, ManyTables):  # a quantised peer's tables were never visited
                for key, table in module._holders().items():
                    if table not in self._tree.paths:
                        names.setdefault(table, f"{name}.{module._TABLES}.{key}")
            if isinstance(module, SplitTableBatchedEmbeddingBags) and method is not None:
                own = module.fused_optimizer
                if method != own.method or not _agree(options, own._options):
                    self.warnings.append(f"{name} keeps the settings of its own {own!r}")
        trainers = Trainers(names, method, options)
        fused: set[Any] = {
            old for old, new in self._replaced.items() if (new or old) in trainers.tables
        }
        others = _losses.floats_that_stay(self._tree, fused | set(self._quantized))
        for table in fused:
            if other := others.get(address_of(table.weight)):
                raise ValueError(
                    f"cannot convert {self._name(table)}: it is tied to {other}, whose gradient "
                    "optimizer= would not see; use trainable=True, or skip it"
                )
            if reader := _losses.reader_of_weight(table, self._tree):
                self._warn(
                    table,
                    f"has its weight read by {type(reader).__name__}, and optimizer= sees only "
                    "the gradients of lookups",
                )
        return trainers

    def commit(self) -> None:
        for parent, name, new in self._swaps:
            setattr(parent, name, new)
        for module in self._quantized:
            if (
                isinstance(module, StoredRows)
                and module.fused_optimizer
                and module is not self._model
            ):
                module.fused_optimizer._release(module)
        _transformers.adapt(Tree(self.root), self._ties)


def _agree(given: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """To float32, in which FBGEMM keeps its learning rate."""
    return all(
        math.isclose(value, own[key], rel_tol=1e-6)
        if isinstance(value, float) and own.get(key)
        else value == own.get(key)
        for key, value in given.items()
    )


def convert(
    model: Module,
    format: _Formats = None,
    *,
    method: str = "minmax",
    skip: Iterable[str] = (),
    trainable: bool = False,
    optimizer: str | None = None,
    **options: Any,
) -> Module:
    """Swap the embedding modules in `model` for pyembed's, in place, and return it.

    If `model` is itself such a module, its replacement is returned. If any module is refused,
    none is swapped. Warnings, given before anything changes, name what would grow or be lost.

    Args:
        model: It may hold torch's float or quantised embeddings, FBGEMM's table-batched
            inference module, TorchRec's float or quantised collections, and converted modules.
        format: What to quantise float tables to; None keeps their Parameters. A mapping gives
            formats by pattern, such as `{"*.user": "int8"}`: the first match wins, and other tables
            stay float. A single format spares the position and token-type tables of transformers
            models. Rows that are quantised already keep their bytes.
        method: As in `pyembed.quantize`.
        skip: Patterns for modules to leave as they are, with all that is inside them.
        trainable: Whether results carry gradients, for the tables and for `per_sample_weights`.
        optimizer: A method of `pyembed.Optimizer`, which then updates the tables inside backward.
            It implies `trainable`. With either, FBGEMM's training module is converted too.
        options: The other arguments of `pyembed.Optimizer`, such as `learning_rate`.

    Patterns are those of `fnmatch`, for module paths and the table names inside a collection.
    One that matches nothing is an error.
    """
    _check_model(model)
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
    if optimizer is not None:
        as_choice(optimizer, "optimizer", STATE_NAMES)
    known = inspect.signature(Optimizer).parameters.keys() - {"lookup", "method", "tables"}
    for name in options.keys() - (known if optimizer else ()):
        advice = " without optimizer=" if name in known else ""
        raise TypeError(f"convert() got an unexpected keyword argument {name!r}{advice}")
    trains = as_flag(trainable, "trainable") or optimizer is not None
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    conversion = _Conversion(model, format, method, patterns, trains)
    trainers = conversion.trainers(optimizer, options) if trains else None
    for message in conversion.warnings:
        warnings.warn(message, stacklevel=2)
    conversion.commit()
    if trainers is not None:
        trainers.attach()
    return conversion.root


def tables(model: Module) -> dict[str, Table | Array]:
    """Views of the tables of the converted modules in `model`, by path, ready for `pyembed.save`.

    Modules that share a table give one object. If `model` is itself a table, its name is "weight".
    """
    _check_model(model)
    found: dict[str, Table | Array] = {}
    by_tensor: dict[Any, Table | Array] = {}
    for path, module in model.named_modules():
        if isinstance(module, StoredRows):
            key = identity_of(module._rows()), module._row_format
            found[path or "weight"] = by_tensor.setdefault(key, module.table)
    return found
