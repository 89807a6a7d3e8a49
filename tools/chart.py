"""Draws speed-ups: for each workload and series, a bar from the lowest to the highest."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

_COLOURS = ["#1f5fa8", "#e8962e", "#3f9b6a", "#b8456b", "#7a7a7a", "#7b5bb5", "#35a7bd"]


def draw(
    rows: Mapping[str, Sequence[tuple[float, float] | None]],
    series: Sequence[str],
    path: Path,
    comment: str = "",
) -> None:
    colours = [_COLOURS[number % len(_COLOURS)] for number in range(len(series))]
    heights = [1.5 + sum(map(bool, spans)) for spans in rows.values()]
    figure = Figure((9, 1.1 + 0.095 * sum(heights)), layout="constrained")
    axes = figure.subplots()
    top, middles = 0.0, []
    for number, (spans, height) in enumerate(zip(rows.values(), heights, strict=True)):
        axes.axhspan(top, top + height, color="white" if number % 2 else "#f2f2f2", linewidth=0)
        drawn = [(span, colour) for span, colour in zip(spans, colours, strict=True) if span]
        for place, (span, colour) in enumerate(drawn):
            axes.plot(
                span,
                [top + 1.25 + place] * 2,
                "o-",
                color=colour,
                linewidth=5,
                markersize=4,
                solid_capstyle="round",
            )
        middles.append(top + height / 2)
        top += height
    axes.set_xscale("log")
    limits, ticks = axes.get_xlim(), [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(limits[0], 0.48), max(limits[1], 2.1))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(middles, [title.replace("`", "") for title in rows])
    axes.set_ylim(top, 0)
    axes.grid(axis="x", color="#d8d8d8", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel("Speed-up over the peer, from the worst case to the best")
    keys = [Line2D([], [], color=colour, linewidth=5) for colour in colours]
    figure.legend(keys, series, loc="outside upper right", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=100, metadata={"Comment": comment} if path.suffix == ".png" else None)
