"""The README's chart: a bar for each side's median, and a line for its range."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.figures import MEASURES, Figures, short

_SHOWN = ("first_token_s", "decode", "decode_together", "peak_mb", "cold_start_s", "from_checkpoint_s")


def draw_chart(path: Path, runs: Mapping[str, Sequence[Figures]], caption: str) -> None:
    figure = Figure((9, 2.4 + 0.5 * len(runs)), layout="constrained")
    for axes, name in zip(figure.subplots(2, 3, sharey=True).flat, _SHOWN, strict=True):
        for label, each in reversed(runs.items()):
            values = [run[name] for run in each]
            axes.barh(label, statistics.median(values), color="#1f6feb" if "Foveal" in label else "#afb8c1")
            axes.plot([min(values), max(values)], [label, label], color="black", linewidth=1)
            axes.text(max(values), label, f"  {short(statistics.median(values))}", va="center")
        better = "more" if MEASURES[name].more_is_better else "less"
        axes.set_title(f"{MEASURES[name].title}\n{better} is better", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.25 * axes.get_xlim()[1]))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.supxlabel(caption, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Creator": None, "Date": None})
