"""Seeded damage to the files that Foveal parses itself. Each is read, or refused with a message."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import foveal
from foveal.checkpoint.shards import list_tensors
from tests.support.checkpoints import copy, noise, text_checkpoint
from tests.support.pickles import as_pickle, rewritten

ODD = [
    ...,
    None,
    True,
    -1,
    0,
    1,
    3,
    1.5,
    10**12,
    float("nan"),
    "",
    "x",
    "../x\0",
    [],
    [[]],
    [1],
    {},
    {"x": 1},
]
ROUNDS = pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=pytest.mark.proof)])
PICTURE = noise(40, 30)


def scrambled(data, dice, within=None):
    data, end = bytearray(data), within or len(data)
    for _ in range(dice.randint(1, 3)):
        at, other = dice.randrange(end), dice.randrange(end)
        same_length = [
            dice.randbytes(1),
            dice.choice([b"0", b"9", b"-", b"\xff", b"\0"]),
            data[other : other + 1],
        ]
        data[at : at + 1] = dice.choice([*same_length * 3, b"", data[other : other + 9]])
    return bytes(data[: dice.randrange(len(data))] if dice.random() < 0.05 else data)


def places(value, path=()):
    """Of a long list or table, only the first few."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys[: 2 if isinstance(value, list) or len(keys) > 40 else None]:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(text, path, value):
    """`...` removes the key."""
    holder = data = json.loads(text)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    if value is ...:
        del holder[path[-1]]
    return json.dumps(data)


def survives(file, content, use, note):
    """Whether it was read."""
    before = file.read_bytes()
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        use()
    except foveal.FovealError:
        return False
    except Exception as error:
        error.add_note(f"{file.name}: {note}")
        raise
    finally:
        file.write_bytes(before)
    return True


def fuzz_json(file, use, count):
    dice, text = random.Random(0), file.read_text()
    cases = [(path, value) for path in places(json.loads(text)) for value in ODD]
    chosen = dice.sample(cases, min(count, len(cases)))
    outcomes = {survives(file, changed(text, *case), use, case) for case in chosen}
    for content in (
        "",
        "[]",
        "null",
        "[" * 100_000,
        *(scrambled(text.encode(), dice) for _ in range(count // 8)),
    ):
        outcomes.add(survives(file, content, use, content[:2000]))
    assert outcomes == {True, False}


def read_all(shard):
    for tensor in list_tensors([shard]):
        tensor.weight(tensor.shape).whole()


def answer(folder):
    with foveal.load(folder, threads=1) as model:
        model.generate("Hello", [PICTURE], max_tokens=2)


@ROUNDS
def test_safetensors_shards(rounds, llama, tmp_path):
    dice, shard = random.Random(0), copy(llama, tmp_path / "copy") / "model.safetensors"
    data = shard.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    outcomes = {
        survives(shard, scrambled(data, dice, header), lambda: read_all(shard), at)
        for at in range(300 * rounds)
    }
    assert outcomes == {True, False}


@ROUNDS
def test_pickled_shards(rounds, llama, tmp_path):
    dice, shard = random.Random(0), as_pickle(llama, tmp_path / "copy") / "pytorch_model.bin"
    outcomes = set()
    for at in range(150 * rounds):
        rewritten(
            other := shutil.copy(shard, tmp_path / "other"), "data.pkl", lambda data: scrambled(data, dice)
        )
        for content in (other.read_bytes(), scrambled(shard.read_bytes()[::-1], dice, 2000)[::-1]):
            outcomes.add(survives(shard, content, lambda: read_all(shard), at))
    assert outcomes == {True, False}


@ROUNDS
def test_the_index_of_shards(rounds, tmp_path):
    checkpoint = text_checkpoint(tmp_path / "sharded", shard="150KB")
    index = checkpoint / "model.safetensors.index.json"
    fuzz_json(index, lambda: foveal.export(checkpoint, tmp_path / "out", precision="f32"), 16 * rounds)


@ROUNDS
@pytest.mark.parametrize("kind", ["tiles", "static"])
def test_the_manifest(rounds, kind, folder, qwen, tmp_path):
    shapes = {"vision_buckets": 64, "context_buckets": 128, "batch_sizes": 1}
    own = tmp_path / "own"
    own = (
        copy(folder, own)
        if kind == "tiles"
        else foveal.export(qwen("qwen2_5_vl"), own, target=kind, **shapes)
    )
    fuzz_json(own / "foveal.json", lambda: answer(own), (60 if kind == "tiles" else 16) * rounds)


@ROUNDS
def test_an_encoded_medium(rounds, model, film, tmp_path):
    model.encode(film).save(path := tmp_path / "seen")
    dice, data = random.Random(0), path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    outcomes = {
        survives(path, scrambled(data, dice, header), lambda: model.logits("Hi", [path]), at)
        for at in range(200 * rounds)
    }
    assert outcomes == {True, False}


@ROUNDS
@pytest.mark.parametrize("name", ["config.json", "processor_config.json", "tokenizer_config.json"])
def test_the_settings_of_a_checkpoint(rounds, name, vlm, tmp_path):
    own = copy(vlm, tmp_path / "own")
    fuzz_json(own / name, lambda: answer(foveal.export(own, tmp_path / "out", precision="f32")), 8 * rounds)


@pytest.mark.parametrize(
    ("kind", "name", "path", "value", "words"),
    [
        (None, "foveal.json", "decoder.layers", 10**12, "decoder.layers"),
        (None, "foveal.json", "decoder.kv_heads", 10**12, "decoder.kv_heads"),
        ("qwen3_vl", "config.json", "vision_config.depth", 10**12, "depth"),
        ("qwen2_5_vl", "config.json", "architectures", 1, "architectures"),
        ("qwen3_vl", "processor_config.json", "image_processor", "x", "image_processor"),
        ("qwen3_vl", "tokenizer_config.json", "extra_special_tokens", [{}], "extra_special_tokens"),
        ("qwen3_vl", "tokenizer_config.json", "added_tokens_decoder", {"x": "y"}, "added_tokens_decoder"),
        ("qwen2_5_vl", "config.json", "text_config.rope_parameters.mrope_section", [1, 10**12, 1], "mrope"),
        ("qwen_vl", "config.json", "visual.image_size", 10**12, "image_size"),
        ("videochat_flash", "config.json", "hidden_size", 1, "heads of size 0"),
    ],
)
def test_what_fuzzing_found(kind, name, path, value, words, folder, qwen, tmp_path):
    """Each was a traceback or a hang."""
    file = copy(qwen(kind) if kind else folder, tmp_path / "own") / name
    file.write_text(changed(file.read_text(), path.split("."), value))
    with pytest.raises(foveal.ModelError, match=words):
        answer(file.parent)


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_a_tensor_with_no_rows(shape, tmp_path):
    save_file({"x": np.zeros(shape, np.float32)}, shard := tmp_path / "model.safetensors")
    with pytest.raises(foveal.ModelError, match="no rows"):
        read_all(shard)


@pytest.mark.parametrize("value", [..., "2"])
def test_an_encoded_medium_states_its_format_as_a_number(value, model, tmp_path):
    seen = model.encode(PICTURE)
    stated = changed(seen._description.model_dump_json(), ["format"], value)
    save_file({"embeddings": seen.embeddings}, path := tmp_path / "seen", {"foveal": stated})
    with pytest.raises(foveal.MediaError, match="not a saved EncodedMedium"):
        foveal.EncodedMedium.load(path)
