"""The decoders of Gemma 3 and Gemma 4 against transformers, and the memory that their windows keep."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import foveal
from foveal.checkpoint.source import Checkpoint
from foveal.engine.lookup import Lookup
from foveal.families.gemma_text import Gemma3TextSettings, Gemma4TextSettings, UnifiedTextSettings
from foveal.manifest import read_manifest, tuned
from foveal.runtime import devices, kernels
from foveal.runtime.runners.runner import Segment
from foveal.runtime.state.pages import PAGE
from tests.support.adapters import train
from tests.support.checkpoints import copy, edit_json, edit_tensors
from tests.support.engine import count_work, forced_together
from tests.support.forced_answers import relative_error
from tests.support.gemma_decoders import DECODERS, WINDOW, gemma_decoder
from tests.support.helpers import assert_same_model, cli, prompt_ids
from tests.support.oracle import Oracle
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

needs_kernels = pytest.mark.skipif(not kernels.runnable(), reason="this CPU runs no build of the kernels")
proof = pytest.mark.proof
BOTH_RUNNERS = ["f32", pytest.param("int8", marks=needs_kernels)]


def letters(count, seed=0):
    """About as many tokens."""
    return "".join(np.random.default_rng(seed).choice(list("zqxjkvbwZQXJKVBW"), count))


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


QUESTION = chat(letters(290))  # two chunks, and the answer crosses into another page
FORCED = list(range(40, 70))
oracle_of = cache(Oracle)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: gemma_decoder(tmp_path_factory.mktemp(name), name))


@cache
def reference_logits(checkpoint):
    """transformers' logits before each of the forced tokens, from one pass over all of them."""
    oracle = oracle_of(checkpoint)
    ids = oracle.inputs(QUESTION)["input_ids"][0].tolist() + FORCED[:-1]
    with torch.no_grad():
        return oracle.model(torch.tensor([ids])).logits[0, -len(FORCED) :].numpy()


def error(model, checkpoint):
    """The length of each step's error over the length of the reference's logits, averaged."""
    theirs, ours = reference_logits(checkpoint), np.array(model._forced(QUESTION, [], {}, FORCED))
    return relative_error(ours, theirs)


@pytest.mark.parametrize("name", DECODERS)
def test_every_step_of_an_answer(name, saved):
    model = foveal.load(saved(name), precision="f32")
    ours = model._forced(QUESTION, [], {}, FORCED)
    np.testing.assert_allclose(ours, reference_logits(saved(name)), rtol=0, atol=1e-3)
    assert_same_model(model, oracle_of(saved(name)), chat("Hi"), tokens=3)


LIMITS = {"f32": 1e-4, "f16": 0.02, "int8": 0.1, "int4": 0.5}  # of the error, as quantisation explains it
FORMS = [
    ("int8", "kernels"),
    ("f16", "cuda"),
    *(
        pytest.param(*each, marks=proof)
        for each in [("int4", "kernels"), ("int8", "stock"), ("int8", "cuda")]
    ),
]


@pytest.mark.parametrize(("precision", "form"), FORMS)
@pytest.mark.parametrize("name", ["third", "everything"])
def test_every_precision_in_every_form(name, precision, form, saved, monkeypatch, tmp_path):
    checkpoint = saved(name)
    if form == "kernels" and not kernels.runnable():
        pytest.skip("this CPU runs no build of the kernels")
    if form == "stock":
        monkeypatch.setenv("FOVEAL_KERNELS", "off")
    if form == "cuda":
        monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
        if name == "everything":  # only a real GPU has the experts' GELU gate
            checkpoint = gemma_decoder(tmp_path / name, name, hidden_activation="silu")
    target = "cuda" if form == "cuda" else "cpu"
    model = foveal.load(foveal.export(checkpoint, tmp_path / "folder", target=target, precision=precision))
    assert [bool(stage.kernels) for stage in model._engine.graphs.stages] == [form == "kernels"]
    assert error(model, checkpoint) < LIMITS[precision]


def test_a_stream_past_the_range_of_f16(saved, monkeypatch, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.post_feedforward_layernorm.weight"] *= 1e5
        tensors["model.layers.0.post_feedforward_layernorm.weight"].clamp_(-6e4, 6e4)

    edit_tensors(checkpoint := copy(saved("third"), tmp_path / "large"), enlarge)
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    model = foveal.load(foveal.export(checkpoint, tmp_path / "folder", target="cuda", precision="f16"))
    ids = oracle_of(checkpoint).inputs(QUESTION)["input_ids"]
    assert oracle_of(checkpoint).model(ids, output_hidden_states=True).hidden_states[1].abs().max() > 1e5
    assert error(model, checkpoint) < LIMITS["f16"]


@needs_kernels
def test_windows_the_cap_and_the_experts_run_in_the_kernels(saved, tmp_path):
    folder = foveal.export(saved("everything"), tmp_path, precision="int8")
    graph = ir.load(tuned(folder / "decoder.onnx"), format="protobuf").graph
    attention = [node for node in graph if node.op_type == "PagedAttention"]
    assert [node.attributes.get_int("window") for node in attention] == [WINDOW, None, WINDOW, WINDOW, None]
    assert [node.inputs[9].name for node in attention] == ["token_offsets"] * 3 + ["wanted_token_offsets"] * 2
    kinds = {node.op_type for node in graph}
    assert "SoftCap" in kinds and not {"GroupQueryAttention", "Tanh", "MatMulNBits"} & kinds
    assert read_manifest(folder).format == 5


def in_weights(suffix, change):
    """Takes a part out of the model by giving it weights with which it does nothing."""

    def remove(checkpoint, monkeypatch):
        edit_tensors(checkpoint, lambda all_: [change(all_[name]) for name in all_ if name.endswith(suffix)])

    return remove


def in_decoder(change):
    def remove(checkpoint, monkeypatch):
        for kind in (Gemma3TextSettings, Gemma4TextSettings):
            whole = kind.decoder
            monkeypatch.setattr(kind, "decoder", lambda self, whole=whole, **how: change(whole(self, **how)))

    return remove


def in_windows(**changes):
    return in_decoder(
        lambda c: replace(c, windows=replace(c.windows, form=replace(c.windows.form, **changes)))
    )


def in_multipliers(**changes):
    return in_decoder(lambda config: replace(config, multipliers=replace(config.multipliers, **changes)))


def in_rope(kind, **changes):
    def remove(checkpoint, monkeypatch):
        ropes = json.loads((checkpoint / "config.json").read_text())["rope_parameters"]
        edit_json(checkpoint / "config.json", rope_parameters=ropes | {kind: ropes[kind] | changes})

    return remove


def ones(tensor):
    tensor.fill_(1)


REMOVALS = {
    "the window": ("sharing", in_windows(window=2000)),
    "one key of the window": ("third", in_windows(window=WINDOW - 1)),
    "the windows' own theta": ("third", in_rope("sliding_attention", rope_theta=1e3)),
    "the linear factor": ("third", in_rope("full_attention", factor=1.0)),
    "the still pairs": ("mixture", in_rope("full_attention", partial_rotary_factor=1.0)),
    "the offset of the gains": ("third", in_decoder(lambda config: replace(config, gain_offset=0.0))),
    "the scale of the scores": ("third", in_multipliers(attention=None)),
    "the scale of the embeddings": ("sharing", in_multipliers(text_embedding=1.0)),
    "the cap": ("sharing", in_decoder(lambda config: replace(config, logit_cap=None))),
    "the values' norm": ("sharing", in_decoder(lambda config: replace(config, value_norm=False))),
    "the right cache to share": (
        "sharing",
        in_decoder(lambda c: replace(c, shared_kv=replace(c.shared_kv, sources={3: 0, 4: 1}))),
    ),
    "the layers' scalars": ("sharing", in_weights("layer_scalar", ones)),
    "the per-layer table": ("sharing", in_weights("embed_tokens_per_layer.weight", torch.Tensor.zero_)),
    "the per-layer projection": (
        "sharing",
        in_weights("per_layer_projection_norm.weight", torch.Tensor.zero_),
    ),
    "the experts": ("mixture", in_weights("experts.down_proj", torch.Tensor.zero_)),
    "the experts' factors": ("mixture", in_weights("per_expert_scale", ones)),
    "the router's gain": ("mixture", in_weights("router.scale", ones)),
}


@pytest.mark.parametrize("precision", [pytest.param("f32", marks=proof), BOTH_RUNNERS[1]])
@pytest.mark.parametrize("part", REMOVALS)
def test_the_comparison_fails_when_a_part_is_removed(part, precision, saved, tmp_path, monkeypatch):
    name, remove = REMOVALS[part]
    remove(checkpoint := copy(saved(name), tmp_path / "checkpoint"), monkeypatch)
    model = foveal.load(foveal.export(checkpoint, tmp_path / "folder", precision=precision))
    assert error(model, saved(name)) > 1.5 * LIMITS[precision]


@pytest.mark.parametrize("precision", BOTH_RUNNERS)
def test_unequal_requests_in_a_batch_get_their_own_logits(precision, saved):
    requests = [
        {"prompt": letters(count, count), "media": [], "max_tokens": tokens}
        for count, tokens in [(3, 100), (600, 9), (140, 70)]
    ]
    together = forced_together(foveal.load(saved("sharing"), precision=precision), requests)
    for request, logits in zip(requests, together, strict=True):
        (alone,) = forced_together(foveal.load(saved("sharing"), precision=precision), [request])
        np.testing.assert_allclose(logits, alone, rtol=0, atol=1e-3 if precision == "f32" else 0)


@pytest.mark.parametrize("precision", BOTH_RUNNERS)
def test_a_rejected_guess_leaves_no_trace(precision, saved, monkeypatch):
    guesses, guess = [], Lookup.guess
    monkeypatch.setattr(Lookup, "guess", lambda *given: guesses.append(guess(*given)) or guesses[-1])
    models = [
        foveal.load(saved("sharing"), precision=precision, prompt_lookup=each) for each in (True, False)
    ]
    prompt = prompt_ids(models[0], QUESTION)
    # The answer quotes the prompt, which causes guesses, and then departs from it, which rejects some.
    answer = [token for at in range(10, 200, 12) for token in [*prompt[at : at + 6], 50]]
    guessed, plain = (each._forced(QUESTION, [], {}, answer) for each in models)
    assert sum(map(len, guesses)) > 40
    np.testing.assert_allclose(guessed, plain, rtol=0, atol=1e-3 if precision == "f32" else 0)


@pytest.mark.parametrize("precision", BOTH_RUNNERS)
def test_a_window_keeps_only_its_own_tokens(precision, saved):
    model = foveal.load(saved("sharing"), precision=precision, cache_mb=0)
    (memory,), held = model._engine.graphs.state.parts, []

    def note(logits):
        held.extend(memory.lengths[each] - memory.starts[each] for each in memory.lengths)
        return 50

    model._engine.submit(job := model._job(letters(1500), [], {"max_tokens": 80}, note))
    model._engine.run_until(lambda: job.outcome)
    assert max(held[1:]) < WINDOW + PAGE + 8 and len(held) == 80
    if precision == "f32":
        assert memory.capacity_of(windowed=True) < 500 < 1500 < memory.capacity_of(windowed=False)
    else:
        assert memory._caches[1].tables.in_use.end <= 7 < 24 <= memory._caches[0].tables.in_use.end


@pytest.mark.parametrize("precision", BOTH_RUNNERS)
def test_a_prefix_is_reused_only_where_its_window_is_kept(precision, saved):
    model, cold = (foveal.load(saved("sharing"), precision=precision, cache_mb=size) for size in (100, 0))
    text, work = letters(700), count_work(model)
    model._forced(chat(text), [], {}, FORCED * 5)  # by its end, the window has left the prompt
    for messages, is_reused in [
        (chat(text), True),
        (chat(text, "Another answer.", "Why?"), True),
        (chat(text[:400] + " Or else?"), False),
        (chat(text[:400] + " And now?"), True),  # the last prompt showed where this one would part
    ]:
        work["runs"].clear()
        ours, theirs = (each.logits(messages) for each in (model, cold))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 if precision == "f32" else 0)
        assert (sum(tokens for _, tokens, _ in work["runs"]) < 60) == is_reused


@pytest.mark.parametrize("precision", BOTH_RUNNERS)
@pytest.mark.parametrize("name", ["third", "sharing"])
def test_runs_of_tokens_that_see_each_other(name, precision, saved, tmp_path, monkeypatch):
    """The first run is longer than the window, and the second lies after pages that were dropped."""
    layers = frozenset(range(DECODERS[name][1]["num_hidden_layers"]))
    in_decoder(lambda config: replace(config, two_way_layers=layers))(None, monkeypatch)
    graphs = foveal.load(foveal.export(saved(name), tmp_path, precision=precision))._engine.graphs
    ids, runs = (
        np.random.default_rng(0).integers(3, 300, 300),
        [range(3, 40), range(250, 270), range(271, 298)],
    )
    graphs.state.start(0)
    for start, stop in [(0, 245), (245, 300)]:
        own = [range(run.start - start, run.stop - start) for run in runs if start <= run.start < stop]
        segment = Segment(0, stop - start, logits=int(stop == 300), two_way=own)
        (ours,) = graphs.run([segment], graphs.embed(ids[start:stop]), np.arange(start, stop)[None])

    def theirs(runs):
        places = np.arange(len(ids))
        seen = places <= places[:, None]
        for run in runs:
            seen[run.start : run.stop, run.start : run.stop] = True
        kinds = {"full_attention": seen, "sliding_attention": seen & (places > places[:, None] - WINDOW)}
        masks = {kind: torch.tensor(each)[None, None] for kind, each in kinds.items()}
        with torch.no_grad():
            return (
                oracle_of(saved(name))
                .model(torch.tensor(ids[None]), attention_mask=masks)
                .logits[0, -1]
                .numpy()
            )

    right, causal = (
        np.linalg.norm(ours[0] - each) / np.linalg.norm(each) for each in map(theirs, (runs, []))
    )
    assert right < LIMITS[precision] < causal / 1.5


def test_stages_and_the_text_only_form(saved, tmp_path):
    for precision in ("f32", "int8"):  # the first stages have only windows
        staged = foveal.export(saved("third"), tmp_path / precision, precision=precision, stages=3)
        assert error(foveal.load(staged), saved("third")) < LIMITS[precision]
    alone = foveal.export(saved("sharing"), tmp_path / "text", precision="f32", text_only=True)
    assert error(foveal.load(alone), saved("sharing")) < LIMITS["f32"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("third", {"target": "static"}, "sliding-window attention.*fixed shapes"),
        ("third", {"target": "genai"}, "sliding-window attention.*onnxruntime-genai"),
        ("sharing", {"stages": 2}, "cannot be cut into stages, because its last layers read"),
        ("sharing", {"precision": "int4", "calibrate": True}, "Calibration runs each layer alone"),
    ],
)
def test_what_it_cannot_do_is_refused_before_the_weights_are_fetched(
    name, options, message, saved, tmp_path, monkeypatch
):
    checkpoint = saved(name)
    monkeypatch.delattr(Checkpoint, "shards")
    with pytest.raises(foveal.ModelError, match=message):
        foveal.export(checkpoint, tmp_path, **options)


@proof
def test_calibration_with_windows(saved, tmp_path):
    folders = [
        foveal.export(saved("third"), tmp_path / str(on), precision="int4", calibrate=on)
        for on in (True, False)
    ]
    calibrated, plain = (error(foveal.load(each), saved("third")) for each in folders)
    assert calibrated < plain


def test_lora_verify_and_inspect(saved, tmp_path):
    oracle = train(saved("sharing"), tmp_path, target_modules="all-linear")
    assert_same_model(foveal.load(tmp_path, precision="f32"), oracle, chat("Hello"), tokens=3)
    report = verify(saved("everything"), precision="f32")
    assert (report.first_difference, report.stages[-1].name) == (None, "greedy text")
    facts = json.loads(cli("inspect", saved("everything"), "--json").stdout)
    assert (facts["family"], facts["kernels"]) == ("gemma4_text", kernels.chosen())


def test_the_first_configs_spell_the_same_decoders():
    third = {
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    fourth = {"global_head_dim": 384, "num_global_key_value_heads": 2}
    for ours, theirs, config in [
        (Gemma3TextSettings, hf.Gemma3TextConfig, {}),
        (Gemma3TextSettings, hf.Gemma3TextConfig, third | {"sliding_window_pattern": 4}),
        (Gemma4TextSettings, hf.Gemma4TextConfig, {}),
        (Gemma4TextSettings, hf.Gemma4TextConfig, fourth | {"num_hidden_layers": 8}),
        (Gemma4TextSettings, hf.Gemma4TextConfig, fourth | {"attention_k_eq_v": True}),
        (UnifiedTextSettings, hf.Gemma4UnifiedTextConfig, {}),
    ]:
        saved_today = theirs(**config).to_dict()
        assert ours.model_validate(config).decoder() == ours.model_validate(saved_today).decoder()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("third", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("third", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("third", {"rope_scaling": {"rope_type": "yarn"}}, "rope_type"),
        ("third", {"layer_types": ["full_attention"]}, "1 entries for 3 layers"),
        ("sharing", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("sharing", {"num_kv_shared_layers": 4}, "no KV cache to share"),
        ("sharing", {"per_layer_config": {"1": {"head_dim": 32}}}, "must change them all alike"),
        ("sharing", {"per_layer_config": {"1": {"sliding_window": 32}}}, "sliding_window"),
        ("mixture", {"top_k_experts": 7}, "up to num_experts"),
    ],
)
def test_settings_of_another_model_are_refused(name, change, message, saved, tmp_path):
    edit_json((checkpoint := copy(saved(name), tmp_path / name)) / "config.json", **change)
    with pytest.raises(foveal.ModelError, match=message):
        foveal.export(checkpoint, tmp_path / "folder")


def test_an_adapter_may_also_change_layers_that_never_run(saved, tmp_path):
    oracle = train(saved("sharing"), tmp_path, target_modules=["q_proj", "k_proj"])
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    own = {name: each for name, each in tensors.items() if "layers.0.self_attn.k_proj" in name}
    idle = {name.replace("layers.0", "layers.3"): each.clone() for name, each in own.items()}
    save_file(tensors | idle, path)
    assert_same_model(foveal.load(tmp_path, precision="f32"), oracle, chat("Hello"), tokens=2)
    save_file(idle, path)
    with pytest.raises(foveal.ModelError, match="has no place in the base model"):
        foveal.load(tmp_path, precision="f32")
