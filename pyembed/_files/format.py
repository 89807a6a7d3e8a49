"""What a file says about its contents. docs/file-format.md is the specification."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._inputs.arrays import as_int
from .._table.formats import RowFormat, row_format
from .container import DTYPE_CODES, Header, Span, compact

RESERVED = "pyembed."
VERSION_KEY = "pyembed.version"
CHECKSUM_KEY, _METADATA_CHECKSUM_KEY = "pyembed.sha256", "pyembed.metadata_sha256"
_DESCRIPTION_KEYS = {"1": "pyembed.tables", "2": "pyembed.contents"}  # by version
_NEWEST = 2


def checksum(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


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

    @property
    def tensor(self) -> tuple[str, tuple[int, ...]]:
        return "U8", (self.rows, self.stored_row_bytes)

    @property
    def fingerprint(self) -> str:
        """Stored pickles hold this."""
        format = self.format
        fields = format.name, format.layout, format.exponent_bits, format.exponent_bias, *self[1:]
        return checksum([" ".join(map(str, fields)).encode()])

    def describe(self) -> dict[str, Any]:
        return {
            "format": self.format.name,
            "layout": self.format.layout,
            "rows": self.rows,
            "dim": self.dim,
            "exponent_bits": self.format.exponent_bits,
            "exponent_bias": self.format.exponent_bias,
            "sha256": self.sha256,
        }


class ArrayEntry(NamedTuple):
    """One array, apart from its bytes."""

    dtype: str
    shape: tuple[int, ...]
    sha256: str

    @property
    def tensor(self) -> tuple[str, tuple[int, ...]]:
        return self.dtype, self.shape

    def describe(self) -> dict[str, Any]:
        return self._asdict()


class ObjectEntry(NamedTuple):
    """Something made of settings and of what is stored before it."""

    kind: str
    state: dict[str, Any]


class Contents(NamedTuple):
    names: dict[str, str]  # from those that `load` gives to those under which things are stored
    tensors: dict[str, Entry | ArrayEntry]
    objects: dict[str, ObjectEntry]


def _checksum_of_metadata(metadata: Mapping[str, str]) -> str:
    return checksum([compact(dict(sorted(metadata.items()))).encode()])


def describe(contents: Contents, metadata: Mapping[str, str]) -> dict[str, str]:
    """The container's metadata, in the lowest version that can hold the contents."""
    tables, arrays = (
        {name: entry.describe() for name, entry in contents.tensors.items() if type(entry) is kind}
        for kind in (Entry, ArrayEntry)
    )
    if not arrays and not contents.objects and list(contents.names) == list(tables):
        version, description = "1", compact(tables)
    else:
        objects = {name: entry._asdict() for name, entry in contents.objects.items()}
        parts = {"names": contents.names, "tables": tables, "arrays": arrays, "objects": objects}
        version, description = "2", compact(parts)
    return {
        VERSION_KEY: version,
        CHECKSUM_KEY: checksum([description.encode()]),  # early: see table_file._identity
        _DESCRIPTION_KEYS[version]: description,
        **({_METADATA_CHECKSUM_KEY: _checksum_of_metadata(metadata)} if metadata else {}),
        **dict(sorted(metadata.items())),
    }


def _read_table(fields: Any, span: Span) -> Entry:
    kind = row_format(
        *(fields[key] for key in ("format", "layout", "exponent_bits", "exponent_bias"))
    )
    rows, dim = as_int(fields["rows"], "rows"), as_int(fields["dim"], "dim")
    if span.dtype != "U8" or len(span.shape) != 2 or span.shape[0] != rows:
        raise ValueError(
            f"its tensor is {span.dtype} of shape {span.shape}, not U8 with {rows} rows"
        )
    kind.check_row_bytes(span.shape[1], dim, may_be_padded=True)
    return Entry(kind, rows, dim, span.shape[1], str(fields["sha256"]))


def _read_array(fields: Any, span: Span) -> ArrayEntry:
    entry = ArrayEntry(fields["dtype"], tuple(fields["shape"]), str(fields["sha256"]))
    if entry.tensor != span[:2] or span.dtype not in DTYPE_CODES.values():
        raise ValueError(f"its tensor is {span.dtype} of shape {span.shape}, not {entry.tensor}")
    return entry._replace(shape=span.shape)


def _version_of(metadata: Mapping[str, str]) -> str:
    version = metadata.get(VERSION_KEY)
    if version is None:
        raise ValueError("is not a pyembed table file; `pyembed quantize` makes one from it")
    if version not in _DESCRIPTION_KEYS:
        is_newer = version.isdecimal() and float(version) > _NEWEST
        raise ValueError(
            f"has format version {version!r}, but this pyembed reads versions 1 to {_NEWEST}"
            + ("; the file is newer, so upgrade pyembed" if is_newer else "")
        )
    return version


def read_contents(header: Header) -> Contents:
    """An error's text follows the file's name."""
    version = _version_of(header.metadata)
    key = _DESCRIPTION_KEYS[version]
    try:
        parts = dict(json.loads(header.metadata[key]))
        if version == "1":
            parts = {"names": {n: n for n in parts}, "tables": parts, "arrays": {}, "objects": {}}
        names, tables, arrays = (dict(parts[part]) for part in ("names", "tables", "arrays"))
        objects = {
            name: ObjectEntry(str(fields["kind"]), dict(fields["state"]))
            for name, fields in dict(parts["objects"]).items()
        }
        listed, named = sorted([*tables, *arrays]), set(names.values())
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(f"is inconsistent: {key} is missing or unreadable") from None
    if listed != sorted(header.spans):
        raise ValueError(f"is inconsistent: it lists {listed} but holds {list(header.spans)}")
    for absent in named - {*listed, *objects}:
        raise ValueError(f"is inconsistent: it names {absent!r} but does not hold it")
    tensors: dict[str, Entry | ArrayEntry] = {}
    for name, fields in (tables | arrays).items():
        what, read = ("table", _read_table) if name in tables else ("array", _read_array)
        try:
            tensors[name] = read(fields, header.spans[name])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"is inconsistent: in {what} {name!r}, {cause}") from None
    if header.metadata.get(CHECKSUM_KEY) != checksum([header.metadata[key].encode()]):
        raise ValueError("is damaged: the description of its contents fails its checksum")
    return Contents(names, tensors, objects)


def users_metadata(header: Header) -> dict[str, str]:
    """An error's text follows the file's name."""
    metadata = {key: text for key, text in header.metadata.items() if not key.startswith(RESERVED)}
    if header.metadata.get(_METADATA_CHECKSUM_KEY) not in (None, _checksum_of_metadata(metadata)):
        raise ValueError("is damaged: its metadata fails its checksum")
    return metadata
