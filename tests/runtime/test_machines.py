"""Emulators, which pass on the flags of their host and cannot run them all."""

import platform
import sys

import pytest
from helpers import run

import pyembed as pe

pytestmark = pytest.mark.slow

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86-64")
LOOK_UP = """
import numpy as np, pyembed as pe
table = pe.quantize(np.repeat([[1.0], [10.0]], 70, axis=1), "int4")
print(pe.get_isa(), set(pe.embedding_bag([[0, 1] * 20], table, mode="sum")[0].tolist()))
"""


@x86_only
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Nehalem", "sse4")])
def test_flags_that_lie_under_qemu(cpu, isa):
    if isa not in pe.available_isas():
        pytest.skip(f"this machine's own flags lack {isa}")
    command = "qemu-x86_64", "-cpu", cpu, sys.executable, "-c", LOOK_UP
    assert run(*command).stdout == f"{isa} {{220.0}}\n"
    assert "cannot run on this machine" in run(*command, check=False, PYEMBED_ISA="avx512").stderr


@pytest.mark.skipif("avx2" not in pe.available_isas(), reason="this machine cannot run avx2")
def test_flags_that_lie_under_valgrind():
    assert (
        run("valgrind", "-q", "--tool=none", sys.executable, "-c", LOOK_UP).stdout
        == "avx2 {220.0}\n"
    )
