"""The measures of the speed benchmark, and its tables."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Figures = Mapping[str, float]


@dataclass(frozen=True)
class Measure:
    title: str
    more_is_better: bool = False

    def lead(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.more_is_better else theirs / ours


MEASURES = {
    "first_token_s": Measure("First token, s"),
    "decode": Measure("Decode, tokens/s", more_is_better=True),
    "decode_together": Measure("Eight requests, tokens/s", more_is_better=True),
    "second_question_s": Measure("Second question, s"),
    "peak_mb": Measure("Peak memory, MB"),
    "cold_start_s": Measure("Cold start, s"),
    "export_s": Measure("Export, s"),
    "from_checkpoint_s": Measure("Checkpoint to answer, s"),
}


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def summary(values: Sequence[float]) -> str:
    """The median and the range."""
    low, middle, high = map(short, (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def tables(runs: Mapping[str, Sequence[Figures]], agreement: Mapping[str, str], peers: Sequence[str]) -> str:
    """Every side's figures. Then each of Foveal's over the better peer's on that measure, round by round."""
    figures = [
        [measure.title, *(summary([run[name] for run in each]) for each in runs.values())]
        for name, measure in MEASURES.items()
    ]
    figures += [["Same top token as f32", *agreement.values()]] * bool(agreement)
    if not peers:
        return table(["", *runs], figures)

    def leads(name: str, label: str) -> list[float]:
        return [
            min(MEASURES[name].lead(run[name], runs[peer][at][name]) for peer in peers)
            for at, run in enumerate(runs[label])
        ]

    ours = [label for label in runs if label not in peers]
    ratios = [
        [measure.title.split(",")[0], *(summary(leads(name, label)) for label in ours)]
        for name, measure in MEASURES.items()
    ]
    return f"{table(['', *runs], figures)}\n\n{table(['Times better than the better peer', *ours], ratios)}"
