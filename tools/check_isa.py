"""Prove from the disassembly that no code uses instructions above its own variant's.

Checks the installed extensions, or the files given. They must not be stripped.
"""

import platform
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

LEVELS = ["scalar", "sse4", "avx2", "avx512"]
_PREFIXES = re.compile(r"^((66|67|f0|f2|f3|2e|3e|26|36|64|65|4[0-9a-f]) )*")
_OLDER_THAN_SSSE3 = re.compile(r"popcnt|lddqu|movddup|movs[hl]dup|h(add|sub)p|addsubp|fisttp")


def level_of(encoding: str, instruction: str) -> str:
    opcode = _PREFIXES.sub("", encoding)
    if opcode.startswith("62") or "%k" in instruction:
        return "avx512"
    if opcode.startswith(("c4", "c5")) or instruction.startswith("lzcnt"):
        return "avx2"
    if opcode.startswith(("0f 38", "0f 3a")) or _OLDER_THAN_SSSE3.match(instruction):
        return "sse4"
    return "scalar"


def _output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def variant_functions(library: Path) -> dict[int, str]:
    """The symbol table lists each source file's static functions together. The others, which
    PE_VARIANT names, carry their ISA."""
    symbols = _output_of("readelf", "-sW", library)
    named = rf"^ *\d+: ([0-9a-f]+) +\S+ FUNC .* pe_({'|'.join(LEVELS)})_\w+$"
    owners = {int(address, 16): isa for address, isa in re.findall(named, symbols, re.M)}
    for file in re.split(r"^.* FILE .*$", symbols, flags=re.M):
        if marker := re.search(r" variant_(\w+)$", file, re.M):
            for address in re.findall(r"^ *\d+: ([0-9a-f]+) +\S+ FUNC +LOCAL", file, re.M):
                owners[int(address, 16)] = marker[1]
    return owners


def instructions(library: Path) -> Iterator[tuple[str, str, str, str]]:
    """Each one's owner, function, level and text."""
    owners, owner, function = variant_functions(library), "baseline", ""
    for line in _output_of("objdump", "-d", "--insn-width=15", library).splitlines():
        if start := re.fullmatch(r"([0-9a-f]+) <(.*)>:", line):
            owner, function = owners.get(int(start[1], 16), "baseline"), start[2]
        elif len(fields := line.split("\t")) == 3:
            yield owner, function, level_of(*fields[1:]), fields[2]


def main(libraries: list[Path]) -> int:
    if platform.machine() != "x86_64":
        print(f"skipped: every variant runs on every {platform.machine()} processor")
        return 0
    if not libraries:
        import pyembed

        libraries = sorted(Path(pyembed.__file__).parent.glob("_kernels/*.so"))
    counts: Counter[tuple[str, str]] = Counter()
    faults = {}
    for library in libraries:
        for owner, function, level, text in instructions(library):
            counts[owner, level] += 1
            if LEVELS.index(level) > (LEVELS.index(owner) if owner in LEVELS else 0):
                faults[f"{library.name}: {function} ({owner})"] = f"holds {level} code: {text}"
    for isa in LEVELS:
        if not counts[isa, isa]:
            faults[isa] = "has none of its own instructions; is the library stripped?"
    for owner in ["baseline", *LEVELS]:
        print(f"{owner:9}", *(f"{level}: {counts[owner, level]:<7}" for level in LEVELS))
    for place, fault in faults.items():
        print(place, fault)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main([Path(name) for name in sys.argv[1:]]))
