"""Writes plain floats in other programs' formats, a block of rows at a time."""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._files.container import encode_header, lay_out
from .._inputs.arrays import Array
from .base import need

KEY, EMBEDDING = "key", "embedding"
_NOT_IN_A_WORD = re.compile(r"[\s\0]|\A\Z", re.ASCII)


class Rows(NamedTuple):
    """What is written. The functions give their blocks in step, and at least one."""

    shape: tuple[int, int]
    values: Callable[[], Iterator[Array]]  # float32
    labels: Callable[[], Iterator[Array]] | None  # the keys: integers, or `str` objects
    columns: dict[str, Array]


def _write_array(file: Any, dtype: Any, shape: tuple[int, ...], blocks: Iterable[Array]) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for block in blocks:
        file.write(np.ascontiguousarray(block, dtype).reshape(-1).view(np.uint8).data)


def write_npy(file: Any, rows: Rows) -> None:
    _write_array(file, np.dtype(np.float32), rows.shape, rows.values())


def _dtype_of_keys(blocks: Iterable[Array]) -> Any:
    longest = 1
    for keys in blocks:
        if keys.dtype != object:
            return keys.dtype
        for key in keys:
            if key.endswith("\0"):
                raise ValueError(f"NumPy would drop the NUL that ends the key {key!r:.80}")
            longest = max(longest, len(key))
    return np.dtype(f"U{longest}")


def write_npz(file: BinaryIO, rows: Rows) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str) -> Any:
            return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)

        if rows.labels:
            dtype = _dtype_of_keys(rows.labels())
            with member(KEY) as out:  # one at a time, every key is as long as the longest
                step = max(1, (1 << 22) // dtype.itemsize)
                blocks = (b[at : at + step] for b in rows.labels() for at in range(0, len(b), step))
                _write_array(out, dtype, rows.shape[:1], blocks)
        with member(EMBEDDING) as out:
            write_npy(out, rows)
        for name, column in rows.columns.items():
            with member(name) as out:
                _write_array(out, column.dtype, column.shape, [column])


def write_safetensors(file: BinaryIO, rows: Rows) -> None:
    file.write(encode_header({"format": "pt"}, lay_out({EMBEDDING: ("F32", rows.shape)})))
    for values in rows.values():
        file.write(values.tobytes())


def write_parquet(file: BinaryIO, rows: Rows) -> None:
    pa, pq = (need(name, "parquet", "it is Parquet") for name in ("pyarrow", "pyarrow.parquet"))

    def batches() -> Iterator[Any]:
        keys, start = rows.labels and rows.labels(), 0
        for values in rows.values():
            columns = {}
            if keys:
                block = next(keys)
                columns[KEY] = pa.array(block, pa.string() if block.dtype == object else None)
            columns[EMBEDDING] = pa.FixedSizeListArray.from_arrays(values.ravel(), rows.shape[1])
            taken = slice(start, start := start + len(values))
            yield pa.table(columns | {name: each[taken] for name, each in rows.columns.items()})

    first = next(tables := batches())
    with pq.ParquetWriter(
        file, first.schema, use_dictionary=False, write_page_checksum=True
    ) as out:
        out.write_table(first)
        for table in tables:
            out.write_table(table)


def _write_words(file: BinaryIO, rows: Rows, spell: Callable[[Array], bytes]) -> None:
    assert rows.labels
    file.write(b"%d %d\n" % rows.shape)
    for keys, values in zip(rows.labels(), rows.values(), strict=True):
        for word, vector in zip(map(str, keys.tolist()), values, strict=True):
            if _NOT_IN_A_WORD.search(word):
                raise ValueError(
                    f"word2vec cannot hold the key {word!r:.80}, since a word ends at white space "
                    "and is never empty; write .parquet or .npz"
                )
            file.write(b"%b %b\n" % (word.encode(), spell(vector)))


def write_vec(file: BinaryIO, rows: Rows) -> None:
    pattern = b" ".join([b"%.9g"] * rows.shape[1])  # enough digits to tell any two float32 apart
    _write_words(file, rows, lambda vector: pattern % tuple(vector.tolist()))


def write_bin(file: BinaryIO, rows: Rows) -> None:
    _write_words(file, rows, np.ndarray.tobytes)
