"""Reads .npy files and .npz archives. Nothing in them is unpickled."""

import functools
import math
import zipfile
from pathlib import Path

import numpy as np

from .._inputs.arrays import Array
from .base import Tensor, reading, stem_of

_NPZ = "a .npz archive"


def read_npy(path: Path) -> dict[str, Tensor]:
    with reading(path, "a .npy file of numbers"):
        array = np.lib.format.open_memmap(path, "r")
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind != "f":
        raise ValueError(f"{path} holds {array.dtype} of shape {array.shape}, not a float matrix")
    return {stem_of(path): Tensor(array.dtype.name, array.shape, array.nbytes, lambda: array)}


def _load_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with reading(path, _NPZ), archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _describe_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor:
    npy = np.lib.format
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > member.file_size and not dtype.hasobject:
        raise ValueError(f"{member.filename!r} is too short for {dtype} of shape {shape}")
    return Tensor(dtype.name, shape, nbytes, functools.partial(_load_member, path, archive, member))


def read_npz(path: Path) -> dict[str, Tensor]:
    with reading(path, _NPZ):
        archive = zipfile.ZipFile(path)
        return {
            member.filename.removesuffix(".npy"): _describe_member(path, archive, member)
            for member in archive.infolist()
        }
