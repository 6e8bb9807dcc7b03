import io
import sys

from foveal.cli.windows import adapt_process


def test_wildcards_are_expanded_and_prompts_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b[1].pdf", "a.pdf", "Why!"):
        (tmp_path / name).touch()
    prompts = ["Why?", "Is 2*3 $$6 or 5%% of %PATH%?", "~"]
    monkeypatch.setattr(sys, "argv", ["foveal", *prompts, "*.pdf", "b[1]*"])
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    adapt_process()
    assert sys.argv == ["foveal", *prompts, "a.pdf", "b[1].pdf", "b[1].pdf"]


def test_pipes_carry_utf8(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "argv", ["foveal"])
    for name in ("stdin", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO("猫".encode()), "cp1252"))
    adapt_process()
    print(sys.stdin.read() * 2, end="", flush=True)
    assert sys.stdout.buffer.getvalue() == "猫猫".encode()
