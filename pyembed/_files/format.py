"""What a table file says about its tables. docs/file-format.md is the specification."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._args.arrays import as_int
from .._table.formats import RowFormat, row_format

VERSION = 1
_VERSION_KEY, _TABLES_KEY, _CHECKSUM_KEY = "pyembed.version", "pyembed.tables", "pyembed.sha256"


class Entry(NamedTuple):
    """One table, apart from its bytes."""

    format: RowFormat
    rows: int
    dim: int
    stored_row_bytes: int
    sha256: str

    @property
    def nbytes(self) -> int:
        return self.rows * self.stored_row_bytes


def checksum(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def write_metadata(entries: Mapping[str, Entry]) -> dict[str, str]:
    tables = _compact(
        {
            name: {
                "format": entry.format.name,
                "layout": entry.format.layout,
                "rows": entry.rows,
                "dim": entry.dim,
                "exponent_bits": entry.format.exponent_bits,
                "exponent_bias": entry.format.exponent_bias,
                "sha256": entry.sha256,
            }
            for name, entry in entries.items()
        }
    )
    metadata = {
        _VERSION_KEY: str(VERSION),
        _TABLES_KEY: tables,
        _CHECKSUM_KEY: checksum([tables.encode()]),
        "pyembed.padding": "",
    }
    # Mapped float rows straddle fewer cache lines if the data starts on one. safetensors has no
    # option for that, so work out how long its header will be.
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, entry in sorted(entries.items()):
        shape, offsets = [entry.rows, entry.stored_row_bytes], [end, end := end + entry.nbytes]
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
    metadata["pyembed.padding"] = " " * (-(8 + len(_compact(header).encode())) % 64)
    return metadata


def _read_entry(fields: Any, dtype: str, shape: list[int]) -> Entry:
    kind = row_format(
        *(fields[key] for key in ("format", "layout", "exponent_bits", "exponent_bias"))
    )
    rows, dim = as_int(fields["rows"], "rows"), as_int(fields["dim"], "dim")
    if dtype != "U8" or len(shape) != 2 or shape[0] != rows:
        raise ValueError(f"its tensor is {dtype} of shape {shape}, not U8 with {rows} rows")
    kind.check_row_bytes(shape[1], dim, may_be_padded=True)
    return Entry(kind, rows, dim, shape[1], str(fields["sha256"]))


def read_metadata(
    metadata: Mapping[str, str], tensors: Mapping[str, tuple[str, list[int]]]
) -> dict[str, Entry]:
    """`tensors` holds each one's dtype and shape. An error's text follows the file's name."""
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError("is not a pyembed table file; `pyembed quantize` makes one from it")
    if version != str(VERSION):
        is_newer = version.isdecimal() and int(version) > VERSION
        raise ValueError(
            f"has format version {version!r}, but this pyembed reads version {VERSION}"
            + ("; the file is newer, so upgrade pyembed" if is_newer else "")
        )
    try:
        listed = dict(json.loads(metadata[_TABLES_KEY]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(f"is inconsistent: {_TABLES_KEY} is missing or unreadable") from None
    if listed.keys() != tensors.keys():
        raise ValueError(f"is inconsistent: it lists {list(listed)} but holds {list(tensors)}")
    entries = {}
    for name, fields in listed.items():
        try:
            entries[name] = _read_entry(fields, *tensors[name])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"is inconsistent: in table {name!r}, {cause}") from None
    if metadata.get(_CHECKSUM_KEY) != checksum([metadata[_TABLES_KEY].encode()]):
        raise ValueError("is damaged: the description of its tables fails its checksum")
    return entries
