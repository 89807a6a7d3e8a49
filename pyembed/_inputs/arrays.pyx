"""The one place where a caller's object becomes an array or a scalar that a kernel can read.

It is compiled so that an argument that needs no converting costs a few nanoseconds.
"""

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, INT64_MIN, UINT64_MAX

from .._kernels.buffers cimport contiguous, refuse_overlap
from .column cimport INTEGERS, Column

import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrow_c import exports_arrow
from .nulls import library_of, refuse_nulls
from .tensors import is_tensor, mark_written
from .typed_columns import typed_array

cnp.import_array()

Array = NDArray[Any]
DType = np.dtype[Any]

INT64, FLOAT32, UINT8 = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.uint8)

cdef Py_ssize_t MANY_TENSORS = 16, SMALL_TENSOR = 512

# The commonest ways to name a result's type, which NumPy takes longer to read than a small lookup.
cdef dict KNOWN_DTYPES = {
    spelling: dtype
    for dtype in map(np.dtype, "efd")
    for spelling in (dtype.type, dtype.name, dtype.str[1:])
}


def bfloat16():
    import ml_dtypes  # slow to import, and most programs never need it

    return KNOWN_DTYPES.setdefault("bfloat16", np.dtype(ml_dtypes.bfloat16))


cdef bint is_bfloat16(cnp.dtype dtype) except -1:
    return cnp.PyTypeNum_ISUSERDEF(dtype.type_num) and (<object>dtype).type.__name__ == "bfloat16"


cdef bint is_kernel_integer(cnp.dtype dtype) noexcept:
    return cnp.PyTypeNum_ISINTEGER(dtype.type_num) and cnp.PyArray_ISNBO(dtype.byteorder)


cdef bint is_kernel_float(cnp.dtype dtype) except -1:
    if dtype.type_num in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT16, cnp.NPY_FLOAT64):
        return cnp.PyArray_ISNBO(dtype.byteorder)
    return is_bfloat16(dtype)


def is_float(cnp.dtype dtype not None):
    return cnp.PyTypeNum_ISFLOAT(dtype.type_num) or is_bfloat16(dtype)


cdef cnp.ndarray from_tensor(tensor, str name):
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on the device {tensor.device}; move it to the CPU")
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        tensor = tensor.detach()
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(bfloat16())
        return tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a tensor that NumPy cannot view: {error}") from None


cdef cnp.ndarray from_dense_tensor(value, str name):
    """None for anything else."""
    torch = sys.modules.get("torch")
    if type(value) is not getattr(torch, "Tensor", None):
        return None
    is_dense = value.layout is torch.strided and not value.is_nested
    return from_tensor(value, name) if is_dense else None


def tensors_as_arrays(items):
    """Many small 1-D tensors of one type, as arrays. Any other list is given back as it is.

    Joining them and cutting that up takes a third of the time that viewing each does.
    """
    if len(items) < MANY_TENSORS or not is_tensor(items[0]):
        return items
    first = items[0]
    torch, dtype, tensors = sys.modules["torch"], first.dtype, tuple(items)
    kind = torch.Tensor
    sizes = [each.numel() for each in tensors if type(each) is kind and each.dtype is dtype]
    if len(sizes) < len(tensors) or sum(sizes) > SMALL_TENSOR * len(sizes):
        return items
    try:
        joined = from_tensor(torch.cat(tensors), "")
    except (RuntimeError, TypeError, ValueError):  # reading each one will say what is wrong
        return items
    if joined.ndim != 1:
        return items
    arrays, end = [], 0
    for size in sizes:
        arrays.append(joined[end:end + size])
        end += size
    return arrays


cdef bint is_column_of_lists(cnp.ndarray array) except -1:
    if not (cnp.PyArray_ISOBJECT(array) and array.ndim == 1 and array.shape[0]):
        return False
    return isinstance(array[0], (list, np.ndarray))


cpdef cnp.ndarray as_array(value, str name):
    """A view wherever one is possible."""
    if cnp.PyArray_CheckExact(value):
        return value
    if is_tensor(value):
        return from_tensor(value, name)
    if cnp.PyArray_Check(value) and "numpy.ma" in sys.modules and np.ma.is_masked(value):
        place = ", ".join(map(str, np.argwhere(np.ma.getmaskarray(value))[0]))
        raise ValueError(
            f"{name} has masked entries, the first at {name}[{place}]; fill or remove them first"
        )
    if not isinstance(value, (list, tuple, int, np.ndarray)):
        if (typed := typed_array(value, name)) is not None:
            return typed
    try:
        array = <cnp.ndarray>np.asarray(value)
    except (ValueError, TypeError) as error:
        problem = "cannot be an" if isinstance(error, TypeError) else "is not a rectangular"
        raise ValueError(f"{name} {problem} array: {error}") from None
    if is_column_of_lists(array) and hasattr(value, "__array__"):
        return as_array(array.tolist(), name)
    if cnp.PyArray_ISOBJECT(array):
        refuse_nulls(value, array, name)
    # NumPy rounds a list to floats if it mixes small integers with ones past 2**63.
    if isinstance(value, (list, tuple)) and cnp.PyArray_ISFLOAT(array) and (array >= 2.0**63).any():
        exact = np.array(value, object)
        if all([isinstance(item, (int, np.integer)) for item in exact.flat]):
            return exact if exact.min() < 0 else exact.astype(np.uint64)
    return array


cdef cnp.ndarray from_python_ints(values, str name, too_large):
    for value in values.flat:
        if not isinstance(value, (int, np.integer)) or isinstance(value, bool):
            raise TypeError(f"{name} must hold integers, not {type(value).__name__}")
    low, high = int(values.min()), int(values.max())
    if not (low >= INT64_MIN and high <= (<object>INT64_MAX if low < 0 else <object>UINT64_MAX)):
        raise too_large(f"{name} holds values from {low} to {high}, which no 64-bit type can hold")
    return values.astype(np.int64 if low < 0 else np.uint64)


cpdef cnp.ndarray as_integers(value, str name, too_large=ValueError):
    """Integers of any width and stride are read where they are."""
    array = as_array(value, name)
    if is_kernel_integer(array.descr):
        return array
    if not cnp.PyArray_SIZE(array):
        return np.empty((<object>array).shape, INT64)
    if cnp.PyArray_ISINTEGER(array):
        return contiguous(array, array.dtype.newbyteorder("="))
    if cnp.PyArray_ISOBJECT(array):
        return from_python_ints(array, name, too_large)
    if cnp.PyArray_ISFLOAT(array) and (exports_arrow(value) or library_of(value) == "pandas"):
        column = Column(array).as_whole()
        column.check(name, INTEGERS)
        return column.values
    if array.dtype.kind in "UT":
        raise TypeError(
            f"{name} must hold integers, not strings; a Collection or a Vocabulary takes those"
        )
    raise TypeError(f"{name} must hold integers, not {array.dtype}")


cpdef cnp.ndarray as_integer_vector(value, str name):
    array = as_integers(value, name)
    if array.ndim != 1:
        raise ValueError(f"{name} must have 1 dimension, not shape {(<object>array).shape}")
    return array


cpdef cnp.ndarray as_reals(value, str name):
    array = as_array(value, name)
    if array is not value and type(value) is not list:
        refuse_nulls(value, array, name, pandas_nan=True)
    if is_kernel_float(array.descr):
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return contiguous(array, np.dtype(np.float64))


cdef cnp.ndarray view_of_out(out, tuple given):
    if cnp.PyArray_Check(out):
        refuse_overlap(out, given)
        return out
    if not is_tensor(out):
        raise TypeError(f"out must be an array or a tensor, not {type(out).__name__}")
    cdef cnp.ndarray view = view_of_out(from_tensor(out, "out"), given)
    mark_written(out)
    return view


def as_out(out, *given):
    """`given` are arguments as the caller passed them: a kernel may only see converted copies."""
    return None if out is None else view_of_out(out, given)


cpdef cnp.dtype as_dtype(dtype):
    """Takes names, and torch's dtypes too."""
    if isinstance(dtype, cnp.dtype):
        return dtype
    if type(dtype) is str or type(dtype) is type:
        known = KNOWN_DTYPES.get(dtype)
        if known is not None:
            return known
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
        if dtype == "bfloat16":
            return bfloat16()
    try:
        return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype={dtype!r} is not a data type") from None


cpdef cnp.dtype result_dtype(dtype, cnp.ndarray out):
    """What `dtype=` or else `out=` asks a lookup for."""
    if dtype is None and out is None:
        return None
    result = out.descr if dtype is None else as_dtype(dtype)
    if not is_kernel_float(result):
        name = "out" if dtype is None else "dtype"
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {result}")
    return result


cpdef as_int(value, str name):
    if type(value) is int:
        return value
    try:
        if not isinstance(value, (bool, np.bool_)):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


cpdef bint as_flag(value, str name) except -1:
    if value is True or value is False:
        return value is True
    if isinstance(value, (int, np.integer, np.bool_)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


cpdef str as_choice(value, str name, choices):
    if isinstance(value, str) and value in choices:
        return value if type(value) is str else "".join(value)  # such as a string enum
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
