"""Race two trees that are built in place, on this tree's workloads, and fail if NEW is slower.

Each tree runs in a process of its own, and the two take turns on one core. A case that looks slower
is raced again in fresh processes, since where its memory lands can move a time by a tenth.
"""

import functools
import importlib.util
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
_Name = tuple[str, str]  # of a case's module, and its own


def _load_the_timing_loop() -> Any:
    """This tree's, for every process: an older tree may have another, or none."""
    name, path = "pyembed.cli._timing", Path(__file__).parent.parent / "pyembed/cli/_timing.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


_timing = _load_the_timing_loop()


def _enter(tree: Path) -> None:
    sys.path.insert(0, str(tree))
    _current["cores"] = sorted(os.sched_getaffinity(0))


def _case_names(tag: str) -> list[_Name]:
    from racing import all_cases

    return [(case.module, case.name) for case in all_cases() if tag in (case.tag, "all")]


def _prepare(module: str, name: str, isa: str) -> str:
    """Returns the error if the tree cannot run the case, or cannot even import its module."""
    from racing import Contender, cases_of, keep_freed_memory

    import pyembed as pe

    keep_freed_memory()
    try:
        (case,) = (case for case in cases_of(module) if case.name == name)
        pe.set_num_threads(case.threads)
        os.sched_setaffinity(0, _current["cores"][-case.threads :])
        job = case.job()
        _current.update(cleanup=job.cleanup, inputs=itertools.cycle(job.inputs))
        _current["contender"] = Contender(job.ours, job.our_input, isa)
        _current["contender"].result(job.inputs[0])
        _sample()
    except Exception as error:
        return repr(error)
    return ""


def _sample() -> float:
    return float(_current["contender"].sample(_current["inputs"]))


def _finish() -> None:
    if cleanup := _current.pop("cleanup", None):
        cleanup()


def _sample_in(side: ProcessPoolExecutor) -> float:
    return side.submit(_sample).result()


def _start(tree: Path) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter, (tree,))


def _race(trees: Sequence[Path], names: list[_Name], isa: str, rounds: int) -> Iterator[_Name]:
    """Prints a line for each case, and yields those in which the second tree is a tenth slower."""
    with ExitStack() as stack:
        sides = [stack.enter_context(_start(tree)) for tree in trees]
        samplers = [functools.partial(_sample_in, side) for side in sides]
        for module, name in names:
            prepared = [side.submit(_prepare, module, name, isa) for side in sides]
            old_error, new_error = (future.result() for future in prepared)
            times = [] if old_error or new_error else _timing.take_turns(samplers, rounds)
            for side in sides:
                side.submit(_finish).result()
            if new_error:
                raise click.ClickException(f"{trees[1]} cannot run {name}: {new_error}")
            if old_error:
                click.echo(f"{name:84} OLD cannot run it: {old_error}")
                continue
            old, new = (statistics.median(column) * 1e6 for column in zip(*times, strict=True))
            ratio = statistics.median(after / before for before, after in times)
            click.echo(
                f"{name:84}{old:10.1f} ->{new:10.1f} us{ratio:6.2f}{' SLOWER' * (ratio > 1.1)}"
            )
            if ratio > 1.1:
                yield module, name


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
        names = [n for n in side.submit(_case_names, tag_filter).result() if re.search(match, n[1])]
    if not names:
        raise click.UsageError("no case matches; try --tag-filter all")
    for attempt in range(1, _ATTEMPTS + 1):
        click.echo(f"Race {attempt}: OLD -> NEW, and the median ratio of their times")
        names = list(_race([old, new], names, isa, rounds))
        if not names:
            return
    slower = " ".join(name for _, name in names)
    raise click.ClickException(f"over 10% slower in all {_ATTEMPTS} races: {slower}")


if __name__ == "__main__":
    main()
