"""Write docs/reference.md: every public name, with its signature and the start of its docstring.

It needs the torch and spark extras. A slow test fails if the page is out of date.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs/reference.md"
MODULES = ("pyembed", "pyembed.torch", "pyembed.spark", "pyembed.distributed")
INTRODUCTION = """# Reference

Every public name. `help()` has more on each, and the [manual](../README.md#manual) explains them.
`pyembed COMMAND --help` lists a command's options. `tools/reference_page.py` writes this page.

| Commands | Environment variables |
|---|---|
| [`quantize`, `export`, `neighbors`](importing.md), [`inspect`](files.md#damage), [`info`, `bench`, `tune`](runtime.md) | [`PYEMBED_ISA`, `PYEMBED_TUNING`, `PYEMBED_NUM_THREADS`](runtime.md) |
"""  # noqa: E501


def _entry(name: str, function: Any, documented: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    summary = " ".join((inspect.getdoc(documented) or "").split("\n\n")[0].split())
    lines = textwrap.wrap(call, 100, subsequent_indent=" " * (len(name) + 1))
    comment = textwrap.wrap(
        summary.replace("`", ""), 100, initial_indent="    ", subsequent_indent="    "
    )
    return "\n".join([*lines, *comment])


def _members(name: str, kind: type) -> Iterator[str]:
    """Its own, and those of private bases. A public base has an entry of its own."""
    public_bases = [base for base in kind.__mro__[1:] if not re.search(r"\._", base.__module__)]
    attributes = []
    for member in sorted(set(dir(kind)).difference(*map(dir, public_bases)) | {"__call__"}):
        found = inspect.getattr_static(kind, member, None)
        if member == "__call__" and member in vars(kind):
            yield _entry(f"{name}.__call__", found, found)
        elif isinstance(found, property) and not member.startswith("_"):
            attributes.append(f".{member}")
        elif callable(getattr(kind, member, None)) and not member.startswith("_"):
            yield _entry(f"{name}.{member}", getattr(kind, member), getattr(kind, member))
    if "forward" in dir(kind):
        yield _entry(f"{name}.forward", getattr(kind, "forward"), None)  # noqa: B009
    if attributes:
        yield textwrap.fill(f"{name}{', '.join(attributes)}", 100, subsequent_indent="    ")


def _section(module_name: str) -> str:
    module, entries = importlib.import_module(module_name), []
    for name in module.__all__:
        value = getattr(module, name)
        entries.append(_entry(name, value, value) if callable(value) else name)
        if isinstance(value, type):
            entries += _members(name, value)
    return f"## `{module_name}`\n\n```text\n" + "\n\n".join(entries) + "\n```\n"


def page() -> str:
    return "\n".join([INTRODUCTION, *map(_section, MODULES)])


if __name__ == "__main__":
    PAGE.write_text(page())
