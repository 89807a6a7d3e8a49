"""Build tests/native/checkkernels.c and run it with these arguments, which that file describes.

With --isa, only that ISA and portable C are compiled. CC and CFLAGS are honoured.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from kernel_build import Compiler, Unit, build


def link(compiler: Compiler, program: Path, isas: Collection[str] | None = None) -> Path:
    command = [*compiler.command, *compiler.baseline_flags]
    checks = [Unit(source, command) for source in sorted(Path("tests/native").glob("*.c"))]
    objects = build([*compiler.units(isas), *checks])
    subprocess.run([*command, *objects, "-lm", "-o", program], check=True)
    return program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--isa")
    parser.add_argument("--output", type=Path, help="only build the program, and put it here")
    options, _ = parser.parse_known_args()
    output = options.output.resolve() if options.output else None
    os.chdir(Path(__file__).parent.parent)
    isas = [options.isa, "scalar"] if options.isa else None
    program = link(Compiler(), output or Path("build/checkkernels"), isas)
    return 0 if output else subprocess.call([program, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
