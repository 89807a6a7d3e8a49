"""Train a two-tower recommender with pyembed and NumPy, quantise it, save it and measure it.

The CSV lists purchases in order of time, with the columns household_id and product_id, and any of
manufacturer_id, product_category and department. The last tenth is held out.
"""

import csv
import gzip
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import pyembed as pe

USER, ITEM = "household_id", "product_id"
ATTRIBUTES = "manufacturer_id", "product_category", "department"
DIM, BATCH, NEGATIVES, EPOCHS, RATE, K = 64, 512, 7, 5, 0.05, 20

Array = NDArray[Any]
Columns = dict[str, Array]


def read_purchases(path: Path) -> Columns:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, restval="")
        rows, names = list(reader), reader.fieldnames or []
    if missing := [name for name in (USER, ITEM) if name not in names]:
        raise click.ClickException(f"{path} has no column {missing[0]}")
    if len(rows) < 10:
        raise click.ClickException(f"{path} has {len(rows)} purchases; at least 10 are needed")
    wanted = [name for name in (USER, ITEM, *ATTRIBUTES) if name in names]
    return {name: np.array([row[name] for row in rows]) for name in wanted}


def invent_purchases(rng: np.random.Generator, count: int = 30_000) -> Columns:
    """Each household buys mostly from two of 40 categories, and mostly their best sellers."""
    households = rng.integers(0, 1000, count)
    favourites = rng.integers(0, 40, (1000, 2))[households, rng.integers(0, 2, count)]
    categories = np.where(rng.random(count) < 0.7, favourites, rng.integers(0, 40, count))
    products = categories * 100 + rng.zipf(1.3, count) % 100
    return {USER: households, ITEM: products, "product_category": categories}


def initial_table(rng: np.random.Generator, rows: int) -> Array:
    return rng.normal(0, 0.01, (rows, DIM)).astype(np.float32)


def batches(rng: np.random.Generator, users: Array, items: Array) -> Iterator[tuple[Array, Array]]:
    """Users, and for each the item that it bought followed by some that anybody bought.

    Against such rivals the towers learn only how a user differs from the crowd, so ranking adds
    the logarithm of each item's popularity.
    """
    for _ in range(EPOCHS):
        order = rng.permutation(len(users))
        candidates = rng.choice(items, (len(users), 1 + NEGATIVES))
        candidates[:, 0] = items[order]
        for start in range(0, len(users), BATCH):
            yield users[order[start : start + BATCH]], candidates[start : start + BATCH].ravel()


def train(
    rng: np.random.Generator, users: Array, items: Array, item_bags: Array
) -> tuple[Array, Array]:
    """Returns a vector for each user and each item. An item is the sum of the rows in its bag."""
    user_table = initial_table(rng, users.max() + 1)
    item_table = initial_table(rng, item_bags.max() + 1)
    user_tower, item_tower = pe.TableBatch([user_table]), pe.TableBatch([item_table])
    user_optimizer = pe.Optimizer(user_tower, "adagrad", RATE)
    item_optimizer = pe.Optimizer(item_tower, "adagrad", RATE)
    steps = EPOCHS * -(-len(users) // BATCH)
    for buyers, candidates in tqdm(batches(rng, users, items), "training", steps, unit="step"):
        user_input, item_input = {0: buyers}, {0: item_bags.take(candidates, axis=0)}
        queries = user_tower(user_input)[:, :, None]
        offers = item_tower(item_input).reshape(len(buyers), -1, DIM)
        # The gradient of a softmax loss on the item that was bought.
        errors = (offers @ queries).transpose(1, 0, 2).copy()
        errors = np.exp(errors - errors.max(axis=0))
        errors /= errors.sum(axis=0)
        errors[0] -= 1
        user_optimizer.step((errors.transpose(1, 2, 0) @ offers)[:, 0], user_input)
        by_offer = np.einsum("cb,bd->bcd", errors[:, :, 0], queries[:, :, 0])
        item_optimizer.step(by_offer.reshape(-1, DIM), item_input)
    return user_table, item_tower({0: item_bags})


def number_purchases(past: Columns) -> tuple[pe.Vocabulary, pe.Vocabulary, Array, Array, Array]:
    """The vocabularies, each purchase's user and item, and each item's bag of attributes."""
    vocabularies = {name: pe.Vocabulary(values[:0]) for name, values in past.items()}
    rows = {name: vocabularies[name].extend(values) for name, values in past.items()}
    _, first_purchases = np.unique(rows[ITEM], return_index=True)
    names = [name for name in past if name != USER]
    starts = np.cumsum([0, *(len(vocabularies[name]) for name in names[:-1])])
    item_bags = np.column_stack([rows[name][first_purchases] for name in names]) + starts
    return vocabularies[USER], vocabularies[ITEM], rows[USER], rows[ITEM], item_bags


def report_recall(path: Path, future: Columns) -> None:
    """A household that the model has not seen is offered the most popular products."""
    model = pe.load(path)
    users = model["households"].rows(future[USER], default=pe.NO_ROW)
    bought = model["products"].rows(future[ITEM], default=pe.NO_ROW)
    queries, bias = model["household_vectors"].dequantize(), model["log_popularity"]
    _, best = pe.top_k(queries, model["product_vectors"], K, bias=bias)
    popular = np.argsort(-bias, kind="stable")[:K]
    offered, is_known = np.tile(popular, (len(users), 1)), users != pe.NO_ROW
    offered[is_known] = best[users[is_known], : len(popular)]
    for name, offers in ("the model", offered), ("the most popular products", popular):
        hits = (offers == bought[:, None]).any(axis=1)
        print(f"recall@{K} of {name}: {hits.mean():.4f}")


@click.command(help=__doc__)
@click.argument("purchases", required=False, type=click.Path(True, dir_okay=False, path_type=Path))
@click.option("--output", type=Path, help="Where to keep the model; by default, a temporary file.")
def main(purchases: Path | None, output: Path | None) -> None:
    rng = np.random.default_rng(0)
    columns = read_purchases(purchases) if purchases else invent_purchases(rng)
    cut = len(columns[USER]) * 9 // 10
    past = {name: values[:cut] for name, values in columns.items()}
    households, products, users, items, item_bags = number_purchases(past)

    start = time.perf_counter()
    user_vectors, item_vectors = train(rng, users, items, item_bags)
    print(f"trained on {cut:,} purchases in {time.perf_counter() - start:.1f} s")

    model = {
        "households": households,
        "products": products,
        "household_vectors": pe.quantize(user_vectors, "int8"),
        "product_vectors": pe.quantize(item_vectors, "int8"),
        "log_popularity": np.log(np.bincount(items), dtype=np.float32),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = output or Path(folder, "recommender.safetensors")
        pe.save(path, model)
        print(f"saved {path.stat().st_size:,} bytes to {path}")
        report_recall(path, {name: values[cut:] for name, values in columns.items()})


if __name__ == "__main__":
    main()
