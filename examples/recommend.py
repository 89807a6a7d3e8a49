"""Score the candidates of several requests: reorder, look up all features at once, rank."""

import numpy as np

import pyembed as pe

rng = np.random.default_rng(0)
sizes = {"users": 10_000, "items": 100_000, "tags": 500}
tables = {name: pe.quantize(rng.normal(0, 0.2, (n, 32)), "int4") for name, n in sizes.items()}
lookup = pe.TableBatch(
    tables,
    feature_table_map={"user": "users", "history": "items", "item": "items", "tags": "tags"},
    pooling=["sum", "mean", "sum", "mean"],
)

# The first two features belong to the request, the others to each of its candidates.
users = [7, 42]
histories = [[11, 5002, 93], []]
candidates = [{93: [1, 4], 870: [4], 12: []}, {5: [2], 99_000: [2, 7, 9]}]  # item: its tags

segments: list[list[int]] = []
for user, history, items in zip(users, histories, candidates, strict=True):
    segments += [[user], history, *([item] for item in items), *items.values()]
indices, offsets, _ = pe.reorder_requests(
    lengths=[len(segment) for segment in segments],
    values=[value for segment in segments for value in segment],
    candidates=[len(items) for items in candidates],
    broadcast=[True, True, False, False],
)

pooled = lookup(indices, offsets)
part = {name: pooled[:, at] for name, at in zip(lookup.features, lookup.columns, strict=True)}
scores = iter(((part["user"] + part["history"]) * (part["item"] + part["tags"])).sum(axis=1))
for user, items in zip(users, candidates, strict=True):
    ranked = sorted(((next(scores), item) for item in items), reverse=True)
    print(f"user {user}:", ", ".join(f"item {item} ({score:+.2f})" for score, item in ranked))
