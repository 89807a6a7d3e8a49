"""Write docs/reference.md from the signatures and docstrings of the public names.

It needs the torch and spark extras. A slow test fails if the page is out of date.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from pyembed.cli import main

PAGE = Path(__file__).parent.parent / "docs/reference.md"
MODULES = ("pyembed", "pyembed.torch", "pyembed.spark", "pyembed.distributed")
JOBS = {
    "Hold vectors": "Collection quantize Table LiveTable Vocabulary",
    "Look up": "embedding embedding_bag TableBatch",
    "Search": "top_k score within Index NO_ROW",
    "Train and rank": "Optimizer embedding_bag_backward interact interact_backward",
    "Save and exchange": "save load read_metadata read export",
    "PyTorch": "torch.convert torch.restore torch.tables torch.Embedding torch.EmbeddingBag "
    "torch.Optimizer",
    "Scale out": "spark.with_embedding spark.with_top_k distributed.ShardedTableBatch "
    "distributed.top_k",
    "Control the runtime": "set_num_threads get_num_threads use_isa get_isa available_isas "
    "show_runtime",
    "Rearrange arrays": "reorder_requests reorder_batched_ad_lengths reorder_batched_ad_indices "
    "cat_reorder_batched_ad_indices reorder_batched_sequence_embeddings lengths_to_offsets "
    "permute_features jagged_to_padded padded_to_jagged gather index_select",
}
# Constants have no docstrings.
CONSTANTS = {
    "NO_ROW": "It fills a search's result when too few rows are left. It is the least int64, which "
    "no array takes as an index."
}
INTRODUCTION = """<!-- tools/reference_page.py writes this page. Edit the docstrings instead. -->
<!-- fmt:off -->
# Reference

This page has the same text as `help()`. Its examples follow `import numpy as np` and
`import pyembed as pe`. [Inputs](inputs.md) lists the forms that ids and arrays may take, and
[Guarantees](guarantees.md) has the rules for errors and threads that all functions share.
"""


def public() -> dict[str, Any]:
    """Every public function, class and constant, by its path below `pyembed`."""
    return {
        f"{module.__name__}.{name}".removeprefix("pyembed."): getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
        if not name.startswith("_")
    }


def members(kind: type) -> dict[str, Any]:
    """A class's public methods and properties, less those that a public base already has."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if base is not kind and "._" not in base.__module__:
            break
        for name in vars(base):
            if name == "__call__" or not name.startswith("_"):
                found.setdefault(name, getattr(kind, name))
    is_module = hasattr(kind, "forward")  # most of whose members are torch's
    return {
        name: member
        for name, member in found.items()
        if isinstance(member, property) or callable(member)
        if name == "forward" or member.__doc__ or not is_module
    }


def _signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    call = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 80, subsequent_indent="    ")
    return f"```python\n{call}\n```"


def _markdown(documented: Any) -> Iterator[str]:
    """The paragraphs of a docstring in Google's style."""
    for paragraph in filter(None, inspect.cleandoc(documented.__doc__ or "").split("\n\n")):
        title, _, body = paragraph.partition(":\n")
        body = textwrap.dedent(body)
        if title in ("Args", "Raises"):
            entries = (entry.split(": ", 1) for entry in re.split(r"\n(?! )", body))
            yield "**Arguments**" if title == "Args" else "**Raises**"
            yield "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in entries)
        elif title == "Returns":
            yield f"**Returns:** {body}"
        elif title == "Example":
            yield f"```pycon\n{body}\n```"
        else:
            yield paragraph


def _title(name: str) -> str:
    return f"pyembed.{name}" if "." in name else name


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{_title(name)}`"
    if not callable(value):
        yield CONSTANTS[name]
        return
    short = name.rpartition(".")[2]
    # A class without arguments is made by a function, and not called.
    if not isinstance(value, type) or inspect.signature(value).parameters:
        yield _signature(short, value)
    yield from _markdown(value)
    found = members(value) if isinstance(value, type) else {}
    if properties := {key: each for key, each in found.items() if isinstance(each, property)}:
        yield "**Attributes**"
        yield "\n".join(
            f"- `{key}`: {' '.join((inspect.getdoc(each) or '').split())}".removesuffix(": ")
            for key, each in properties.items()
        )
    for key, method in found.items():
        if key not in properties and (method.__doc__ or key == "forward"):
            yield f"#### `{short}.{key}`"
            yield _signature(key, method)
            yield from _markdown(method)


def _option(option: click.Option, context: click.Context) -> str:
    """Without its range, which `--help` may take from the machine."""
    usage, _ = option.get_help_record(context) or ("", "")
    default = option.get_help_extra(context).get("default")
    notes = " ".join(filter(None, [option.help, default and f"The default is {default}."]))
    return f"- `{usage.removesuffix(' RANGE')}`: {notes}".removesuffix(": ")


def _commands() -> Iterator[str]:
    yield "## Commands"
    root = click.Context(main, info_name="pyembed", **main.context_settings)
    for name, command in sorted(main.commands.items()):
        context = click.Context(command, root, name)
        yield f"### `pyembed {name}`"
        yield f"```text\n{command.get_usage(context).removeprefix('Usage: ')}\n```"
        yield inspect.cleandoc(command.help or "")
        if options := [each for each in command.params if isinstance(each, click.Option)]:
            yield "\n".join(_option(option, context) for option in options)


def _link(title: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    return f"[{title}](#{anchor})"


def page() -> str:
    values, jobs = public(), {job: names.split() for job, names in JOBS.items()}
    if unplaced := set(values).difference(*jobs.values()):
        raise ValueError(f"give {sorted(unplaced)} a place in JOBS")
    overview = ["| Job | Names |", "|---|---|"]
    body = []
    for job, names in jobs.items():
        links = (_link(f"`{_title(name)}`") for name in names)
        overview.append(f"| {_link(job)} | {', '.join(links)} |")
        body += [f"## {job}", *(part for name in names for part in _entry(name, values[name]))]
    links = (_link(f"`pyembed {name}`") for name in sorted(main.commands))
    overview.append(f"| {_link('Commands')} | {', '.join(links)} |")
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(overview), *body, *_commands()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
