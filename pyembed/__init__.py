"""Look up, search and train embeddings on a CPU, in float and 8-, 4- and 2-bit tables."""

import sys as _sys
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _find_spec("._kernels.runtime", __name__) is None:
    raise ImportError(
        "pyembed's kernels are not built. In the checkout, run `python -m pip install -e .` to "
        "build them in place, or `python -m pip install .` and import pyembed from another folder."
    )

from . import _public, _startup, _stored  # noqa: F401
from ._batched.batch import TableBatch
from ._inputs.nulls import NO_ROW
from ._ops.gather import gather, index_select
from ._ops.interaction import interact, interact_backward
from ._ops.jagged import jagged_to_padded, lengths_to_offsets, padded_to_jagged, permute_features
from ._ops.lookup import embedding, embedding_bag
from ._ops.quantize import quantize
from ._ops.reorder import (
    cat_reorder_batched_ad_indices,
    reorder_batched_ad_indices,
    reorder_batched_ad_lengths,
    reorder_batched_sequence_embeddings,
    reorder_requests,
)
from ._ops.search import score, top_k, within
from ._runtime.dispatch import available_isas, get_isa, use_isa
from ._runtime.info import show_runtime
from ._runtime.threads import get_num_threads, set_num_threads
from ._store.collection import Collection
from ._store.live import LiveTable
from ._store.vocabulary import Vocabulary
from ._table.table import Table
from ._training.backward import embedding_bag_backward
from ._training.optimizer import Optimizer
from ._version import __version__

if _TYPE_CHECKING:
    from ._files.loading import load, read_metadata
    from ._files.saving import save
    from ._index.index import Index
    from ._interchange import export, read
else:

    def __getattr__(name: str) -> object:
        # What files and the index need would add half again to the time that importing takes.
        if name == "Index":
            from ._index.index import Index

            return globals().setdefault(name, Index)
        if name in ("export", "read"):
            from . import _interchange

            return getattr(_interchange, name)
        if name not in ("load", "read_metadata", "save"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._files.loading import load, read_metadata
        from ._files.saving import save

        _public.publish(__name__, load, read_metadata, save)
        _stored.keep_members(load)
        globals().update(load=load, read_metadata=read_metadata, save=save)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "NO_ROW",
    "Collection",
    "Index",
    "LiveTable",
    "Optimizer",
    "Table",
    "TableBatch",
    "Vocabulary",
    "__version__",
    "available_isas",
    "cat_reorder_batched_ad_indices",
    "embedding",
    "embedding_bag",
    "embedding_bag_backward",
    "export",
    "gather",
    "get_isa",
    "get_num_threads",
    "index_select",
    "interact",
    "interact_backward",
    "jagged_to_padded",
    "lengths_to_offsets",
    "load",
    "padded_to_jagged",
    "permute_features",
    "quantize",
    "read",
    "read_metadata",
    "reorder_batched_ad_indices",
    "reorder_batched_ad_lengths",
    "reorder_batched_sequence_embeddings",
    "reorder_requests",
    "save",
    "score",
    "set_num_threads",
    "show_runtime",
    "top_k",
    "use_isa",
    "within",
]

_public.publish(__name__, *filter(callable, map(globals().get, __all__)))
_stored.keep_readable(__name__)
Collection._files = staticmethod(lambda: _sys.modules[__name__])
