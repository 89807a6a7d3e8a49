"""The stand-in for FBGEMM's training module."""

from typing import Any

import torch
from torch import Tensor

from . import _peers
from ._batched import ManyTables
from ._fused import FusedOptimizer, refuse_tracer
from ._lookups import Plan
from ._modules import Embedding
from ._rows import STATE_PREFIX, StoredRows
from ._tensors import is_compiling_only, is_eager, uncompiled

_METHODS = {
    "EXACT_SGD": "sgd",
    "EXACT_ADAGRAD": "adagrad",
    "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad",
}
_DECAY_MODES = {"L2": "l2", "DECOUPLE": "decoupled"}
_HYPER_PARAMETERS = {"lr": "learning_rate", "eps": "eps", "weight_decay": "weight_decay"}
_NEWER_MEMBERS = "get_learning_rate", "table_names", "use_writeback_bwd_prehook"
_SUM = STATE_PREFIX + "sum"


def _optimizer_of(module: Any) -> tuple[str, dict[str, Any], bool]:
    """The method, its options, and whether FBGEMM applies weight decay under them."""
    given, method = module.optimizer_args, _METHODS.get(module.optimizer.name)
    if method is None:
        raise ValueError(f"its optimizer {module.optimizer.name} is none of {', '.join(_METHODS)}")
    decay = module.weight_decay_mode.name
    if decay not in ("NONE", *_DECAY_MODES):
        raise ValueError(f"its weight_decay_mode {decay} is neither L2 nor DECOUPLE")
    if given.max_norm or module.use_writeback_bwd_prehook:
        raise ValueError("it has max_norm or use_writeback_bwd_prehook, which pyembed lacks")
    decays = method == "rowwise_adagrad" and decay != "NONE"
    options = {
        "learning_rate": module.get_learning_rate(),
        "eps": given.eps,
        "weight_decay": given.weight_decay if decays else 0.0,
        "weight_decay_mode": _DECAY_MODES.get(decay, "decoupled"),
        "stochastic_rounding": given.stochastic_rounding,
        "max_gradient": given.max_gradient if given.gradient_clipping else None,
    }
    return method, options, decays


class SplitTableBatchedEmbeddingBags(ManyTables):
    """Stands for FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`, on its memory and with its
    optimiser. `convert` makes one."""

    def __init__(self, module: Any) -> None:
        if not module.use_cpu or module.weights_precision.value not in _peers.OUTPUT_DTYPES:
            raise ValueError("it is not on the CPU, or its weights_precision is no float format")
        if lacking := [name for name in _NEWER_MEMBERS if not hasattr(module, name)]:
            raise ValueError(f"this FBGEMM is too old to have {lacking[0]}; 1.8 has it")
        method, options, decays = _optimizer_of(module)
        weights = enumerate(module.split_embedding_weights())
        holders: dict[str, StoredRows] = {
            str(n): Embedding(torch.nn.Parameter(w)) for n, w in weights
        }
        for holder, states in zip(holders.values(), module.split_optimizer_states(), strict=False):
            holder.register_buffer(_SUM, states[0].detach())
        features = list(module.feature_table_map)
        pooling = [_peers.pooling_of_tbe(module)] * len(features)
        super().__init__(
            holders, Plan(list(holders), features, pooling, **_peers.settings_of_tbe(module))
        )
        for name in "embedding_specs", "feature_table_map", "pooling_mode", "optimizer", "dims":
            setattr(self, name, getattr(module, name))
        for name in "weights_precision", "output_dtype", "table_names", "total_D", "max_D":
            setattr(self, name, getattr(module, name))
        self._decays, self._is_trainable = decays, True
        self._starts = {  # of each table in FBGEMM's flat tensors
            ("weights_host", "weight"): list(module.weights_physical_offsets),
            ("momentum1_host", _SUM): list(getattr(module, "momentum1_physical_offsets", ())),
        }
        for holder in holders.values():
            holder._is_trainable = True
        FusedOptimizer(holders, method, **options)._attach()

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
        if not is_eager(indices):
            if is_compiling_only() and torch.is_grad_enabled():
                more = feature_requires_grad, batch_size_per_feature_per_rank
                return uncompiled(self.forward)(indices, offsets, weights, *more)
            refuse_tracer(self)
        if batch_size_per_feature_per_rank is not None and not isinstance(indices, torch.fx.Proxy):
            raise ValueError(
                "batch_size_per_feature_per_rank is not supported: give one batch size"
            )
        if not is_eager(indices):
            result: Tensor = torch.ops.pyembed.table_batch(
                *self._operands(), self._plan, indices, offsets, weights
            )
            return result
        if weights is not None and feature_requires_grad is not None and len(offsets) > 1:
            counts = offsets[:: (len(offsets) - 1) // len(feature_requires_grad)].diff()
            wanted = feature_requires_grad.bool().repeat_interleave(counts)
            weights = torch.where(wanted, weights, weights.detach())
        return self._call(self._lookup(), indices, offsets, weights, None)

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

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        optimizers = (holder.fused_optimizer for holder in self._holders().values())
        found: FusedOptimizer = next(filter(None, optimizers))
        return found

    def split_embedding_weights(self) -> list[Tensor]:
        return [holder._rows().detach() for holder in self._holders().values()]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return [[getattr(h, _SUM)] for h in self._holders().values() if _SUM in h._buffers]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        return [{"sum": states[0]} for states in self.split_optimizer_states()]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weight in self.split_embedding_weights():
            weight.uniform_(min_val, max_val)

    def get_learning_rate(self) -> float:
        return self.fused_optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        self.fused_optimizer.learning_rate = lr

    def set_optimizer_step(self, step: int) -> None:
        for holder in self._holders().values():
            getattr(holder, STATE_PREFIX + "step").fill_(step)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        for name in params_dict.keys() - _HYPER_PARAMETERS.keys() - {"beta1", "beta2"}:
            raise NotImplementedError(f"the hyper-parameter {name!r} cannot be set")
        names = _HYPER_PARAMETERS.keys() - (() if self._decays else {"weight_decay"})
        given = {_HYPER_PARAMETERS[name]: params_dict[name] for name in names & params_dict.keys()}
        self.fused_optimizer._update(**given)

    def flush(self) -> None:
        """There is no cache to flush."""
