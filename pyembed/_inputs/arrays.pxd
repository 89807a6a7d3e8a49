cimport numpy as cnp


cpdef cnp.ndarray as_array(value, str name)
cpdef cnp.ndarray as_integers(value, str name, too_large=*)
cpdef cnp.ndarray as_integer_vector(value, str name)
cpdef cnp.ndarray as_reals(value, str name)
cdef cnp.ndarray view_of_out(out, tuple given)
cpdef cnp.dtype as_dtype(dtype)
cpdef cnp.dtype result_dtype(dtype, cnp.ndarray out)
cpdef as_int(value, str name)
cpdef bint as_flag(value, str name) except -1
cpdef str as_choice(value, str name, choices)
cdef cnp.ndarray from_dense_tensor(value, str name)
