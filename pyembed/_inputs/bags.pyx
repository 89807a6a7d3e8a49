"""The one place where bags, in whatever form a caller has them, become indices and offsets."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from .._kernels.buffers cimport allocate, describe_ints, shape_of
from .._kernels.contract cimport bad_offset_in, pe_vector
from .strings cimport Strings
from .arrays cimport as_integer_vector, as_integers, as_reals, from_dense_tensor
from .column cimport INTEGERS, KEYS, NULL_FAULT, REALS, Column, Content, new_column, place_of
from .lists cimport flatten

import numpy as np

from .errors import Offsets
from .libraries import read_column, read_weighted, set_refused

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64), BOOL = np.dtype(bool)

ctypedef fused flag_t:
    uint8_t
    int32_t
    int64_t
    double

ctypedef fused word_t:
    int32_t
    int64_t


@cython.freelist(4)
@cython.no_gc
cdef class Bags:
    """Arrays are the caller's own wherever a kernel can read them, so the kernel checks them.

    Attributes:
        indices: Integers: 1-D, or 2-D with a bag in each row. Keys may be Strings instead.
        offsets: Where each bag starts in 1-D indices; None for 2-D or flat ones.
        has_last_offset: Whether `offsets` ends with the number of indices.
        weights: None, or floats in the shape of `indices`.
        count: The number of bags, or -1 for flat indices that are in no bags.
    """

    cpdef Bags flat(self):
        """The same bags with 1-D indices and count + 1 offsets, which are int64, sound and private.

        Flat indices become one bag each.
        """
        cdef Bags bags = Bags.__new__(Bags)
        bags.name, bags.lists, bags.kept, bags.width = self.name, self.lists, self.kept, self.width
        bags.is_python_list = self.is_python_list
        bags.indices, bags.weights, bags.has_last_offset = self.indices, self.weights, True
        bags.count = len(self.indices) if self.count < 0 else self.count
        if self.is_python_list:  # the offsets were counted here
            bags.offsets = self.offsets
        elif self.offsets is not None:
            bags.offsets = checked(self.offsets, self.has_last_offset, len(self.indices), self.name)
        elif self.count < 0:
            bags.offsets = even_offsets(bags.count, 1)
        else:
            bags.offsets = even_offsets(bags.count, self.indices.shape[1])
            bags.indices = self.indices.reshape(-1)
            bags.weights = None if self.weights is None else self.weights.reshape(-1)
        return bags

    cpdef str describe(self, position):
        """Such as `input[2][1] = 7`: the index at a flat position, where the caller put it."""
        if type(self.indices) is Strings:
            value = f"{self.indices[position]!r:.80}"
        else:
            value = self.indices.flat[position]
        if self.kept is not None:
            position = np.flatnonzero(self.kept)[position]
        width = self.width
        if self.is_python_list and len(lengths := np.unique(np.diff(self.lists))) == 1:
            width = lengths[0]  # a matrix, written out
        return f"{place_in(self.name, self.lists, width, position)} = {value}"

    def explain(self, fault, limit, str what):
        """The error for a kernel's fault. Indices must be below `limit`, the size of `what`."""
        if fault.kind == "offset":
            size = np.size(self.indices)
            return Offsets(self.offsets, "offsets", size, self.name).error(fault.position)
        if 0 <= int(self.indices.flat[fault.position]) < limit:
            return ValueError(f"{self.name} changed while the call was reading it")
        return IndexError(f"{self.describe(fault.position)} is out of range for {what}")


cdef str place_in(str name, cnp.ndarray lists, int64_t width, position):
    if not width:
        return place_of(name, lists, position)
    return f"{name}[{position // width}, {position % width}]"


cdef inline int64_t *int64s(cnp.ndarray array) noexcept:
    return <int64_t *>array.data


cdef cnp.ndarray even_offsets(int64_t count, int64_t length):
    cdef cnp.ndarray offsets = allocate((count + 1,), INT64)
    cdef int64_t *offset = int64s(offsets)
    cdef int64_t bag
    for bag in range(count + 1):
        offset[bag] = bag * length
    return offsets


cdef cnp.ndarray after_zero(cnp.ndarray integers):
    """A private int64 copy, with a 0 in front. A uint64 past int64 comes out negative."""
    cdef cnp.ndarray copy = allocate((len(integers) + 1,), INT64)
    int64s(copy)[0] = 0
    copy[1:] = integers
    return copy


cdef cnp.ndarray checked(cnp.ndarray offsets, bint has_last, int64_t num_indices, str name):
    cdef int64_t bag, count = len(offsets) - has_last
    cdef cnp.ndarray copy = allocate((count + 1,), INT64)
    cdef int64_t *offset = int64s(copy)
    offset[count] = num_indices
    cnp.PyArray_CopyInto(copy if has_last else copy[:count], offsets)
    cdef bint sound = offset[0] == 0 and offset[count] == num_indices
    for bag in range(count):
        sound &= offset[bag] <= offset[bag + 1]
    cdef pe_vector given
    if not sound:
        describe_ints(offsets, "offsets", &given)
        position = bad_offset_in(&given, num_indices).position
        raise Offsets(offsets, "offsets", num_indices, name).error(position)
    return copy


cdef cnp.ndarray add_up(cnp.ndarray lengths, const int64_t *rows, str name):
    """Closed offsets. With the offsets of `rows`, no length may exceed its row's."""
    cdef cnp.ndarray offsets = after_zero(lengths)
    cdef int64_t *offset = int64s(offsets)
    cdef int64_t bag, room = 0, count = len(lengths), bad = -1
    with nogil:
        for bag in range(count):
            room = rows[bag + 1] - rows[bag] if rows else (<int64_t>1 << 62) - offset[bag]
            if not 0 <= offset[bag + 1] <= room:
                bad = bag
                break
            offset[bag + 1] += offset[bag]
    if bad >= 0 and rows != NULL and lengths[bad] > 0:
        raise ValueError(f"lengths[{bad}] = {lengths[bad]}, but {name}[{bad}] has {room} entries")
    if bad >= 0:
        raise ValueError(f"lengths[{bad}] = {lengths[bad]} is not a length")
    return offsets


cdef int keep_prefixes(Bags bags, cnp.ndarray rows, cnp.ndarray lengths) except -1:
    if len(lengths) != bags.count:
        raise ValueError(
            f"lengths has {len(lengths)} entries, but {bags.name} has {bags.count} rows"
        )
    cdef const int64_t *row = int64s(rows)
    bags.offsets = add_up(lengths, row, bags.name)
    cdef const int64_t *offset = int64s(bags.offsets)
    cdef char *kept = bags.kept.data
    cdef int64_t bag
    with nogil:
        memset(kept, 0, row[bags.count])
        for bag in range(bags.count):
            memset(kept + row[bag], 1, offset[bag + 1] - offset[bag])
    return 0


cdef bint read_flags(
    const flag_t *mask, const int64_t *rows, int64_t count, uint8_t *kept, int64_t *offsets
) noexcept nogil:
    """False if a flag is neither 0 nor 1."""
    cdef int64_t bag, at, total = 0
    cdef bint other = False
    cdef flag_t flag
    offsets[0] = 0
    for bag in range(count):
        for at in range(rows[bag], rows[bag + 1]):
            flag = mask[at]
            kept[at] = flag != 0
            total += flag != 0
            other |= (flag != 0) & (flag != 1)
        offsets[bag + 1] = total
    return not other


cdef int keep_masked(Bags bags, cnp.ndarray rows, Column column) except -1:
    column.check("mask", REALS)
    cdef cnp.ndarray mask = column.values if len(column.values) else np.empty(0, BOOL)
    cdef int kind = mask.descr.type_num
    if kind not in (cnp.NPY_BOOL, cnp.NPY_UINT8, cnp.NPY_INT32, cnp.NPY_INT64):
        kind = cnp.NPY_FLOAT64
    mask = cnp.PyArray_FROM_OTF(mask, kind, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
    if cnp.PyArray_SIZE(mask) != cnp.PyArray_SIZE(bags.kept):
        raise ValueError("mask changed size while the call was reading it")
    bags.offsets = allocate((bags.count + 1,), INT64)
    cdef uint8_t *kept = <uint8_t *>bags.kept.data
    cdef int64_t *row = int64s(rows)
    cdef int64_t *offset = int64s(bags.offsets)
    cdef bint sound
    with nogil:
        if kind == cnp.NPY_INT64:
            sound = read_flags(<int64_t *>mask.data, row, bags.count, kept, offset)
        elif kind == cnp.NPY_INT32:
            sound = read_flags(<int32_t *>mask.data, row, bags.count, kept, offset)
        elif kind == cnp.NPY_FLOAT64:
            sound = read_flags(<double *>mask.data, row, bags.count, kept, offset)
        else:
            sound = read_flags(<uint8_t *>mask.data, row, bags.count, kept, offset)
    if not sound and kind != cnp.NPY_BOOL:
        position = ((mask != 0) & (mask != 1)).argmax()
        raise ValueError(
            f"{place_in('mask', bags.lists, bags.width, position)} = {mask.flat[position]}, "
            "but a mask holds 1 to keep an index and 0 to leave it out"
        )
    return 0


cdef cnp.ndarray row_offsets(Column column):
    """Where each list, or each row of a matrix, starts. None for anything else."""
    if column.offsets is None and getattr(column.values, "ndim", 1) == 2:
        return even_offsets(column.values.shape[0], column.values.shape[1])
    return column.offsets


cdef tuple shape_of_values(values):
    return (len(values),) if type(values) is Strings else shape_of(values)


cdef Column nulls_as_lists(Column column):
    """Nulls alone do not show that they stand for lists."""
    if column.faults is None or column.offsets is not None or column.faults.ndim != 1:
        return column
    if np.not_equal(column.faults, <int>NULL_FAULT).any():
        return column
    return new_column(np.empty(0, INT64), even_offsets(len(column), 0), None, None)


cdef Column read_beside(value, str name, str unit, Column indices, str indices_name):
    """Reads one real for each of the indices."""
    cdef Column column = read_column(value, name, REALS)
    if indices.offsets is not None and not len(indices.values):
        column = nulls_as_lists(column)
    shape, due = shape_of_values(column.values), shape_of_values(indices.values)
    lists, indices_lists = None, None
    if column.offsets is not None or indices.offsets is not None:
        lists, indices_lists = row_offsets(column), row_offsets(indices)
    if lists is None or indices_lists is None:
        if column.offsets is not None and due != (0,):
            raise ValueError(f"{name} holds lists, but {indices_name} has shape {due}")
        if shape != due:
            has = f"has shape {due}" if indices.offsets is None else f"holds {due[0]} indices"
            raise ValueError(
                f"{name} has shape {shape}, but {indices_name} {has}: "
                f"there must be one {unit} for each index"
            )
    elif len(lists) != len(indices_lists):
        raise ValueError(
            f"{name} has {len(lists) - 1} lists, but {indices_name} has {len(indices_lists) - 1}"
        )
    elif (differs := lists != indices_lists).any():
        row = differs.argmax() - 1
        raise ValueError(f"{name}[{row}] and {indices_name}[{row}] differ in length")
    return column


cdef void compress(
    const word_t *values, const uint8_t *kept, int64_t count, word_t *to
) noexcept nogil:
    cdef int64_t at
    for at in range(count):
        to[0] = values[at]
        to += kept[at]


cdef those_kept(values, cnp.ndarray kept):
    """`values[kept]`, without the branch for each value that a scattered mask would mispredict."""
    cdef cnp.ndarray array = values if cnp.PyArray_CheckExact(values) else None
    if array is None or not (
        cnp.PyArray_ISNUMBER(array) and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_ITEMSIZE(array) in (4, 8) and cnp.PyArray_SAMESHAPE(array, kept)
    ):
        return values[kept]
    cdef int64_t count = cnp.PyArray_SIZE(kept), total = np.count_nonzero(kept)
    cdef cnp.ndarray result = allocate((total + 1,), array.descr)
    with nogil:
        if cnp.PyArray_ITEMSIZE(result) == 8:
            compress(<int64_t *>array.data, <uint8_t *>kept.data, count, <int64_t *>result.data)
        else:
            compress(<int32_t *>array.data, <uint8_t *>kept.data, count, <int32_t *>result.data)
    return result[:total]


cdef cnp.ndarray weights_of(Column column, str name, Bags bags, tuple shape):
    if column.offsets is not None or column.faults is not None or type(column.values) is Strings:
        column.check(name, REALS, ValueError, bags.kept)
    weights = as_reals(column.values if len(column.values) else np.empty(0), name).reshape(shape)
    return weights if bags.kept is None else those_kept(weights, bags.kept)


cdef object indices_of(Column column, Content content, Bags bags):
    values = column.values
    if column.offsets is not None or column.faults is not None or type(values) is Strings:
        column.check(bags.name, content, IndexError, bags.kept)
    if bags.kept is not None:
        values = those_kept(values, bags.kept)
    if type(values) is Strings:
        return values if len(values) else np.empty(0, INT64)
    return as_integers(values, bags.name, IndexError)


cdef int divide_flat(
    Bags bags, int64_t size, offsets, lengths, bint include_last_offset, bint may_be_flat
) except -1:
    if offsets is not None:
        bags.offsets = as_integer_vector(offsets, "offsets")
        bags.has_last_offset = include_last_offset
        if include_last_offset and not len(bags.offsets):
            raise ValueError("offsets needs at least one entry with include_last_offset=True")
    elif lengths is not None:
        bags.offsets = add_up(as_integer_vector(lengths, "lengths"), NULL, bags.name)
        if (total := int64s(bags.offsets)[len(bags.offsets) - 1]) != size:
            raise ValueError(f"lengths add up to {total}, but {bags.name} has {size} entries")
    elif not may_be_flat:
        raise ValueError(f"offsets is required when {bags.name} is 1-D, unless lengths is given")
    bags.count = -1 if bags.offsets is None else len(bags.offsets) - bags.has_last_offset
    return 0


cdef int divide_rows(Bags bags, Column column, tuple shape, lengths, mask) except -1:
    bags.count, bags.offsets = len(column), column.offsets
    bags.lists, bags.width = column.offsets, shape[1] if len(shape) == 2 else 0
    if lengths is None and mask is None:
        return 0
    rows = row_offsets(column)
    if column.offsets is not None:
        rows = checked(rows, True, shape[0], bags.name)
    bags.kept = allocate(shape, BOOL)
    if lengths is not None:
        return keep_prefixes(bags, rows, as_integer_vector(lengths, "lengths"))
    return keep_masked(bags, rows, read_beside(mask, "mask", "flag", column, bags.name))


cdef inline bint are_integers(value) noexcept:
    return (
        cnp.PyArray_CheckExact(value) and cnp.PyArray_ISINTEGER(<cnp.ndarray>value)
        and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>value)
    )


cdef inline bint is_plain(Column column) noexcept:
    return column.offsets is None and column.faults is None and are_integers(column.values)


cdef bint take_as_they_are(
    Bags bags, input, offsets, weights, bint include_last_offset, bint may_be_flat
) noexcept:
    """Sound arrays need no reading, which would take as long as a small lookup."""
    if not are_integers(input):
        return False
    cdef cnp.ndarray indices = <cnp.ndarray>input
    if weights is not None and not (
        cnp.PyArray_CheckExact(weights) and cnp.PyArray_TYPE(weights) == cnp.NPY_FLOAT32
        and cnp.PyArray_ISNOTSWAPPED(weights) and cnp.PyArray_SAMESHAPE(weights, indices)
    ):
        return False
    if indices.ndim == 2 and offsets is None:
        bags.count, bags.width = indices.shape[0], indices.shape[1]
    elif indices.ndim == 1 and are_integers(offsets) and cnp.PyArray_NDIM(offsets) == 1:
        bags.count = cnp.PyArray_DIM(offsets, 0) - include_last_offset
        if bags.count < 0:
            return False
        bags.has_last_offset = include_last_offset
    elif indices.ndim == 1 and offsets is None and may_be_flat:
        bags.count = -1
    else:
        return False
    bags.indices, bags.offsets, bags.weights = indices, <cnp.ndarray>offsets, <cnp.ndarray>weights
    return True


cpdef Bags read_bags(
    input, offsets=None, lengths=None, mask=None, weights=None, bint include_last_offset=False,
    str name="input", str weights_name="per_sample_weights", bint of_keys=False,
    bint may_be_flat=False, bint is_by_sample=False, bint any_order=False,
    bint is_summed=False,
):
    """Takes the forms that `embedding_bag` documents.

    `of_keys` lets the indices be strings. `may_be_flat` lets 1-D indices come without bags, and
    `is_by_sample` says that each then has a place of its own in the result. `any_order` says that
    the result has no place for each entry of a bag: a bag may be a set, and a sample's null is an
    empty bag. `is_summed` says that an entry may as well come in parts.
    """
    cdef Bags bags = Bags.__new__(Bags)
    bags.name, bags.has_last_offset = name, True
    if type(input) is Column and is_plain(<Column>input):  # of an Arrow table
        input = (<Column>input).values
    elif not cnp.PyArray_CheckExact(input) and type(input) is not list:
        if (dense := from_dense_tensor(input, name)) is not None and dense.size:
            input = dense  # which spares it the search through all other forms
    if lengths is None and mask is None and take_as_they_are(
        bags, input, offsets, weights, include_last_offset, may_be_flat
    ):
        return bags
    if (offsets is not None) + (lengths is not None) + (mask is not None) > 1:
        raise ValueError("give only one of offsets, lengths and mask")
    cdef Content content = KEYS if of_keys else INTEGERS
    cdef Column column
    if are_integers(input):
        column = new_column(input, None, None, None)
    elif type(input) is list:
        column = flatten(input, name, content)
        bags.is_python_list = column.offsets is not None
    else:
        is_summed = is_summed and lengths is None and mask is None  # which count merged entries
        column, own_weights = read_weighted(input, name, content, is_summed)
        if own_weights is not None:
            if weights is not None:
                raise ValueError(f"{weights_name} must be None: {name} has weights of its own")
            weights, weights_name = own_weights, f"the data of {name}"
    if column.has_sets or isinstance(input, (set, frozenset)):
        goes_by_position = any([each is not None for each in (offsets, lengths, mask, weights)])
        if isinstance(input, (set, frozenset)):
            goes_by_position |= is_by_sample or column.offsets is not None
        if goes_by_position or not any_order:
            raise set_refused(name)
    if offsets is None and not is_by_sample:
        column = nulls_as_lists(column)

    shape = shape_of_values(column.values)
    if len(shape) != 1 and len(shape) != 2:
        indices_of(column, content, bags)  # a wrong type is the likelier mistake
        raise ValueError(f"{name} must have 1 or 2 dimensions, not shape {shape}")
    if shape == (0,) and column.offsets is None and offsets is None and lengths is None:
        if not may_be_flat and not (cnp.PyArray_Check(input) and input.dtype != object):
            column = new_column(column.values, np.zeros(1, INT64), None, None)  # a list of no bags

    if column.offsets is not None or len(shape) == 2:
        if offsets is not None:
            form = "2-D: each row is one bag" if len(shape) == 2 else "lists: each list is a bag"
            raise ValueError(f"offsets must be None when {name} is {form}")
        divide_rows(bags, column, shape, lengths, mask)
        bags.indices = indices_of(column, content, bags)
    elif mask is not None:
        raise ValueError(f"mask needs {name} to be 2-D or lists, not of shape {shape}")
    elif is_by_sample and any_order and column.faults is not None:
        bags.count, bags.kept = shape[0], np.not_equal(column.faults, <int>NULL_FAULT)
        bags.offsets = add_up(bags.kept.view(np.uint8), NULL, name)
        bags.indices = indices_of(column, content, bags)
    else:
        bags.indices = indices_of(column, content, bags)
        divide_flat(bags, shape[0], offsets, lengths, include_last_offset, may_be_flat)
    if weights is not None:
        beside = read_beside(weights, weights_name, "weight", column, name)
        bags.weights = weights_of(beside, weights_name, bags, shape)
    return bags
