"""Flattens Python lists of values, of lists or of arrays.

Converting an unusual item, and even allocating, can run code that changes the lists. So no size
or item is trusted across either.
"""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from .._kernels.buffers cimport allocate
from .strings cimport in_text
from .column cimport INTEGERS, KEYS, NULL_FAULT, REALS, Column, Content, new_column, place_of

import numbers
import operator
import sys
from collections.abc import Iterable, Mapping, Sized

import numpy as np

from .arrays import as_array, tensors_as_arrays
from .tensors import is_tensor


cdef extern from "Python.h":
    Py_ssize_t size_of "PySequence_Fast_GET_SIZE"(object sequence)
    PyObject **items_of "PySequence_Fast_ITEMS"(object sequence)
    bint is_int "PyLong_CheckExact"(PyObject *item)
    bint is_bool "PyBool_Check"(PyObject *item)
    double read_float "PyFloat_AS_DOUBLE"(PyObject *item)
    bint is_float "PyFloat_CheckExact"(PyObject *item)
    bint is_str "PyUnicode_CheckExact"(PyObject *item)
    bint is_ascii "PyUnicode_IS_COMPACT_ASCII"(PyObject *item)
    Py_ssize_t length_of "PyUnicode_GET_LENGTH"(PyObject *item)
    const void *characters_of "PyUnicode_DATA"(PyObject *item)
    const char *PyUnicode_AsUTF8AndSize(object item, Py_ssize_t *size) except NULL
    long long read_int "PyLong_AsLongLongAndOverflow"(PyObject *item, int *overflow)

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *address)

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT8 = np.dtype(np.uint8)
cdef Py_ssize_t ITEMS_AHEAD = 16, USUAL_STRING_BYTES = 16, MAX_STRANGERS = 256


cdef inline bint is_sequence(item) noexcept:
    return type(item) is list or type(item) is tuple


cdef bint is_null(item) except -1:
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None)


cdef bint is_null_bag(item) except -1:
    """pandas fills the gaps in a column of lists with NaN."""
    return is_null(item) or (isinstance(item, float) and item != item)


cdef bint is_bag(item) except -1:
    if is_sequence(item):
        return True
    if cnp.PyArray_Check(item):
        return cnp.PyArray_NDIM(item) > 0
    if isinstance(item, (int, str, float, bytes, bytearray, np.generic)):
        return False
    return (
        isinstance(item, Sized) and isinstance(item, Iterable) and not isinstance(item, Mapping)
        and getattr(item, "ndim", 1) > 0
    )


cdef class Flattener:
    cdef str name
    cdef Content content
    cdef cnp.ndarray storage, text, offsets
    cdef int64_t *words  # integers, doubles or where strings end in `text`; words[-1] is 0
    cdef int64_t count, capacity, text_size, bags_begun
    cdef int64_t signed_bits  # negative once any value is
    cdef int64_t first_unsigned  # the position of a value past int64, or -1
    cdef bint has_sets
    cdef list fault_positions, fault_codes, strangers

    cdef int reserve(self, int64_t more) except -1:
        if self.storage is not None and more <= self.capacity - self.count:
            return 0
        capacity = max(self.count + more, 2 * self.capacity)
        cdef cnp.ndarray storage = allocate((capacity + 1,), INT64)
        cdef int64_t *words = <int64_t *>storage.data + 1
        words[-1] = 0
        if self.count:
            memcpy(words, self.words, self.count * sizeof(int64_t))
        self.storage, self.words, self.capacity = storage, words, capacity
        return 0

    cdef inline void put(self, int64_t word) noexcept:
        self.words[self.count] = word
        self.count += 1

    cdef inline void put_real(self, double value) noexcept:
        memcpy(self.words + self.count, &value, sizeof(double))
        self.count += 1

    cdef inline void put_text(self, const void *characters, int64_t length) noexcept:
        memcpy(self.text.data + self.text_size, characters, length)
        self.text_size += length
        self.put(self.text_size)

    cdef int put_fault(self, stranger) except -1:
        """`stranger` is None for a null."""
        if self.strangers is None:
            self.fault_positions, self.fault_codes, self.strangers = [], [], [None, None]
        if stranger not in self.strangers and len(self.strangers) < MAX_STRANGERS - 1:
            self.strangers.append(stranger)
        elif stranger not in self.strangers:
            self.strangers[MAX_STRANGERS - 1:] = [stranger := "another type"]
        self.fault_positions.append(self.count)
        self.fault_codes.append(NULL_FAULT if stranger is None else self.strangers.index(stranger))
        self.put(self.text_size)
        return 0

    cdef int put_string(self, item) except -1:
        cdef Py_ssize_t length
        cdef const char *encoded
        try:
            encoded = PyUnicode_AsUTF8AndSize(item, &length)
        except UnicodeEncodeError:
            item = str.encode(item, "utf-8", "surrogatepass")
            encoded, length = <bytes>item, len(item)
        if self.text is None or length > self.text.shape[0] - self.text_size:
            size = 2 * (self.text_size + length) + USUAL_STRING_BYTES * (self.capacity - self.count)
            text = allocate((size,), UINT8)
            if self.text_size:
                memcpy(text.data, self.text.data, self.text_size)
            self.text = text
        self.put_text(encoded, length)
        return 0

    cdef int put_integer(self, value) except -1:
        cdef int overflow
        cdef int64_t word = PyLong_AsLongLongAndOverflow(value, &overflow)
        if not overflow:
            self.signed_bits |= word
        elif overflow < 0 or value >> 64:
            return self.put_fault(OverflowError)
        else:
            word = <int64_t><uint64_t>value
            self.first_unsigned = self.count if self.first_unsigned < 0 else self.first_unsigned
        self.put(word)
        return 0

    cdef int put_item(self, item) except -1:
        """Any item that `put_usual` leaves."""
        if isinstance(item, str):
            only_faults = self.count == len(self.fault_positions or ())
            if self.content == KEYS and (self.text is not None or only_faults):
                return self.put_string(item)
            return self.put_fault("str")
        if not isinstance(item, (int, float, np.generic)):
            if is_null(item):
                return self.put_fault(None)
            if is_bag(item):
                return self.put_fault(list)
            if cnp.PyArray_Check(item) or is_tensor(item):
                item = as_array(item, self.name).item()
        try:
            if self.content == REALS:
                if isinstance(item, (numbers.Real, np.bool_)) or type(item).__name__ == "bfloat16":
                    self.put_real(float(item))
                    return 0
            elif not isinstance(item, (bool, np.bool_)):
                value = operator.index(item)
                return self.put_integer(value) if self.text is None else self.put_fault("int")
        except OverflowError:
            return self.put_fault(OverflowError)
        except TypeError:
            pass
        return self.put_fault(type(item).__name__)

    cdef Py_ssize_t put_usual(self, PyObject **items, Py_ssize_t at, Py_ssize_t size) noexcept:
        """Goes as far as it can without running any Python code, and says how far."""
        cdef int overflow
        cdef int64_t word, bits = 0
        cdef int64_t *words = self.words + self.count - at
        cdef Py_ssize_t first = at
        if self.content == REALS:
            while at < size:
                if is_float(items[at]):
                    self.put_real(read_float(items[at]))
                elif is_int(items[at]) or is_bool(items[at]):
                    word = read_int(items[at], &overflow)
                    if overflow:
                        break
                    self.put_real(<double>word)
                else:
                    break
                at += 1
        elif self.text is not None:
            while at < size and is_str(items[at]) and is_ascii(items[at]):
                if length_of(items[at]) > self.text.shape[0] - self.text_size:
                    break
                if at + ITEMS_AHEAD < size:
                    prefetch(items[at + ITEMS_AHEAD])
                    prefetch(<char *>items[at + ITEMS_AHEAD] + 56)
                self.put_text(characters_of(items[at]), length_of(items[at]))
                at += 1
        else:
            while at < size and is_int(items[at]):
                if at + ITEMS_AHEAD < size:
                    prefetch(items[at + ITEMS_AHEAD])
                word = read_int(items[at], &overflow)
                if overflow:
                    break
                words[at] = word
                bits |= word
                at += 1
            self.count += at - first
            self.signed_bits |= bits
        return at

    cdef int put_sequence(self, sequence) except -1:
        cdef Py_ssize_t at = 0, size = size_of(sequence)
        self.reserve(size)
        while size_of(sequence) == size:
            at = self.put_usual(items_of(sequence), at, size)
            if at == size:
                return 0
            item = <object>items_of(sequence)[at]
            self.put_item(item)
            at += 1
        bag = "" if self.offsets is None else f"[{self.bags_begun - 1}]"
        raise ValueError(f"{self.name}{bag} changed size while the call was reading it")

    cdef int put_array(self, cnp.ndarray array) except -1:
        cdef bint is_real = cnp.PyArray_ISFLOAT(array) and cnp.PyArray_ITEMSIZE(array) <= 8
        cdef bint fits = cnp.PyArray_ISINTEGER(array) or (is_real and self.content == REALS)
        if array.ndim != 1 or not fits or self.text is not None:
            return self.put_sequence(list(array))
        cdef bint is_unsigned = cnp.PyArray_ISUNSIGNED(array)
        cdef int kind = cnp.NPY_FLOAT64 if self.content == REALS else (
            cnp.NPY_UINT64 if is_unsigned else cnp.NPY_INT64)
        cdef int64_t i, size = array.shape[0]
        self.reserve(size)
        if array.descr.type_num == cnp.NPY_INT32 and kind == cnp.NPY_INT64 and (
            cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_SIZE(array) == size
        ):
            for i in range(size):
                self.words[self.count + i] = (<cnp.int32_t *>array.data)[i]
        else:
            array = cnp.PyArray_FROM_OTF(array, kind, cnp.NPY_ARRAY_IN_ARRAY)
            size = min(size, cnp.PyArray_SIZE(array))
            memcpy(self.words + self.count, array.data, size * sizeof(int64_t))
        for i in range(self.count, self.count + (0 if self.content == REALS else size)):
            if self.words[i] < 0 and not is_unsigned:
                self.signed_bits = -1
            elif self.words[i] < 0 and self.first_unsigned < 0:
                self.first_unsigned = i
        self.count += size
        return 0

    cdef int put_bag(self, bag) except -1:
        if is_sequence(bag):
            return self.put_sequence(bag)
        if cnp.PyArray_CheckExact(bag) and cnp.PyArray_NDIM(bag):
            return self.put_array(bag)
        if is_bag(bag):
            self.has_sets |= isinstance(bag, (set, frozenset))
            if is_tensor(bag):
                return self.put_array(as_array(bag, f"{self.name}[{self.bags_begun - 1}]"))
            return self.put_sequence(bag.tolist() if hasattr(bag, "tolist") else list(bag))
        if is_null_bag(bag):
            return 0
        raise ValueError(
            f"{self.name}[{self.bags_begun - 1}] must be a list or an array, as others are, "
            f"not {type(bag).__name__}"
        )

    cdef int put_bags(self, bags) except -1:
        cdef Py_ssize_t at, size = size_of(bags), expected = 0
        for at in range(size):
            bag = <object>items_of(bags)[at]
            if is_sequence(bag):
                expected += size_of(bag)
            elif cnp.PyArray_Check(bag) and cnp.PyArray_NDIM(bag) == 1:
                expected += min(cnp.PyArray_DIM(bag, 0), <Py_ssize_t>1 << 24)
        self.reserve(expected)
        self.offsets = allocate((size + 1,), INT64)
        cdef int64_t *offsets = <int64_t *>self.offsets.data
        offsets[0] = 0
        for at in range(size + 1):
            if size_of(bags) != size:
                raise ValueError(
                    f"{self.name} changed size while the call was reading "
                    f"{self.name}[{max(at - 1, 0)}]"
                )
            if at < size:
                self.bags_begun += 1
                self.put_bag(owned(items_of(bags)[at]))
                offsets[at + 1] = self.count
        return 0

    cdef Column finish(self, too_large):
        cdef cnp.npy_intp size = self.count
        cdef int kind = cnp.NPY_FLOAT64 if self.content == REALS else cnp.NPY_INT64
        if self.first_unsigned >= 0:
            kind = cnp.NPY_UINT64
            if self.signed_bits < 0:
                raise too_large(
                    f"{place_of(self.name, self.offsets, self.first_unsigned)} is 2**63 or more "
                    "and another value is negative, which no 64-bit type can hold"
                )
        if self.text is not None:
            values = in_text(self.text, self.storage, size)
        else:
            values = cnp.PyArray_SimpleNewFromData(1, &size, kind, self.words)
            cnp.set_array_base(values, self.storage)
        faults = None
        if self.strangers is not None:
            faults = np.zeros(size, UINT8)
            faults[self.fault_positions] = self.fault_codes
        cdef Column column = new_column(values, self.offsets, faults, self.strangers)
        column.has_sets = self.has_sets
        return column


cdef inline object owned(PyObject *item):
    return <object>item


cdef bint holds_bags(items) except -1:
    for item in items:
        if type(item) is int or type(item) is str:
            return False
        if is_bag(item):
            return True
        if not is_null_bag(item):
            return False
    return False


cpdef Column flatten(items, str name, Content content):
    """`items` is a list or a tuple. Integers come as int64 or uint64, and reals as float64."""
    if not is_sequence(items):
        raise TypeError(f"{name} must be a list or a tuple, not {type(items).__name__}")
    cdef Flattener flattener = Flattener.__new__(Flattener)
    flattener.name, flattener.content, flattener.first_unsigned = name, content, -1
    if holds_bags(items):
        flattener.put_bags(tensors_as_arrays(items))
    else:
        flattener.put_sequence(items)
    return flattener.finish(IndexError if content == INTEGERS else ValueError)
