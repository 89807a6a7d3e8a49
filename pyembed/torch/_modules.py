"""Stand-ins for torch.nn.Embedding and torch.nn.EmbeddingBag."""

from typing import Any, NoReturn

import torch

from .._args.arrays import Array, as_array, as_choice, as_flag, as_int
from .._ops.lookup import MODES, embedding
from .._table.formats import FORMATS
from .._table.table import Table
from ._ops import computed_as, describe, view_rows
from ._tensors import refuse_gradients, to_tensor


def _tensor_of(weight: Any, rows: Table | Array) -> torch.Tensor:
    """The caller's own storage if it has one: a second one over the same memory would be left
    dangling when torch moves the first."""
    if isinstance(weight, torch.Tensor):
        return weight.detach()
    if isinstance(weight, Table) and weight._anchor:
        own: torch.Tensor = weight._anchor.tensor
        return own
    return to_tensor(rows.packed if isinstance(rows, Table) else rows)


class StoredRows(torch.nn.Module):
    """Holds one table in buffers: floats as `weight`, or a Table as `packed` and `row_format`.

    Bytes never go by the name `weight`, so that code which reads it as floats fails loudly.
    """

    _result_like: torch.Tensor

    def __init__(self, weight: Any, padding_idx: int | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        rows = weight if isinstance(weight, Table) else as_array(weight, "weight")
        like = embedding([], rows, dtype=computed_as(dtype, rows))  # also checks both arguments
        self.num_embeddings, self.embedding_dim = rows.shape
        self._row_format = describe(rows) if isinstance(rows, Table) else ()
        self._rows_name = "packed" if self._row_format else "weight"
        self.register_buffer(self._rows_name, _tensor_of(weight, rows))
        if self._row_format:
            self.register_buffer("row_format", torch.tensor(self._row_format))
        # A buffer, so that half() and to() change the result's type as they do in torch.
        self.register_buffer("_result_like", to_tensor(like).to(dtype), persistent=False)
        self.padding_idx = None if padding_idx is None else as_int(padding_idx, "padding_idx")
        if self.padding_idx is not None:
            if not -len(rows) <= self.padding_idx < len(rows):
                raise ValueError(f"padding_idx={padding_idx} is out of range for {len(rows)} rows")
            self.padding_idx %= len(rows)

    def _rows(self) -> torch.Tensor:
        rows: torch.Tensor = getattr(self, self._rows_name)
        return rows

    @property
    def table(self) -> Table | Array:
        """A view of the rows, for pyembed's own functions."""
        return view_rows(self._rows(), self._row_format)

    def _refuse_gradients(self) -> NoReturn:
        raise ValueError("requires_grad=True cannot be honoured: pyembed computes no gradients")

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return self._refuse_gradients() if requires_grad else self

    def _checked_weight(self) -> torch.Tensor:
        rows = self._rows()
        if rows.requires_grad and torch.is_grad_enabled():
            self._refuse_gradients()
        return rows

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        weight, errors = state_dict.get(prefix + self._rows_name), rest[-1]
        if isinstance(weight, torch.Tensor):
            stored = state_dict.get(prefix + "row_format")
            row_format = () if stored is None else tuple(stored.tolist())
            if row_format != self._row_format:
                errors.append(
                    f"{prefix}{self._rows_name} was saved with row_format {row_format}, but this "
                    f"module has {self._row_format}; convert the model to the format that was saved"
                )
                return
            if weight.shape == self._rows().shape and not metadata.get("assign_to_params_buffers"):
                # Loading writes in place, and the old rows are the caller's or a mapped file's.
                setattr(self, self._rows_name, torch.empty_like(self._rows()))
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        format = FORMATS[self._row_format[1]] if self._row_format else self._rows().dtype
        return f"{self.num_embeddings}, {self.embedding_dim}, {format}"


class Embedding(StoredRows):
    """`torch.nn.Embedding` for inference, over a `Table`, a tensor or an array, without a copy.

    `dtype` is that of the result: by default the weight's, or float32 for a `Table`.
    """

    def __init__(
        self, weight: Any, *, padding_idx: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(weight, padding_idx, dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = torch.ops.pyembed.embedding(
            input, self._checked_weight(), self._row_format, self._result_like.dtype
        )
        return result


class EmbeddingBag(StoredRows):
    """`torch.nn.EmbeddingBag` for inference. `weight` and `dtype` are as in `Embedding`."""

    def __init__(
        self,
        weight: Any,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, padding_idx, dtype)
        self.mode = as_choice(mode, "mode", MODES)
        self.include_last_offset = as_flag(include_last_offset, "include_last_offset")

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if input.is_nested:
            raise ValueError("input is a nested tensor; pass its values() and offsets()")
        refuse_gradients(per_sample_weights)
        result: torch.Tensor = torch.ops.pyembed.embedding_bag(
            *(input, self._checked_weight(), self._row_format, self._result_like.dtype),
            *(offsets, per_sample_weights, self.mode, self.include_last_offset, self.padding_idx),
        )
        return result

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
