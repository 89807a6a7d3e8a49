from typing import Any

from .._kernels.bag import Features
from .._kernels.key_list import KeyList

class Pinner:
    def __init__(
        self,
        features: Features,
        tables: list[Any],
        paddings: list[KeyList | None],
        substitutes: list[KeyList | None],
    ) -> None: ...
