"""Modules that step inside backward, as FBGEMM's training module and TorchRec's fused one do."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._training.settings import Settings
from . import _peers
from ._batched import ManyTables
from ._modules import Embedding
from ._optimizer import kernel_over
from ._rows import StoredRows
from ._tracers import is_compiling_only, refuse_tracer

_METHODS = "EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"
OPTIONS = "eps", "weight_decay", "stochastic_rounding", "gradient_clipping", "max_gradient"
_NEWER_MEMBERS = "get_learning_rate", "table_names", "use_writeback_bwd_prehook"


def group_of(module: Any, tables: list[str]) -> dict[str, Any]:
    """The settings of FBGEMM's training module, by its own names, for the named tables."""
    if not module.use_cpu or module.weights_precision.value not in _peers.OUTPUT_DTYPES:
        raise ValueError("it is not on the CPU, or its weights_precision is no float format")
    if lacking := [name for name in _NEWER_MEMBERS if not hasattr(module, name)]:
        raise ValueError(f"this FBGEMM is too old to have {lacking[0]}; 1.8 has it")
    method, decay = module.optimizer.name, module.weight_decay_mode.name
    if method not in _METHODS:
        raise ValueError(f"its optimizer {method} is none of {', '.join(_METHODS)}")
    if decay not in ("NONE", "L2", "DECOUPLE"):
        raise ValueError(f"its weight_decay_mode {decay} is neither L2 nor DECOUPLE")
    if module.optimizer_args.max_norm or module.use_writeback_bwd_prehook:
        raise ValueError("it has max_norm or use_writeback_bwd_prehook, which pyembed lacks")
    group = {"tables": tables, "method": method, "decay": decay, "lr": module.get_learning_rate()}
    return group | {name: getattr(module.optimizer_args, name) for name in OPTIONS}


def _settings(group: dict[str, Any]) -> Settings:
    """FBGEMM ignores a decay that has no mode, or is not for row-wise Adagrad."""
    method, mode = group["method"].removeprefix("EXACT_").lower(), group["decay"]
    amount = group["weight_decay"] if method == "rowwise_adagrad" and mode != "NONE" else 0
    decay = amount, "l2" if mode == "L2" else "decoupled"
    limit = group["max_gradient"] if group["gradient_clipping"] else None
    rest = *decay, limit, group["stochastic_rounding"]
    return Settings(method, group["lr"], group["eps"], (0, 0), *rest, 0).checked()


def share_state(holders: Sequence[StoredRows], module: Any) -> None:
    """Gives tables the state that they have in FBGEMM's module, and one count of steps."""
    count = torch.tensor(0)
    for holder, states in zip(holders, module.split_optimizer_states(), strict=False):
        holder._keep(optimizer_sum=states[0].detach())
    for holder in holders:
        holder._keep(optimizer_step=count)


class Fused(ManyTables):
    """Steps its tables in backward."""

    if TYPE_CHECKING:  # TorchScript would read the annotation
        _groups: list[dict[str, Any]]  # from `group_of`

    def _step(self, *call: Any) -> None:
        for number, group in enumerate(self._groups):
            tables = {
                name: (rows, {"sum": vars(each).get("optimizer_sum")})
                for name, each in zip(group["tables"], self._members(group), strict=True)
                if (rows := each._rows()).requires_grad
            }
            if tables:
                settings, count = _settings(group), self._holders()[min(tables)].optimizer_step
                kernel = kernel_over(self, number, tables, settings.method)
                kernel._step_as(settings, int(count), [call])
                count += 1

    def _members(self, group: dict[str, Any]) -> list[StoredRows]:
        return list(map(self._holders().__getitem__, group["tables"]))

    def _leaves_the_graph(self, weights: Any) -> bool:
        """No graph can hold a step."""
        if self._learns() and is_compiling_only():
            return torch.is_grad_enabled()
        self.__prepare_scriptable__()
        return super()._leaves_the_graph(weights)

    def __prepare_scriptable__(self) -> Any:
        if self._learns():
            refuse_tracer(self)
        return self

    def _sums_of(self, holder: StoredRows) -> list[Tensor]:
        return [holder.optimizer_sum] if "optimizer_sum" in holder._verbatim else []


@torch.fx.wrap  # which cannot tell what will be None
def weights_for(
    weights: Tensor | None, offsets: Tensor, learns: Tensor | None, sizes: list[list[int]] | None
) -> Tensor | None:
    """Detaches those of the features that do not learn. The offsets are not checked yet."""
    if sizes is not None:
        raise ValueError("batch_size_per_feature_per_rank is not supported: give one size")
    if weights is None or learns is None:
        return weights
    ends = offsets.diff().view(learns.shape[0], -1).sum(1).cumsum(0)
    features = torch.bucketize(torch.arange(weights.shape[0]), ends[:-1], right=True)
    return torch.where(learns[features] != 0, weights, weights.detach())


class SplitTableBatchedEmbeddingBags(Fused):
    """Stands for FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`, on its memory and with its
    optimiser. `convert` makes one."""

    def __init__(self, module: Any) -> None:
        names = list(map(str, range(len(module.embedding_specs))))
        self._groups = [group_of(module, names)]
        holders = [Embedding(torch.nn.Parameter(each)) for each in module.split_embedding_weights()]
        share_state(holders, module)
        super().__init__(dict(zip(names, holders, strict=True)), _peers.plan_of_tbe(module))
        for name in "embedding_specs", "feature_table_map", "pooling_mode", "optimizer", "dims":
            setattr(self, name, getattr(module, name))
        for name in "weights_precision", "output_dtype", "table_names", "total_D", "max_D":
            setattr(self, name, getattr(module, name))

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
    ) -> Tensor:
        options = feature_requires_grad, batch_size_per_feature_per_rank
        return self._run(indices, offsets, weights_for(per_sample_weights, offsets, *options))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """It takes FBGEMM's too, which has all the tables in one flat tensor."""
        own = [key for key in state if key.startswith(prefix) and "." not in key[len(prefix) :]]
        saved = {key: state.pop(key) for key in own} if prefix + "weights_host" in state else {}
        holders = self._holders().values()
        for flat, name in ("weights_host", "weight"), ("momentum1_host", "optimizer_sum"):
            likes = [getattr(each, name) for each in holders if hasattr(each, name)]
            sizes = [like.numel() for like in likes]
            for number, like in enumerate(likes if prefix + flat in saved else ()):
                values = saved[prefix + flat]
                if len(values) == sum(sizes):  # or else it is refused for its shape
                    values = values.split(sizes)[number].view(like.shape)
                state[f"{prefix}{self._TABLES}.{number}.{name}"] = values
        super()._load_from_state_dict(state, prefix, *rest)

    def split_embedding_weights(self) -> list[Tensor]:
        return [holder._rows().detach() for holder in self._holders().values()]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return list(filter(None, map(self._sums_of, self._holders().values())))

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        return [{"sum": states[0]} for states in self.split_optimizer_states()]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weight in self.split_embedding_weights():
            weight.uniform_(min_val, max_val)

    def get_learning_rate(self) -> float:
        return float(self._groups[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        self.update_hyper_parameters({"lr": lr})

    def set_optimizer_step(self, step: int) -> None:
        for holder in self._holders().values():
            vars(holder).get("optimizer_step", torch.tensor(0)).fill_(step)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        for name in params_dict.keys() - {"lr", "eps", "weight_decay", "beta1", "beta2"}:
            raise NotImplementedError(f"the hyper-parameter {name!r} cannot be set")
        _settings(self._groups[0] | params_dict)
        self._groups[0].update(params_dict)

    def flush(self) -> None:
        """There is no cache to flush."""
