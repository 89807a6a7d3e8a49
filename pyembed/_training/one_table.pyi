from typing import Any

from .._inputs.arrays import Array, DType
from .._inputs.bags import Bags
from .._kernels.buffers import Rows
from .._kernels.runtime import KernelFault
from .._kernels.update import PlannedCall

class OneTableCall:
    planned: PlannedCall
    bags: Bags
    rows: Rows | Array
    dtype: DType
    unnormalized: Array | None
    def __init__(self, input: Any, weight: Any, offsets: Any = None, **options: Any) -> None: ...
    def explain(self, fault: KernelFault) -> Exception: ...
