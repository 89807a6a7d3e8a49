"""The keys of a vocabulary and their hash table, as they are at one moment."""

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memset

from .arrays cimport allocate, contiguous, shape_of
from .strings cimport Strings, between_offsets, decode, pe_string, pe_strings, string_at

import os

import numpy as np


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

cdef extern from "lookup/vocabulary.h" nogil:
    enum:
        PE_HASH_BLOCK, PE_HASH_AHEAD

    ctypedef struct pe_bucket:
        pass

    ctypedef struct pe_id_hash:
        pe_bucket *buckets
        uint64_t num_buckets, seed

    ctypedef struct pe_vocabulary:
        pe_id_hash hash
        int64_t count, capacity, text_capacity
        int64_t *words
        uint8_t *text
        bint has_strings

    ctypedef struct pe_keys:
        const int64_t *integers
        const pe_strings *strings
        int64_t count
        bint other_sign

    ctypedef enum pe_keys_status:
        PE_KEYS_DONE, PE_KEYS_NEED_ROOM, PE_KEYS_COLLIDE, PE_KEY_REPEATED

    int64_t buckets_for(int64_t num_ids)
    int64_t room_in(int64_t num_buckets)
    pe_string stored_string(const pe_vocabulary *vocabulary, int64_t row)
    void find_keys(
        const pe_vocabulary *vocabulary, const pe_keys *keys, int64_t begin, int64_t end,
        int64_t absent, int64_t *rows,
    )
    pe_keys_status add_keys(
        pe_vocabulary *vocabulary, const pe_keys *keys, int64_t *position, int64_t *rows
    )
    pe_keys_status hash_stored_keys(const pe_vocabulary *vocabulary, int64_t *twins)

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), UINT64 = np.dtype(np.uint64), UINT8 = np.dtype(np.uint8)
cdef int64_t BUCKET_WORDS = sizeof(pe_bucket) // 8
MAX_KEYS = UINT32_MAX


cdef bint is_uint64(cnp.ndarray array) noexcept:
    return cnp.PyArray_ISUNSIGNED(array) and cnp.PyArray_ITEMSIZE(array) == 8


cdef cnp.ndarray as_words(cnp.ndarray integers):
    if not cnp.PyArray_ISINTEGER(integers):
        raise TypeError(f"keys must hold integers or strings, not {integers.dtype}")
    words = contiguous(integers, UINT64 if is_uint64(integers) else INT64)
    return words if cnp.PyArray_ISALIGNED(words) else words.copy()


cdef cnp.ndarray as_stored(cnp.ndarray array, str name, tuple dtypes, tuple inner_shape):
    if array.dtype not in dtypes or not array.ndim or shape_of(array)[1:] != inner_shape:
        raise ValueError(
            f"the vocabulary is damaged: {name} is {array.dtype} with shape {shape_of(array)}"
        )
    return np.require(array, requirements="CAE").view()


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


cdef int check_count(int64_t count) except -1:
    if count > UINT32_MAX:
        raise ValueError(f"a vocabulary holds at most {MAX_KEYS:,} keys, not {count:,}")
    return 0


cdef class KeyIndex:
    """It never changes for a reader. `extended` gives a successor, which may share its arrays and
    write to the parts of them that this one ignores.
    """

    cdef pe_vocabulary native
    cdef cnp.ndarray words, text, buckets
    cdef bint may_share  # this process built the arrays, and no successor has written to them
    cdef bint is_stored  # they were given, and nobody will write to them

    def __init__(self, keys):
        """`keys` are Strings or 1-D integers, and are copied."""
        check_count(len(keys))
        if isinstance(keys, Strings):
            text, words = keys.pack()
        else:
            text, words = None, as_words(keys)
            if words is keys:
                words = with_capacity(words, len(words), len(words))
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
        return sum([a.nbytes for a in (self.words, self.text, self.buckets) if a is not None])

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

    cdef int rehash(self, uint64_t seed) except -1:
        cdef cnp.ndarray buckets = allocate((buckets_for(self.native.count), BUCKET_WORDS), UINT64)
        cdef int64_t[2] twins
        cdef pe_keys_status status = PE_KEYS_COLLIDE
        while status == PE_KEYS_COLLIDE:
            self.hold_buckets(buckets, seed)
            with nogil:
                memset(buckets.data, 0, self.native.hash.num_buckets * sizeof(pe_bucket))
                status = hash_stored_keys(&self.native, twins)
            seed = random_seed() if status == PE_KEYS_COLLIDE else seed
        if status == PE_KEY_REPEATED:
            key = self.keys_at(np.array([twins[0]])).item()
            raise ValueError(f"keys[{twins[1]}] repeats keys[{twins[0]}], which is {key!r:.80}")
        return 0

    cdef object describe(self, keys, str name, pe_keys *described):
        """Returns what must stay alive."""
        cdef bint are_strings = isinstance(keys, Strings)
        memset(described, 0, sizeof(pe_keys))
        if are_strings:
            described.strings = &(<Strings>keys).native
            described.count = described.strings.count
        else:
            keys = as_words(<cnp.ndarray?>keys)
            described.integers = <const int64_t *>(<cnp.ndarray>keys).data
            described.count = cnp.PyArray_SIZE(keys)
            described.other_sign = is_uint64(keys) != is_uint64(self.words)
        if are_strings != self.native.has_strings and described.count and self.native.count:
            given, held = ("strings", "integers") if are_strings else ("integers", "strings")
            raise TypeError(f"{name} holds {given}, but the vocabulary's keys are {held}")
        return keys

    def find(self, keys, str name, int64_t absent):
        """The row of each key, flat."""
        cdef pe_keys sought
        keys = self.describe(keys, name, &sought)
        cdef cnp.ndarray rows = allocate((sought.count,), INT64)
        if not self.native.count:
            rows.fill(absent)
            return rows
        with nogil:
            find_keys(&self.native, &sought, 0, sought.count, absent, <int64_t *>rows.data)
        return rows

    def find_strs(self, list keys not None, int64_t absent):
        """`find`, reading the objects' own bytes under the GIL. None unless all are plain text."""
        cdef Py_ssize_t at, count = len(keys)
        if not (self.native.has_strings and count and is_str(items_of(keys)[0])):
            return None
        cdef cnp.ndarray rows = allocate((count,), INT64)
        cdef pe_string[PE_HASH_BLOCK] block
        cdef pe_strings strings
        cdef pe_keys sought = pe_keys(integers=NULL, strings=&strings, count=0, other_sign=False)
        memset(&strings, 0, sizeof(strings))
        strings.items = block
        if len(keys) != count:  # allocating can run any code
            return None
        for at in range(0, count, PE_HASH_BLOCK):
            sought.count = min(<Py_ssize_t>PE_HASH_BLOCK, count - at)
            if not read_strs(items_of(keys) + at, sought.count, count - at, block):
                return None
            find_keys(&self.native, &sought, 0, sought.count, absent, <int64_t *>rows.data + at)
        return rows

    def keys_at(self, cnp.ndarray rows not None):
        """An array like `rows`, of integers or of str."""
        if self.text is None:
            return np.asarray(self.words[:self.native.count].take(rows))
        cdef pe_string string
        cdef int64_t row
        found = []
        for row in rows.ravel().tolist():
            if not 0 <= row < self.native.count:
                raise IndexError(f"row {row} is out of range for {self.native.count} keys")
            string = stored_string(&self.native, row)
            if string.length < 0:
                raise ValueError(f"the vocabulary is damaged: string {row} lies outside its text")
            found.append(decode(string))
        return np.array(found, object).reshape(shape_of(rows))

    def extended(self, keys):
        """The successor that has all `keys`, and their rows. One thread at a time may call it."""
        cdef pe_keys added
        keys = self.describe(keys, "keys", &added)
        if not added.count:
            return self, allocate((0,), INT64)
        if not self.may_share:
            rows = self.find(keys, "keys", -1)
            if rows.min() >= 0:
                return self, rows
        cdef KeyIndex index = self.successor(keys)
        if added.other_sign and self.native.count:
            index.agree_on_sign(keys)
        added.other_sign = self.may_share = False
        rows = index.add(&added)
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
        bits = keys.view(INT64)
        if bits.min() >= 0:
            return 0
        if self.words[:self.native.count].view(INT64).min() < 0:
            at = (bits < 0).argmax()
            raise ValueError(
                f"keys[{at}] = {keys[at]} does not fit beside the vocabulary's {self.words.dtype} "
                "keys: no 64-bit type holds both negative keys and keys from 2**63"
            )
        return self.hold(self.words.view(keys.descr), None)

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
        """Small steps keep the buckets, the words and the spare text under 32 bytes a key."""
        cdef int64_t used, count = self.native.count
        check_count(count + 1)
        words, text = self.words, self.text
        if count == self.native.capacity:
            words = with_capacity(words, len(words), len(words) + count // 8 + 1)
        if text is not None:
            used = self.native.words[count]
            if length > self.native.text_capacity - used:
                text = with_capacity(text, used, used + length + max(count, used // 256))
        self.hold(words, text)
        if count >= room_in(self.native.hash.num_buckets):
            self.rehash(self.native.hash.seed)
        return 0


cdef uint64_t random_seed() except? 0:
    return int.from_bytes(os.urandom(8), "little")
