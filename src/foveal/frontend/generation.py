"""One answer while it is generated: how its tokens are chosen, and how callers read them."""

import json
import secrets
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise

from foveal.engine.choices import Picker
from foveal.engine.constraints import Constrained, Vocabulary
from foveal.engine.job import Job
from foveal.engine.repetition import RepetitionDetector
from foveal.engine.sampling import Logits, Logprobs, NoRepeatNgram, Sampler
from foveal.engine.scoring import Scoring
from foveal.errors import FovealError
from foveal.frontend.answers import Answer, Delta, FinishReason, Logprob, Timings, ToolCall
from foveal.frontend.parsing import AnswerParser, Piece
from foveal.frontend.request import Request
from foveal.frontend.settings import RequestSettings
from foveal.frontend.tool_calls import Call
from foveal.prompt.boxes import Box
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.marks import AS_TOKEN, MARKS

Choose = Callable[[Logits], int]


class Generation(Job):
    """One of a request's `n` answers. The engine writes it, and one caller reads it from any thread.

    `vocabulary` is needed for a grammar or for log-probabilities. `choose` replaces the sampler.
    """

    def __init__(
        self,
        request: Request,
        index: int,
        prompts: PromptBuilder,
        *,
        vocabulary: Vocabulary | None,
        stop_token_ids: Collection[int],
        max_tokens: int,
        started: float,
        choose: Choose | None = None,
    ) -> None:
        settings, answer_format = request.settings, request.answer_format
        picker = _picker(request, index, prompts) if request.grammar and not choose else None
        choose, self._constrained = choose or _sampler(request, index, prompts), None
        if request.grammar and vocabulary:
            choose = self._constrained = Constrained(
                choose, request.grammar, vocabulary, request.reasoning, picker
            )
        # The parser needs its tags even if the caller wants no special token in the text.
        tags = MARKS if answer_format.has_tags else ()
        special = prompts.tokenizer.special_tokens.values() if settings.skip_special_tokens else ()
        self._hidden_tags = [tag for tag in tags if tag in special]
        detokenizer = prompts.detokenizer(
            request.prompt,
            settings.stop,
            stop_token_ids=stop_token_ids,
            include_stop=settings.include_stop_str_in_output,
            skip_special_tokens=settings.skip_special_tokens,
            shown=tags,
            continues_text=answer_format.continues_text,
        )
        super().__init__(
            request.prompt,
            choose,
            detokenizer,
            max_tokens=max_tokens,
            started=started,
            top_logprobs=settings.top_logprobs if settings.wants_logprobs else None,
        )
        if self._constrained:
            self._constrained.warn = self.warnings.append
        if rule := settings.repetition_detection:
            decode = partial(prompts.tokenizer.decode, controls=True)
            self.loop_detectors.append(RepetitionDetector(decode, None if rule is True else rule))
        if request.prompt.question_length:
            self.branch_points.add(request.prompt.question_length)
        self.index, self.gives_label = index, bool(settings.choice)
        self._request, self._prompts, self._vocabulary = request, prompts, vocabulary
        self._call_id = f"call_{secrets.token_hex(10)}"
        self._token_ends = detokenizer.token_ends
        self._boxes: tuple[Box, ...] | None = None
        # How far the deltas have got:
        self._parser = AnswerParser(answer_format)
        self._pieces_read = self._characters_read = self._logprobs_read = self._calls_read = 0
        self._end_was_read = False

    def text_of(self, piece: str) -> str:
        """One of `pieces`, as it appears in the answer's text."""
        for tag in self._hidden_tags:
            piece = piece.replace(tag, "")
        return piece

    @property
    def has_news(self) -> bool:
        return len(self.pieces) > self._pieces_read or len(self.logprobs) > self._logprobs_read

    def next_delta(self) -> Delta | None:
        """All that is new since the last call, or None. Raises the error that ended the job, if one did."""
        outcome = self.outcome  # read first, as a job ends after its last piece
        if isinstance(outcome, FovealError):
            raise outcome
        if self._end_was_read:
            return None
        pieces, logprobs = self.pieces[self._pieces_read :], self.logprobs[self._logprobs_read :]
        text = "".join(pieces)
        parsed = [
            *self._parser.push(self._for_parser(text, self._characters_read)),
            *(self._parser.finish() if outcome else ()),
        ]
        delta = self._delta(parsed, logprobs, outcome, self._calls_read)
        self._pieces_read += len(pieces)
        self._characters_read += len(text)
        self._logprobs_read += len(logprobs)
        self._calls_read += len(delta.tool_calls)
        self._end_was_read = outcome is not None
        return None if delta == Delta(self.index) else delta

    def answer(self, load_s: float) -> Answer:
        """The whole answer of a job that has ended. Raises the error that ended it, if one did."""
        assert self.outcome is not None, "the job is still running"
        if isinstance(self.outcome, FovealError):
            raise self.outcome
        parser = AnswerParser(self._request.answer_format)
        parsed = [*parser.push(self._for_parser("".join(self.pieces), 0)), *parser.finish()]
        whole = self._delta(parsed, self.logprobs, self.outcome, earlier_calls=0)
        fits_schema = (
            self._request.settings.grammar and not self.gives_label and whole.finish_reason == "stop"
        )
        answer = Answer(
            text="".join(map(self.text_of, self.pieces)),
            token_ids=self.token_ids,
            prompt_tokens=len(self.prompt.token_ids),
            finish_reason=whole.finish_reason or self.outcome,
            timings=Timings(load_s, self.first_token_s, self.decode_tokens_per_s),
            cached_tokens=self.reused,
            times=self.prompt.times,
            boxes=self._boxes_of_content(has_reasoning=bool(whole.reasoning)),
            parsed=self._constrained.parsed() if self._constrained and fits_schema else None,
            warnings=tuple(dict.fromkeys(self.warnings)),
            content=whole.content,
            reasoning=whole.reasoning,
            tool_calls=whole.tool_calls,
            logprobs=whole.logprobs,
            accepted_draft_tokens=self.accepted_from_draft,
            rejected_draft_tokens=self.rejected_from_draft,
        )
        return self._with_label(answer) if self.gives_label else answer

    def _with_label(self, answer: Answer) -> Answer:
        """An answer that was cut while the model reasoned has no label."""
        labels = self._constrained.labels if self._constrained else None
        if labels is None:
            return replace(answer, text="")
        probabilities = labels.probabilities
        return replace(
            answer,
            text=labels.picked,
            content=labels.picked,
            choices={each: probabilities[each] for each in self._request.settings.choice},
        )

    def _scoring_before(self, logits: Logits) -> Scoring | None:
        if self._constrained is None:
            return None
        room = self._prompts.room_after(self.prompt) - 1 - len(self.token_ids)
        return self._constrained.scoring(logits, room)

    def _for_parser(self, text: str, start: int) -> str:
        """The answer's text from character `start` on, with AS_TOKEN after each tag that was one token."""
        first, last = (bisect_right(self._token_ends, at) for at in (start, start + len(text)))
        cuts = [0, *(at - start for at in self._token_ends[first:last]), len(text)]
        return AS_TOKEN.join(text[begin:end] for begin, end in pairwise(cuts))

    def _boxes_of_content(self, *, has_reasoning: bool) -> tuple[Box, ...]:
        if self._boxes is None:  # they are read once, since that can log a warning
            self._boxes = self._prompts.boxes(self.prompt, self.token_ids, has_reasoning=has_reasoning)
        return self._boxes

    def _delta(
        self,
        parsed: list[Piece],
        logprobs: Iterable[Logprobs],
        reason: FinishReason | None,
        earlier_calls: int,
    ) -> Delta:
        texts, calls = {"content": "", "reasoning": ""}, list[ToolCall]()
        for piece in parsed:
            if not isinstance(piece, Call):
                texts[piece[0]] += piece[1]
            elif (number := earlier_calls + len(calls)) == 0 or self._request.settings.parallel_tool_calls:
                function = {"name": piece.name, "arguments": json.dumps(piece.arguments, ensure_ascii=False)}
                calls.append({"id": f"{self._call_id}{number:04x}", "type": "function", "function": function})
        return Delta(
            self.index,
            texts["content"],
            texts["reasoning"],
            tuple(calls),
            tuple(self._logprob(*each) for each in logprobs),
            "tool_calls" if reason == "stop" and (calls or earlier_calls) else reason,
        )

    def _logprob(self, token: int, logprob: float, likeliest: Iterable[tuple[int, float]] = ()) -> Logprob:
        assert self._vocabulary is not None
        data, top = self._vocabulary.bytes_of(token), tuple(self._logprob(*each) for each in likeliest)
        return Logprob(data.decode(errors="replace"), token, logprob, data, top)


def _settings_of(request: Request, index: int) -> RequestSettings:
    """Each of the `n` answers has a seed of its own."""
    settings = request.settings
    return settings if settings.seed is None else settings.model_copy(update={"seed": settings.seed + index})


def _picker(request: Request, index: int, prompts: PromptBuilder) -> Picker:
    settings = _settings_of(request, index)
    return Picker(settings, prompts.penalised(request.prompt), settings.logit_bias, labels=settings.choice)


def _sampler(request: Request, index: int, prompts: PromptBuilder) -> Choose:
    settings = _settings_of(request, index)
    sampler = Sampler(settings, prompts.penalised(request.prompt), settings.logit_bias)
    return NoRepeatNgram(sampler, size) if (size := settings.no_repeat_ngram_size) else sampler
