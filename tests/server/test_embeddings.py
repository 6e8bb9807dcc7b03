"""/v1/embeddings with the openai client, and an embedding model on a retriever's routes."""

import base64

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

import foveal
from tests.support.checkpoints import noise
from tests.support.embedding_checkpoints import EmbeddingOracle, embedding_checkpoint
from tests.support.serving import image, pdf, serving, user, video

TEXTS = ["total revenue", "a cat", "안녕"]
PICTURE = noise(150, 100)


@pytest.fixture(scope="module")
def checkpoint(qwen, tmp_path_factory):
    return embedding_checkpoint(qwen("qwen3_vl"), tmp_path_factory.mktemp("embedding") / "embedding")


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return EmbeddingOracle(checkpoint)


@pytest.fixture(scope="module")
def served(checkpoint):
    with serving(foveal.load(checkpoint, precision="f32"), max_media=3) as served:
        yield served


def assert_close(response, expected):
    assert [each.index for each in response.data] == list(range(len(expected)))
    np.testing.assert_allclose([each.embedding for each in response.data], expected, rtol=0, atol=1e-3)


def post(served, **body):
    return served.client.post("/embeddings", cast_to=CreateEmbeddingResponse, body=body)


def test_texts_in_each_encoding(served, oracle):
    create, expected = served.client.embeddings.create, np.concatenate(list(map(oracle, TEXTS)))
    assert_close(create(model="any", input=TEXTS[0], user="me"), expected[:1])  # the client asks for base64
    assert_close(listed := create(model="any", input=TEXTS, encoding_format="float"), expected)
    CreateEmbeddingResponse.model_validate(listed.model_dump())
    tokens = sum(oracle.inputs(each)["input_ids"].shape[1] for each in TEXTS)
    assert (listed.usage.prompt_tokens, listed.usage.total_tokens) == (tokens, tokens)
    (packed,) = create(model="any", input=TEXTS[:1], encoding_format="base64").data
    assert np.frombuffer(base64.b64decode(packed.embedding), "<f4").tolist() == listed.data[0].embedding


@pytest.mark.parametrize("dimensions", [1, 24, 64])
def test_dimensions_cuts_a_vector_and_scales_it_again(dimensions, served, oracle):
    cut = oracle(TEXTS[0])[:, :dimensions]
    response = served.client.embeddings.create(model="any", input=TEXTS[0], dimensions=dimensions)
    assert_close(response, cut / np.linalg.norm(cut))


def test_messages_as_vllms_clients_send_them(served, oracle, film):
    system, opening = {"role": "system", "content": "Find it"}, {"role": "assistant", "content": ""}
    flags = {"continue_final_message": True, "add_special_tokens": True}
    response = post(served, messages=[system, user(image(PICTURE), "A dog."), opening], **flags)
    assert_close(response, oracle(PICTURE, "A dog.", instruction="Find it."))
    response = post(served, messages=[user("See ", video(film), image(PICTURE))])
    assert_close(response, oracle("See ", film, PICTURE))
    assert response.usage.prompt_tokens == oracle.inputs("See ", film, PICTURE)["input_ids"].shape[1]
    smaller = post(served, messages=[user("See ", video(film))], mm_processor_kwargs={"max_pixels": 4096})
    assert smaller.usage.prompt_tokens < 100
    assert_close(post(served, input="a", instruction="Find it"), oracle("a", instruction="Find it."))


def test_pooling_score_and_rerank(served, oracle):
    def result(path, **body):
        return served.http.post(path, json=body).raise_for_status().json()

    (pooled,) = result("/pooling", input="a cat", task="embed")["data"]
    np.testing.assert_allclose(pooled["data"], oracle("a cat")[0], rtol=0, atol=1e-3)
    documents = ["a dog", {"content": [image(PICTURE)]}, {"content": user(image(PICTURE), "Red")["content"]}]
    vectors = np.concatenate([oracle("a dog"), oracle(PICTURE), oracle(PICTURE, "Red")])
    scores = vectors @ oracle("a cat", instruction="Find it.")[0]
    scored = result("/score", queries="a cat", documents=documents, instruction="Find it")["data"]
    assert [each["score"] for each in scored] == pytest.approx(scores.tolist(), abs=1e-3)
    ranked = result("/rerank", query="a cat", documents=documents, instruction="Find it")["results"]
    assert [each["index"] for each in ranked] == np.argsort(-scores).tolist()
    assert served.http.post("/pooling", json={"input": "a", "task": "token_embed"}).status_code == 400


def test_a_mistake_gets_a_400(served):
    for body, words in [
        ({}, "Give either input"),
        ({"input": ""}, "Give either input"),
        ({"input": ["a", ""]}, "is empty"),
        ({"input": "a", "messages": [user("a")]}, "Give either input"),
        ({"input": [1, 2]}, "not token ids"),
        ({"input": [[1, 2]]}, "not token ids"),
        ({"input": ["a"] * 257}, "limit is 256"),
        ({"input": "abc " * 9000}, "context holds"),
        ({"input": "a", "dimensions": 65}, "vectors have 64"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ({"messages": [user("a")], "add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [user("a"), {"role": "assistant", "content": "b"}]}, "one user message"),
        ({"messages": [user(image(PICTURE)) | {"role": "system"}, user("a")]}, "must hold only text"),
        ({"messages": [user(pdf(*[PICTURE] * 4))]}, "--max-media"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            post(served, **body)
    with pytest.raises(openai.BadRequestError, match="writes no answers"):
        served.chat("Hi")


def test_other_models_say_why_they_cannot(model, retriever):
    for other, words in [
        (model, "writes answers"),
        (foveal.load(retriever(), precision="f32"), "Use /pooling"),
    ]:
        with serving(other) as served, pytest.raises(openai.BadRequestError, match=words):
            served.client.embeddings.create(model="any", input="a")
