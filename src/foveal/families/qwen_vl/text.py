"""The tokenizer and the chat format, which the checkpoint holds only as code."""

from functools import partial
from typing import Any, Literal

from tokenizers import AddedToken

from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.vocabularies import from_tiktoken
from foveal.errors import ModelError
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.families.family import TextForm
from foveal.progress import log

_VOCABULARY = "qwen.tiktoken"
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205))]
_TAGS = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"]  # words of questions and answers
_IMAGE_CONTROLS = ["<img>", "</img>", "<imgpad>"]

_CONTENT = r"""
{%- macro content(parts) %}
    {%- set seen = namespace(pictures=0) %}
    {%- for part in parts %}
        {%- if part.type == 'text' %}
            {{- part.text }}
        {%- else %}
            {%- set seen.pictures = seen.pictures + 1 %}
            {{- 'Picture ' ~ seen.pictures ~ ': <img><imgpad></img>\n' }}
        {%- endif %}
    {%- endfor %}
{%- endmacro %}
"""
_CHAT = r"""
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ token_break ~ content(message.content) ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
"""
_RAW = r"""
{%- if messages | map(attribute='role') | list != ['user'] %}
    {{- raise_exception('a base model continues one plain text. For a conversation, choose Qwen-VL-Chat.') }}
{%- endif %}
{{- content(messages[0].content) }}
"""


class _Generation(CheckpointSettings):
    chat_format: Literal["chatml", "raw"] | None = None


def text_form(checkpoint: Checkpoint, image_start_id: int) -> TextForm:
    name = "generation_config.json"
    form = checkpoint.settings(_Generation, name).chat_format
    if form is None:
        log.warning("%s states no chat_format in %s, so it is taken as chatml.", checkpoint.name, name)
    template, stops = (_RAW, _CONTROLS[:1]) if form == "raw" else (_CHAT, _CONTROLS[:3])
    return TextForm(_CONTENT + template, tuple(stops), partial(_tokenizer, checkpoint, image_start_id))


def _tokenizer(checkpoint: Checkpoint, image_start_id: int) -> Any:
    if (text := checkpoint.text(_VOCABULARY)) is None:
        raise ModelError(f"{checkpoint.name} has no {_VOCABULARY}. Copy it from the base model.")
    tokenizer = from_tiktoken(text, checkpoint.file(_VOCABULARY))
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.add_tokens([AddedToken(tag, normalized=True) for tag in _TAGS])
    tokenizer.add_special_tokens(_IMAGE_CONTROLS)
    if (found := tokenizer.token_to_id("<img>")) != image_start_id:
        raise ModelError(
            f"{_VOCABULARY} gives <img> the id {found}, but visual.image_start_id is {image_start_id}. "
            "Check that the file is whole and belongs to this model."
        )
    return tokenizer
