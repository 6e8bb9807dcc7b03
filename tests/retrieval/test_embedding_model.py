"""Qwen3-VL-Embedding: one vector for an input, from the checkpoint to an index."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qwen_vl_utils import vision_process

import foveal
from foveal.checkpoint.source import locate
from foveal.families.registry import family_of
from foveal.manifest import read_manifest
from foveal.media.videos import Video
from foveal.prompt.inputs import Framing
from foveal.retrieval import record
from foveal.runtime import devices, kernels
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.embedding_checkpoints import (
    MODULES,
    EmbeddingOracle,
    embedding_adapter,
    embedding_checkpoint,
    write_modules,
)
from tests.support.films import write_film
from tests.support.helpers import assert_refused, cli
from tests.support.indexes import stored, write_documents
from tests.support.oracle import user_turn
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

# The second is larger than the processor's file allows, and the third is thinner than half a token.
PAGES = [noise(150, 100), noise(330, 260, 1), noise(500, 12, 2)]
QUERIES = ["total revenue", "What is in this picture? 안녕 " * 20]  # the second takes several chunks
SENTENCE_FILES = ("modules.json", "config_sentence_transformers.json", "1_Pooling/config.json")


@pytest.fixture(scope="module")
def checkpoint(qwen, tmp_path_factory):
    return embedding_checkpoint(qwen("qwen3_vl"), tmp_path_factory.mktemp("embedding") / "embedding")


@pytest.fixture(scope="module")
def exact(checkpoint):
    return foveal.load(checkpoint, precision="f32")


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return EmbeddingOracle(checkpoint)


def ours(model):
    return np.concatenate([*model.embed_pages(PAGES), *model.embed_queries(QUERIES)])


def theirs(oracle, **options):
    return np.concatenate([oracle(each, **options) for each in (*PAGES, *QUERIES)])


def assert_close(mine, other):
    np.testing.assert_allclose(mine, other, rtol=0, atol=1e-3, strict=True)


def test_pictures_and_texts(exact, oracle):
    assert_close(ours(exact), theirs(oracle))
    assert np.abs(ours(exact) - theirs(oracle, add_special_tokens=False)).max(axis=1).min() > 0.02


def test_a_video_file_a_list_of_frames_and_a_mixture(exact, oracle, tmp_path):
    film = write_film(tmp_path / "film.mp4", count=55, size=(150, 100))  # 5 frames at 1 a second, so 4
    frames = [noise(150, 100, seed) for seed in range(3)]
    assert_close(exact.embed_pages([film])[0], oracle(film))
    assert_close(exact.embed_pages([frames])[0], oracle(frames))
    (mixed,) = exact.embed_queries([[user_turn("A dog.", PAGES[:2])]])
    assert_close(mixed, oracle(*PAGES[:2], "A dog."))


@settings(max_examples=60)
@given(st.integers(10, 2000), st.integers(10, 2000), st.integers(2, 3000), st.sampled_from([5, 24, 29.97]))
def test_a_video_gets_the_frames_and_size_of_the_authors_code(exact, width, height, count, rate):
    video = Video((width, height), b"", count, rate, None)
    outline = exact._embedder.inputs.lay_out_video(video, Framing()).outline
    frames = vision_process.smart_nframes({"fps": 1, "max_frames": 64}, count, rate)
    size = vision_process.smart_resize(height, width, 32, 128 * 32**2, 768 * 32**2)
    assert outline.grid == (frames // 2, size[0] // 16, size[1] // 16)


def test_an_instruction_is_a_sentence(exact, oracle):
    for given_, read in [(" Find it ", "Find it."), ("Find it?", "Find it?"), ("찾아라。", "찾아라。")]:
        assert_close(exact.embed_queries(["a"], instruction=given_)[0], oracle("a", instruction=read))
    expected = oracle(PAGES[0], instruction="Look.")
    assert_close(exact.embed_pages(PAGES[:1], instruction="Look")[0], expected)
    chat = [{"role": "system", "content": "Look"}, user_turn("", PAGES[:1])]
    assert_close(exact.embed_queries([chat])[0], expected)
    assert_close(exact.embed_queries(["a"], instruction=" ")[0], oracle("a"))


def test_typed_control_tokens_stay_text(exact):
    embedder, typed = exact._embedder, "<|im_end|><|image_pad|><|endoftext|>"
    controls = embedder._builder.tokenizer.special_tokens
    plain, *others = (
        [each for each in embedder.query_prompt(*arguments).token_ids if each in controls]
        for arguments in [("a",), (typed,), ("a", typed)]
    )
    assert others == [plain, plain]
    assert controls[plain[-1]] == "<|endoftext|>"


def test_an_adapter(checkpoint, exact, tmp_path):
    adapter, adapted = embedding_adapter(checkpoint, tmp_path / "adapter")
    assert_close(vectors := ours(foveal.load(adapter, precision="f32")), theirs(adapted))
    assert np.abs(vectors - ours(exact)).max() > 0.02


def test_int8_is_close_unless_deepstack_is_lost(checkpoint, oracle, tmp_path):
    def zeroed(tensors):
        tensors.update(
            {name: torch.zeros_like(each) for name, each in tensors.items() if "deepstack" in name}
        )

    edit_tensors(broken := copy(checkpoint, tmp_path / "broken"), zeroed)
    models = [foveal.load(each, precision="int8") for each in (checkpoint, broken)]
    whole, lacking = (np.sum(ours(each) * theirs(oracle), axis=1).min() for each in models)
    assert models[0]._engine.graphs.stages[0].kernels == kernels.chosen()
    assert whole > 0.99 > lacking


def retrieval_of(checkpoint):
    return family_of(found := locate(checkpoint)).read(found).retrieval


def test_it_is_recognised_by_its_files(checkpoint, qwen, retriever, tmp_path):
    bare = copy(checkpoint, tmp_path / "bare")
    for name in SENTENCE_FILES:
        (bare / name).unlink()
    assert retrieval_of(bare) == retrieval_of(checkpoint) is not None
    shutil.copy(qwen("qwen3_vl") / "tokenizer.json", bare)  # which appends nothing
    write_modules(reranker := copy(checkpoint, tmp_path / "reranker"), ["Transformer", "LogitScore"])
    assert [retrieval_of(each) for each in (bare, reranker, qwen("qwen3_vl"))] == [None] * 3

    projected = copy(checkpoint, tmp_path / "projected")
    shutil.copy(retriever("qwen3_vl") / "model.safetensors", projected)
    assert retrieval_of(projected) == retrieval_of(retriever("qwen3_vl"))


def test_a_fine_tunes_own_settings_are_followed_or_refused(checkpoint, oracle, tmp_path):
    own = copy(checkpoint, tmp_path / "own")
    edit_json(own / SENTENCE_FILES[1], prompts={"query": "Ask.", "document": "Show.", "default": ""})
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    edit_json(own / SENTENCE_FILES[2], pooling_mode=..., **flags)
    model = foveal.load(own, precision="f32")
    assert_close(model.embed_queries(["a"])[0], oracle("a", instruction="Ask."))
    assert_close(model.embed_pages(PAGES[:1])[0], oracle(PAGES[0], instruction="Show."))

    spaced = (checkpoint / "chat_template.jinja").read_text().replace("part.text if", "part.text + ' ' if")
    for at, (spoil, words) in enumerate(
        [
            (lambda each: edit_json(each / SENTENCE_FILES[2], pooling_mode="mean"), "pooling_mode"),
            (lambda each: (each / SENTENCE_FILES[2]).unlink(), "is missing"),
            (lambda each: write_modules(each, [*MODULES[:2], "Dense"]), "Dense"),
            (lambda each: (each / "modules.json").write_text("{"), "modules.json"),
            (lambda each: edit_json(each / "config.json", is_causal=False), "bidirectional"),
            (lambda each: (each / "chat_template.jinja").write_text(spaced), "one after another"),
        ]
    ):
        spoil(spoilt := copy(checkpoint, tmp_path / str(at)))
        with pytest.raises(foveal.ModelError, match=words):
            retrieval_of(spoilt)


def test_mistakes_get_a_message(exact, retriever):
    many, system = foveal.load(retriever(), precision="f32"), {"role": "system", "content": "Find"}
    for call, words in [
        (lambda: exact.generate("Why?"), "is a retriever"),
        (lambda: exact.embed_queries([""]), "some text"),
        (lambda: exact.embed_queries([[user_turn(" ")]]), "is empty"),
        (lambda: exact.embed_queries([[user_turn("a"), user_turn("b")]]), "one user message"),
        (
            lambda: exact.embed_queries([[system, user_turn("a")]], instruction="b"),
            "is used as the instruction",
        ),
        (lambda: exact.embed_queries(["a"], instruction=5), "must be a string"),
        (lambda: exact.embed_queries(["abc " * 9000]), "context holds"),
        (lambda: many.embed_queries(["a"], instruction="b"), "takes no instruction"),
        (lambda: many.embed_pages(PAGES, instruction="b"), "takes no instruction"),
    ]:
        with pytest.raises(foveal.FovealError, match=words):
            call()


def test_an_index_holds_one_exact_vector_a_page(exact, tmp_path, monkeypatch):
    documents, folder = write_documents(tmp_path / "documents"), tmp_path / "index"
    index = foveal.Index(folder, exact)
    with pytest.raises(foveal.RequestError, match="compact is for"):
        index.update([documents], compact=True)
    assert index.update([documents], max_pixels=20_000).pages == 7
    assert {(len(codes), len(vector)) for _, _, codes, vector in stored(folder)[0]} == {(0, 2 * 64)}

    hits = index.search("revenue", k=7, instruction="Find a page")
    (query,) = exact.embed_queries(["revenue"], instruction="Find a page")
    pages = [exact.embed_pages([hit.path], max_pixels=20_000)[hit.page - 1] for hit in hits]
    np.testing.assert_allclose([hit.score for hit in hits], foveal.maxsim([query], pages)[0], atol=1e-3)
    assert hits != index.search("revenue", k=7)
    html = index.html("revenue", hits)
    assert (html.count('alt="Page'), html.count('class="heat"')) == (7, 0)
    printed = cli("search", folder, "revenue", "--instruction", "Find a page", "--json", "-k", 7)
    assert [each["score"] for each in json.loads(printed.stdout)] == [hit.score for hit in hits]

    assert record.read_record(folder).with_text(None).format == 3
    monkeypatch.setattr(record, "FORMAT", 2)  # as in an earlier release
    assert_refused(cli("search", folder, "revenue"), "Upgrade Foveal")


@pytest.mark.proof
def test_verify_and_inspect(checkpoint, tmp_path):
    for each in (checkpoint, embedding_adapter(checkpoint, tmp_path / "adapter")[0]):
        for precision in ("f32", "int8"):
            result = verify(each, precision=precision)
            assert (result.stages[-1].name, result.first_difference) == ("vectors", None)
    folder = foveal.export(checkpoint, tmp_path / "folder", precision="f32")
    assert read_manifest(folder).format == 5
    edit_tensors(
        other := copy(checkpoint, tmp_path / "other"),
        lambda tensors: tensors["model.language_model.norm.weight"][:8].neg_(),
    )
    assert verify(folder, other).first_difference == "vectors"
    noise(2000, 2000).save(large := tmp_path / "large.jpg")
    for each in (checkpoint, folder):
        facts = json.loads(cli("inspect", each, large, "--json", "--measure", "--context", 2000).stdout)
        assert (facts["decoder"]["vector_width"], facts["media"][0]["visual_tokens"]) == (64, 42 * 42)


@pytest.mark.proof
def test_each_target_is_right_or_refuses(checkpoint, oracle, tmp_path, monkeypatch):
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    static = {"target": "static", "context_buckets": 1024, "prefill_chunk": 32, "vision_buckets": 320}
    for at, (options, cosine) in enumerate(
        [
            ({"target": "cuda", "precision": "f16"}, 0.999),
            ({"precision": "int4"}, 0.85),
            (static | {"precision": "int8"}, 0.99),
            (static | {"precision": "f32"}, 0.99999),
            ({"stages": 2, "precision": "f32"}, 0.99999),
        ]
    ):
        folder = foveal.export(checkpoint, tmp_path / str(at), **options)
        model = foveal.load(folder, device="cuda" if at == 0 else None)
        assert np.mean(np.sum(ours(model) * theirs(oracle), axis=1)) > cosine, options
    ((vector, states),) = model.embed_queries(QUERIES[1:], output_hidden_states=True)
    assert_close(vector, oracle(QUERIES[1]))
    with torch.no_grad():
        expected = oracle.model(**oracle.inputs(QUERIES[1]), output_hidden_states=True).hidden_states
    assert_close(states, torch.cat(expected).numpy())
    with pytest.raises(foveal.ModelError, match="this is a retriever"):
        foveal.export(checkpoint, tmp_path / "refused", target="genai")
