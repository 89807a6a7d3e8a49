"""Exchanges between all the ranks of a group, and the errors that travel with them."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .._batched.faults import MissingId
from .._inputs.arrays import UINT8, Array

_Message = TypeVar("_Message")
_ERRORS = {
    kind.__name__: kind
    for kind in (
        MissingId,
        KeyError,
        IndexError,
        TypeError,
        ValueError,
        FileNotFoundError,
        OSError,
        MemoryError,
    )
}


def check_membership(group: Any) -> None:
    if not dist.is_initialized() or dist.get_rank(group) < 0:
        raise ValueError("this process must be in an initialised torch.distributed group")


def describe(error: Exception) -> str:
    name = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "other")
    return f"{name} {error}"


def raise_from(rank: int, description: str) -> NoReturn:
    name, _, message = description.partition(" ")
    raise _ERRORS.get(name, RuntimeError)(f"on rank {rank}: {message}")


def exchange(messages: list[list[Array]], sizes: list[int], group: Any) -> list[Array]:
    """Sends each rank its arrays, joined, and returns the bytes from each."""
    outgoing = np.concatenate([p.reshape(-1).view(UINT8) for parts in messages for p in parts])
    incoming = np.empty(sum(sizes), UINT8)
    dist.all_to_all_single(
        torch.from_numpy(incoming),
        torch.from_numpy(outgoing),
        sizes,
        [sum(part.nbytes for part in parts) for parts in messages],
        group,
    )
    return np.split(incoming, np.cumsum(sizes)[:-1])


def exchange_objects(compose: Callable[[], list[_Message]], group: Any) -> list[_Message]:
    """Sends each rank its message, and returns those from each. If `compose` raises, all do."""
    failure, num_ranks = None, dist.get_world_size(group)
    try:
        pickles = [pickle.dumps((None, message)) for message in compose()]
    except Exception as error:
        failure, pickles = error, [pickle.dumps((describe(error), None))] * num_ranks
    sizes = exchange([[np.array(len(each), np.int64)] for each in pickles], [8] * num_ranks, group)
    outgoing: list[list[Array]] = [[np.frombuffer(each, UINT8)] for each in pickles]
    incoming = exchange(outgoing, np.concatenate(sizes).view(np.int64).tolist(), group)
    if failure:
        raise failure
    received = [pickle.loads(each.data) for each in incoming]
    for rank, (description, _) in enumerate(received):
        if description:
            raise_from(rank, description)
    return [message for _, message in received]
