"""Build a Cython extension from each .pyx file, and link every ISA's kernels into one of them."""

import multiprocessing
import os
import re
import sys
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, "tools")
from kernel_build import SOURCES, build_for_extension, extension_flags

FLAGS = extension_flags()


def included_headers(source: Path) -> set[Path]:
    """Those of our own that a C file includes, directly or not."""
    names = re.findall(r'^\s*#include "(.+\.h)"', source.read_text("utf-8"), re.MULTILINE)
    headers = {SOURCES / name for name in names if (SOURCES / name).exists()}
    return headers.union(*map(included_headers, headers))


class BuildWithKernels(build_ext):
    """Extension has no per-file flags, so the kernels reach the runtime as extra objects."""

    def build_extensions(self) -> None:
        kernels = build_for_extension()
        for ext in self.extensions:
            ext.extra_objects = kernels if ext.name == "pyembed._kernels.runtime" else []
            ext.depends = [*map(str, included_headers(Path(ext.sources[0]))), *ext.extra_objects]
        self.parallel = os.cpu_count()
        super().build_extensions()


def extension(module: Path) -> Extension:
    return Extension(
        ".".join(module.with_suffix("").parts),
        [str(module)],
        include_dirs=[np.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION")],
        libraries=["m"],
        # Cython's generated type objects leave out the fields that are new in each Python.
        extra_compile_args=[*FLAGS, "-Wno-missing-field-initializers"],
        extra_link_args=["-pthread"],
    )


setup(
    cmdclass={"build_ext": BuildWithKernels},
    ext_modules=cythonize(
        [extension(module) for module in sorted(Path("pyembed").rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={"binding": False, "auto_pickle": False, "cdivision": True},
        # Only forked workers are sure to start under a build front end.
        nthreads=os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0,
    ),
)
