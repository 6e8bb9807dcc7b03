import json
import subprocess
import time

import pytest

from foveal.cli.results import open_results
from tests.checkpoints import noise
from tests.helpers import FOVEAL, assert_refused, cli


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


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
    assert "10 of 10 lines done, 8 with an error" in result.stderr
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


def test_an_answer_to_another_question_is_not_reused(batch, model, tmp_path):
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi"}, {"id": 2, "prompt": "Cats"}])
    batch()
    before = read(tmp_path / "out.jsonl")
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi"}, {"id": 2, "prompt": "Dogs and more dogs"}])
    assert "changed: 1" in batch().stderr
    same, changed = read(tmp_path / "out.jsonl")
    assert same == before[0]
    assert changed["token_ids"] == model.generate("Dogs and more dogs", max_tokens=6).token_ids


def test_a_damaged_record_of_the_questions_is_named(batch, tmp_path):
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi"}])
    home = {"FOVEAL_HOME": str(tmp_path / "home")}
    assert batch(env=home).returncode == 0
    (record,) = (each for each in (tmp_path / "home" / "batches").iterdir() if not each.suffix)
    record.write_bytes(b"")
    assert_refused(batch(env=home), record.name, "damaged")


def test_two_batches_cannot_share_an_output(batch, tmp_path):
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Hi"}])
    with open_results(tmp_path / "out.jsonl", {}):
        assert_refused(batch(), "Another batch")
