"""Sees what quantising a table would cost a model: memory, or an attribute that it reads."""

import dis
import functools
import inspect
import itertools
from types import CodeType

from torch.nn import Module

from ._patterns import Tree
from ._views import address_of


@functools.lru_cache(256)
def _weights_read_by(cls: type) -> frozenset[str]:
    """Each NAME for which `forward`, or a method that it names, holds `.NAME.weight`."""
    found, seen, pending = set(), {"forward"}, ["forward"]
    while pending:
        method = inspect.getattr_static(cls, pending.pop(), None)
        function = inspect.unwrap(method) if inspect.isfunction(method) else None
        codes = [function.__code__] if inspect.isfunction(function) else []
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for first, second in itertools.pairwise(steps):
                if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                    found.add(first.argval)
            pending += set(code.co_names) - seen
            seen.update(code.co_names)
    return frozenset(found)


def reader_of_weight(module: Module, tree: Tree) -> Module | None:
    """A module around this one whose forward reads its `weight`, as far as its code shows."""
    names = {path.rpartition(".")[2] for path in tree.paths[module]}
    readers = (m for m in tree.ancestors(module) if names & _weights_read_by(type(m)))  # type: ignore[arg-type]
    return next(readers, None)


def floats_that_stay(tree: Tree, changed: set[Module]) -> dict[int | None, str]:
    """By address, the name of each tensor that a module other than the `changed` holds."""
    return {
        address_of(tensor): f"{paths[0]}.{name}".lstrip(".")
        for module, paths in tree.paths.items()
        if module not in changed
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and address_of(tensor)
    }
