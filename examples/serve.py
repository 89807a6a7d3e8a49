"""Serve a recommender from one file, from several threads, while its products change.

With no argument it first writes a made-up model. A file of your own needs the same names.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import pyembed as pe

WIDTH, PRODUCTS, READERS = 64, 200_000, 2


def write_model(path: Path) -> None:
    rng = np.random.default_rng(0)
    ids = pe.Vocabulary(rng.choice(10**12, PRODUCTS, replace=False))
    products = pe.quantize(rng.standard_normal((PRODUCTS, WIDTH), np.float32), "int8")
    shopper = pe.TableBatch({"history": products}, pooling="mean", index_remapping=ids)
    model = {"shopper": shopper, "products": products, "ids": ids}
    pe.save(path, model, metadata={"trained": "on random numbers"})


class Shop:
    def __init__(self, path: Path) -> None:
        model = pe.load(path, live=True)
        self.shopper: pe.TableBatch = model["shopper"]
        self.products: pe.LiveTable = model["products"]
        self.ids: pe.Vocabulary = model["ids"]

    def recommend(self, history: np.ndarray, k: int = 10) -> np.ndarray:
        """The best of all products, but for those in the history."""
        taste = self.shopper({"history": [history]})[0]
        seen = self.ids.rows(history, default=pe.NO_ROW)
        known = len(self.ids)  # a product has its row a moment before it has its id
        _, rows = pe.top_k(taste, self.products[:known], k, exclude=seen[seen >= 0])
        return self.ids.keys(rows)

    def refresh(self, ids: np.ndarray, vectors: np.ndarray) -> None:
        self.products.update(self.ids.rows(ids), vectors)

    def launch(self, ids: np.ndarray, vectors: np.ndarray) -> None:
        self.products.append(vectors)
        self.ids.extend(ids)


def time_requests(shop: Shop, seed: int, seconds: float) -> list[float]:
    rng, latencies, end = np.random.default_rng(seed), [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        history = shop.ids.keys(rng.integers(0, len(shop.ids), 30))
        start = time.perf_counter()
        shop.recommend(history)
        latencies.append(time.perf_counter() - start)
    return latencies


def change_products(shop: Shop, stop: threading.Event) -> None:
    """Every 10 ms, new vectors for 200 products and 5 new products."""
    rng, width = np.random.default_rng(99), shop.products.shape[1]
    while not stop.wait(0.01):
        changed = shop.ids.keys(rng.integers(0, len(shop.ids), 200))
        shop.refresh(changed, rng.standard_normal((200, width), np.float32))
        new = 10**12 + len(shop.ids) + np.arange(5)
        shop.launch(new, rng.standard_normal((5, width), np.float32))


def report(label: str, shop: Shop, seconds: float, meanwhile: Callable[..., None]) -> None:
    stop = threading.Event()
    with ThreadPoolExecutor(READERS + 1) as threads:
        background = threads.submit(meanwhile, shop, stop)
        try:
            times = threads.map(lambda seed: time_requests(shop, seed, seconds), range(READERS))
            latencies = 1000 * np.concatenate(list(times))
        finally:
            stop.set()
        background.result()
    median, tail = np.percentile(latencies, [50, 99])
    print(f"{label}: {len(latencies):,} requests, median {median:.2f} ms, p99 {tail:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--seconds", type=float, default=2, help="for each of the two timings")
    options = parser.parse_args()
    pe.set_num_threads(1)  # requests, not their parts, run side by side
    with tempfile.TemporaryDirectory() as folder:
        if not (path := options.model):
            write_model(path := Path(folder, "model.safetensors"))
        start = time.perf_counter()
        shop = Shop(path)
        first = len(shop.ids)
        print(f"opened {first:,} products in {1000 * (time.perf_counter() - start):.1f} ms")
        report("idle", shop, options.seconds, lambda shop, stop: None)
        report("under updates", shop, options.seconds, change_products)
        vector = 9 * pe.embedding([0], shop.products)
        shop.launch(np.array([-7]), vector)
        best = shop.recommend(shop.ids.keys([0]))[0]
        print(f"{len(shop.ids) - first:,} new products; after launching id -7, the best is {best}")


if __name__ == "__main__":
    main()
