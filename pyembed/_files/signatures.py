"""Tells what kind of file this is from its magic number. Text has none, and is UNKNOWN."""

import enum
import re
import zipfile
from typing import BinaryIO

HEAD_BYTES = 4096


class FileKind(enum.Enum):
    """Each value completes "the file is ..."."""

    SAFETENSORS = "a safetensors file"
    NPY = "a NumPy .npy file"
    NPZ = "a NumPy .npz archive"
    TORCH = "a PyTorch checkpoint"
    GGUF = "a GGUF file"
    PARQUET = "a Parquet file"
    GZIP = "compressed with gzip"
    ARCHIVE = "an archive, or compressed other than with gzip"
    BROKEN_ZIP = "a zip archive, as .npz and .pt files are, but truncated or damaged"
    FASTTEXT = "a whole fastText or floret model"
    PICKLE = "a pickle, as gensim's own files are"
    HDF5 = "an HDF5 file"
    ARROW = "an Arrow or Feather file"
    LFS_POINTER = "a Git LFS pointer"
    WEB_PAGE = "a web page"
    JSON = "JSON"
    UTF16 = "UTF-16 text"
    UNKNOWN = "of no known kind"


# The first to match wins. A safetensors file starts with a length, which can spell any short magic.
_SIGNATURES = [
    (rb"...[\0-\x07]\0\0\0\0\s*\{", FileKind.SAFETENSORS),
    (rb"\x93NUMPY", FileKind.NPY),
    (rb"GGUF(.\0\0\0|\0\0\0.)", FileKind.GGUF),
    (rb"PAR1[\0-\x1f&]", FileKind.PARQUET),
    (rb"\x80.(\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", FileKind.TORCH),
    (rb"\x80[\x02-\x05][^\0]", FileKind.PICKLE),
    (rb"\x1f\x8b\x08", FileKind.GZIP),
    (rb"PK\x03\x04|PK\x05\x06|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", FileKind.ARCHIVE),
    (rb".{257}ustar(\0|  \0)", FileKind.ARCHIVE),
    # Before it had a magic number, fastText began with six small settings, a loss and a model.
    (rb"\xba\x16O/|(..\0\0){6}[\1-\4]\0\0\0[\1-\3]\0\0\0", FileKind.FASTTEXT),
    (rb"\x89HDF\r\n", FileKind.HDF5),
    (rb"ARROW1\0", FileKind.ARROW),
    (rb"version https://git-lfs", FileKind.LFS_POINTER),
    (rb"\s*<(?i:!doctype html|html[ >])", FileKind.WEB_PAGE),
    (rb"\xff\xfe.\0|\xfe\xff\0", FileKind.UTF16),
    (rb'\s*(\{\s*["}]|\[\s*[]["{])', FileKind.JSON),
]


def kind_of_head(head: bytes) -> FileKind:
    matches = (kind for pattern, kind in _SIGNATURES if re.match(pattern, head, re.DOTALL))
    return next(matches, FileKind.UNKNOWN)


def _kind_of_zip(file: BinaryIO) -> FileKind:
    try:
        members = zipfile.ZipFile(file).namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return FileKind.BROKEN_ZIP
    if any(member.endswith("/data.pkl") for member in members):
        return FileKind.TORCH
    return FileKind.NPZ if all(member.endswith(".npy") for member in members) else FileKind.ARCHIVE


def kind_of(file: BinaryIO) -> FileKind:
    file.seek(0)
    head = file.read(HEAD_BYTES)
    kind = kind_of_head(head)
    return _kind_of_zip(file) if kind is FileKind.ARCHIVE and head.startswith(b"PK") else kind
