"""Each way of installing, outside the checkout, with other compilers and other Pythons."""

import os
import platform
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run

import pyembed as pe

TOOLS = Path(sys.executable).parent


@pytest.fixture
def source(tmp_path):
    """The files that git tracks or would add, as they are now."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def install(folder, python, *requirements, **environment):
    run(python, "-m", "venv", folder / "venv")
    done = run(folder / "venv/bin/pip", "install", "--verbose", *requirements, **environment)
    assert ": warning:" not in done.stdout + done.stderr
    return folder / "venv/bin"


def run_suite(programs, *selection, **options):
    command = programs / "pytest", "-qx", "-p", "no:cacheprovider", *(selection or [ROOT / "tests"])
    return run(*command, cwd=programs, **options)


def test_a_wheel_from_the_sdist(source, tmp_path):
    done = run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    assert ": warning:" not in done.stdout + done.stderr
    path = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
    run("auditwheel", "repair", "-w", tmp_path / "audited", *tmp_path.glob("dist/*.whl"), PATH=path)
    (wheel,) = tmp_path.glob("audited/pyembed_kernels-*manylinux*.whl")
    programs = install(tmp_path, sys.executable, wheel)
    assert "GB/s" in run(programs / "pyembed", "bench", "--num-tables=2", cwd=tmp_path).stdout
    (package,) = tmp_path.glob("venv/lib/*/site-packages/pyembed")
    assert (package / "py.typed").exists()
    libraries = list(package.glob("_kernels/*.so"))
    run(sys.executable, ROOT / "tools/check_isa.py", *libraries)
    run("strip", *libraries)
    assert 0 < sum(library.stat().st_size for library in libraries) < 2_000_000


def test_clang_from_a_git_url(source, tmp_path):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ("init",), ("add", "."), (*identity, "commit", "-m", "Test"):
        run("git", *command, cwd=source)
    requirements = f"git+file://{source}", "pytest", "hypothesis", "pyarrow"
    programs = install(
        tmp_path, sys.executable, *requirements, CC="clang", LDSHARED="clang -shared"
    )
    assert "Clang" in run(programs / "pyembed", "info").stdout
    run(programs / "python", ROOT / "tools/check_isa.py")
    run_suite(programs)


@pytest.mark.parametrize(
    ("variable", "numpy"), [("OLDEST_PYTHON", "numpy==1.26.*"), ("NEWEST_PYTHON", "numpy")]
)
def test_the_oldest_and_newest_python_and_numpy(source, tmp_path, variable, numpy):
    python = shutil.which(os.environ.get(variable, ""))
    if not python:
        pytest.skip(f"set {variable} to an interpreter")
    # The newest pyarrow needs NumPy 2.
    others = ["pyarrow<21"] if variable == "OLDEST_PYTHON" else []
    assert (
        " passed" in run_suite(install(tmp_path, python, f"{source}[test]", numpy, *others)).stdout
    )


def test_a_tail_that_reads_one_byte_too_far_is_caught(source, tmp_path):
    tiles = source / "pyembed/_kernels/src/tiles.h"
    right = "code_bytes(format, t->width)"
    assert tiles.read_text().count(right) == 1
    tiles.write_text(tiles.read_text().replace(right, f"{right} + 1"))
    programs = install(tmp_path, sys.executable, f"{source}[test]")
    for isa in pe.available_isas():
        test = ROOT / f"tests/test_guard_pages.py::test_lookups[{isa}-int4-tbe]"
        assert run_suite(programs, test, check=False).returncode == -signal.SIGSEGV


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86-64")
def test_the_isa_check_finds_a_stray_instruction(tmp_path):
    (tmp_path / "stray.c").write_text("float add(float a, float b) { return a + b; }")
    run("cc", "-shared", "-O2", "-mavx2", "stray.c", "-o", "stray.so", cwd=tmp_path)
    done = run(sys.executable, ROOT / "tools/check_isa.py", tmp_path / "stray.so", check=False)
    assert done.returncode
    assert "add (baseline) holds avx2 code" in done.stdout
