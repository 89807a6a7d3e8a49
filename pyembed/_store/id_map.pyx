"""IdMap: an `index_remapping` that is an array, a dict or a pair of arrays."""

cimport numpy as cnp
from libc.stdint cimport UINT32_MAX, int64_t, uint64_t

from .._kernels cimport contract as c, ids as i
from .._kernels.bag cimport RowMap
from .._kernels.buffers cimport describe_ints, shape_of
from .key_index cimport KeyIndex, renumber_entries

import numpy as np

from .key_index import RepeatedKey

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef class IdMap(RowMap):
    """Takes ids to rows: without `ids` by a dense array, read in place, and else by hashing."""

    def __cinit__(self, cnp.ndarray ids, cnp.ndarray rows not None):
        cdef c.pe_vector numbers
        describe_ints(rows, "index_remapping", &numbers)
        self.map.count = numbers.count
        if ids is not None:
            describe_ints(ids, "index_remapping", &numbers)
            self.hash(ids.ravel(), np.array(rows, INT64).ravel())
        else:
            narrow = numbers.type == c.PE_I32
            self.rows = np.require(rows, np.int32 if narrow else np.int64, ["C", "A"])
            self.map.kind = i.PE_DENSE_I32 if narrow else i.PE_DENSE_I64
            self.map.rows = self.rows.data

    cdef int hash(self, cnp.ndarray ids, cnp.ndarray rows) except -1:
        if len(ids) != len(rows):
            raise ValueError(f"index_remapping has {len(ids)} ids but {len(rows)} rows")
        cdef KeyIndex index
        try:
            index = KeyIndex(ids)
        except RepeatedKey as error:
            raise ValueError(f"index_remapping lists the id {ids[error.args[1]]} twice") from None
        self.ids, self.rows, self.buckets = index.words.view(INT64), rows, index.buckets
        if (self.ids == -1).any():
            raise ValueError("index_remapping cannot map the id -1, which means pruned")
        self.ids.flags.writeable = self.rows.flags.writeable = False
        self.map.kind, self.map.hash = i.PE_HASHED, index.native.hash
        if rows.max(initial=0) >= UINT32_MAX:
            self.map.rows = rows.data
        else:
            with nogil:
                renumber_entries(&self.map.hash, <const int64_t *>rows.data)
        return 0

    def stored(self):
        """What `restore` takes, or None unless the buckets of a hash table hold the rows."""
        if self.map.kind == i.PE_HASHED and not self.map.rows:
            return self.ids, self.rows, self.buckets, self.map.hash.seed

    @staticmethod
    def restore(
        cnp.ndarray ids not None, cnp.ndarray rows not None, cnp.ndarray buckets not None,
        uint64_t seed,
    ):
        """Reads none of the arrays: a lookup checks each row that it finds."""
        cdef KeyIndex index = KeyIndex.restore(ids, None, buckets, seed)
        cdef IdMap restored = IdMap(None, rows)
        if shape_of(rows) != shape_of(ids):
            raise ValueError(f"index_remapping has {len(ids)} ids but rows of {shape_of(rows)}")
        restored.ids, restored.buckets = index.words, index.buckets
        restored.map.kind, restored.map.hash = i.PE_HASHED, index.native.hash
        restored.map.rows = NULL
        return restored

    def __reduce__(self):
        return IdMap, (self.ids, self.rows)
