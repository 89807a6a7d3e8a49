"""Race two trees that are built in place, on this tree's workloads, and fail if NEW is slower.

Each tree runs in a process of its own, and the two take turns on one core. A case that looks slower
is raced again in fresh processes, since where its memory lands can move a time by a tenth.
"""

import itertools
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

_ATTEMPTS = 3
# In a tree's process: the case in hand. Nothing may import pyembed before `_enter`.
_current: dict[str, Any] = {}


def _enter(tree: Path) -> None:
    sys.path.insert(0, str(tree))
    _current["cores"] = sorted(os.sched_getaffinity(0))


def _case_names(tag: str) -> list[str]:
    from racing import CASES

    return [case.name for case in CASES if tag in (case.tag, "all")]


def _prepare(name: str, isa: str) -> str:
    """Returns the error if the tree lacks what the case calls."""
    from racing import CASES, Contender, keep_freed_memory

    import pyembed as pe

    (case,) = (case for case in CASES if case.name == name)
    keep_freed_memory()
    pe.set_num_threads(case.threads)
    os.sched_setaffinity(0, _current["cores"][-case.threads :])
    try:
        job = case.job()
        _current["contender"] = Contender(job.ours, job.our_input, isa)
        _current["inputs"] = itertools.cycle(job.inputs)
        _sample()  # finds how many calls fill a sample
    except (AttributeError, TypeError, ValueError) as error:
        return repr(error)
    return ""


def _sample() -> float:
    _current["contender"].sample(_current["inputs"])
    return float(_current["contender"].seconds[-1])


def _start(tree: Path) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (tree,))


def _race(trees: Sequence[Path], names: list[str], isa: str, rounds: int) -> Iterator[str]:
    """Prints a line for each case, and yields those in which the second tree is a tenth slower."""
    with ExitStack() as stack:
        sides = [stack.enter_context(_start(tree)) for tree in trees]
        for name in names:
            prepared = [side.submit(_prepare, name, isa) for side in sides]
            old_error, new_error = (future.result() for future in prepared)
            if new_error:
                raise click.ClickException(f"{trees[1]} cannot run {name}: {new_error}")
            if old_error:
                click.echo(f"{name:84} OLD cannot run it: {old_error}")
                continue
            times = [[side.submit(_sample).result() for side in sides] for _ in range(rounds)]
            old, new = (statistics.median(column) * 1e6 for column in zip(*times, strict=True))
            ratio = statistics.median(after / before for before, after in times)
            click.echo(
                f"{name:84}{old:10.1f} ->{new:10.1f} us{ratio:6.2f}{' SLOWER' * (ratio > 1.1)}"
            )
            if ratio > 1.1:
                yield name


def _built_tree(context: click.Context, parameter: click.Parameter, tree: Path) -> Path:
    if not any(tree.glob("pyembed/_kernels/*.so")):
        raise click.BadParameter(f"{tree} has no build: run `python setup.py build_ext --inplace`")
    return tree


_TREE = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("old", type=_TREE, callback=_built_tree)
@click.argument("new", type=_TREE, callback=_built_tree, default=".")
@click.option("--tag-filter", type=click.Choice(["short", "long", "all"]), default="short")
@click.option("--match", default="", help="Only cases whose names match this regular expression.")
@click.option("--isa", default="", help="By default, the best.")
@click.option("--rounds", type=click.IntRange(1), default=15)
def main(old: Path, new: Path, tag_filter: str, match: str, isa: str, rounds: int) -> None:
    with _start(new) as side:
        names = [n for n in side.submit(_case_names, tag_filter).result() if re.search(match, n)]
    if not names:
        raise click.UsageError("no case matches; try --tag-filter all")
    for attempt in range(1, _ATTEMPTS + 1):
        click.echo(f"Race {attempt}: OLD -> NEW, and the median ratio of their times")
        names = list(_race([old, new], names, isa, rounds))
        if not names:
            return
    raise click.ClickException(f"over 10% slower in all {_ATTEMPTS} races: {' '.join(names)}")


if __name__ == "__main__":
    main()
