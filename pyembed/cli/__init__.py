"""The `pyembed` command."""

import io
import sys
from typing import Any

import click

from .. import __version__, show_runtime
from ._bench import bench
from ._export import export
from ._failures import failing_in_one_line
from ._inspect import inspect
from ._neighbors import neighbors
from ._quantize import quantize
from ._tune import tune


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not exist in its encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        with failing_in_one_line():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Fast embedding lookups on the CPU."""


@main.command()
def info() -> None:
    """Show versions, the processor, the ISAs and the thread count."""
    show_runtime()


for _command in (bench, export, inspect, neighbors, quantize, tune):
    main.add_command(_command)
