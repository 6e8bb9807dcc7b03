"""The manual's examples, as they are written. Each model that they name is a small random one.

A directory is found before a hub id, so one of the same name stands in. test_package.py has the real model.
"""

import json
import re
import shlex
import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest
import typer

from foveal.cli.main import app
from foveal.frontend import generation
from foveal.options import DEFAULT_PAGE_MODEL
from foveal.server import protocol
from tests.compatibility import surface
from tests.support.checkpoints import copy, edit_json, noise
from tests.support.helpers import ROOT
from tests.support.quantised_checkpoints import awq, quantise
from tests.support.remote_checkpoints import QWEN_VL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# These need a GPU, a cluster or a second process. The last two have tests of their own.
ONLY_PARSED = re.compile(r"--device cuda|--ray |^(scripts/)?foveal serve")
NOT_RUN = re.compile(r"docker |scripts/test|cd examples && serve run |foveal --install-completion")
# test_server_real.py runs the first. The others are fragments.
ONLY_COMPILED = ("server.md", "adding-a-family.md")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [line[2:] for line in lines if line.startswith("$ ")] or lines


@pytest.fixture(scope="module")
def desk(tmp_path_factory, vlm, qwen, retriever, film, doctags_model):
    desk = tmp_path_factory.mktemp("desk")
    for name, checkpoint in {
        "HuggingFaceTB/SmolVLM-256M-Instruct": vlm,
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": vlm,
        "Qwen/Qwen-VL-Chat": qwen(QWEN_VL),
        "Qwen/Qwen2.5-VL-3B-Instruct": qwen("qwen2_5_vl"),
        "Qwen/Qwen3-VL-2B-Instruct": qwen("qwen3_vl"),
        "vidore/colSmol-256M": retriever("idefics3"),
        "vidore/colqwen2-v1.0-hf": retriever("qwen2_vl", "transformers"),
    }.items():
        config = copy(checkpoint, desk / name) / "config.json"
        if name.startswith("Qwen/Qwen3"):
            text = json.loads(config.read_text())["text_config"]
            edit_json(config, text_config=text | {"max_position_embeddings": 8192})
    awq_model, _ = quantise(qwen("qwen2_vl"), desk / "Qwen", awq(32))
    awq_model.rename(desk / "Qwen/Qwen2-VL-2B-Instruct-AWQ")
    copy(doctags_model, desk / DEFAULT_PAGE_MODEL)
    shutil.copytree(ROOT / "examples", desk / "examples")
    shutil.copy(film, desk / "clip.mp4")
    (desk / "papers").mkdir()
    for seed, name in enumerate(["photo.jpg", "cat.png", "scan.png", "receipt.png"]):
        noise(60, 40, seed).save(desk / name)
    for name in ("report.pdf", "papers/a.pdf"):
        noise(30, 40).save(desk / name, append_images=[noise(30, 40, seed) for seed in (1, 2)])
    return desk


def follow(command, capsys):
    program, *words = shlex.split(command)
    if program in ("foveal", "scripts/foveal") and ONLY_PARSED.search(command):
        typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
    elif program in ("foveal", "scripts/foveal"):
        assert not app(words, standalone_mode=False), command
        assert capsys.readouterr().out, command
    elif program == "pip":
        assert set(",".join(re.findall(r'"\.\[(.*?)\]"', command)).split(",")) <= {"", *EXTRAS}, command
    elif program == "scripts/benchmark":
        name = "speed" if words[0].startswith("-") else words[0]
        assert '__name__ == "__main__"' in (ROOT / "benchmarks" / f"{name}.py").read_text(), command
        follow(shlex.join(["python", "-m", f"benchmarks.{name}", *words]), capsys)
    else:
        assert (program, words[0]) == ("python", "-m"), command
        source = (ROOT / f"{words[1].replace('.', '/')}.py").read_text()
        assert all(
            f'"{flag.replace("--no-", "--")}"' in source or f'"{flag}"' in source
            for flag in words
            if flag.startswith("--")
        ), command


def reading_pages(sampler, request, index, prompts):
    """The stand-in for the page model finds the same words on every page. A random one would loop."""
    if not prompts.tokenizer.has_token("<doctag>"):
        return sampler(request, index, prompts)
    tokens = iter(prompts.tokenizer.encode("<doctag><text>Revenue by region</text></doctag><|im_end|>"))
    return lambda logits: next(tokens)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page(page, desk, tmp_path, monkeypatch, capsys):
    for each in desk.iterdir():
        (tmp_path / each.name).symlink_to(each)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FOVEAL_HOME", str(desk.parent / "the manual's home"))
    monkeypatch.setattr(generation, "_sampler", partial(reading_pages, generation._sampler))
    for language, block in blocks(page):
        if language == "console":
            for command in commands(block):
                if not NOT_RUN.match(command):
                    follow(command, capsys)
        elif language == "python":
            code = compile(block, page.name, "exec")
            if page.name not in ONLY_COMPILED:
                exec(code, {})
        elif language == "json" and page.name == "server.md":
            protocol.parse(protocol.Rerank, block.encode())
        elif language == "json":
            Path("in.jsonl").write_text(block)
            app(["run", "--batch", "in.jsonl", "-o", "out.jsonl"], standalone_mode=False)
            answers = map(json.loads, Path("out.jsonl").read_text().split("\n")[:-1])
            assert ["text" in each for each in answers] == [True] * len(block.splitlines())
        else:
            assert language == "", "This kind of example is not checked."


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(
            r'(?:\]\(|src=")(?!https:)([^)#"]*)#?([^)"]*)', page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_every_command_and_public_name_is_in_it():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    names = {word for line in surface.python() for word in line.split()[0].split(".") if word[0] != "_"}
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []
    assert [name for name in typer.main.get_command(app).commands if f"`foveal {name}" not in manual] == []
