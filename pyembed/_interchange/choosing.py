"""Decides which of a checkpoint's tensors are the tables."""

import re
from collections.abc import Iterable
from pathlib import Path

from .base import Checkpoint, ChoiceNeeded, Matrix, Request, Source, Tensor
from .companions import FLOATS, Companion, decode, find_companions, is_float8, is_never_a_table
from .tensor_keys import with_keys

_EMBEDDING_WORDS = {
    *("emb", "embs", "embd", "embed", "embeds", "embedding", "embeddings"),
    *("wte", "shared"),
}
# Parts of a transformer that are named like embeddings but are not looked up by token or item.
_NOT_A_TABLE = re.compile(
    r"(^|\.)(position_embeddings?|position_embd|pos_embed(ding)?|embed_positions"
    r"|token_type_embeddings|\w*(proj|projection|mapping_in)|dense|linear\w*|shared_experts?\.\w+)"
    r"(\.(q?weight|weight_packed))?$"
)
_BOOKKEEPING = re.compile(r"(ids|idx|index|indices|mask|counts?|offsets)$")


def _is_obvious(name: str) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    is_excluded = _NOT_A_TABLE.search(name) and "embedding_bags." not in name
    return bool(words & _EMBEDDING_WORDS) and not is_excluded


def _may_be_table(name: str, tensor: Tensor) -> bool:
    """Codes count too: to pass over them would be to take some other matrix for the table."""
    if len(tensor.shape) != 2 or not tensor.shape[1]:
        return False
    if tensor.dtype in FLOATS or is_float8(tensor):
        return True
    is_named_as_one = bool(re.search(r"(weight|weight_packed|\._data)$", name))
    return is_named_as_one or (tensor.dtype in ("int8", "uint8") and not _BOOKKEEPING.search(name))


def _matrices(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, Tensor]:
    tensors = {name: checkpoint.tensors[name]() for name in names if name in checkpoint.tensors}
    return {name: tensor for name, tensor in tensors.items() if _may_be_table(name, tensor)}


def _choose(source: str, checkpoint: Checkpoint, request: Request) -> dict[str, Tensor]:
    parts = {
        companion.name
        for companions in find_companions(checkpoint, request).values()
        for companion in companions
        if companion.is_certain
    }
    parts.update(request.ignored, filter(is_never_a_table, checkpoint.tensors))
    offered = [name for name in checkpoint.tensors if name not in parts]
    chosen = _matrices(checkpoint, request.names or [*filter(_is_obvious, offered), *request.also])
    missing = [name for name in request.names if name not in chosen]
    if chosen and not missing:
        return chosen
    candidates = _matrices(checkpoint, offered)
    if not candidates:
        raise ValueError(f"{source} holds no float matrix that could be a table")
    if len(candidates) == 1 and not request.names:
        return candidates
    cause = f"there is no float matrix {missing[0]!r}" if missing else "no table is obvious"
    largest_first = sorted(candidates.items(), key=lambda item: -item[1].shape[0])
    raise ChoiceNeeded(
        f"{cause} in {source}; choose among these with --tensor:",
        [f"{name}  {tensor.shape}" for name, tensor in largest_first],
    )


def choose_matrices(source: str, checkpoint: Checkpoint, request: Request) -> Source:
    """The named ones or, without names, the obvious embedding tables. Tied ones are one object."""
    chosen = _choose(source, checkpoint, request)
    if not request.names:
        request.tell(f"Taking {', '.join(chosen)}; --tensor chooses others.")
    companions = find_companions(checkpoint, request)  # again: shards have been opened since
    tensors = checkpoint.beside | checkpoint.tensors
    matrices, tied = {}, dict[object, Matrix]()
    for name, tensor in chosen.items():
        own: list[Companion] = companions.get(name, [])
        try:
            matrix = decode(name, tensor, own, lambda other: tensors[other](), checkpoint, request)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        is_plain = tensor.storage is not None and not own
        matrices[name] = tied.setdefault(tensor.storage, matrix) if is_plain else matrix
    return with_keys(Path(source), matrices, checkpoint, request)
