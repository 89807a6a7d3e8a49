"""The keys that a Store is given or gives back."""

cimport numpy as cnp
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from .buffers cimport allocate

import numpy as np


cdef extern from "lookup/live_keys.h":
    enum:
        PE_KEY_LENGTH_BITS

cdef extern from "store/key_list.h" nogil:
    enum:
        PE_NUM_QUANTILES

    uint64_t pe_lasting_hash(const pe_key_list *keys, int64_t at)
    void pe_draw_rows(
        const pe_key_list *keys, uint64_t seed, const float *quantiles, int64_t dim, float *rows
    )

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT8 = np.dtype(np.uint8), UINT64 = np.dtype(np.uint64)
MAX_KEY_BYTES, NUM_QUANTILES = (1 << PE_KEY_LENGTH_BITS) - 1, PE_NUM_QUANTILES


cdef class KeyList:
    """A private, checked copy of some keys: int64 words, or offsets into `text`."""

    def __cinit__(self, cnp.ndarray words not None, cnp.ndarray text, str kind not None):
        """Takes over both arrays."""
        self.words, self.text, self.kind = words, text, kind
        if not (words.ndim == 1 and words.dtype == INT64 and cnp.PyArray_ISCARRAY_RO(words)):
            raise ValueError("the words of keys must be contiguous int64")
        self.native = pe_key_list(words.shape[0], <int64_t *>words.data, NULL)
        if (text is not None) != (kind == "strings"):
            raise ValueError(f"{kind} keys do not fit their text")
        if text is None:
            return
        cdef const int64_t *starts = self.native.words
        cdef int64_t at, count = self.native.count - 1
        cdef bint fit = count >= 0 and starts[0] == 0 and starts[count] == text.nbytes
        for at in range(count):
            fit = fit and starts[at] <= starts[at + 1]
            if fit and (starts[at + 1] - starts[at]) >> PE_KEY_LENGTH_BITS:
                raise ValueError(
                    f"keys[{at}] takes {starts[at + 1] - starts[at]:,} bytes, "
                    f"but a key may take {MAX_KEY_BYTES:,}"
                )
        if not (fit and cnp.PyArray_ISCARRAY_RO(text)):
            raise ValueError("the keys are damaged: their offsets do not fit their text")
        self.native.count, self.native.text = count, <uint8_t *>text.data

    def __len__(self):
        return self.native.count

    def hashes(self):
        """For each key, 64 bits that are the same in every process."""
        cdef cnp.ndarray hashes = allocate((self.native.count,), UINT64)
        cdef int64_t at
        with nogil:
            for at in range(self.native.count):
                (<uint64_t *>hashes.data)[at] = pe_lasting_hash(&self.native, at)
        return hashes

    def draw_rows(self, uint64_t seed, quantiles, int64_t dim):
        """A float32 row for each key, drawn from NUM_QUANTILES values by the key and the seed."""
        cdef cnp.ndarray values = np.array(quantiles, np.float32).reshape(NUM_QUANTILES)
        cdef cnp.ndarray rows = allocate((self.native.count, dim), values.descr)
        with nogil:
            pe_draw_rows(&self.native, seed, <float *>values.data, dim, <float *>rows.data)
        return rows

    def to_array(self):
        """Integers, or `str` objects."""
        if self.text is None:
            return self.words.view(UINT64) if self.kind == "unsigned" else self.words
        cdef const int64_t *starts = self.native.words
        cdef int64_t at
        strings = np.empty(self.native.count, object)
        strings[:] = [
            PyUnicode_DecodeUTF8(
                self.text.data + starts[at], starts[at + 1] - starts[at], "surrogatepass"
            )
            for at in range(self.native.count)
        ]
        return strings


def integer_keys(cnp.ndarray values not None):
    """From at least one integer of any type."""
    cdef cnp.ndarray words = cnp.PyArray_FROM_OTF(
        values, cnp.NPY_INT64,
        cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_FORCECAST | cnp.NPY_ARRAY_ENSURECOPY,
    )
    cdef int64_t at, signs = 0
    for at in range(cnp.PyArray_SIZE(words)):
        signs |= (<int64_t *>words.data)[at]
    if signs >= 0:
        return KeyList(words, None, "small")
    return KeyList(words, None, "unsigned" if cnp.PyArray_ISUNSIGNED(values) else "signed")


cdef KeyList copy_of(const pe_key_list *keys, str kind):
    cdef bint has_text = kind == "strings"
    cdef cnp.ndarray words = np.zeros(keys.count + has_text, INT64), text = None
    if keys.count:
        memcpy(words.data, keys.words, words.shape[0] * sizeof(int64_t))
    if has_text:
        text = allocate((words[keys.count],), UINT8)
        if keys.count:
            memcpy(text.data, keys.text, text.shape[0])
    return KeyList(words, text, kind)
