"""Describes arrays to the kernels and provides their results. Memory safety starts here."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint8_t, uintptr_t

from . cimport contract as c

import math
import os
from collections import deque

import numpy as np

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    const int NPY_ITEM_HASOBJECT
    object PyArray_NewFromDescr(
        PyTypeObject *kind, cnp.dtype dtype, int rank, cnp.npy_intp *shape, cnp.npy_intp *strides,
        void *data, int flags, PyObject *parent,
    )

cnp.import_array()

PHYSICAL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
cdef double ALWAYS_FITS = 16 << 20  # no process that has imported NumPy is held to less
cdef object memory_limit = lambda: PHYSICAL_MEMORY
cdef Py_ssize_t ALIGNMENT = 64, WORTH_ALIGNING = 16384
cdef Py_ssize_t RECYCLED_FROM = 1 << 20, RECYCLED_UP_TO = 128 << 20
cdef object spare_storage = deque(maxlen=2)  # each of its methods is atomic

cdef dict FORMATS = {
    c.PE_FORMATS[format].name.decode(): format for format in range(<int>c.PE_NUM_FORMATS)
}


class ResultTooLarge(MemoryError, ValueError):
    """The arguments ask for an array that this machine cannot hold."""


def limit_memory_by(limit):
    """`limit()` gives bytes. It is first called when something large is asked for."""
    global memory_limit
    memory_limit = limit


cdef bint fits_in_memory(double size) except -1:
    return size <= ALWAYS_FITS or size <= memory_limit()


cdef too_large(str what, size):
    return ResultTooLarge(
        f"{what} would take {size:,} bytes, more than this machine can hold: "
        f"the process may use {memory_limit():,}"
    )


def refuse_too_large(str what, double size):
    """For `size` bytes in several arrays, which `allocate` would let through one by one."""
    if not fits_in_memory(size):
        raise too_large(what, int(size))


def format_sizes(str kernel_format):
    """The bits in a value, and the bytes of a row's scale and bias."""
    cdef int format = FORMATS[kernel_format]
    return c.PE_FORMATS[format].bits, c.PE_FORMATS[format].params_bytes


cdef c.pe_format format_of_floats(pe_type kind) noexcept:
    cdef int format = 0
    while c.PE_FORMATS[format].stored_type != kind:
        format += 1
    return <c.pe_format>format


cdef pe_type type_of(cnp.dtype dtype, str name) except *:
    cdef Py_ssize_t size = dtype.itemsize
    cdef int number = dtype.type_num
    if not cnp.PyArray_ISNBO(dtype.byteorder):
        raise ValueError(
            f"{name} has the wrong byte order for this machine ({dtype.str}); "
            f"convert it once with {name}.astype({name}.dtype.newbyteorder('='))"
        )
    if cnp.PyTypeNum_ISSIGNED(number):
        return c.PE_I64 if size == 8 else c.PE_I32 if size == 4 else (
            c.PE_I16 if size == 2 else c.PE_I8)
    if cnp.PyTypeNum_ISUNSIGNED(number):
        return c.PE_U64 if size == 8 else c.PE_U32 if size == 4 else (
            c.PE_U16 if size == 2 else c.PE_U8)
    if number == cnp.NPY_FLOAT32:
        return c.PE_F32
    if number == cnp.NPY_FLOAT16:
        return c.PE_F16
    if number == cnp.NPY_FLOAT64:
        return c.PE_F64
    if size == 2 and (<object>dtype).type.__name__ == "bfloat16":
        return c.PE_BF16
    raise TypeError(f"{name} has dtype {dtype}, not float16, bfloat16, float32 or float64")


cdef int describe_matrix(cnp.ndarray array, str name, pe_rows *rows) except -1:
    if array.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, not shape {shape_of(array)}")
    if array.shape[0] and array.shape[1] > 1 and array.strides[1] != cnp.PyArray_ITEMSIZE(array):
        raise ValueError(
            f"{name} cannot be read in place, because the values in a row are not adjacent "
            f"(strides {(<object>array).strides}); copy it once with numpy.ascontiguousarray"
        )
    rows[0] = pe_rows(
        data=<uint8_t *>array.data, count=array.shape[0], stride=array.strides[0],
        dim=array.shape[1], row_bytes=array.shape[1] * cnp.PyArray_ITEMSIZE(array),
        codes_at=0, params_at=0, format=c.PE_ROW_F64, exponent_bits=0, exponent_bias=0,
        slots=NULL,
    )
    return 0


cdef class Rows:
    """Packed rows, checked once and kept alive."""

    def __init__(
        self, cnp.ndarray array not None, str kernel_format, int64_t dim, bint params_first,
        int exponent_bits, int exponent_bias,
    ):
        if self.rows.data:
            raise TypeError("these Rows are in use")
        bits, params_bytes = format_sizes(kernel_format)
        if array.descr.type_num != cnp.NPY_UINT8:
            raise TypeError(f"rows must be uint8, not {array.dtype}")
        code_bytes = (<object>dim * bits + 7) // 8
        if array.ndim != 2 or dim < 0 or code_bytes + params_bytes > array.shape[1]:
            raise ValueError(f"rows of shape {shape_of(array)} cannot hold dim={dim}")
        if not (1 <= exponent_bits <= 7 and 0 <= exponent_bias <= 119):
            raise ValueError("fp8 exponent out of range")
        describe_matrix(array, "rows", &self.rows)
        self.array = array
        is_e4m3 = kernel_format == "fp8" and exponent_bits == 4 and exponent_bias >= 7
        self.rows.format = c.PE_ROW_E4M3 if is_e4m3 else FORMATS[kernel_format]
        self.rows.dim = dim
        self.rows.row_bytes = code_bytes + params_bytes
        self.rows.codes_at = params_bytes if params_first else 0
        self.rows.params_at = 0 if params_first or not params_bytes else code_bytes
        self.rows.exponent_bits = exponent_bits
        self.rows.exponent_bias = exponent_bias

    def __len__(self):
        return self.rows.count


cdef int describe_rows(object table, str name, pe_rows *rows) except -1:
    """Takes Rows or a float matrix."""
    if isinstance(table, Rows):
        rows[0] = (<Rows>table).rows
        return 0
    cdef cnp.ndarray array = <cnp.ndarray?>table
    cdef pe_type kind = type_of(array.descr, name)
    if kind < c.PE_F64:
        raise TypeError(
            f"{name} must be a float array or a Table, not {array.dtype}; "
            "wrap packed rows with Table.from_packed"
        )
    describe_matrix(array, name, rows)
    rows.format = format_of_floats(kind)
    return 0


cdef int describe_vector(cnp.ndarray array, str name, pe_vector *vector) except -1:
    if array is None:
        vector[0] = pe_vector(data=NULL, count=0, stride=0, run=0, run_stride=0, type=c.PE_I64)
        return 0
    if array.ndim != 1 and array.ndim != 2:
        raise ValueError(f"{name} must have 1 or 2 dimensions, not shape {shape_of(array)}")
    vector[0] = pe_vector(
        data=<uint8_t *>array.data, count=cnp.PyArray_SIZE(array),
        stride=array.strides[array.ndim - 1], run=0, run_stride=0,
        type=type_of(array.descr, name),
    )
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        vector.stride = cnp.PyArray_ITEMSIZE(array)
    elif array.ndim == 2:
        vector.run, vector.run_stride = array.shape[1], array.strides[0]
    return 0


cdef int describe_ints(cnp.ndarray array, str name, pe_vector *vector) except -1:
    describe_vector(array, name, vector)
    if vector.type >= c.PE_F64:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return 0


cdef int describe_reals(cnp.ndarray array, str name, pe_vector *vector) except -1:
    describe_vector(array, name, vector)
    if array is not None and vector.type < c.PE_F64:
        raise TypeError(f"{name} must hold floats, not {array.dtype}")
    return 0


cdef bint holds_objects(cnp.dtype dtype) noexcept:
    return dtype.flags & NPY_ITEM_HASOBJECT != 0


cdef tuple shape_of(cnp.ndarray array):
    return tuple([array.shape[axis] for axis in range(array.ndim)])


cdef bint has_shape(cnp.ndarray array, tuple shape) except -1:
    if array.ndim != len(shape):
        return False
    for axis in range(array.ndim):
        if <object>array.shape[axis] != shape[axis]:
            return False
    return True


cdef cnp.ndarray new_storage(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


@cython.final
@cython.internal
@cython.no_gc
cdef class Lease:
    """The base of a large result. When the last view of that is gone, its storage becomes spare.

    Fresh pages cost as much to touch as a large lookup does.
    """

    cdef cnp.ndarray storage

    def __getbuffer__(self, Py_buffer *view, int flags):
        # NumPy asks for this before it makes an array writable again.
        PyBuffer_FillInfo(view, self, self.storage.data, self.storage.shape[0], False, flags)

    def __dealloc__(self):
        if self.storage is not None:
            spare_storage.append(self.storage)


cdef cnp.ndarray recycled_storage(cnp.npy_intp size):
    cdef cnp.ndarray storage
    for _ in range(len(spare_storage)):
        try:
            storage = spare_storage.popleft()
        except IndexError:  # another thread took it
            break
        if size <= storage.shape[0] <= size + size // 4:
            return storage
        spare_storage.append(storage)
    return new_storage(size + min(size // 16, RECYCLED_FROM // 2))  # the next may be larger


cpdef cnp.ndarray allocate(tuple shape, cnp.dtype dtype):
    """An uninitialised array. Large ones start on a cache line; NumPy asks for huge pages."""
    return new_array(shape, dtype, False)


cdef cnp.ndarray new_array(tuple shape, cnp.dtype dtype, bint recycle):
    cdef cnp.npy_intp[64] sizes
    cdef double total = dtype.itemsize, ignoring_zeros = 16
    cdef int rank = len(shape)
    cdef double size
    for size in shape:
        total *= size
        ignoring_zeros *= max(size, 1.0)
    if not fits_in_memory(total) or ignoring_zeros >= 2.0 ** 63 or rank > 64:
        what = f"an array of shape {shape} and dtype {dtype}"
        raise too_large(what, math.prod(shape) * dtype.itemsize)
    if holds_objects(dtype):
        raise TypeError(f"dtype {dtype} holds Python objects")
    for axis in range(rank):
        sizes[axis] = shape[axis]
    cdef cnp.ndarray storage = None
    cdef char *start = NULL
    cdef cnp.npy_intp padded = <cnp.npy_intp>total + ALIGNMENT
    if total >= WORTH_ALIGNING:
        recycle &= RECYCLED_FROM <= total <= RECYCLED_UP_TO
        storage = recycled_storage(padded) if recycle else new_storage(padded)
        start = storage.data + (-<uintptr_t>storage.data & (ALIGNMENT - 1))
    Py_INCREF(dtype)  # the array takes this reference
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        &PyArray_Type, dtype, rank, sizes, NULL, start,
        cnp.NPY_ARRAY_WRITEABLE if start else 0, NULL,
    )
    cdef Lease lease
    if start and recycle:
        lease = Lease.__new__(Lease)
        lease.storage = storage
        cnp.set_array_base(array, lease)
    elif start:
        cnp.set_array_base(array, storage)
    return array


cpdef cnp.ndarray contiguous(cnp.ndarray array, cnp.dtype dtype):
    """The array itself if it is in C order with this dtype, else such a copy."""
    if cnp.PyArray_IS_C_CONTIGUOUS(array) and (
        array.descr is dtype or cnp.PyArray_EquivTypes(array.descr, dtype)
    ):
        return array
    cdef cnp.ndarray copy = allocate(shape_of(array), dtype)
    cnp.PyArray_CopyInto(copy, array)
    return copy


cdef (uintptr_t, uintptr_t) extent(cnp.ndarray array) noexcept:
    cdef uintptr_t low = <uintptr_t>array.data, high = low + cnp.PyArray_ITEMSIZE(array)
    for axis in range(array.ndim):
        if array.strides[axis] < 0:
            low += array.strides[axis] * (array.shape[axis] - 1)
        else:
            high += array.strides[axis] * (array.shape[axis] - 1)
    return low, high


cdef bint overlap(cnp.ndarray out, cnp.ndarray other) except -1:
    out_low, out_high = extent(out)
    low, high = extent(other)
    if out_high <= low or high <= out_low:
        return False
    try:
        return np.shares_memory(out, other, max_work=10000)
    except np.exceptions.TooHardError:
        return True


cpdef int refuse_overlap(cnp.ndarray out, inputs) except -1:
    for given in inputs:
        other = given.array if isinstance(given, Rows) else given
        if cnp.PyArray_Check(other) and overlap(out, other):
            raise ValueError("out shares memory with an input, which it would overwrite")
    return 0


cdef cnp.ndarray open_result(cnp.ndarray out, tuple shape, cnp.dtype dtype, inputs, bint any_pitch):
    """The array for a kernel to fill: C-ordered or, with any_pitch, a matrix of such rows."""
    if out is None:
        return new_array(shape, dtype, True)
    if out.descr is not dtype and not cnp.PyArray_EquivTypes(out.descr, dtype):
        raise TypeError(f"out has dtype {out.dtype}, but the result is {dtype}")
    if not has_shape(out, shape):
        raise ValueError(f"out has shape {shape_of(out)}, but the result has shape {shape}")
    if not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError("out is read-only")
    if not cnp.PyArray_SIZE(out):
        return out
    refuse_overlap(out, inputs)
    if cnp.PyArray_IS_C_CONTIGUOUS(out):
        return out
    cdef Py_ssize_t reach = dtype.itemsize
    for stride, size in sorted([(abs(out.strides[a]), out.shape[a]) for a in range(out.ndim)]):
        if size > 1 and stride < reach:
            raise ValueError(f"out overlaps itself (strides {(<object>out).strides})")
        reach += stride * (size - 1)
    if any_pitch and out.ndim == 2 and out.strides[1] == dtype.itemsize:
        return out
    return allocate(shape, dtype)


cdef cnp.ndarray close_result(cnp.ndarray out, cnp.ndarray written):
    if out is None:
        return written
    if written is not out:
        cnp.PyArray_CopyInto(out, written)
    return out
