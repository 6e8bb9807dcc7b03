"""A request as the scheduler sees it, and what the scheduler plans for it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

ENCODING_COST = 10  # encoding a visual token takes about as long as reading this many tokens of a prompt


@dataclass(eq=False)
class Work:
    keys: list[Hashable]  # one for each token of the prompt, and then for each generated token
    media: Sequence[range] = ()  # from each medium's first visual token to its last
    # Lengths at which a later prompt is likely to part from this one. A state that cannot be cut back
    # is saved there.
    branch_points: set[int] = field(default_factory=set)
    shares_prefix: bool = True  # otherwise it neither takes a prefix from another nor leaves one
    # The prompt needs further prefill steps after its last token. Whoever runs them sets this to False.
    needs_more_prefill: bool = False
    two_way: Sequence[range] = ()  # runs of tokens that see each other, and so must be read in one step

    prompt_length: int = field(init=False)
    sequence: int | None = field(default=None, init=False)  # the number of its state, while it is running
    computed: int = field(default=0, init=False)  # how many tokens that state holds
    reused: int = field(default=0, init=False)  # how many of the prompt's tokens came from the prefix cache
    next_medium: int = field(default=0, init=False)  # the earlier ones are encoded, or not needed
    encoded_share: float = field(default=0.0, init=False)  # of the next medium
    has_pixels: bool = field(default=False, init=False)  # the next medium's next pass can start

    def __post_init__(self) -> None:
        self.prompt_length = len(self.keys)

    @property
    def is_running(self) -> bool:
        return self.sequence is not None

    @property
    def needs_encoder(self) -> bool:
        return self.next_medium < len(self.media)

    @property
    def remaining(self) -> float:
        """The work left before its next token, counted in tokens of prefill."""
        sizes = [len(each) for each in self.media[self.next_medium :]]
        unencoded = sum(sizes) - self.encoded_share * sum(sizes[:1])
        more = self.prompt_length * self.needs_more_prefill
        return len(self.keys) - self.computed + more + ENCODING_COST * unencoded

    @property
    def has_draft(self) -> bool:
        """Whether its guesses come from a draft. Most of those are right, so they pay in a full batch too."""
        return False

    def run_around(self, length: int) -> range:
        """The run of `two_way` that a cut at that length would split, or else an empty one there."""
        return next((run for run in self.two_way if run.start < length < run.stop), range(length, length))

    def skip_to(self, length: int) -> None:
        """Takes its first `length` tokens, and the media within them, as done."""
        self.computed, self.encoded_share, self.has_pixels = length, 0.0, False
        self.next_medium = sum(medium.stop <= length for medium in self.media)

    def guess(self, most: int) -> list[int]:
        """Tokens that may follow the newest one."""
        return []


W = TypeVar("W", bound=Work)


@dataclass(frozen=True)
class Piece(Generic[W]):
    """What one request runs in a step."""

    work: W
    tokens: range  # of its keys. It is empty for a step of `needs_more_prefill`.
    guesses: Sequence[int] = ()  # these run after the tokens
    rollback: int | None = None  # a copy of the state from before the step, in case a guess is wrong

    @property
    def reaches_end(self) -> bool:
        return self.tokens.stop == len(self.work.keys)


@dataclass
class Plan(Generic[W]):
    pieces: list[Piece[W]] = field(default_factory=list)  # decodes come first
    # Answers whose state holds all their tokens. They score alternatives, to choose the next one.
    scoring: list[W] = field(default_factory=list)
    encode: W | None = None  # the request whose next pass of the vision encoder starts now
    awaiting_media: list[W] = field(default_factory=list)  # requests with media to encode, most urgent first
    paused: list[W] = field(default_factory=list)  # these have just lost their state, and will read it again
