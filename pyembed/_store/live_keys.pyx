"""Takes keys to their ids in a snapshot of a Collection."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from .._inputs.arrays cimport as_integers
from .._inputs.bags cimport Bags
from .._inputs.strings cimport Strings, pe_string
from .._kernels.key_list cimport KeyList
from .._kernels.store cimport Snapshot
from .key_index cimport describe_keys, first_absent, pe_key_run, resolve

import numpy as np

from .._inputs.nulls import NO_ROW
from .keys import keys_in_order
from .vocabulary import read_keys

cnp.import_array()


cpdef KeyList one_key(key, str name):
    """None stays None."""
    if key is None:
        return None
    try:
        listed = keys_in_order([key])
    except (TypeError, ValueError):
        listed = ()
    if len(listed) != 1:
        raise TypeError(f"{name} must be a key of the collection, not {key!r:.80}")
    return listed


cdef int describe_live_run(
    keys, str name, Snapshot snapshot, KeyList padding, pe_key_run *run
) except -1:
    """All of `keys`, which are Strings or integers. The other arguments must outlive the run."""
    describe_keys(keys, name, run)
    cdef bint are_strings = type(keys) is Strings
    if not run.keys.count:
        return 0
    if are_strings != snapshot.keys.has_strings and snapshot.kind != "none":
        given, held = ("strings", "integers") if are_strings else ("integers", "strings")
        raise TypeError(f"{name} holds {given}, but the collection's keys are {held}")
    run.live = snapshot.keys
    if padding is not None:
        if are_strings != (padding.text is not None):
            raise TypeError(f"padding_idx must be a key of the kind that {name} holds")
        run.padding.is_set, run.padding.integer = True, padding.native.words[0]
        if are_strings:
            run.padding.string = pe_string(padding.native.text, padding.native.words[1])
    return 0


cpdef cnp.ndarray find_ids(Snapshot snapshot, keys, str name, KeyList padding=None):
    """Flat, with -1 for each key that is not there."""
    cdef pe_key_run[2] runs
    if snapshot is None or not snapshot.has_keys:
        raise TypeError("the table has no keys")
    describe_live_run(keys, name, snapshot, padding, runs)
    runs[1].position = runs[0].keys.count
    return resolve(runs, 1, -1)


def ids_of(Snapshot snapshot, keys, str name="keys"):
    """`keys` is what `read_keys` gives. An unknown one is a KeyError."""
    ids = find_ids(snapshot, keys.values, name)
    if (position := first_absent(ids)) >= 0:
        key = name + keys.describe(position).removeprefix("keys")
        cause = ": NO_ROW only fills a short result" if keys.values[position] == NO_ROW else ""
        raise KeyError(f"{key} is not in the collection{cause}")
    return ids


cdef cnp.ndarray ids_in_bags(
    Snapshot snapshot, Bags bags, KeyList padding, bint takes_no_row=False
):
    """In the shape of the bags' keys. An unknown one is a KeyError."""
    ids = find_ids(snapshot, bags.indices, bags.name, padding)
    cdef int64_t position = first_absent(ids)
    if position >= 0 and takes_no_row and type(bags.indices) is not Strings:
        ids[bags.indices.ravel().astype(np.int64) == NO_ROW] = NO_ROW
        position = next(iter(np.flatnonzero(ids == -1)), -1)
    if position >= 0:
        raise KeyError(f"{bags.describe(position)} is not in the collection")
    return like_keys(ids, bags.indices)


cdef cnp.ndarray like_keys(cnp.ndarray ids, keys):
    is_flat = type(keys) is Strings or cnp.PyArray_NDIM(keys) == 1
    return ids if is_flat else ids.reshape(keys.shape)


cdef cnp.ndarray ids_in_shape(Snapshot snapshot, input):
    """For keys that make a rectangular array. An unknown one is a KeyError."""
    if cnp.PyArray_CheckExact(input) and cnp.PyArray_ISINTEGER(input) and input.ndim == 1:
        ids = find_ids(snapshot, as_integers(input, "input"), "input")
        if first_absent(ids) < 0:
            return ids
    keys = read_keys(input)
    ids = ids_of(snapshot, keys, "input")
    if keys.offsets is None:
        return ids.reshape(keys.shape)
    lengths = np.diff(keys.offsets)
    if (lengths != lengths[:1]).any():
        raise ValueError("input is not a rectangular array: its lists differ in length")
    return ids.reshape(len(lengths), lengths[:1].sum())
