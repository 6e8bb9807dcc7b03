"""LightOnOCR: Pixtral's tower before Qwen3's decoder. Given a page and no text, it writes Markdown."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from foveal.errors import ModelError
from foveal.families.family import Blueprint, Family, PageForm, ReferenceForm
from foveal.families.pixtral_tower.config import NAMES, Settings
from foveal.families.pixtral_tower.inputs import RowInputs
from foveal.families.qwen3_settings import Qwen3Settings

if TYPE_CHECKING:
    from foveal.checkpoint.source import Checkpoint

_MODEL_TYPE = "lighton_ocr"
_PAGE_FORM = PageForm("", "markdown_with_html")


class LightOnSettings(Settings):
    tower_name = "model.vision_encoder"
    projector_name = "model.vision_projection"
    absent_sections: ClassVar[dict[str, dict[str, Any]]] = {
        "vision_config": {"patch_size": 14, "hidden_act": "silu"},
        "text_config": {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "max_position_embeddings": 40_960,
            "rope_theta": 1e6,
        },
    }

    text_config: Qwen3Settings
    projector_hidden_act: Literal["gelu"] = "gelu"
    multimodal_projector_bias: Literal[False] = False


def read(checkpoint: "Checkpoint") -> Blueprint:
    settings = checkpoint.settings(LightOnSettings)
    processor, images = settings.processors(checkpoint)
    # The published checkpoints name Pixtral's processor, which rounds a side to whole visual tokens.
    # LightOnOcrProcessor leaves the rounding to the image processor.
    step = settings.token_side if processor.processor_class == "PixtralProcessor" else images.patch_size
    if step not in (settings.vision_config.patch_size, settings.token_side):
        raise ModelError(
            f"Cannot compile {checkpoint.name}: patch_size is {step} for its image processor, "
            f"but {settings.vision_config.patch_size} for its vision encoder."
        )
    vision = settings.vision(images, step=step, image_token=processor.image_token or "<|image_pad|>")
    config = checkpoint.json("config.json") | {"model_type": _MODEL_TYPE}
    reference = ReferenceForm(config=config, image_options={"patch_size": step})
    return Blueprint(settings.decoder(), NAMES, vision, reference=reference)


FAMILY = Family(
    _MODEL_TYPE,
    (_MODEL_TYPE,),
    read,
    RowInputs,
    architectures=("LightOnOCRForConditionalGeneration", "LightOnOcrForConditionalGeneration"),
    genai_text_type="qwen3",
    page_form=lambda tokenizer: _PAGE_FORM,
)
