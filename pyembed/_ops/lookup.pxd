from .._kernels.bag cimport pe_lookup
from .._kernels.ids cimport pe_feature


cdef tuple read_lookup(
    pe_lookup *job, pe_feature *feature, input, weight, offsets, mode, per_sample_weights,
    include_last_offset, padding_idx, lengths, mask, row_weights, normalize,
)
