"""Run asv's workloads, alone or against the peers, NumPy and the memory floor."""

import dataclasses
import itertools
import json
import math
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import report
import results
from racing import RIVALS, Case, all_cases, race
from tqdm import tqdm

import pyembed as pe
from pyembed._runtime.info import runtime_info

CASES = all_cases()
OPERATORS = sorted({case.operator for case in CASES})
_SECONDS_PER_RECORDED_CASE = 1


def _line(record: dict[str, Any]) -> str:
    def cell(key: str, template: str) -> str:
        return "" if record[key] is None else template.format(record[key])

    return (
        f"{record['operator']}({record['case']})".ljust(92)
        + f"{record['isa']:7}{record['us']:10.1f} us{record['gb_per_second']:7.1f} GB/s"
        + cell("speed_up", "{:7.2f}x peer")
        + cell("over_floor", "{:6.2f}x floor")
        + ("  RESULTS DIFFER" if record["agrees"] is False else "")
    )


def _names(option: str, text: str, known: list[str]) -> list[str]:
    names = known if text == "all" else text.split(",")
    for unknown in set(names) - set(known):
        raise click.BadParameter(f"{unknown!r} is not one of {', '.join(known)}", param_hint=option)
    return names


def _varied(cases: list[Case], options: tuple[str, ...]) -> list[Case]:
    """Each case with each combination of the values, once."""
    choices = {name: text.split(",") for name, _, text in (o.partition("=") for o in options)}
    varied = {}
    for case, texts in itertools.product(cases, itertools.product(*choices.values())):
        values = (int(text) if text.isdigit() else text for text in texts)
        parameters = case.parameters | dict(zip(choices, values, strict=True))
        other = dataclasses.replace(case, parameters=parameters)
        varied[other.name] = other
    return list(varied.values())


def _begin_recording(name: str, cases: list[Case]) -> tuple[results.Processor, dict[str, int]]:
    """The processor, with no results yet, and the pass in which to measure each case."""
    earlier = {processor.name: processor.results for processor in results.load(results.FOLDER)}
    speed_ups = {r["case"]: r["speed_up"] for r in earlier.get(name, []) if "speed_up" in r}
    info, peers = runtime_info(), ("torch", "fbgemm-gpu-cpu", "torchrec", "faiss-cpu")
    software = [f"compiler {info['compiler']}", f"Python {info['python']}"]
    software += (f"{peer} {version(peer)}" for peer in peers)
    commit = results.measured_commit()
    processor = results.Processor(name, pe.get_isa(), ", ".join(software), commit, len(CASES))
    return processor, results.urgency({case.name: case.workload for case in cases}, speed_ups)


def _keep(processor: results.Processor, case: Case, record: dict[str, Any]) -> None:
    figures = {key: round(record[key], 2) for key in ("speed_up", "us", "peer_us") if record[key]}
    names = {"case": case.name, "module": case.module, "workload": case.workload}
    order = [each.name for each in CASES]
    processor.results.append(names | figures)
    processor.results.sort(key=lambda result: order.index(result["case"]))
    processor.save(results.FOLDER)


def _draw(records: list[dict[str, Any]], isas: list[str], path: Path) -> None:
    from chart import draw

    rows: dict[str, list[report.Span]] = {}
    for record in (record for record in records if record["speed_up"]):
        spans = rows.setdefault(f"{record['operator']}({record['case']})", [])
        spans.append((record["speed_up"], record["speed_up"]))
    draw(rows, isas, path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--operators", default="all", help="Separated by commas: " + ", ".join(OPERATORS))
@click.option("--tag-filter", type=click.Choice(["short", "long", "all"]), default="short")
@click.option("--test-name", default="", help="Only cases whose parameters contain this text.")
@click.option(
    "--vary",
    metavar="NAME=A,B,...",
    multiple=True,
    help="Run each case with these values of a parameter, to look for cliffs. May be repeated.",
)
@click.option("--list-tests", is_flag=True)
@click.option("--isa", default=pe.get_isa(), help="Separated by commas, or 'all'.")
@click.option("--threads", type=click.IntRange(1), help="In place of each case's own count.")
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option("--peers", is_flag=True, help="Race the rivals too, and check that results agree.")
@click.option(
    "--output-json", "--json", type=click.File("w", lazy=False), help="A file, or - for stdout."
)
@click.option(
    "--record",
    "name",
    metavar="PROCESSOR",
    help="Race the peers, replace this processor's results, and update the docs.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0),
    default=math.inf,
    help="With --record: after this long, begin no case of a workload that already has one.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the speed-ups; needs --peers.",
)
def main(
    operators: str,
    tag_filter: str,
    test_name: str,
    vary: tuple[str, ...],
    list_tests: bool,
    isa: str,
    threads: int | None,
    rounds: int,
    peers: bool,
    output_json: Any,
    name: str | None,
    minutes: float,
    chart: Path | None,
) -> None:
    chosen = _names("--operators", operators, OPERATORS)
    isas = _names("--isa", isa, list(pe.available_isas()))
    cases = [
        c
        for c in CASES
        if c.operator in chosen and tag_filter in (c.tag, "all") and test_name in c.label
    ]
    if not cases:
        raise click.UsageError("no case matches; try --tag-filter all")
    if chart and not peers:
        raise click.UsageError("--chart needs --peers")
    if name and (threads or vary or isas != [pe.get_isa()]):
        raise click.UsageError("--record cannot go with --threads, --vary or --isa")
    cases = _varied(cases, vary)
    if list_tests:
        click.echo("\n".join(f"{case.tag:6}{case.name}" for case in cases))
        return
    log = sys.stderr if output_json and output_json.name == "<stdout>" else sys.stdout
    processor, passes = _begin_recording(name, cases) if name else (None, {})
    rivals = RIVALS if peers else ("peer",) if name else ()
    seconds = _SECONDS_PER_RECORDED_CASE if name else math.inf
    end, records, failed = time.monotonic() + 60 * minutes, [], []
    cases.sort(key=lambda case: passes.get(case.name, 0))
    for case in tqdm(cases, disable=None, leave=False):
        if passes.get(case.name) and time.monotonic() > end:
            break
        try:
            latest = race(case, isas, threads or case.threads, rivals, rounds, seconds)
        except Exception:  # the other cases are still worth their time
            tqdm.write(f"{case.name} FAILED\n{traceback.format_exc()}", sys.stderr)
            failed.append(case.name)
            continue
        tqdm.write("\n".join(map(_line, latest)), log)
        records += latest
        if any(record["agrees"] is False for record in latest):
            failed.append(case.name)
        elif processor:  # after each case, so that an interrupted run keeps what it has
            _keep(processor, case, latest[0])
    if processor:
        report.update(results.ROOT, results.load(results.FOLDER))
    if output_json:
        json.dump({"runtime": runtime_info(), "records": records}, output_json, indent=1)
    if failed:
        raise click.ClickException(f"these failed, or differ from a rival: {' '.join(failed)}")
    if chart:
        _draw(records, isas, chart)


if __name__ == "__main__":
    main()
