"""Keeps a graph and its calibration current with a table, at the start of each search."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._inputs.arrays import FLOAT32, Array
from .._kernels.buffers import Rows
from .._kernels.graph import MAX_NODES, Graph
from .._kernels.store import Snapshot
from .._store.columns import by_slot
from .._table.table import AnyTable, as_rows, read_rows
from . import searching
from .builder import Advance, Builder, unheard
from .calibration import MAX_QUERIES, Calibration, calibrate
from .frame import MAX_WIDTH, Frame, fit_frame, scrambled
from .probes import Bench, Probes, Watch, audit

Stored = Rows | Array
_NO_IDS = np.empty(0, np.int64)
_SAMPLED_VALUES = 1 << 20  # that a frame is fitted to
_STALE_SHARE = 0.2  # of the rows; when so many have changed, it calibrates again
_SECONDS_A_VALUE = 1e-10  # of exact search, roughly
_ROWS_WORTH_A_BAR, _SECONDS_BEFORE_A_BAR = 10_000, 0.5

_followers: "weakref.WeakSet[Follower]" = weakref.WeakSet()


def _free_locks() -> None:
    for follower in _followers:
        follower.make_locks()


os.register_at_fork(after_in_child=_free_locks)


def ids_in(rows: Stored) -> Array:
    return rows.ids() if isinstance(rows, Snapshot) else np.arange(len(rows))


def _sample(ids: Array, count: int) -> Array:
    if len(ids) <= count:
        return ids
    lots = scrambled(ids)
    return ids.compress(lots <= np.partition(lots, count - 1)[count - 1])


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Advance]:
    if total < _ROWS_WORTH_A_BAR:
        yield unheard
        return
    from tqdm import tqdm

    with tqdm(
        None, "Indexing", total, False, unit=" rows", disable=None, delay=_SECONDS_BEFORE_A_BAR
    ) as bar:
        yield bar.update


class Follower:
    """One thread at a time changes the graph. A search that needs the changes waits for that
    thread about as long as exact search would take, and then searches exactly."""

    def __init__(self, table: Any, metric: str, bias: Any, queries: Array | None) -> None:
        self.table, self.metric, self.bias, self.queries = table, metric, bias, queries
        self.dim: int = table.shape[1]
        self.builder: Builder | None = None  # stays so if the rows are too wide or too many
        self.calibration = Calibration([], [])
        self._writes = self._version = self._resets = -1
        # The number of rows now and at the last fitting, and the changes since.
        self.size, self.fitted_size, self.unfitted, self.uncalibrated = 0, 0, 0.0, 0.0
        self._watch: Watch | None = None
        self.make_locks()
        _followers.add(self)

    def make_locks(self) -> None:
        self.changing, self._calibrating = threading.Lock(), threading.Lock()

    def rows(self) -> Stored:
        return as_rows(self.table, "items")

    def current(self) -> tuple[Stored, Graph | None]:
        """The table's rows as they are now, and a graph of them if there is one."""
        rows = self.table._live_rows() if isinstance(self.table, AnyTable) else self.rows()
        if type(rows) is Snapshot and rows.writes != self._writes:
            patience = len(rows) * self.dim * _SECONDS_A_VALUE
            followed = searching.under(self.changing, patience, self.catch_up)
            if followed is None:
                return rows, None
            rows = followed
        builder = self.builder
        return rows, None if builder is None else builder.graph

    def read(self, rows: Stored, ids: Array) -> tuple[Array, Array | None]:
        values, bias = read_rows(ids, "ids", rows, FLOAT32, None), self.bias
        if isinstance(bias, str):
            assert isinstance(rows, Snapshot)
            bias, ids = by_slot(rows, self.table.columns, bias, "bias"), rows.slots_of(ids, -1)
        elif bias is not None and len(bias) != len(rows):
            raise ValueError(
                f"the index has a bias for {len(bias)} rows, but its table has grown to "
                f"{len(rows)}; a Collection can keep a bias in a column"
            )
        with np.errstate(over="ignore"):
            return values, None if bias is None else bias[ids].astype(np.float32)

    # The graph

    def catch_up(self) -> Stored:
        """Under the lock. If it is interrupted, the next call does the rest."""
        rows = self.rows()
        if not isinstance(rows, Snapshot):
            return rows
        if rows.resets != self._resets:
            self.build(rows)
        elif rows.writes != self._writes:
            self.follow(rows, rows.written_since(self._version), rows.vacated_since(self._writes))
        return rows

    def build(self, rows: Stored) -> None:
        ids, builder = ids_in(rows), None
        if self.dim <= MAX_WIDTH and _room_for(rows) <= MAX_NODES:
            builder = Builder.empty(self._fit(rows, ids))
            builder.reserve(_room_for(rows))
            with _progress(len(ids)) as advance:
                arriving, _ = builder.recode(ids, functools.partial(self.read, rows))
                builder.relink(_NO_IDS, arriving, advance)
        self.builder, self.fitted_size, self.unfitted = builder, len(ids), 0
        self.uncalibrated += len(ids)
        self._watch = None
        self.has_followed(rows)

    def follow(self, rows: Stored, written: Array, removed: Array) -> None:
        builder, read = self.builder, functools.partial(self.read, rows)
        if builder is None or len(rows) > 2 * self.size or _room_for(rows) > MAX_NODES:
            return self.build(rows)
        builder.reserve(_room_for(rows))
        bench, written = self._bench(rows, builder.graph), np.sort(written)
        watch = self._watch = self._watch or self._new_watch(bench)
        arriving, moves = builder.recode(written, read)
        removed = builder.linked(removed[removed < len(builder.drift)])
        leaving = np.concatenate([removed, builder.linked(arriving)])
        if 2 * len(leaving) > self.size:  # too little would be left to mend
            return self.build(rows)
        changes = moves + max(len(arriving), len(removed))
        popular = _NO_IDS
        if watch:
            watch.churn += changes / max(len(rows), 1)
            popular = watch.popular(bench, written, leaving, builder.seeds)
        builder.relink(leaving, arriving)
        if len(popular):
            builder.seed(popular)
        self.unfitted += changes
        self.uncalibrated += changes
        if self.unfitted > self.fitted_size:
            ids = ids_in(rows)
            builder.reframe(self._fit(rows, ids), ids, read)
            self.fitted_size, self.unfitted = len(ids), 0
        if watch and watch.calls_for_audit():
            self._audit(self._bench(rows, builder.graph), builder)
        return self.has_followed(rows)

    def has_followed(self, rows: Stored) -> None:
        self.size = len(rows)
        if isinstance(rows, Snapshot):
            self._version, self._resets, self._writes = rows.version, rows.resets, rows.writes

    def _fit(self, rows: Stored, ids: Array) -> Frame:
        count = min(max(_SAMPLED_VALUES // max(self.dim, 1), 256), 8192)
        return fit_frame(self.metric, *self.read(rows, _sample(ids, count)))

    # The calibration

    def beam_for(self, rows: Stored, graph: Graph, k: int, recall: float) -> int:
        """While one thread calibrates again, the others go by the old calibration."""
        if self.uncalibrated > _STALE_SHARE * self.size:
            searching.under(self._calibrating, 0, lambda: self.calibrate(rows, graph))
        return self.calibration.beam_for(k, recall)

    def _bench(self, rows: Stored, graph: Graph) -> Bench:
        return Bench(self.table, rows, self.metric, self.bias, graph)

    def _probes(self, rows: Stored) -> Probes:
        """Without the user's queries, some rows stand in."""
        if self.queries is not None:
            return Probes(self.queries, None)
        hidden = _sample(ids_in(rows), MAX_QUERIES).astype(np.uint32)
        queries = self.read(rows, hidden)[0]
        is_telling: Any = np.isfinite(queries).all(axis=1) & queries.any(axis=1)
        return Probes(queries, hidden).some(is_telling)

    def calibrate(self, rows: Stored, graph: Graph) -> None:
        bench, probes, changes = self._bench(rows, graph), self._probes(rows), self.uncalibrated
        self.calibration = calibrate(
            lambda numbers, k, beam: bench.best(probes.some(numbers), k, beam)[0],
            len(probes.queries),
            searching.widest_beam(graph, rows),
        )
        self.uncalibrated -= changes

    def _new_watch(self, before: Bench) -> Watch | None:
        if not self.calibration.beams:  # so every search is exact
            return None
        probes = self._probes(before.rows).for_turn(self._writes)
        return Watch(probes, before) if len(probes.queries) else None

    def _audit(self, bench: Bench, builder: Builder) -> None:
        probes = self._probes(bench.rows).for_turn(self._writes)
        if len(probes.queries) and not audit(bench, builder, self.calibration, probes):
            self.uncalibrated += len(bench.rows)
        self._watch = None


def _room_for(rows: Stored) -> int:
    return rows.num_ids if isinstance(rows, Snapshot) else len(rows)
