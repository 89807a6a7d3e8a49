"""Reads a Column from whichever library holds it. None of those libraries is imported here."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .arrays import Array, as_array
from .arrow_c import exports_arrow, read_arrow
from .column import Column, Content, concatenate, gather_lists
from .lists import flatten
from .nulls import is_frame, library_of
from .strings import Strings, from_unicode
from .tensors import is_tensor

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


def _from_pandas(series: Any, name: str, content: Content) -> Column:
    """In NumPy's types, pandas has only NaN for a null."""
    array = getattr(series, "array", series)
    if getattr(array.dtype, "storage", None) == "pyarrow":
        return read_arrow(array.__arrow_array__(), name)
    if array.dtype.name == "category" and (array.codes >= 0).all():
        return _from_pandas(array.categories, name, content).take(array.codes, name)
    if array.dtype.kind in "iufb" and hasattr(array.dtype, "numpy_dtype"):
        if isinstance(series.dtype, np.dtype):
            values = np.asarray(series)
            return Column(values, None, np.isnan(values) if values.dtype.kind == "f" else None)
        return Column(array.to_numpy(array.dtype.numpy_dtype, na_value=0), None, array.isna())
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
    return read_arrow(dataset.with_format("arrow")[column.column_name], name)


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


def read_column(value: Any, name: str, content: Content) -> Column:
    """The values are not checked yet. Those of a numeric array keep its shape."""
    if type(value) is np.ndarray:
        return _from_array(value, name, content)
    if type(value) in (list, tuple):
        return flatten(value, name, content)
    if isinstance(value, Column | Strings):
        return value if isinstance(value, Column) else Column(value)
    if is_tensor(value):
        if value.is_nested:
            return _from_nested_tensor(value, name, content)
        return Column(as_array(value, name))
    library = library_of(value)
    if library == "pandas" and hasattr(value, "dtype") and not is_frame(value):
        return _from_pandas(value, name, content)
    if library == "datasets" and hasattr(value, "column_name"):
        return _from_datasets(value, name, content)
    if library == "torchrec" and type(value).__name__ == "JaggedTensor":
        return lists_between(as_array(value.values(), name), as_array(value.offsets(), name), name)
    if exports_arrow(value) and not is_frame(value):
        return read_arrow(value, name)
    if isinstance(value, Mapping) or (
        isinstance(value, set | frozenset) and content == Content.REALS
    ):
        raise TypeError(f"{name} must be a sequence or an array, not {type(value).__name__}")
    is_array = hasattr(value, "__array__") or isinstance(value, str | bytes | memoryview)
    if isinstance(value, Iterable) and not is_array and library != "array":
        return flatten(list(value), name, content)
    array = as_array(value, name)
    if library == "pandas" and array.dtype.kind == "f":
        return Column(array, None, np.isnan(array).ravel())
    return _from_array(array, name, content)


def _sparse_rows(value: Any, name: str) -> tuple[Any, Any, Any] | None:
    """The columns, the offsets and the data of a sparse matrix's rows."""
    if is_tensor(value):
        if value.layout is sys.modules["torch"].strided or value.is_nested:
            return None
        if value.dim() != 2:
            raise ValueError(f"{name} is sparse and must have 2 dimensions, not {value.dim()}")
        matrix = value.to_sparse_csr()
        return matrix.col_indices(), matrix.crow_indices(), matrix.values()
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        matrix = value.tocsr()
        return matrix.indices, matrix.indptr, matrix.data
    return None


def read_weighted(value: Any, name: str, content: Content) -> tuple[Column, Array | None]:
    """Also gives the flat weights of a form that has its own."""
    if isinstance(value, set | frozenset):
        raise TypeError(f"{name} must have an order, which a set lacks")
    if (sparse := _sparse_rows(value, name)) is not None:
        values, offsets, weights = (as_array(part, name) for part in sparse)
    elif library_of(value) == "torchrec" and type(value).__name__ == "JaggedTensor":
        if value.weights_or_none() is None:
            return read_column(value, name, content), None
        parts = value.values(), value.offsets(), value.weights()
        values, offsets, weights = (as_array(part, name) for part in parts)
    else:
        return read_column(value, name, content), None
    return lists_between(values, offsets, name), weights[offsets[0] : offsets[-1]]
