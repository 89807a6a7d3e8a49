"""Build tests/native/checkkernels.c and run it with these arguments, which that file describes.

With --isa, only that ISA and portable C are compiled. CC and CFLAGS are honoured.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kernel_build import Compiler, Unit, build


def link(compiler: Compiler, program: Path, isas: Sequence[str] | None = None) -> Path:
    command = [*compiler.command, *compiler.baseline_flags]
    checks = [Unit(source, command) for source in sorted(Path("tests/native").glob("*.c"))]
    units = compiler.units(isas)
    if isas and isas[0] != "scalar":  # it is only the reference, so its speed does not matter
        units = [
            unit._replace(command=[*unit.command, "-O0", "-Dalways_inline="])
            if "-DPE_ISA=scalar" in unit.command
            else unit
            for unit in units
        ]
    objects = build([*units, *checks])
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
