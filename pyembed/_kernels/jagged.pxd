cimport numpy as cnp


cpdef cnp.ndarray reorder(
    list pieces, cnp.ndarray source, cnp.ndarray target, cnp.ndarray batch_offsets,
    shared, num_candidates, batch, total, cnp.ndarray out, names,
)
