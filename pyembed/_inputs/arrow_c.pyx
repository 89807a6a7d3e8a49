"""Reads the Arrow C data and stream interfaces in place, without any Arrow library.

The interfaces state no buffer sizes, so the producer is trusted on an array's length. Offsets and
dictionary indices are checked before they are followed.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint8_t

from .strings cimport between_offsets, from_views
from .column cimport NULL_FAULT, Column, concatenate, gather_lists, new_column

from contextlib import suppress

import numpy as np

from .nulls import type_has

cnp.import_array()


cdef struct ArrowSchema:
    const char *format
    const char *name
    const char *metadata
    int64_t flags, n_children
    ArrowSchema **children
    ArrowSchema *dictionary
    void (*release)(ArrowSchema *) noexcept
    void *private_data

cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void **buffers
    ArrowArray **children
    ArrowArray *dictionary
    void (*release)(ArrowArray *) noexcept
    void *private_data

cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream *, ArrowSchema *) noexcept nogil
    int (*get_next)(ArrowArrayStream *, ArrowArray *) noexcept nogil
    const char *(*get_last_error)(ArrowArrayStream *) noexcept
    void (*release)(ArrowArrayStream *) noexcept
    void *private_data


cdef dict NUMBERS = {
    code.encode(): np.dtype(dtype)
    for code, dtype in zip("cCsSiIlLefg", "i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split())
}
cdef cnp.dtype INT32 = NUMBERS[b"i"], INT64 = NUMBERS[b"l"], UINT8 = NUMBERS[b"C"]
cdef int64_t SMALL_CHUNK = 256  # entries; pyarrow joins such chunks sooner than it exports them
cdef dict STRING_OFFSETS = {b"u": INT32, b"U": INT64}
cdef dict LIST_OFFSETS = {b"+l": INT32, b"+L": INT64, b"+vl": INT32, b"+vL": INT64}
# By the start of a format, for errors.
cdef dict OTHER_TYPES = {
    b"z": "binary", b"Z": "binary", b"vz": "binary", b"w:": "binary", b"d:": "decimal",
    b"td": "date", b"tt": "time", b"ts": "timestamp", b"tD": "duration", b"ti": "interval",
    b"+s": "struct", b"+m": "map", b"+u": "union", b"+r": "run-end encoded",
}


cdef class Chunk:
    """Owns an array. Every view of its buffers keeps it alive."""

    cdef ArrowArray array

    def __dealloc__(self):
        if self.array.release:
            self.array.release(&self.array)


cdef class Export:
    """The schema and the chunks that an object exports."""

    cdef ArrowSchema schema
    cdef list chunks

    def __init__(self, value, str name):
        self.chunks = []
        if type_has(type(value), "__arrow_c_array__"):
            schema, array = value.__arrow_c_array__()
            self.take_array(schema, array, name)
        else:
            self.take_stream(value.__arrow_c_stream__(), name)

    cdef int take_array(self, schema_capsule, array_capsule, str name) except -1:
        schema = <ArrowSchema *>PyCapsule_GetPointer(schema_capsule, "arrow_schema")
        array = <ArrowArray *>PyCapsule_GetPointer(array_capsule, "arrow_array")
        if not (schema.release and array.release):
            raise ValueError(f"{name} exports Arrow data that has been consumed")
        cdef Chunk chunk = Chunk.__new__(Chunk)
        self.schema, chunk.array = schema[0], array[0]
        schema.release, array.release = NULL, NULL
        self.chunks.append(chunk)
        return 0

    cdef int take_stream(self, capsule, str name) except -1:
        stream = <ArrowArrayStream *>PyCapsule_GetPointer(capsule, "arrow_array_stream")
        if not stream.release:
            raise ValueError(f"{name} exports Arrow data that has been consumed")
        cdef Chunk chunk
        cdef int failed
        with nogil:  # a producer may wait for threads of its own that need the GIL
            failed = stream.get_schema(stream, &self.schema)
        while not failed:
            chunk = Chunk.__new__(Chunk)
            with nogil:
                failed = stream.get_next(stream, &chunk.array)
            if not failed and not chunk.array.release:
                return 0
            self.chunks.append(chunk)
        cdef const char *cause = stream.get_last_error(stream)
        raise ValueError(
            f"the Arrow stream of {name} failed: "
            + (cause.decode("utf-8", "replace") if cause else f"error {failed}")
        )

    def __dealloc__(self):
        if self.schema.release:
            self.schema.release(&self.schema)


cdef class Reader:
    """Reads `count` entries of one array, from its entry `first`."""

    cdef const ArrowSchema *schema
    cdef const ArrowArray *array  # NULL when a stream has no chunks
    cdef int64_t first, count
    cdef Chunk owner
    cdef str name

    cdef Reader part(
        self, const ArrowSchema *schema, const ArrowArray *array, int64_t start, int64_t count
    ):
        if count and not (array and 0 <= start and 0 < count <= array.length - start):
            raise ValueError(f"{self.name} is damaged: its offsets lie outside its values")
        return new_reader(schema, array, start, count, self.owner, self.name)

    cdef Reader child(self, int64_t number, int64_t start, int64_t count):
        if number >= self.schema.n_children or (self.array and number >= self.array.n_children):
            raise ValueError(f"{self.name} is damaged: it lacks a child array")
        array = self.array.children[number] if self.array else NULL
        return self.part(self.schema.children[number], array, start, count)

    cdef const char *buffer(self, int64_t number) except NULL:
        if number >= self.array.n_buffers or not self.array.buffers[number]:
            raise ValueError(f"{self.name} is damaged: it lacks a buffer")
        return <const char *>self.array.buffers[number]

    cdef cnp.ndarray view(self, int64_t number, cnp.dtype dtype, int64_t start, cnp.npy_intp count):
        if count <= 0:
            return np.empty(0, dtype)
        cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(
            1, &count, dtype.type_num, <char *>self.buffer(number) + start * dtype.itemsize
        )
        cnp.PyArray_CLEARFLAGS(view, cnp.NPY_ARRAY_WRITEABLE)
        cnp.set_array_base(view, self.owner)
        return view

    cdef cnp.ndarray offsets(self, cnp.dtype dtype):
        return self.view(1, dtype, self.first, self.count + 1) if self.count else np.zeros(1, dtype)

    cdef cnp.ndarray bits(self, int64_t number):
        cdef int64_t skipped = self.first % 8
        size = (skipped + self.count + 7) // 8 if self.count else 0
        unpacked = np.unpackbits(self.view(number, UINT8, self.first // 8, size), bitorder="little")
        return unpacked[skipped:skipped + self.count].view(bool)

    cdef cnp.ndarray nulls(self):
        """None if there are none."""
        if not (self.count and self.array.null_count and self.array.n_buffers):
            return None
        nulls = ~self.bits(0) if self.array.buffers[0] else None
        return nulls if nulls is not None and nulls.any() else None

    cdef Column read(self, bint may_be_lists):
        cdef bytes format = self.schema.format
        if format == b"n":
            return self.unusable(None)
        nulls = self.nulls()
        if self.schema.dictionary:
            return self.read_coded(self.view(1, NUMBERS[format], self.first, self.count), nulls,
                                   may_be_lists)
        if format == b"+r":
            return self.read_runs(may_be_lists)
        if format in LIST_OFFSETS or format.startswith(b"+w:"):
            return self.read_lists(format, nulls) if may_be_lists else self.unusable(list)
        if format in NUMBERS:
            values = self.view(1, NUMBERS[format], self.first, self.count)
        elif format == b"b":
            values = self.bits(1)
        elif format in STRING_OFFSETS:
            offsets = self.offsets(STRING_OFFSETS[format])
            values = between_offsets(self.view(2, UINT8, 0, offsets[-1]), offsets, self.name)
        elif format == b"vu":
            values = self.read_string_views(nulls)
        else:
            return self.unusable(OTHER_TYPES.get(format[:2], repr(format)))
        return new_column(values, None, None if nulls is None else nulls.view(UINT8), None)

    cdef Column unusable(self, stranger):
        faults = np.broadcast_to(np.uint8(NULL_FAULT + (stranger is not None)), self.count)
        values = np.broadcast_to(np.int64(0), self.count)
        return new_column(values, None, faults, [None, None, stranger])

    cdef object read_string_views(self, cnp.ndarray nulls):
        if not self.count:
            return from_views(NULL, 0, None, NULL, NULL, 0, None, self.name)
        cdef int64_t num_texts = self.array.n_buffers - 3
        cdef const char *sizes = self.buffer(num_texts + 2) if num_texts > 0 else NULL
        return from_views(
            <const uint8_t *>self.buffer(1) + 16 * self.first, self.count, nulls,
            self.array.buffers + 2, <const int64_t *>sizes, num_texts, self.owner, self.name,
        )

    cdef Column read_coded(self, cnp.ndarray codes, cnp.ndarray nulls, bint may_be_lists):
        cdef const ArrowArray *array = self.array.dictionary if self.array else NULL
        cdef int64_t size = array.length if array else 0
        cdef Column entries = self.part(self.schema.dictionary, array, 0, size).read(may_be_lists)
        known = codes if nulls is None else codes[~nulls]
        if len(known) and not 0 <= known.min() <= int(known.max()) < size:
            raise ValueError(f"{self.name} is damaged: an index lies outside its dictionary")
        if nulls is None:
            return entries.take(codes, self.name)
        positions = codes.astype(INT64)
        positions[nulls] = size
        return concatenate([entries, null_like(entries)]).take(positions, self.name)

    cdef Column read_runs(self, bint may_be_lists):
        cdef int64_t size = 0
        if self.count and self.array.n_children:
            size = self.array.children[0].length
        ends = self.child(0, 0, size).read(False).values
        runs = np.searchsorted(ends, np.arange(self.first, self.first + self.count), "right")
        if self.count and runs.max() >= size:
            raise ValueError(f"{self.name} is damaged: its runs end before it does")
        return self.child(1, 0, size).read(may_be_lists).take(runs, self.name)

    cdef Column read_lists(self, bytes format, cnp.ndarray nulls):
        cdef Column items
        cdef int64_t width, begin, end
        if format.startswith(b"+v"):
            starts = self.view(1, LIST_OFFSETS[format], self.first, self.count)
            lengths = self.view(2, LIST_OFFSETS[format], self.first, self.count)
            end = self.array.children[0].length if self.count and self.array.n_children else 0
            items = self.child(0, 0, end).read(False)
        else:
            if format.startswith(b"+w:"):
                width = int(format[3:])
                begin, end = self.first * width, (self.first + self.count) * width
                offsets = np.arange(self.count + 1) * width
            else:
                offsets = self.offsets(LIST_OFFSETS[format])
                begin, end = offsets.item(0), offsets.item(-1)
                offsets = from_zero(offsets) if begin else offsets
            items = self.child(0, begin, end - begin).read(False)
            if nulls is None or not np.diff(offsets)[nulls].any():
                items.offsets = offsets
                return items
            starts, lengths = offsets[:-1], np.diff(offsets)
        if nulls is not None:
            lengths = np.where(nulls, 0, lengths)
        return gather_lists(items, starts, lengths, self.name)


cdef Reader new_reader(
    const ArrowSchema *schema, const ArrowArray *array, int64_t start, int64_t count, Chunk owner,
    str name,
):
    cdef Reader reader = Reader.__new__(Reader)
    reader.schema, reader.array, reader.owner, reader.name = schema, array, owner, name
    reader.first, reader.count = start + (array.offset if array else 0), count
    return reader


cdef cnp.ndarray from_zero(cnp.ndarray offsets):
    """For the few of a small chunk, NumPy's subtraction would take longer than all the rest."""
    cdef cnp.ndarray moved = cnp.PyArray_Cast(offsets, cnp.NPY_INT64)
    cdef int64_t *offset = <int64_t *>moved.data
    cdef int64_t at, first = offset[0]
    for at in range(moved.shape[0]):
        offset[at] -= first
    return moved


cdef Column null_like(Column column):
    """One null, of a type that joins `column`."""
    if cnp.PyArray_Check(column.values):
        values = np.zeros(1 if column.offsets is None else 0, column.values.dtype)
    else:
        offsets = np.zeros(1 + (column.offsets is None), INT64)
        values = between_offsets(np.empty(0, UINT8), offsets, "null")
    if column.offsets is not None:
        return new_column(values, np.zeros(2, INT64), None, None)
    return new_column(values, None, np.full(1, NULL_FAULT, UINT8), None)


cdef list readers_of(Export export, str name):
    cdef Chunk chunk
    return [
        new_reader(&export.schema, &chunk.array, 0, chunk.array.length, chunk, name)
        for chunk in export.chunks if chunk.array.length
    ] or [new_reader(&export.schema, NULL, 0, 0, None, name)]


cpdef bint is_arrow_type(kind) except -1:
    return type_has(kind, "__arrow_c_stream__") or type_has(kind, "__arrow_c_array__")


def exports_arrow(value):
    return is_arrow_type(type(value))


def read_arrow(value, str name):
    """One column. Only the values of several chunks, or of lists with gaps, are copied."""
    is_chunked = type_has(type(value), "num_chunks") and type(value).__module__ == "pyarrow.lib"
    if is_chunked and 1 < value.num_chunks > len(value) // SMALL_CHUNK:
        with suppress(ValueError, NotImplementedError):  # not all can be one array
            value.validate(full=True)  # the reader below names any damage
            value = value.combine_chunks()
    cdef Export export = Export(value, name)
    cdef Reader reader
    if <bytes>export.schema.format == b"+s":
        raise TypeError(f"{name} is a table or a struct; pass one of its columns")
    return concatenate([reader.read(True) for reader in readers_of(export, name)])


def read_arrow_table(value, wanted, str name):
    """Each column by name, and None for those not `wanted`; without `wanted`, all by position.

    None if `value` is no table.
    """
    cdef Export export = Export(value, name)
    cdef Reader rows, cells
    if <bytes>export.schema.format != b"+s":
        return None
    cdef list readers = readers_of(export, name)
    for rows in readers:
        if rows.nulls() is not None:
            raise ValueError(f"{name} has rows that are null as a whole; fill or remove them first")
    columns = {}
    for number in range(export.schema.n_children):
        label = export.schema.children[number].name
        key = label.decode("utf-8", "replace") if label else ""
        if wanted is not None and key not in wanted:
            columns[key] = None
            continue
        if wanted is None:
            key = number
        elif key in columns:
            raise ValueError(f"{name} has two columns named {key!r}")
        parts = []
        for rows in readers:
            cells = rows.child(number, rows.first, rows.count)
            cells.name = f"{name}[{key!r}]"
            parts.append(cells.read(True))
        columns[key] = concatenate(parts)
    return columns
