"""Compile the C kernels: each unit once for each ISA, in parallel, and only when it is stale.

The kernels need no Python headers, so setup.py and the native checks share this build.
"""

import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path("pyembed/_kernels/src")
OBJECTS = Path("build/kernels")

# -march comes after the user's CFLAGS and so cancels a -march=native there.
_X86_64 = ["-march=x86-64"]
_SSE4 = [*_X86_64, "-msse4.2"]
_AVX2 = [*_SSE4, "-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Each architecture's ISAs, best first. The flags of "scalar" are those of all other code too.
_ISA_FLAGS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx512": _AVX512, "avx2": _AVX2, "sse4": _SSE4, "scalar": _X86_64},
    "aarch64": {"neon": [], "scalar": []},
}

# From Skylake to Cascade Lake, a loop with a jump across 32 bytes runs up to a third slower.
# GCC and Clang spell the cure differently, and old assemblers lack it.
_ALIGN_JUMPS = ["-Wa,-mbranches-within-32B-boundaries", "-mbranches-within-32B-boundaries"]
_ISAS_WITH_ALIGNED_JUMPS = ("avx512", "avx2")


class Unit(NamedTuple):
    source: Path
    command: list[str]

    @property
    def target(self) -> Path:
        """Named after its command, so that builds with different flags share nothing."""
        digest = hashlib.sha256(shlex.join([*self.command, str(self.source)]).encode()).hexdigest()
        return OBJECTS / self.source.parent.name / f"{self.source.stem}-{digest[:12]}.o"

    def is_stale(self) -> bool:
        try:
            built = self.target.stat().st_mtime_ns
            inputs = re.findall(r"\S+\.[ch]\b", self.target.with_suffix(".d").read_text())
            return any(Path(name).stat().st_mtime_ns > built for name in inputs)
        except FileNotFoundError:
            return True

    def compile(self) -> None:
        self.target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*self.command, "-MMD", "-c", self.source, "-o", self.target], check=True)


class Compiler:
    """The compiler and flags that CC and CFLAGS name, or else those given."""

    def __init__(self, command: Sequence[str] = ()) -> None:
        name = os.environ.get("CC") or sysconfig.get_config_var("CC")
        self.command = list(command) or shlex.split(f"{name} {os.environ.get('CFLAGS', '')}")

    @functools.cached_property
    def isa_flags(self) -> dict[str, list[str]]:
        triple = subprocess.check_output([*self.command, "-dumpmachine"], text=True)
        return _ISA_FLAGS.get(triple.partition("-")[0].replace("arm64", "aarch64"), {"scalar": []})

    @property
    def common_flags(self) -> list[str]:
        # Instrumented code takes many minutes to compile if it is optimised and inlined.
        is_sanitized = any(flag.startswith("-fsanitize") for flag in self.command)
        return [
            # -O3 makes copies of the pooling loops, which grow by a fifth and run no faster.
            *(["-O1", "-Dalways_inline=", "-g1"] if is_sanitized else ["-O2", "-g0", "-fwrapv"]),
            *("-Wall", "-Wextra", "-fvisibility=hidden", "-fPIC", "-pthread", f"-I{SOURCES}"),
            # Contraction or fast-math would change the quantisers' bytes; LTO would mix the ISAs.
            *("-ffp-contract=off", "-fno-fast-math", "-fno-math-errno", "-fno-lto"),
        ]

    @property
    def baseline_flags(self) -> list[str]:
        """For code that runs before any ISA is chosen."""
        return [*self.common_flags, *self.isa_flags["scalar"]]

    def _accepts(self, flag: str) -> bool:
        command = [*self.command, flag, "-c", "-xc", os.devnull, "-o", os.devnull]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def _variant_units(self, isa: str) -> list[Unit]:
        """Every C file outside runtime/, for one ISA."""
        flags = [*self.common_flags, "-ftree-vectorize", f"-DPE_ISA={isa}", *self.isa_flags[isa]]
        if isa in _ISAS_WITH_ALIGNED_JUMPS:
            flags += filter(self._accepts, _ALIGN_JUMPS)
        sources = sorted(set(SOURCES.rglob("*.c")) - set(SOURCES.glob("runtime/*.c")))
        return [Unit(source, [*self.command, *flags]) for source in sources]

    def units(self, isas: Collection[str] | None = None) -> list[Unit]:
        """The runtime, and the variants for these ISAs; by default for all."""
        chosen = [isa for isa in self.isa_flags if isas is None or isa in isas]
        each_isa = "-DPE_EACH_ISA(apply)=" + " ".join(f"apply({isa})" for isa in chosen)
        command = [*self.command, *self.baseline_flags, each_isa]
        runtime = [Unit(source, command) for source in sorted(SOURCES.glob("runtime/*.c"))]
        return [unit for isa in chosen for unit in self._variant_units(isa)] + runtime


def _apple_compilers() -> dict[str, Compiler]:
    """One for each architecture, since the ISAs of a universal build need different flags.

    As in setuptools, ARCHFLAGS overrides the architectures that Python was built for.
    """
    flags = os.environ.get("ARCHFLAGS") or sysconfig.get_config_var("CFLAGS")
    names = re.findall(r"-arch\s+(\S+)", flags) or [platform.machine()]
    command = shlex.split(re.sub(r"-arch\s+\S+", "", shlex.join(Compiler().command)))
    variable = "MACOSX_DEPLOYMENT_TARGET"
    if oldest := os.environ.get(variable) or sysconfig.get_config_var(variable):
        command.append(f"-mmacosx-version-min={oldest}")
    return {name: Compiler([*command, "-arch", name]) for name in names}


def extension_flags() -> list[str]:
    """For the Cython modules, which setuptools compiles for all architectures in one command."""
    # Python has its own flag for signed overflow, and Clang warns if it gets two.
    flags = [flag for flag in Compiler().common_flags if flag != "-fwrapv"]
    if sys.platform != "darwin":
        return [*flags, *Compiler().isa_flags["scalar"]]
    for name, compiler in _apple_compilers().items():
        flags += [
            word for flag in compiler.isa_flags["scalar"] for word in (f"-Xarch_{name}", flag)
        ]
    return flags


def build_for_extension() -> list[str]:
    """The files to link into the runtime extension."""
    if sys.platform != "darwin":
        return build(Compiler().units())
    objects = build([unit for each in _apple_compilers().values() for unit in each.units()])
    library = OBJECTS / "libkernels.a"  # Apple's libtool makes it universal if the objects differ
    subprocess.run(["xcrun", "libtool", "-static", "-o", library, *objects], check=True)
    return [str(library)]


def build(units: Sequence[Unit]) -> list[str]:
    """Brings the units' object files up to date, and returns their paths."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(Unit.compile, filter(Unit.is_stale, units)))
    return [str(unit.target) for unit in units]
