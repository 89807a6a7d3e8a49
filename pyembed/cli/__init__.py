"""The `pyembed` command."""

from typing import Any

import click

from .. import __version__, show_runtime
from ._bench import bench
from ._inspect import inspect
from ._quantize import quantize


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Bad input gets a line, not a traceback."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or "out of memory") from None


@click.group(cls=_Commands, context_settings={"show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Fast embedding lookups on the CPU."""


@main.command()
def info() -> None:
    """Show versions, the processor, the ISAs and the thread count."""
    show_runtime()


for _command in (bench, inspect, quantize):
    main.add_command(_command)
