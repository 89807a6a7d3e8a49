"""A caller's keys as a store takes them, and as a file or a pickle holds them."""

from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np

from .._inputs.arrays import INT64, UINT8, Array
from .._inputs.nulls import NO_ROW
from .._inputs.strings import Strings, between_offsets
from .._kernels.key_list import KeyList, integer_keys
from .._kernels.store import Snapshot
from .vocabulary import Vocabulary, read_keys

_WORDS = {
    "small": "integers",
    "signed": "signed integers, some of them negative",
    "unsigned": "unsigned integers, some of them 2**63 or more",
    "strings": "strings",
}


def listed(values: Array | Strings) -> KeyList:
    if not len(values):
        return KeyList(np.empty(0, INT64), None, "none")
    if isinstance(values, Strings):
        text, offsets = values.pack()
        return KeyList(offsets, text, "strings")
    return integer_keys(values)


def values_of(keys: KeyList) -> Array | Strings:
    return keys.to_array() if keys.text is None else between_offsets(keys.text, keys.words, "keys")


def keys_in_order(keys: Any) -> KeyList:
    """One for each of some rows."""
    if isinstance(keys, Vocabulary):
        words, text = keys._index.contents()
        return listed(words if text is None else between_offsets(text, words, "keys"))
    if type(keys) is not list and isinstance(keys, Mapping):
        raise TypeError("keys must be a sequence or an array, not a mapping")
    read = read_keys(keys)
    if len(read.shape) > 1 or read.offsets is not None:
        form = f"shape {read.shape}" if read.offsets is None else "lists"
        raise ValueError(f"keys must have 1 dimension, not {form}")
    return listed(read.values)


def keys_in_any_form(keys: Any) -> KeyList:
    """Their order and arrangement do not matter."""
    is_unordered = isinstance(keys, (set, frozenset, Vocabulary))
    return listed(read_keys(list(keys) if is_unordered else without_fillers(keys)).values)


def refuse_no_row(keys: KeyList) -> None:
    if keys.kind in ("signed", "unsigned") and keys.words.min() == NO_ROW:
        raise ValueError(f"keys[{keys.words.argmin()}] has the bits of NO_ROW, which can be no key")


def distinct(values: Array | Strings) -> KeyList:
    """In the order in which they first come."""
    seen = Vocabulary()
    seen.extend(values)
    return keys_in_order(seen)


def as_scalar(key: Any) -> Any:
    """Python's own value for one of NumPy's, torch's or Arrow's."""
    if hasattr(key, "as_py"):
        return key.as_py()
    return key.item() if getattr(key, "ndim", None) == 0 else key


def without_fillers(keys: Any) -> Any:
    """The None that fills a short result can be given back, as NO_ROW can. So can a lone key."""
    if isinstance(keys, (str, int, np.generic)):
        return [keys]
    if type(keys) is np.ndarray and keys.dtype == object:
        keys = keys.tolist()
    if type(keys) is not list:
        return keys
    kinds = set(map(type, keys))
    if list in kinds:
        return [[k for k in bag if k is not None] if type(bag) is list else bag for bag in keys]
    has_fillers = NoneType in kinds and kinds <= {NoneType, str, int, np.str_, np.uint64}
    return [key for key in keys if key is not None] if has_fillers else keys


def other_kind(keys: KeyList, snapshot: Snapshot) -> Exception:
    given, held = _WORDS[keys.kind], _WORDS[snapshot.kind]
    if "strings" in (given, held):
        return TypeError(f"keys holds {given}, but the collection's keys are {held}")
    return ValueError(
        f"keys holds {given}, but the collection's keys are {held}: no 64-bit type holds both. "
        "If they are hashes whose sign has changed, view them as the type that they had"
    )


def state_of_keys(keys: KeyList) -> dict[str, Any]:
    return {"kind": keys.kind, "words": keys.words, "text": keys.text}


def restored_keys(state: Mapping[str, Any]) -> KeyList:
    text = None if state["text"] is None else np.array(state["text"], UINT8)
    return KeyList(np.array(state["words"], INT64), text, state["kind"])
