"""Absent values: the row that is none, and the nulls that reach NumPy as objects or as NaN."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Stands for no row and no key. No array takes it as an index, as all take -1.
NO_ROW = -(2**63)


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


@functools.lru_cache(256)
def type_has(kind: type, attribute: str) -> bool:
    """Polars takes microseconds to say that it lacks an attribute."""
    return hasattr(kind, attribute)


def is_frame(value: Any) -> bool:
    return type_has(type(value), "columns")  # type: ignore[arg-type]


def refuse_nulls_at(nulls: NDArray[np.bool_], name: str) -> None:
    if nulls.ndim and nulls.any():
        place = ", ".join(map(str, np.argwhere(nulls)[0]))
        raise ValueError(
            f"{name} holds nulls, the first at {name}[{place}]; fill or remove them first"
        )


def refuse_nulls(value: Any, array: NDArray[Any], name: str, *, pandas_nan: bool = False) -> None:
    """`array` is what NumPy made of `value`.

    pandas keeps a null among NumPy's floats as NaN. That counts with `pandas_nan`, as weights
    need, and not in data that is only moved.
    """
    kind = array.dtype.kind
    if kind != "O" and not (kind == "f" and pandas_nan):
        return
    if library_of(value) == "pandas" and hasattr(value, "isna"):
        refuse_nulls_at(np.asarray(value.isna()), name)
    elif kind == "O":
        refuse_nulls_at(np.vectorize(_is_none, [bool])(array), name)


def _is_none(item: Any) -> bool:
    return item is None
