"""What a family tells onnxruntime-genai about its pictures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from PIL.Image import Resampling

from foveal.errors import ModelError
from foveal.prompt.inputs import Colours

if TYPE_CHECKING:
    from foveal.graph.builder import Graph, Value

# onnxruntime-genai's processors write these three tokens for every model.
START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"

Step = tuple[str, Mapping[str, Any]]  # a transform of its image processor, and the attributes

_FILTERS = {
    Resampling.NEAREST: "NEAREST",
    Resampling.BILINEAR: "LINEAR",
    Resampling.BICUBIC: "CUBIC",
    Resampling.LANCZOS: "LANCZOS",
}


@dataclass(frozen=True, kw_only=True)
class GenaiVision:
    type: str
    settings: Mapping[str, Any]  # of model.vision in genai_config.json
    steps: Sequence[Step]
    # Declares the outer graph's inputs and returns the vision graph's. The pixels have a row for each pass.
    feeds: "Callable[[Graph], dict[str, Value]]"
    visual_tokens: Sequence[str]  # each stands for a row of features
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # tokens, by their key in genai_config.json
    added_tokens: Sequence[str] = ()  # tokens to add, if the checkpoint's tokenizer lacks them


def pixel_steps(colours: Colours, **size: int) -> list[Step]:
    """Decoding already gives RGB, and a ConvertRGB step would swap red and blue."""
    if colours.resample not in _FILTERS:
        raise ModelError(f"onnxruntime-genai cannot resize with {colours.resample.name}, as this model does.")
    return [
        ("DecodeImage", {"color_space": "RGB"}),
        ("Resize", {**size, "interpolation": _FILTERS[colours.resample], "keep_aspect_ratio": 0}),
        ("Rescale", {"rescale_factor": colours.rescale}),
        ("Normalize", {"mean": colours.mean, "std": colours.std}),
    ]
