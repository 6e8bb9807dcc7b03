"""Reads a compiled folder's tokenizer, chat template and preprocessing settings."""

from pathlib import Path

import tokenizers

from foveal import manifest as files
from foveal.errors import ModelError
from foveal.families.registry import inputs_of
from foveal.manifest import Manifest
from foveal.prompt.builder import PromptBuilder
from foveal.prompt.template import ChatTemplate
from foveal.prompt.tokenizer import Tokenizer
from foveal.prompt.vision_inputs import VisionInputs


def read_prompt_builder(folder: Path, manifest: Manifest, context: int) -> PromptBuilder:
    inputs = inputs_of(folder, manifest)
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / files.TOKENIZER))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{folder / files.TOKENIZER} is damaged: {error}. Export it again.") from error
    decoder, vision, source, template = manifest.decoder, None, None, None
    if inputs is not None:
        vision = VisionInputs(
            inputs, decoder.feature_width, manifest.source, manifest.identity, manifest.sees
        )
    if files.CHAT_TEMPLATE in manifest.files:
        try:
            source = (folder / files.CHAT_TEMPLATE).read_text("utf-8")
        except (OSError, UnicodeError) as error:
            raise ModelError(
                f"{folder / files.CHAT_TEMPLATE} is damaged: {error}. Export it again."
            ) from error
    placeholders, slots = (vision.placeholders, vision.inputs.slots()) if vision else ((), ())
    framing = " ".join([source or "", *manifest.special_tokens.values()])
    tokenizer = Tokenizer(backend, placeholders, slots, framing)
    if source is not None:
        template = ChatTemplate(source, manifest.special_tokens | {"token_break": tokenizer.token_break})
    bucketed = context == manifest.context < decoder.context
    return PromptBuilder(
        tokenizer, template, vision, context, decoder.rope_steps, bucketed, decoder.needs_snapshots
    )
