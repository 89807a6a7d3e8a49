"""Swaps pyembed's modules for those that they stand for."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import _stored
from .._table.table import Table
from ._batched import ManyTables, TableBatchedEmbeddingBags
from ._convert import check_model
from ._fused import DECAY_MODES, Fused, SplitTableBatchedEmbeddingBags
from ._interaction import InteractionArch
from ._lookups import Plan
from ._modules import QuantizedEmbedding, QuantizedEmbeddingBag
from ._patterns import Tree
from ._replace import check_replaceable, kind_of, members_of, take_over
from ._rows import StoredRows
from ._transformers import expand_ties, models_in
from ._views import identity_of

_OURS = (
    *("_verbatim", "_row_format", "_result_like", "_saves_placeholder", "_loads_packed", "store"),
    *("_plan", "_cached", "_inputs", "_keys", "_widths", "_weighted", "_feature_tables"),
    *("_feature_plans", "_method", "packed"),
)


def _warn(message: str) -> None:
    warnings.warn(f"a restored module {message}", stacklevel=5)


def _weight(module: StoredRows, made: dict[Any, Any]) -> Any:
    """Its Parameter, or a frozen copy of its values, which modules on one table share."""
    table, dtype = module.table, module._asked_dtype()
    if "weight" in module._parameters and dtype in (None, module.weight.dtype):
        return module.weight
    key = id(table) if "store" in module._modules else identity_of(module._rows()), dtype
    if key not in made:
        if module._row_format and not isinstance(table, Table):
            raise ValueError("torch has no module that takes raw ids")
        values = torch.from_numpy(table.dequantize()) if module._row_format else module.weight
        made[key] = nn.Parameter(values.detach().to(dtype, copy=not module._row_format), False)
    return made[key]


def _float_table(module: Any, weight: Any) -> nn.Module:
    is_bag = isinstance(module, nn.EmbeddingBag)
    kind: Any = nn.EmbeddingBag if is_bag else nn.Embedding
    names = ["padding_idx", "norm_type", "scale_grad_by_freq", "sparse"]
    names += ["mode", "include_last_offset"] * is_bag
    new: nn.Module = kind(*weight.shape, device="meta", **{n: getattr(module, n) for n in names})
    new.weight = weight
    return new


def _torch_ao(module: Any) -> nn.Module:
    from torch.ao.nn import quantized

    table, is_bag = module.table, isinstance(module, nn.EmbeddingBag)
    if is_bag and module.mode != "sum":
        raise ValueError(f"torch's quantised EmbeddingBag has no mode {module.mode!r}")
    kind, dtype = (np.half, torch.quint4x2) if table.format == "int4" else (np.single, torch.quint8)
    ends = table.packed[:, -2 * kind().itemsize :]
    scale, bias = torch.from_numpy(ends.copy().view(kind)).float().T
    values, scale = torch.from_numpy(table.dequantize()), torch.where(scale == 0, 1, scale)
    original: Any = quantized.EmbeddingBag if is_bag else quantized.Embedding
    new = original(*table.shape, dtype=dtype)
    new.set_weight(torch.quantize_per_channel(values, scale, -bias / scale, 0, dtype))
    for name in ("mode", "include_last_offset", "pruned_weights") if is_bag else ():
        setattr(new, name, getattr(module, name))
    return new  # type: ignore[no-any-return]


def _fbgemm(module: Any) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    holders, ignores = module._holders().values(), Plan.from_json(module._plan).on_bad_index
    options = {
        "feature_table_map": module.feature_table_map,
        "pooling_mode": module.pooling_mode,
        "output_dtype": training.SparseType.from_int(module.output_dtype),
        "bounds_check_mode": training.BoundsCheckMode["IGNORE" if ignores == "row0" else "WARNING"],
        "device": torch.device("cpu"),
    }
    if isinstance(module, Fused):
        group = module._groups[0]
        modes = {ours: theirs for theirs, ours in DECAY_MODES.items() if group["decays"]}
        options |= {name: group[name] for name in ("eps", "weight_decay", "stochastic_rounding")}
        options |= {
            n: getattr(module, n) for n in ("optimizer", "weights_precision", "table_names")
        }
        if group["max_gradient"] is not None:
            options |= {"gradient_clipping": True, "max_gradient": group["max_gradient"]}
        decay = training.WeightDecayMode[modes.get(group["weight_decay_mode"], "NONE")]
        return training.SplitTableBatchedEmbeddingBagsCodegen(
            module.embedding_specs, weight_decay_mode=decay, **options
        )
    for table in (holder.table for holder in holders if holder.table.format == "fp8"):
        options |= {f"fp8_{n}": getattr(table, n) for n in ("exponent_bits", "exponent_bias")}
    remappings = [vars(holder).get("index_remapping") for holder in holders]
    new = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        module.embedding_specs, index_remapping=remappings, **options
    )
    new.initialize_weights()
    for holder, (rows, _) in zip(holders, new.split_embedding_weights(False), strict=True):
        width = min(rows.shape[1], holder.packed.shape[1])  # their padding may differ
        rows[:, :width] = holder.packed[:, :width]
    return new


def _fill(inner: Any, module: Any, group: dict[str, Any], made: dict[Any, Any]) -> None:
    """Copies a group's tables and state into FBGEMM's training module."""
    inner.set_learning_rate(group["lr"] * module._learns())  # FBGEMM has no other way to freeze
    for number, holder in enumerate(module._holders()[name] for name in group["tables"]):
        inner.split_embedding_weights()[number].copy_(_weight(holder, made).detach())
        for state in module._sums_of(holder):
            inner.split_optimizer_states()[number][0].copy_(state)


def _collection(module: Any, made: dict[Any, Any]) -> Any:
    import torchrec
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    configs, meta = getattr(module, module._CONFIGS), torch.device("meta")
    if hasattr(module, "fused_optimizer"):
        settings = module.optimizer_type(), module.optimizer_kwargs(), module.is_weighted()
        new = FusedEmbeddingBagCollection(configs, *settings)
        for lookups, group in zip(new._emb_modules, module._groups, strict=True):
            _fill(lookups._emb_module, module, group, made)
            lookups._optim.param_groups[0]["lr"] = group["lr"] * module._learns()
        return new
    configs = sorted(configs, key=lambda config: list(module._holders()).index(config.name))
    if isinstance(module, torchrec.EmbeddingBagCollection):
        new = torchrec.EmbeddingBagCollection(configs, module.is_weighted(), meta)
    else:
        new = torchrec.EmbeddingCollection(configs, meta, module.need_indices())
    new._device = module.device
    members_of(new).update({name: _original(t, made) for name, t in module._holders().items()})
    return take_over(new, module, _OURS)


def _original(module: Any, made: dict[Any, Any]) -> Any:
    """What `module` stands for, or None if it is not ours."""
    if module in made or not isinstance(module, StoredRows | ManyTables | InteractionArch):
        return made.get(module)
    check_replaceable(module, kind_of(module)[1] or InteractionArch, _warn)
    if isinstance(module, InteractionArch):
        new = take_over(module.restored(), module)
    elif isinstance(module, QuantizedEmbedding | QuantizedEmbeddingBag):
        new = _torch_ao(module)
    elif isinstance(module, StoredRows):
        new = take_over(_float_table(module, _weight(module, made)), module, _OURS)
    elif isinstance(module, TableBatchedEmbeddingBags):
        new = _fbgemm(module)
    elif isinstance(module, SplitTableBatchedEmbeddingBags):
        _fill(new := _fbgemm(module), module, module._groups[0], made)
    else:
        new = _collection(module, made)
    return made.setdefault(module, new.train(module.training))


def _pass_optimizers(old: Any, new: Any) -> None:
    """A fused optimiser that the user holds, and its scheduler, now reach FBGEMM's module."""
    for lookups, group in zip(new._emb_modules, old._groups, strict=True):
        handle = vars(old._handle(group))
        handle |= {name: getattr(lookups._emb_module, name) for name in handle}


def _restore_ties(models: list[Any]) -> None:
    for model in models:
        if isinstance(ties := vars(model).get("_tied_weights_keys"), dict):
            packed = vars(model).pop("_packed_ties", {})
            model._tied_weights_keys = _stored.ties_by_weight(ties) | packed
    expand_ties(models)


def restore(model: nn.Module) -> nn.Module:
    """Undo `convert`, in place, so that the model can be saved and loaded without pyembed.

    Float tables keep their Parameters. Tables that `convert` quantised, and those of TorchRec's
    quantised collections, become frozen float tables of the decoded values. A fused table that
    was frozen gets a learning rate of 0. If `model` is itself one of pyembed's modules, its
    replacement is returned.

    Raises:
        ValueError: A module has forward hooks, or is over a `Collection`. None is swapped then.

    Example:
        >>> import torch, pyembed.torch
        >>> bag = pyembed.torch.convert(torch.nn.EmbeddingBag(100, 64), "int8")
        >>> type(pyembed.torch.restore(bag)) is torch.nn.EmbeddingBag
        True
    """
    check_model(model)
    made: dict[Any, Any] = {}
    for path, module in model.named_modules():
        try:
            _original(module, made)
        except ValueError as error:
            raise ValueError(f"cannot restore {f'model.{path}'.rstrip('.')}: {error}") from None
    for old, new in made.items():
        if hasattr(old, "fused_optimizer") and old._learns():
            _pass_optimizers(old, new)
    for parent in list(model.modules()):
        for name, child in parent._modules.items() if parent not in made else ():
            parent._modules[name] = made.get(child, child)
    _restore_ties(models_in(Tree(model)))
    return made.get(model, model)  # type: ignore[no-any-return]
