"""Stand-ins for TorchRec's collections. Only a model that has one imports this, and TorchRec."""

import dataclasses
import operator
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torchrec
from torch import Tensor
from torch._jit_internal import is_scripting
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules import fused_embedding_modules as fused
from torchrec.modules.embedding_modules import reorder_inverse_indices
from torchrec.optim.keyed import CombinedOptimizer

from .. import _public
from ._batched import ManyTables
from ._fused import Fused
from ._lookups import Plan
from ._tracers import is_eager, uncompiled

try:
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt
except ImportError:  # TorchRec 1.1, which goes with torch 2.6, takes no TensorDict

    def maybe_td_to_kjt(features: KeyedJaggedTensor, keys: None) -> KeyedJaggedTensor:
        return features


torch.fx.wrap("reorder_inverse_indices")
_AS_TORCH = Plan([], [], [])


def _is_plain(features: Any) -> bool:
    """Whether `features` can take the eager path, which wants one stride for all keys."""
    return (
        type(features) is KeyedJaggedTensor
        and is_eager(features.values())
        and not features.variable_stride_per_key()
        and features.inverse_indices_or_none() is None
    )


def _picklable(config: Any) -> Any:
    is_local = "<" in getattr(config.init_fn, "__qualname__", "")
    return dataclasses.replace(config, init_fn=None) if is_local else config


class _Collection(ManyTables):
    _CONFIGS: str  # the attribute that TorchRec keeps them in

    def __init__(self, module: Any, tables: dict[str, Any], like: Plan = _AS_TORCH) -> None:
        """`tables` are in the order of the result, and `like` has the settings of the lookup."""
        configs = vars(self)[self._CONFIGS] = getattr(module, self._CONFIGS)
        keys = {config.name: config.feature_names for config in configs}
        self._inputs = [key for name in tables for key in keys[name]]
        self._feature_tables = numbers = [n for n, name in enumerate(tables) for _ in keys[name]]
        self._feature_names = list(keys.values())
        pooling = [getattr(tables[name], "mode", "none") for name in tables for _ in keys[name]]
        plan = like._replace(tables=list(tables), feature_tables=numbers, pooling=pooling)
        super().__init__(tables, plan._replace(keys=self._inputs))

    __jit_unused_properties__ = ("device",)

    @property
    def device(self) -> torch.device:
        return next(iter(self._holders().values()))._rows().device

    def output_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, Plan.from_json(self._plan).dtype)
        return dtype

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {self._CONFIGS: list(map(_picklable, state[self._CONFIGS]))}


class EmbeddingBagCollection(_Collection, torchrec.EmbeddingBagCollection):  # type: ignore[misc]
    """Pools a KeyedJaggedTensor into a KeyedTensor in one call. `convert` makes one."""

    _CONFIGS = "_embedding_bag_configs"

    def __init__(self, module: Any, tables: dict[str, Any], *like: Plan) -> None:
        super().__init__(module, tables, *like)
        self._keys, self._is_weighted = list(module._embedding_names), module.is_weighted()
        widths = [table.embedding_dim for table in tables.values()]
        self._widths = [widths[number] for number in self._feature_tables]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        keys, ids, lengths = features.keys(), features.values(), features.lengths()
        weights = features.weights() if self._is_weighted else None
        if not is_scripting():
            if _is_plain(features):
                lookup, tensors = self._lookup()
                lengths, ids, weights = lookup.select(keys, ids, lengths, weights)
                pooled = self._call(lookup, tensors, ids, None, weights, lengths)
                return KeyedTensor(self._keys, self._widths, pooled)
            if self._leaves_the_graph(weights):
                return uncompiled(self.forward)(features)
        inverse = reorder_inverse_indices(features.inverse_indices_or_none(), self._inputs)
        (tensors, formats), strides = self._operands(), features.stride_per_key()
        pooled = torch.ops.pyembed.pool_features(
            tensors, formats, self._plan, keys, ids, lengths, weights, strides, inverse
        )
        return KeyedTensor(self._keys, self._widths, pooled)


class EmbeddingCollection(_Collection, torchrec.EmbeddingCollection):  # type: ignore[misc]
    """Gives a JaggedTensor of rows for each feature, in one call. `convert` makes one."""

    _TABLES, _CONFIGS = "embeddings", "_embedding_configs"

    def __init__(self, module: Any, tables: dict[str, Any], *like: Plan) -> None:
        super().__init__(module, tables, *like)
        self._need_indices, self._embedding_dim = module.need_indices(), module.embedding_dim()
        self._embedding_names_by_table = module.embedding_names_by_table()
        groups = vars(module).get("_embedding_names_by_batched_tables", {}).values()
        self._keys = [key for each in groups or self._embedding_names_by_table for key in each]
        self._use_gather_select, self._use_gather_select_per_sharding = False, None
        # A graph cannot know where one call's result splits, so it makes a call for each feature.
        plan = Plan.from_json(self._plan)._replace(feature_tables=[0], pooling=["none"])
        self._feature_plans = [
            plan._replace(tables=[plan.tables[table]], keys=[key]).to_json()
            for key, table in zip(self._inputs, self._feature_tables, strict=True)
        ]

    def _jagged(self, rows: Tensor, lengths: Tensor, ids: Tensor) -> JaggedTensor:
        return JaggedTensor(rows, ids if self._need_indices else None, lengths)

    def _look_up_at_once(self, features: Any) -> dict[str, Any]:
        lookup, keys = self._lookup()[0], features.keys()
        lengths, ids, _ = lookup.select(keys, features.values(), features.lengths(), None)
        rows = lookup(ids, None, None, lengths)
        lengths = torch.as_tensor(lengths).view(len(self._keys), -1)
        sizes = lengths.sum(1).tolist()
        own = torch.split(torch.as_tensor(ids), sizes) if self._need_indices else [ids] * len(sizes)
        parts = map(self._jagged, torch.split(rows, sizes), lengths.unbind(), own)
        return dict(zip(self._keys, parts, strict=True))

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features = maybe_td_to_kjt(features, None)
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only a plain test)
            # In one call, a table whose rows the loss leaves out would get a gradient of zeros.
            if _is_plain(features) and not (torch.is_grad_enabled() and self._learns()):
                return self._look_up_at_once(features)
        by_key = features.to_dict()
        result: dict[str, JaggedTensor] = {}
        for number, holder in enumerate(self.embeddings.values()):
            stored, format, _ = holder._operands()
            for at, table in enumerate(self._feature_tables):  # which are in the tables' order
                if table == number:
                    bags, plan = by_key[self._inputs[at]], self._feature_plans[at]
                    if len(format) == 0:
                        rows = holder(bags.values()).float()
                    else:
                        rows = torch.ops.pyembed.table_batch(
                            [stored], format, plan, bags.values(), bags.offsets(), None
                        )
                    result[self._keys[at]] = self._jagged(rows, bags.lengths(), bags.values())
        return result


class FusedEmbeddingBagCollection(Fused, EmbeddingBagCollection, fused.FusedEmbeddingBagCollection):  # type: ignore[misc]
    """Stands for TorchRec's, on its memory and with its optimiser. `convert` makes one."""

    def _handle(self, group: dict[str, Any]) -> Any:
        """What TorchRec's optimiser needs of FBGEMM's module. A copy steers the module's copy."""
        holders = self._members(group)
        return SimpleNamespace(
            get_learning_rate=partial(operator.getitem, group, "lr"),
            set_learning_rate=partial(operator.setitem, group, "lr"),
            split_embedding_weights=partial(list, [each._rows() for each in holders]),
            split_optimizer_states=partial(list, list(filter(None, map(self._sums_of, holders)))),
        )

    def _optimizers(self, modules: Iterable[Any]) -> list[Any]:
        configs = {config.name: config for config in vars(self)[self._CONFIGS]}
        own = ([configs[name] for name in group["tables"]] for group in self._groups)
        return list(map(fused.EmbeddingFusedOptimizer, own, modules))

    def _steer(self, modules: Iterable[Any]) -> Any:
        """Points the optimiser that the user may hold, and so its scheduler, at these modules."""
        whole = self.fused_optimizer()
        for (_, held), new in zip(whole.optimizers, self._optimizers(modules), strict=True):
            held.param_groups[0]["params"] = new.param_groups[0]["params"]
            held._emb_module, held.params, held.state = new._emb_module, new.params, new.state
        return whole

    def fused_optimizer(self) -> Any:
        if self._optim is None:
            self._optim: Any = CombinedOptimizer(self._optimizers(map(self._handle, self._groups)))
        return self._optim

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_optim": None}


_public.publish(__package__, EmbeddingBagCollection, EmbeddingCollection)
_public.publish(__package__, FusedEmbeddingBagCollection)
