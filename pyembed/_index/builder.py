"""Keeps a graph in step with a table's rows. A build is the case in which every row is new."""

from collections.abc import Callable, Iterator

import numpy as np

from .._inputs.arrays import UINT8, Array
from .._kernels.buffers import allocate
from .._kernels.graph import (
    DEGREE,
    LEVEL_BITS,
    LEVELS,
    MAX_ENTRIES,
    MAX_SEEDS,
    NO_NODE,
    Graph,
    rows_on,
)
from .frame import Frame, scrambled

Reader = Callable[[Array], tuple[Array, Array | None]]  # from ids to their rows and biases
Advance = Callable[[int], object]

LINKING_BEAM = 100
FAR = 0.2  # the drift at which a node is linked afresh
_VALUES_AT_ONCE = 1 << 22
_LARGEST_ROUND = 4096


def unheard(count: int) -> None:
    """For progress that nobody watches."""


def members(level: int, rows: Array) -> Array:
    """The nodes that own these rows of a level's edges: one of each 64 on the level below."""
    for _ in range(level):
        rows = rows << LEVEL_BITS | scrambled(rows) >> np.uint32(32 - LEVEL_BITS)
    return rows


def by_level(nodes: Array) -> Iterator[tuple[int, Array]]:
    """Each level that has some of the nodes, and those."""
    for level in range(LEVELS):
        nodes = nodes[members(level, nodes >> level * LEVEL_BITS) == nodes]
        if len(nodes):
            yield level, nodes


def _rounds(nodes: Array) -> Iterator[Array]:
    """The nodes of one round cannot find each other, so they are few beside those before them."""
    done = 0
    while done < len(nodes):
        yield (some := nodes[done : done + min(1 + done // 16, _LARGEST_ROUND)])
        done += len(some)


def _extended(array: Array, count: int, filler: int) -> Array:
    """A copy with `count` rows, which starts on a cache line."""
    longer = allocate((count, *array.shape[1:]), array.dtype)
    longer[: len(array)], longer[len(array) :] = array, filler
    return longer


def aligned(array: Array) -> Array:
    """Itself, or a copy that starts on a cache line."""
    array = np.asarray(array)
    is_fine = array.ctypes.data % 64 == 0 or not array.ndim
    return array if is_fine else _extended(array, len(array), 0)


class Builder:
    """Owns the graph, which other threads may search while one thread calls these methods.

    A method that is interrupted leaves a graph that can be searched, and is completed by calling
    it again: a node's drift stays at `FAR` or more until all of its edges are made.
    """

    def __init__(self, graph: Graph, drift: Array | None = None) -> None:
        self.graph, self.seeds = graph, np.empty(0, np.int64)
        self.drift = np.zeros(len(graph.records), np.float32) if drift is None else drift
        self._choose_entries()

    @classmethod
    def empty(cls, frame: Frame) -> "Builder":
        edges = (np.empty((0, DEGREE), np.uint32),) * LEVELS
        return cls(Graph(frame, np.empty((0, frame.record_bytes), UINT8), edges))

    @property
    def _lengths(self) -> Array:
        """The last term of each record, which is above 0 while its node is in the graph."""
        return self.graph.records.view(np.float32)[:, -1]

    def holds(self, nodes: Array) -> Array:
        return self._lengths[nodes] > 0

    def reserve(self, count: int) -> None:
        """Makes room for so many nodes. Searches that are under way keep the old arrays."""
        graph, room = self.graph, len(self.graph.records)
        if count <= room and graph.is_writable and self.drift.flags.writeable:
            return
        room = room if count <= room else max(count, room + room // 8)
        edges = [_extended(old, rows_on(n, room), NO_NODE) for n, old in enumerate(graph.edges)]
        records = _extended(graph.records, room, 0)
        self._replace(Graph(graph.frame, records, tuple(edges)), _extended(self.drift, room, 0))

    def reframe(self, frame: Frame, ids: Array, read: Reader) -> None:
        """Codes every row again, and keeps the edges."""
        records = _extended(self.graph.records, len(self.drift), 0)
        graph = Graph(frame, records, self.graph.edges)
        _encode(graph, ids, read, self.drift.copy())
        self._replace(graph, self.drift)

    def _replace(self, graph: Graph, drift: Array) -> None:
        graph.enter_at(*self._entries, self.seeds)
        self.graph, self.drift = graph, drift

    def recode(self, written: Array, read: Reader) -> tuple[Array, float]:
        """Returns the nodes that are new or have moved far, and how far the others have moved, in
        units of such nodes."""
        before = self.drift[written]
        _encode(self.graph, written, read, self.drift)
        after = self.drift[written]
        is_near = after < FAR
        return written[~is_near], float((after[is_near] - before[is_near]).sum()) / FAR

    def linked(self, nodes: Array) -> Array:
        """Those that are in the graph, or on their way out of it."""
        result: Array = nodes[self.holds(nodes) | (self.graph.edges[0][nodes, 0] != NO_NODE)]
        return result

    def relink(self, leaving: Array, arriving: Array, advance: Advance = unheard) -> None:
        """A node that moves both leaves and arrives. `advance` hears how many have arrived."""
        self._unlink(leaving)
        for some in _rounds(self._in_order(arriving)):
            self._link(some)
            self.drift[some] = 0
            advance(len(some))

    def seed(self, nodes: Array) -> None:
        """Makes every walk score these nodes, until they leave or move far."""
        self.seeds = np.concatenate([nodes[~np.isin(nodes, self.seeds)], self.seeds])[:MAX_SEEDS]
        self.graph.enter_at(*self._entries, self.seeds)

    def renumbered(self, ids: Array) -> Graph:
        """A copy with only these nodes, which are in rising order, and are numbered from 0."""
        old, count = self.graph, len(ids)
        numbers = np.full(len(old.records) + 1, NO_NODE, np.uint32)
        numbers[ids] = np.arange(count)
        edges = [_extended(old.edges[0][:0], rows_on(n, count), NO_NODE) for n in range(LEVELS)]
        keeps_levels = not count or ids[-1] == count - 1  # a node's number decides its levels
        for level in range(LEVELS if keeps_levels else 1):
            for at in range(0, len(edges[level]), _LARGEST_ROUND):
                part = edges[level][at : at + _LARGEST_ROUND]
                ends = old.edges[level][ids[at : at + len(part)]]
                part[:] = np.sort(numbers.take(ends, mode="clip"), axis=1)
        graph = Builder(Graph(old.frame, old.records[ids], tuple(edges))).graph
        for level, nodes in reversed([] if keeps_levels else [*by_level(np.arange(count))][1:]):
            is_higher = np.isin(nodes, members(level + 1, nodes >> (level + 1) * LEVEL_BITS))
            for some in _rounds(nodes[np.lexsort((scrambled(nodes), ~is_higher))]):
                graph.accept(graph.link(some, level, LINKING_BEAM), level)
        return graph

    def _unlink(self, nodes: Array) -> None:
        if not len(nodes):
            return
        self._lengths[nodes] = -np.abs(self._lengths[nodes])
        self.seeds = self.seeds[self.holds(self.seeds)]
        self._choose_entries()
        for level, some in by_level(nodes):
            for at in range(0, len(some), _LARGEST_ROUND):
                self.graph.accept(self.graph.unlink(some[at : at + _LARGEST_ROUND], level), level)

    def _in_order(self, nodes: Array) -> Array:
        """As if shuffled, but with long rows first for dot products, since they are the answers."""
        if len(nodes) < 2:
            return nodes
        keys = scrambled(nodes).astype(np.int64)
        if self.graph.frame.metric == "dot":
            keys -= np.rint(16 * np.log2(np.abs(self._lengths[nodes]))).astype(np.int64) << 32
        # Until the highest level has a node, finding the entries takes a pass over a lower one.
        keys[nodes == list(by_level(nodes))[-1][1][0]] = np.iinfo(np.int64).min
        return nodes[np.argsort(keys, kind="stable")]

    def _link(self, nodes: Array) -> None:
        levels = list(by_level(nodes))
        offers = [self.graph.link(some, level, LINKING_BEAM) for level, some in levels]
        self._lengths[nodes] = np.abs(self._lengths[nodes])
        for level, each in enumerate(offers):
            self.graph.accept(each, level)
        if len(levels) > self._entries[0]:
            self._choose_entries()

    def _choose_entries(self) -> None:
        count = len(self.graph.records)
        for level in reversed(range(LEVELS)):
            nodes = members(level, np.arange(rows_on(level, count)))
            nodes = nodes[nodes < count]
            if len(nodes := nodes[self.holds(nodes)]):
                break
        self._entries = level, nodes[:MAX_ENTRIES]
        self.graph.enter_at(*self._entries, self.seeds)


def _encode(graph: Graph, ids: Array, read: Reader, drift: Array) -> None:
    step = max(_VALUES_AT_ONCE // max(graph.frame.dim, 1), 1)
    for at in range(0, len(ids), step):
        graph.encode(ids[at : at + step], *read(ids[at : at + step]), drift)
