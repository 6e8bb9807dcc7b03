"""An embedding model: a chat model's backbone, whose last token gives one vector for a whole input."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import TypeAdapter, ValidationError

from foveal.errors import ModelError, RequestError, explain
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import Blueprint
from foveal.manifest import PooledPrompts, RetrievalPrompts

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

# The files in which sentence-transformers describes a model.
_MODULES, _POOLING, _PROMPTS = "modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"
_INSTRUCTION, _TEXT = "\ufdd0instruction\ufdd1", "\ufdd0text\ufdd1"


class _Module(CheckpointSettings):
    type: str


class _Pooling(CheckpointSettings):
    """Older releases save a flag for each mode, and newer ones save the mode's name."""

    pooling_mode: Literal["lasttoken"] | tuple[Literal["lasttoken"]] | None = None
    pooling_mode_lasttoken: bool = False
    pooling_mode_cls_token: Literal[False] = False
    pooling_mode_max_tokens: Literal[False] = False
    pooling_mode_mean_tokens: Literal[False] = False
    pooling_mode_mean_sqrt_len_tokens: Literal[False] = False
    pooling_mode_weightedmean_tokens: Literal[False] = False


class _Instructions(CheckpointSettings):
    prompts: dict[str, str | None] = {}  # noqa: RUF012  (pydantic copies it)
    default_prompt_name: str | None = None
    truncate_dim: None = None

    def first(self, *names: str | None) -> str | None:
        return next(filter(None, (self.prompts.get(name or "") for name in names)), None)


def is_pooled(checkpoint: "Checkpoint", instruction: str) -> bool:
    """Whether this is the embedding model whose default instruction is `instruction`, or a fine-tune of it.

    Its config.json is a chat model's, and some copies lack the files of sentence-transformers. Those still
    have the instruction in their template, and a tokenizer that appends the token whose output is read.
    """
    from foveal.checkpoint.text import read_chat_template, read_tokenizer  # needed only to compile

    texts = [text for each in checkpoint.layers() for text in (read_chat_template(each), each.text(_PROMPTS))]
    if not any(instruction in text.replace("\\'", "'") for text in texts if text):
        return False
    if modules := _modules(checkpoint):
        return "Pooling" in modules
    return bool(read_tokenizer(checkpoint).encode("").ids)


def pooled(checkpoint: "Checkpoint", blueprint: Blueprint, instruction: str) -> Blueprint:
    """The backbone with no head. sentence-transformers' settings can name other instructions."""
    if modules := _modules(checkpoint):
        _check_pooling(checkpoint, modules)
    own = checkpoint.settings(_Instructions, _PROMPTS)
    instruction = own.first(own.default_prompt_name) or instruction
    instructions = {
        "input": instruction,
        "query": own.first("query") or instruction,
        "document": own.first("document", "passage", "corpus") or instruction,
    }
    form = _form(checkpoint, blueprint, instructions)
    prompts = RetrievalPrompts(
        page=form.before(instructions["document"]) + form.picture + form.after_input,
        before_query=form.before(instructions["query"]),
        after_query=form.after_input,
        pooled=form,
    )
    naming = blueprint.naming
    return replace(
        blueprint,
        names=replace(blueprint.names, head=""),
        naming=replace(naming, skipped=(*naming.skipped, f"{blueprint.names.head}.")),
        vector_width=blueprint.decoder.width,
        retrieval=prompts,
    )


def _modules(checkpoint: "Checkpoint") -> list[str]:
    """The class of each step that sentence-transformers runs."""
    try:
        modules = TypeAdapter(list[_Module]).validate_json(checkpoint.text(_MODULES) or "[]")
    except ValidationError as error:
        raise ModelError(f"Cannot compile {checkpoint.name}: in {_MODULES}, {explain(error)}.") from error
    return [each.type.rpartition(".")[2] for each in modules]


def _check_pooling(checkpoint: "Checkpoint", modules: list[str]) -> None:
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"Cannot compile {checkpoint.name}: {_MODULES} lists {', '.join(modules):.200}, and Foveal runs "
            "only Transformer, Pooling and Normalize."
        )
    pooling = checkpoint.settings(_Pooling, _POOLING)
    if not (pooling.pooling_mode or pooling.pooling_mode_lasttoken):
        raise ModelError(
            f"Cannot compile {checkpoint.name}: {_POOLING} is missing, or does not choose lasttoken, the "
            "only pooling that Foveal runs."
        )


def _form(checkpoint: "Checkpoint", blueprint: Blueprint, instructions: dict[str, str]) -> PooledPrompts:
    """What the chat template writes around an instruction, an input and a picture."""
    from foveal.checkpoint.text import read_chat_template, read_special_tokens  # needed only to compile
    from foveal.prompt.template import ChatTemplate

    assert blueprint.vision is not None
    inputs = blueprint.vision.inputs
    template = ChatTemplate(read_chat_template(checkpoint) or "", read_special_tokens(checkpoint))

    def render(*parts: dict[str, str]) -> str:
        system = {"role": "system", "content": [{"type": "text", "text": _INSTRUCTION}]}
        try:
            return template.render([system, {"role": "user", "content": list(parts)}])
        except RequestError as error:
            raise ModelError(f"Cannot compile {checkpoint.name}: {error}") from error

    text = {"type": "text", "text": _TEXT}
    start, _, end = render(text).partition(_TEXT)
    before_instruction, has_instruction, before_input = start.partition(_INSTRUCTION)
    picture = render(inputs.part("image")).removeprefix(start).removesuffix(end)
    video = picture.replace(inputs.placeholder("image"), inputs.placeholder("video"))
    mixed = render(inputs.part("video"), inputs.part("image"), text, text)
    if not has_instruction or picture == video or mixed != start + video + picture + 2 * _TEXT + end:
        raise ModelError(
            f"Cannot compile {checkpoint.name}: its chat template must write a system message, and then the "
            "parts of a user's message one after another. Copy the template from the base model."
        )
    return PooledPrompts(
        instructions=instructions,
        before_instruction=before_instruction,
        before_input=before_input,
        after_input=end,
        picture=picture,
    )
