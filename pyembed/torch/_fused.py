"""Modules that step inside backward, as FBGEMM's training module and TorchRec's fused one do."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _peers
from ._batched import ManyTables
from ._lookups import Plan
from ._modules import Embedding
from ._optimizer import Kernel, settings_of
from ._rows import StoredRows
from ._tensors import is_compiling_only, is_eager, refuse_tracer, uncompiled

METHODS = {
    "EXACT_SGD": "sgd",
    "EXACT_ADAGRAD": "adagrad",
    "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad",
}
DECAY_MODES = {"L2": "l2", "DECOUPLE": "decoupled"}
_NEWER_MEMBERS = "get_learning_rate", "table_names", "use_writeback_bwd_prehook"


def group_of(module: Any, tables: Sequence[str]) -> dict[str, Any]:
    """The settings of FBGEMM's training module, as a parameter group of the named tables."""
    if not module.use_cpu or module.weights_precision.value not in _peers.OUTPUT_DTYPES:
        raise ValueError("it is not on the CPU, or its weights_precision is no float format")
    if lacking := [name for name in _NEWER_MEMBERS if not hasattr(module, name)]:
        raise ValueError(f"this FBGEMM is too old to have {lacking[0]}; 1.8 has it")
    given, method = module.optimizer_args, METHODS.get(module.optimizer.name)
    if method is None:
        raise ValueError(f"its optimizer {module.optimizer.name} is none of {', '.join(METHODS)}")
    decay = module.weight_decay_mode.name
    if decay not in ("NONE", *DECAY_MODES):
        raise ValueError(f"its weight_decay_mode {decay} is neither L2 nor DECOUPLE")
    if given.max_norm or module.use_writeback_bwd_prehook:
        raise ValueError("it has max_norm or use_writeback_bwd_prehook, which pyembed lacks")
    decays = method == "rowwise_adagrad" and decay != "NONE"  # FBGEMM ignores it otherwise
    return {
        "tables": list(tables),
        "decays": decays,
        "method": method,
        "betas": (0, 0),
        "seed": 0,
        "lr": module.get_learning_rate(),
        "eps": given.eps,
        "weight_decay": given.weight_decay if decays else 0.0,
        "weight_decay_mode": DECAY_MODES.get(decay, "decoupled"),
        "stochastic_rounding": given.stochastic_rounding,
        "max_gradient": given.max_gradient if given.gradient_clipping else None,
    }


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

    def _learning(self) -> tuple[Sequence[int], Any]:
        return (), self._step

    def _step(self, *call: Any) -> None:
        kernels, every = vars(self).setdefault("_kernels", {}), self._holders()
        for number, group in enumerate(self._groups):
            holders = [h for name in group["tables"] if (h := every[name])._rows().requires_grad]
            if not holders:
                continue
            tables = [holder._rows() for holder in holders]
            states = [{"sum": vars(holder).get("optimizer_sum")} for holder in holders]
            given = tables, states, group["method"]
            if number not in kernels or not kernels[number].is_over(*given):
                kernels[number] = Kernel(*given)
            count = holders[0].optimizer_step
            kernels[number].step(group, int(count), [call])
            count += 1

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

    def _update(self, group: dict[str, Any], **options: Any) -> None:
        settings_of(group | options)
        group.update(options)

    def _sums_of(self, holder: StoredRows) -> list[Tensor]:
        return [holder.optimizer_sum] if "optimizer_sum" in holder._verbatim else []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kernels": {}}


class SplitTableBatchedEmbeddingBags(Fused):
    """Stands for FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`, on its memory and with its
    optimiser. `convert` makes one."""

    def __init__(self, module: Any) -> None:
        names = list(map(str, range(len(module.embedding_specs))))
        group, features = group_of(module, names), list(module.feature_table_map)
        holders = [Embedding(torch.nn.Parameter(each)) for each in module.split_embedding_weights()]
        share_state(holders, module)
        pooling = [_peers.pooling_of_tbe(module)] * len(features)
        plan = Plan(names, features, pooling, **_peers.settings_of_tbe(module))
        super().__init__(dict(zip(names, holders, strict=True)), plan)
        for name in "embedding_specs", "feature_table_map", "pooling_mode", "optimizer", "dims":
            setattr(self, name, getattr(module, name))
        for name in "weights_precision", "output_dtype", "table_names", "total_D", "max_D":
            setattr(self, name, getattr(module, name))
        self._groups = [group]
        sums = getattr(module, "momentum1_physical_offsets", ())
        self._starts = {  # of each table in FBGEMM's flat tensors
            ("weights_host", "weight"): list(module.weights_physical_offsets),
            ("momentum1_host", "optimizer_sum"): list(sums),
        }

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Any = None,
        total_unique_indices: int | None = None,
    ) -> Tensor:
        weights = per_sample_weights
        if not is_eager(indices) and self._leaves_the_graph(weights):
            more = feature_requires_grad, batch_size_per_feature_per_rank
            return uncompiled(self.forward)(indices, offsets, weights, *more)
        if batch_size_per_feature_per_rank is not None and not isinstance(indices, torch.fx.Proxy):
            raise ValueError("batch_size_per_feature_per_rank is not supported: give one size")
        if not is_eager(indices):
            result: Tensor = torch.ops.pyembed.table_batch(
                *self._operands(), self._plan, indices, offsets, weights
            )
            return result
        if weights is not None and feature_requires_grad is not None and len(offsets) > 1:
            counts = offsets[:: (len(offsets) - 1) // len(feature_requires_grad)].diff()
            wanted = feature_requires_grad.bool().repeat_interleave(counts)
            weights = torch.where(wanted, weights, weights.detach())
        return self._call(*self._lookup(), indices, offsets, weights, None)

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        if prefix + "weights_host" not in state:
            return
        own = [key for key in state if key.startswith(prefix) and "." not in key[len(prefix) :]]
        saved = {key[len(prefix) :]: state.pop(key) for key in own}
        for (flat, name), starts in self._starts.items():
            pairs = list(zip(self._holders().items(), starts, strict=False))
            total = sum(getattr(holder, name).numel() for (_, holder), _ in pairs)
            for (number, holder), start in pairs if flat in saved else ():
                like, values = getattr(holder, name), saved[flat]
                if len(values) == total:  # or else it is refused for its shape
                    values = values[start : start + like.numel()].view(like.shape)
                state[f"{prefix}{self._TABLES}.{number}.{name}"] = values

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
        self._update(self._groups[0], lr=lr)

    def set_optimizer_step(self, step: int) -> None:
        for holder in self._holders().values():
            vars(holder).get("optimizer_step", torch.tensor(0)).fill_(step)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        for name in params_dict.keys() - {"lr", "eps", "weight_decay", "beta1", "beta2"}:
            raise NotImplementedError(f"the hyper-parameter {name!r} cannot be set")
        group = self._groups[0]
        names = params_dict.keys() & ["lr", "eps", *["weight_decay"] * group["decays"]]
        self._update(group, **{name: params_dict[name] for name in names})

    def flush(self) -> None:
        """There is no cache to flush."""
