"""What every request inside the engine has: a prompt to read, and an outcome."""

from typing import Literal

from foveal.engine.scheduler import Work
from foveal.errors import FovealError
from foveal.prompt.inputs import Prompt

FinishReason = Literal["stop", "length"]


class PromptJob(Work):
    """A prompt that the engine reads."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt.keys(), [range(span.rows[0], span.rows[-1] + 1) for span in prompt.spans])
        self.prompt = prompt
        self.token_ids: list[int] = []  # of the answer
        self.warnings = [each for span in prompt.spans for each in span.layout.warnings]
        self.passes = 0  # of the vision graph, so far
        self.depth = 0.0  # of a compressed prompt: the share of the decoder's layers that it has passed
        self.cancelled = False  # anyone may set this; the engine sees it at its next step
        self.outcome: FinishReason | FovealError | None = None
        # Positions go on from the largest so far, which with several axes is not the prompt's length.
        self._next_position = int(prompt.positions.max()) + 1

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def position(self) -> int:
        """Of the newest generated token."""
        return self._next_position + len(self.token_ids) - 1

    @property
    def progress(self) -> float:
        """The share of the prompt that is read, counting a visual token's tower pass as ten tokens."""
        layouts = [span.layout for span in self.prompt.spans]
        visual, passes = sum(each.tokens for each in layouts), sum(each.passes for each in layouts)
        seen = 10 * visual * self.passes / max(passes, 1)
        read = self.depth * len(self.prompt.token_ids) if self.prompt.compressed else self.computed
        return min(1.0, (seen + read) / (10 * visual + len(self.prompt.token_ids)))
