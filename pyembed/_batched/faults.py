"""Words a kernel's fault in a table-batched call: which id it was, whose, and what was due."""

from collections.abc import Mapping, Sequence, Sized

import numpy as np

from .._inputs.errors import Offsets, place_in_batch
from .._kernels.runtime import KernelFault
from .._store.id_map import IdMap
from .calls import Call
from .features import Feature, Name, Remapping, read_remapping


class MissingId(KeyError, IndexError):
    """An id leads to no row, and `on_missing` is "raise"."""

    __str__ = IndexError.__str__  # KeyError would put the message in quotes


def _owner_of(call: Call, position: int, num_features: int) -> tuple[int, str]:
    """The number of the feature that has the id at `position`, and the sample in words."""
    if call.candidates is None:
        feature, sample = place_in_batch(position, call.offsets, num_features)
        return feature, f"sample {sample}"
    bag = int(np.searchsorted(call.offsets, position, "right")) - 1
    shared, counts = np.frombuffer(call.broadcast, bool), call.candidates[:, None]
    firsts = np.cumsum([0, *np.where(shared, counts > 0, counts).ravel()])
    segment = int(np.searchsorted(firsts, bag, "right")) - 1
    request, feature = divmod(segment, num_features)
    candidate = "" if shared[feature] else f", candidate {bag - firsts[segment]}"
    return feature, f"request {request}{candidate}"


def explain_call(
    fault: KernelFault,
    call: Call,
    features: Sequence[Feature],
    tables: Mapping[Name, Sized],
    remappings: Mapping[Name, Remapping],
    on_missing: Mapping[Name, object],
) -> Exception:
    if fault.kind == "offset":
        return Offsets(call.offsets, "offsets", call.ids.size, "indices").error(fault.position)
    number, sample = _owner_of(call, fault.position, len(features))
    feature = features[number]
    item = f"{call.describe(fault.position)} (feature {feature.name!r}, {sample})"
    remapping, limit = remappings[feature.table], len(tables[feature.table])
    what = f"table {feature.table!r} of {limit} rows"
    if fault.kind == "missing id":
        if (policy := on_missing[feature.table]) == "raise":
            return MissingId(f"{item} has no row in {what}, and on_missing is 'raise'")
        return MissingId(
            f"{item} has no row in {what}, nor has the key {policy!r} that on_missing names"
        )
    if isinstance(remapping, IdMap) and remapping.ids is None:
        # The caller can change a dense array.
        read_remapping(remapping.rows, f"index_remapping[{feature.table!r}]", limit)
        limit = len(remapping.rows)
        what = f"the {limit} ids that index_remapping takes to {what}"
    if 0 <= int(call.ids[fault.position]) < limit:
        return ValueError("indices changed while the call was reading it")
    return IndexError(f"{item} is out of range for {what}")
