"""Sends the gradient of a sharded lookup's result to the ranks that hold its rows."""

from typing import Any

import numpy as np

from .._inputs.arrays import FLOAT32, Array
from .._ops.lookup import embedding, embedding_bag
from .._training.batch_call import read_gradient, refuse_not_finite
from ._routing import Bags, Request, Router


def _local_winners(lookup: Router, bags: Bags) -> Array:
    """For the columns under max: this rank's largest values, and the earliness of the first id
    that has each, or 0 if it has no id in that bag."""
    owned, columns = lookup._owned[lookup._rank], lookup._answer_columns[lookup._rank]
    found = np.zeros((2, bags.batch, lookup._answer_widths[lookup._rank]), FLOAT32)
    end = 0
    for number, own_columns, lengths in zip(
        owned, columns, bags.lengths.reshape(len(owned), bags.batch), strict=True
    ):
        begin, end = end, end + int(lengths.sum())
        if (feature := lookup._features[number]).pooling != "max":
            continue
        assert lookup._local is not None
        assert bags.weights is not None
        values = embedding(bags.ids[begin:end], lookup._local._tables[feature.table])
        each = np.arange(end - begin)
        largest = embedding_bag(each, values, lengths=lengths, mode="max")
        wins = (values == np.repeat(largest, lengths, axis=0)) | np.isnan(values)
        marks = wins * bags.weights[begin:end, None]
        found[:, :, own_columns] = largest, embedding_bag(each, marks, lengths=lengths, mode="max")
    return found


def _keep_for_winners(lookup: Router, received: list[Bags], parts: list[Array]) -> None:
    """A column under max goes to one owner: the one with the first of the bag's largest values."""
    answers = lookup._exchange(
        [[_local_winners(lookup, bags)] for bags in received], [2 * part.nbytes for part in parts]
    )
    rivals: dict[int, list[tuple[Array, Array]]] = {}
    for rank, (part, answer) in enumerate(zip(parts, answers, strict=True)):
        found = answer.view(FLOAT32).reshape(2, *part.shape)
        for number, columns in zip(lookup._owned[rank], lookup._answer_columns[rank], strict=True):
            if lookup._features[number].pooling == "max":
                rivals.setdefault(number, []).append((found[:, :, columns], part[:, columns]))
    for owners in rivals.values():
        values, marks = np.stack([found for found, _ in owners], axis=1)
        largest = np.where(marks > 0, values, -np.inf).max(axis=0)
        winners = (marks * ((values == largest) | np.isnan(values))).argmax(axis=0)
        for owner, (_, gradient) in enumerate(owners):
            gradient[winners != owner] = 0


def collect_gradients(
    lookup: Router, clip: float, grad_output: Any, *arguments: Any
) -> list[tuple[Array, Bags]]:
    """Returns the gradient and the bags that each rank's batch has for this rank's rows."""
    has_max, gradients = "max" in lookup._poolings, []

    def divide() -> Request:
        request = lookup._divide(lookup._read(*arguments), None, for_gradients=True)
        gradients.append(read_gradient(grad_output, request.result.shape))
        refuse_not_finite(gradients[0], "grad_output")
        return request

    request, received = lookup._send(divide)
    gradient = np.clip(gradients[0], -clip, clip, out=request.result)
    lookup._divide_means(request)
    parts = [
        np.hstack([gradient[:, :0], *(gradient[:, lookup._columns[number]] for number in owned)])
        for owned in lookup._owned
    ]
    if has_max:
        _keep_for_winners(lookup, received, parts)
        received = [bags._replace(weights=None) for bags in received]
    width = lookup._answer_widths[lookup._rank]
    bodies = lookup._exchange([[part] for part in parts], [4 * b.batch * width for b in received])
    return [
        (body.view(FLOAT32).reshape(bags.batch, width), bags)
        for body, bags in zip(bodies, received, strict=True)
    ]
