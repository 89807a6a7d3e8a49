"""The build's commands. Those for macOS are checked against Clang here, and are not run."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.fixture
def kernel_build(monkeypatch):
    spec = importlib.util.spec_from_file_location("kernel_build", ROOT / "tools/kernel_build.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("CFLAGS", raising=False)
    return module


def test_a_unit_is_stale_once_a_header_changes(kernel_build, monkeypatch, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("this machine has no C compiler")
    monkeypatch.chdir(tmp_path)
    Path("unit.c").write_text('#include "unit.h"\n')
    Path("unit.h").write_text("int answer;\n")
    unit = kernel_build.Unit(Path("unit.c"), ["cc"])
    assert unit.is_stale()
    (target,) = kernel_build.build([unit])
    assert not unit.is_stale() and unit._replace(command=["cc", "-O2"]).is_stale()
    os.utime("unit.h", ns=(0, os.stat(target).st_mtime_ns + 1))
    assert unit.is_stale()


def test_a_universal_build_has_each_architectures_isas(kernel_build, monkeypatch):
    if not shutil.which("clang"):
        pytest.skip("this machine has no Clang")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("CC", "clang --target=x86_64-apple-macos")
    monkeypatch.setenv("ARCHFLAGS", "-arch arm64 -arch x86_64")
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "11.0")
    compilers = kernel_build._apple_compilers()
    assert {name: list(each.isa_flags) for name, each in compilers.items()} == {
        "arm64": ["neon", "scalar"],
        "x86_64": ["avx512", "avx2", "sse4", "scalar"],
    }
    assert all("-mmacosx-version-min=11.0" in each.command for each in compilers.values())
    assert kernel_build.extension_flags()[-2:] == ["-Xarch_x86_64", "-march=x86-64"]
