"""Index: approximate search over a table, which it follows and holds no copy of."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _public
from .._inputs.amounts import as_amount
from .._inputs.arrays import Array, as_array, as_int, as_reals
from .._inputs.tensors import is_tensor
from .._kernels.store import Snapshot
from .._ops.search import Search, top_k
from .._store.collection import Collection
from .._store.live import LiveTable
from .._table.table import AnyTable
from . import searching, states
from .calibration import MAX_QUERIES
from .follower import Follower

_SHOWN = 0.9, 0.95, 0.99  # the recalls in a repr


def as_recall(recall: Any) -> float:
    share = recall if type(recall) is float else as_amount(recall, "recall")
    if not 0 < share <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, not {recall}")
    return share


def _as_items(items: Any) -> Any:
    if not isinstance(items, AnyTable):
        matrix = as_array(items, "items")
        return items if is_tensor(items) else matrix.view()  # a tensor's memory can move
    if items._changes and not isinstance(items, LiveTable | Collection):
        raise TypeError("an Index cannot follow a slice of a LiveTable; index the whole table")
    return items


def _evenly(queries: Array) -> Array:
    """A private copy of as many as calibration takes."""
    if not len(queries):
        raise ValueError("queries is empty; leave it out, and the table's own rows will stand in")
    count = min(len(queries), MAX_QUERIES)
    return queries[np.arange(count) * len(queries) // count].astype(np.float32)


class Index:
    """An approximate search, which finds nearly all of the best rows but reads only a few.

    Only the choice of rows is approximate: the scores are exactly those of `score`. It follows a
    `LiveTable` or a `Collection`, so that each write shows in the next search.

    Args:
        items: A `Collection`, a `LiveTable`, or a `Table` or a float matrix that does not change.
        metric: As for `top_k`.
        bias: As for `top_k`. An array is copied.
        queries: Some hundreds of real queries, on which it calibrates itself. By default it takes
            rows of the table, which is right only if queries are like rows.

    Raises:
        TypeError: `items` is a slice of a `LiveTable`. Other errors are those of `top_k`.

    Example:
        >>> items = pe.Collection.from_table(np.float32([[1, 0], [0, 1]]), ["tea", "rye"])
        >>> index = pe.Index(items, metric="cosine")
        >>> items.upsert(["oat"], [[1.0, 1.0]])
        >>> index.top_k([2.0, 3.0], 2, recall=0.95)[1].tolist()
        ['oat', 'rye']
    """

    __slots__ = ("__weakref__", "_follower")

    def __init__(
        self,
        items: AnyTable | ArrayLike,
        metric: str = "dot",
        bias: ArrayLike | str | None = None,
        queries: ArrayLike | None = None,
    ) -> None:
        self._follower = follower = self._checked(items, metric, bias, queries)
        follower.build(rows := follower.rows())
        if follower.builder is not None:
            follower.calibrate(rows, follower.builder.graph)

    @staticmethod
    def _checked(items: Any, metric: Any, bias: Any, queries: Any) -> Follower:
        table = _as_items(items)
        if bias is not None and not isinstance(bias, str):
            with np.errstate(over="ignore"):
                bias = as_reals(bias, "bias").astype(np.float32)
            bias.flags.writeable = False
        given = np.empty((0, *table.shape[-1:]), np.float32) if queries is None else queries
        top_k(given, table, 1, metric=metric, bias=bias, rows=[])  # refuses what a search would
        sample = None if queries is None else _evenly(np.atleast_2d(as_reals(queries, "queries")))
        return Follower(table, metric, bias, sample)

    @property
    def items(self) -> Any:
        """The table that it searches."""
        return self._follower.table

    @property
    def metric(self) -> str:
        """The metric that it was built for."""
        return self._follower.metric

    @property
    def bias(self) -> Any:
        """None, the name of a column, or a read-only array."""
        return self._follower.bias

    @property
    def nbytes(self) -> int:
        """What its codes and edges take, beside the table."""
        if (builder := self._follower.builder) is None:
            return 0
        graph = builder.graph
        return sum(each.nbytes for each in (graph.records, *graph.edges, builder.drift))

    def top_k(
        self,
        queries: ArrayLike,
        k: int,
        *,
        recall: float = 0.95,
        beam: int | None = None,
        exclude: Any = None,
        where: Any = None,
    ) -> tuple[NDArray[np.float32], Array]:
        """Find about the `k` best rows, and return their scores and ids as `pyembed.top_k` does.

        Args:
            queries: A matrix with a query in each row, or one vector.
            k: How many rows to give for each.
            recall: The share of the exact best `k` to find, on average. 1 is exact search.
            beam: Sets the effort by hand, in place of `recall`: how many of the best nodes a search
                keeps and expands. It is at least `k`.
            exclude: Rows or keys to leave out, as for `pyembed.top_k`.
            where: A filter, as for `pyembed.top_k`.

        Returns:
            The scores and the rows or keys, as `pyembed.top_k` gives them, and as many.
        """
        follower, k = self._follower, k if type(k) is int else as_int(k, "k")
        recall = as_recall(recall)
        if beam is not None and (beam := as_int(beam, "beam")) < 1:
            raise ValueError(f"beam must be at least 1, not {beam}")
        rows, graph = follower.current()
        search = Search(queries, follower.table, rows, follower.metric, follower.bias)
        if beam is not None:
            return searching.top_k(search, graph, k, max(beam, k), True, exclude, where)
        width = 0 if graph is None else follower.beam_for(rows, graph, k, recall)
        return searching.top_k(search, graph, k, width, False, exclude, where)

    def __len__(self) -> int:
        return len(self._follower.table)

    def __repr__(self) -> str:
        beams = {recall: self._follower.calibration.beam_for(10, recall) for recall in _SHOWN}
        efforts = ", ".join(f"{recall}: {beam or 'exact'}" for recall, beam in beams.items())
        return (
            f"<Index of {len(self):,} x {self._follower.dim} by {self.metric}, "
            f"{self.nbytes / 1e6:,.1f} MB; for k=10, the beam at each recall is {{{efforts}}}>"
        )

    def _rebuilt(self) -> "Index":
        return Index(self.items, self.metric, self.bias, self._follower.queries)

    def _state(self, saved: Snapshot | None = None) -> dict[str, Any]:
        """`saved` is the version of the table that will be stored with it, if that is known."""
        return states.state_of(self._follower, saved)

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        items, flat = _as_items(state["items"]), state["queries"]
        queries = None if flat is None else np.reshape(flat, (-1, *items.shape[1:]))
        self._follower = self._checked(items, state["metric"], state["bias"], queries)
        states.restore(self._follower, state)


_public.publish("pyembed", Index)
