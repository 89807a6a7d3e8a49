"""Fast embedding lookups on the CPU, over float and 8-, 4- and 2-bit tables."""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _find_spec("._kernels.runtime", __name__) is None:
    raise ImportError(
        "pyembed's kernels are not built. In the checkout, run `python -m pip install -e .` to "
        "build them in place, or `python -m pip install .` and import pyembed from another folder."
    )

from ._bag import embedding, embedding_bag
from ._batched import TableBatch
from ._dispatch import available_isas, get_isa, use_isa
from ._gather import gather, index_select
from ._info import show_runtime
from ._jagged import jagged_to_padded, lengths_to_offsets, padded_to_jagged, permute_features
from ._quantize import quantize
from ._reorder import (
    cat_reorder_batched_ad_indices,
    reorder_batched_ad_indices,
    reorder_batched_ad_lengths,
    reorder_batched_sequence_embeddings,
    reorder_requests,
)
from ._table import Table
from ._threads import get_num_threads, set_num_threads
from ._version import __version__

if _TYPE_CHECKING:
    from ._files import load, save
else:

    def __getattr__(name: str) -> object:
        # What files need would add half again to the time that importing takes.
        if name not in ("load", "save"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _files

        return getattr(_files, name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Table",
    "TableBatch",
    "__version__",
    "available_isas",
    "cat_reorder_batched_ad_indices",
    "embedding",
    "embedding_bag",
    "gather",
    "get_isa",
    "get_num_threads",
    "index_select",
    "jagged_to_padded",
    "lengths_to_offsets",
    "load",
    "padded_to_jagged",
    "permute_features",
    "quantize",
    "reorder_batched_ad_indices",
    "reorder_batched_ad_lengths",
    "reorder_batched_sequence_embeddings",
    "reorder_requests",
    "save",
    "set_num_threads",
    "show_runtime",
    "use_isa",
]
