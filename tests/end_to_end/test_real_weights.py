"""The published SmolVLM, SmolVLM2, SmolLM2 and granite-docling weights, which these tests download."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageOps

import foveal
from foveal.options import DEFAULT_MODEL
from tests.support.engine import count_work
from tests.support.films import write_film
from tests.support.helpers import MEDIA, ROOT, assert_same_model, built, needs_media, prompt_ids
from tests.support.oracle import Oracle, user_turn
from tests.support.serving import image, serving, text_of

SIGN = ROOT / "examples" / "sign.png"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DOCLING_MODEL = "ibm-granite/granite-docling-258M"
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
    return foveal.load(
        precision="f32",
    )


@pytest.fixture(scope="module")
def oracle():
    return Oracle(DEFAULT_MODEL)


def as_viewed(name):
    """transformers neither turns a picture upright nor applies its colour profile."""
    image = ImageOps.exif_transpose(Image.open(MEDIA / "images" / name))
    if name == "rocket.jpg":  # in Adobe RGB; the others are in sRGB
        profile = io.BytesIO(image.info["icc_profile"])
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"))
    return image


def real_turn(question, names):
    return [user_turn(question, [as_viewed(name) for name in names])]


def test_smolvlm_is_transformers_smolvlm(smolvlm, oracle):
    """At one tile, because each takes seconds. The next two tests have the other tiles."""
    messages = [user_turn(DESCRIBE, [Image.open(SIGN)])]
    assert_same_model(smolvlm, oracle, messages, tokens=16, tolerance=1e-2, detail="low")


@pytest.mark.parametrize(("height", "tiles"), [(160, 5), (480, 13)])
def test_smolvlms_tiles_are_those_of_transformers(height, tiles, smolvlm, oracle):
    messages = [user_turn(DESCRIBE, [Image.open(SIGN).resize((640, height))])]
    prompt, inputs = built(smolvlm, messages, detail="full"), oracle.inputs(messages)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    pixels = np.concatenate([feed["pixel_values"] for feed in prompt.spans[0].layout.feeds()])
    assert len(pixels) == tiles
    np.testing.assert_allclose(pixels, inputs["pixel_values"][0], rtol=0, atol=1e-6)


@pytest.mark.proof
@pytest.mark.parametrize("height", [160, 480])
def test_smolvlm_is_transformers_smolvlm_at_full_detail(height, smolvlm, oracle):
    messages = [user_turn(DESCRIBE, [Image.open(SIGN).resize((640, height))])]
    assert_same_model(smolvlm, oracle, messages, tokens=32, tolerance=1e-2)


@needs_media
@pytest.mark.proof
def test_two_real_pictures_at_one_tile_each(smolvlm, oracle):
    assert_same_model(smolvlm, oracle, real_turn(*PROOFS[-1]), tokens=32, tolerance=1e-2, detail="low")


@pytest.mark.parametrize(
    "text", ["Steps:\n\n1. Add  12 g", " leading space", "안녕 🙂\tCRLF\r\n", "a < b <im"]
)
def test_prompt_ids(text, smolvlm, oracle):
    messages = [user_turn(text)]
    assert prompt_ids(smolvlm, messages) == oracle.inputs(messages)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("precision", "detail"),
    [
        ("int8", "low"),
        *((each, "full") for each in ("f32", "int8", "int4")),
    ],
)
@pytest.mark.proof
def test_a_static_folder_reads_the_sign_on_openvino(precision, detail, tmp_path, caplog):
    shapes = {"context_buckets": 128 if detail == "low" else 1024, "batch_sizes": 1}
    folder = foveal.export(DEFAULT_MODEL, tmp_path, target="static", precision=precision, **shapes)
    model = foveal.load(folder, device="openvino", threads=1)
    assert "7" in model.generate("When does the bakery open?", [SIGN], detail=detail, max_tokens=30).text
    assert "differs from the CPU" not in caplog.text


@pytest.mark.proof
def test_smollm2_is_transformers_smollm2():
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    assert_same_model(foveal.load(TEXT_MODEL, precision="f32"), Oracle(TEXT_MODEL), messages, tokens=32)


def test_smolvlm_takes_a_whole_conversation_as_transformers_does(smolvlm, oracle):
    texts = [
        ("system", " Be brief. "),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("system", "Rhyme."),
        ("user", "Hi"),
    ]
    messages = [user_turn(text) | {"role": role} for role, text in texts]
    assert prompt_ids(smolvlm, messages) == oracle.inputs(messages)["input_ids"][0].tolist()
    assert not smolvlm._prompts.tokenizer.content_tags


@pytest.mark.proof
def test_smolvlm_500m_is_that_of_transformers():
    name, messages = "HuggingFaceTB/SmolVLM-500M-Instruct", [user_turn(DESCRIBE, [Image.open(SIGN)])]
    with foveal.load(name, precision="f32", threads=1) as model:
        assert_same_model(model, Oracle(name), messages, tokens=32, tolerance=1e-2, detail="low")


def page_with_a_table():
    page = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(page)
    draw.text((40, 30), "Train times", "black", font_size=28)
    for row, cells in enumerate([("Town", "Track", "Minutes"), ("Leeds", "4", "55"), ("York", "9", "80")]):
        for column, cell in enumerate(cells):
            left, top = 40 + 144 * column, 110 + 50 * row
            draw.rectangle((left, top, left + 144, top + 50), outline="black", width=2)
            draw.text((left + 12, top + 12), cell, "black", font_size=22)
    return page


@pytest.mark.proof
def test_granite_docling_is_that_of_transformers_and_keeps_its_tags():
    page, question, oracle = page_with_a_table(), "Convert this page to docling.", Oracle(DOCLING_MODEL)
    oracle.model.generation_config.use_cache = True  # the checkpoint turns it off, which takes minutes
    messages = [user_turn(question, [page])]
    with foveal.load(DOCLING_MODEL, precision="f32", threads=1) as model:
        assert_same_model(model, oracle, messages, tokens=80, tolerance=1e-2, detail="low")
        answer = model.generate(messages, detail="low", max_tokens=80)
        assert "<fcel>4<fcel>55" in answer.text
        assert answer.text == oracle.processor.decode(answer.token_ids).removesuffix("<|end_of_text|>")

        tag_as_question = [user_turn("<otsl>")]  # one of the model card's short instructions
        assert prompt_ids(model, tag_as_question) == oracle.inputs(tag_as_question)["input_ids"][0].tolist()

        with serving(model, detail="low") as served:  # Docling's request, but it stops after the table
            reply = served.chat(image(page), question, max_tokens=8192, stop=["</otsl>", "<|end_of_text|>"])
        assert text_of(reply) == answer.text.partition("</otsl>")[0]


@pytest.mark.parametrize(
    "precision", ["int8", *(pytest.param(each, marks=pytest.mark.proof) for each in ("f16", "int4"))]
)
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
    requests = [{"prompt": text, "media": [SIGN] * (index == 1)} for index, text in enumerate(texts)]
    options = {"detail": "low", "max_tokens": 24}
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


@pytest.fixture(scope="module")
def video_pair():
    return foveal.load(VIDEO_MODEL, precision="f32", threads=1), Oracle(VIDEO_MODEL)


@pytest.mark.proof
def test_smolvlm2_on_a_video_is_transformers(video_pair, tmp_path):
    film = write_film(tmp_path / "film.mp4", count=32, size=(320, 180))
    assert_same_model(
        *video_pair, [user_turn("Describe the video.", videos=[film])], tokens=24, tolerance=1e-2
    )


@pytest.mark.parametrize(("seconds", "frames"), [(0.2, 1), (21, 21), (200, 64)])
def test_smolvlm2s_words_for_a_video(seconds, frames, video_pair, tmp_path):
    model, oracle = video_pair
    messages = [user_turn("Why?", videos=[write_film(tmp_path / "film.mp4", int(5 * seconds), 5, (16, 16))])]
    ids = oracle.inputs(messages, videos_kwargs={"do_resize": False})["input_ids"][0].tolist()
    assert prompt_ids(model, messages) == ids
    assert ids.count(oracle.processor.image_token_id) == 64 * frames


@pytest.mark.proof
@needs_media
def test_smolvlm2_in_int8_tells_a_picture_from_a_turned_video():
    model, videos = foveal.load(VIDEO_MODEL), MEDIA / "videos"
    assert (
        "bracelet" in model.generate("What jewellery is this?", [videos / "phone_rotated_bracelet.mp4"]).text
    )
    mixed = model.generate(
        "What does the sign say?", [SIGN, videos / "stream.mp4"], detail="low", max_tokens=30
    )
    assert "bakery" in mixed.text.lower()


@pytest.mark.proof
@needs_media
@pytest.mark.parametrize("name", ["flower.webm", "stream.mp4", "bottles.mp4", "bunny_1s.webm"])
def test_real_videos(name, video_pair):
    model, oracle = video_pair
    messages = [user_turn("Describe this video in detail.", videos=[MEDIA / "videos" / name])]
    ids, logits, greedy = oracle.answer(messages, 32)
    _, own_logits, own_greedy = oracle.answer(messages, 32, torchvision=True)
    ours, answer = model.logits(messages), model.generate(messages, max_tokens=32)
    print(
        f"{name}: {len(ids)} prompt tokens, logits within {abs(ours - logits).max():.1e}; with torchvision's "
        f"resizer {abs(ours - own_logits).max():.1e}, same tokens {own_greedy == greedy}; {answer.text!r}"
    )
    assert (prompt_ids(model, messages), answer.token_ids) == (ids, greedy)
    assert abs(ours - logits).max() < 1e-2
