"""The keys of a vocabulary and their hash table, as they are at one moment."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport INT64_MIN, UINT32_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memset

from .._kernels.buffers cimport allocate, describe_ints, shape_of
from .._kernels.contract cimport int_at, pe_vector
from .._kernels.ids cimport pe_bucket
from .._kernels.runtime cimport run as run_kernel
from .._inputs.strings cimport Strings, between_offsets, decode, pe_string, pe_strings, string_at

import os
import threading

import numpy as np

from .._kernels.runtime import KernelFault


cdef extern from "Python.h":
    PyObject **items_of "PySequence_Fast_ITEMS"(object sequence)
    bint is_str "PyUnicode_Check"(PyObject *item)
    bint is_ascii "PyUnicode_IS_COMPACT_ASCII"(PyObject *item)
    Py_ssize_t length_of "PyUnicode_GET_LENGTH"(PyObject *item)
    const uint8_t *characters_of "PyUnicode_DATA"(PyObject *item)
    const char *as_utf8 "PyUnicode_AsUTF8AndSize"(PyObject *item, Py_ssize_t *size)
    void PyErr_Clear()

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *address)

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT64 = np.dtype(np.uint64), UINT8 = np.dtype(np.uint8)
cdef int64_t BUCKET_WORDS = sizeof(pe_bucket) // 8
MAX_KEYS = UINT32_MAX


class RepeatedKey(ValueError):
    """Its arguments are the message and the position of the repeat."""

    def __str__(self):
        return self.args[0]


cdef bint is_uint64(cnp.ndarray array) noexcept:
    return cnp.PyArray_ISUNSIGNED(array) and cnp.PyArray_ITEMSIZE(array) == 8


cdef cnp.ndarray as_stored(cnp.ndarray array, str name, tuple dtypes, tuple inner_shape):
    if array.dtype not in dtypes or not array.ndim or shape_of(array)[1:] != inner_shape:
        raise ValueError(
            f"the vocabulary is damaged: {name} is {array.dtype} with shape {shape_of(array)}"
        )
    return np.require(array, requirements=["C", "A", "E"]).view()


cdef cnp.ndarray with_capacity(cnp.ndarray array, int64_t used, int64_t capacity):
    cdef cnp.ndarray larger = allocate((capacity,), array.descr)
    larger[:used] = array[:used]
    return larger


cdef bint read_strs(PyObject **items, Py_ssize_t count, Py_ssize_t left, pe_string *to) noexcept:
    cdef Py_ssize_t i, length
    for i in range(count):
        if i + PE_HASH_AHEAD < left:
            prefetch(items[i + PE_HASH_AHEAD])
            prefetch(<char *>items[i + PE_HASH_AHEAD] + 56)  # where the text starts, or near it
        if not is_str(items[i]):
            return False
        if is_ascii(items[i]):
            to[i] = pe_string(characters_of(items[i]), length_of(items[i]))
            continue
        to[i].bytes = <const uint8_t *>as_utf8(items[i], &length)
        to[i].length = length
        if not to[i].bytes:
            PyErr_Clear()
            return False
    return True


cpdef int64_t first_absent(cnp.ndarray rows) except -2:
    """The position of the first -1 in what `find` gave, or else -1."""
    cdef const int64_t *row = <const int64_t *>rows.data
    cdef int64_t at, bits = 0
    for at in range(cnp.PyArray_SIZE(rows)):
        bits |= row[at]
    return int(rows.argmin()) if bits < 0 else -1


cdef int check_count(int64_t count) except -1:
    if count > UINT32_MAX:
        raise ValueError(f"a vocabulary holds at most {MAX_KEYS:,} keys, not {count:,}")
    return 0


cdef class KeyIndex:
    """It never changes for a reader. `extended` gives a successor, which may share its arrays and
    write to the parts of them that this one ignores.
    """

    def __init__(self, keys):
        """`keys` are Strings or 1-D integers, and are copied."""
        check_count(len(keys))
        if isinstance(keys, Strings):
            text, words = keys.pack()
        else:
            text, words = None, allocate((len(keys),), UINT64 if is_uint64(keys) else INT64)
            words[:] = keys
        self.hold(words, text)
        self.native.count = self.native.capacity
        self.rehash(0)
        self.may_share = True

    @staticmethod
    def restore(
        cnp.ndarray words not None, cnp.ndarray text, cnp.ndarray buckets not None, uint64_t seed
    ):
        """On what `stored` gave. Only sizes are checked: searching is safe whatever they hold."""
        cdef KeyIndex index = KeyIndex.__new__(KeyIndex)
        if text is None:
            index.hold(as_stored(words, "keys", (INT64, UINT64), ()), None)
        else:
            index.hold(
                as_stored(words, "offsets", (INT64,), ()), as_stored(text, "text", (UINT8,), ())
            )
        buckets = as_stored(buckets, "buckets", (UINT64,), (BUCKET_WORDS,))
        index.native.count = index.native.capacity
        check_count(max(index.native.count, len(buckets)))
        if not (len(buckets) and 0 <= index.native.count <= room_in(len(buckets))):
            raise ValueError(
                f"the vocabulary is damaged: it has {index.native.count} keys "
                f"and {len(buckets)} buckets"
            )
        index.hold_buckets(buckets, seed)
        index.is_stored = True
        return index

    def stored(self):
        """Words, text, buckets and seed, which depend on the keys alone and will not change."""
        cdef KeyIndex index = self
        if not self.is_stored:
            index = self.sibling()
            index.rehash(0)
        return *self.contents(), index.buckets.view(), index.native.hash.seed

    def contents(self):
        """Views of the integers and None, or of the strings' offsets and text."""
        if self.text is None:
            return self.words[:self.native.count], None
        text = self.text[:] if self.is_stored else self.text[:self.words[self.native.count]]
        return self.words[:self.native.count + 1], text

    def __len__(self):
        return self.native.count

    @property
    def has_strings(self):
        return self.native.has_strings

    @property
    def nbytes(self):
        text = self.contents()[1]  # the room after it is address space that nothing has touched
        return self.words.nbytes + self.buckets.nbytes + (0 if text is None else len(text))

    cdef int hold(self, cnp.ndarray words, cnp.ndarray text) except -1:
        self.words, self.text, self.native.has_strings = words, text, text is not None
        self.native.words = <int64_t *>words.data
        self.native.capacity = min(words.shape[0] - self.native.has_strings, <int64_t>UINT32_MAX)
        if text is not None:
            self.native.text, self.native.text_capacity = <uint8_t *>text.data, text.shape[0]
        return 0

    cdef int hold_buckets(self, cnp.ndarray buckets, uint64_t seed) except -1:
        self.buckets = buckets
        self.native.hash = pe_id_hash(<pe_bucket *>buckets.data, buckets.shape[0], seed)
        return 0

    cdef KeyIndex sibling(self):
        cdef KeyIndex index = KeyIndex.__new__(KeyIndex)
        index.native = self.native
        index.words, index.text, index.buckets = self.words, self.text, self.buckets
        return index

    cdef int rehash(self, uint64_t seed, bint only_grows=False) except -1:
        cdef pe_id_hash old = self.native.hash
        _old_buckets = self.buckets  # keeps them alive
        cdef cnp.ndarray buckets = allocate((buckets_for(self.native.count), BUCKET_WORDS), UINT64)
        cdef int64_t[2] twins
        cdef pe_keys_status status = PE_KEYS_COLLIDE
        while status == PE_KEYS_COLLIDE:
            self.hold_buckets(buckets, seed)
            with nogil:
                memset(buckets.data, 0, self.native.hash.num_buckets * sizeof(pe_bucket))
                if only_grows and seed == old.seed:
                    status = move_entries(&old, &self.native.hash)
                else:
                    status = hash_stored_keys(&self.native, twins)
            seed = random_seed() if status == PE_KEYS_COLLIDE else seed
        if status == PE_KEY_REPEATED:
            key = self.keys_at(np.array([twins[0]])).item()
            message = f"keys[{twins[1]}] repeats keys[{twins[0]}], which is {key!r:.80}"
            raise RepeatedKey(message, twins[1])
        return 0

    cdef bint has_no_row(self) noexcept:
        if self.native.has_strings or is_uint64(self.words):
            return False
        return 0 < find_entry(&self.native.hash, <uint64_t>INT64_MIN) <= self.native.count

    def refuse_no_row(self):
        if self.has_no_row():
            raise ValueError(f"keys holds {INT64_MIN}, which is NO_ROW and stands for no key")

    def find(self, keys, str name, int64_t absent):
        """The row of each key, flat."""
        cdef pe_key_run[2] runs
        describe_run(keys, name, self, runs)
        runs[1].position = runs[0].keys.count
        return resolve(runs, 1, absent)

    def find_strs(self, list keys not None, int64_t absent):
        """`find`, reading the objects' own bytes under the GIL. None unless all are plain text."""
        cdef Py_ssize_t at, count = len(keys)
        if not (self.native.has_strings and count and is_str(items_of(keys)[0])):
            return None
        cdef cnp.ndarray rows = allocate((count,), INT64)
        if len(keys) != count:  # allocating can run any code
            return None
        cdef pe_strings strings
        cdef pe_keys sought
        memset(&strings, 0, sizeof(strings))
        cdef pe_string[STRING_BLOCK] block
        sought.strings, strings.items = &strings, block
        for at in range(0, count, STRING_BLOCK):
            sought.count = min(<Py_ssize_t>STRING_BLOCK, count - at)
            if not read_strs(items_of(keys) + at, sought.count, count - at, block):
                return None
            find_keys(&self.native, &sought, 0, sought.count, absent, <int64_t *>rows.data + at)
        return rows

    def keys_at(self, cnp.ndarray rows not None):
        """An array like `rows`, of integers or of str. NO_ROW gives itself, or else None."""
        cdef cnp.ndarray found = allocate(shape_of(rows), self.words.descr)
        cdef cnp.ndarray flat = rows if rows.ndim == 1 else rows.ravel()
        cdef int64_t *words = <int64_t *>found.data
        cdef int64_t row, at = 0, count = cnp.PyArray_SIZE(found)
        cdef pe_vector numbers
        cdef bint has_gaps = False, is_signed = not is_uint64(rows)
        describe_ints(flat, "rows", &numbers)
        with nogil:
            while at < min(count, numbers.count):
                row = int_at(&numbers, at)
                if 0 <= row < self.native.count:
                    words[at] = row if self.native.has_strings else self.native.words[row]
                elif row == INT64_MIN and is_signed:
                    words[at], has_gaps = row, True
                else:
                    break
                at += 1
        if at < count:
            raise KernelFault("index", at)
        if not self.native.has_strings:
            if has_gaps and (is_uint64(found) or self.has_no_row()):
                return np.where(rows == INT64_MIN, None, found)
            return found
        cdef pe_string string
        cdef cnp.ndarray strings = np.empty(count, object)
        for at in range(count):
            if at + PE_HASH_AHEAD < count and words[at + PE_HASH_AHEAD] >= 0:
                prefetch(self.native.words + words[at + PE_HASH_AHEAD])
            if at + PE_HASH_AHEAD // 2 < count and words[at + PE_HASH_AHEAD // 2] >= 0:
                prefetch(stored_string(&self.native, words[at + PE_HASH_AHEAD // 2]).bytes)
            if words[at] == INT64_MIN:
                continue
            string = stored_string(&self.native, words[at])
            if string.length < 0:
                raise ValueError(
                    f"the vocabulary is damaged: string {words[at]} lies outside its text"
                )
            text = decode(string)
            Py_INCREF(text)
            Py_XDECREF((<PyObject **>strings.data)[at])
            (<PyObject **>strings.data)[at] = <PyObject *>text
        return strings.reshape(shape_of(found))

    cdef tuple extended(self, keys):
        """The successor that has all `keys`, and their rows. One thread at a time may call it."""
        cdef pe_key_run run
        describe_run(keys, "keys", self, &run)
        cdef pe_keys added = run.keys
        if not added.count:
            return self, allocate((0,), INT64)
        if not self.may_share:
            rows = self.find(keys, "keys", -1)
            if rows.min() >= 0:
                return self, rows
        cdef KeyIndex index = self.successor(keys)
        if self.native.count and self.text is None and is_uint64(keys) != is_uint64(self.words):
            index.agree_on_sign(keys)
        self.may_share = False  # until the successor is whole, so an error leaves nothing behind
        rows = index.add(&added)
        if index.has_no_row() and not self.has_no_row():
            index.refuse_no_row()
        index.may_share = True
        return index, rows

    cdef KeyIndex successor(self, keys):
        if not self.native.count:
            return KeyIndex(keys[np.empty(0, INT64)])
        if self.may_share:
            return self.sibling()
        words, text = self.contents()
        return KeyIndex(words if text is None else between_offsets(text, words, "the vocabulary"))

    cdef int agree_on_sign(self, cnp.ndarray keys) except -1:
        """Changes between int64 and uint64 if the new keys need it and the old ones allow it."""
        needs_sign = keys.astype(INT64, copy=False) < 0
        if needs_sign.any():
            needs_sign &= self.find(keys, "keys", -1) < 0
        if not needs_sign.any():
            return 0
        if self.words[:self.native.count].view(INT64).min() < 0:
            at = needs_sign.argmax()
            raise ValueError(
                f"keys[{at}] = {keys[at]} does not fit beside the vocabulary's {self.words.dtype} "
                "keys: no 64-bit type holds both negative keys and keys from 2**63"
            )
        return self.hold(self.words.view(UINT64 if is_uint64(keys) else INT64), None)

    cdef cnp.ndarray add(self, const pe_keys *keys):
        cdef cnp.ndarray rows = allocate((keys.count,), INT64)
        cdef int64_t position = 0
        cdef pe_keys_status status
        while True:
            with nogil:
                status = add_keys(&self.native, keys, &position, <int64_t *>rows.data)
            if status == PE_KEYS_DONE:
                return rows
            if status == PE_KEYS_COLLIDE:
                self.rehash(random_seed())
            else:
                self.make_room(string_at(keys.strings, position).length if keys.strings else 0)

    cdef int make_room(self, int64_t length) except -1:
        """Small steps keep the buckets and the words under 32 bytes a key."""
        cdef int64_t used, count = self.native.count
        check_count(count + 1)
        words, text = self.words, self.text
        if count == self.native.capacity:
            words = with_capacity(words, len(words), len(words) + count // 8 + 1)
        if text is not None:
            used = self.native.words[count]
            if length > self.native.text_capacity - used:
                text = with_capacity(text, used, 2 * used + length)
        self.hold(words, text)
        if count >= room_in(self.native.hash.num_buckets):
            self.rehash(self.native.hash.seed, True)
        return 0


cdef class Extender:
    """Lets one call at a time replace an index. Being compiled, it cannot be interrupted between
    taking its turn and arranging to give it back.
    """

    cdef object lock
    cdef bint is_busy

    def __cinit__(self):
        self.lock = threading.RLock()

    def extend(self, holder, keys):
        """Gives `holder._index` the keys, and returns their rows."""
        with self.lock:
            if self.is_busy:
                raise RuntimeError("extend was called inside extend, as by a signal handler")
            self.is_busy = True
            try:
                holder._index, rows = (<KeyIndex?>holder._index).extended(keys)
            finally:
                self.is_busy = False
        return rows


cdef int describe_keys(keys, str name, pe_key_run *run) except -1:
    """All of `keys`, which are Strings or integers."""
    memset(run, 0, sizeof(pe_key_run))
    if type(keys) is Strings:
        run.keys.strings = &(<Strings>keys).native
        run.keys.count = run.keys.strings.count
    else:
        describe_ints(<cnp.ndarray?>keys, name, &run.keys.integers)
        run.keys.count = run.keys.integers.count
    return 0


cdef int describe_run(keys, str name, KeyIndex index, pe_key_run *run) except -1:
    """Through `index`, unless it is None."""
    cdef bint are_strings = type(keys) is Strings
    describe_keys(keys, name, run)
    if index is None:
        if are_strings and run.keys.count:
            raise TypeError(f"{name} holds strings, which need a Vocabulary as index_remapping")
        return 0
    if are_strings != index.native.has_strings and run.keys.count and index.native.count:
        given, held = ("strings", "integers") if are_strings else ("integers", "strings")
        raise TypeError(f"{name} holds {given}, but the vocabulary's keys are {held}")
    run.vocabulary, run.num_rows = &index.native, index.native.count
    return 0


cdef cnp.ndarray resolve(const pe_key_run *runs, int64_t num_runs, int64_t absent):
    cdef cnp.ndarray ids = allocate((runs[num_runs].position,), INT64)
    cdef pe_resolve job = pe_resolve(
        runs=runs, num_runs=num_runs, absent=absent, ids=<int64_t *>ids.data
    )
    cdef double cost = 0
    cdef int64_t at
    for at in range(num_runs):
        cost += key_cost(runs + at) * (runs[at + 1].position - runs[at].position)
    run_kernel(resolve_keys, &job, cost)
    return ids


cdef uint64_t random_seed() except? 0:
    return int.from_bytes(os.urandom(8), "little")
