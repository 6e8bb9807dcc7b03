"""The real scheduler and page tables with no model. Pages and states hold keys in place of tensors."""

import math
import re
from types import SimpleNamespace

from foveal.engine.scheduler import Scheduler
from foveal.engine.work import Work
from foveal.runtime.state import pages
from foveal.runtime.state.decoder import DecoderState
from foveal.runtime.state.memory import Memory

DEVICE = ("cpu", 0)
_LONGEST_STEP = 16


class KeyMemory(Memory):
    """A page counts as one byte, and so does a recurrent state."""

    def __init__(self, recurrent, window=None):
        self.backend = SimpleNamespace(memory_id=DEVICE)
        self.token_bytes, self.recurrent_bytes = 1, int(recurrent)
        self.tables, self.pages, self.states = pages.PageTables(window), {}, {}
        self.window, self.lengths, self.starts = window, self.tables.lengths, self.tables.starts

    def start(self, sequence):
        assert sequence not in self.lengths
        self.tables.start(sequence)
        self.states[sequence] = []

    def fork(self, source, target, tokens):
        assert target not in self.lengths and 0 < tokens <= self.lengths[source]
        self._copy(self.tables.fork(source, target, tokens))
        self.states[target] = list(self.states[source])

    def truncate(self, sequence, tokens):
        assert not self.recurrent_bytes, "a recurrent state was cut"
        self._copy(self.tables.truncate(sequence, tokens))

    def free(self, sequence):
        self.tables.free(sequence)
        del self.states[sequence]

    def bytes_with(self, growth):
        return self.tables.pages_with(growth) + self.recurrent_bytes * len(self.states.keys() | growth)

    def bytes_to_fork(self, tokens):
        return bool(tokens % pages.PAGE) + self.recurrent_bytes

    def bytes_only_of(self, sequences):
        return self.tables.pages_only_of(sequences) + self.recurrent_bytes * len(sequences)

    def read(self, sequence):
        """The keys that its next token sees."""
        table, length = self.tables.tables[sequence], self.lengths[sequence]
        first = max(0, length + 1 - self.window.size) if self.window else 0
        return [self.pages[table[at // pages.PAGE], at % pages.PAGE] for at in range(first, length)]

    def write(self, sequence, keys):
        start = self.lengths[sequence]
        self.tables.grow(sequence, len(keys))
        others = {page for each, table in self.tables.tables.items() if each != sequence for page in table}
        for at, key in enumerate(keys, start):
            page = self.tables.tables[sequence][at // pages.PAGE]
            assert page not in others, "a page that another sequence has was written"
            self.pages[page, at % pages.PAGE] = key
        self.states[sequence] += keys
        assert not self.window or self.lengths[sequence] - self.starts[sequence] <= self.window.most_tokens

    def _copy(self, copy):
        for at in range(copy.tokens if copy else 0):
            self.pages[copy.target, at] = self.pages[copy.source, at]


class Request(Work):
    """Each capital letter is a visual token, and a run of them is one medium. `answer` is what it writes.

    It guesses that the answer goes on with "a", which is right as often as the answer has one there.
    """

    def __init__(self, prompt, answer, history=None, two_way=False):
        media = [range(*each.span()) for each in re.finditer("[A-Z]+", prompt)]
        super().__init__(list(prompt), media, {*(each.stop for each in media[-1:]), history or len(prompt)})
        for medium in media if two_way else ():  # a key then stands for the whole medium, as a real one does
            self.keys[medium.start : medium.stop] = [prompt[medium.start : medium.stop]] * len(medium)
            self.two_way = media
        self.answer, self.written, self.encoded, self.prefilled = answer, "", set(), 0

    def guess(self, most):
        return ["a"] * min(most, 2, len(self.answer) - len(self.written) - 1)


class Simulation:
    """A pass of the vision encoder takes one visual token, and lasts for `pass_steps` steps."""

    def __init__(
        self,
        max_batch=4,
        chunk=4,
        cache=1000,
        limit=math.inf,
        recurrent=False,
        guesses=False,
        pass_steps=1,
        window=None,
        two_way=False,
    ):
        self.memory = KeyMemory(recurrent and not window, window and pages.Window(window, _LONGEST_STEP))
        self.two_way = two_way
        state = DecoderState([self.memory])
        state.limits[DEVICE] = self.limit = limit
        self.scheduler = Scheduler(
            state, max_batch=max_batch, chunk=chunk, cache_bytes=cache, guesses=guesses
        )
        self.max_batch, self.chunk, self.pass_steps = max_batch, chunk, pass_steps
        self.live, self.finished = [], []
        self.encoding, self.pass_left = None, 0
        self.steps = self.pauses = 0

    def add(self, prompt, answer="a", history=None):
        self.live.append(request := Request(prompt, answer, history, self.two_way))
        self.scheduler.add(request)
        return request

    def remove(self, request):
        self.scheduler.remove(request)
        self.live.remove(request)
        self.encoding = None if self.encoding is request else self.encoding

    def step(self):
        self.steps += 1
        plan = self.scheduler.plan(self.encoding)
        running = self.scheduler.sequences.running
        assert len(running) <= self.max_batch
        for request in plan.paused:
            self.pauses += 1
            request.encoded.clear()
            self.encoding = None if self.encoding is request else self.encoding
        loading = [each for each in plan.awaiting_media if not each.has_pixels and each is not self.encoding]
        assert plan.pieces or plan.encode or plan.paused or loading or self.encoding, "nothing moves"
        for request in loading:
            request.has_pixels = True
        if plan.encode:
            assert self.encoding is None
            self.encoding, self.pass_left, plan.encode.has_pixels = plan.encode, self.pass_steps, False
        prefill = [len(each.tokens) for each in plan.pieces if each.tokens.start < each.work.prompt_length]
        assert sum(prefill) <= self.chunk + 1 or (self.two_way and len(prefill) == 1)
        for piece in plan.pieces:
            self._write(piece)
        assert len(running) <= 1 or self.memory.bytes_with({}) <= self.limit
        for piece in plan.pieces:
            self._choose(piece)
        self._encode()
        return plan

    def finish(self):
        deadline = self.steps + 20_000
        while self.live:
            assert self.steps < deadline
            self.step()

    def _write(self, piece):
        request, tokens = piece.work, piece.tokens
        past = request.keys[: tokens.start]
        seen = past[max(0, len(past) + 1 - self.memory.window.size) :] if self.memory.window else past
        assert self.memory.read(request.sequence) == seen, "the KV cache holds another sequence's past"
        cuts = {tokens.start, tokens.stop}
        assert not any(cuts & set(run[1:]) for run in request.two_way), "a picture was split"
        if self.memory.recurrent_bytes:
            assert self.memory.states[request.sequence] == past, "the recurrent state is for other tokens"
        needed = {index for index, medium in enumerate(request.media) if set(medium) & set(tokens)}
        assert tokens and needed <= request.encoded
        self.memory.write(request.sequence, [*request.keys[tokens.start : tokens.stop], *piece.guesses])
        request.prefilled += len(range(tokens.start, min(tokens.stop, request.prompt_length)))

    def _choose(self, piece):
        request, accepted = piece.work, 0
        for guess in [*piece.guesses, None] if piece.reaches_end else ():
            request.written += (token := request.answer[len(request.written)])
            self.scheduler.generated(request, token)
            if token != guess or request.written == request.answer:
                break
            accepted += 1
        self.scheduler.commit(piece, accepted)
        if request.written == request.answer:
            self.remove(request)
            self.finished.append(request)

    def _encode(self):
        self.pass_left -= 1
        if (request := self.encoding) and self.pass_left <= 0:
            self.encoding = None
            request.encoded_share += 1 / len(request.media[request.next_medium])
            if request.encoded_share > 0.999:
                request.encoded.add(request.next_medium)
                self.scheduler.encoded(request)
