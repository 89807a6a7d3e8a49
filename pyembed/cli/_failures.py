"""How a command ends early: with one line, and having cleaned up."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from .._files.paths import escaped
from .._interchange.base import ChoiceNeeded


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return escaped(f"{error.filename}: {error.strerror}")
    choices = error.choices if isinstance(error, ChoiceNeeded) else []
    return "\n  ".join(map(escaped, [str(error) or "out of memory", *choices]))


@contextmanager
def failing_in_one_line() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # other libraries' are for programmers
            yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError, MemoryError) as error:
        raise click.ClickException(_describe(error)) from None


@contextmanager
def unwinding_at_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP raise, as SIGINT does. One that is ignored, as by nohup, stays so."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, signal.SIGHUP:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, lambda number, _: sys.exit(128 + number))
                    restore.callback(signal.signal, number, signal.SIG_DFL)
        yield
