"""Gives each call of a TableBatch one version of all its tables that change."""

cimport cython
from libc.stdint cimport int64_t

from .._kernels cimport ids as i
from .._kernels.bag cimport Features
from .._kernels.store cimport Snapshot, pin_all
from .._store.live_keys cimport find_ids

from .._store.keys import values_of


@cython.final
cdef class Changing:
    """A feature whose table changes. `store` is a place in a list, and `rows` a slice's range."""

    cdef int64_t feature, store
    cdef object rows, substitute
    cdef bint has_padding_key


cdef class Pinner:
    """The lists have an entry for each feature. The last two hold a Collection's keys, or None."""

    def __cinit__(self, Features features not None, list tables, list paddings, list substitutes):
        cdef Changing each
        self.features, self.changing, places = features, [], {}
        for feature, table in enumerate(tables[:features.count]):
            if getattr(table, "_changes", False):
                each = Changing()
                each.feature, each.rows = feature, getattr(table, "_range", None)
                each.store = places.setdefault(table._store, len(places))
                each.has_padding_key = paddings[feature] is not None
                each.substitute = substitutes[feature] and values_of(substitutes[feature])
                self.changing.append(each)
                # Or the version that it was described at would be pinned for ever.
                features.arrays[feature], features.features[each.feature].rows.count = None, 0
        self.stores = list(places)

    cdef Features pin(self, dict pinned):
        """`pinned` may have snapshots to use, by their stores."""
        if not self.changing:
            return self.features
        cdef Features features = self.features.copy()
        cdef Changing each
        cdef Snapshot rows
        cdef i.pe_feature *feature
        cdef list snapshots = pin_all(
            self.stores if pinned is None else [pinned.get(store, store) for store in self.stores]
        )
        for each in self.changing:
            rows = <Snapshot>snapshots[each.store]
            if each.rows is not None:
                rows = rows.sliced(each.rows)
            feature = features.features + each.feature
            features.arrays[each.feature], feature.rows = rows, rows.rows
            if each.has_padding_key:
                feature.padding = rows.keys.num_ids
            if each.substitute is not None:
                feature.substitute = find_ids(rows, each.substitute, "on_missing")[0]
                feature.on_missing = i.PE_SUBSTITUTE if feature.substitute >= 0 else i.PE_REFUSE
        return features
