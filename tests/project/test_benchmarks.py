"""The benchmark tools, and the figures that they publish."""

import json
import runpy
import shutil
import sys

import pytest
from helpers import ROOT, run

sys.path.insert(0, str(ROOT / "tools"))

import report
import results

pytestmark = pytest.mark.slow


BENCHMARK = sys.executable, "tools/benchmark.py"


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
        result["speed_up"] = 77
    processors[0].results[-1]["speed_up"] = 0.31  # of a workload that is no headline
    assert report.update(checkout, processors) == [report.README, report.PERFORMANCE, report.CHART]
    readme = (checkout / report.README).read_text()
    assert "| 77 |" in readme
    assert f'The worst is "{processors[0].results[-1]["workload"]}", at 0.31.' in readme
    assert report.update(checkout, processors, check=True) == []


def test_every_headline_is_a_workload_and_every_module_has_a_heading():
    cases = runpy.run_path(str(ROOT / "tools/racing.py"))["all_cases"]()
    assert len({case.name for case in cases}) == len(cases)
    assert report.HEADLINES.keys() <= {case.workload for case in cases}
    assert report.SECTIONS.keys() == {case.module for case in cases}


def test_cells_run_from_the_least_to_the_most():
    own = [{"speed_up": 12.4, "us": 996.0}, {"speed_up": 0.8, "us": 0.456}]
    assert report.speed_up_cell(own) == "**0.80 to 12**"
    assert report.time_cell(own) == "0.46 µs to 1 ms"
    assert report.speed_up_cell([{"us": 2.5e6}]) == "no peer"
    assert report.time_cell([{"us": 2.5e6}, {"us": 2.51e6}]) == "2.5 s"


def test_the_worst_case_of_each_workload_is_measured_first_and_the_best_next():
    suite = dict.fromkeys(["new", "good", "bad", "fair"], "Bags") | {"only": "Search"}
    passes = results.urgency(suite, {"good": 3, "bad": 0.5, "fair": 1.2, "removed": 0.1})
    assert passes == {"bad": 0, "only": 0, "good": 1, "fair": 2, "new": 3}


def test_a_case_runs_once_with_each_of_the_varied_values():
    options = "--operators=gather", "--vary=m=3,5", "--vary=n=2", "--rounds=1", "--json=-"
    records = json.loads(run(*BENCHMARK, *options, cwd=ROOT).stdout)["records"]
    assert [r["case"] for r in records] == [f"m={m},n=2,dim={d}" for d in (0, 1) for m in (3, 5)]


def test_a_recording_covers_each_workload_in_no_time_and_outlasts_a_failure(checkout):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    (checkout / "setup.py").touch()
    for command in ("init",), ("add", "setup.py"), ("commit", "-m", "Test"):
        run(*git, *command, cwd=checkout)
    source = checkout / "asv_bench/benchmarks/gather.py"
    source.write_text(source.read_text().replace('_job("index_select"', '_job("missing"'))
    subset = "--operators=gather,index_select,admit_and_step", "--tag-filter=all", "--rounds=1"
    done = run(*BENCHMARK, *subset, "--record=Test core", "--minutes=0", cwd=checkout, check=False)
    assert done.returncode == 1
    assert "differ from a rival: index_select(" in done.stderr
    recorded = json.loads((checkout / "docs/results/test-core.json").read_text())["results"]
    assert [(result["case"].split("(")[0], "speed_up" in result) for result in recorded] == [
        ("gather", True),
        ("gather", True),  # on two threads
        ("admit_and_step", False),
    ]
    assert "## Test core" in (checkout / report.PERFORMANCE).read_text()
    run(sys.executable, checkout / "tools/report.py", "--check")


def test_racing_two_trees_fails_on_the_slower_one(tmp_path):
    shutil.copytree(ROOT / "pyembed", tmp_path / "pyembed")
    with (tmp_path / "pyembed/__init__.py").open("a") as file:
        file.write("_gather = gather\ngather = lambda *a: [_gather(*a) for _ in range(20)]\n")
        file.write("del Collection\n")
    (tmp_path / "pyembed/cli/_timing.py").unlink()
    compare = sys.executable, ROOT / "tools/compare.py", "--match=^gather.*dim=0", "--rounds=3"
    faster = run(*compare, "--match=^gather.*dim=0|^upsert", tmp_path, ROOT).stdout
    assert ("SLOWER" in faster, faster.count("OLD cannot run it")) == (False, 1)
    assert "slower in all 3 races: gather(" in run(*compare, ROOT, tmp_path, check=False).stderr
