"""How far a request has come before its first token. The page at / asks for this while it waits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foveal.engine.prompt_job import PromptJob

ID_HEADER = "x-progress-id"


@dataclass
class RequestProgress:
    id: str | None = None  # chosen by the client
    file: str | None = None  # the name of the medium that is being opened or rendered
    pages: int = 0  # of all PDFs in the request
    pages_rendered: int = 0
    jobs: Sequence[PromptJob] = ()  # once the request is in the engine's queue

    def report(self) -> dict[str, Any]:
        """The stage, and the share of it that is done where that is known."""
        if self.jobs:
            share = min(job.progress for job in self.jobs)
            started = share > 0 or any(job.is_running for job in self.jobs)
            return {"stage": "reading", "share": share} if started else {"stage": "waiting"}
        if self.pages:
            return {"stage": "rendering", "file": self.file, "share": self.pages_rendered / self.pages}
        return {"stage": "opening", "file": self.file}
