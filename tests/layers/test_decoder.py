"""The decoder's three-axis positions, additions and layer ranges, against transformers."""

from dataclasses import replace

import numpy as np
import torch
import transformers as hf

from foveal.checkpoint.source import locate
from foveal.checkpoint.tensors import Tensors
from foveal.families.registry import family_of
from foveal.graph.builder import Graph
from foveal.graph.data import writing_all
from foveal.layers.decoder import decoder, logits_head, no_head
from foveal.runtime.devices.sessions import open_on_host
from tests.support.checkpoints import DECODER, text_checkpoint

TOKENS = 10
RANDOM = np.random.default_rng(0)
X, ADDITION = RANDOM.standard_normal((2, 1, TOKENS, 64), np.float32)
RUNNING = np.arange(TOKENS)[None, None]


def run(path, tmp_path, head, feed, axes=None, additions=0, **options):
    checkpoint = locate(path)
    blueprint = family_of(checkpoint).read(checkpoint)
    config = replace(blueprint.decoder, additions=additions)
    if axes:
        config = replace(config, rope=replace(config.rope, axes=axes))
    g = Graph(tmp_path / "graph.onnx", Tensors(checkpoint.shards()), "f32", "cpu")
    decoder(g, config, blueprint.names, head, **options)
    with writing_all(g.pending, int):
        g.save()
    session = open_on_host(tmp_path / "graph.onnx", 1)
    known = {
        "position_ids": RUNNING,
        "new_lengths": np.int32([TOKENS]),
        "last_indices": np.int32([TOKENS - 1]),
        "longest": np.array(TOKENS, np.int32),
        "wanted": np.arange(TOKENS),
        **feed,
    }
    empty_cache = np.zeros((1, 2, TOKENS, 16), np.float32)
    return session.run(None, {each.name: known.get(each.name, empty_cache) for each in session.get_inputs()})[
        -1
    ]


@torch.no_grad()
def test_three_axes_match_qwen2_vl(tmp_path):
    checkpoint = text_checkpoint(tmp_path / "qwen2", "qwen2")
    plain = hf.AutoModelForCausalLM.from_pretrained(checkpoint)
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
    reference = hf.Qwen2VLTextModel(hf.Qwen2VLTextConfig(**DECODER, rope_parameters=rope)).eval()
    reference.load_state_dict(plain.model.state_dict())
    positions = RANDOM.integers(0, 30, (3, 1, TOKENS))
    hidden = reference(inputs_embeds=torch.tensor(X), position_ids=torch.tensor(positions)).last_hidden_state
    feed = {"inputs_embeds": X, "position_ids": positions}
    logits = run(checkpoint, tmp_path, logits_head, feed, axes=(0, 0, 1, 1, 1, 2, 2, 2))
    np.testing.assert_allclose(logits, plain.lm_head(hidden), atol=1e-3)


@torch.no_grad()
def test_two_stages_with_an_addition_match_one_model(llama, tmp_path):
    reference = hf.AutoModelForCausalLM.from_pretrained(llama)
    reference.model.layers[0].register_forward_hook(lambda _, __, output: output + torch.tensor(ADDITION))
    feed = {"inputs_embeds": X, "addition.0": ADDITION}
    hidden = run(llama, tmp_path, no_head, feed, layers=range(1), additions=1)
    logits = run(llama, tmp_path, logits_head, {"inputs_embeds": hidden}, layers=range(1, 2), additions=1)
    np.testing.assert_allclose(logits, reference(inputs_embeds=torch.tensor(X)).logits, atol=1e-3)
