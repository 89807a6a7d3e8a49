"""Finds the nulls that converting to NumPy would turn into NaN or into objects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrow_c import exports_arrow, read_arrow, read_arrow_table
from .column import NULL_MARK

# Stands for no row and no key. No array takes it as an index, as all take -1.
NO_ROW = -(2**63)


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")


def _arrow_nulls(value: Any, name: str, shape: tuple[int, ...]) -> Any:
    if is_frame(value):
        columns = read_arrow_table(value, None, name) or {}
        nulls = np.zeros(shape, bool)
        for number, column in enumerate(columns.values()):
            if column is not None and column.faults is not None and column.offsets is None:
                nulls[:, number] = column.faults == NULL_MARK
        return nulls
    column = read_arrow(value, name)
    if column.offsets is None:
        return column.faults == NULL_MARK
    if len(shape) == 1:
        return False
    if len(column.values) < shape[0] * shape[1]:  # a whole row of a matrix is null
        return np.diff(column.offsets) == 0
    return column.faults is not None and column.faults.reshape(shape[:2]) == NULL_MARK


def refuse_nulls(value: Any, array: NDArray[Any], name: str, *, pandas_nan: bool = False) -> None:
    """`array` is what NumPy made of `value`.

    pandas keeps a null among NumPy's floats as NaN. That counts with `pandas_nan`, as weights
    need, and not in data that is only moved.
    """
    kind = array.dtype.kind
    if kind != "O" and not (kind == "f" and (exports_arrow(value) or hasattr(value, "isna"))):
        return
    if library_of(value) == "pandas" and hasattr(value, "isna"):
        dtypes = value.dtypes if is_frame(value) else [value.dtype]
        is_numpy = kind == "f" and all(isinstance(each, np.dtype) for each in dtypes)
        nulls = (pandas_nan or not is_numpy) and np.asarray(value.isna())
    elif exports_arrow(value):
        nulls = _arrow_nulls(value, name, array.shape)
    else:
        nulls = kind == "O" and np.vectorize(_is_none, [bool])(array)
    if np.ndim(nulls) and np.any(nulls):
        place = ", ".join(map(str, np.argwhere(nulls)[0]))
        raise ValueError(
            f"{name} holds nulls, the first at {name}[{place}]; fill or remove them first"
        )


def _is_none(item: Any) -> bool:
    return item is None
