"""Time the training in examples/train_recommender.py beside the same model in torch.

Usage: race_recommender.py PURCHASES.csv [THREADS]
"""

import runpy
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch

import pyembed as pe

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/train_recommender.py"))


def train_in_torch(rng: Any, users: Any, items: Any, item_bags: Any, sparse: bool) -> Any:
    tables = [EXAMPLE["initial_table"](rng, ids.max() + 1) for ids in (users, item_bags)]
    weights = [torch.from_numpy(table).requires_grad_() for table in tables]
    optimizer: Any = torch.optim.Adagrad(weights, EXAMPLE["RATE"], eps=1e-8)
    functional = torch.nn.functional
    for buyers, candidates in EXAMPLE["batches"](rng, users, items):
        queries = functional.embedding(torch.from_numpy(buyers), weights[0], sparse=sparse)
        bags = torch.from_numpy(item_bags.take(candidates, axis=0))
        offers = functional.embedding_bag(bags, weights[1], mode="sum", sparse=sparse)
        scores = (offers.view(len(buyers), -1, EXAMPLE["DIM"]) * queries[:, None]).sum(2)
        loss: Any = -scores.log_softmax(1)[:, 0].sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return tables[0]


def main(path: str, threads: str = "1") -> None:
    threadpoolctl.threadpool_limits(int(threads))
    torch.set_num_threads(int(threads))
    pe.set_num_threads(int(threads))
    columns = EXAMPLE["read_purchases"](Path(path))
    past = {name: values[: len(values) * 9 // 10] for name, values in columns.items()}
    *_, users, items, bags = EXAMPLE["number_purchases"](past)
    trainers: dict[str, Any] = {
        "pyembed": lambda rng: EXAMPLE["train"](rng, users, items, bags)[0],
        "torch, sparse": lambda rng: train_in_torch(rng, users, items, bags, sparse=True),
        "torch, dense": lambda rng: train_in_torch(rng, users, items, bags, sparse=False),
    }
    ours = None
    for name, train in trainers.items():
        start = time.perf_counter()
        trained = train(np.random.default_rng(0))
        seconds, ours = time.perf_counter() - start, trained if ours is None else ours
        gap = np.linalg.norm(trained - ours) / np.linalg.norm(ours)
        print(f"{name:14} {seconds:6.2f} s; its user table differs from ours by {gap:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
