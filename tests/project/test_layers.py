"""A file includes or imports only what lies in its own layer or below it."""

import graphlib
import re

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
