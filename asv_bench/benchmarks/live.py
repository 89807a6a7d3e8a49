"""Tables that change. The peers write into their packed rows with no regard for readers."""

import threading
from typing import Any

import numpy as np

import pyembed as pe

from ._cases import Call, Job, grid, suite, tensor
from ._peers import embedding_bag, quantized_op


def live_update(rng: Any, format: str, rows: int, dim: int, changed: int) -> Job:
    some = pe.quantize(rng.standard_normal((1000, dim), np.float32), format)
    source = some.take(np.arange(rows) % 1000)
    table, values = pe.LiveTable(source), rng.standard_normal((changed, dim), np.float32)

    def ours(numbers: Any) -> Any:
        table.update(numbers, values)
        return table.take(numbers[:1]).packed[0]

    def peer() -> Call:
        encode, packed = quantized_op(format, "prepack"), tensor(source.packed)
        return lambda numbers: packed.index_copy_(0, numbers, encode(tensor(values)))[numbers[0]]

    return Job(
        ours,
        [rng.choice(rows, changed, replace=False) for _ in range(8)],
        items=changed,
        bytes_moved=values.nbytes,
        peer=peer,
        agree=np.array_equal,
    )


def _catalogue(rng: Any, format: str, rows: int, dim: int, **columns: Any) -> tuple[Any, ...]:
    """Keys, their table, and a collection of both in which a tenth of the rows have moved."""
    keys = rng.permutation(rows) * 1_000_003
    table = pe.quantize(rng.standard_normal((1000, dim), np.float32), format)
    table = table.take(rng.integers(0, 1000, rows))
    items, moved = pe.Collection.from_table(table, keys, columns=columns), slice(0, rows, 10)
    items.upsert(keys[moved], table[moved])
    return keys, table, items


def _finder(keys: Any) -> Call:
    import pandas as pd

    index = pd.Index(keys)
    return lambda sought: tensor(index.get_indexer(sought.numpy()))


def bags_by_key(rng: Any, format: str, rows: int, dim: int, bags: int, length: int) -> Job:
    keys, table, items = _catalogue(rng, format, rows, dim)
    lookup, offsets = pe.TableBatch([items]), np.arange(bags + 1) * length

    def peer() -> Call:
        find, pool = _finder(keys), embedding_bag(table, offsets, None, "sum", None)
        return lambda ids: pool(find(ids))

    return Job(
        lambda ids: lookup(ids, offsets),
        [rng.choice(keys, bags * length) for _ in range(32)],
        items=bags * length,
        bytes_moved=bags * length * table.packed.shape[1],
        peer=peer,
    )


def bags_under_upserts(rng: Any, changed: int, bags: int = 256, length: int = 20) -> Job:
    """Another thread writes `changed` rows at a time, without pause, unless that is none."""
    keys, table, items = _catalogue(rng, "int8", 1_000_000, 64)
    lookup, offsets = pe.TableBatch([items]), np.arange(bags + 1) * length
    inputs = list(rng.choice(keys, (256, bags * length)))
    values, stop = rng.standard_normal((changed, 64), np.float32), threading.Event()

    def keep_writing() -> None:
        while changed and not stop.is_set():
            start = rng.integers(len(keys) - changed)
            items.upsert(keys[start : start + changed], values)

    writer = threading.Thread(target=keep_writing, daemon=True)
    writer.start()

    def cleanup() -> None:
        stop.set()
        writer.join()

    moved = bags * length * table.packed.shape[1]
    return Job(lambda ids: lookup(ids, offsets), inputs, bags * length, moved, cleanup=cleanup)


def upsert(rng: Any, format: str, rows: int, dim: int, changed: int) -> Job:
    keys, table, items = _catalogue(rng, format, rows, dim)
    values = rng.standard_normal((changed, dim), np.float32)

    def ours(sought: Any) -> Any:
        items.upsert(sought, values)
        return pe.embedding(sought[:1], items)

    def peer() -> Call:
        find, packed = _finder(keys), tensor(table.packed)
        encode, decode = quantized_op(format, "prepack"), quantized_op(format, "unpack")
        return lambda ids: decode(
            packed.index_copy_(0, at := find(ids), encode(tensor(values)))[at[:1]]
        )

    inputs = [rng.choice(keys, changed, replace=False) for _ in range(8)]
    return Job(ours, inputs, items=changed, bytes_moved=values.nbytes, peer=peer)


def filtered_search(rng: Any, format: str, rows: int, dim: int, share: float) -> Job:
    _, table, items = _catalogue(rng, format, rows, dim, in_stock=rng.random(rows) < share)
    return Job(
        lambda query: pe.top_k(query, items, 10, where={"in_stock": True})[0],
        list(rng.standard_normal((8, dim), np.float32)),
        items=rows,
        bytes_moved=int(table.nbytes * share),
    )


def filtered_keys(rng: Any, rows: int, share: float) -> Job:
    shelves = rng.integers(0, round(1 / share), rows)
    _, _, items = _catalogue(rng, "int8", rows, 8, shelf=shelves)
    return Job(
        lambda shelf: items.keys({"shelf": shelf}), [*np.arange(8)[:, None]], rows, 16 * rows
    )


def admit_and_step(rng: Any, capacity: int, dim: int, ids: int) -> Job:
    items = pe.Collection(dim, capacity=capacity)
    items.admit(np.arange(capacity))
    optimizer = pe.Optimizer(pe.TableBatch([items]), "rowwise_adagrad")
    gradient = rng.standard_normal((ids // 8, dim), np.float32)

    def ours(batch: Any) -> Any:
        evicted = items.admit(batch)
        optimizer.step(gradient, {0: batch})
        return evicted

    inputs = [rng.integers(0, 2 * capacity, (ids // 8, 8)) for _ in range(4 * capacity // ids)]
    return Job(ours, inputs, items=ids, bytes_moved=ids * dim * 8)


_UPDATE, _BY_KEY, _UPSERT = "`LiveTable.update`", "`Collection`, bags by key", "`Collection.upsert`"
_READER, _FILTERED = "256 bags of 20 keys", "Top 10 of a million int8 rows, half or 2% allowed"
_LARGE: dict[str, Any] = {"format": "int8", "rows": 2_000_000, "dim": 64}

CASES = [
    *grid(live_update, "short", _UPDATE, format="int8", rows=2_000_000, dim=64, changed=20_000),
    *grid(live_update, "long", _UPDATE, format="int4", rows=200_000, dim=128, changed=2000),
    *grid(bags_by_key, "short", _BY_KEY, **_LARGE, bags=2048, length=20),
    *grid(
        bags_by_key, "long", _BY_KEY, format="int4", rows=2000, dim=128, bags=[1, 512], length=20
    ),
    *grid(upsert, "short", _UPSERT, **_LARGE, changed=20_000),
    *grid(upsert, "long", _UPSERT, format="int4", rows=200_000, dim=128, changed=[1, 2000]),
    *grid(bags_under_upserts, "long", f"{_READER}, with no writer", changed=0),
    *grid(bags_under_upserts, "long", f"{_READER}, beside a busy writer", changed=[100, 20_000]),
    *grid(
        filtered_search, "long", _FILTERED, format="int8", rows=1_000_000, dim=64, share=[0.5, 0.02]
    ),
    *grid(filtered_keys, "long", "`Collection.keys` with a filter", rows=100_000, share=0.05),
    *grid(
        admit_and_step,
        "long",
        "Admitting and training 4,096 ids",
        capacity=200_000,
        dim=64,
        ids=4096,
    ),
]
Short, Long = suite("Short", CASES, "short"), suite("Long", CASES, "long")
