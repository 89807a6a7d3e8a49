"""Reads the columns whose library knows their type, with their nulls, which NumPy would lose."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrow_c import exports_arrow, is_arrow_type, read_arrow, read_arrow_table
from .column import NULL_MARK, Column, Content
from .nulls import is_frame, library_of, refuse_nulls_at
from .strings import Strings


def _from_pandas(series: Any, name: str) -> Column | None:
    if isinstance(series.dtype, np.dtype):
        return Column(series.values) if series.dtype.kind in "iufb" else None
    array = getattr(series, "array", series)
    if getattr(array.dtype, "storage", None) == "pyarrow":
        return read_arrow(array.__arrow_array__(), name)
    if array.dtype.name == "category" and array.categories.dtype.kind in "iufb":
        entries = np.asarray(array.categories)
        with_null = np.append(entries, np.zeros(1, entries.dtype))  # whose code is -1
        return Column(with_null[array.codes], None, array.isna())
    if array.dtype.kind not in "iufb" or not hasattr(array.dtype, "numpy_dtype"):
        return None
    return Column(array.to_numpy(array.dtype.numpy_dtype, na_value=0), None, array.isna())


@functools.lru_cache(256)
def _reader_of(kind: type) -> Callable[[Any, str], Column | None] | None:
    if hasattr(kind, "columns"):
        return None
    if kind.__module__.partition(".")[0] == "pandas":
        return _from_pandas if hasattr(kind, "dtype") else None
    return read_arrow if is_arrow_type(kind) else None


def read_typed(value: Any, name: str) -> Column | None:
    """None for a frame, a column of Python objects, or anything that is no column."""
    reader = _reader_of(type(value))  # type: ignore[arg-type]
    return None if reader is None else reader(value, name)


def _as_array(column: Column, name: str) -> NDArray[Any]:
    values = column.values
    column.check(name, Content.KEYS if isinstance(values, Strings) else Content.REALS)
    if isinstance(values, Strings):
        values = np.array([values[at] for at in range(len(values))], object)
    if column.offsets is None:
        return values
    lengths = np.diff(column.offsets)
    if (lengths != lengths[:1]).any():
        raise ValueError(f"{name} is not a rectangular array: its lists differ in length")
    return values.reshape(len(column), lengths[:1].sum())


def _columns_of(frame: Any, name: str) -> list[Any]:
    """Empty for a frame that NumPy holds already."""
    if library_of(frame) == "pandas":
        if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
            return []
        return [_from_pandas(series, name) for _, series in frame.items()]
    return list((read_arrow_table(frame, None, name) or {}).values())


def typed_array(value: Any, name: str) -> NDArray[Any] | None:
    """A column or a frame as an array; a null is an error. None wherever NumPy must be asked."""
    if (column := read_typed(value, name)) is not None:
        return _as_array(column, name)
    if not (is_frame(value) and (library_of(value) == "pandas" or exports_arrow(value))):
        return None
    columns = _columns_of(value, name)
    if not columns or None in columns:
        return None
    if any(column.offsets is not None for column in columns):
        raise TypeError(f"{name} is a table with lists in it; pass one of its columns")
    if any(column.faults is not None for column in columns):
        sound = np.zeros(len(columns[0]), np.uint8)
        faults = [sound if column.faults is None else column.faults for column in columns]
        refuse_nulls_at(np.column_stack(faults) == NULL_MARK, name)
    return np.column_stack([_as_array(column, name) for column in columns])
