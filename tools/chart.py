"""Draws the benchmark runner's speed-ups."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

_COLOURS = {"avx512": "#1f5fa8", "avx2": "#e8962e", "sse4": "#5a9e6f", "scalar": "#888888"}


def draw(records: list[dict[str, Any]], processor: str, path: Path) -> None:
    def title(record: dict[str, Any]) -> str:
        return f"{record['operator']}  " + str(record["case"]).replace("format=", "").replace(
            ",", ", "
        )

    titles = list(dict.fromkeys(map(title, records)))
    isas = list(dict.fromkeys(record["isa"] for record in records))
    figure = Figure((10, 1.2 + 0.17 * len(records)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(isas)
    for number, isa in enumerate(isas):
        own = [record for record in records if record["isa"] == isa]
        places = [titles.index(title(record)) - 0.4 + (number + 0.5) * height for record in own]
        ratios = [record["speed_up"] for record in own]
        bars = axes.barh(places, [r - 1 for r in ratios], height, 1, color=_COLOURS[isa], label=isa)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=8)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(titles)), titles, fontsize=9)
    axes.set_ylim(len(titles) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend(loc="upper right", frameon=False)
    figure.suptitle(f"Speed-up over PyTorch or FBGEMM at their best ISA ({processor})")
    figure.savefig(path, dpi=100)
