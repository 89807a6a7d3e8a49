"""A Collection's columns: their types, the values that they can hold, and filters on them."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._inputs.arrays import UINT8, Array, DType, as_array, as_dtype
from .._inputs.errors import describe_item
from .._kernels.store import MAX_COLUMNS, Snapshot

Schema = Mapping[str, DType]
_FEW_SLOTS = 256  # testing one out of order costs about as much as this many in order
_FEW_VALUES = 64
_COMPARED_ONE_BY_ONE = 16  # values; more are looked up


def as_mapping(columns: Any, argument: str) -> dict[str, Any]:
    """A data frame will do."""
    if columns is None:
        return {}
    if not hasattr(columns, "keys") and not hasattr(columns, "columns"):
        raise TypeError(f"{argument} must be a mapping by column, not {type(columns).__name__}")
    names = columns.keys() if hasattr(columns, "keys") else getattr(columns, "column_names", None)
    return {name: columns[name] for name in (columns.columns if names is None else names)}


def read_schema(columns: Any) -> dict[str, DType]:
    schema = {}
    for name, given in as_mapping(columns, "columns").items():
        if not isinstance(name, str):
            raise TypeError(f"the names of columns must be strings, not {name!r}")
        dtype = as_dtype(given)
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or given is None:
            raise TypeError(f"columns[{name!r}] must be bools, integers or floats, not {given}")
        schema[name] = np.dtype(f"{dtype.kind}{dtype.itemsize}")
    if len(schema) > MAX_COLUMNS:
        raise ValueError(f"columns has {len(schema)} entries, but there may be {MAX_COLUMNS}")
    return schema


def field_named(schema: Schema, name: Any, argument: str) -> int:
    """The rows are field 0."""
    if not isinstance(name, str):
        raise TypeError(
            f"{argument} must name one of the collection's columns, {list(schema)}, "
            f"not be {type(name).__name__}"
        )
    if name not in schema:
        raise ValueError(f"{argument} names {name!r:.80}, but the columns are {list(schema)}")
    return 1 + list(schema).index(name)


def by_slot(snapshot: Snapshot, schema: Schema, name: Any, argument: str) -> Array:
    return snapshot.field(field_named(schema, name, argument)).view(schema[name])[:, 0]


def weights_by_id(
    snapshot: Snapshot, schema: Schema, name: Any, ids: Array, weights: Array | None
) -> Array:
    """Each id's value in a column, times its own weight."""
    column, slots = by_slot(snapshot, schema, name, "row_weights"), snapshot.slots_of(ids, 0)
    factors = column[slots].astype(np.float32) if len(column) else np.zeros(ids.shape, np.float32)
    return factors if weights is None else factors * weights.astype(np.float32)


def _holds(dtype: DType, given: Array, held: Array) -> Any:
    """A column of floats may round a value, but no other column may change one."""
    if dtype.kind == "f":
        return np.isfinite(held) | ~np.isfinite(given)
    low, high = _limits(dtype)
    if given.dtype.kind == "f":
        return (given == held) & (given.astype(float) < float(high + 1)) & (given >= low)
    return (held.astype(given.dtype) == given) & ((held < 0) == (given < 0))


def _plainly_holds(dtype: DType, given: Array) -> bool:
    """For a few values, which Python compares sooner than NumPy does."""
    if not 0 < given.size <= _FEW_VALUES or (given.dtype.kind == "f" and dtype.kind != "f"):
        return False
    (low, high), values = _limits(dtype), given.ravel().tolist()
    return bool(low <= min(values) and max(values) <= high)


def stored_bytes(values: Any, dtype: DType, name: str, count: int) -> Array:
    """A byte matrix with a row for each of `count` keys. One value stands for all."""
    argument = f"columns[{name!r}]"
    given = as_array(values, argument)
    if type(values) in (list, tuple) and given.dtype.kind == "f" and dtype.kind in "iu":
        whole = [
            int(each) if isinstance(each, float) and each.is_integer() else each for each in values
        ]
        given = as_array(whole, argument)  # beside a float, NumPy would round a large integer
    if given.dtype.type.__name__ == "bfloat16":
        given = given.astype(np.float32)
    if given.dtype == object:
        given = as_array(given.tolist(), argument)
    if given.dtype == object and all(isinstance(each, int) for each in given.flat):
        raise ValueError(f"{argument} holds integers that no 64-bit type can hold")
    if given.dtype.kind not in "biuf":
        raise TypeError(f"{argument} must hold numbers or bools, not {given.dtype}")
    if given.shape not in ((), (count,)):
        raise ValueError(f"{argument} has shape {given.shape}, but there are {count} keys")
    held = given
    if given.dtype != dtype:
        with np.errstate(all="ignore"):
            held = given.astype(dtype)
            fits = _plainly_holds(dtype, given) or _holds(dtype, given, held)
        if fits is not True and not fits.all():
            item = describe_item(given, argument, int(np.argmin(fits)))
            raise ValueError(f"{item}, which a column of {dtype} cannot hold")
    stored = held.reshape(-1, 1).view(UINT8)
    return stored if len(stored) == count else np.broadcast_to(stored, (count, dtype.itemsize))


def _as_number(value: Any, argument: str) -> Any:
    if isinstance(value, int):
        return value
    if hasattr(value, "item") and np.ndim(value) == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or value != value:
        raise TypeError(f"{argument} must compare with numbers or bools, not with {value!r:.80}")
    return value


@functools.cache
def _limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "f":
        return -int(np.finfo(dtype).max), int(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _rounded(value: Any, dtype: DType) -> Any:
    """As the column would hold it, so that 0.1 finds the rows that were given 0.1."""
    with np.errstate(over="ignore"):
        return dtype.type(min(max(value, -(2**1023)), 2**1023) if isinstance(value, int) else value)


def _at_least(column: Array, bound: Any) -> Any:
    if column.dtype.kind == "f":
        return column >= _rounded(bound, column.dtype)
    low, high = _limits(column.dtype)
    if not low < bound <= high:
        return np.full(len(column), bound <= low)
    return column >= column.dtype.type(math.ceil(bound))


def _in_range(column: Array, bounds: slice, argument: str) -> Any:
    if bounds.step not in (None, 1):
        raise ValueError(f"{argument} is a range, so its slice can have no step")
    start = -math.inf if bounds.start is None else _as_number(bounds.start, argument)
    passes = _at_least(column, start)
    if bounds.stop is not None:
        passes &= ~_at_least(column, _as_number(bounds.stop, argument))
    return passes


def _among(column: Array, given: Any, argument: str) -> Any:
    if isinstance(given, tuple) and len(given) == 2:
        raise TypeError(
            f"{argument} is a pair, which could mean a range or two values; give a slice or a list"
        )
    is_one = isinstance(given, (int, float, str, bytes)) or not np.iterable(given)
    if not is_one and not isinstance(given, list | tuple | set | frozenset):
        given = as_array(given, argument).tolist()
    values = [_as_number(each, argument) for each in ([given] if is_one else given)]
    if column.dtype.kind == "f":
        held = [_rounded(each, column.dtype) for each in values]
    else:
        low, high = _limits(column.dtype)
        held = [column.dtype.type(each) for each in values if low <= each <= high and each % 1 == 0]
    if column.dtype.kind == "b" and held == [True]:
        return column
    if 0 < len(held) <= _COMPARED_ONE_BY_ONE:
        return functools.reduce(np.logical_or, [column == each for each in held])
    return np.isin(column.copy(), np.array(held, column.dtype))  # free slots may be changing


def passing_slots(
    snapshot: Snapshot, schema: Schema, where: Any, among: Array | None = None
) -> Array:
    """A bit for each slot that holds a row and passes every test, as `filled_slots` gives them.

    If only the slots `among` matter and they are few, no others are tested.
    """
    if where is not None and not isinstance(where, Mapping):
        raise TypeError(
            "where must be a mapping from a Collection's columns to values, lists or slices, "
            f"not {type(where).__name__}"
        )
    bits = snapshot.filled_slots()
    for name, wanted in (where or {}).items():
        column, argument = by_slot(snapshot, schema, name, "where"), f"where[{name!r}]"
        test = _in_range if isinstance(wanted, slice) else _among
        if among is not None and among.size * _FEW_SLOTS < len(column):
            slots = among[among >= 0]
            failing = slots[~test(column[slots], wanted, argument)]
            np.bitwise_and.at(bits, failing >> 3, ~(1 << (failing & 7)).astype(UINT8))
        else:
            passing = np.packbits(test(column, wanted, argument), bitorder="little")
            bits[: len(passing)] &= passing
    return bits


def ids_passing(snapshot: Snapshot, schema: Schema, where: Any) -> Array:
    return snapshot.ids(None if where is None else passing_slots(snapshot, schema, where))
