"""Each way of installing, outside the checkout, with other compilers and other Pythons.

Two builds carry all of it. The oldest has GCC, an sdist, a wheel and every package at its lower
bound. The newest has Clang and a git URL.
"""

import os
import platform
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run
from packaging.requirements import Requirement

import pyembed as pe

pytestmark = pytest.mark.slow

tomllib = pytest.importorskip("tomllib")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TOOLS = Path(sys.executable).parent
MAX_NATIVE_BYTES = 8_000_000
# Nothing of this checkout may stand in for what was installed.
ISOLATED = {"PYTHONPATH": ""}


def copy_checkout(folder, *built):
    """The files that git tracks or would add. Their times are kept, so `built` stays fresh."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    temporary = shutil.ignore_patterns("*tmp*")  # of a compiler that another test is running
    for path in (path for pattern in built for path in ROOT.glob(pattern)):
        shutil.copytree(path, folder / path.relative_to(ROOT), ignore=temporary)
    return folder


def make_environment(folder, variable):
    python = shutil.which(os.environ.get(variable, ""))
    if not python:
        pytest.skip(f"set {variable} to an interpreter")
    run(python, "-m", "venv", folder / "venv")
    return folder / "venv/bin"


def pip(programs, *arguments, **environment):
    done = run(programs / "pip", *arguments, "--verbose", **ISOLATED, **environment)
    assert ": warning:" not in done.stdout + done.stderr


def install(programs, *requirements, **environment):
    pip(programs, "install", "--no-compile", *requirements, **environment)


def at_lower_bounds(requirements):
    for requirement in map(Requirement, requirements):
        (bound,) = (rule.version for rule in requirement.specifier if rule.operator in (">=", "=="))
        requirement.specifier &= f"=={bound}"
        yield str(requirement)


def run_suite(programs):
    """With fewer of the property tests' cases than the main run takes."""
    command = programs / "pytest", "-q", "-p", "no:cacheprovider", "--isa=best", ROOT / "tests"
    done = run(*command, cwd=programs, timeout=3600, FUZZ_EXAMPLES="60", **ISOLATED)
    assert " passed" in done.stdout


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oldest")
    programs = make_environment(folder, "OLDEST_PYTHON")
    source = copy_checkout(folder / "source", "build/cython")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, source)
    install(programs, *at_lower_bounds(PROJECT["build-system"]["requires"]))
    # Named as this Python names it, so that ccache knows the kernels.
    options = "--no-deps", "--no-build-isolation", "--wheel-dir", folder
    pip(programs, "wheel", *options, *folder.glob("*.tar.gz"), CC="gcc")
    path = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
    run("auditwheel", "repair", "-w", folder / "audited", *folder.glob("*.whl"), PATH=path)
    (wheel,) = folder.glob("audited/pyembed_kernels-*manylinux*.whl")
    install(programs, wheel, *at_lower_bounds(PROJECT["project"]["dependencies"]))
    return programs


def test_the_wheel_is_complete(oldest):
    assert "GB/s" in run(oldest / "pyembed", "bench", "--num-tables=2", **ISOLATED).stdout
    (package,) = oldest.parent.glob("lib/*/site-packages/pyembed")
    for pattern in "py.typed", "*.pyi", "*.py":
        ours = {path.relative_to(ROOT / "pyembed") for path in ROOT.glob(f"pyembed/**/{pattern}")}
        assert {path.relative_to(package) for path in package.rglob(pattern)} == ours


def test_the_wheels_native_code(oldest, tmp_path):
    libraries = list(oldest.parent.glob("lib/*/site-packages/pyembed/**/*.so"))
    run(sys.executable, ROOT / "tools/check_isa.py", *libraries)
    for number, library in enumerate(libraries):
        run("strip", "-o", tmp_path / str(number), library)
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) < MAX_NATIVE_BYTES


def test_the_oldest_python_at_the_lower_bounds(oldest):
    project = PROJECT["project"]
    install(
        oldest, *at_lower_bounds(project["dependencies"] + project["optional-dependencies"]["test"])
    )
    run_suite(oldest)  # its kernels are the very objects that the main run tests on every ISA


def test_the_newest_python_with_clang_from_a_git_url(tmp_path):
    programs = make_environment(tmp_path, "NEWEST_PYTHON")
    source = copy_checkout(tmp_path / "source")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ("init",), ("add", "."), (*identity, "commit", "-m", "Test"):
        run("git", *command, cwd=source)
    requirement = f"pyembed-kernels[test] @ git+file://{source}"
    # Without CFLAGS, Clang would get those that GCC built this Python with.
    install(programs, requirement, CC="clang", CFLAGS="", LDSHARED="clang -shared")
    assert "Clang" in run(programs / "pyembed", "info", **ISOLATED).stdout
    libraries = programs.parent.glob("lib/*/site-packages/pyembed/**/*.so")
    run(sys.executable, ROOT / "tools/check_isa.py", *libraries)
    run(sys.executable, source / "tools/checkkernels.py", CC="clang")  # for the other ISAs
    run_suite(programs)


def test_a_tail_that_reads_one_byte_too_far_is_caught(tmp_path):
    source = copy_checkout(tmp_path / "source", "build/cython", "build/kernels", "build/lib.*")
    loops = source / "pyembed/_kernels/src/pooling/loop_bodies.h"
    right = "code_bytes(format, in->t.width)"
    assert loops.read_text().count(right) == 1
    # Without forced inlining the loops compile in seconds.
    loops.write_text("#define always_inline\n" + loops.read_text().replace(right, f"{right} + 1"))
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source)
    for isa in pe.available_isas():
        test = f"tests/kernels/test_guard_pages.py::test_lookups[{isa}-int4-tbe]"
        done = run(sys.executable, "-m", "pytest", test, cwd=source, check=False, **ISOLATED)
        assert done.returncode == -signal.SIGSEGV


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86-64")
def test_the_isa_check_finds_a_stray_instruction(tmp_path):
    (tmp_path / "stray.c").write_text("float add(float a, float b) { return a + b; }")
    run("cc", "-shared", "-O2", "-mavx2", "stray.c", "-o", "stray.so", cwd=tmp_path)
    done = run(sys.executable, ROOT / "tools/check_isa.py", tmp_path / "stray.so", check=False)
    assert done.returncode
    assert "add (baseline) holds avx2 code" in done.stdout
