"""Other processors, and ThreadSanitizer."""

import platform
import sys

import pytest
from helpers import ROOT, run

import pyembed as pe

SOURCES = ROOT / "pyembed/_kernels/src"
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86-64")
LOOK_UP = """
import numpy as np, pyembed as pe
table = pe.quantize(np.repeat([[1.0], [10.0]], 70, axis=1), "int4")
print(pe.get_isa(), set(pe.embedding_bag([[0, 1] * 20], table, mode="sum")[0].tolist()))
"""


def build_check(compiler, target, *flags):
    variant = [
        '-DPE_ISA="scalar"',
        "-DPE_TABLE=pe_scalar",
        "-DPE_LANES=4",
        '-DPE_VEC_HEADER="vec_scalar.h"',
    ]
    files = [
        ROOT / "tests/native/check.c",
        *(SOURCES / f"{n}.c" for n in ("variant", "cpu", "pool")),
    ]
    strict = ["-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-pthread"]
    run(compiler, *flags, *strict, *variant, "-I", SOURCES, *files, "-lm", "-o", target)
    return target


def test_aarch64(tmp_path):
    check = build_check("aarch64-linux-gnu-gcc", tmp_path / "check", "-O3", "-static")
    assert run("qemu-aarch64", check).stdout == "scalar passed\n"


def test_the_pool_under_thread_sanitizer(tmp_path):
    check = build_check("gcc", tmp_path / "check", "-O1", "-g", "-fsanitize=thread")
    # Its shadow memory cannot cope with the address randomisation of recent kernels.
    done = run("setarch", "--addr-no-randomize", check)
    assert (done.stdout, done.stderr) == ("scalar passed\n", "")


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
