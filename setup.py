"""Compile the kernels once for each ISA and link them all into one extension."""

import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("pyembed/_kernels/src")
HEADERS = sorted(map(str, SOURCES.glob("*.h")))
IS_X86 = sysconfig.get_platform().endswith("x86_64")

# -march comes after the user's CFLAGS and so cancels a -march=native there.
BASELINE = ["-march=x86-64"] if IS_X86 else []
SSE4 = [*BASELINE, "-msse4.2"]
AVX2 = [*SSE4, "-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_VARIANTS = {"avx512": (16, AVX512), "avx2": (8, AVX2), "sse4": (4, SSE4)}
VARIANTS = {**(X86_VARIANTS if IS_X86 else {}), "scalar": (4, BASELINE)}

# -O3 makes copies of the pooling loops, which grow by a fifth and run no faster.
OPTIMIZE = ["-O2", "-ftree-vectorize"]
# Contraction or fast-math would change the quantisers' bytes; LTO would mix the ISAs.
COMMON = [
    *("-Wall", "-Wextra", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-fast-math", "-fno-lto"),
]
# Instrumented code takes many minutes to compile at full optimisation.
IS_SANITIZED = "-fsanitize" in os.environ.get("CFLAGS", "")
COMMON += ["-O1", "-g1"] if IS_SANITIZED else ["-g0"]
# From Skylake to Cascade Lake, a loop with a jump across 32 bytes runs up to a third slower.
# GCC and Clang spell the cure differently, and old assemblers lack it.
ALIGN_JUMPS = ["-Wa,-mbranches-within-32B-boundaries", "-mbranches-within-32B-boundaries"]


class BuildVariants(build_ext):
    """Extension has no per-file flags, so the variants reach the runtime as extra objects."""

    def accepts(self, flag: str) -> bool:
        compiler = self.compiler.compiler_so  # type: ignore[attr-defined]
        command = [*compiler, flag, "-c", "-xc", os.devnull, "-o", os.devnull]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def compile_variant(self, isa: str) -> str:
        lanes, flags = VARIANTS[isa]
        if lanes > 4:
            flags = [*flags, *filter(self.accepts, ALIGN_JUMPS)]
        macros = [
            ("PE_ISA", f'"{isa}"'),
            ("PE_TABLE", f"pe_{isa}"),
            ("PE_LANES", str(lanes)),
            ("PE_VEC_HEADER", f'"vec_{isa}.h"'),
        ]
        (built,) = self.compiler.compile(
            [str(SOURCES / "variant.c")],
            output_dir=os.path.join(self.build_temp, isa),
            macros=[*macros],
            extra_postargs=[*OPTIMIZE, *COMMON, *flags],
        )
        return built

    def build_extension(self, ext: Extension) -> None:
        if ext.name.endswith(".runtime"):
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                ext.extra_objects = list(threads.map(self.compile_variant, VARIANTS))
        super().build_extension(ext)


def extension(module: Path) -> Extension:
    c_files = ["cpu.c", "pool.c"] if module.stem == "runtime" else []
    return Extension(
        ".".join(module.with_suffix("").parts),
        [str(module), *(str(SOURCES / file) for file in c_files)],
        depends=[*HEADERS, str(SOURCES / "variant.c")],
        include_dirs=[str(SOURCES), np.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION"),
            *([("PE_X86_VARIANTS", "1")] if IS_X86 else []),
        ],
        libraries=["m"],
        # Cython's generated type objects leave out the fields that are new in each Python.
        extra_compile_args=[
            "-O2",
            "-pthread",
            *COMMON,
            *BASELINE,
            "-Wno-missing-field-initializers",
        ],
        extra_link_args=["-pthread"],
    )


setup(
    cmdclass={"build_ext": BuildVariants},
    ext_modules=cythonize(
        [extension(module) for module in sorted(Path("pyembed").rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={"binding": False, "auto_pickle": False, "cdivision": True},
    ),
)
