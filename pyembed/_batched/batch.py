"""Lookups in many tables, in one native call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._inputs.arrays import (
    FLOAT32,
    UINT8,
    Array,
    DType,
    as_array,
    as_choice,
    as_out,
    result_dtype,
)
from .._inputs.tensors import Anchor, is_tensor
from .._kernels.bag import Features
from .._kernels.runtime import KernelFault
from .._store.collection import Collection
from .._store.id_map import IdMap
from .._store.live import LiveTable
from .._store.vocabulary import Vocabulary
from .._table.table import AnyTable, Table, as_rows, as_table
from .calls import Call, CallReader
from .faults import explain_call
from .features import (
    MISSING_POLICIES,
    HasFeatures,
    Name,
    Remapping,
    by_name,
    column_slices,
    for_each_table,
    one_for_each,
    read_features,
    read_on_missing,
    read_padding,
    read_remapping,
    split_off_keys,
)
from .pinning import Pinner

# What each `on_bad_index` is called in a state. There "skip" is an index that every mean counts.
POLICIES = {"raise": "raise", "skip": "drop", "row0": "row0"}


def _as_matrix(table: Any, name: str) -> AnyTable | Array:
    if isinstance(table, AnyTable):
        return table
    array = as_array(table, name).view()
    if array.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, not shape {array.shape}")
    return array


def _as_given(table: AnyTable | Array, given: Any) -> Any:
    """The caller's own array in place of our view, so that a pickle keeps it shared."""
    if type(given) is np.ndarray and isinstance(table, np.ndarray):
        ours, theirs = ((each.dtype, each.__array_interface__) for each in (table, given))
        return given if ours == theirs else table
    return table


def _anchors_of(values: Iterable[Any], name: str) -> Iterator[Anchor]:
    for value in values:
        if isinstance(value, Table) and value._anchor:
            yield value._anchor
        elif is_tensor(value):
            yield Anchor([value], name)


def _plain(remapping: Remapping) -> Any:
    """As `index_remapping` takes it, so that a pickle names no private class."""
    if not isinstance(remapping, IdMap):
        return remapping
    return remapping.rows if remapping.ids is None else (remapping.ids, remapping.rows)


class TableBatch(HasFeatures):
    """Looks up all the features of a model in one call.

    Args:
        tables: `Table`s, `Collection`s or float matrices of any formats and widths, as a sequence
            or as a mapping by name. They are not copied.
        feature_table_map: Each feature's table, by position or name. A mapping also names the
            features. By default there is one feature for each table.
        pooling: "sum", "mean" or "max", for all features or for each. "none" gives a row for each
            id, and needs tables of one width.
        dtype: float32, float16 or bfloat16.
        index_remapping: How ids become rows, for each table by position or name. Give None, a
            `Vocabulary`, a dict, two arrays `(ids, rows)`, or one array that holds each id's row
            or -1.
        on_bad_index: What an index out of range does. "raise" is an IndexError, "row0" reads row
            0, and "skip" leaves it out, though a mean counts it under `on_missing="prune"`.
        on_missing: What an id without a row does, for all tables or by table. That is an unknown
            key, the index -1, or an id that is remapped to -1. "drop" leaves it out. "prune" adds
            nothing but counts it in a mean, as FBGEMM does. Without pooling, both give zeros.
            "raise" gives an error that is both a KeyError and an IndexError. Or name a row, or a
            `Collection`'s key, to stand in for it.
        padding_idx: For all tables or by table, a row (after any remapping) or a `Collection`'s
            key that is skipped and not counted.

    Example:
        >>> weight = np.float32([[1], [10]])
        >>> lookup = pe.TableBatch(
        ...     {"user": weight, "tags": weight},
        ...     index_remapping={"tags": pe.Vocabulary(["a", "b"])},
        ... )
        >>> lookup({"user": [1], "tags": [["a", "b", "new"]]}).tolist()
        [[10.0, 11.0]]
    """

    def __init__(
        self,
        tables: Sequence[Any] | Mapping[str, Any],
        *,
        feature_table_map: Sequence[Name] | Mapping[str, Name] | None = None,
        pooling: str | Sequence[str] | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        index_remapping: Vocabulary | Sequence[Any] | Mapping[str, Any] | None = None,
        on_bad_index: str = "raise",
        on_missing: str | int | Sequence[Any] | Mapping[Any, str | int] = "drop",
        padding_idx: int | str | Sequence[Any] | Mapping[Any, Any] | None = None,
    ) -> None:
        self._configure(
            tables,
            feature_table_map,
            pooling,
            dtype,
            index_remapping,
            POLICIES[as_choice(on_bad_index, "on_bad_index", POLICIES)],
            on_missing,
            padding_idx,
        )
        for name, policy in self._on_missing.items():
            table = self._tables[name]
            if (
                isinstance(table, Collection)
                and policy not in MISSING_POLICIES
                and policy not in table
            ):
                raise ValueError(
                    f"on_missing={policy!r} is none of {MISSING_POLICIES}, "
                    f"nor a key of table {name!r}"
                )
        for name, remapping in self._maps.items():
            if isinstance(remapping, Vocabulary) and len(remapping) > len(self._tables[name]):
                raise ValueError(
                    f"index_remapping[{name!r}] has {len(remapping)} keys, "
                    f"but the table has {len(self._tables[name])} rows"
                )

    def _configure(
        self,
        tables: Any,
        feature_table_map: Any,
        pooling: Any,
        dtype: Any,
        index_remapping: Any,
        on_bad_index: Any,
        on_missing: Any,
        padding_idx: Any,
    ) -> None:
        self._given = given_tables = by_name(tables)
        self._tables = {
            name: _as_matrix(table, f"tables[{name!r}]") for name, table in given_tables.items()
        }
        names = list(self._tables)
        self._features = read_features(names, feature_table_map, pooling)
        self._pooled = self._features[0].pooling != "none"
        self._dtype = result_dtype(dtype, None) or FLOAT32
        if self._dtype.itemsize > 4:
            raise TypeError(f"dtype must be float32, float16 or bfloat16, not {self._dtype}")
        self._policy = as_choice(on_bad_index, "on_bad_index", (*POLICIES, "drop"))
        if index_remapping is None or isinstance(index_remapping, Vocabulary):
            index_remapping = [index_remapping] * len(names)
        remappings = one_for_each(names, index_remapping, "index_remapping", "table")
        for name, entry in zip(names, remappings, strict=True):
            if entry is not None and isinstance(self._tables[name], Collection):
                raise ValueError(
                    f"index_remapping[{name!r}] must be None: a Collection has keys of its own"
                )
        self._maps = {
            name: read_remapping(entry, f"index_remapping[{name!r}]", len(self._tables[name]))
            for name, entry in zip(names, remappings, strict=True)
        }
        self._on_missing = {
            name: read_on_missing(policy, name, self._tables[name])
            for name, policy in for_each_table(names, on_missing, "on_missing").items()
        }
        self._paddings = {
            name: read_padding(row, name, self._tables[name])
            for name, row in for_each_table(names, padding_idx, "padding_idx").items()
        }
        self._anchors = [
            *_anchors_of(given_tables.values(), "one of tables"),
            *_anchors_of(remappings, "one of index_remapping"),
        ]
        used = [feature.table for feature in self._features]
        widths = [self._tables[name].shape[1] for name in used]
        if not self._pooled and len(set(widths)) > 1:
            raise ValueError(f"pooling 'none' needs tables of one width, not {sorted(set(widths))}")
        self._columns = (
            column_slices(widths) if self._pooled else (slice(0, widths[0]),) * len(widths)
        )
        maps = [self._maps[name] for name in used]
        self._describe(used, maps)

    def _describe(self, used: list[Name], maps: list[Remapping]) -> None:
        """As the kernels take them. A Collection's keys become ids anew in each call."""
        tables = [self._tables[name] for name in used]
        rows = {name: as_rows(self._tables[name], "tables") for name in set(used)}
        settings = [
            split_off_keys(self._tables[name], self._paddings[name], self._on_missing[name])
            for name in used
        ]
        paddings, policies, padding_keys, substitutes = map(list, zip(*settings, strict=True))
        self._native = Features(
            [rows[name] for name in used],
            [f"tables[{name!r}]" for name in used],
            [each if isinstance(each, IdMap) else None for each in maps],
            [feature.pooling for feature in self._features],
            paddings,
            policies,
            self._policy,
        )
        pinner = Pinner(self._native, tables, padding_keys, substitutes)
        self._reader = CallReader(self._features, tables, maps, padding_keys, pinner)
        for table, remapping in zip(tables, maps, strict=True):
            if isinstance(table, LiveTable) and isinstance(remapping, Vocabulary):
                table._has_vocabulary = True

    @property
    def tables(self) -> Mapping[Name, AnyTable | Array]:
        """The tables, by name or position. They are not copies."""
        return MappingProxyType(self._tables)

    @property
    def vocabularies(self) -> Mapping[Name, Vocabulary]:
        """The `Vocabulary` of each table that has one as its `index_remapping`."""
        return MappingProxyType(
            {name: each for name, each in self._maps.items() if isinstance(each, Vocabulary)}
        )

    @property
    def bad_index_count(self) -> int:
        """How many indices "skip" or "row0" has replaced, over all calls."""
        return int(self._native.bad_ids[0])

    @property
    def missing_counts(self) -> dict[Name, int]:
        """For each feature, how many of its ids had no row, over all calls. See `on_missing`."""
        return dict(zip(self.features, self._native.missing_ids.tolist(), strict=True))

    def __call__(
        self,
        indices: Any,
        offsets: ArrayLike | None = None,
        per_sample_weights: Any = None,
        *,
        lengths: ArrayLike | None = None,
        out: Array | None = None,
    ) -> Array:
        """Look up a batch of samples.

        Args:
            indices: A mapping from each feature to its bags, in any form that `embedding_bag`
                takes. A data frame, an Arrow table or a `KeyedJaggedTensor` is such a mapping,
                and a flat column in it is one id for each sample. Or give the ids of all bags
                joined, feature by feature: with B samples, bag `f * B + b` is feature f of
                sample b.
            offsets: For joined ids, where each bag starts, and then their total number.
            per_sample_weights: A factor for each id, under "sum" or "mean". If `indices` is a
                mapping, so is this, of the features that have weights.
            lengths: The size of each bag, in place of `offsets`: flat, or (features, B).
            out: An array to fill and return.

        Returns:
            A row for each sample, with the features side by side. Without pooling, it has a row
            for each id.

        Raises:
            KeyError: The mapping lacks a feature. Its other entries are not read.
            ValueError: The features have different numbers of samples, or the offsets are bad.
        """
        call = self._reader.read(indices, offsets, per_sample_weights, lengths)
        # The kernel's entry compares `out` with whatever reaches it unconverted.
        if out is not None and not (
            type(out) is np.ndarray
            and call.ids is indices
            and call.offsets is offsets
            and call.weights is per_sample_weights
        ):
            out = as_out(out, indices, offsets, lengths, per_sample_weights, *call.arrays())
        return self._look_up(call, self._pooled, self._dtype, out)

    def for_requests(
        self,
        lengths: ArrayLike,
        values: Any,
        candidates: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        broadcast: bool | Sequence[bool] | Mapping[Any, bool] = False,
        out: Array | None = None,
    ) -> Array:
        """Look up requests that each have many candidates, and return a row for each candidate.

        It takes the arguments of `reorder_requests`, and `broadcast` may also be a mapping by
        feature. The result and the counts of missing and bad ids are those of
        `self(*reorder_requests(...))`, but a broadcast feature is pooled only once for a request.

        Example:
            >>> weight = np.float32([[1], [10], [100]])
            >>> lookup = pe.TableBatch({"history": weight, "item": weight})
            >>> lookup.for_requests([2, 1, 1], [0, 1, 2, 0], [2], broadcast=[True, False]).tolist()
            [[11.0, 100.0], [11.0, 1.0]]
        """
        call = self._reader.read_requests(lengths, values, candidates, weights, broadcast)
        if out is not None:
            out = as_out(out, lengths, values, candidates, weights, *call.arrays())
        return self._look_up(call, self._pooled, self._dtype, out)

    def take(
        self,
        indices: Any,
        offsets: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> Table:
        """Return the stored row for each id, undecoded, as a `Table`. Missing ids give zeros.

        All tables must share a format, a layout and a width.
        """
        tables = (self._tables[feature.table] for feature in self._features)
        used = [
            each if isinstance(each, AnyTable) else as_table(each, "each table") for each in tables
        ]
        kinds = {(table._format, table.shape[1]) for table in used}
        if len(kinds) > 1:
            raise ValueError("take needs tables of one format, layout and width")
        call = self._reader.read(indices, offsets, None, lengths, False)
        packed = self._look_up(call, False, UINT8, None)
        return used[0]._like(packed)

    def _look_up(self, call: Call, pooled: bool, dtype: DType, out: Array | None) -> Array:
        for anchor in self._anchors:
            anchor.check()
        try:
            return call.features.look_up(
                call.ids,
                call.offsets,
                call.weights,
                pooled,
                dtype,
                out,
                call.candidates,
                call.broadcast,
            )
        except KernelFault as fault:
            raise self._explain(fault, call) from None

    def _explain(self, fault: KernelFault, call: Call) -> Exception:
        return explain_call(fault, call, self._features, self._tables, self._maps, self._on_missing)

    def __repr__(self) -> str:
        return f"TableBatch({len(self._tables)} tables, {len(self._features)} features)"

    def __getstate__(self) -> dict[str, Any]:
        for anchor in self._anchors:
            anchor.check()
        return {
            "tables": {
                name: _as_given(each, self._given[name]) for name, each in self._tables.items()
            },
            "feature_table_map": {feature.name: feature.table for feature in self._features},
            "pooling": [feature.pooling for feature in self._features],
            "dtype": self._dtype.name,
            "index_remapping": {name: _plain(each) for name, each in self._maps.items()},
            "on_bad_index": self._policy,
            "on_missing": self._on_missing,
            "padding_idx": self._paddings,
            "bad_index_count": self.bad_index_count,
            "missing_counts": self._native.missing_ids.tolist(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        bad, missing = arguments.pop("bad_index_count"), arguments.pop("missing_counts", 0)
        self._configure(**arguments)  # a vocabulary may have outgrown its table since __init__
        self._native.bad_ids[:], self._native.missing_ids[:] = bad, missing
