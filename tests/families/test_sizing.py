"""Which frames are chosen and how large they become, against transformers' processors."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import assume, example, given
from hypothesis import strategies as st
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from foveal.families.idefics3.inputs import _frames
from foveal.families.qwen_tower.config import ImageSettings, VideoSettings
from foveal.families.qwen_tower.inputs import ThreeAxisInputs
from foveal.families.qwen_tower.qwen3_config import WholeVideoSettings
from foveal.families.qwen_tower.stamped_inputs import StampedInputs
from foveal.media.opening import open_medium
from foveal.media.pictures import Picture
from foveal.prompt.inputs import Framing
from tests.support.checkpoints import noise

COUNTS = st.integers(2, 200_000) | st.integers(2, 300)
RATES = st.sampled_from([1.0, 12.5, 24.0, 30000 / 1001, 60.0])
FPS = st.sampled_from([0.1, 0.5, 1.0, 2.0, 3.3, 30.0])
SIDES = st.integers(1, 4000)


@cache
def pair(third, capped=False, least=3136, most=12845056):
    """Our inputs and transformers' video processor, under the published limits."""
    areas = (4096, 25165824) if third else (least, most)
    stated = {"size": {"shortest_edge": areas[0], "longest_edge": areas[1]}, "cap_pixels_per_frame": capped}
    ours = (StampedInputs if third else ThreeAxisInputs)(
        patch=16 if third else 14,
        merge=2,
        frames=2,
        window=4,
        image=ImageSettings(min_pixels=least, max_pixels=most).sizing(),
        video=(WholeVideoSettings if third else VideoSettings)(**stated).sizing(),
    )
    return ours, (hf.Qwen3VLVideoProcessor if third else hf.Qwen2VLVideoProcessor)(**stated)


def facts(count, rate):
    return VideoMetadata(total_num_frames=count, fps=rate, duration=count / rate)


@given(COUNTS, RATES, FPS)
def test_qwen3s_frames(count, rate, fps):
    ours, theirs = pair(True)
    expected = theirs.sample_frames(facts(count, rate), fps=fps).tolist()
    assert ours.choose_frames(count, rate, fps, 768) == expected


@given(COUNTS, RATES, FPS)
def test_qwen2s_frames(count, rate, fps):
    """The reference steps in float32. It can run past the last frame, and far in it rounds by the CPU."""
    ours, theirs = pair(False)
    expected = [each for each in theirs.sample_frames(facts(count, rate), fps=fps).tolist() if each < count]
    chosen = ours.choose_frames(count, rate, fps, 768)
    np.testing.assert_allclose(chosen, expected, rtol=0, atol=0 if count < 8000 else 1)


@given(COUNTS, RATES, FPS, st.integers(1, 100))
def test_smolvlms_frames(count, rate, fps, most):
    expected = hf.SmolVLMVideoProcessor().sample_frames(facts(count, rate), num_frames=most, fps=fps)
    assert _frames(count, rate, fps, most) == expected.tolist()


@given(st.booleans(), st.booleans(), st.integers(2, 768), SIDES, SIDES)
def test_the_size_of_frames(third, capped, count, width, height):
    assume(max(width, height) < 190 * min(width, height))
    ours, theirs = pair(third, capped)
    across, down = ours.frame_size((width, height), count, Framing())
    video = torch.empty(1, count, 3, height, width, device="meta")
    resized = theirs.resize(
        video, SizeDict(**dict(theirs.size)), 3, ours.unit, 2, cap_pixels_per_frame=capped
    )
    assert (down, across) == resized.shape[-2:]


@given(st.integers(1, 200), st.integers(1, 200))
@example(27, 257)
@example(70, 98)
def test_patches_have_the_references_pixels(width, height):
    picture, (ours, _) = noise(width, height), pair(False, most=12544)
    expected = hf.Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=12544)([picture])
    layout = ours.lay_out_picture(open_medium(picture), Framing())
    assert list(layout.outline.grid) == expected["image_grid_thw"][0].tolist()
    np.testing.assert_array_equal(next(layout.feeds())["pixel_values"], expected["pixel_values"])


@given(SIDES, SIDES, st.integers(28 * 28 * 200, 3_000_000))
def test_a_requests_limits_hold(width, height, most):
    assume(max(width, height) < 190 * min(width, height))
    picture, (ours, _) = Picture((width, height), b"", None), pair(False)
    assert 0 < ours.lay_out_picture(picture, Framing(max_pixels=most)).tokens * 28**2 <= most
    assert 0 < ours.lay_out_picture(picture, Framing(detail="low")).tokens * 28**2 <= 512**2


@pytest.mark.parametrize("side", [4, 16, 37])
def test_windows_cost_what_they_hold(side):
    """Every patch is in one window of at most 64, so attention's work grows with the patches alone."""
    places = pair(False)[0]._places(side, side)
    assert places["window_rows"].shape == ((-(-side // 4)) ** 2, 64)
    assert places["window_lengths"].sum() == 4 * side * side
    assert places["window_rows"].ravel()[places["window_places"][0]].tolist() == list(range(4 * side * side))
