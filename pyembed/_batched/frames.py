"""Finds the columns of a mapping, a data frame or an Arrow table by the names of features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._inputs.arrow_c import exports_arrow, read_arrow_table
from .._inputs.nulls import is_frame, library_of
from .features import Name

_NAMES_SHOWN = 20


def _listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.80}" for name in names[:_NAMES_SHOWN]) + more or "none"


def _by_label(value: Any, wanted: Sequence[Name], name: str) -> tuple[Any, list[Any]] | None:
    """What gives a column for a label, and all the labels."""
    if isinstance(value, Mapping):
        return value, list(value)
    library = library_of(value)
    if is_frame(value) and library == "pandas":
        return value, value.columns.tolist()
    if is_frame(value) and library == "polars":
        if not exports_arrow(value) or value.width > len(wanted):
            return value, list(value.columns)
        value = value.clone()  # one export is quicker than many, but it takes a lock on the frame
    if library == "datasets" and hasattr(value, "column_names"):
        return value, list(value.column_names)
    if library == "torchrec" and hasattr(value, "to_dict"):
        return value, list(value.keys())
    if isinstance(value, np.ndarray) and value.dtype.names:
        return value, list(value.dtype.names)
    if exports_arrow(value) and (table := read_arrow_table(value, set(wanted), name)) is not None:
        return table, list(table)
    return None


def columns_named(
    value: Any, features: Sequence[Name], name: str, *, needs_all: bool
) -> list[Any] | None:
    """Each feature's column, or None if `value` has no named columns. Others are never read."""
    if (found := _by_label(value, features, name)) is None:
        return None
    source, labels = found
    present = set(labels)
    if len(present) < len(labels):
        for feature in filter(lambda feature: labels.count(feature) > 1, features):
            raise ValueError(f"{name} has two columns named {feature!r}")
    if needs_all and (absent := [feature for feature in features if feature not in present]):
        raise MissingFeature(
            f"{name} lacks the feature{'s' * (len(absent) > 1)} {_listed(absent)}; "
            f"it has {_listed(labels)}"
        )
    if not needs_all and (others := present.difference(features)):
        strangers = [label for label in labels if label in others]
        raise ValueError(f"{name} has {_listed(strangers)}, which names no feature")
    return [source[feature] if feature in present else None for feature in features]


class MissingFeature(KeyError, ValueError):
    """A call's mapping lacks a feature."""

    __str__ = ValueError.__str__  # KeyError would put the message in quotes
