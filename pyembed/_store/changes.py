"""What a Collection gained and lost between two versions, and who may follow it from there."""

import os
import time
from collections.abc import Sequence
from typing import Any

from .._inputs.arrays import Array
from .._kernels.store import Snapshot
from .._table.table import Table

History = tuple[int, Sequence[Sequence[int]], int, bool]  # as Snapshot.history gives it


class Changes:
    """docs/file-format.md specifies the fields."""

    since: int
    version: int
    history: History
    written_at: int
    count: int
    removed: dict[str, Any]
    keys: dict[str, Any]
    rows: Any
    columns: dict[str, Array]

    def __init__(self, **fields: Any) -> None:
        if fields.keys() != Changes.__annotations__.keys():
            raise ValueError(f"its fields are {sorted(fields)}")
        vars(self).update(fields)

    @staticmethod
    def restore(state: dict[str, Any]) -> "Changes":
        changes = Changes(**state)
        numbers = changes.since, changes.version, changes.written_at, changes.count
        if not all(type(each) is int and 0 <= each < 2**63 for each in numbers):
            raise ValueError(f"its versions and counts are {numbers}")
        if not isinstance(changes.rows, Table) or (changes.version and not changes.history[1]):
            raise ValueError("it lacks its rows or its history")
        return changes


def new_history(has_rows: bool) -> History:
    """A collection that starts with rows is at version 1. Copies of an empty one are kin too."""
    name, now = int.from_bytes(os.urandom(8), "little"), time.time_ns()
    return (name, [(name, 1, now)], now, False) if has_rows else (name, [], 0, False)


def _branch_at(history: History, version: int) -> int | None:
    return next((name for name, first, _ in reversed(history[1]) if first <= version), None)


def _leads_to(earlier: History, version: int, later: History) -> bool:
    """Whether the later history passes through the earlier one's `version`."""
    branch = _branch_at(earlier, version)
    return branch is not None and branch == _branch_at(later, version)


def history_after(changes: Changes) -> History:
    return changes.history[0], changes.history[1], changes.written_at, True


def is_news(changes: Changes, follower: Snapshot, path: str) -> bool:
    """False for changes that the follower has had or gone past. Raises if it cannot take them."""
    ours, theirs, at = follower.history, changes.history, follower.version
    family, _, changed_at, has_followed = ours
    if not changes.version:
        return False
    if at and family != theirs[0]:
        raise ValueError(f"{path} holds the changes of another collection than this one follows")
    is_old = changes.written_at <= changed_at
    is_behind = changes.version <= at and _leads_to(theirs, changes.version, ours)
    if (is_old and has_followed) or (
        is_behind and (is_old or changes.since or changes.version == at)
    ):
        return False
    if at and not (at < changes.version and _leads_to(ours, at, theirs)):
        # A source that starts again from an older checkpoint says so with a file of everything.
        if changes.since or is_old:
            raise ValueError(
                f"{path} is from a copy of this collection that was changed apart from it, as "
                "after a restart from an older checkpoint or a write to the follower; "
                "only a new file with since=0 can join them again"
            )
    elif changes.since > at:
        raise ValueError(
            f"{path} holds the changes since version {changes.since}, but this collection is at "
            f"version {at}; apply the files between them, or one with since=0"
        )
    return True
