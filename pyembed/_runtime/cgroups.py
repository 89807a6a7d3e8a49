"""Finds the control groups, v1 or v2, through which a container limits this process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT, PROCESS = Path("/sys/fs/cgroup"), Path("/proc/self")


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _hierarchies(
    root: Path, process: Path, controller: str, is_v1: bool
) -> Iterator[tuple[Path, str]]:
    """Where control groups with a controller are mounted, and which group is at the top."""
    for line in _lines(process / "mountinfo"):
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        has_it = source[0] == "cgroup" and controller in source[-1].split(",")
        if has_it if is_v1 else source[0] == "cgroup2":
            top, folder = (
                re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), f) for f in mount[3:5]
            )
            yield Path(folder), top
    # Sandboxes show the files without listing a mount. A folder names its controllers in any order.
    usual = (
        [path for path in root.glob("*") if controller in path.name.split(",")] if is_v1 else [root]
    )
    yield from ((folder, "/") for folder in usual)


def read_limits(
    controller: str, v1_files: list[str], v2_file: str, root: Path, process: Path
) -> list[list[int]]:
    """The numbers in these files, for each of our groups and their parents that sets a limit."""
    limits = []
    for line in _lines(process / "cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        own, files = PurePosixPath(name), v1_files if controllers else [v2_file]
        with suppress(OSError):
            for mount, top in dict.fromkeys(
                _hierarchies(root, process, controller, bool(controllers))
            ):
                for group in own, *own.parents:
                    with suppress(OSError, ValueError):  # no such level, or "max"
                        folder = mount / group.relative_to(top)
                        text = " ".join((folder / file).read_text() for file in files)
                        limits.append([int(word) for word in text.split()])
    return [each for each in limits if len(each) == len(v1_files) and min(each) > 0]
