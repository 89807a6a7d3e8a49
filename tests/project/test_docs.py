"""The snippets of each page run in order, as one program, and so do the docstrings' examples."""

import doctest
import functools
import re
import runpy
import shlex
import sys

import numpy as np
import pytest
from helpers import ROOT, run, run_python, snippets

import pyembed as pe

pytestmark = pytest.mark.slow

REFERENCE = ROOT / "docs/reference.md"
PAGES = [
    str(path.relative_to(ROOT))
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if path != REFERENCE
]
LOOPBACK = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
    "GLOO_SOCKET_IFNAME": "lo",
}
# What a page may take for granted once it imports a front end.
SETTINGS = {
    "pyembed.spark": """
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
""",
    "distributed": """
import os, torch.distributed
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
""",
}


def commands_that_make_its_files(page, code):
    lines = re.findall(r"^pyembed quantize .*", (ROOT / page).read_text(), re.M)
    commands = (shlex.split(line, comments=True) for line in lines)
    return [command for command in commands if f'"{command[3]}"' in code]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_snippets_run(page, tmp_path):
    code = "\n".join(snippets(page))
    table = pe.quantize(np.arange(6400.0).reshape(100, 64), "int8")
    pe.save(tmp_path / "tables.safetensors", {"user": table, "item": table})
    for command in commands_that_make_its_files(page, code):
        run(sys.executable, "-m", *command, cwd=tmp_path)
    settings = [setting for module, setting in SETTINGS.items() if module in code]
    program = "\n".join([*settings, code, "print('the last snippet ended')"])
    done = run_python(program, cwd=tmp_path, timeout=300, **LOOPBACK)
    assert "Traceback" not in done.stderr
    printed = iter(done.stdout.splitlines())
    for line in [*re.findall(r"  # prints (.*)", code), "the last snippet ended"]:
        assert line in printed, done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_is_fenced_in_a_way_that_escapes_the_test(page):
    fences = re.findall(r"(?:```|~~~) *py", (ROOT / page).read_text(), re.I)
    assert len(fences) == len(snippets(page))


def test_the_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "tools/reference_page.py"))["page"]()
    assert REFERENCE.read_text() == written, "run tools/reference_page.py"


def test_the_examples_in_the_reference_are_right(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(functools.partial(pe.set_num_threads, pe.get_num_threads()))
    examples = re.findall(r"^```pycon\n(.*?)^```", REFERENCE.read_text(), re.M | re.S)
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner(verbose=False)
    for example in examples:
        runner.run(parser.get_doctest(example, {"np": np, "pe": pe}, "example", None, None))
    assert examples and not runner.failures
