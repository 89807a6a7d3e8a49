"""Run asv's workloads, alone or against PyTorch, FBGEMM, NumPy and the memory floor."""

import json
import sys
from pathlib import Path
from typing import Any

import click
from racing import CASES, race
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
    if list_tests:
        click.echo("\n".join(f"{case.tag:6}{case.operator}({case.label})" for case in cases))
        return
    log = sys.stderr if output_json and output_json.name == "<stdout>" else sys.stdout
    records = []
    for case in tqdm(cases, disable=None, leave=False):
        for record in race(case, isas, threads or case.threads, peers, rounds):
            tqdm.write(_line(record), log)
            records.append(record)
    if output_json:
        json.dump({"runtime": runtime_info(), "records": records}, output_json, indent=1)
    if any(record["agrees"] is False for record in records):
        raise click.ClickException("some results differ from a rival's")
    if chart:
        from chart import draw

        draw(records, runtime_info()["processor"], chart)


if __name__ == "__main__":
    main()
