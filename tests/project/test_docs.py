"""The Python snippets of each page run in order, as one program."""

import re
import runpy
import shlex
import sys

import numpy as np
import pytest
from helpers import ROOT, run, run_python, snippets

import pyembed as pe

pytestmark = pytest.mark.slow

PAGES = [
    str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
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
    "pyembed.distributed": """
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
    assert code.strip()
    table = pe.quantize(np.arange(6400.0).reshape(100, 64), "int8")
    pe.save(tmp_path / "tables.safetensors", {"user": table, "item": table})
    for command in commands_that_make_its_files(page, code):
        run(sys.executable, "-m", *command, cwd=tmp_path)
    settings = [setting for module, setting in SETTINGS.items() if module in code]
    program = "\n".join([*settings, code, "print('the last snippet ended')"])
    done = run_python(program, cwd=tmp_path, timeout=300, **LOOPBACK)
    assert "the last snippet ended" in done.stdout
    assert "Traceback" not in done.stderr


def test_the_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "tools/reference_page.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == written, "run tools/reference_page.py"


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_is_fenced_in_a_way_that_escapes_the_test(page):
    fences = re.findall(r"(?:```|~~~) *py", (ROOT / page).read_text(), re.I)
    assert len(fences) == len(snippets(page))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", (ROOT / page).read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
