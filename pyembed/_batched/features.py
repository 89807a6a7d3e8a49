"""Reads the arguments that say which table, pooling and remapping each feature has."""

import itertools
from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._inputs.arrays import Array, as_choice, as_int, as_integer_vector, as_integers, as_reals
from .._inputs.errors import describe_item, first_outside
from .._inputs.libraries import set_refused
from .._ops.jagged import closed_offsets
from .._store.collection import Collection
from .._store.id_map import IdMap
from .._store.live_keys import one_key
from .._store.vocabulary import Vocabulary

Name: TypeAlias = str | int
Remapping: TypeAlias = IdMap | Vocabulary | None
POOLINGS = ("sum", "mean", "max", "none")
MISSING_POLICIES = ("prune", "drop", "raise")


class Feature(NamedTuple):
    name: Name
    table: Name
    pooling: str


class HasFeatures:
    """What a lookup over many tables tells about its result."""

    _features: list[Feature]
    _columns: tuple[slice, ...]

    @property
    def features(self) -> tuple[Name, ...]:
        """The features' names, in the order of the result."""
        return tuple(feature.name for feature in self._features)

    @property
    def columns(self) -> tuple[slice, ...]:
        """Each feature's columns in the result."""
        return self._columns

    def split(self, pooled: Any) -> dict[Name, Any]:
        """Map each feature's name to a view of its columns in a pooled result."""
        if self._features[0].pooling == "none":
            raise ValueError("split needs pooling: without it, features share their columns")
        if not hasattr(pooled, "shape"):
            raise TypeError(f"pooled must be an array or a tensor, not {type(pooled).__name__}")
        width = self._columns[-1].stop
        if tuple(pooled.shape[-1:]) != (width,):
            raise ValueError(f"pooled has shape {tuple(pooled.shape)}, not {width} columns")
        return {
            feature.name: pooled[..., columns]
            for feature, columns in zip(self._features, self._columns, strict=True)
        }


def _as_list(values: Any, argument: str) -> list[Any]:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise TypeError(f"{argument} must be a sequence or a mapping, not {type(values).__name__}")
    if isinstance(values, set | frozenset):
        raise set_refused(argument)
    return list(values)


def _is_labelled(values: Any) -> bool:
    """True of dicts and the like, and of a pandas Series that has labels of its own."""
    if isinstance(values, Mapping):
        return True
    if not (hasattr(values, "keys") and hasattr(values, "items")):
        return False
    return any(key != position for position, key in enumerate(values.keys()))


def by_name(tables: Any) -> dict[Name, Any]:
    """Tables in a sequence are named by their positions."""
    if hasattr(tables, "shape") and len(tables.shape) < 3:
        raise TypeError("tables must be a sequence or a mapping of tables; put one in a list")
    named = dict(tables.items() if _is_labelled(tables) else enumerate(_as_list(tables, "tables")))
    if not named:
        raise ValueError("tables is empty")
    return named


def one_for_each(names: Sequence[Name], given: Any, argument: str, what: str) -> list[Any]:
    """`given` is a sequence in the order of `names`, or a mapping; missing names get None."""
    if _is_labelled(given):
        given = dict(given.items())
        for unknown in given.keys() - set(names):
            raise ValueError(f"{argument} has the key {unknown!r}, which names no {what}")
        return [given.get(name) for name in names]
    values = _as_list(given, argument)
    if len(values) != len(names):
        raise ValueError(f"{argument} has {len(values)} entries for {len(names)} {what}s")
    return values


def _table_named(tables: Sequence[Name], names: Set[Name], choice: Any) -> Name:
    if not isinstance(choice, str):
        choice = as_int(choice, "each entry of feature_table_map")
    if choice in names:
        return choice  # type: ignore[no-any-return]
    if isinstance(choice, int) and 0 <= choice < len(tables):
        return tables[choice]
    raise ValueError(f"feature_table_map asks for table {choice!r}; there are {list(tables)}")


def read_features(tables: Sequence[Name], feature_table_map: Any, pooling: Any) -> list[Feature]:
    if feature_table_map is None:
        chosen = {name: name for name in tables}
    elif _is_labelled(feature_table_map):
        chosen = dict(feature_table_map.items())
    else:
        chosen = dict(enumerate(_as_list(feature_table_map, "feature_table_map")))
    if not chosen:
        raise ValueError("feature_table_map is empty")
    if feature_table_map is not None:
        names = set(tables)
        chosen = {name: _table_named(tables, names, choice) for name, choice in chosen.items()}
    given = [pooling] * len(chosen) if isinstance(pooling, str) else pooling
    poolings = [
        as_choice(each, "pooling", POOLINGS)
        for each in one_for_each(list(chosen), given, "pooling", "feature")
    ]
    if "none" in poolings and len(set(poolings)) > 1:
        raise ValueError("pooling 'none' must be for all features or for no feature")
    return list(map(Feature, chosen, chosen.values(), poolings))


def column_slices(widths: Sequence[int]) -> tuple[slice, ...]:
    ends = itertools.accumulate(widths)
    return tuple(slice(end - width, end) for end, width in zip(ends, widths, strict=True))


def read_remapping(remapping: Any, name: str, num_rows: int) -> Remapping:
    """From a dense array, a mapping, a Vocabulary, or a pair of arrays: ids and their rows."""
    if remapping is None or isinstance(remapping, IdMap | Vocabulary):
        return remapping
    if isinstance(remapping, Mapping):
        remapping = list(remapping), list(remapping.values())
    elif _is_labelled(remapping):
        remapping = remapping.keys(), remapping
    ids = None
    if isinstance(remapping, tuple) and len(remapping) == 2 and hasattr(remapping[0], "__len__"):
        ids, remapping = as_integer_vector(remapping[0], name), remapping[1]
    rows = as_integer_vector(remapping, name)
    if (position := first_outside(rows, -1, num_rows)) is not None:
        item = describe_item(rows, name, position)
        raise ValueError(f"{item} is neither -1 nor one of the table's {num_rows} rows")
    return IdMap(ids, rows)


def for_each_table(tables: Sequence[Name], given: Any, argument: str) -> dict[Name, Any]:
    """`given` is one value for all tables, or a sequence or a mapping by table."""
    if isinstance(given, str) or not np.iterable(given):
        return dict.fromkeys(tables, given)
    return dict(zip(tables, one_for_each(tables, given, argument, "table"), strict=True))


def _as_key(key: Any, argument: str) -> Any:
    listed = one_key(key, argument)
    return None if listed is None else listed.to_array().item()


def split_off_keys(table: Any, padding: Any, on_missing: Any) -> tuple[Any, Any, Any, Any]:
    """The padding row and the policy for the kernels, and then those that are keys instead."""
    if not isinstance(table, Collection):
        return padding, on_missing, None, None
    substitute = None if on_missing in MISSING_POLICIES else one_key(on_missing, "on_missing")
    return None, "raise" if substitute else on_missing, one_key(padding, "padding_idx"), substitute


def read_padding(padding_idx: Any, table: Name, rows: Sized) -> Any:
    if isinstance(rows, Collection):
        return _as_key(padding_idx, "padding_idx")
    num_rows = len(rows)
    row = None if padding_idx is None else as_int(padding_idx, "padding_idx")
    if row is not None and not -num_rows <= row < num_rows:
        raise ValueError(
            f"padding_idx={row} is out of range for table {table!r} of {num_rows} rows"
        )
    return None if row is None else row % num_rows  # so that it stays put if the table grows


def read_on_missing(policy: Any, table: Name, rows: Sized) -> Any:
    if isinstance(rows, Collection) and policy is not None:
        return _as_key(policy, "on_missing")
    num_rows = len(rows)
    if policy is None or isinstance(policy, str):
        return as_choice("drop" if policy is None else policy, "on_missing", MISSING_POLICIES)
    row = as_int(policy, "on_missing, unless it is 'prune', 'drop' or 'raise',")
    if not 0 <= row < num_rows:
        raise ValueError(f"on_missing={row} is out of range for table {table!r} of {num_rows} rows")
    return row


def read_offsets(offsets: Any, lengths: Any, num_features: int, num_ids: int) -> Array:
    if (offsets is None) == (lengths is None):
        raise TypeError("give either offsets or lengths")
    if lengths is None:
        return as_integers(offsets, "offsets")
    sizes = as_integers(lengths, "lengths")
    if not (
        sizes.shape[:-1] == (num_features,) or (sizes.ndim == 1 and sizes.size % num_features == 0)
    ):
        raise ValueError(
            f"lengths has shape {sizes.shape}, but it must be ({num_features}, batch size) "
            "or that flattened"
        )
    return closed_offsets(sizes, "lengths", num_ids, "indices")


def read_weights(weights: Any, poolings: Set[str]) -> Array | None:
    if weights is None:
        return None
    if "max" in poolings or "none" in poolings:
        raise ValueError("per_sample_weights needs 'sum' or 'mean' pooling on all features")
    return as_reals(weights, "per_sample_weights")
