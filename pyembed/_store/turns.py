"""Whose turn it is at a live table or an optimiser: one that changes it, or any that copy it.

Lookups take no part in this. They wait only for the row lock, which a writer holds for moments.
"""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

_WOULD_WAIT_FOR_ITSELF = (
    "this thread is in the middle of an update, a step or a save of the same tables; "
    "in a signal handler, set a flag and act on it afterwards"
)


class _Turns:
    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.writers: dict[object, int] = {}  # by table, the thread
        self.copiers: dict[object, list[int]] = {}  # by table, the threads


def _start_afresh() -> None:
    global _turns
    _turns = _Turns()


_turns = _Turns()
os.register_at_fork(after_in_child=_start_afresh)  # the child has none of the other threads


@contextmanager
def changing(tables: Collection[object]) -> Iterator[None]:
    """Takes all the tables at once, so that no writer holds one while it waits for another."""
    turns, me = _turns, threading.get_ident()
    if any(turns.writers.get(t) == me or me in turns.copiers.get(t, ()) for t in tables):
        raise RuntimeError(_WOULD_WAIT_FOR_ITSELF)
    try:
        with turns.condition:
            turns.condition.wait_for(
                lambda: not any(t in turns.writers or t in turns.copiers for t in tables)
            )
            turns.writers.update(dict.fromkeys(tables, me))
        yield
    finally:
        with turns.condition:
            for table in tables:
                if turns.writers.get(table) == me:
                    del turns.writers[table]
            turns.condition.notify_all()


@contextmanager
def unchanging(table: object) -> Iterator[None]:
    turns, me = _turns, threading.get_ident()
    if turns.writers.get(table) == me:
        raise RuntimeError(_WOULD_WAIT_FOR_ITSELF)
    with turns.condition:
        turns.copiers.setdefault(table, []).append(me)
    try:
        with turns.condition:
            turns.condition.wait_for(lambda: table not in turns.writers)
        yield
    finally:
        with turns.condition:
            turns.copiers[table].remove(me)
            if not turns.copiers[table]:
                del turns.copiers[table]
            turns.condition.notify_all()
