"""The kinds of object that a file holds beside tables and arrays. To add one, add it to KINDS."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._batched.batch import TableBatch
from .._index.index import Index
from .._kernels.store import Snapshot, Store
from .._store.changes import Changes
from .._store.collection import Collection
from .._store.id_map import IdMap
from .._store.vocabulary import Vocabulary
from .._table.table import Table
from .._training.optimizer import Optimizer
from .._training.tables import is_live

Pinned = Mapping[Store, Snapshot]  # the version of each live table that is being saved


class Kind(NamedTuple):
    """How an object becomes a state, and the reverse. docs/file-format.md specifies each state.

    A state's values are None, bools, numbers, strings, `Table`s, arrays, objects of any kind here,
    and lists and dicts of those. The same object must always give the same state.
    """

    name: str
    type: type  # whose instances take weak references
    state_of: Callable[[Any, Pinned], dict[str, Any]]
    restore: Callable[[dict[str, Any]], Any]  # may raise ValueError, TypeError or LookupError
    writes: bool = False  # to its tables and arrays, which are then read into memory, not mapped


def _vocabulary_state(vocabulary: Vocabulary, _: Pinned) -> dict[str, Any]:
    arrays, seed = vocabulary._to_arrays()
    return {**arrays, "seed": seed}


def _restore_vocabulary(state: dict[str, Any]) -> Vocabulary:
    seed = state.pop("seed")
    return Vocabulary._from_arrays(state, seed)


def _restored_remapping(stored: Any) -> Any:
    if isinstance(stored, np.ndarray) and stored.ndim == 1:
        return IdMap(None, stored)  # unread: lookups check the entries that they meet
    if isinstance(stored, list):
        return IdMap.restore(*stored) if len(stored) > 2 else tuple(stored)
    return stored


def _batch_state(lookup: TableBatch, _: Pinned) -> dict[str, Any]:
    state = {key: value for key, value in lookup.__getstate__().items() if key not in _COUNTS}
    for name, remapping in lookup._maps.items():
        if isinstance(remapping, IdMap) and (with_hash_table := remapping.stored()):
            state["index_remapping"][name] = with_hash_table
    return state


def _restore_batch(state: dict[str, Any]) -> TableBatch:
    stored = dict(state["index_remapping"])
    remappings = {name: _restored_remapping(each) for name, each in stored.items()}
    lookup = object.__new__(TableBatch)
    lookup.__setstate__(state | {"index_remapping": remappings, "bad_index_count": 0})
    return lookup


def _collection_state(items: Collection, pinned: Pinned) -> dict[str, Any]:
    return items._state(pinned[items._store])


def _restore_collection(state: dict[str, Any]) -> Collection:
    items = object.__new__(Collection)
    items.__setstate__(state)
    return items


def _index_state(index: Index, pinned: Pinned) -> dict[str, Any]:
    return index._state(pinned[index.items._store] if is_live(index.items) else None)


def _restore_index(state: dict[str, Any]) -> Index:
    index = object.__new__(Index)
    index.__setstate__(state)
    return index


def _as_floats(stored: Any) -> Any:
    if isinstance(stored, dict):
        return stored  # a Collection's keys
    is_matrix = isinstance(stored, Table) and stored.format == "fp32"
    return stored.packed.view(np.float32) if is_matrix else np.asarray(stored)


def _restore_optimizer(state: dict[str, Any]) -> Optimizer:
    arrays = {
        table: {key: _as_floats(stored) for key, stored in dict(own).items()}
        for table, own in dict(state["state"]).items()
    }
    optimizer = object.__new__(Optimizer)
    optimizer.__setstate__(state | {"state": arrays, "aliases": dict(state["aliases"])})
    return optimizer


_COUNTS = "bad_index_count", "missing_counts"  # of one process's calls; they are not settings
KINDS = [
    Kind("vocabulary", Vocabulary, _vocabulary_state, _restore_vocabulary),
    Kind("batch", TableBatch, _batch_state, _restore_batch),
    Kind("optimizer", Optimizer, Optimizer._state, _restore_optimizer, writes=True),
    Kind("collection", Collection, _collection_state, _restore_collection),
    Kind("index", Index, _index_state, _restore_index),
    Kind("changes", Changes, lambda changes, _: vars(changes), Changes.restore),
]
