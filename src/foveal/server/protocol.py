"""The requests. A field that is not here is refused by name, since ignoring it could change an answer."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from foveal.engine.repetition import Detection
from foveal.errors import explain
from foveal.frontend.settings import MAX_ANSWERS, MAX_TOP_LOGPROBS, FunctionName
from foveal.options import ReasoningEffort
from foveal.prompt.grammars import MAX_DEPTH, check_depth
from foveal.prompt.inputs import Fps
from foveal.prompt.messages import check_not_audio
from foveal.server.errors import Refusal

MOST_PARTS = 4096  # of a message, and messages of a request
MOST_ITEMS = 256  # prompts, inputs or documents
MOST_TOOLS = 128
Parsed = TypeVar("Parsed", bound=BaseModel)
Schema = dict[str, Any]
Pixels = Annotated[int, Field(gt=0, le=1 << 40)]
LinkDetail = Literal["auto", "low", "high", "original"]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return (
            {name: each for name, each in given.items() if each is not None}
            if isinstance(given, dict)
            else given
        )


class Loose(Strict):
    """Ignores unknown fields, since clients add their own to what they copy from an answer."""

    model_config = ConfigDict(extra="ignore")


class Link(Strict):
    url: str
    detail: LinkDetail = "auto"

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class Part(Strict):
    uuid: str | None = None  # media are known by their content
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None


class Sized(Part):
    """A part with its own limits on the area of an image or a frame, as in Qwen's cookbooks."""

    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None

    @property
    def pixel_limits(self) -> dict[str, int]:
        return self.model_dump(include={"min_pixels", "max_pixels"}, exclude_none=True)


class Text(Part):
    type: Literal["text"]
    text: str


class Image(Sized):
    type: Literal["image_url"]
    image_url: Link


class Video(Sized):
    type: Literal["video_url"]
    video_url: Link


class FileData(Strict):
    file_data: str
    filename: str | None = None


class File(Part):
    type: Literal["file"]
    file: FileData


class Tensors(Strict):
    image_embeds: str
    image_grid_thw: str | list[int] | list[list[int]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return {"image_embeds": given} if isinstance(given, str) else given


class Embeds(Part):
    type: Literal["image_embeds"]
    image_embeds: Tensors


class VideoTensors(Strict):
    video_embeds: str
    video_grid_thw: str | list[int] | list[list[int]] | None = None
    timestamps: str | list[float] | list[list[float]] | None = None  # of each step of the grid, or each frame
    second_per_grid_ts: str | float | list[float] | None = None
    duration: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return {"video_embeds": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.duration is not None and self.second_per_grid_ts is not None:
            raise ValueError("second_per_grid_ts and duration both set the video's length, so keep one")
        return self


class VideoEmbeds(Part):
    type: Literal["video_embeds"]
    video_embeds: VideoTensors


Medium = Image | Video | File | Embeds | VideoEmbeds
Parts = list[Annotated[Text | Medium, Field(discriminator="type")]]


class Content(Strict):
    content: Annotated[Parts, Field(max_length=MOST_PARTS)] = []

    @model_validator(mode="before")
    @classmethod
    def _plain_text(cls, given: Any) -> Any:
        given = {"content": given} if isinstance(given, str) and cls is Content else given
        if isinstance(given, dict) and isinstance(text := given.get("content"), str):
            return given | {"content": [{"type": "text", "text": text}]}
        if isinstance(given, dict) and isinstance(parts := given.get("content"), list):
            for part in parts:
                check_not_audio(part)
        return given


class Called(Loose):
    name: str
    arguments: str | Schema


class Call(Loose):
    id: str = ""
    function: Called


class Message(Content):
    model_config = ConfigDict(extra="ignore")  # clients send earlier answers back with notes of their own

    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: None = None
    audio: None = None


class Function(Strict):
    name: FunctionName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)]


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True
    body: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    body: Schema | None = Field(None, alias="schema")  # llama-server's place for it


class Structured(Strict):
    body: Schema | Json[Schema] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # no answer depends on it, and events are never padded
    continuous_usage_stats: bool = False


class Prediction(Strict):
    """OpenAI's predicted output, which is a draft of the answer."""

    type: Literal["content"] = "content"
    content: str | Annotated[list[Text], Field(max_length=MOST_PARTS)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(each.text for each in self.content)


class ExtraArguments(Strict):
    """What vLLM hands to its plug-ins. These are the arguments of MinerU's."""

    no_repeat_ngram_size: int = 0  # 0 or less is off
    debug: Any = None  # only makes the plug-in log


class Seeing(Strict):
    do_sample_frames: Literal[True] = Field(True, exclude=True)
    min_pixels: Pixels | None = None
    max_pixels: PositiveInt | None = None
    fps: Fps | None = None
    max_frames: Annotated[int, Field(ge=-1)] | None = Field(
        None, validation_alias=AliasChoices("max_frames", "num_frames")
    )


class Request(Strict):
    mm_processor_kwargs: Seeing = Seeing()
    media_io_kwargs: dict[Literal["video"], Seeing] = {}
    # No answer depends on these.
    model: str | None = None
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    request_id: Any = None
    cache_prompt: Any = None
    priority: Any = None
    prompt_cache_options: Any = None
    include_obfuscation: Any = None
    keep_alive: Any = None
    id_slot: Any = None
    timings_per_token: Any = None
    return_progress: Any = None


class Generation(Request):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    # -1 is no limit, here and for top_k and max_frames.
    max_tokens: Annotated[int, Field(ge=-1)] | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "n_predict")
    )
    max_completion_tokens: PositiveInt | None = None
    stop: (
        Annotated[str, Field(max_length=1000)]
        | Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)]
    ) = []
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    no_repeat_ngram_size: NonNegativeInt = 0
    repetition_detection: Detection = False
    prediction: Prediction | None = None
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[NonNegativeInt], Field(max_length=64)] = []
    return_token_ids: bool = False
    # Clients send these with the values that turn them off.
    min_tokens: Literal[0] = 0
    use_beam_search: Literal[False] = False
    length_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    return_tokens_as_token_ids: Literal[False] = False

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    vllm_xargs: ExtraArguments = ExtraArguments()
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(min_length=1)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Structured = Structured()
    guided_json: Schema | Json[Schema] | None = Field(
        None, validation_alias=AliasChoices("guided_json", "json_schema")
    )


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_PARTS)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ReasoningEffort | None = None
    modalities: list[Literal["text"]] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_vision_id: bool | None = None
    # Clients send these with the values that change nothing.
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    verbosity: Literal["medium"] = "medium"
    add_special_tokens: Literal[False] = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                "add_generation_prompt must be the opposite of continue_final_message, or left out"
            )
        return self


class Tokenize(Chat):
    """A text as vLLM or llama-server takes it, or else a whole chat request."""

    messages: Annotated[list[Message], Field(max_length=MOST_PARTS)] = []
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(  # type: ignore[assignment]
        False, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    return_token_strs: bool = False
    parse_special: Literal[True] = True
    with_pieces: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _as_vllm_frames_a_prompt(cls, given: dict[str, Any]) -> dict[str, Any]:
        is_stated = any(given.get(name) is not None for name in ("add_special_tokens", "add_special"))
        return given if is_stated else given | {"add_special_tokens": given.get("prompt") is not None}

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens is for a prompt, since the chat template adds its own")
        return self


Tokens = list[Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]]


class Completion(Generation):
    prompt: str | list[str] | Tokens | list[Tokens]
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: Literal[1] = 1


Encoding = Literal["float", "base64"]


class Pooling(Request):
    input: str | list[str] = []
    messages: Annotated[list[Message], Field(max_length=MOST_PARTS)] = []
    instruction: str | None = None
    task: Literal["token_embed", "embed"] | None = None
    encoding_format: Encoding = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _not_token_ids(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(each, int | list) for each in given):
            raise ValueError("send text and not token ids, since the model puts its own prompt around it")
        return given

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) and self.input else list(self.input)


class Embeddings(Pooling):
    task: Literal["embed"] | None = None
    dimensions: PositiveInt | None = None
    # With these, vLLM's clients ask for the prompt that the model was trained with. Every input gets it here.
    add_special_tokens: Literal[True] = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _has_the_header(self) -> Self:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise ValueError("add_generation_prompt cannot be false, since the model was trained with it")
        return self


class Rerank(Request):
    query: Content
    documents: Content | list[Content]
    instruction: str | None = None
    top_n: NonNegativeInt = 0
    return_documents: bool = True


class Score(Request):
    queries: Content | list[Content] = Field(validation_alias=AliasChoices("queries", "data_1", "text_1"))
    documents: Content | list[Content] = Field(
        validation_alias=AliasChoices("documents", "data_2", "text_2", "items")
    )
    instruction: str | None = None


def parse(kind: type[Parsed], body: bytes | bytearray) -> Parsed:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {error}.") from error
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    check_depth(given, "The body", MAX_DEPTH + 8)
    return validated(kind, given)


def validated(kind: type[Parsed], given: dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        raise Refusal(f"Wrong request: {explain(error)}.", param=str(place[0]) if place else None) from error
