"""From a request's raw ids to the best 20 of its 500 candidates."""

from typing import Any

import numpy as np

import pyembed as pe

# A stand-in for a trained two-tower model, whose ids are 64-bit hashes.
rng = np.random.default_rng(0)
user_ids, item_ids = rng.integers(0, 2**62, 50_000), rng.integers(0, 2**62, 200_000)
towers = {
    "user": pe.quantize(rng.standard_normal((len(user_ids), 32), np.float32), "int8"),
    "history": pe.quantize(rng.standard_normal((len(item_ids), 32), np.float32), "int4"),
}
item_vectors = pe.quantize(rng.standard_normal((len(item_ids), 64), np.float32), "int4")
popularity = rng.random(len(item_ids), np.float32)

users, items = pe.Vocabulary(user_ids), pe.Vocabulary(item_ids)
describe_user = pe.TableBatch(
    towers,
    pooling="mean",
    index_remapping={"user": users, "history": items},  # a new user or item adds nothing
)


def recommend(user: int, history: Any, candidates: Any) -> tuple[Any, Any]:
    """The candidates, at least 20, must be in the catalogue."""
    query = describe_user({"user": [user], "history": [history]})[0]  # the two, side by side
    scores, rows = pe.top_k(query, item_vectors, 20, rows=items.rows(candidates), bias=popularity)
    return items.keys(rows), scores


if __name__ == "__main__":
    new_item = 7
    history = np.append(rng.choice(item_ids, 30), new_item)
    best, scores = recommend(user_ids[42], history, rng.choice(item_ids, 500, replace=False))
    for item, score in zip(best, scores, strict=True):
        print(f"item {item:19} {score:+.2f}")
