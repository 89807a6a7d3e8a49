"""Write the tables of speed-ups and the chart from the files in docs/results.

The performance page gets every workload. The README gets those that its table already names.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import click
from results import FOLDER, ROOT, Processor, load

Span = tuple[float, float]
Rows = dict[str, list[Span | None]]  # a span for each processor
ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse4": "SSE4", "neon": "NEON"}
README, PERFORMANCE, CHART = "README.md", "docs/performance.md", "docs/speed-up.png"
_BLOCK = re.compile(r"(?<=<!-- tools/report.py -->\n).*?(?=<!-- end -->)", re.S)


def all_rows(processors: Sequence[Processor]) -> Rows:
    """Each workload, with each processor's best ISA."""
    workloads = dict.fromkeys(r["workload"] for p in processors for r in p.results)
    return {workload: [p.span(workload, p.isa) for p in processors] for workload in workloads}


def figure(span: Span | None) -> str:
    if span is None:
        return ""
    ends = (f"{ratio:.0f}" if ratio >= 10 else f"{round(ratio, 1 + (ratio < 2))}" for ratio in span)
    return " to ".join(dict.fromkeys(ends))


def _cell(span: Span | None) -> str:
    return f"**{figure(span)}**" if span and round(span[0], 2) < 1 else figure(span)


def _markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rows = [f"| {' | '.join(cells)} |".replace("  ", " ") for cells in [header, *lines]]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:], ""])


def cell_with_lower_isas(processor: Processor, workload: str) -> str:
    spans = {isa: processor.span(workload, isa) for isa in ISA_NAMES if isa != processor.isa}
    lower = [f"({ISA_NAMES[isa]}: {_cell(span)})" for isa, span in spans.items() if span]
    return " ".join([_cell(processor.span(workload, processor.isa)), *lower]).strip()


def table(processors: Sequence[Processor], lines: Sequence[Sequence[str]]) -> str:
    return _markdown(["Speed-up", *(p.name for p in processors)], lines)


def _provenance(processors: Sequence[Processor]) -> list[list[str]]:
    commits = [dict.fromkeys(f"`{result['commit']}`" for result in p.results) for p in processors]
    return [
        ["*Best ISA*", *(ISA_NAMES.get(p.isa, p.isa) for p in processors)],
        ["*Measured at*", *map(", ".join, commits)],
    ]


def _headlines(readme: str, rows: Rows) -> Rows:
    (block,) = _BLOCK.findall(readme)
    titles = [line.split("|")[1].strip() for line in block.splitlines()[2:]]
    if unknown := [title for title in titles if title not in rows]:
        raise click.ClickException(f"{README} names workloads that have no results: {unknown}")
    return {title: rows[title] for title in titles}


def update(root: Path, processors: Sequence[Processor], check: bool = False) -> list[str]:
    """Returns the files that did not match the results. With `check`, leaves them as they are."""
    rows = all_rows(processors)
    headlines = _headlines((root / README).read_text(), rows)
    brief = [[title, *map(_cell, spans)] for title, spans in headlines.items()]
    full = [[title, *(cell_with_lower_isas(p, title) for p in processors)] for title in rows]
    tables = {
        README: table(processors, brief),
        PERFORMANCE: table(processors, [*full, *_provenance(processors)]),
    }
    stale = []
    for page, generated in tables.items():
        text = (root / page).read_text()
        if _BLOCK.findall(text) != [generated]:
            stale.append(page)
            if not check:
                (root / page).write_text(_BLOCK.sub(generated, text))
    # Pixels differ between versions of matplotlib, so the image carries a digest of its figures.
    digest = hashlib.sha256(tables[README].encode()).hexdigest()
    if not (root / CHART).exists() or digest.encode() not in (root / CHART).read_bytes():
        stale.append(CHART)
        if not check:
            from chart import draw

            draw(headlines, [p.name for p in processors], root / CHART, digest)
    return stale


@click.command(help=__doc__)
@click.option("--check", is_flag=True, help="Write nothing, and fail if anything is out of date.")
def main(check: bool) -> None:
    stale = update(ROOT, load(FOLDER), check)
    if check and stale:
        raise click.ClickException(f"run tools/report.py to update {', '.join(stale)}")


if __name__ == "__main__":
    main()
