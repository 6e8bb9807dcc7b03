"""The published SmolVLM and SmolLM2 weights, which these tests download."""

import pytest
from PIL import Image, ImageOps

import foveal
from foveal.options import DEFAULT_MODEL
from tests.helpers import MEDIA, ROOT, assert_same_model, count_work, needs_media, prompt_ids
from tests.oracle import Oracle, user_turn

SIGN = ROOT / "examples" / "sign.png"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DESCRIBE = "Describe this image in detail."
COMPARE = "Describe each of these two images in detail."
PROOFS = [
    (DESCRIBE, ["cat.png"]),
    (DESCRIBE, ["rocket.jpg"]),
    (DESCRIBE, ["exif_portrait_5.jpg"]),
    (DESCRIBE, ["map_cmyk.jpg"]),
    (DESCRIBE, ["blossom_alpha.png"]),
    ("List what was bought, with the prices.", ["receipt.png"]),
    ("Transcribe the text.", ["scan_text.tif"]),
    (DESCRIBE, ["chart.png"]),
    (COMPARE, ["elephant_progressive.jpg", "coffee.webp"]),
    (COMPARE, ["screenshot_workflow.png", "fox.avif"]),
]


@pytest.fixture(scope="module")
def smolvlm():
    return foveal.load(precision="f32")


@pytest.fixture(scope="module")
def oracle():
    return Oracle(DEFAULT_MODEL)


def real_turn(question, names):
    return [
        user_turn(question, [ImageOps.exif_transpose(Image.open(MEDIA / "images" / name)) for name in names])
    ]


def test_smolvlm_is_transformers_smolvlm(smolvlm, oracle):
    assert_same_model(smolvlm, oracle, [user_turn(DESCRIBE, [Image.open(SIGN)])], tokens=32, tolerance=1e-2)


@needs_media
def test_two_real_pictures_at_one_tile_each(smolvlm, oracle):
    assert_same_model(smolvlm, oracle, real_turn(*PROOFS[-1]), tokens=32, tolerance=1e-2, detail="low")


@pytest.mark.parametrize(
    "text", ["Steps:\n\n1. Add  12 g", " leading space", "안녕 🙂\tCRLF\r\n", "a < b <im"]
)
def test_prompt_ids(text, smolvlm, oracle):
    messages = [user_turn(text)]
    assert prompt_ids(smolvlm, messages) == oracle.inputs(messages)["input_ids"][0].tolist()


def test_smollm2_is_transformers_smollm2():
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    assert_same_model(foveal.load(TEXT_MODEL, precision="f32"), Oracle(TEXT_MODEL), messages, tokens=32)


@pytest.mark.parametrize("precision", ["f16", "int8", "int4"])
def test_every_precision_reads_the_sign_and_prefills_only_the_next_turn(precision):
    model, messages = foveal.load(precision=precision), [user_turn("When does the bakery open?", [SIGN])]
    first = model.generate(messages, detail="low", max_tokens=30)
    assert "7 am" in first.text
    work = count_work(model)
    messages += [{"role": "assistant", "content": first.text}, user_turn("What colour is the sign?")]
    second = model.generate(messages, detail="low", max_tokens=30)
    assert "green" in second.text.lower()
    assert work["passes"] == 0
    assert second.cached_tokens == first.prompt_tokens + len(first.token_ids) - 1


def test_int8_gives_the_same_answer_alone_in_a_batch_and_warm():
    texts = ["Describe this image.", "Tell a story about it.", "List the colours, and say why.", "Why?" * 150]
    requests = [{"prompt": text, "media": [SIGN] * (index % 2)} for index, text in enumerate(texts)]
    options = {"detail": "low", "max_tokens": 48}
    alone = [foveal.load().generate(**request, **options).token_ids for request in requests]
    model = foveal.load()
    for _ in ("cold", "warm"):
        answers = dict(model.batch(requests, **options))
        assert [answers[index].token_ids for index in range(len(requests))] == alone


@pytest.mark.proof
@needs_media
def test_twelve_real_pictures_alone_in_a_batch_and_warm(oracle):
    requests, alone = [], []
    for question, names in PROOFS:
        model = foveal.load(precision="f32")
        ids, logits, greedy = oracle.answer(real_turn(question, names), 32)
        request = {"prompt": question, "media": [MEDIA / "images" / name for name in names]}
        difference = abs(model.logits(**request) - logits).max()
        print(
            f"{names}: {len(ids)} prompt tokens, logits within {difference:.1e}, {len(greedy)} greedy tokens"
        )
        assert prompt_ids(model, [user_turn(question, request["media"])]) == ids
        assert difference < 1e-2
        assert model.generate(**request, max_tokens=32).token_ids == greedy
        requests.append(request)
        alone.append(greedy)
    model = foveal.load(precision="f32")
    for _ in ("cold", "warm"):
        answers = dict(model.batch(requests, max_tokens=32))
        assert [answers[index].token_ids for index in range(len(requests))] == alone
