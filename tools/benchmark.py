"""Run asv's workloads, alone or against the peers, NumPy and the memory floor."""

import json
import math
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import report
import results
from racing import CASES, RIVALS, race
from tqdm import tqdm

import pyembed as pe
from pyembed._runtime.info import runtime_info

OPERATORS = sorted({case.operator for case in CASES})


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


def _keep(name: str, commit: str, records: list[dict[str, Any]]) -> None:
    """Merges the records into the processor's file."""
    info = runtime_info()
    known = {processor.name: processor for processor in results.load(results.FOLDER)}
    processor = known.get(name) or results.Processor(name, pe.available_isas()[0], "")
    peers = (f"{peer} {version(peer)}" for peer in ("torch", "fbgemm-gpu-cpu", "faiss-cpu"))
    processor.software = ", ".join([info["compiler"], f"Python {info['python']}", *peers])
    figures = "speed_up", "us", "peer_us", "over_floor"
    measured = [
        {"case": f"{record['operator']}({record['case']})"}
        | {"workload": record["workload"], "isa": record["isa"], "commit": commit}
        | {key: round(record[key], 2) for key in figures if record[key] is not None}
        for record in records
        if record["agrees"]
    ]
    processor.merge(measured, {case.name: case.workload for case in CASES})
    processor.save(results.FOLDER)


def _draw(records: list[dict[str, Any]], isas: list[str], path: Path) -> None:
    from chart import draw

    rows: report.Rows = {}
    for record in (record for record in records if record["speed_up"]):
        spans = rows.setdefault(f"{record['operator']}({record['case']})", [])
        spans.append((record["speed_up"], record["speed_up"]))
    draw(rows, isas, path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--operators", default="all", help="Separated by commas: " + ", ".join(OPERATORS))
@click.option("--tag-filter", type=click.Choice(["short", "long", "all"]), default="short")
@click.option("--test-name", default="", help="Only cases whose parameters contain this text.")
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
    "processor",
    metavar="PROCESSOR",
    help="Race the peers, merge the results into this processor's file and update the docs.",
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
    list_tests: bool,
    isa: str,
    threads: int | None,
    rounds: int,
    peers: bool,
    output_json: Any,
    processor: str | None,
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
    if processor and threads:
        raise click.UsageError("--record needs each case's own count of threads")
    if list_tests:
        click.echo("\n".join(f"{case.tag:6}{case.name}" for case in cases))
        return
    log = sys.stderr if output_json and output_json.name == "<stdout>" else sys.stdout
    commit = results.measured_commit() if processor else ""
    records: list[dict[str, Any]] = []
    for case in tqdm(cases, disable=None, leave=False):
        # NumPy and the floor would take most of a whole run's time.
        recorded = ("peer", "floor") if case.tag == "short" else ("peer",)
        rivals = RIVALS if peers else recorded if processor else ()
        latest = race(
            case, isas, threads or case.threads, rivals, rounds, 1 if processor else math.inf
        )
        tqdm.write("\n".join(map(_line, latest)), log)
        records += latest
        if processor:  # after each case, so that an interrupted run keeps what it has
            _keep(processor, commit, latest)
    if processor:
        report.update(results.ROOT, results.load(results.FOLDER))
    if output_json:
        json.dump({"runtime": runtime_info(), "records": records}, output_json, indent=1)
    if any(record["agrees"] is False for record in records):
        raise click.ClickException("some results differ from a rival's")
    if chart:
        _draw(records, isas, chart)


if __name__ == "__main__":
    main()
