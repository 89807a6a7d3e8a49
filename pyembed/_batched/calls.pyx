"""Reads the arguments of a table-batched call, in each of its forms, into one set of arrays."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from .._inputs.arrays cimport as_flag, as_integer_vector
from .._inputs.bags cimport Bags, add_up, checked, read_bags
from .._kernels.buffers cimport allocate, describe_ints
from .._kernels.bag cimport Features, batch_size
from .._kernels.contract cimport int_at, pe_vector
from .._kernels.store cimport is_keyed
from .._store.id_map cimport IdMap
from .._store.key_index cimport KeyIndex, describe_run, pe_key_run, resolve
from .._store.live_keys cimport describe_live_run
from .pinning cimport Pinner

from collections.abc import Mapping, Set

import numpy as np

from .._inputs.arrays import tensors_as_arrays
from .._ops.reorder import reorder_requests
from .._store.collection import Collection
from .._store.vocabulary import Vocabulary
from .features import one_for_each, read_offsets
from .frames import columns_named

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


@cython.freelist(4)
@cython.no_gc
cdef class Call:
    """Bags for `Features`, feature by feature; or, with `candidates`, request by request.

    Attributes:
        features: Those of the TableBatch, with the version of each table that the ids are for.
        ids: 1-D integers. Keys have been looked up, and an unknown one gives -1.
        offsets: One more than there are bags. The kernel checks them.
        weights: None, or a float for each id.
        candidates: None, or how many each request has. One with none has no bags.
        broadcast: With `candidates`, a byte for each feature: 1 if a request has one bag of it.
    """

    def describe(self, position):
        """The id at this position as the caller gave it, and where."""
        cdef Bags part
        if self.kept is not None:
            position = self.kept[position]
        for part in self.parts:
            if position < len(part.indices):
                return part.describe(position)
            position -= len(part.indices)

    def arrays(self):
        """Those of the caller's arrays that were read in place."""
        cdef Bags part
        return [each for part in self.parts for each in (part.indices, part.offsets, part.weights)]


cdef inline int64_t *int64s(cnp.ndarray array) noexcept:
    return <int64_t *>array.data


cdef cnp.ndarray room_for_runs(int64_t count):
    return allocate(((count + 1) * sizeof(pe_key_run) // 8,), INT64)


cdef class CallReader:
    """The lists have an entry for each feature. `paddings` are a Collection's keys, or None."""

    cdef list features, remappings, vocabularies, paddings, takes_keys, names, labels, weight_labels
    cdef Pinner pinner
    cdef int64_t count
    cdef bint has_keys, takes_weights, is_pooled

    def __cinit__(
        self, list features, list tables, list remappings, list paddings, Pinner pinner not None
    ):
        self.features, self.remappings = features, remappings
        self.paddings, self.pinner = paddings, pinner
        self.vocabularies = [each if isinstance(each, Vocabulary) else None for each in remappings]
        self.count, self.names = len(features), [feature.name for feature in features]
        self.labels = [f"indices[{name!r}]" for name in self.names]
        self.weight_labels = [f"per_sample_weights[{name!r}]" for name in self.names]
        self.takes_keys = [
            vocabulary is not None or isinstance(table, Collection)
            for vocabulary, table in zip(self.vocabularies, tables)
        ]
        self.has_keys = any(self.takes_keys)
        self.takes_weights = all([feature.pooling in ("sum", "mean") for feature in features])
        self.is_pooled = features[0].pooling != "none"

    def read(self, indices, offsets, weights, lengths, bint may_pool=True, dict pinned=None):
        """The arguments of `TableBatch.__call__`. `pinned` has snapshots to use, by store."""
        cdef Call call = Call.__new__(Call)
        call.features = self.pinner.pin(pinned)
        if offsets is None and lengths is None:
            return self.read_columns(call, indices, weights, may_pool and self.is_pooled)
        self.read_flat(call, indices, "indices", weights, "per_sample_weights")
        keys = (<Bags>call.parts[0]).indices
        if lengths is None:
            call.offsets = as_integer_vector(offsets, "offsets")
        else:
            call.offsets = read_offsets(offsets, lengths, self.count, len(keys))
        call.ids = self.resolve_features(call, keys) if self.has_keys else keys
        return call

    cdef int read_flat(self, Call call, values, str name, weights, str weights_name) except -1:
        if weights is not None and not self.takes_weights:
            raise ValueError(f"{weights_name} needs 'sum' or 'mean' pooling on all features")
        if not cnp.PyArray_CheckExact(values) and isinstance(values, Mapping):
            raise TypeError(f"{name} must be flat, not a mapping, when offsets or lengths is given")
        cdef Bags bags = read_bags(
            values, None, None, None, weights, False, name, weights_name, self.has_keys,
            True, True,
        )
        if bags.count >= 0:
            raise ValueError(f"{name} must have 1 dimension, not 2")
        call.parts, call.weights = [bags], bags.weights
        return 0

    cdef KeyIndex describe_feature(
        self, Features features, int64_t feature, keys, str name, pe_key_run *run
    ):
        """The result must stay alive while the run is used."""
        vocabulary, rows = self.vocabularies[feature], features.arrays[feature]
        cdef KeyIndex index = None if vocabulary is None else vocabulary._index
        try:
            if is_keyed(rows):
                describe_live_run(keys, name, rows, self.paddings[feature], run)
            else:
                describe_run(keys, name, index, run)
        except TypeError as error:
            raise TypeError(f"{error} (feature {self.names[feature]!r})") from None
        if index is not None:
            run.num_rows = features.features[feature].rows.count
        elif self.remappings[feature] is not None:
            run.goes_to_hash = (<IdMap?>self.remappings[feature]).ids is not None
        return index

    cdef cnp.ndarray resolve_features(self, Call call, keys):
        cdef int64_t at, batch = batch_size(len(call.offsets), self.count)
        cdef cnp.ndarray firsts = allocate((self.count + 1,), INT64)
        for at in range(self.count + 1):
            int64s(firsts)[at] = at * batch
        offsets = checked(call.offsets, True, len(keys), "indices")
        return self.resolve_runs(call.features, keys, "indices", offsets, firsts)

    cdef cnp.ndarray resolve_runs(
        self, Features features, keys, str name, cnp.ndarray offsets, cnp.ndarray firsts
    ):
        """`firsts` are the bags at which features take turns. Both arrays are private and sound."""
        cdef int64_t at, count = len(firsts) - 1
        cdef cnp.ndarray memory = room_for_runs(count)
        cdef pe_key_run *runs = <pe_key_run *>memory.data
        indexes = []
        for at in range(count + 1):
            if at < min(count, self.count):
                indexes.append(self.describe_feature(features, at, keys, name, runs + at))
            elif at < count:
                runs[at] = runs[at - self.count]
            runs[at].first = runs[at].position = int64s(offsets)[int64s(firsts)[at]]
        return resolve(runs, count, -1)

    cdef Call read_columns(self, Call call, indices, weights, bint pools):
        if type(indices) is dict and all([name in <dict>indices for name in self.names]):
            columns = [(<dict>indices)[name] for name in self.names]  # as below, but quicker
        else:
            columns = columns_named(indices, self.names, "indices", needs_all=True)
        if columns is None:
            raise TypeError("give either offsets or lengths, or a mapping from features to bags")
        columns, weight_columns = tensors_as_arrays(columns), [None] * self.count
        if weights is not None:
            name = "per_sample_weights"
            weight_columns = columns_named(weights, self.names, name, needs_all=False)
            if weight_columns is None:
                raise TypeError("per_sample_weights must be a mapping by feature, as indices is")
        call.parts = [
            self.read_column(f, columns[f], weight_columns[f], pools) for f in range(self.count)
        ]
        self.join(call)
        return call

    cdef Bags read_column(self, int64_t feature, column, weights, bint pools):
        cdef Bags bags = read_bags(
            column, None, None, None, weights, False, self.labels[feature],
            self.weight_labels[feature], self.takes_keys[feature], True, True, pools,
        )
        if bags.weights is not None and self.features[feature].pooling not in ("sum", "mean"):
            raise ValueError(f"{bags.name} has weights, which need 'sum' or 'mean' pooling")
        if bags.count >= 0:
            return bags.flat()
        bags.count = len(bags.indices)  # one for each sample, so it needs no offsets
        return bags

    cdef int join(self, Call call) except -1:
        cdef Bags part
        cdef int64_t *starts
        cdef int64_t *own
        cdef int64_t feature, sample, total = 0, batch = (<Bags>call.parts[0]).count
        cdef cnp.ndarray memory = room_for_runs(self.count)
        cdef pe_key_run *runs = <pe_key_run *>memory.data
        for part in call.parts:
            if part.count != batch:
                raise ValueError(
                    f"{part.name} has {part.count} samples, but {self.labels[0]} has {batch}"
                )
        call.offsets = allocate((self.count * batch + 1,), INT64)
        indexes, weighted = [], []
        for feature, part in enumerate(call.parts):
            indexes.append(self.describe_feature(
                call.features, feature, part.indices, part.name, runs + feature
            ))
            runs[feature].position = total
            starts = int64s(call.offsets) + feature * batch
            own = NULL if part.offsets is None else int64s(part.offsets)
            for sample in range(batch):
                starts[sample] = total + (own[sample] if own else sample)
            if part.weights is not None:
                weighted.append((total, part.weights))
            total += runs[feature].keys.count
        int64s(call.offsets)[self.count * batch] = runs[self.count].position = total
        call.ids = resolve(runs, self.count, -1)
        if weighted:
            is_wide = any([weights.itemsize > 4 for _, weights in weighted])
            call.weights = np.ones(total, np.float64 if is_wide else np.float32)
            for start, weights in weighted:
                call.weights[start:start + len(weights)] = weights
        return 0

    cdef bytes read_broadcast(self, broadcast):
        if type(broadcast) is not list:
            if isinstance(broadcast, Mapping):
                given = one_for_each(self.names, broadcast, "broadcast", "feature")
                broadcast = [False if flag is None else flag for flag in given]
            elif isinstance(broadcast, (bool, Set)) or not np.iterable(broadcast):
                return (b"\1" if as_flag(broadcast, "broadcast") else b"\0") * self.count
        flags = bytes([as_flag(flag, "each entry of broadcast") for flag in broadcast])
        if len(flags) != self.count:
            raise ValueError(f"broadcast has {len(flags)} entries for {self.count} features")
        return flags

    def read_requests(self, lengths, values, candidates, weights, broadcast):
        """The arguments of `TableBatch.for_requests`."""
        cdef Call call = Call.__new__(Call)
        call.features = self.pinner.pin(None)
        self.read_flat(call, values, "values", weights, "weights")
        keys = (<Bags>call.parts[0]).indices
        sizes = as_integer_vector(lengths, "lengths")
        call.broadcast = self.read_broadcast(broadcast)
        call.candidates = count_candidates(candidates, call.broadcast, len(sizes))
        call.offsets = add_up(sizes, NULL, "values")
        if (total := int64s(call.offsets)[len(sizes)]) != len(keys):
            raise ValueError(f"lengths add up to {total}, but values has {len(keys)} entries")
        if not self.is_pooled or gains_by_reordering(call):
            call.kept, call.offsets, _ = reorder_requests(
                np.diff(call.offsets), np.arange(total), call.candidates,
                broadcast=list(call.broadcast),
            )
            call.candidates, keys = None, keys[call.kept]
            call.weights = None if call.weights is None else call.weights[call.kept]
            call.ids = self.resolve_features(call, keys) if self.has_keys else keys
            return call
        if has_idle_bags(call):
            drop_idle_bags(call)
            keys = keys[call.kept]
        if self.has_keys:
            keys = self.resolve_runs(call.features, keys, "values", call.offsets, first_bags(call))
        call.ids = keys
        return call


cdef cnp.ndarray count_candidates(candidates, bytes broadcast, int64_t num_lengths):
    """A private int64 copy, which agrees with the number of lengths."""
    cdef cnp.ndarray given = as_integer_vector(candidates, "candidates")
    cdef cnp.ndarray counts = allocate((len(given),), INT64)
    cdef pe_vector numbers
    describe_ints(given, "candidates", &numbers)
    total = 0
    for request in range(min(numbers.count, counts.shape[0])):
        int64s(counts)[request] = int_at(&numbers, request)
        if int64s(counts)[request] < 0:
            raise ValueError(f"candidates[{request}] = {given[request]} is not a length")
        total += <object>int64s(counts)[request]
    shared = broadcast.count(1)
    due = shared * len(counts) + (len(broadcast) - shared) * total
    if num_lengths != due:
        raise ValueError(
            f"lengths has {num_lengths} entries; {len(broadcast)} features with this broadcast "
            f"and these candidates need {due}"
        )
    if total >> 62:
        raise ValueError(f"candidates add up to {total}, which no result can hold")
    return counts


cdef bint gains_by_reordering(Call call) except -1:
    """Each feature of each request costs about as much to set up as twenty ids do to pool."""
    cdef int64_t requests = call.candidates.shape[0], bags = call.offsets.shape[0] - 1
    if requests < 32 or bags + int64s(call.offsets)[bags] > 16 * requests * len(call.broadcast):
        return False
    return 1 not in call.broadcast or call.candidates.max() <= 4


cdef bint has_idle_bags(Call call) except -1:
    for request in range(call.candidates.shape[0]):
        if not int64s(call.candidates)[request]:
            return 1 in call.broadcast
    return False


cdef int drop_idle_bags(Call call) except -1:
    """The broadcast bags of a request with no candidates go nowhere, so they are not read."""
    shared = call.broadcast.count(1)
    bags_of_each = shared + (len(call.broadcast) - shared) * call.candidates
    is_used, lengths = np.repeat(call.candidates > 0, bags_of_each), np.diff(call.offsets)
    call.kept = np.flatnonzero(np.repeat(is_used, lengths))
    call.offsets = add_up(lengths[is_used], NULL, "values")
    call.weights = None if call.weights is None else call.weights[call.kept]
    return 0


cdef cnp.ndarray first_bags(Call call):
    """Of each feature of each request, and then the number of bags."""
    cdef int64_t request, feature, count, bags, num_features = len(call.broadcast), at = 0
    cdef cnp.ndarray firsts = allocate((call.candidates.shape[0] * num_features + 1,), INT64)
    cdef const char *is_shared = call.broadcast
    int64s(firsts)[0] = 0
    for request in range(call.candidates.shape[0]):
        count = int64s(call.candidates)[request]
        for feature in range(num_features):
            bags = min(count, 1) if is_shared[feature] else count
            int64s(firsts)[at + 1] = int64s(firsts)[at] + bags
            at += 1
    return firsts
