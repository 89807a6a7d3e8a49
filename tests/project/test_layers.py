"""A file includes or imports only what lies in its own layer or below it."""

import graphlib
import re
from importlib.util import resolve_name

from helpers import ROOT

SOURCES = ROOT / "pyembed/_kernels/src"
NATIVE_LAYERS = ["runtime", "simd", "formats", "lookup"]  # the families come above these
PYTHON_LAYERS = [
    "_kernels",
    "_runtime",
    "_inputs",
    "_table",
    "_store",
    "_ops",
    "_batched",
    "_training",
    "_index",
    "_files",
    "_interchange",
]


def includes():
    return {
        str(file.relative_to(SOURCES)): re.findall(r'^#include "(.+)"', file.read_text(), re.M)
        for file in SOURCES.glob("*/*.[ch]")
    }


def allowed_in(folder, layers):
    return {folder, *(layers[: layers.index(folder)] if folder in layers else layers)}


def test_includes_run_one_way():
    graph = includes()
    for file, headers in graph.items():
        used = {header.split("/")[0] for header in headers}
        assert used <= allowed_in(file.split("/")[0], NATIVE_LAYERS), file
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_intrinsics_are_in_the_isa_headers_alone():
    for file in SOURCES.glob("*/*.[ch]"):
        if file.parent.name != "simd":
            assert not re.search(r"\b_mm\d*_|\bv\w+q_[fus]\d+\(", file.read_text()), file


def test_imports_run_one_way():
    for layer in PYTHON_LAYERS:
        for file in (ROOT / "pyembed" / layer).rglob("*.p[yx]*"):
            if file.suffix == ".pyc":
                continue
            dots = len(file.relative_to(ROOT / "pyembed").parts)
            used = set(re.findall(rf"^\s*from \.{{{dots}}}(\w+)", file.read_text(), re.M))
            assert used - {"_version", "_public"} <= allowed_in(layer, PYTHON_LAYERS), file


def python_imports():
    """Wherever they stand: in functions, under TYPE_CHECKING, in stubs and as cimports."""
    files = [
        f for f in (ROOT / "pyembed").rglob("*") if f.suffix in (".py", ".pyx", ".pxd", ".pyi")
    ]
    names = {file: ".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files}
    graph = {name.removesuffix(".__init__"): set() for name in names.values()}
    statement = (
        r"^\s*from (\.[\w.]*|pyembed[\w.]*) c?import (\([^)]*|.*)|^\s*import (pyembed[\w.]*)"
    )
    for file, name in names.items():
        package, own = name.rpartition(".")[0], name.removesuffix(".__init__")
        for source, members, whole in re.findall(statement, file.read_text(), re.M):
            module = resolve_name(source or whole, package)
            for member in members.partition("#")[0].strip("(").split(","):
                if member.strip() or whole:
                    inner = ".".join([module, *member.split()[:1]])
                    graph[own] |= {inner if inner in graph else module} - {own}
    return graph


def test_there_is_no_circle_of_imports():
    graph = python_imports()
    assert "pyembed._files.table_file" in graph["pyembed._stored"]  # which is inside a function
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)
