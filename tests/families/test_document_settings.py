"""The settings of GLM-OCR, LightOnOCR and Mistral3: how pictures are sized, YaRN, and what is refused."""

import json
from functools import cache

import numpy as np
import pytest
import transformers as hf
from hypothesis import assume, example, given
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.glm46v.image_processing_pil_glm46v import smart_resize
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

import foveal
from foveal.checkpoint.source import locate
from foveal.families.mistral3 import MinistralSettings
from foveal.families.registry import family_of
from foveal.media.outline import Outline
from foveal.media.pictures import Picture
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import edit_json
from tests.support.document_checkpoints import GLM, LIGHTON, MINISTRAL, MISTRAL, YARN

SIDES = st.integers(1, 40) | st.integers(1, 5000)
SIZES = st.tuples(SIDES, SIDES)
PIXTRAL_IMAGES = {"patch_size": 14, "size": {"longest_edge": 1540}}
FILES = {  # config.json and preprocessor_config.json, which leave most to the defaults
    GLM: (
        {"model_type": GLM, "text_config": {"hidden_size": 1536, "head_dim": 64}},
        {"size": {"shortest_edge": 12_544, "longest_edge": 9_633_792}},
    ),
    LIGHTON: ({"model_type": LIGHTON}, PIXTRAL_IMAGES),
    MISTRAL: ({"model_type": "mistral3"}, PIXTRAL_IMAGES),
    MINISTRAL: ({"model_type": "mistral3", "text_config": {"model_type": MINISTRAL}}, PIXTRAL_IMAGES),
}


def written(folder, kind):
    for name, content in zip(("config.json", "preprocessor_config.json"), FILES[kind], strict=True):
        (folder / name).write_text(json.dumps(content))
    (folder / "processor_config.json").write_text("{}")
    return folder


def blueprint_of(folder):
    return family_of(checkpoint := locate(folder)).read(checkpoint)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return cache(lambda kind: blueprint_of(written(tmp_path_factory.mktemp(kind), kind)).vision.inputs)


def laid_out(inputs, size, **framing):
    """The layout, and the picture's height and width as the encoder sees it."""
    layout = inputs.lay_out_picture(Picture(size, b"", None), Framing(**framing))
    assert inputs.tokens(layout.outline) == layout.tokens == inputs.fill("@", layout.outline).count("@") > 0
    return tuple(side * inputs.patch for side in layout.outline.grid[1:])


@given(SIZES)
@example((2689, 1793))
def test_glm_sizes_a_picture_as_its_processor_does(inputs, size):
    try:
        expected = smart_resize(2, size[1], size[0], min_pixels=12_544, max_pixels=9_633_792)
    except ValueError:
        with pytest.raises(foveal.MediaError, match="too thin"):
            laid_out(inputs(GLM), size)
    else:
        assert laid_out(inputs(GLM), size) == expected


@pytest.mark.parametrize(("kind", "step"), [(LIGHTON, 14), (MISTRAL, 28)])
@given(SIZES)
@example((4000, 1))
def test_pixtral_sizes_a_picture_as_its_processor_does(inputs, kind, step, size):
    """Where the processor would give no visual token at all, a side gets one."""
    blank = np.broadcast_to(0, (3, size[1], size[0]))
    expected = get_resize_output_image_size(blank, 1540, step, "channels_first")
    assert laid_out(inputs(kind), size) == tuple(max(side, 28) for side in expected)


@pytest.mark.parametrize("kind", [LIGHTON, MISTRAL])
@given(SIZES, st.integers(28**2, 10_000) | st.integers(28**2, 3_000_000))
def test_a_requests_limit_holds_and_never_enlarges_a_picture(inputs, kind, size, most):
    whole = laid_out(inputs(kind), size)
    for limit, framing in [(most, {"max_pixels": most}), (512**2, {"detail": "low"})]:
        height, width = laid_out(inputs(kind), size, **framing)
        assert height * width <= limit and height <= whole[0] and width <= whole[1]
        assert (height, width) == whole or whole[0] * whole[1] > limit


@given(st.integers(500, 3000), st.integers(500, 3000))
def test_a_requests_limit_counts_one_copy_of_the_picture_for_glm(inputs, width, height):
    assume(width * height > 400_000)
    assert 300_000 < np.prod(laid_out(inputs(GLM), (width, height), max_pixels=400_000)) <= 400_000


def test_grids_that_a_model_never_makes_are_not_taken(inputs):
    clip = Outline((1, 4, 4), (0.0, 0.5), 1.0)
    assert [inputs(kind).tokens(Outline((1, 5, 4))) for kind in (GLM, LIGHTON, MISTRAL)] == [None, 4, None]
    assert {inputs(kind).tokens(each) for kind in FILES for each in (clip, Outline((2, 4, 4)))} == {None}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"mscale": 1, "mscale_all_dim": 1},
        {"mscale": None},
        {"mscale_all_dim": 0},
        {"attention_factor": 1.5},
    ],
)
def test_yarn_is_that_of_transformers(change):
    stated = {"rope_parameters": YARN | change, "max_position_embeddings": 384}
    rope = MinistralSettings.model_validate(stated).decoder().rope
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](hf.Ministral3Config(**stated))
    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-6)
    assert rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        (MISTRAL, "config", {"text_config": {"model_type": "mistral"}}, "sliding_window is 4096"),
        (MISTRAL, "config", {"text_config": {"model_type": "mistral4"}}, "text_config.model_type"),
        (MINISTRAL, "config", {"text_config": {"model_type": MINISTRAL, "head_dim": 7}}, "multiple of 8"),
        (MINISTRAL, "config", {"vision_feature_layer": -2}, "vision_feature_layer"),
        (
            MINISTRAL,
            "config",
            {"vision_config": {"model_type": "siglip_vision_model"}},
            "vision_config.model_type",
        ),
        (MINISTRAL, "processor_config", {"spatial_merge_size": 1}, r"\(14, 1\) in processor_config.json"),
        (MINISTRAL, "preprocessor_config", {"do_resize": False}, "do_resize"),
        (LIGHTON, "config", {"multimodal_projector_bias": True}, "multimodal_projector_bias"),
        (LIGHTON, "preprocessor_config", {"patch_size": {"height": 16, "width": 16}}, "patch_size is 16"),
        (GLM, "preprocessor_config", {"merge_size": 1}, "merge_size"),
        (GLM, "config", {"text_config": {"partial_rotary_factor": 0.5}}, "rotates whole heads"),
    ],
)
def test_settings_of_another_model_are_refused(kind, file, change, message, tmp_path):
    edit_json(written(tmp_path, kind) / f"{file}.json", **change)
    with pytest.raises(foveal.ModelError, match=message):
        blueprint_of(tmp_path)


@pytest.mark.parametrize("kind", FILES)
def test_onnxruntime_genai_is_refused_for_pictures(kind, tmp_path):
    with pytest.raises(foveal.ModelError, match="none of its processors"):
        foveal.export(written(tmp_path, kind), tmp_path / "genai", target="genai")
