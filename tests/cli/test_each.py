"""`foveal run --each`: rows, tables and resuming."""

import csv
import io
import json
import os
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal.api.batches import tables
from foveal.api.batches.cells import LEADING, TRAILING, cells_of, schema_columns
from foveal.api.batches.results import ResultsFile
from foveal.api.batches.rows import Row
from tests.support.checkpoints import noise
from tests.support.helpers import assert_refused, cli
from tests.support.json_lines import read, write


def table(path="out.csv"):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


@pytest.fixture(autouse=True)
def photos(tmp_path):
    with chdir(tmp_path):
        Path("photos/more").mkdir(parents=True)
        for seed, name in enumerate(["a.png", "b.jpg", "more/c.png"]):
            noise(30, 20, seed).save(f"photos/{name}")
        yield


@pytest.fixture
def run(model, monkeypatch):
    """Runs, and gives the paths that were answered in this run."""
    add, added = ResultsFile.add, []
    monkeypatch.setattr(ResultsFile, "add", lambda *given: added.append(given[2]["path"]) or add(*given))

    def run(prompt="Hi", paths="photos", output="out.csv", **options):
        added.clear()
        foveal.run_each(prompt, paths, output, model, **{"max_tokens": 4, "detail": "low"} | options)
        return sorted(added)

    return run


def test_each_file_gets_the_answer_that_it_gets_alone(folder, model, film):
    shutil.copy(film, "photos/clip")
    Path("photos/broken.png").write_bytes(b"\x89PNG")
    Path("photos/app.ts").write_text("export {}")
    Path("photos/gone.png").symlink_to("nowhere")
    flags = ("-m", folder, "--max-tokens", 4, "--max-frames", 2, "--detail", "low")
    result = cli("run", "Hi", "photos", "photos/a.png", "--each", "file", "-o", "out.csv", *flags, check=True)
    assert "left out: 1, such as photos/app.ts" in result.stderr
    rows = {row["path"].removeprefix("photos/"): row for row in table()}
    assert list(rows) == ["a.png", "b.jpg", "broken.png", "clip", "gone.png", "more/c.png"]
    assert [row["status"] for row in rows.values()] == ["cut", "cut", "error", "cut", "error", "cut"]
    assert "broken.png" in rows["broken.png"]["error"]
    for row in read(Path("out.csv.jsonl")):
        if row["status"] == "cut":
            alone = model.generate("Hi", [row["path"]], max_tokens=4, max_frames=2, detail="low")
            assert row["token_ids"] == alone.token_ids
    printed = cli("run", "Hi", "photos/more", "--each", "file", "--prefill", "A", *flags, check=True).stdout
    assert json.loads(printed)["path"] == "photos/more/c.png"


def test_pages(run, model):
    noise(30, 40).save("photos/r.pdf", append_images=[noise(30, 40, seed) for seed in (1, 2)])
    run(output="out.jsonl", each="page")
    rows = read(Path("out.jsonl"))
    assert [(Path(row["path"]).stem, row["page"]) for row in rows] == list(
        zip("abrrrc", [1, 1, 1, 2, 3, 1], strict=True)
    )
    alone = model.generate("Hi", ["photos/r.pdf"], pages=3, max_tokens=4, detail="low")
    assert rows[4]["token_ids"] == alone.token_ids
    assert len({row["fingerprint"] for row in rows}) == 6
    run(each="page", pages="2-9")
    assert [row["page"] for row in table()] == ["2", "3"]


@pytest.mark.parametrize(
    ("options", "edges"),
    [
        ({"each": "0:02"}, [0, 2, 3.7]),
        ({"each": 1.82}, [0, 1.82, 3.7]),  # no frame begins after 3.64
        ({"each": 1, "start": 0.5, "end": "0:03"}, [0.5, 1.5, 2.5, 3]),
    ],
)
def test_windows(options, edges, run, film):
    run(paths=[film, "photos/a.png"], max_frames=2, **options)
    *rows, picture = table()
    assert [float(row["start"]) for row in rows] == edges[:-1]
    assert [float(row["end"]) for row in rows] == edges[1:]
    for row in rows:
        assert all(float(row["start"]) <= float(time) < float(row["end"]) for time in row["times"].split(" "))
    assert "not a video" in picture["error"]


def test_schema_fields_become_columns(run):
    values = {"Path": "=1+1", "total": -5.5, "paid": True, "tags": ["a;b"], "note": None, "a.b": 'x\n"y"'}
    schema = closed(**{key: {"const": value} for key, value in values.items()}, a=closed(b={"const": "@me"}))
    run(schema=schema, max_tokens=200)
    row = table()[0]
    assert json.loads(row.pop("text")) == values | {"a": {"b": "@me"}}
    assert row == {
        "path": "photos/a.png",
        "status": "done",
        "parsed.Path": "'=1+1",
        "total": "-5.5",
        "paid": "true",
        "tags": '["a;b"]',
        "note": "",
        '"a.b"': 'x\n"y"',
        "a.b": "'@me",
        "error": "",
    }
    run(schema=schema, max_tokens=3)
    assert {name for name, cell in table()[0].items() if cell} == {"path", "status", "text"}
    assert (table()[0]["status"], table()[0].keys()) == ("cut", {"text", *row})


def test_the_columns_of_a_pydantic_model():
    class Shop(pydantic.BaseModel):
        name: str
        owner: "Shop | None"

    class Receipt(pydantic.BaseModel):
        shop: Shop | None
        total: float | None

    assert list(schema_columns(Receipt.model_json_schema())) == ["shop.name", "shop.owner", "total"]


def test_batch_lines_gain_parsed_even_if_they_were_answered_before(model):
    line = {"id": 1, "prompt": "Hi", "schema": closed(a={"const": 1})}
    source = write(Path("in.jsonl"), [line, line | {"id": 2, "max_tokens": 1}, {"id": 3, "prompt": "Hi"}])
    foveal.run_batch(source, output := Path("out.jsonl"), model, max_tokens=20)
    results = read(output)
    assert [each.get("parsed") for each in results] == [{"a": 1}, None, None]
    write(output, [{key: value for key, value in each.items() if key != "parsed"} for each in results])
    foveal.run_batch(source, output, model, max_tokens=20)
    assert read(output) == results


def test_a_number_that_json_cannot_hold_is_marked():
    result = Row(1, "a").answered({"text": "[1e999]", "finish_reason": "stop"}, has_schema=True)
    assert (result["status"], "parsed" in result) == ("invalid", False)


KEYS = st.sampled_from(["a", "a.a", '"a.a"', "", "text", "parsed", "parsed.text", "p(x)", "=a", "'=a"])


@settings(max_examples=40)
@given(st.recursive(st.just(1), lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=12))
def test_every_field_has_a_column_of_its_own(value):
    cells = cells_of({"parsed": value})
    assert len(cells) == json.dumps(value).count("1")
    assert not any(name in (*LEADING, *TRAILING) or name.startswith(("p(", "=")) for name in cells)


@given(st.text('=+-@\t\r\n ,;"1a.', min_size=1))
def test_a_text_comes_back_from_the_table_and_is_never_a_formula(text):
    line = tables._quoted(cells_of({"text": text})["text"])
    ((cell,),) = csv.reader(io.StringIO(line, newline=""))
    assert cell.removeprefix("'") == text
    if cell.lstrip().startswith(("=", "+", "-", "@")):
        assert float(cell) <= 0


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_odd_names(run):
    for name in ("=cmd.png", "data:x.png", 'a\n"b".png', os.fsdecode(b"\xe9.png")):
        shutil.copy("photos/a.png", name)
    run(paths=".")
    rows = table()
    assert [row["path"] for row in rows[:4]] == ["'=cmd.png", 'a\n"b".png', "data:x.png", "\\udce9.png"]
    assert {row["status"] for row in rows} == {"cut"}
    assert (run(paths="."), list(Path().glob("*.previous"))) == ([], [])


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_run_that_was_killed_in_a_row_resumes(output, run):
    run(output=output)
    record = Path("out.csv.jsonl" if output == "out.csv" else output)
    whole, before = Path(output).read_bytes(), read(record)
    record.write_bytes(record.read_bytes()[:-40])
    if output == "out.csv":
        Path(output).write_bytes(whole[: whole.index(b"photos/b.jpg")])
    assert run(output=output) == ["photos/more/c.png"]
    assert [row["token_ids"] for row in read(record)] == [row["token_ids"] for row in before]
    assert output == "out.jsonl" or Path(output).read_bytes() == whole
    assert not list(Path().glob("*.previous"))


def test_ctrl_c_leaves_the_finished_rows_in_the_table(run, monkeypatch):
    add = ResultsFile.add

    def interrupted(self, number, result):
        if len(list(self)) == 2:
            raise KeyboardInterrupt
        add(self, number, result)

    monkeypatch.setattr(ResultsFile, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert len(table()) == 2


def test_only_new_and_changed_files_are_answered(run, caplog):
    run()
    noise(30, 20, 7).save("photos/a.png")
    noise(30, 20, 8).save("photos/d.png")
    Path("photos/b.jpg").rename("b.jpg")
    Path("photos/more").rename("photos/moved")
    assert run() == ["photos/a.png", "photos/d.png"]
    assert [row["path"] for row in table()] == ["photos/a.png", "photos/d.png", "photos/moved/c.png"]
    assert [row["status"] for row in read(Path("out.csv.jsonl"))] == ["cut", "cut", "cut", "stale"]
    assert "does not ask about: 1" in caplog.text
    Path("b.jpg").rename("photos/b.jpg")
    assert run(paths=Path("photos").absolute()) == []
    run(paths=Path("photos").absolute(), output="fresh.csv")
    assert table() == table("fresh.csv")
    assert not list(Path().glob("*.previous"))


def test_another_prompt_or_model_replaces_the_answers_and_keeps_a_copy(run, vlm, caplog):
    run()
    before = table()
    assert len(run("Ho")) == 3
    assert "the prompt, the options or the model changed: 3" in caplog.text
    assert table("out.csv.previous") == before
    before = table()
    foveal.run_each("Ho", "photos", "out.csv", vlm, precision="int8", max_tokens=4, detail="low")
    assert table("out.csv.previous1") == before


@pytest.mark.parametrize(
    ("encoding", "delimiter", "edit", "is_copied"),
    [
        ("utf-8-sig", ",", {}, False),
        ("utf-8-sig", ";", {"n": "0,5", "ok": "TRUE"}, False),
        ("utf-16", "\t", {}, True),
        ("utf-8", ";", {"n": "1"}, True),
        ("utf-8", ",", {"my notes": "check"}, True),
    ],
)
def test_a_table_that_a_spreadsheet_saved(encoding, delimiter, edit, is_copied, run, caplog):
    options = {"schema": closed(n={"const": 0.5}, ok={"const": True}), "max_tokens": 50}
    run(**options)
    before = table()
    with Path("out.csv").open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(before[0] | edit), delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(row | edit for row in reversed(before))
    saved = Path("out.csv").read_bytes()
    assert run(**options) == []
    assert table() == before
    assert [each.read_bytes() for each in Path().glob("*.previous*")] == [saved] * is_copied
    assert ("out.csv.previous" in caplog.text) == is_copied


def test_an_edit_that_is_saved_during_the_run_is_kept(run, monkeypatch):
    add = ResultsFile.add
    monkeypatch.setattr(ResultsFile, "add", lambda *given: Path("out.csv").write_text("mine") and add(*given))
    run(paths="photos/a.png")
    assert (Path("out.csv.previous").read_text(), len(table())) == ("mine", 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["photos"], "--each file"),
        (["photos", "-o", "out.csv"], "--each file"),
        (["photos", "--each", "line"], "file, page"),
        (["photos", "--each", "0"], "file, page"),
        (["photos", "--each", "10"], "no videos"),
        (["absent", "--each", "file"], "does not exist"),
        (["--each", "file"], "files or folders"),
        (["photos", "--each", "file", "-o", "out.xlsx"], ".csv or .jsonl"),
        (["photos", "--each", "file", "-o", "mine.csv"], "mine.csv.jsonl"),
        (["photos", "--each", "file", "--batch", "in.jsonl"], "cannot be combined with --batch"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_needed(arguments, words):
    Path("mine.csv").write_text("path,total\n")
    assert_refused(cli("run", "Hi", *arguments, "-m", "./absent-model"), words)
    assert Path("mine.csv").read_text() == "path,total\n"


def test_each_label_gets_a_column_of_probabilities(folder, model):
    labels = ["path", "=no", "a, b"]
    flags = [word for label in labels for word in ("--choice", label)]
    cli("run", "Hi", "photos", "--each", "file", "-o", "out.csv", "-m", folder, *flags, check=True)
    for row, line in zip(table(), read(Path("out.csv.jsonl")), strict=True):
        alone = model.generate("Hi", [row["path"]], choice=labels)
        assert line["choices"] == pytest.approx(alone.choices, abs=1e-5)
        in_table = {label: float(row[f"p({label})"]) for label in labels}
        assert in_table == pytest.approx(line["choices"], abs=1e-6)
        assert (row["status"], row["text"].removeprefix("'")) == ("done", alone.text)


def test_an_answer_outlives_a_file_that_cannot_be_read_for_a_while(model, tmp_path):
    noise(30, 30).save(target := tmp_path / "on another disk.png")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link.png").symlink_to(target)
    ask = partial(foveal.run_each, "Hi", [tmp_path / "in"], tmp_path / "out.jsonl", model, max_tokens=3)
    ask()
    (first,) = read(tmp_path / "out.jsonl")
    target.unlink()
    assert ask().failed == 1
    (second,) = read(tmp_path / "out.jsonl")
    assert second["previous_answer"]["text"] == first["text"]
