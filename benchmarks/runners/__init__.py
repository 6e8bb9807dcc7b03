"""One runner for each runtime. They run in the peers' environments too, so only `ours` imports Foveal."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Setup:
    runner: str  # a module of this package
    checkpoint: str
    folder: str  # what the runtime's converter wrote
    precision: str
    device: str
    threads: int


@dataclass
class Reply:
    prompt_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # at which each token came

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.times.append(time.time())


class Runner(ABC):
    """Loaded when it is made. Every answer is greedy, and runs on past a stop token to its full length."""

    launched: float | None = None  # the time at which its own process started, if it has one
    process: int | str = "self"

    @abstractmethod
    def answer(self, prompt: str, picture: str, tokens: int) -> Reply: ...

    @abstractmethod
    def together(self, prompts: Sequence[str], tokens: int) -> list[Reply]: ...

    def close(self) -> None:  # noqa: B027  (most have nothing to close)
        pass

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.process}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
