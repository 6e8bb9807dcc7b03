"""What compiling does to the weights of a quantised checkpoint, in figures and in words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from foveal.checkpoint.tensors import AssumedTensors, QuantisedUse, Tensors
from foveal.graph.builder import Graph
from foveal.options import Precision
from foveal.progress import log

_OTHER_FORM = (
    "this target cannot keep them, as in a vision encoder or an embedding table, "
    "or they share a matrix multiplication with weights that must be rounded"
)


@dataclass(frozen=True)
class Outcome:
    """The checkpoint's quantised tensors, by what becomes of them."""

    format: str
    precision: Precision
    kept: Sequence[QuantisedUse]
    widened: Sequence[QuantisedUse]
    rounded_again: Sequence[QuantisedUse]
    estimated: bool  # from the config, as the weights are not at hand

    def facts(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "kept": _count(self.kept),
            "widened": _count(self.widened),
            "rounded_again": _count(self.rounded_again),
            "estimated": self.estimated,
            "summary": self._summary(),
        }

    def report(self) -> None:
        """It is a warning if 4-bit weights are rounded again, or if any may be rounded to 4 bits."""
        costly = any(each.bits <= 4 or self.precision == "int4" for each in self.rounded_again)
        (log.warning if costly else log.info)("The checkpoint is %s", self._summary())

    def _summary(self) -> str:
        sentences = [f"{self.format}."]
        if self.kept:
            sentences.append(f"{_count(self.kept):,} weights keep their own codes exactly, in 4 bits.")
        if self.widened:
            sentences.append(f"{_count(self.widened):,} weights are widened to floats.")
        if self.rounded_again:
            bits = "4 or 8" if self.precision == "int4" else "8"
            causes = "; ".join(sorted({each.obstacle or _OTHER_FORM for each in self.rounded_again}))
            sentences.append(
                f"{_count(self.rounded_again):,} weights are rounded again, to {bits} bits: {causes}."
            )
            if self.precision == "int4":
                sentences.append("With --precision int8, that costs far less accuracy.")
        if self.estimated:
            sentences.append("These figures are estimated from config.json, as the weights are not on disk.")
        return " ".join(sentences)


def outcome_of(tensors: Tensors, graphs: Sequence[Graph], precision: Precision) -> Outcome | None:
    """None unless the checkpoint is quantised. The graphs must be built."""
    if tensors.quantisation is None:
        return None
    uses = tensors.quantised()
    kept = {name for g in graphs for name in g.kept}
    widened = set(uses) if precision in ("f32", "f16") else {name for g in graphs for name in g.in_floats}
    return Outcome(
        tensors.quantisation.label,
        precision,
        kept=[use for name, use in uses.items() if name in kept],
        widened=[use for name, use in uses.items() if name in widened and name not in kept],
        rounded_again=[use for name, use in uses.items() if name not in kept and name not in widened],
        estimated=isinstance(tensors, AssumedTensors),
    )


def _count(uses: Iterable[QuantisedUse]) -> int:
    return sum(each.parameters for each in uses)
