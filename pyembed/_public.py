"""The paths by which pickles name our functions and classes."""

import sys

# Pickles from version 1 name public functions by the modules that defined them then.
_FORMER_MODULES = (
    *("_bag", "_dispatch", "_gather", "_info"),
    *("_jagged", "_quantize", "_reorder", "_threads"),
)


def publish(module: str, *members: object) -> None:
    """Makes pickles and help() name `members` by their public module, so that code can move."""
    for member in members:
        member.__module__ = module


def keep_former_modules() -> None:
    for name in _FORMER_MODULES:
        sys.modules[f"{__package__}.{name}"] = sys.modules[__package__]
    modules = sys.modules
    modules["pyembed._kernels.arrays"] = modules["pyembed._kernels.buffers"]
    vars(modules["pyembed._kernels.bag"])["IdMap"] = modules["pyembed._store.id_map"].IdMap
