"""What a file or a pickle holds of an Index. docs/file-format.md specifies it."""

from typing import Any

import numpy as np

from .._kernels.graph import Graph
from .._kernels.store import Snapshot
from .builder import Builder, aligned
from .calibration import KS, Calibration
from .follower import Follower, ids_in
from .frame import Frame
from .searching import under

_SETTINGS = "metric", "dim"  # of a frame, which the rest of the state gives


def _graph_state(follower: Follower, saved: Snapshot | None) -> dict[str, Any]:
    """A table that changes is stored with its rows numbered from 0, and so are the nodes."""
    rows, builder = follower.catch_up(), follower.builder
    if builder is None:
        return {}
    graph, drift, seeds, is_current = builder.graph, None, builder.seeds, True
    if isinstance(rows, Snapshot):
        ids = rows.ids()
        graph, drift, seeds = builder.renumbered(ids), builder.drift[ids], ids.searchsorted(seeds)
        is_current = saved is not None and saved.writes == rows.writes
    frame = {key: value for key, value in graph.frame._asdict().items() if key not in _SETTINGS}
    counts = follower.fitted_size, follower.unfitted, follower.uncalibrated
    arrays = {
        "records": graph.records,
        "edges": list(graph.edges),
        "drift": drift,
        "seeds": seeds.tolist(),
    }
    return {**frame, **arrays, "counts": [int(each) for each in counts], "is_current": is_current}


def state_of(follower: Follower, saved: Snapshot | None) -> dict[str, Any]:
    graph = under(follower.changing, -1, lambda: _graph_state(follower, saved))
    if graph is None:
        raise RuntimeError(
            "this thread is in the middle of a search that changes the index; "
            "in a signal handler, set a flag and act on it afterwards"
        )
    calibration = follower.calibration
    return {
        "items": follower.table,
        "metric": follower.metric,
        "bias": follower.bias,
        "queries": None if follower.queries is None else follower.queries.ravel(),  # as no table
        "beams": calibration.beams,
        "recalls": calibration.recalls,
        "graph": graph,
    }


def _calibration_from(stored: Any) -> Calibration:
    beams = [int(each) for each in stored["beams"]]
    recalls = np.array(stored["recalls"], float).reshape(len(beams), len(KS))
    if min(beams, default=1) < 1 or not np.isfinite(recalls).all():
        raise ValueError("the index's calibration is out of range")
    return Calibration(beams, recalls.tolist())


def restore(follower: Follower, state: dict[str, Any]) -> None:
    rows, follower.calibration = follower.rows(), _calibration_from(state)
    if not (stored := state["graph"]):
        return follower.build(rows)
    settings = {name: getattr(follower, name) for name in _SETTINGS}
    frame = Frame(**{name: (stored | settings)[name] for name in Frame._fields})
    graph = Graph(frame, aligned(stored["records"]), tuple(map(aligned, stored["edges"])))
    count, drift = len(graph.records), stored["drift"]
    follower.builder = Builder(graph, None if drift is None else np.array(drift, np.float32))
    if follower.builder.drift.shape != (count,) or (stored["is_current"] and count != len(rows)):
        raise ValueError(f"the index has {count} nodes, but its table has {len(rows)} rows")
    if not all(type(node) is int and 0 <= node < count for node in stored["seeds"]):
        raise ValueError("the index has a seed that is no node")
    follower.builder.seed(np.array(stored["seeds"], np.int64))
    follower.fitted_size, follower.unfitted, follower.uncalibrated = map(int, stored["counts"])
    if stored["is_current"]:
        return follower.has_followed(rows)
    # The table was stored at another moment, so its rows are compared with their codes.
    ids, follower.size = ids_in(rows), count
    return follower.follow(rows, ids, np.setdiff1d(np.arange(count), ids, assume_unique=True))
