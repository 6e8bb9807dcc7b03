"""Vision encoders that take square tiles. Their CUDA form runs here on the CPU provider."""

import numpy as np
import pytest

import foveal
from foveal.manifest import VISION, WIDE_VISION
from foveal.runtime.devices.sessions import open_on_host
from tests.support.remote_checkpoints import QWEN_VL


@pytest.mark.parametrize("precision", ["f16", "int8"])
@pytest.mark.parametrize("kind", ["idefics3", QWEN_VL])
def test_on_cuda_a_batch_of_tiles_equals_single_runs(kind, precision, vlm, qwen, tmp_path):
    checkpoint = vlm if kind == "idefics3" else qwen(kind)
    folder = foveal.export(checkpoint, tmp_path, target="cuda", precision=precision)
    for name in (VISION, WIDE_VISION):
        session = open_on_host(folder / name, 1)
        axis, *tile = session.get_inputs()[0].shape
        assert axis == "tiles"
        # The sizes differ widely, so a quantisation scale shared between tiles would show.
        sizes = np.float32([1, 30, 0.03]).reshape(3, 1, 1, 1)
        tiles = np.random.default_rng(0).standard_normal((3, *tile), np.float32) * sizes

        (together,) = session.run(["features"], {"pixel_values": tiles})
        alone = [session.run(["features"], {"pixel_values": each[None]})[0] for each in tiles]
        assert together.ndim == 2 and np.isfinite(together).all()
        assert np.abs(alone[0] - alone[1]).max() > 0.1
        # One rounding step of the activations' type, at the size of the largest feature.
        tolerance = np.finfo(together.dtype).eps * np.abs(together).max()
        np.testing.assert_allclose(together, np.concatenate(alone), rtol=0, atol=tolerance)


def test_on_a_cpu_a_run_takes_one_tile(folder):
    assert open_on_host(folder / VISION, 1).get_inputs()[0].shape[0] == 1
