"""Gives a file of tensors to the reader for its kind, or says what it is instead."""

from collections.abc import Callable, Iterable
from pathlib import Path

from .._files.container import open_regular
from .._files.signatures import FileKind, kind_of
from .base import Tensor
from .gguf_file import read_gguf
from .numpy_files import read_npy, read_npz
from .parts import in_number_order
from .safetensors_file import read_safetensors
from .torch_file import read_torch

_READERS: dict[FileKind, Callable[[Path], dict[str, Tensor]]] = {
    FileKind.SAFETENSORS: read_safetensors,
    FileKind.NPY: read_npy,
    FileKind.NPZ: read_npz,
    FileKind.TORCH: read_torch,
    FileKind.GGUF: read_gguf,
}
_ADVICE = {
    FileKind.ARCHIVE: "unpack it first",
    FileKind.GZIP: "unpack it first",
    FileKind.FASTTEXT: "give its .vec file",
    FileKind.PICKLE: "unpickling can run code, so export it, as with save_word2vec_format",
    FileKind.HDF5: "save the matrix with numpy.save",
    FileKind.ARROW: "write it as Parquet",
    FileKind.LFS_POINTER: "fetch the file itself with `git lfs pull`",
    FileKind.WEB_PAGE: "download the file itself",
    FileKind.JSON: "give a checkpoint's folder, or for JSON Lines --source-format 'jsonl'",
    FileKind.UTF16: "save it as UTF-8 or, for a CSV or TSV file, give --encoding 'utf-16'",
}
BINARY_SUFFIXES = ".safetensors", ".npy", ".npz", ".pt", ".pth", ".ckpt", ".gguf", ".parquet"
SUFFIXES = *BINARY_SUFFIXES, ".bin"  # which word2vec uses too
_KNOWN = "safetensors, .npy, .npz, PyTorch, GGUF, Parquet or word vectors"


def kind_at(path: Path) -> FileKind:
    with open_regular(str(path)) as file:
        return kind_of(file)


def refusal_of(path: Path, kind: FileKind) -> ValueError:
    if kind is not FileKind.UNKNOWN:
        advice = f"; {_ADVICE[kind]}" if kind in _ADVICE else ""
        return ValueError(f"{path} is {kind.value}, not safetensors or the like{advice}")
    if not path.stat().st_size:
        return ValueError(f"{path} is empty")
    if path.suffix.lower() in SUFFIXES:
        return ValueError(f"{path} is truncated, damaged or not {_KNOWN}")
    return ValueError(f"{path} is not {_KNOWN}; for another kind, give --source-format")


def read_tensors(path: Path) -> dict[str, Tensor]:
    kind = kind_at(path)
    if kind not in _READERS:
        raise refusal_of(path, kind)
    return _READERS[kind](path)


def read_together(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors, file_of = {}, dict[str, Path]()
    for path in in_number_order(paths):
        for name, tensor in read_tensors(path).items():
            if file_of.setdefault(name, path) != path:
                raise ValueError(f"{name!r} is in both {file_of[name]} and {path}; give one file")
            tensors[name] = tensor
    return tensors
