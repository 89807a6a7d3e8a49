import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run_python

import pyembed as pe
from pyembed._runtime import dispatch

ALL = ["avx512", "avx2", "sse4", "scalar"]
SHOW_ISA = "import pyembed; print(pyembed.get_isa())"
HASWELL = "ssse3 sse4_1 sse4_2 popcnt avx avx2 fma f16c bmi1 bmi2".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("runnable", "flags", "best"),
    [
        (ALL, HASWELL, "avx2"),
        (ALL, [*HASWELL, "avx512f"], "avx2"),
        (ALL, [flag for flag in HASWELL if flag != "fma"], "sse4"),
        (ALL, ["sse2"], "scalar"),
        (ALL[2:], HASWELL, "sse4"),
        (ALL, [], "avx512"),
    ],
)
def test_flags_propose_and_c_vetoes(runnable, flags, best):
    assert dispatch.usable_isas(runnable, flags)[0] == best


@pytest.mark.parametrize(
    ("spelling", "isa"),
    [
        ("AVX-512", "avx512"),
        ("avx512f", "avx512"),
        ("sse4.2", "sse4"),
        ("SSE4_1", "sse4"),
        ("Avx2", "avx2"),
    ],
)
def test_spellings(spelling, isa):
    assert dispatch.choose_isa(ALL, spelling, "name") == isa


def test_an_isa_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match=r"cannot run on this machine.*: sse4, scalar"):
        dispatch.choose_isa(ALL[2:], "avx2", "name")


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="py-cpuinfo is quick on Linux alone")
def test_py_cpuinfos_private_function_still_answers():
    assert dispatch.CPU["flags"]


def test_the_environment_forces_an_isa(isa):
    assert run_python(SHOW_ISA, PYEMBED_ISA=isa.upper()).stdout.strip() == isa


def test_an_empty_variable_is_unset():
    assert run_python(SHOW_ISA, PYEMBED_ISA="").stdout.strip() == pe.available_isas()[0]


def test_an_unknown_isa_fails_the_import():
    error = run_python(SHOW_ISA, check=False, PYEMBED_ISA="mmx").stderr
    assert "ImportError: PYEMBED_ISA='mmx'" in error
    assert ", ".join(pe.available_isas()) in error


def test_use_isa_blocks_may_end_in_any_order():
    before, best = pe.get_isa(), pe.available_isas()[0]
    first, second = pe.use_isa(best), pe.use_isa("scalar")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert pe.get_isa() == "scalar"
    second.__exit__(None, None, None)
    assert pe.get_isa() == before


@pytest.mark.parametrize(
    "oddity",
    [
        "sys.executable = ''",
        "sys.executable = None",
        "os.environ['PATH'] = ''",
        "sys.modules['cpuinfo'] = None",
    ],
)
def test_odd_interpreters(oddity):
    done = run_python(f"import os, sys, numpy; {oddity}; {SHOW_ISA}")
    assert done.stdout.strip() == pe.available_isas()[0]


def test_a_start_up_hook_that_prints(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hello')")
    assert run_python(SHOW_ISA, PYTHONPATH=str(tmp_path)).stdout.split() == [
        "hello",
        pe.available_isas()[0],
    ]


def test_importing_is_light():
    modules = run_python("import sys, pyembed; print(*sys.modules)").stdout.split()
    assert not {"torch", "ml_dtypes", "safetensors", "click", "tqdm", "pyarrow"} & set(modules)
    assert not {"pyembed._files.loading", "pyembed._index", "pyembed._interchange"} & set(modules)


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(ROOT / "pyembed", tmp_path / "pyembed", ignore=shutil.ignore_patterns("*.so"))
    # Without site, an editable install cannot supply the missing modules.
    command = [sys.executable, "-S", "-c", "import pyembed"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "pip install -e ." in done.stderr


def test_show_runtime(capsys):
    pe.show_runtime()
    assert f"active ISA   {pe.get_isa()}" in capsys.readouterr().out


def test_every_public_name_exists():
    assert all(getattr(pe, name) for name in pe.__all__)
