"""ColQwen3 and ColQwen3.5, against colpali-engine."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

import foveal
from foveal.runtime import devices, kernels
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.helpers import cli
from tests.support.indexes import write_documents
from tests.support.qwen3_5_checkpoints import qwen3_5_checkpoint
from tests.support.retriever_checkpoints import EngineOracle, engine_adapter, engine_layout, rename
from tests.support.serving import image, serving
from tests.support.stand_in_gpu import StandIn
from tests.support.verification import verify

KINDS = ["qwen3_vl", "qwen3_5"]
PAGES = [noise(150, 220), noise(300, 70, 1)]
QUERIES = ["total revenue", "What is in this picture? 안녕 " * 20]  # the second takes several chunks


@pytest.fixture(scope="module")
def checkpoints(retriever, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("col")
    hybrid = engine_layout(qwen3_5_checkpoint(scratch / "backbone"), scratch / "col-qwen3_5")
    return {"qwen3_vl": retriever("qwen3_vl"), "qwen3_5": hybrid}


def ours(model):
    return np.concatenate([*model.embed_pages(PAGES), *model.embed_queries(QUERIES)])


def theirs(oracle):
    """One at a time, since the reference pads on the left, which a recurrent layer could see."""
    pages = [oracle.pages([each])[0] for each in PAGES]
    return np.concatenate([*pages, *(oracle.queries([each])[0] for each in QUERIES)])


def assert_equals_oracle(checkpoint, oracle):
    vectors = ours(foveal.load(checkpoint, precision="f32"))
    np.testing.assert_allclose(vectors, theirs(oracle), rtol=0, atol=1e-3, strict=True)
    return vectors


@pytest.mark.parametrize(("kind", "width"), [("qwen3_vl", 320), ("qwen3_5", 128)])
def test_whole_and_as_an_adapter(kind, width, checkpoints, tmp_path):
    whole = assert_equals_oracle(checkpoints[kind], EngineOracle(checkpoints[kind]))
    adapted = assert_equals_oracle(*engine_adapter(checkpoints[kind], tmp_path / "adapter"))
    assert whole.shape[1] == width
    assert np.abs(whole - adapted).max() > 0.02


@pytest.mark.proof
@pytest.mark.parametrize("kind", KINDS)
def test_the_other_spellings_of_the_tensors(kind, checkpoints, tmp_path):
    oracle = EngineOracle(checkpoints[kind])
    saved, nested = (copy(checkpoints[kind], tmp_path / name) for name in ("saved", "nested"))
    oracle.model.save_pretrained(saved)
    rename(nested / "model.safetensors", lambda name: name if "custom_text" in name else f"model.{name}")
    for checkpoint in (saved, nested):
        assert_equals_oracle(checkpoint, oracle)


@pytest.mark.parametrize(
    ("kind", "spoilt"), [("qwen3_vl", "deepstack_merger_list.1.linear_fc2"), ("qwen3_5", "conv1d")]
)
def test_int8_is_close_unless_a_part_is_lost(kind, spoilt, checkpoints, tmp_path):
    def zeroed(tensors):
        tensors.update({name: torch.zeros_like(each) for name, each in tensors.items() if spoilt in name})

    expected = theirs(EngineOracle(checkpoints[kind]))
    edit_tensors(broken := copy(checkpoints[kind], tmp_path / "broken"), zeroed)
    models = [foveal.load(each, precision="int8") for each in (checkpoints[kind], broken)]
    whole, lacking = (np.mean(np.sum(ours(each) * expected, axis=1)) for each in models)
    assert models[0]._engine.graphs.stages[0].kernels == kernels.chosen()
    assert whole > 0.99 > lacking


def test_bidirectional_attention_is_refused_and_so_is_a_colqwen3_5_that_does_not_say(checkpoints, tmp_path):
    for at, (kind, outer, inner, words) in enumerate(
        [
            ("qwen3_5", {"retrieval_attention_contract": ...}, {}, "does not say"),
            ("qwen3_5", {"retrieval_attention_contract": ..., "architectures": ...}, {}, "does not say"),
            ("qwen3_5", {"retrieval_attention_contract": "bidirectional"}, {}, "trained with bidirectional"),
            ("qwen3_5", {"retrieval_attention_contract": "other"}, {}, "retrieval_attention_contract"),
            ("qwen3_5", {}, {"retrieval_attention_contract": "bidirectional"}, "trained with bidirectional"),
            ("qwen3_vl", {}, {"is_causal": False}, "trained with bidirectional"),
        ]
    ):
        config = copy(checkpoints[kind], tmp_path / str(at)) / "config.json"
        edit_json(config, **outer, text_config=json.loads(config.read_text())["text_config"] | inner)
        with pytest.raises(foveal.ModelError, match=words):
            foveal.load(config.parent)


@pytest.mark.proof
@pytest.mark.parametrize("kind", KINDS)
def test_index_search_serve_verify_and_inspect(kind, checkpoints, tmp_path):
    checkpoint, documents = checkpoints[kind], write_documents(tmp_path / "documents")
    model = foveal.load(checkpoint, precision="f32")
    with foveal.Index(tmp_path / "index", model) as index:
        assert index.update([documents]).pages == 7
        hits = index.search("revenue", k=7)
        assert index.html("revenue", hits).count('class="heat"') == 7
    query = model.embed_queries(["revenue"])
    for hit in hits:
        page = model.embed_pages([hit.path])[hit.page - 1]
        assert hit.score == pytest.approx(foveal.maxsim(query, [page]).item(), abs=5e-3)
    assert json.loads((tmp_path / "index" / "index.json").read_text())["format"] == 1

    expected = foveal.maxsim(query, model.embed_pages(PAGES[:1])).item()
    with serving(model) as served:
        body = {"queries": "revenue", "documents": {"content": [image(PAGES[0])]}}
        assert served.http.post("/score", json=body).json()["data"][0]["score"] == pytest.approx(expected)
    for each in (checkpoint, engine_adapter(checkpoint, tmp_path / "adapter")[0]):
        result = verify(each, precision="f32")
        assert (result.stages[-1].name, result.first_difference) == ("vectors", None)
    facts = json.loads(cli("inspect", checkpoint, "--json", "--measure", "--context", 600).stdout)
    assert facts["decoder"]["vector_width"] == query[0].shape[1]


@pytest.mark.proof
@pytest.mark.parametrize("kind", KINDS)
def test_each_target_is_right_or_refuses(kind, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    checkpoint, oracle = checkpoints[kind], EngineOracle(checkpoints[kind])
    static = {"target": "static", "context_buckets": 1024, "prefill_chunk": 32, "vision_buckets": 160}
    cases = [({"target": "cuda", "precision": "f16"}, "cuda"), ({"stages": 2, "precision": "f32"}, None)]
    if kind == "qwen3_5":
        with pytest.raises(foveal.ModelError, match="recurrent layers"):
            foveal.export(checkpoint, tmp_path / "refused", **static)
    else:
        cases.append((static | {"precision": "f32"}, None))
    for at, (options, device) in enumerate(cases):
        model = foveal.load(foveal.export(checkpoint, tmp_path / str(at), **options), device=device)
        assert np.mean(np.sum(ours(model) * theirs(oracle), axis=1)) > 0.999
    ((_, states),) = model.embed_queries(QUERIES[1:], output_hidden_states=True)
    with torch.no_grad():
        inputs = oracle.processor.process_queries(QUERIES[1:])
        expected = hf.AutoModel.from_pretrained(checkpoint)(**inputs, output_hidden_states=True).hidden_states
    np.testing.assert_allclose(states, torch.cat(expected), rtol=0, atol=1e-3)
    with pytest.raises(foveal.ModelError, match="this is a retriever"):
        foveal.export(checkpoint, tmp_path / "refused", target="genai")
