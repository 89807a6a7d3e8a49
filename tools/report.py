"""Write the figures of the README and the Performance page, and the chart, from docs/results."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
from results import FOLDER, ROOT, Processor, Result, load

Span = tuple[float, float]
README, PERFORMANCE, CHART = "README.md", "docs/performance.md", "docs/speed-up.png"
_BLOCK = re.compile(r"(?<=<!-- tools/report.py -->\n).*?(?=<!-- end -->)", re.S)
_ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "sse4": "SSE4", "neon": "NEON"}
_TIE = 0.9  # below this, a loss is beyond the noise

# The workloads of the README and the chart, and their peers.
HEADLINES = {
    "Bags in RAM, 4- and 2-bit rows": "PyTorch",
    "Bags in RAM, 8-bit and float rows": "PyTorch",
    "Bags in a 2 MB table, float rows": "PyTorch",
    "Bags of 1 or 2 in cache": "PyTorch",
    "32 tables, pooled": "FBGEMM",
    "`Collection`, bags by key": "pandas and PyTorch",
    "Top 10 for one query, int4": "faiss",
    "Top 10 for 128 queries": "faiss",
    "Approximate top 10 at a recall of 0.95": "faiss's HNSW",
    "A training step, fp32": "FBGEMM",
    "A converted DLRM, a request or a training step": "TorchRec",
}
# For each module of workloads, in the page's order: its heading and its peers.
SECTIONS = {
    "bag": ("Lookups in one table", "The peer is PyTorch."),
    "batched": ("Lookups in many tables", "The peer is FBGEMM."),
    "inputs": (
        "Lists, keys and requests",
        "The peer is PyTorch for texts, pyarrow for Arrow strings and FBGEMM for requests.",
    ),
    "live": (
        "Tables that change",
        "The peer finds keys with pandas and reads or writes rows with PyTorch. It does nothing "
        "to protect a reader from a writer.",
    ),
    "search": (
        "Scoring and exact search",
        "The peer is PyTorch for scores and faiss for the best rows. For the whole request, it "
        "is NumPy around pyembed's lookups.",
    ),
    "index": ("The index", "The peer is faiss's HNSW with 8-bit codes."),
    "training": ("Training", "The peer is FBGEMM for a training step, and otherwise PyTorch."),
    "modules": (
        "Modules for PyTorch",
        "The peer is the PyTorch or TorchRec module that is replaced.",
    ),
    "ranking": ("Ranking models", "The peer is TorchRec, with FBGEMM's fused tables."),
    "quantize": ("Quantising", "The peer is PyTorch."),
    "files": (
        "Files",
        "The peer is safetensors for saving and loading, gensim for word vectors and pandas for "
        "CSV. Files are read from the page cache.",
    ),
    "scaling": (
        "Scaling out",
        "Every process runs on the one machine. In Spark, the peer is a pandas UDF over NumPy.",
    ),
    "reorder": ("Reordering and jagged arrays", "The peer is FBGEMM."),
    "gather": ("Gather", "The peer is PyTorch."),
}


def _span(results: Sequence[Result], key: str) -> Span | None:
    values = [result[key] for result in results if key in result]
    return (min(values), max(values)) if values else None


def _ratio(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}"


def _duration(microseconds: float) -> str:
    rounded = float(f"{microseconds:.2g}")
    unit, size = ("s", 1e6) if rounded >= 1e6 else ("ms", 1e3) if rounded >= 1e3 else ("µs", 1)
    return f"{rounded / size:g} {unit}"


def _range(ends: Iterable[str]) -> str:
    return " to ".join(dict.fromkeys(ends))


def speed_up_cell(results: Sequence[Result]) -> str:
    if (span := _span(results, "speed_up")) is None:
        return "no peer"
    text = _range(map(_ratio, span))
    return f"**{text}**" if span[0] < 1 else text


def time_cell(results: Sequence[Result]) -> str:
    return _range(map(_duration, _span(results, "us") or ()))


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [header, *lines])
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _spans(processor: Processor) -> dict[str, Span]:
    spans = {title: _span(own, "speed_up") for title, own in processor.workloads().items()}
    return {title: span for title, span in spans.items() if span}


def _tally(processor: Processor) -> str:
    spans = _spans(processor)
    losses = [title for title, (worst, _) in spans.items() if worst < _TIE]
    text = f"Of {len(spans)} workloads with a peer, {len(losses)} have a case below {_TIE}."
    if losses:
        title = min(losses, key=spans.__getitem__)
        text += f' The worst is "{title}", at {_ratio(spans[title][0])}.'
    return text


def _for_the_readme(processor: Processor) -> list[str]:
    workloads = processor.workloads()
    lines = [
        [title, peer, speed_up_cell(workloads[title])]
        for title, peer in HEADLINES.items()
        if title in workloads
    ]
    return [
        f"A speed-up is the peer's time over pyembed's on one core of a {processor.name} "
        "processor, from a workload's worst case to its best. Bold marks a loss. A bag is a "
        "list of ids whose rows are pooled into one.",
        f"![A chart of the speed-ups in the table below]({CHART})",
        _table(["Workload", "Peer", "Speed-up"], lines),
        f"{_tally(processor)} [Performance]({PERFORMANCE}) has them all, and the method.",
    ]


def _for_the_page(processor: Processor) -> list[str]:
    isa = _ISA_NAMES.get(processor.isa, processor.isa)
    paragraphs = [
        f"## {processor.name}",
        f"These are {len(processor.results)} of the suite's {processor.cases_in_suite} cases, all "
        f"measured at commit `{processor.commit}` with {isa}. The software was "
        f"{processor.software}. {_tally(processor)}",
    ]
    modules = itertools.groupby(processor.workloads().items(), lambda row: row[1][0]["module"])
    by_module = {module: list(rows) for module, rows in modules}
    for module in sorted(by_module, key=[*SECTIONS, *by_module].index):
        heading, peers = SECTIONS.get(module, (module, ""))
        lines = [
            [title, speed_up_cell(own), time_cell(own), str(len(own))]
            for title, own in by_module[module]
        ]
        header = "Workload", "Speed-up", "Time of a call", "Cases"
        paragraphs += f"### {heading}", peers, _table(header, lines)
    return paragraphs


def update(root: Path, processors: Sequence[Processor], check: bool = False) -> list[str]:
    """Returns the files that did not match the results. With `check`, leaves them as they are."""
    blocks = {
        README: _for_the_readme(processors[0]),
        PERFORMANCE: [text for processor in processors for text in _for_the_page(processor)],
    }
    stale = []
    for page, paragraphs in blocks.items():
        text, generated = (root / page).read_text(), "\n" + "\n\n".join(paragraphs) + "\n\n"
        (block,) = _BLOCK.finditer(text)
        if block[0] != generated:
            stale.append(page)
            if not check:
                (root / page).write_text(text[: block.start()] + generated + text[block.end() :])
    spans, series = _spans(processors[0]), [processors[0].name]
    rows = {title: [spans[title]] for title in HEADLINES if title in spans}
    # Pixels differ between versions of matplotlib, so the image carries a digest of its figures.
    digest = hashlib.sha256(repr((rows, series)).encode()).hexdigest()
    if not (root / CHART).exists() or digest.encode() not in (root / CHART).read_bytes():
        stale.append(CHART)
        if not check:
            from chart import draw

            draw(rows, series, root / CHART, digest)
    return stale


@click.command(help=__doc__)
@click.option("--check", is_flag=True, help="Write nothing, and fail if anything is out of date.")
def main(check: bool) -> None:
    stale = update(ROOT, load(FOLDER), check)
    if check and stale:
        raise click.ClickException(f"run tools/report.py to update {', '.join(stale)}")


if __name__ == "__main__":
    main()
