"""The checksums of each version of the format."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from .._inputs.arrays import Array
from .._runtime.threads import get_num_threads

_BLOCKS_PER_THREAD = 8  # at least


class Scheme(NamedTuple):
    """A tensor's bytes are hashed in blocks, so that threads and ranks can share the work."""

    name: str  # of the fields that hold its checksums
    hasher: Callable[..., Any]
    block_bytes: int | None  # None if a tensor is one block, whose digest is its checksum

    def of_text(self, text: str) -> str:
        return str(self.hasher(text.encode()).hexdigest())

    def blocks(self, size: int, part: range | None = None) -> list[range]:
        """Those of a tensor of `size` bytes, or only those that hold a part of it."""
        step = self.block_bytes or max(size, 1)
        part = range(size) if part is None else part
        starts = range(part.start - part.start % step, part.stop, step) if part else ()
        return [range(start, min(start + step, size)) for start in starts]

    def join(self, digests: Mapping[int, bytes]) -> str:
        """The checksum of a tensor, from the digest of each block by its start."""
        joined = b"".join(digest for _, digest in sorted(digests.items()))
        return joined.hex() if joined and not self.block_bytes else self.hasher(joined).hexdigest()

    def digests(
        self, blocks: list[range], pieces_of: Callable[[range], Iterable[Any]]
    ) -> dict[int, bytes]:
        found: dict[int, bytes] = {}

        def hash_run(run: list[range]) -> None:
            for block in run:
                hasher = self.hasher()
                for piece in pieces_of(block):
                    hasher.update(piece)
                found[block.start] = hasher.digest()

        _on_threads(hash_run, blocks)
        return found

    def of_bytes(self, data: Array) -> str:
        return self.join(self.digests(self.blocks(len(data)), lambda b: [data[b.start : b.stop]]))


def _on_threads(work: Callable[[list[range]], None], blocks: list[range]) -> None:
    """Not in an executor, which refuses work once the main thread has returned."""
    if (count := min(get_num_threads(), len(blocks) // _BLOCKS_PER_THREAD)) < 2:
        return work(blocks)
    errors: list[Exception] = []

    def run(number: int) -> None:
        try:
            work(blocks[len(blocks) * number // count : len(blocks) * (number + 1) // count])
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[number]) for number in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


_BLOCK_BYTES = 1 << 20
SHA256 = Scheme("sha256", hashlib.sha256, None)
XXH3 = Scheme("xxh3", xxhash.xxh3_128, _BLOCK_BYTES)


class RunningChecksum:
    """`XXH3` of bytes that come in pieces of any size."""

    def __init__(self) -> None:
        self._whole, self._block, self._filled = XXH3.hasher(), XXH3.hasher(), 0

    def update(self, piece: Any) -> None:
        rest = memoryview(piece)
        while rest:
            part = rest[: _BLOCK_BYTES - self._filled]
            self._block.update(part)
            rest, self._filled = rest[len(part) :], self._filled + len(part)
            if self._filled == _BLOCK_BYTES:
                self._end_block()

    def _end_block(self) -> None:
        self._whole.update(self._block.digest())
        self._block, self._filled = XXH3.hasher(), 0

    def finish(self) -> str:
        if self._filled:
            self._end_block()
        return str(self._whole.hexdigest())
