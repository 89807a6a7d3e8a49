from typing import Any

from numpy.typing import ArrayLike

from .._inputs.arrays import Array
from .._table.table import AnyTable

MODES: tuple[str, ...]

def embedding_bag(
    input: Any,
    weight: AnyTable | ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: str | None = None,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | str | None = None,
    dtype: Any = None,
    out: Array | None = None,
    lengths: ArrayLike | None = None,
    mask: Any = None,
    row_weights: ArrayLike | str | None = None,
    normalize: bool = False,
) -> Array: ...
def embedding(
    input: ArrayLike, weight: AnyTable | ArrayLike, *, dtype: Any = None, out: Array | None = None
) -> Array: ...
