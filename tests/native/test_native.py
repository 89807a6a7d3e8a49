"""The kernels without Python: here, on Arm under emulation, and under ThreadSanitizer."""

import platform
import sys

import pytest
from helpers import ROOT, run

import pyembed as pe

pytestmark = pytest.mark.slow


def build(program, *arguments, **compiler):
    run(sys.executable, ROOT / "tools/checkkernels.py", "--output", program, *arguments, **compiler)
    return program


def digests(output):
    """Of portable C's results, by ISA and kernel."""
    lines = [line.split() for line in output.splitlines() if " skipped" not in line]
    assert lines and all(verdict == "passed" for _, _, verdict, _ in lines)
    return {(isa, kernel): digest for isa, kernel, _, digest in lines}


@pytest.fixture(scope="module")
def checkkernels(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native") / "checkkernels")


def test_every_isa_agrees_with_portable_c(checkkernels):
    assert {isa for isa, _ in digests(run(checkkernels).stdout)} == set(pe.available_isas())


def test_the_benchmark_takes_its_settings(checkkernels):
    command = "--isa", "scalar", "--bench", "pooling", "format=int4", "dim=24"
    output = run(checkkernels, *command).stdout
    assert "format=int4 dim=24 " in output and output.endswith("ns an item\n")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86-64")
def test_arm_gives_the_bytes_of_x86(checkkernels, tmp_path):
    arm = build(tmp_path / "arm", CC="aarch64-linux-gnu-gcc", CFLAGS="-static -Werror")
    here = digests(run(checkkernels, "--isa", "scalar", "--trials", "200").stdout)
    there = digests(run("qemu-aarch64", arm, "--trials", "200").stdout)
    assert there == {(isa, kernel): here["scalar", kernel] for isa, kernel in there}


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.parametrize(
    "family, verdict", [("store", "every view was whole"), ("graph", "every search found nodes")]
)
def test_readers_and_a_writer_under_a_sanitizer(tmp_path, sanitizer, family, verdict):
    sources, program = ROOT / "pyembed/_kernels/src", tmp_path / family
    units = ROOT / f"tests/native/races/{family}.c", *sources.glob(f"{family}/*.c")
    flags = "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-fsanitize={sanitizer}"
    run("gcc", *flags, "-DPE_ISA=scalar", "-I", sources, *units, "-lm", "-o", program)
    done = run("setarch", "--addr-no-randomize", program)
    assert (done.stdout, done.stderr) == (f"{verdict}\n", "")


def test_the_thread_pool_under_thread_sanitizer(tmp_path):
    program = build(tmp_path / "tsan", "--isa", "scalar", CC="gcc", CFLAGS="-fsanitize=thread")
    # Its shadow memory cannot cope with the address randomisation of recent kernels.
    done = run("setarch", "--addr-no-randomize", program, "--callers", "3", "--trials", "60")
    assert digests(done.stdout) and not done.stderr
