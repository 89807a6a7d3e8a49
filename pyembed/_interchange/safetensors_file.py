"""Reads safetensors files."""

import functools
from pathlib import Path

from .._files.container import Span, dtype_name, dtype_named, open_container
from .._files.format import VERSION_KEY
from .._inputs.arrays import Array
from .._store.mapping import map_file
from .base import Tensor


def _view(data: Array, span: Span) -> Array:
    dtype = dtype_named(dtype_name(span.dtype))
    return data[span.start : span.stop].view(dtype).reshape(span.shape)


def is_table_file(path: Path) -> bool:
    try:
        with open_container(str(path)) as (_, header):
            return VERSION_KEY in header.metadata
    except (OSError, ValueError):
        return False


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with open_container(str(path)) as (file, header):
        data = map_file(file)
    if VERSION_KEY in header.metadata:
        raise ValueError(f"{path} is a pyembed table file; give it alone as SOURCE")
    return {
        name: Tensor(
            dtype_name(span.dtype),
            span.shape,
            span.stop - span.start,
            functools.partial(_view, data, span),
        )
        for name, span in sorted(header.spans.items())
    }
