from collections.abc import Sequence

from numpy.typing import ArrayLike

from .._inputs.arrays import Array

def reorder_batched_ad_lengths(
    cat_ad_lengths: ArrayLike,
    batch_offsets: ArrayLike,
    num_ads_in_batch: int | None = None,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
    *,
    out: Array | None = None,
) -> Array: ...
def reorder_batched_ad_indices(
    cat_ad_offsets: ArrayLike,
    cat_ad_indices: ArrayLike,
    reordered_cat_ad_offsets: ArrayLike,
    batch_offsets: ArrayLike,
    num_ads_in_batch: int | None = None,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int | None = -1,
    *,
    out: Array | None = None,
) -> Array: ...
def cat_reorder_batched_ad_indices(
    cat_ad_offsets: ArrayLike,
    cat_ad_indices: Sequence[ArrayLike],
    reordered_cat_ad_offsets: ArrayLike,
    batch_offsets: ArrayLike,
    num_ads_in_batch: int | None = None,
    broadcast_indices: bool = False,
    total_num_indices: int | None = -1,
    pinned_memory: bool = False,
    max_batch_size: int = 0,
    *,
    out: Array | None = None,
) -> Array: ...
def reorder_batched_sequence_embeddings(
    cat_sequence_embeddings_offsets: ArrayLike,
    cat_sequence_embeddings: ArrayLike,
    reordered_cat_sequence_embeddings_offsets: ArrayLike,
    batch_offsets: ArrayLike,
    num_items_in_batch: int | None = None,
    *,
    out: Array | None = None,
) -> Array: ...
def reorder_requests(
    lengths: ArrayLike,
    values: ArrayLike,
    candidates: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    broadcast: bool | Sequence[bool] = False,
) -> tuple[Array, Array, Array | None]: ...
