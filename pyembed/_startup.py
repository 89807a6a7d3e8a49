"""Applies the PYEMBED_* variables, which happens before the command's own code can run."""

import os
import sys

try:
    from ._runtime import dispatch, threads, tuning  # noqa: F401
except ImportError as error:
    program = os.path.basename("".join(sys.orig_argv[-len(sys.argv) :][:1]))  # a script or a module
    if str(error).startswith("PYEMBED_") and program in ("pyembed", "-mpyembed"):
        sys.exit(f"Error: {error}")
    raise
