"""What a file says about its contents. docs/file-format.md is the specification."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._inputs.arrays import Array, as_choice, as_int
from .._table.formats import METHODS, RowFormat, row_format
from .._table.table import Table
from .checksums import SHA256, XXH3, Scheme
from .container import DTYPE_CODES, Header, Span, compact

RESERVED = "pyembed."
VERSION_KEY = "pyembed.version"
# By version: the key of the description, and the kind of checksum.
_VERSIONS = {
    "1": ("pyembed.tables", SHA256),
    "2": ("pyembed.contents", SHA256),
    "3": ("pyembed.contents", XXH3),
}
_NEWEST = "3"
UNSUMMED = XXH3.of_text("")  # as long as a checksum, so that a header's length is known beforehand


def checksum_key(scheme: Scheme, of: str = "") -> str:
    return f"{RESERVED}{of}{scheme.name}"


class Entry(NamedTuple):
    """One table, apart from its bytes."""

    format: RowFormat
    rows: int
    dim: int
    stored_row_bytes: int
    checksum: str = UNSUMMED
    method: str = "auto"

    @property
    def nbytes(self) -> int:
        return self.rows * self.stored_row_bytes

    @property
    def tensor(self) -> tuple[str, tuple[int, ...]]:
        return "U8", (self.rows, self.stored_row_bytes)

    def table_of(self, data: Array) -> Table:
        packed = data.reshape(-1, self.stored_row_bytes)
        return Table._wrap(packed, self.format, self.dim, method=self.method)

    def describe(self) -> dict[str, Any]:
        return {
            "format": self.format.name,
            "layout": self.format.layout,
            "rows": self.rows,
            "dim": self.dim,
            "exponent_bits": self.format.exponent_bits,
            "exponent_bias": self.format.exponent_bias,
            "method": self.method,
            XXH3.name: self.checksum,
        }


class ArrayEntry(NamedTuple):
    """One array, apart from its bytes."""

    dtype: str
    shape: tuple[int, ...]
    checksum: str = UNSUMMED

    @property
    def tensor(self) -> tuple[str, tuple[int, ...]]:
        return self.dtype, self.shape

    def describe(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": self.shape, XXH3.name: self.checksum}


class ObjectEntry(NamedTuple):
    """Something made of settings and of what is stored before it."""

    kind: str
    state: dict[str, Any]


class Contents(NamedTuple):
    names: dict[str, str]  # from those that `load` gives to those under which things are stored
    tensors: dict[str, Entry | ArrayEntry]
    objects: dict[str, ObjectEntry]


def _checksum_of_metadata(metadata: Mapping[str, str], scheme: Scheme) -> str:
    return scheme.of_text(compact(dict(sorted(metadata.items()))))


def describe(contents: Contents, metadata: Mapping[str, str]) -> dict[str, str]:
    """The container's metadata."""
    tables, arrays = (
        {name: entry.describe() for name, entry in contents.tensors.items() if type(entry) is kind}
        for kind in (Entry, ArrayEntry)
    )
    objects = {name: entry._asdict() for name, entry in contents.objects.items()}
    parts = {"names": contents.names, "tables": tables, "arrays": arrays, "objects": objects}
    return {
        VERSION_KEY: _NEWEST,
        _VERSIONS[_NEWEST][0]: (description := compact(parts)),
        checksum_key(XXH3): XXH3.of_text(description),
        checksum_key(XXH3, "metadata_"): _checksum_of_metadata(metadata, XXH3),
        **dict(sorted(metadata.items())),
    }


def _read_table(fields: Any, span: Span, checksum: str) -> Entry:
    kind = row_format(
        *(fields[key] for key in ("format", "layout", "exponent_bits", "exponent_bias"))
    )
    rows, dim = as_int(fields["rows"], "rows"), as_int(fields["dim"], "dim")
    if span.dtype != "U8" or len(span.shape) != 2 or span.shape[0] != rows:
        raise ValueError(
            f"its tensor is {span.dtype} of shape {span.shape}, not U8 with {rows} rows"
        )
    kind.check_row_bytes(span.shape[1], dim, may_be_padded=True)
    method = as_choice(fields.get("method", "auto"), "method", METHODS)
    return Entry(kind, rows, dim, span.shape[1], checksum, method)


def _read_array(fields: Any, span: Span, checksum: str) -> ArrayEntry:
    entry = ArrayEntry(fields["dtype"], tuple(fields["shape"]), checksum)
    if entry.tensor != span[:2] or span.dtype not in DTYPE_CODES.values():
        raise ValueError(f"its tensor is {span.dtype} of shape {span.shape}, not {entry.tensor}")
    return entry._replace(shape=span.shape)


def _version_of(metadata: Mapping[str, str]) -> str:
    version = metadata.get(VERSION_KEY)
    if version is None:
        raise ValueError("is not a pyembed table file; `pyembed quantize` makes one from it")
    if version not in _VERSIONS:
        is_newer = version.isdecimal() and float(version) > int(_NEWEST)
        raise ValueError(
            f"has format version {version!r}, but this pyembed reads versions 1 to {_NEWEST}"
            + ("; the file is newer, so upgrade pyembed" if is_newer else "")
        )
    return version


def scheme_of(header: Header) -> Scheme:
    return _VERSIONS[_version_of(header.metadata)][1]


def read_contents(header: Header) -> Contents:
    """An error's text follows the file's name."""
    version = _version_of(header.metadata)
    key, scheme = _VERSIONS[version]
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
            tensors[name] = read(fields, header.spans[name], str(fields[scheme.name]))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"is inconsistent: in {what} {name!r}, {cause}") from None
    if header.metadata.get(checksum_key(scheme)) != scheme.of_text(header.metadata[key]):
        raise ValueError("is damaged: the description of its contents fails its checksum")
    return Contents(names, tensors, objects)


def users_metadata(header: Header) -> dict[str, str]:
    """An error's text follows the file's name."""
    metadata = {key: text for key, text in header.metadata.items() if not key.startswith(RESERVED)}
    scheme = scheme_of(header)
    stored = header.metadata.get(checksum_key(scheme, "metadata_"))
    if stored != _checksum_of_metadata(metadata, scheme) and (stored or metadata or scheme is XXH3):
        raise ValueError("is damaged: its metadata fails its checksum")
    return metadata
