"""Draw docs/recall.png: recall@10 against queries a second, for Index and its peers, on one thread.

The rows are the word vectors of spaCy's en_core_web_lg, which micromamba fetches from conda-forge.
The peers are in requirements-chart.txt.
"""

import argparse
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import rabitqlib
import scann
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import pyembed as pe
from pyembed.cli._timing import take_turns, time_calls

K, NUM_QUERIES, LEAST_RECALL, MOST_RECALL = 10, 1000, 0.75, 0.985
EFFORTS = [round(10 * 1.5**step) for step in range(11)]
CHART = Path(__file__).parents[1] / "docs/recall.png"

Search = Callable[[Any, int], Any]  # from queries and an effort to the rows that it finds
Curve = list[tuple[float, float]]


def fetch_words() -> Any:
    """Of length 1, in random order."""
    with tempfile.TemporaryDirectory() as folder:
        options = "--quiet", "--yes", "--no-deps", "--channel=conda-forge", f"--prefix={folder}/env"
        subprocess.run(["micromamba", "create", *options, "spacy-model-en_core_web_lg"], check=True)
        (path,) = Path(folder).glob("env/**/vocab/vectors")
        words = np.random.default_rng(1).permutation(np.load(path))
    return words / np.linalg.norm(words, axis=1, keepdims=True)


def ours(rows: Any) -> Search:
    index = pe.Index(rows)
    return lambda queries, beam: index.top_k(queries, K, beam=beam)[1]


def with_scann(rows: Any) -> Search:
    plan = scann.scann_ops_pybind.builder(rows, K, "dot_product")
    plan = plan.tree(round(2 * len(rows) ** 0.5), 1, quantize_centroids=True)
    index = plan.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()
    return lambda queries, leaves: index.search_batched(queries, K, 30 + leaves, leaves)[0]


def with_symphony(rows: Any) -> Search:
    index = rabitqlib.SymqgIndex(rows.shape[1], nbits=8, metric="ip", seed=1)
    index.add(rows, num_threads=1)
    return lambda queries, beam: index.search(queries, K, beam, num_threads=1)[0]


def with_faiss(rows: Any) -> Search:
    kind = f"IVF{round(2 * len(rows) ** 0.5)},PQ{rows.shape[1] // 2}x4fs,RFlat"
    index: Any = faiss.index_factory(rows.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.train(rows[:50_000])
    index.add(rows)

    def search(queries: Any, lists: int) -> Any:
        faiss.extract_index_ivf(index).nprobe, index.k_factor = lists, 4 + lists / 20
        return index.search(queries, K)[1]

    return search


SIDES = {
    "pyembed": ours,
    "ScaNN": with_scann,
    "SymphonyQG, 8 bits": with_symphony,
    "faiss, IVF with fast scan": with_faiss,
}


def measure(searches: dict[str, Search], queries: Any, exact: Any) -> dict[str, Curve]:
    """For each side, the recall and the queries a second at each effort."""
    points, timers = [], []
    for name, search in searches.items():
        for effort in EFFORTS:
            recall = (search(queries, effort)[:, :, None] == exact[:, None]).any(axis=1).mean()
            points.append((name, recall))
            call = functools.partial(lambda run, at, batch: run(batch, at), search, effort)
            timers.append(functools.partial(time_calls, call, [queries]))
            if recall > MOST_RECALL:
                break
    curves: dict[str, Curve] = {name: [] for name in searches}
    for (name, recall), seconds in zip(points, np.median(take_turns(timers, 3), 0), strict=True):
        curves[name].append((float(recall), len(queries) / float(seconds)))
    return curves


def draw(curves: dict[str, Curve], title: str, path: Path) -> None:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), "o-", markersize=4, label=name)
    axes.set(xlabel=f"Recall@{K}", ylabel="Queries a second", xlim=(LEAST_RECALL, 1), yscale="log")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(title, fontsize=10)
    axes.grid(which="both", color="#e2e2e2", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("processor", help="its name, for the title")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    queries, rows = np.split(fetch_words()[: NUM_QUERIES + options.rows], [NUM_QUERIES])
    with threadpool_limits(1):
        searches = {name: build(rows) for name, build in SIDES.items()}
        curves = measure(searches, queries, pe.top_k(queries, rows, K)[1])
    for name, curve in curves.items():
        print(name, *(f"{recall:.3f}: {speed:,.0f}" for recall, speed in curve), sep=" | ")
    shape = f"{len(rows):,} word vectors of {rows.shape[1]}, {NUM_QUERIES:,} queries a call"
    draw(curves, f"{shape}, on one {options.processor} core ({pe.get_isa()})", CHART)


if __name__ == "__main__":
    main()
