"""What the routes share: the model, its limits, and the way from a request's fields to jobs."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from foveal.api.model import Model
from foveal.api.settings import RequestSettings, checked, stated
from foveal.engine.job import Job
from foveal.engine.sampling import Logits, NoRepeatNgram, Sampler
from foveal.progress import log
from foveal.prompt import grammars
from foveal.prompt.grammars import Grammar
from foveal.prompt.inputs import Framing, Prompt
from foveal.prompt.messages import checked_text
from foveal.server import protocol
from foveal.server.errors import Refusal
from foveal.server.metrics import Metrics
from foveal.server.plan import plan
from foveal.server.settings import Settings
from foveal.server.worker import Worker

_SAMPLING = {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.started = model, settings, int(time.time())
        self.name = settings.served_model_name or model._manifest.source
        self.plan = plan(model, settings, may_shorten=not model._context_was_chosen)
        self.prompts = model._prompts
        if self.plan.context < model._prompts.context:
            log.warning(
                "The context is %s tokens, as the model's %s do not fit in memory. "
                "For more, lower --max-batch.",
                *(f"{each:,}" for each in (self.plan.context, model._prompts.context)),
            )
            self.prompts = replace(model._prompts, context=self.plan.context, bucketed=False)
        self.metrics = Metrics()
        self.worker = Worker(model._engine, self.metrics)

    def framing(self, request: protocol.Request) -> Framing:
        own = self.settings.model_dump(include=set(Framing.model_fields))
        asked = stated(request.mm_processor_kwargs.model_dump())
        asked |= stated(request.media_io_kwargs.get("video", protocol.Seeing()).model_dump())
        if asked.get("max_frames", 1) < 1:
            del asked["max_frames"]
        for name in ("max_pixels", "max_frames"):
            if own[name] and asked.get(name, 0) > own[name]:
                raise Refusal(f"{name} is {asked[name]:,}, and this server's limit is {own[name]:,}.")
        return Framing(**own | asked)

    def check_planned(self, prompt: Prompt) -> None:
        if any(span.layout.patches > self.plan.patches for span in prompt.spans):
            raise Refusal("max_pixels is above what this server has planned its memory for. Lower it.")

    def jobs(
        self,
        prompt: Prompt,
        request: protocol.Generation,
        started: float,
        *,
        grammar: Grammar | None,
        usual_limit: int,
        logprobs: int | None,
        shown: Collection[str] = (),
        raw: bool = False,
    ) -> list[Job]:
        """One for each choice. They run in turn as far as the prompt goes, so it is read once."""
        self.model._check_generates()
        self.check_planned(prompt)
        if (token := max(request.logit_bias, default=0)) >= self.model._manifest.decoder.vocabulary:
            raise Refusal(f"logit_bias has the token {token}, and the model has not.", param="logit_bias")
        if grammar and (request.ignore_eos or request.stop_token_ids):
            raise Refusal("An answer under a schema ends with it. Leave ignore_eos and stop_token_ids out.")
        room = self.prompts.room_after(prompt)
        limit = next(
            each
            for each in (request.max_completion_tokens, request.max_tokens, usual_limit)
            if each is not None
        )
        options: dict[str, Any] = request.model_dump(include=_SAMPLING) | {
            "top_k": request.top_k and max(request.top_k, 0),
            "max_tokens": room if limit < 0 else min(limit, room),
            "stop": request.stop or None,
            "include_stop_str_in_output": request.include_stop_str_in_output,
            "skip_special_tokens": request.skip_special_tokens,
            "schema": grammar,
        }
        settings, jobs = checked(RequestSettings, self.model._manifest.sampling | stated(options)), []
        stops = [
            *request.stop_token_ids,
            *(() if request.ignore_eos else self.model._manifest.stop_token_ids),
        ]
        for choice in range(request.n):
            seed = None if request.seed in (None, -1) else ((request.seed or 0) + choice) % (1 << 64)
            choose: Callable[[Logits], int] = Sampler(
                settings.model_copy(update={"seed": seed}), self.prompts.penalised(prompt), request.logit_bias
            )
            if (size := request.vllm_xargs.no_repeat_ngram_size) > 0:
                choose = NoRepeatNgram(choose, size)
            jobs.append(
                self.model._job_of(
                    prompt, settings, started, choose, shown=shown, raw=raw, logprobs=logprobs, stops=stops
                )
            )
        return jobs


def grammar_of(request: protocol.Generation) -> Grammar | None:
    form, own = request.response_format, request.structured_outputs
    if form.type == "json_schema" and form.json_schema is None and form.body is None:
        raise Refusal("response_format of type json_schema needs json_schema.", param="response_format")
    schemas: Sequence[Any] = [
        form.json_schema.body
        if form.json_schema
        else form.body or ({"type": "object"} if form.type != "text" else None),
        {"type": "object"} if own.json_object else own.body,
        request.guided_json,
    ]
    asked = [grammars.of_schema(each) for each in schemas if each is not None]
    asked += [
        grammars.of_pattern(checked_text(each))
        for each in (own.regex, request.guided_regex)
        if each is not None
    ]
    asked += [grammars.of_choices(each) for each in (own.choice, request.guided_choice) if each]
    if len(asked) > 1:
        raise Refusal("The request constrains its answer in two ways. Keep one.", param="response_format")
    return asked[0] if asked else None
