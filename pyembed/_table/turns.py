"""Whose turn it is at a live table: one thread that changes it, or any that copy it whole.

Lookups take no part in this. They wait only for the row lock, which a writer holds for moments.
"""

import os
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class _Turns:
    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.writers: dict[object, int] = {}  # by table, the thread
        self.copiers: Counter[object] = Counter()


def _start_afresh() -> None:
    global _turns
    _turns = _Turns()


_turns = _Turns()
os.register_at_fork(after_in_child=_start_afresh)  # the child has none of the other threads


@contextmanager
def changing(tables: Collection[object]) -> Iterator[None]:
    """Takes all the tables at once, so that no writer holds one while it waits for another."""
    turns, me = _turns, threading.get_ident()
    if me in map(turns.writers.get, tables):
        raise RuntimeError("this thread is already changing the table, perhaps under a signal")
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
    turns = _turns
    with turns.condition:
        turns.copiers[table] += 1
    try:
        with turns.condition:
            turns.condition.wait_for(lambda: table not in turns.writers)
        yield
    finally:
        with turns.condition:
            turns.copiers[table] -= 1
            if not turns.copiers[table]:
                del turns.copiers[table]
            turns.condition.notify_all()
