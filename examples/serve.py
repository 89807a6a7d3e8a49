"""A trainer and a server in two processes, joined by a folder of changes.

    python examples/serve.py                 runs both for a few seconds
    python examples/serve.py train FOLDER    or run each by hand, and kill and restart either
    python examples/serve.py serve FOLDER

Products keep arriving, and each belongs to a hidden topic. The trainer learns to tell that topic
from baskets, in fp32 and within a capacity. The server follows it in int8, and recommends.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pyembed as pe

TOPICS, DIM, CAPACITY = 20, 32, 20_000
ON_SALE, ARRIVALS_PER_SECOND = 10_000, 1000
TOPIC_VECTORS = np.linalg.qr(np.random.default_rng(0).standard_normal((DIM, TOPICS)))[0].T
CHECKPOINT_SECONDS = 2


def baskets(rng: np.random.Generator, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each has five recent products of one topic, which is a product's id modulo TOPICS."""
    newest, topics = int(time.time() * ARRIVALS_PER_SECOND), rng.integers(0, TOPICS, count)
    return (newest - rng.integers(0, ON_SALE, (count, 5))) // TOPICS * TOPICS + topics[
        :, None
    ], topics


def ticks(seconds: float, pause: float = 0) -> Iterator[float]:
    end = time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        yield now
        time.sleep(pause)


def train(folder: Path, seconds: float) -> None:
    checkpoint, rng = folder / "checkpoint", np.random.default_rng()
    if checkpoint.exists():
        optimizer = pe.load(checkpoint)["optimizer"]
    else:
        fresh = pe.TableBatch([pe.Collection(DIM, capacity=CAPACITY)], pooling="mean")
        optimizer = pe.Optimizer(fresh, "rowwise_adagrad", 0.1)
    lookup, sent, due = optimizer.lookup, 0, 0.0
    products = lookup.tables[0]
    print(f"trainer: starts at version {products.version}", flush=True)
    for now in ticks(seconds, 0.02):
        ids, topics = baskets(rng, 1024)
        products.admit(ids, min_count=2)
        optimizer.step(lookup({0: ids}) - TOPIC_VECTORS[topics], {0: ids})
        if now < due:
            sent = products.save_changes(folder / f"{time.time_ns()}.changes", since=sent)
            continue
        # A server can start from a file of everything, and needs one after the trainer restarts.
        pe.save(checkpoint, {"optimizer": optimizer})
        outdated = sorted(folder.glob("[0-9]*"))
        sent = products.save_changes(folder / f"{time.time_ns()}.everything")
        for path in outdated:
            path.unlink()
        due = now + CHECKPOINT_SECONDS
    print(f"trainer: {len(products):,} products at version {products.version}")


def follow(products: pe.Collection, folder: Path, seconds: float) -> list[float]:
    """Returns the seconds from the writing of each file of changes until it was being served."""
    lags, last = [], ""
    for _ in ticks(seconds, 0.005):
        paths = sorted(folder.glob("[0-9]*"))
        starts = [at for at, path in enumerate(paths) if path.suffix == ".everything"]
        for path in (path for path in paths[starts[-1] :] if path.name > last) if starts else ():
            try:
                products.apply_changes(path)
            except FileNotFoundError:  # a newer file of everything has taken its place
                break
            lags.append((time.time_ns() - int(path.stem)) / 1e9)
            last = path.name
    return lags


def serve(folder: Path, seconds: float) -> None:
    products, rng = pe.Collection(DIM, "int8"), np.random.default_rng()
    taste, latencies, hits = pe.TableBatch([products], pooling="mean"), [], []
    with ThreadPoolExecutor(1) as background:
        following = background.submit(follow, products, folder, seconds)
        for _ in ticks(seconds, 0.001):
            ids, topic = baskets(rng, 1)
            start = time.perf_counter()
            best = pe.top_k(taste({0: ids}), products, 10, exclude=ids)[1]
            if (best != pe.NO_ROW).all():
                latencies.append(time.perf_counter() - start)
                hits.append(np.mean(best % TOPICS == topic))
    if not latencies:
        sys.exit(f"server: no changes came to {folder}")
    print(f"server: {len(products):,} products at version {products.version}")
    for what, times in ("requests", latencies), ("files, with a lag", following.result()):
        median, p99 = 1e3 * np.percentile(times, [50, 99])
        print(f"server: {len(times):,} {what}: median {median:.2f} ms, p99 {p99:.2f} ms")
    print(f"server: {np.mean(hits[len(hits) // 2 :]):.0%} of late answers fit the basket's topic")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("role", nargs="?", choices=["train", "serve"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("changes"))
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    if options.role:
        options.folder.mkdir(exist_ok=True)
        return (train if options.role == "train" else serve)(options.folder, options.seconds)
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, __file__, "train", folder, f"--seconds={options.seconds}"
        with subprocess.Popen(command):
            serve(Path(folder), options.seconds)


if __name__ == "__main__":
    main()
