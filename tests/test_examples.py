import sys

from helpers import ROOT, run, run_python, snippets


def test_the_readmes_snippets_run(tmp_path):
    code = [snippet for snippet in snippets("README.md") if "torch" not in snippet]
    assert code
    assert run_python("\n".join(code), cwd=tmp_path).stdout


def test_the_recommender_ranks_every_candidate():
    lines = run(sys.executable, ROOT / "examples/recommend.py").stdout.splitlines()
    assert [line.count("item") for line in lines] == [3, 2]
