"""The benchmark tools, and the figures that they publish."""

import json
import shutil
import sys

import pytest
from helpers import ROOT, run

sys.path.insert(0, str(ROOT / "tools"))

import report
import results

pytestmark = pytest.mark.slow


def case(name, speed_up, isa="avx2"):
    return {"case": name, "workload": "Bags", "isa": isa, "commit": "new", "speed_up": speed_up}


@pytest.fixture
def checkout(tmp_path):
    for folder in "tools", "docs", "asv_bench/benchmarks":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_docs_and_the_chart_match_the_committed_results():
    run(sys.executable, ROOT / "tools/report.py", "--check")


def test_a_changed_result_is_noticed_everywhere(checkout):
    processors = results.load(checkout / "docs/results")
    for result in processors[0].results:
        result["speed_up"] = 77 if "case" in result else [77, 77]
    assert report.update(checkout, processors) == [report.README, report.PERFORMANCE, report.CHART]
    assert "| 77 |" in (checkout / report.README).read_text()
    assert report.update(checkout, processors, check=True) == []


def test_a_noted_range_stays_until_all_its_cases_are_measured():
    noted = {"workload": "Bags", "isa": "avx2", "commit": "old", "speed_up": [0.5, 0.7]}
    processor = results.Processor("Test", "avx2", "", [noted, case("a", 9), case("removed", 0.1)])
    suite = {"a": "Bags", "b": "Bags"}
    processor.merge([case("a", 2.0), case("b", 0.8, "sse4")], suite)
    assert processor.span("Bags", "avx2") == (0.5, 2)
    processor.merge([case("b", 3.04)], suite)
    assert report.cell_with_lower_isas(processor, "Bags") == "2.0 to 3.0 (SSE4: **0.8**)"


def test_recording_a_subset_for_a_new_processor(checkout):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    (checkout / "setup.py").touch()
    for command in ("init",), ("add", "setup.py"), ("commit", "-m", "Test"):
        run(*git, *command, cwd=checkout)
    subset = "--operators=gather,converted_bag", "--rounds=1", "--record=Test core"
    run(sys.executable, checkout / "tools/benchmark.py", *subset)
    recorded = json.loads((checkout / "docs/results/test-core.json").read_text())["results"]
    assert {result["case"].split("(")[0] for result in recorded} == {"gather", "converted_bag"}
    assert all(result["speed_up"] > 0 for result in recorded)
    assert "| Test core |" in (checkout / report.PERFORMANCE).read_text()
    run(sys.executable, checkout / "tools/report.py", "--check")


def test_racing_two_trees_fails_on_the_slower_one(tmp_path):
    shutil.copytree(ROOT / "pyembed", tmp_path / "pyembed")
    with (tmp_path / "pyembed/__init__.py").open("a") as file:
        file.write("_gather = gather\ngather = lambda *a: [_gather(*a) for _ in range(20)]\n")
    compare = sys.executable, ROOT / "tools/compare.py", "--match=^gather.*dim=0", "--rounds=3"
    assert "SLOWER" not in run(*compare, tmp_path, ROOT).stdout
    assert "slower in all 3 races: gather(" in run(*compare, ROOT, tmp_path, check=False).stderr
