"""Reads .npy files, .npz archives and .fvecs files. Nothing in them is unpickled."""

import functools
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._inputs.arrays import Array
from .base import MAX_WIDTH, Tensor, reading, stem_of
from .mapped import map_path, release_pages

_NPZ = "a .npz archive"


def _map_npy(path: Path) -> Array:
    with reading(path, "a .npy file of numbers"):
        return np.lib.format.open_memmap(path, "r")


def read_npy(path: Path) -> dict[str, Tensor]:
    array = _map_npy(path)  # and again later, since a folder of parts could use up the descriptors
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind != "f":
        raise ValueError(f"{path} holds {array.dtype} of shape {array.shape}, not a float matrix")
    read = functools.partial(_map_npy, path)
    return {stem_of(path): Tensor(array.dtype.name, array.shape, array.nbytes, read)}


class _Member:
    """An array in an archive. Slices of its rows, in rising order, are unpacked one at a time."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, name: str) -> None:
        self._path, npy = path, np.lib.format
        with reading(path, _NPZ):
            self._file = file = archive.open(name)  # which keeps the archive open
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            self.shape, self._is_by_column, self.dtype = read_header(file)
            self._start, self.nbytes = file.tell(), math.prod(self.shape) * self.dtype.itemsize
            if self.nbytes > archive.getinfo(name).file_size and not self.dtype.hasobject:
                raise ValueError(f"{name!r} is too short for {self.dtype} of shape {self.shape}")

    @functools.cached_property
    def _whole(self) -> Array:
        self._file.seek(0)
        return np.lib.format.read_array(self._file, allow_pickle=False)

    def __getitem__(self, rows: Any) -> Any:
        with reading(self._path, _NPZ):
            if self._is_by_column or not isinstance(rows, slice):
                return self._whole[rows]
            start, stop, _ = rows.indices(self.shape[0])
            row_bytes = self.nbytes // self.shape[0]
            self._file.seek(self._start + start * row_bytes)
            data = self._file.read((stop - start) * row_bytes)
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


def _open_archive(path: Path) -> zipfile.ZipFile:
    with reading(path, _NPZ):
        return zipfile.ZipFile(path)


def _open_member(path: Path, name: str) -> _Member:
    with _open_archive(path) as archive:
        return _Member(path, archive, name)


def read_npz(path: Path) -> dict[str, Tensor]:
    tensors = {}
    with _open_archive(path) as archive:
        for name in archive.namelist():
            member = _Member(path, archive, name)
            dtype = {"U": "str", "S": "bytes"}.get(member.dtype.kind, member.dtype.name)
            read = functools.partial(_open_member, path, name)
            tensors[name.removesuffix(".npy")] = Tensor(dtype, member.shape, member.nbytes, read)
    return tensors


class _Fvecs:
    """Each row is its width, as an int32, and then so many float32 values."""

    def __init__(self, path: Path) -> None:
        if not path.stat().st_size:
            raise ValueError(f"{path} is empty")
        data = map_path(path)
        self._path, dim = path, int.from_bytes(data[:4].tobytes(), "little")
        if not 1 <= dim <= MAX_WIDTH:
            raise ValueError(
                f"{path} starts with a width of {dim:,}, but that of a .fvecs file must be "
                f"from 1 to {MAX_WIDTH:,}"
            )
        if len(data) % (4 + 4 * dim):
            raise ValueError(f"{path} is truncated, or not all of its rows have {dim} values")
        self._rows = data.view("<i4").reshape(-1, 1 + dim)
        self.shape = len(self._rows), dim

    def __getitem__(self, rows: slice) -> Array:
        release_pages(self._rows)
        taken = self._rows[rows]
        for at in np.flatnonzero(taken[:, 0] != self.shape[1])[:1]:
            raise ValueError(
                f"{self._path}, row {rows.start + at}: it has {taken[at, 0]} values, "
                f"but row 0 has {self.shape[1]}"
            )
        return taken[:, 1:].view("<f4")


def read_fvecs(path: Path) -> dict[str, Tensor]:
    read = functools.partial(_Fvecs, path)
    return {stem_of(path): Tensor("float32", read().shape, path.stat().st_size, read)}
