import hashlib
import json
import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from threading import Thread

import pytest
import safetensors.torch

import foveal
from foveal.api.batches import running
from foveal.api.batches.fingerprints import Fingerprinter
from foveal.api.batches.lines import read_lines
from foveal.api.batches.results import open_results
from foveal.api.loading import load_model
from foveal.api.settings import LoadSettings
from foveal.cli.main import app
from foveal.frontend.answers import answer_fields
from foveal.frontend.settings import RequestSettings
from foveal.home import home
from foveal.options import Options
from tests.support.checkpoints import noise
from tests.support.helpers import FOVEAL, assert_refused, cli
from tests.support.json_lines import read, write


@pytest.fixture
def batch(folder, tmp_path):
    def batch(**options):
        files = ("--batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
        return cli("run", *files, "-m", folder, "--max-tokens", 6, **options)

    return batch


def test_each_bad_line_gets_its_own_error_and_the_rest_go_on(batch, model, tmp_path):
    noise(60, 40).save(picture := tmp_path / "a.png")
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Hi"}]
    lines = [
        {"id": "first", "prompt": "Hi", "media": ["a.png"]},
        {"id": 2, "prompt": "Hi", "media": ["absent.png"]},
        {"prompt": "no id"},
        {"id": "first", "prompt": "again"},
        {"id": 5, "prompt": "x" * 3000},
        {"id": 6, "prompt": "Hi", "image": "a.png"},
        {"id": 7, "prompt": "Hi", "media": "a.png"},
        {"id": 8, "messages": [{"role": "user", "content": parts}], "max_tokens": 3},
    ]
    rows = [
        *(json.dumps(line).encode() for line in lines),
        b"",
        b'{"id": 10, ',
        b'{"id": 11, "prompt": "\xe9"}',
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(rows))
    result = batch()
    assert result.returncode == 0
    assert (
        "10 of 10 lines: 0 done, 2 cut by --max-tokens, the context or a loop, 8 with an error"
        in result.stderr
    )
    first, *errors, eighth, ninth, tenth = results = read(tmp_path / "out.jsonl")
    assert [each["id"] for each in results] == ["first", 2, None, "first", 5, 6, 7, 8, None, 11]
    assert first["token_ids"] == model.generate("Hi", [picture], max_tokens=6).token_ids
    assert eighth["token_ids"] == first["token_ids"][:3]
    causes = [
        "absent.png",
        '"id"',
        "same id",
        "context",
        "image",
        "a list",
        "Line 10: This is not JSON",
        "UTF-8",
    ]
    for error, cause in zip([*errors, ninth, tenth], causes, strict=True):
        assert cause in error["error"]


def test_a_killed_batch_resumes(folder, model, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"id": id_, "prompt": f"Count to {id_}"} for id_ in range(300)])
    output = tmp_path / "out.jsonl"
    arguments = ["run", "--batch", source, "-o", output, "-m", folder, "--max-tokens", "40"]
    with subprocess.Popen([*FOVEAL, *arguments]) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    earlier = read(output)
    assert 0 < len(earlier) < 300
    with output.open("a") as file:
        file.write('{"id": 299, "text": "cut sh')

    assert cli(*arguments).returncode == 0
    results = read(output)
    assert [each["id"] for each in results] == list(range(300))
    assert all(results[each["id"]] == each for each in earlier)  # with the same timings, so not run again
    assert results[-1]["token_ids"] == model.generate("Count to 299", max_tokens=40).token_ids


def test_errors_are_tried_again_and_other_answers_are_kept(batch, tmp_path):
    write(
        tmp_path / "in.jsonl", [{"id": "old", "prompt": "Hi"}, {"id": 1, "prompt": "Hi", "media": ["a.png"]}]
    )
    batch()
    noise(9, 9).save(tmp_path / "a.png")
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi", "media": ["a.png"]}])
    batch()
    assert [(each["id"], "text" in each) for each in read(tmp_path / "out.jsonl")] == [
        (1, True),
        ("old", True),
    ]


def test_a_path_with_two_meanings_is_refused(batch, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for path in (tmp_path / "a.png", elsewhere / "a.png", elsewhere / "b.png"):
        noise(9, 9).save(path)
    write(
        tmp_path / "in.jsonl", [{"id": name, "prompt": "Hi", "media": [name]} for name in ("a.png", "b.png")]
    )
    batch(cwd=elsewhere)
    ambiguous, clear = read(tmp_path / "out.jsonl")
    assert "could be" in ambiguous["error"]
    assert "text" in clear


def test_a_file_that_is_no_batch_output_is_left_alone(batch, folder, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi"}])
    (tmp_path / "out.jsonl").write_text("my notes")
    assert_refused(batch(), "not the output of a batch")
    assert (tmp_path / "out.jsonl").read_text() == "my notes"
    assert_refused(cli("run", "--batch", source, "-o", source, "-m", folder), "the batch itself")
    assert_refused(cli("run", "--batch", source, "-o", "/dev/full", "-m", folder), "the disk is full")


def test_two_batches_cannot_share_an_output_whatever_their_homes(batch, tmp_path):
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi"}])
    with open_results(tmp_path / "out.jsonl"):
        assert_refused(batch(env={"FOVEAL_HOME": str(tmp_path / "home")}), "Another batch")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.fixture
def rerun(folder, tmp_path, monkeypatch, caplog):
    """Runs the batch of the current directory in this process. Gives the ids that the model answered."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    caplog.set_level("INFO", "foveal")
    loads = []
    monkeypatch.setattr(running, "load_model", lambda loading: loads.append(1) or load_model(loading))

    def answers():
        results = read(Path("out.jsonl")) if Path("out.jsonl").exists() else []
        return {each["id"]: each["timings"] for each in results if "text" in each}

    def rerun(*flags, model=folder):
        before = answers()
        caplog.clear()
        loads.clear()
        command = ["run", "--batch", "in.jsonl", "-o", "out.jsonl", "-m", model, "--max-tokens", 6, *flags]
        app(list(map(str, command)), standalone_mode=False)
        rerun.loaded = bool(loads)
        return [id_ for id_, timings in answers().items() if before.get(id_) != timings]

    return rerun


def asking(id_, part):
    return {"id": id_, "messages": [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]}


def test_a_moved_batch_redoes_only_what_changed(rerun, folder, model, tmp_path, monkeypatch, caplog):
    def make(name, seed):
        if name == "encoded":
            model.encode(noise(30, 30, seed), detail="low").save(name)
        else:
            noise(30, 30, seed).save(name, "PNG")

    def lines(prompt):
        return [
            {"id": "text", "prompt": prompt},
            {"id": "plain", "prompt": "Hi", "media": [str(Path("plain").resolve())]},
            {"id": "encoded", "prompt": "Hi", "media": ["encoded"]},
            asking("url", {"type": "image_url", "image_url": {"url": "url"}}),
            asking("frame", {"type": "video", "video": ["first", "frame"]}),
        ]

    for name in ("plain", "encoded", "url", "first", "frame"):
        make(name, 0)
    write(Path("in.jsonl"), lines("Cats"))
    assert len(rerun("--detail", "low")) == 5

    monkeypatch.chdir(shutil.move(tmp_path / "work", tmp_path / "moved"))
    monkeypatch.setenv("FOVEAL_HOME", str(tmp_path / "another home"))
    write(Path("in.jsonl"), lines("Cats"))
    assert rerun("--detail", "low", model=shutil.copytree(folder, tmp_path / "moved model")) == []
    assert not rerun.loaded

    write(Path("in.jsonl"), lines("Dogs and more dogs"))
    assert rerun("--detail", "low") == ["text"]
    assert "changed: 1" in caplog.text
    expected = model.generate("Dogs and more dogs", max_tokens=6)
    assert read(Path("out.jsonl"))[0]["token_ids"] == expected.token_ids
    for name in ("plain", "encoded", "url", "frame"):
        before = Path(name).stat()
        make(name, 1)
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert rerun("--detail", "low") == [name]


def test_every_option_of_a_request_counts_but_the_password(model):
    def fingerprint(request=(), loading=(), **options):
        fingerprinter = Fingerprinter(
            model._manifest, LoadSettings(**dict(loading)), RequestSettings.from_options(options)
        )
        return fingerprinter.of({"prompt": "Hi", "media": [], **dict(request)})

    def counts(name, value):
        try:
            return fingerprint(**{name: value}) == fingerprint({name: value}) != fingerprint()
        except foveal.RequestError:
            return False

    tools = [{"type": "function", "function": {"name": "f"}}]
    for name in Options.__optional_keys__ - {"password"}:
        assert any(counts(name, value) for value in (2, 0.5, "low", True, False, tools, {}, ["a", "b"])), name
    assert fingerprint(schema={"a": 1, "b": 2}) != fingerprint(schema={"b": 2, "a": 1})
    assert fingerprint(loading={"context": 100}) != fingerprint()
    # A new load setting must be added either to the fingerprint or to one of these.
    choose_the_model = {"model", "base", "revision", "precision", "hico", "stages", "token", "offline"}
    choose_the_model |= {"calibrate"}  # which the manifest records; tests/calibration checks that it counts
    choose_the_speed = {"device", "tower_device", "threads", "max_batch", "cache_mb", "prompt_lookup"}
    assert LoadSettings.model_fields.keys() - choose_the_model - choose_the_speed == {"context"}

    assert fingerprint(password="secret") == fingerprint({"password": "other"}) == fingerprint()

    def with_passwords(**password):
        part = {"type": "file", "file": {"file_data": "AAAA", **password}, **password}
        return fingerprint({"prompt": asking(0, part)["messages"]})

    assert with_passwords(password="secret") == with_passwords()


def test_the_model_counts_by_its_content(rerun, llama, tmp_path):
    write(Path("in.jsonl"), [{"id": 1, "prompt": "Hi"}])
    assert rerun(model=llama) == [1]
    copy = shutil.copytree(llama, tmp_path / "renamed")
    assert rerun("--precision", "int8", "--threads", 1, "--max-batch", 2, model=copy) == []
    assert rerun("--context", 100, model=copy) == [1]
    assert rerun("--precision", "f32", "--context", 100, model=copy) == [1]
    assert rerun(model=copy) == [1]

    tensors = safetensors.torch.load_file(llama / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
    safetensors.torch.save_file(tensors, copy / "model.safetensors")
    assert rerun(model=copy) == [1]
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert rerun(model=copy) == [1]

    before = Path("out.jsonl").read_bytes()
    with pytest.raises(foveal.ModelError):
        rerun(model=tmp_path)
    assert Path("out.jsonl").read_bytes() == before


def test_a_missing_medium_is_an_error_that_costs_no_answer(rerun):
    noise(9, 9).save("a.png")
    write(Path("in.jsonl"), [{"id": 1, "prompt": "Hi", "media": ["a.png"]}])
    rerun()
    (answer,) = read(Path("out.jsonl"))
    Path("a.png").rename("b.png")
    for _ in range(2):
        rerun()
        (failed,) = read(Path("out.jsonl"))
        assert "a.png does not exist" in failed["error"] and "text" not in failed
    write(Path("in.jsonl"), [{"id": 1, "prompt": "Hi", "media": ["b.png"]}])
    rerun()
    assert read(Path("out.jsonl")) == [answer]


def test_a_medium_from_a_pipe_is_read_once_and_always_answered_again(rerun):
    noise(9, 9).save("a.png")
    os.mkfifo("pipe")
    write(Path("in.jsonl"), [{"id": 1, "prompt": "Hi", "media": ["pipe"]}])
    for _ in range(2):
        Thread(target=Path("pipe").write_bytes, args=[Path("a.png").read_bytes()], daemon=True).start()
        assert rerun() == [1]


@pytest.fixture
def old_record(rerun, folder):
    """Foveal 0.1 wrote this record for these lines, with `-m model --max-tokens 6`."""
    shutil.copytree(folder, "model")
    noise(9, 9).save("a.png")
    lines = [{"id": 1, "prompt": "Hi", "media": ["a.png"]}, {"id": 2, "prompt": "Cats"}]
    write(Path("in.jsonl"), lines)
    write(
        Path("out.jsonl"), [{"id": id_, "text": "", "finish_reason": "stop", "timings": {}} for id_ in (1, 2)]
    )
    record = home() / "batches" / hashlib.sha256(bytes(Path("out.jsonl").resolve())).hexdigest()[:32]
    record.parent.mkdir(exist_ok=True)
    record.write_text('[[1, "1418665d077e689cf80f8a38d914e1fc"], [2, "ecf98722a95cdc1b50a6270c0d5298a6"]]')
    return record


def test_an_output_of_the_first_release_resumes_and_can_then_move(rerun, old_record, caplog):
    assert rerun(model="model") == []
    assert "kept from an earlier Foveal: 2" in caplog.text
    old_record.unlink()
    assert rerun() == []


@pytest.mark.parametrize(
    ("change", "redone"),
    [("line", [2]), ("a.png", [1]), ("model/foveal.json", [1, 2]), ("option", [1, 2]), ("record", [1, 2])],
)
def test_an_old_answer_in_doubt_is_replaced(change, redone, rerun, old_record, caplog):
    if change == "line":
        Path("in.jsonl").write_text(Path("in.jsonl").read_text().replace("Cats", "Dogs"))
    elif change == "record":
        old_record.unlink()
    elif change != "option":
        os.utime(change, (later := time.time() + 5, later))
    assert rerun(*["--seed", 1] * (change == "option"), model="model") == redone
    assert ("nothing records" if change == "record" else "changed") in caplog.text


def test_a_medium_that_was_swapped_for_an_older_file_is_noticed(rerun, old_record):
    time.sleep(0.02)  # file times follow a coarse clock
    noise(9, 9, seed=5).save("older.png")
    os.utime("older.png", (0, 0))
    Path("older.png").replace("a.png")
    assert rerun(model="model") == [1]


def test_old_answers_with_no_record_are_copied_before_they_are_replaced(rerun, old_record, caplog):
    old_record.unlink()
    before = Path("out.jsonl").read_bytes()
    Path("out.jsonl.previous").write_text("my notes")
    assert rerun(model="model") == [1, 2]
    assert "out.jsonl.previous1" in caplog.text
    assert rerun("--seed", 1, model="model") == [1, 2]
    assert [each.read_bytes() for each in sorted(Path().glob("*.previous*"))] == [b"my notes", before]


def test_a_damaged_old_record_is_named(rerun, old_record):
    old_record.write_bytes(b"")
    with pytest.raises(foveal.FovealError, match=f"{old_record.name}.*damaged"):
        rerun(model="model")


LINES = [{"id": id_, "prompt": "Hi", "media": []} for id_ in range(3)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(LINES), "JSON array"),
        (json.dumps(LINES, indent=2), "JSON array"),
        ("[\n" + ",\n".join(map(json.dumps, LINES)) + "\n]", "JSON array"),
        ("[" + ",\n".join(map(json.dumps, LINES)), "JSON array"),
        ('["Hi", "Cats"]', "JSON array"),
        ("\n".join(json.dumps(line, indent=2) for line in LINES), "pretty-printed"),
        ('{"requests": [\n' + ",\n".join(map(json.dumps, LINES)) + "\n]}", "pretty-printed"),
        ('"id","prompt"\r\n1,"Hi, you"\r\n', "CSV"),
        ("id\tprompt\n1\tHi\n", "CSV"),
        ("\n".join(map(repr, LINES)), "no line that can be answered. Line 1: This is not JSON"),
        ('{"custom_id": 1}\n{"custom_id": 2}', 'no line that can be answered. Line 1: .* an "id"'),
    ],
)
def test_a_file_in_another_format_is_refused_as_a_whole(text, cause, rerun):
    Path("in.jsonl").write_text(text)
    with pytest.raises(foveal.FovealError, match=cause):
        rerun()
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize("first", ["Questions, part 1", "[draft]", '[{"id": 9}]', '{"id": 9, "prompt":'])
def test_a_bad_first_line_is_only_a_bad_line(first, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join([first, *map(json.dumps, LINES)]))
    assert [line.id for line in read_lines(tmp_path / "in.jsonl")] == [None, 0, 1, 2]


def test_the_summary_counts_cut_answers_apart_and_covers_earlier_runs(rerun, caplog):
    ends = {"id": 1, "prompt": "Hi", "schema": {"const": 1}, "max_tokens": 50}
    write(Path("in.jsonl"), [ends, {"id": 2, "prompt": "Hi"}, {"id": 3, "prompt": "Hi"}, {"id": 4}])
    for _ in range(2):
        rerun()
        assert (
            "4 of 4 lines: 1 done, 2 cut by --max-tokens, the context or a loop, 1 with an error"
            in caplog.text
        )


def test_python_and_the_command_resume_each_others_output(rerun, model, folder):
    lines = [{"id": 1, "prompt": "Hi", "n": 2, "top_logprobs": 1}, {"id": 2, "prompt": "Cats"}]
    write(Path("in.jsonl"), [*lines, {"id": 3, "prompt": "Hi", "ignore_eos": True}])
    report = foveal.run_batch("in.jsonl", "out.jsonl", model, max_tokens=6)
    assert report == foveal.BatchReport(done=0, cut=2, failed=1)
    first, _, failed = read(Path("out.jsonl"))
    assert [each["token_id"] for each in first["alternatives"][0]["logprobs"]] == first["token_ids"]
    assert "ignore_eos is not a known name" in failed["error"]
    assert rerun() == []
    assert foveal.run_batch("in.jsonl", "out.jsonl", model, max_tokens=6) == report
    assert read(Path("out.jsonl"))[0] == first

    results = []
    foveal.run_batch("in.jsonl", results.append, folder, max_tokens=6, threads=1)
    assert {each["id"]: each.get("fingerprint") for each in results}[1] == first["fingerprint"]
    with pytest.raises(foveal.RequestError, match="threads is for loading"):
        foveal.run_batch("in.jsonl", "out.jsonl", model, threads=1)


def test_warnings_are_in_a_line_only_if_there_are_any(model):
    answer = model.generate("Hi", max_tokens=1)
    assert "warnings" not in answer_fields(answer)
    assert answer_fields(replace(answer, warnings=("No font.",)))["warnings"] == ("No font.",)
