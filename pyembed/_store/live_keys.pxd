cimport numpy as cnp

from .._inputs.bags cimport Bags
from .._kernels.key_list cimport KeyList
from .._kernels.store cimport Snapshot
from .key_index cimport pe_key_run


cpdef KeyList one_key(key, str name)
cdef int describe_live_run(
    keys, str name, Snapshot snapshot, KeyList padding, pe_key_run *run
) except -1
cpdef cnp.ndarray find_ids(Snapshot snapshot, keys, str name, KeyList padding=*)
cdef cnp.ndarray ids_in_bags(Snapshot snapshot, Bags bags, KeyList padding, bint takes_no_row=*)
cdef cnp.ndarray like_keys(cnp.ndarray ids, keys)
cdef cnp.ndarray ids_in_shape(Snapshot snapshot, input)
