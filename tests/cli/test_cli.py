import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import foveal
from foveal.api.settings import LoadSettings
from foveal.cli import chat
from foveal.frontend.settings import RequestSettings
from tests.support.checkpoints import noise
from tests.support.engine import count_work
from tests.support.helpers import FOVEAL, assert_refused, cli, cli_process
from tests.support.oracle import user_turn


@pytest.fixture
def picture(tmp_path):
    noise(60, 40).save(path := tmp_path / "사진 1.png")
    return path


def test_run_streams_the_answer_to_standard_output(folder, model, picture):
    result = cli_process("run", "-", picture, picture, "-m", folder, "--max-tokens", 9, input="Hello")
    assert result.stdout == model.generate("Hello", [picture] * 2, max_tokens=9).text + "\n"
    assert "cut at 9 tokens" in result.stderr


def test_run_json_passes_every_flag_on(folder, model, picture):
    options = {"max_tokens": 20, "temperature": 1.5, "top_k": 90, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1, "detail": "low"}
    flags = [word for name, value in options.items() for word in ("--" + name.replace("_", "-"), value)]
    printed = json.loads(cli("run", "Hello", picture, "-m", folder, "--json", "--stop", "zzz", *flags).stdout)
    answer = model.generate("Hello", [picture], **options)
    timings = printed.pop("timings")
    assert printed == {
        name: getattr(answer, name) for name in ("text", "token_ids", "prompt_tokens", "finish_reason")
    }
    assert list(timings) == ["load_s", "first_token_s", "decode_tokens_per_s"]


def test_mistakes_get_one_message(folder, picture, tmp_path):
    (broken := tmp_path / "broken.png").write_bytes(picture.read_bytes()[:200])
    assert_refused(cli("run", "Hello", "absent.png", "-m", folder), "absent.png does not exist")
    assert_refused(cli("run", "Hello", broken, "-m", folder), "broken.png is damaged")
    assert_refused(cli("run", "x" * 3000, "-m", folder), "context holds 2,048")
    assert_refused(cli("run", "Hello", "--top-p", 7, "-m", folder), "top_p is 7")
    assert_refused(cli("run", "Hello", "-m", "~nobody-here/" + "m" * 300), "neither a directory")
    latin = {"input": "café", "encoding": "latin-1", "env": {"PYTHONIOENCODING": "utf-8:strict"}}
    assert_refused(cli_process("run", "-", "-m", folder, **latin), "Send UTF-8")
    assert_refused(cli("run"), "Give either a PROMPT")


def test_a_full_disk_under_standard_output(folder):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*FOVEAL, "run", "Hello", "-m", folder], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert result.stderr.decode().splitlines() == [
        "Error: Cannot write the output: the disk is full. Free some space, or choose another place."
    ]


def test_chat_keeps_its_history_and_does_no_work_twice(folder, model, picture, monkeypatch, capsys, caplog):
    first = model.generate("One", [picture], max_tokens=5)
    history = [user_turn("One", [picture]), {"role": "assistant", "content": first.text}]
    second = model.generate([*history, user_turn("/usr is what?")], max_tokens=5)
    third = model.generate("Three", [picture], max_tokens=5)

    work = count_work(fresh := foveal.load(folder))
    lines = f"One\n\n/image absent.png\n/usr is what?\n/clear\n/image '{picture}'\nThree\n/exit\nUnread\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    monkeypatch.setattr(chat, "load_model", lambda _: fresh)
    chat.run_chat([str(picture)], LoadSettings(), RequestSettings(max_tokens=5))
    assert capsys.readouterr().out == f"{first.text}\n{second.text}\n{third.text}\n"
    assert "absent.png does not exist" in caplog.text
    assert work["passes"] == 7  # six tiles and the whole, once
    prefills = [tokens for _, tokens, _ in work["runs"] if tokens > 1]
    assert prefills[0] == first.prompt_tokens
    assert prefills[1] <= second.prompt_tokens - first.prompt_tokens


def imported_by(*arguments):
    result = cli_process(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_and_a_compiled_model_import_only_what_they_need(vlm):
    assert {"numpy", "onnxruntime", "pydantic", "typer"} & imported_by("--help") == {"typer"}
    run = ("run", "Hello", "-m", vlm, "--precision", "f16", "--max-tokens", 1)
    cli(*run)
    assert {"onnx_ir", "foveal.graph", "foveal.layers", "torch", "onnxruntime"} & imported_by(*run) == {
        "onnxruntime"
    }
