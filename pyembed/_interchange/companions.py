"""Tensors that change what a table's values mean: each is applied, or named in a refusal."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arrays import Array
from .base import Checkpoint, Matrix, Request, Tensor, listed, spaced
from .mapped import release_pages

FLOATS = ("float16", "bfloat16", "float32", "float64", "float128")
# What a module calls its table, when it is plain, packed, pruned or normalised.
_TABLE_NAMES = (
    *("weight", "embeddings", "qweight", "weight_packed", "_data", "weight_orig", "weight_v"),
)
_ROLE = (
    r"q?scales?|scale_inv|scale_weight|scaler|SCB|biases|qbias|q?zeros|zero_points?|g_idx|absmax"
    r"|lora_(embedding_)?[AB](\..*)?"
)
_CHANGES_MEANING = re.compile(rf"{_ROLE}|mapping|weights|weight[._]\w+")
_MAY_CHANGE_CODES = re.compile(r"(?!input_|output_|act)\w*(scale|zero|offset)\w*|bias|mins?")
_NEVER_A_TABLE = re.compile(rf".*\.(weight[._])?({_ROLE})")
# PEFT and torch's parametrisations move a weight into a module, which computes the table from it.
_WRAPPED = re.compile(r"(.*\.|)(base_layer\.weight|parametrizations\.\w+\.original\d*)")
_SCALES = ("scale", "scales", "scale_inv", "scale_weight", "scaler", "SCB")


class Companion(NamedTuple):
    name: str
    role: str
    is_certain: bool  # or else it matters only beside codes


def is_float8(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("float8_e") and "e8m0" not in tensor.dtype


def _splits(name: str, names: Container[str]) -> Iterator[tuple[str, str, str]]:
    """Each way to read a name as a table's module, that table and a role, the closest first."""
    for at in reversed([-1, *(match.start() for match in re.finditer(r"[._]", name))]):
        stem = name[: max(at, 0)]
        tables = [stem, *(f"{stem}.{table}" if stem else table for table in _TABLE_NAMES)]
        tables += [] if stem else ["embedding.weight"]  # a static model's
        table = next((table for table in tables if table in names), None)
        if table is not None and table != name:
            yield stem, table, name[at + 1 :]


def find_companions(checkpoint: Checkpoint, request: Request) -> dict[str, list[Companion]]:
    """By the table that they belong to."""
    names = checkpoint.beside | checkpoint.tensors
    found = defaultdict(list)
    for name in names:
        for stem, table, role in _splits(name, names):
            is_in_module = name[len(stem) :][:1] == "_" and "." in role  # as in weight_net.bias
            is_of_weight = re.search(r"(^|\.)weight$", stem) and not is_in_module
            is_certain = bool(is_of_weight or _CHANGES_MEANING.fullmatch(role))
            if is_certain or _MAY_CHANGE_CODES.fullmatch(role):
                found[table].append(Companion(name, role.lstrip("_"), is_certain))
                break
    for table in names:
        if match := _WRAPPED.fullmatch(table):
            parts = [name for name in names if name.startswith(match[1]) and name != table]
            if "parametrizations" in match[2]:  # it may have no tensors of its own
                parts = [f"{match[1]}parametrizations"]
            known = {each.name for each in found[table]}
            found[table] += [Companion(n, "adapter", True) for n in parts if n not in known]
    for name in checkpoint.adapted:
        for _, table, _ in _splits(f"{name}.", names):
            found[table].append(Companion(f"adapter:{name}", "adapter", True))
            break
    return {
        table: [each for each in companions if each.name not in request.ignored]
        for table, companions in found.items()
    }


def is_never_a_table(name: str) -> bool:
    return bool(_NEVER_A_TABLE.fullmatch(name))


def _groups_in(factor: Tensor, table: Tensor) -> int | None:
    """How many of a scale's values each row has, if its shape leaves no doubt."""
    rows, dim = table.shape
    if factor.shape in ((), (1,), (1, 1), (rows,), (rows, 1)):
        return 1
    if len(factor.shape) == 2 and factor.shape[0] == rows and factor.shape[1]:
        size, rest = divmod(dim, factor.shape[1])
        if not rest and size.bit_count() == 1:
            return factor.shape[1]
    return None


class _Recipe(NamedTuple):
    """Row i is `(table[mapping[i]] - zero_point) * scale * weights[i]`."""

    scale: Tensor | None = None
    zero_point: Tensor | None = None
    mapping: Tensor | None = None
    weights: Tensor | None = None
    largest_code: int = 1  # bitsandbytes stores each row's largest value, not its step


def _with(recipe: _Recipe, table: Tensor, role: str, tensor: Tensor) -> _Recipe | None:
    """None if the companion cannot be applied."""
    is_float, is_integer = tensor.dtype in FLOATS, tensor.dtype.startswith(("int", "uint"))
    has_codes = table.dtype == "int8" or is_float8(table)
    if role in _SCALES and is_float and has_codes and not recipe.scale:
        scaled = recipe._replace(scale=tensor, largest_code=127 if role == "SCB" else 1)
        return scaled if _groups_in(tensor, table) else None
    if role == "zero_point" and tensor.dtype == table.dtype and has_codes:
        return recipe._replace(zero_point=tensor) if _groups_in(tensor, table) else None
    if role == "mapping" and is_integer and len(tensor.shape) == 1:
        return recipe._replace(mapping=tensor)
    rows = (recipe.mapping or table).shape[0]
    if role == "weights" and is_float and tensor.shape in ((rows,), (rows, 1)):
        return recipe._replace(weights=tensor)
    return None


def _whole(tensor: Tensor) -> Array:
    return np.asarray(tensor.read()[...])


def _read_mapping(mapping: Tensor, rows: int) -> Array:
    values = _whole(mapping)
    for at in np.flatnonzero((values < 0) | (values >= rows))[:1]:
        raise ValueError(
            f"its mapping takes token {at} to row {values[at]}, but it has {rows} rows"
        )
    return values


def _by_row(factor: Tensor, rows: int) -> Array:
    values = _whole(factor)
    is_shared = values.size == 1
    return np.broadcast_to(values.item(), (rows, 1)) if is_shared else values.reshape(rows, -1)


class _Rows:
    def __init__(self, table: Tensor, recipe: _Recipe) -> None:
        self._table, self._recipe = table, recipe
        self.count = (recipe.mapping or table).shape[0]

    def _decoder(self) -> Callable[[Any], Array]:
        """From a slice or from row numbers to the rows' values."""
        table, recipe = self._table, self._recipe
        stored_rows, stored = table.shape[0], table.read()
        mapping = _read_mapping(recipe.mapping, stored_rows) if recipe.mapping else None
        steps = [
            (operation, _by_row(tensor, rows), tensor)
            for operation, tensor, rows in (
                (np.subtract, recipe.zero_point, stored_rows),
                (np.multiply, recipe.scale, stored_rows),
                (np.multiply, recipe.weights, self.count),
            )
            if tensor
        ]

        def decoded(wanted: Any) -> Array:
            release_pages(stored)
            taken = wanted if mapping is None else mapping[wanted]
            values = np.asarray(stored[taken])
            if steps or table.dtype not in FLOATS:
                values = values.astype(np.float64 if values.itemsize > 4 else np.float32, order="C")
            for operation, factors, tensor in steps:
                own = factors[wanted if tensor is recipe.weights else taken].astype(values.dtype)
                groups = values.reshape(len(values), own.shape[1], -1)
                operation(groups, own[:, :, None], out=groups)
            if recipe.largest_code != 1:
                values /= recipe.largest_code
            return values

        return decoded

    def blocks(self, values_per_block: int) -> Iterator[tuple[Array, int]]:
        rows, dim, nbytes = self.count, self._table.shape[1], self._table.nbytes
        if not rows:
            yield np.empty((0, dim), np.float32), nbytes
            return
        decoded, step = self._decoder(), max(1, values_per_block // dim)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield decoded(slice(start, stop)), nbytes * stop // rows - nbytes * start // rows

    def sample(self, count: int) -> Array:
        decoded = self._decoder()
        rows = spaced(self.count, count)  # each is copied at once, so that its pages can go
        return np.concatenate([decoded(slice(at, at + 1)).copy() for at in rows])


def decode(
    name: str,
    table: Tensor,
    companions: list[Companion],
    open_tensor: Callable[[str], Tensor],
    checkpoint: Checkpoint,
    request: Request,
) -> Matrix:
    recipe, applied, refused = _Recipe(), [], []
    for other, role, is_certain in sorted(companions, key=lambda each: each.role != "mapping"):
        is_named = other in request.names and role != "adapter"
        if table.dtype in FLOATS and (not is_certain or is_named):
            request.tell(f"Not applying {other} to {name}.")
        elif role != "adapter" and (more := _with(recipe, table, role, open_tensor(other))):
            recipe = more
            applied.append(other)
        else:
            refused.append(other)
    if refused:
        raise ValueError(
            f"{name!r} ({table.dtype}) is stored with {listed(refused)}, which may change its "
            "values in a way that pyembed cannot apply; save the table as plain floats or, "
            "for a tensor that does not matter, add --ignore NAME"
        )
    is_static = checkpoint.has_plain_integers or recipe.mapping or recipe.weights
    has_values = table.dtype in FLOATS or is_float8(table) or (table.dtype == "int8" and is_static)
    if not has_values and not recipe.scale:
        raise ValueError(
            f"{name!r} holds {table.dtype}, and no scale beside it says what that stands for; "
            "save the table as plain floats, or choose others with --tensor"
        )
    if applied:
        request.tell(f"Applying {' and '.join(applied)} to {name}.")
    elif is_float8(table):
        _refuse_stray_scales(name, checkpoint, request)
    rows = _Rows(table, recipe)
    return Matrix(table.nbytes, rows.blocks, rows.sample, rows.count)


def _refuse_stray_scales(name: str, checkpoint: Checkpoint, request: Request) -> None:
    """fp8 means something without a scale too, so one that we missed would go unnoticed."""
    module = name[: name.rfind(".") + 1]
    for other in (module + scale for scale in (*_SCALES, "weight_scale")):
        if other in checkpoint.tensors and other not in request.ignored:
            raise ValueError(
                f"{name!r} holds fp8, and {other!r} may be its scale; if so, rename that to "
                f"{name + '_scale'!r}, and if not, add --ignore NAME"
            )
    request.tell(f"{name} has no scale, so its fp8 values are taken as they are.")
