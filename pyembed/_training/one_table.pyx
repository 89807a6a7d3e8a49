"""Reads the arguments of `embedding_bag` for its backward pass, with the lookup's own reader."""

cimport numpy as cnp

from .._kernels cimport bag
from .._kernels.contract cimport PE_ROW_F64
from .._kernels.ids cimport pe_feature
from .._kernels.update cimport PlannedCall
from .._ops.lookup cimport read_lookup

import numpy as np

from .._kernels.runtime import KernelFault

cnp.import_array()


cdef class OneTableCall:
    """
    Attributes:
        dtype: That of the lookup's sums, and of its gradients.
        unnormalized: With `normalize`, the pooled rows before that.
    """

    cdef readonly PlannedCall planned
    cdef readonly object bags, rows, dtype, unnormalized
    cdef object num_rows

    def __init__(
        self, input, weight, offsets=None, *, mode=None, per_sample_weights=None,
        include_last_offset=False, padding_idx=None, lengths=None, mask=None, row_weights=None,
        normalize=False,
    ):
        cdef bag.pe_lookup job
        cdef pe_feature feature
        held = read_lookup(
            &job, &feature, input, weight, offsets, mode, per_sample_weights, include_last_offset,
            padding_idx, lengths, mask, row_weights, normalize,
        )
        self.bags, self.rows, self.num_rows = held[0], held[1], feature.rows.count
        self.dtype = np.dtype(np.float64 if feature.rows.format == PE_ROW_F64 else np.float32)
        self.planned, batch = PlannedCall(), self.bags.count
        try:
            self.planned.plan(&job, batch, True, held)
            if job.normalize:
                job.normalize = False
                self.unnormalized = bag.pool(&job, batch, self.rows, self.dtype, None, None)
        except KernelFault as fault:
            raise self.explain(fault) from None

    def explain(self, fault):
        return self.bags.explain(fault, self.num_rows, f"a table of {self.num_rows} rows")
