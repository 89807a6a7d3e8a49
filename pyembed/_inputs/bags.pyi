from typing import Any

from numpy.typing import NDArray

from .._kernels.runtime import KernelFault

class Bags:
    indices: Any
    offsets: NDArray[Any] | None
    weights: NDArray[Any] | None
    has_last_offset: bool
    count: int
    name: str
    def flat(self) -> Bags: ...
    def describe(self, position: int) -> str: ...
    def explain(self, fault: KernelFault, limit: int, what: str) -> Exception: ...

def read_bags(
    input: Any,
    offsets: Any = None,
    lengths: Any = None,
    mask: Any = None,
    weights: Any = None,
    include_last_offset: bool = False,
    name: str = "input",
    weights_name: str = "per_sample_weights",
    of_keys: bool = False,
    may_be_flat: bool = False,
    is_by_sample: bool = False,
    any_order: bool = False,
    is_summed: bool = False,
) -> Bags: ...
