"""What the routes share: the model, its limits, and the engine's thread."""

import time

from foveal.frontend.frontend import Frontend
from foveal.frontend.generation import Generation
from foveal.frontend.request import Request
from foveal.frontend.validation import stated
from foveal.progress import log
from foveal.prompt.inputs import Framing, Prompt
from foveal.server import protocol
from foveal.server.errors import Refusal
from foveal.server.metrics import Metrics
from foveal.server.pixel_limits import check_limits
from foveal.server.plan import plan
from foveal.server.settings import Settings
from foveal.server.worker import Worker


class Service:
    def __init__(self, frontend: Frontend, settings: Settings) -> None:
        self.frontend, self.settings, self.started = frontend, settings, int(time.time())
        self.name = settings.served_model_name or frontend.manifest.source
        self.plan = plan(frontend, settings, may_shorten=not frontend.context_was_chosen)
        if self.plan.context < frontend.prompts.context:
            log.warning(
                "The context is limited to %s tokens, because the model's full %s do not fit in memory. "
                "For a longer context, lower --max-batch.",
                *(f"{each:,}" for each in (self.plan.context, frontend.prompts.context)),
            )
            self.frontend = frontend.with_context(self.plan.context)
        self.metrics = Metrics()
        self.worker = Worker(frontend.engine, self.metrics)

    def framing(self, request: protocol.Request) -> Framing:
        """The request's media settings, with the server's as their defaults and limits."""
        own = self.settings.model_dump(include=set(Framing.model_fields))
        asked = stated(request.mm_processor_kwargs.model_dump())
        asked |= stated(request.media_io_kwargs.get("video", protocol.Seeing()).model_dump())
        if asked.get("max_frames", 1) < 1:
            del asked["max_frames"]
        check_limits(asked, self.settings)
        return Framing(**own | asked)

    def check_planned(self, prompt: Prompt) -> None:
        if any(span.layout.patches > self.plan.patches for span in prompt.spans):
            raise Refusal("max_pixels is above what this server has planned its memory for. Lower it.")

    def jobs(self, request: Request, started: float) -> list[Generation]:
        self.check_planned(request.prompt)
        return self.frontend.jobs(request, started)
