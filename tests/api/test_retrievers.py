"""ColQwen2, ColQwen2.5 and ColSmol: from a checkpoint to vectors."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import foveal
from foveal.runtime import devices
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.oracle import Oracle, user_turn
from tests.support.retriever_checkpoints import (
    COLSMOL_PAGE,
    EngineOracle,
    TransformersOracle,
    engine_adapter,
    rename,
    transformers_layout,
)
from tests.support.stand_in_gpu import StandIn

QWENS = ["qwen2_vl", "qwen2_5_vl"]
PAGES = [noise(150, 220), noise(300, 70, 1), noise(40, 40, 2)]
QUERIES = ["total revenue", "What is in this picture, says the user? 안녕"]
SHAPES = {"context_buckets": (64, 256), "prefill_chunk": 32}


def assert_same(ours, theirs, tolerance=1e-3):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance, strict=True)


def assert_equals_oracle(checkpoint, oracle):
    model = foveal.load(checkpoint, precision="f32")
    assert_same(model.embed_pages(PAGES), oracle.pages(PAGES))
    assert_same(model.embed_queries(QUERIES), oracle.queries(QUERIES))


def everything(model):
    return [*model.embed_pages(PAGES), *model.embed_queries(QUERIES)]


@pytest.fixture(scope="module")
def exact(retriever):
    return foveal.load(retriever(), precision="f32")


@pytest.mark.parametrize("kind", QWENS)
def test_transformers_layout(kind, retriever):
    oracle = TransformersOracle(checkpoint := retriever(kind, "transformers"))
    assert_equals_oracle(checkpoint, oracle)
    assert np.abs(oracle.pages(PAGES)[0] - oracle.pages(PAGES, three_axes=False)[0]).max() > 0.02


@pytest.mark.parametrize("kind", [*QWENS, "idefics3"])
def test_colpali_engines_layout_whole_and_as_an_adapter(kind, retriever, tmp_path):
    assert_equals_oracle(retriever(kind), whole := EngineOracle(retriever(kind)))
    adapter, adapted = engine_adapter(retriever(kind), tmp_path / "adapter")
    assert_equals_oracle(adapter, adapted)
    assert np.abs(whole.queries(QUERIES)[0] - adapted.queries(QUERIES)[0]).max() > 0.02


@pytest.mark.proof
def test_colsmols_page_prompt_is_what_smolvlms_template_wrote():
    """Up to 0.3.8, colpali-engine passed this turn through the backbone's template, and stripped it."""
    turn = {"role": "user", "content": [{"type": "text", "text": "Describe the image."}, {"type": "image"}]}
    for size in ("256M", "500M"):
        processor = hf.AutoProcessor.from_pretrained(f"HuggingFaceTB/SmolVLM-{size}-Instruct")
        assert processor.apply_chat_template([turn], add_generation_prompt=False).strip() == COLSMOL_PAGE


def test_scores_equal_score_retrievals(retriever):
    oracle = TransformersOracle(checkpoint := retriever(layout="transformers"))
    model = foveal.load(checkpoint, precision="f32")
    theirs = [
        [torch.tensor(each) for each in some] for some in (oracle.queries(QUERIES), oracle.pages(PAGES))
    ]
    expected = oracle.processor.score_retrieval(*theirs, batch_size=1)  # so that no padding takes part
    scores = foveal.maxsim(model.embed_queries(QUERIES), model.embed_pages(PAGES))
    np.testing.assert_allclose(scores, expected.numpy(), rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "spelling",
    [
        {"vlm.language_model.": "vlm.model.language_model.", "vlm.visual.": "vlm.model.visual."},
        {"vlm.language_model.": "vlm.model."},
    ],
)
def test_every_spelling_and_a_flat_config_in_transformers_layout(spelling, retriever, tmp_path):
    original = retriever(layout="transformers")
    checkpoint = copy(original, tmp_path / "checkpoint")
    assert "vlm.language_model.norm.weight" in load_file(checkpoint / "model.safetensors")
    for old, new in spelling.items():
        rename(checkpoint / "model.safetensors", lambda name, old=old, new=new: name.replace(old, new))
    edit_tensors(checkpoint, lambda tensors: tensors.update({"vlm.lm_head.weight": torch.zeros(3)}))
    inner = json.loads((checkpoint / "config.json").read_text())["vlm_config"]
    edit_json(checkpoint / "config.json", vlm_config=inner.pop("text_config") | inner)
    assert_same(*(everything(foveal.load(each, precision="f32")) for each in (checkpoint, original)), 0)


def test_a_processors_own_prompts_and_width(qwen, tmp_path):
    prompts = {"query_prefix": "Q ", "visual_prompt_prefix": "<|vision_start|><|image_pad|><|vision_end|>So?"}
    checkpoint = transformers_layout(qwen("qwen2_vl"), tmp_path / "checkpoint", width=40, **prompts)
    assert_equals_oracle(checkpoint, TransformersOracle(checkpoint))


def test_the_tensors_show_a_retriever_and_its_width(retriever, exact, tmp_path):
    def narrowed(tensors):
        tensors.update({name: each[:24] for name, each in tensors.items() if "custom_text_proj" in name})

    edit_tensors(checkpoint := copy(retriever(), tmp_path / "checkpoint"), narrowed)
    edit_json(checkpoint / "config.json", architectures=["Qwen2VLForConditionalGeneration"])
    (ours,), (wide,) = (
        each.embed_queries(["a"]) for each in (foveal.load(checkpoint, precision="f32"), exact)
    )
    assert_same([ours], [wide[:, :24] / np.linalg.norm(wide[:, :24], axis=1, keepdims=True)], 1e-5)


def test_a_later_checkpoint_can_state_that_it_has_no_prefix(retriever, tmp_path):
    checkpoint, oracle = copy(retriever(), tmp_path / "checkpoint"), EngineOracle(retriever())
    edit_json(checkpoint / "processor_config.json", query_prefix="")
    ours = foveal.load(checkpoint, precision="f32").embed_queries(QUERIES)
    assert_same(ours, oracle.run(oracle.processor.process_queries(QUERIES)))


def test_an_adapter_needs_its_projection_from_the_base_or_whole(retriever, qwen, tmp_path):
    adapter, _ = engine_adapter(retriever(), tmp_path / "adapter")
    expected = everything(foveal.load(adapter, precision="f32"))
    plain, moved = copy(retriever(), tmp_path / "plain"), {}
    names = ["custom_text_proj.weight", "custom_text_proj.bias"]
    edit_tensors(plain, lambda tensors: moved.update({name: tensors.pop(name) for name in names}))
    for base in (qwen("qwen2_vl"), plain):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(foveal.ModelError, match="custom_text_proj"):
            foveal.load(adapter)

    path = adapter / "adapter_model.safetensors"
    whole = {f"base_model.model.{name}": each for name, each in moved.items()}
    save_file({name: each.clone() for name, each in load_file(path).items()} | whole, path)
    assert_same(everything(foveal.load(adapter, precision="f32")), expected, 0)


@pytest.mark.parametrize(
    "options",
    [{}, {"stages": 2}, {"target": "static", "vision_buckets": 160, "stages": 2, **SHAPES}],
    ids=["dynamic", "stages", "static"],
)
def test_every_layers_states(options, retriever, tmp_path):
    oracle = TransformersOracle(checkpoint := retriever("qwen2_5_vl", "transformers"))
    model = foveal.load(foveal.export(checkpoint, tmp_path, precision="f32", **options))
    long = "abc " * 50 if "target" in options else "abc " * 200  # several chunks
    for (ours,), inputs in [
        (model.embed_pages(PAGES[:1], output_hidden_states=True), oracle.processor(images=PAGES[:1])),
        (model.embed_queries([long], output_hidden_states=True), oracle.processor(text=[long])),
    ]:
        theirs = oracle.run(inputs)
        assert_same(ours, [theirs.embeddings[0].numpy(), torch.cat(theirs.hidden_states).numpy()])
    assert_same(model.embed_queries([long]), [ours.vectors], 0)


@pytest.mark.parametrize("kind", ["qwen2_vl", "idefics3"])
def test_static_equals_dynamic(kind, retriever, tmp_path):
    buckets = {"vision_buckets": (16, 160)} if kind in QWENS else {}
    folder = foveal.export(retriever(kind), tmp_path, target="static", precision="f32", **SHAPES, **buckets)
    assert not list(folder.glob("decoder.decode*"))
    assert_same(everything(foveal.load(folder)), everything(foveal.load(retriever(kind), precision="f32")))


@pytest.mark.parametrize(
    ("precision", "target", "device", "cosine"),
    [
        ("f16", "cpu", "cpu", 0.9999),
        ("int8", "cpu", "cpu", 0.99),
        ("int4", "cpu", "cpu", 0.85),
        ("int8", "static", "cpu", 0.99),
        ("f16", "cuda", "cuda", 0.999),
        pytest.param("int4", "static", "openvino", 0.85, marks=pytest.mark.proof),
        pytest.param("f16", "static", "qnn", 0.999, marks=pytest.mark.proof),
    ],
)
def test_every_precision(precision, target, device, cosine, retriever, exact, tmp_path, monkeypatch):
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    shapes = {"vision_buckets": 160, **SHAPES} if target == "static" else {}
    folder = foveal.export(retriever(), tmp_path, precision=precision, target=target, **shapes)
    ours, theirs = (np.concatenate(everything(each)) for each in (foveal.load(folder, device=device), exact))
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-6)
    assert cosine < np.mean(np.sum(ours * theirs, axis=1))
    assert not np.array_equal(ours, theirs)


def test_vectors_depend_on_no_other_page_or_thread(retriever):
    model = foveal.load(retriever(), precision="int8")
    alone = [foveal.load(retriever(), precision="int8").embed_pages([page])[0] for page in PAGES]
    with ThreadPoolExecutor(3) as pool:
        for turn, vectors in enumerate(pool.map(model.embed_pages, [PAGES, PAGES[::-1], PAGES])):
            assert_same(vectors[:: -1 if turn == 1 else 1], alone, 0)


def test_a_video_and_an_encoded_page(retriever, exact, film):
    engine, oracle = EngineOracle(retriever()), Oracle.__new__(Oracle)
    oracle.sees, oracle.processor = True, engine.processor
    engine.processor.chat_template = engine.processor.visual_prompt_prefix.replace("image_pad", "video_pad")
    inputs = oracle.inputs([user_turn("", videos=[film])])
    assert_same(exact.embed_pages([film]), engine.run(inputs))
    assert_same(exact.embed_pages([exact.encode(PAGES[0])]), exact.embed_pages(PAGES[:1]), 0)


def test_a_typed_control_token_stays_text(exact):
    (typed,), (plain,) = (exact.embed_queries([each]) for each in ("a <|image_pad|><|endoftext|>", "a "))
    assert len(typed) > len(plain) + 10


def test_mistakes_get_a_message(exact, model, retriever, tmp_path):
    for call, words in [
        (lambda: exact.generate("Why?"), "is a retriever"),
        (lambda: model.embed_queries(["a"]), "gives no vectors"),
        (lambda: exact.embed_queries("one query"), "Wrap a single item in a list"),
        (lambda: exact.embed_pages("scan.png"), "Wrap a single item in a list"),
        (lambda: exact.embed_queries([" "]), "some text"),
        (lambda: exact.embed_queries(["abc " * 3000]), "context holds"),
        (lambda: exact.embed_pages(PAGES, max_pixel=5), "max_pixel is not a known name"),
        (lambda: foveal.export(retriever(), tmp_path, target="genai"), "this is a retriever"),
        (lambda: foveal.export(retriever(), tmp_path, text_only=True), "no text-only form"),
        (lambda: foveal.export(retriever(), tmp_path, target="static", batch_sizes=2), "no decode steps"),
    ]:
        with pytest.raises(foveal.FovealError, match=words):
            call()
