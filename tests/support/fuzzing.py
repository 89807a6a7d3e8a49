"""Bends valid calls out of shape. FUZZ_EXAMPLES sets the number of cases for each test."""

import os

import numpy as np
from helpers import byte_swapped, make_table, read_only, spread, unaligned
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import BF16, KINDS

import pyembed as pe

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
EXTREMES = [-1, 0, 1, 2, 7, 2**31 - 1, 2**31, -(2**31), 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]
SCALARS = [*EXTREMES, 2**64, None, True, 1.5, "x", [], np.int8(1)]
DTYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "g", "c8", "O", "U2", "m8", BF16]


def poke(array, number):
    changed = array.copy()
    if changed.size and changed.dtype.kind == "i":
        changed = changed.astype(np.int64) if number % 2 else changed
        changed.flat[number % array.size] = np.int64(EXTREMES[number // 2 % len(EXTREMES)]).astype(
            changed.dtype
        )
    return changed


BENDS = [
    poke,
    poke,
    lambda a, n: a.astype(DTYPES[n % len(DTYPES)]) if a.dtype.kind in "if" else a,
    lambda a, n: byte_swapped(a) if a.dtype.kind in "iuf" else a,
    lambda a, n: unaligned(a) if a.dtype.kind in "iuf" else a,
    lambda a, n: spread(a),
    lambda a, n: read_only(a),
    lambda a, n: np.asfortranarray(a),
    lambda a, n: np.broadcast_to(a[:1], a.shape),
    lambda a, n: a[::-1],
    lambda a, n: a[..., ::-1],
    lambda a, n: a[: n % 4],
    lambda a, n: a[1:],
    lambda a, n: a[None],
    lambda a, n: a.ravel(),
    lambda a, n: a.tolist(),
    lambda a, n: SCALARS[n % len(SCALARS)],
]


cases = given(
    seed=st.integers(0, 2**32),
    bends=st.lists(st.tuples(*(st.integers(0, n) for n in (11, len(BENDS) - 1, 999))), max_size=3),
    isa=st.sampled_from(pe.available_isas()),
    out=st.sampled_from([None, None, "fresh", "bent", "aliased"]),
)


def attempt(function, arguments, bends, isa, out=None):
    """The result with the arguments that gave it, or None after a clear error."""
    clean = function(**arguments)
    arguments = dict(arguments)
    if out:
        arguments["out"] = np.zeros_like(clean)
    names = [name for name in arguments if name != "out" or out == "bent"]
    for which, bend, number in bends:
        name = names[which % len(names)]
        value = arguments[name]
        with np.errstate(all="ignore"):
            is_array = isinstance(value, np.ndarray)
            arguments[name] = (
                BENDS[bend](value, number) if is_array else SCALARS[number % len(SCALARS)]
            )
    inputs = {n: v for n, v in arguments.items() if isinstance(v, np.ndarray) and n != "out"}
    if out == "aliased":
        for array in inputs.values():
            if (
                array.flags.c_contiguous
                and array.nbytes >= clean.nbytes
                and array.dtype.kind in "iuf"
            ):
                arguments["out"] = (
                    array.ravel().view("u1")[: clean.nbytes].view(clean.dtype).reshape(clean.shape)
                )
    before = [array.tobytes() for array in inputs.values()]
    try:
        with pe.use_isa(isa):
            result = function(**arguments)
    except (TypeError, ValueError, IndexError) as error:
        message = str(error)
        names = [*arguments, "more than this machine can hold"]
        assert any(name in message for name in names), repr(error)
        assert "changed while" not in message
        result = None
    assert before == [array.tobytes() for array in inputs.values()]
    return result, arguments


def ints(value):
    return (
        np.array(value, object).astype(np.int64)
        if np.size(value)
        else np.zeros(np.shape(value), int)
    )


def random_table(rng):
    fmt, layout = KINDS[rng.integers(len(KINDS))]
    dim = int(rng.integers(1, 70))
    return (
        rng.standard_normal((8, dim), "f4")
        if rng.random() < 0.5
        else make_table(rng, fmt, dim, layout, 8)
    )
