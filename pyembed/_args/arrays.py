"""The one place where a caller's object becomes an array or a scalar that a kernel can read."""

import operator
import sys
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._kernels.arrays import contiguous, refuse_overlap
from .tensors import is_tensor

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

_INTEGERS = frozenset(map(np.dtype, np.typecodes["AllInteger"]))
_FLOATS = frozenset(map(np.dtype, "efd"))
INT64, FLOAT32, UINT8 = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.uint8)


def bfloat16() -> DType:
    import ml_dtypes  # slow to import, and most programs never need it

    return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"


def _from_tensor(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise ValueError(f"{name} is on the device {tensor.device}; move it to the CPU")
    try:
        if tensor.dtype == torch.bfloat16:
            array: Array = tensor.detach().view(torch.int16).numpy().view(bfloat16())
        else:
            array = tensor.detach().numpy()
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a tensor that NumPy cannot view: {error}") from None
    return array


def as_array(value: Any, name: str) -> Array:
    """A view wherever one is possible."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _from_tensor(value, name)
    if "numpy.ma" in sys.modules and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or remove them first")
    if type(value).__module__.startswith("pyarrow") and getattr(value, "null_count", False):
        raise ValueError(f"{name} holds nulls; fill or remove them first")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    # NumPy rounds a list to floats if it mixes small integers with ones past 2**63.
    if isinstance(value, list | tuple) and array.dtype.kind == "f" and (array >= 2.0**63).any():
        exact = np.array(value, object)
        if all(isinstance(item, int | np.integer) for item in exact.flat):
            return exact if exact.min() < 0 else exact.astype(np.uint64)
    return array


def _from_python_ints(values: Array, name: str, too_large: type[Exception]) -> Array:
    for value in values.flat:
        if not isinstance(value, int | np.integer) or isinstance(value, bool):
            is_bag = name == "input" and isinstance(value, list | np.ndarray)
            advice = "; pyarrow.array makes a list column of bags" if is_bag else ""
            raise TypeError(f"{name} must hold integers, not {type(value).__name__}{advice}")
    low, high = int(values.min()), int(values.max())
    if not (low >= -(2**63) and high < (2**63 if low < 0 else 2**64)):
        raise too_large(f"{name} holds values from {low} to {high}, which no 64-bit type can hold")
    return values.astype(np.int64 if low < 0 else np.uint64)


def as_integers(value: Any, name: str, too_large: type[Exception] = ValueError) -> Array:
    """Integers of any width and stride are read where they are."""
    if type(value) is np.ndarray and value.dtype in _INTEGERS:
        return value
    array = as_array(value, name)
    if array.dtype in _INTEGERS:
        return array
    if array.size == 0:
        return np.empty(array.shape, INT64)
    if array.dtype.kind in "iu":
        return contiguous(array, array.dtype.newbyteorder("="))
    if array.dtype.kind == "O":
        return _from_python_ints(array, name, too_large)
    raise TypeError(f"{name} must hold integers, not {array.dtype}")


def as_integer_vector(value: Any, name: str) -> Array:
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype in _INTEGERS:
        return value
    array = as_integers(value, name)
    if array.ndim != 1:
        raise ValueError(f"{name} must have 1 dimension, not shape {array.shape}")
    return array


def as_reals(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if array.dtype in _FLOATS or array.dtype.type.__name__ == "bfloat16":
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return contiguous(array, np.dtype(np.float64))


def as_out(out: Any, *given: Any) -> Array | None:
    """`given` are arguments as the caller passed them: a kernel may only see converted copies."""
    if out is None:
        return None
    if not isinstance(out, np.ndarray):
        if not is_tensor(out):
            raise TypeError(f"out must be an array or a tensor, not {type(out).__name__}")
        out = _from_tensor(out, "out")
    refuse_overlap(out, given)
    return out  # type: ignore[no-any-return]


def as_dtype(dtype: Any) -> DType:
    """Takes names, and torch's dtypes too."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
        if dtype == "bfloat16":
            return bfloat16()
    try:
        return np.dtype(dtype)  # type: ignore[no-any-return]
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype={dtype!r} is not a data type") from None


def result_dtype(dtype: Any, out: Array | None) -> DType | None:
    """What `dtype=` or else `out=` asks a lookup for."""
    if dtype is None and out is None:
        return None
    name, chosen = ("out", out.dtype) if dtype is None and out is not None else ("dtype", dtype)
    result = as_dtype(chosen)
    if result not in _FLOATS and result.type.__name__ != "bfloat16":
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {result}")
    return result


def as_int(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool | np.bool_):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def as_flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def as_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value if type(value) is str else "".join(value)  # such as a string enum
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
