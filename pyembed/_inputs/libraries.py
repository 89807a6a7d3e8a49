"""Reads a Column from whichever library holds it. None of those libraries is imported here."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .arrays import Array, as_array
from .arrow_c import exports_arrow
from .column import Column, Content, concatenate, gather_lists
from .lists import flatten
from .nulls import is_frame, library_of
from .strings import Strings, from_unicode
from .tensors import is_tensor
from .typed_columns import read_typed

_STRINGS_PER_STEP = 1 << 14


def _in_steps(array: Array) -> list[Array]:
    """Converting a part at a time lets other threads run between the parts."""
    return np.array_split(array, min(len(array), 1 + array.size // _STRINGS_PER_STEP))


def _from_array(array: Array, name: str, content: Content) -> Column:
    if array.dtype.kind not in "OUT" or array.ndim not in (1, 2) or not len(array):
        return Column(array)
    if array.dtype.kind == "T" and not hasattr(array.dtype, "na_object"):
        return concatenate([flatten(part.tolist(), name, content) for part in _in_steps(array)])
    if array.dtype.kind == "U":
        rows = np.arange(len(array) + 1) * array.shape[1] if array.ndim == 2 else None
        return Column(from_unicode(array, name), rows)
    return flatten(array.tolist(), name, content)


def _from_pandas_objects(series: Any, name: str, content: Content) -> Column:
    array = getattr(series, "array", series)
    if array.dtype.name == "category" and (array.codes >= 0).all():
        return read_column(array.categories, name, content).take(array.codes, name)
    objects = np.asarray(array.astype(object, copy=False))
    column = flatten(objects.tolist(), name, content)
    if column.offsets is None and column.faults is not None:
        column = flatten(np.where(array.isna(), None, objects).tolist(), name, content)  # type: ignore[call-overload]
    if content == Content.REALS and column.faults is None:
        return Column(column.values, column.offsets, np.isnan(np.asarray(column.values)))
    return column


def _from_datasets(column: Any, name: str, content: Content) -> Column:
    """A dataset's transform must be applied; its other formats only wrap the stored values."""
    dataset = column.source
    if getattr(dataset, "format", {"type": "custom"})["type"] == "custom":
        return read_column(column[:], name, content)
    return read_column(dataset.with_format("arrow")[column.column_name], name, content)


def _from_nested_tensor(tensor: Any, name: str, content: Content) -> Column:
    if tensor.layout != sys.modules["torch"].jagged:
        return flatten(tensor.unbind(), name, content)
    if tensor.dim() != 2:
        raise ValueError(f"{name} must have 2 dimensions, not {tensor.dim()}: bags and their items")
    values, offsets = as_array(tensor.values(), name), as_array(tensor.offsets(), name)
    if tensor.lengths() is None:
        return lists_between(values, offsets, name)
    lengths = as_array(tensor.lengths(), name)
    return gather_lists(Column(values), offsets[: len(lengths)], lengths, name)


def lists_between(values: Array, offsets: Array, name: str) -> Column:
    """The offsets may leave out values at either end."""
    if values.ndim != 1 or offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise ValueError(
            f"{name} must have 1-D values and 1-D integer offsets, not values of shape "
            f"{values.shape} and {offsets.dtype} offsets of shape {offsets.shape}"
        )
    begin, end = int(offsets[0]), int(offsets[-1])
    if not 0 <= begin <= end <= len(values):
        raise ValueError(f"{name} has offsets from {begin} to {end}, but {len(values)} values")
    return Column(values[begin:end], offsets - offsets[0] if begin else offsets)


def _with_floats_read(column: Column, source: Any, content: Content) -> Column:
    """In NumPy's types pandas has only NaN for a null, and so makes floats of ids that have one."""
    if content != Content.REALS:
        return column.as_whole()
    values = column.values
    if library_of(source) != "pandas" or column.faults is not None or isinstance(values, Strings):
        return column
    return Column(values, column.offsets, np.isnan(values) if values.dtype.kind == "f" else None)


def set_refused(name: str) -> TypeError:
    return TypeError(f"{name} must have an order, which a set lacks; pass sorted(...) in its place")


def read_column(value: Any, name: str, content: Content) -> Column:
    """The values are not checked yet. Those of a numeric array keep its shape."""
    column = _read_any_order(value, name, content)
    if column.has_sets or isinstance(value, (set, frozenset)):
        raise set_refused(name)
    return column


def _read_any_order(value: Any, name: str, content: Content) -> Column:
    if type(value) is np.ndarray:
        return _from_array(value, name, content)
    if type(value) in (list, tuple):
        return flatten(value, name, content)
    if isinstance(value, Strings):
        return Column(value)
    if isinstance(value, Column):  # of an Arrow table
        return _with_floats_read(value, None, content)
    if is_tensor(value):
        if value.is_nested:
            return _from_nested_tensor(value, name, content)
        return Column(as_array(value, name))
    if (column := read_typed(value, name)) is not None:
        return _with_floats_read(column, value, content)
    library = library_of(value)
    if library == "pandas" and hasattr(value, "dtype") and not is_frame(value):
        return _from_pandas_objects(value, name, content)
    if library == "datasets" and hasattr(value, "column_name"):
        return _from_datasets(value, name, content)
    if library == "torchrec" and type(value).__name__ == "JaggedTensor":
        return lists_between(as_array(value.values(), name), as_array(value.offsets(), name), name)
    if isinstance(value, Mapping):
        raise TypeError(f"{name} must be a sequence or an array, not {type(value).__name__}")
    is_array = hasattr(value, "__array__") or isinstance(value, str | bytes | memoryview)
    if isinstance(value, Iterable) and not is_array and library != "array":
        return flatten(list(value), name, content)
    array = as_array(value, name)
    if array.dtype.kind == "f" and (library == "pandas" or exports_arrow(value)):
        return _with_floats_read(Column(array), value, content)
    return _from_array(array, name, content)


def _sparse_rows(value: Any, name: str, is_summed: bool) -> tuple[Any, Any, Any] | None:
    """The columns, the offsets and the data of a sparse matrix's rows."""
    if is_tensor(value):
        if value.layout is sys.modules["torch"].strided or value.is_nested:
            return None
        if value.dim() != 2:
            raise ValueError(f"{name} is sparse and must have 2 dimensions, not {value.dim()}")
        matrix = value.to_sparse_csr()
        return matrix.col_indices(), matrix.crow_indices(), matrix.values()
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        if is_summed and value.format == "coo" and value.ndim == 2 and value.nnz:
            rows, count = value.row, value.shape[0]  # a sum needs no sorted, merged columns
            adds = value.dtype != bool  # SciPy merges two of True into one
            if adds and rows[0] >= 0 and rows[-1] < count and (rows[1:] >= rows[:-1]).all():
                offsets = rows.searchsorted(np.arange(count + 1, dtype=rows.dtype))
                return value.col, offsets, value.data
        matrix = value.tocsr()
        return matrix.indices, matrix.indptr, matrix.data
    return None


def read_weighted(
    value: Any, name: str, content: Content, is_summed: bool
) -> tuple[Column, Array | None]:
    """Takes sets too, and gives the flat weights of a form that has its own."""
    if (column := read_typed(value, name)) is not None:
        return _with_floats_read(column, value, content), None
    if (sparse := _sparse_rows(value, name, is_summed)) is not None:
        values, offsets, weights = (as_array(part, name) for part in sparse)
    elif library_of(value) == "torchrec" and type(value).__name__ == "JaggedTensor":
        if value.weights_or_none() is None:
            return _read_any_order(value, name, content), None
        parts = value.values(), value.offsets(), value.weights()
        values, offsets, weights = (as_array(part, name) for part in parts)
    else:
        return _read_any_order(value, name, content), None
    return lists_between(values, offsets, name), weights[offsets[0] : offsets[-1]]
