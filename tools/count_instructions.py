"""Count the instructions that pooling executes for each row, on Arm and on x86-64, under qemu.

It needs qemu-user and an aarch64 cross compiler, on an x86-64 machine.
"""

import os
import subprocess
from pathlib import Path

from checkkernels import link
from kernel_build import Compiler

WORK = ["dim=64", "rows=20", "bags=16", "length=32"]
FORMATS = ["fp32", "fp16", "int8", "int4", "int2"]
VARIANTS = {"aarch64": ["neon", "scalar"], "x86_64": ["sse4"]}


def instructions_per_row(architecture: str, program: Path, isa: str, format: str) -> float:
    """The difference between two runs, which leaves out all that comes before the kernel."""
    tracing = [f"qemu-{architecture}", "-singlestep", "-d", "exec,nochain"]
    bench = [str(program), "--isa", isa, "--bench", "pooling", f"format={format}", *WORK]
    without, repeated = (
        subprocess.run([*tracing, *bench, f"repeats={count}"], capture_output=True, check=True)
        for count in (0, 1)
    )
    rows = int(repeated.stdout.split()[-2])
    return (repeated.stderr.count(b"\n") - without.stderr.count(b"\n")) / rows


def main() -> None:
    os.chdir(Path(__file__).parent.parent)
    print("| Instructions a row |", " | ".join(FORMATS), "|")
    for architecture, isas in VARIANTS.items():
        command = ["aarch64-linux-gnu-gcc", "-static", "-Werror"] if isas[0] == "neon" else []
        program = link(Compiler(command), Path(f"build/checkkernels-{architecture}"))
        for isa in isas:
            counts = (instructions_per_row(architecture, program, isa, each) for each in FORMATS)
            print(f"| {isa}, {architecture} |", " | ".join(f"{n:.0f}" for n in counts), "|")


if __name__ == "__main__":
    main()
