"""Lookups in many tables, in one native call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._args.arrays import (
    FLOAT32,
    UINT8,
    Array,
    DType,
    as_array,
    as_choice,
    as_integers,
    as_out,
    result_dtype,
)
from .._args.errors import Indices, Offsets, explain
from .._args.tensors import Anchor, is_tensor
from .._kernels.bag import Features
from .._kernels.runtime import KernelFault
from .._table.table import Table, as_rows, as_table
from .features import (
    HasFeatures,
    Name,
    by_name,
    column_slices,
    one_for_each,
    read_features,
    read_offsets,
    read_remapping,
    read_weights,
)

POLICIES = ("raise", "skip", "row0")


def _as_matrix(table: Any, name: str) -> Table | Array:
    if isinstance(table, Table):
        return table
    array = as_array(table, name).view()
    if array.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, not shape {array.shape}")
    return array


def _anchors_of(values: Iterable[Any], name: str) -> Iterator[Anchor]:
    for value in values:
        if isinstance(value, Table) and value._anchor:
            yield value._anchor
        elif is_tensor(value):
            yield Anchor(value, name)


class TableBatch(HasFeatures):
    """Looks up many features at once, each in its own table or in a shared one.

    It may be called from many threads, and pickles.

    Args:
        tables: A sequence, or a mapping by name, of `Table`s or float matrices. None is copied.
        feature_table_map: Each feature's table, by position or name; a mapping also names the
            features. By default there is one feature for each table.
        pooling: "sum", "mean", "max" or "none"; or one of the first three for each feature.
        dtype: float32, float16 or bfloat16.
        index_remapping: For each table, by position or name: None, an array that takes an id to a
            row or to -1, or for sparse ids a dict or a pair of arrays `(ids, rows)`.
        on_bad_index: "raise"; "skip", which treats the index as pruned; or "row0", which uses 0.
    """

    def __init__(
        self,
        tables: Sequence[Any] | Mapping[str, Any],
        *,
        feature_table_map: Sequence[Name] | Mapping[str, Name] | None = None,
        pooling: str | Sequence[str] | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        index_remapping: Sequence[Any] | Mapping[str, Any] | None = None,
        on_bad_index: str = "raise",
    ) -> None:
        given_tables = by_name(tables)
        self._tables = {
            name: _as_matrix(table, f"tables[{name!r}]") for name, table in given_tables.items()
        }
        names = list(self._tables)
        self._features = read_features(names, feature_table_map, pooling)
        self._pooled = self._features[0].pooling != "none"
        self._poolings = {feature.pooling for feature in self._features}
        self._dtype = result_dtype(dtype, None) or FLOAT32
        if self._dtype.itemsize > 4:
            raise TypeError(f"dtype must be float32, float16 or bfloat16, not {self._dtype}")
        self._policy = as_choice(on_bad_index, "on_bad_index", POLICIES)
        given = {} if index_remapping is None else index_remapping
        remappings = one_for_each(names, given, "index_remapping", "table")
        self._maps = {
            name: read_remapping(entry, f"index_remapping[{name!r}]", len(self._tables[name]))
            for name, entry in zip(names, remappings, strict=True)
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
        self._native = Features(
            [as_rows(self._tables[name], "tables") for name in used],
            [f"tables[{name!r}]" for name in used],
            [self._maps[name] for name in used],
            [feature.pooling for feature in self._features],
            self._policy,
        )

    @property
    def bad_index_count(self) -> int:
        """How many indices "skip" or "row0" has replaced, over all calls."""
        return self._native.bad_ids

    def __call__(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        out: Array | None = None,
    ) -> Array:
        """Returns (batch size, total width), or (len(indices), width) without pooling.

        Args:
            indices: The ids of all bags, feature by feature. -1 is a pruned entry.
            offsets: Features * batch size + 1 positions in `indices`, from 0 to its length.
            per_sample_weights: A factor for each index, under sum and mean pooling.
            lengths: The size of each bag, in place of `offsets`.
            out: Where to put the result.
        """
        weights = read_weights(per_sample_weights, self._poolings)
        if out is not None:
            out = as_out(out, indices, offsets, lengths, per_sample_weights)
        return self._look_up(indices, offsets, lengths, weights, self._pooled, self._dtype, out)

    def take(
        self,
        indices: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> Table:
        """The stored row for each index, undecoded. Pruned entries give rows of zeros.

        All tables must share a format, a layout and a width.
        """
        used = [as_table(self._tables[feature.table], "each table") for feature in self._features]
        kinds = {(table._format, table.shape[1]) for table in used}
        if len(kinds) > 1:
            raise ValueError("take needs tables of one format, layout and width")
        packed = self._look_up(indices, offsets, lengths, None, False, UINT8, None)
        return Table._wrap(packed, *kinds.pop())

    def _look_up(
        self,
        indices: Any,
        offsets: Any,
        lengths: Any,
        weights: Array | None,
        pooled: bool,
        dtype: DType,
        out: Array | None,
    ) -> Array:
        for anchor in self._anchors:
            anchor.check()
        ids = as_integers(indices, "indices", IndexError)
        starts = read_offsets(offsets, lengths, len(self._features), ids.size)
        try:
            return self._native.look_up(ids, starts, weights, pooled, dtype, out)
        except KernelFault as fault:
            bags = Offsets(starts, "offsets", ids.size, "indices")
            indices = None if fault.kind == "offset" else self._ids_at(fault.position, ids, starts)
            raise explain(fault, indices, bags) from None

    def _ids_at(self, position: int, ids: Array, offsets: Array) -> Indices:
        """What the id at `position` had to be, and whose it is."""
        batch = (offsets.size - 1) // len(self._features)
        number = int(np.searchsorted(offsets[::batch], position, "right")) - 1
        feature = self._features[number]
        own_offsets = offsets[number * batch : (number + 1) * batch]
        sample = np.searchsorted(own_offsets, position, "right") - 1
        id_map, limit = self._maps[feature.table], len(self._tables[feature.table])
        what = f"table {feature.table!r} of {limit} rows"
        if id_map is not None:
            if id_map.entries.ndim == 1:  # the caller can change these
                read_remapping(id_map.entries, f"index_remapping[{feature.table!r}]", limit)
            limit = len(id_map.entries)
            what = f"the {limit} ids that index_remapping takes to {what}"
        remark = f" (feature {feature.name!r}, sample {sample})"
        return Indices(ids, "indices", limit, what, remark=remark)

    def __repr__(self) -> str:
        return f"TableBatch({len(self._tables)} tables, {len(self._features)} features)"

    def __getstate__(self) -> dict[str, Any]:
        for anchor in self._anchors:
            anchor.check()
        return {
            "tables": self._tables,
            "feature_table_map": {feature.name: feature.table for feature in self._features},
            "pooling": [feature.pooling for feature in self._features],
            "dtype": self._dtype.name,
            "index_remapping": self._maps,
            "on_bad_index": self._policy,
            "bad_index_count": self.bad_index_count,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        count = arguments.pop("bad_index_count")
        TableBatch.__init__(self, **arguments)
        self._native.bad_ids = count
