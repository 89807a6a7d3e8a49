import numpy as np
from numpy.typing import NDArray

from .._inputs.arrays import Array
from .._inputs.strings import Strings
from .._kernels.key_list import KeyList
from .._kernels.store import Snapshot
from .vocabulary import Keys

def one_key(key: object, name: str) -> KeyList | None: ...
def find_ids(
    snapshot: Snapshot, keys: Array | Strings, name: str, padding: KeyList | None = None
) -> NDArray[np.int64]: ...
def ids_of(snapshot: Snapshot, keys: Keys, name: str = "keys") -> NDArray[np.int64]: ...
