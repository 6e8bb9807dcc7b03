"""What a new process does before its first answer."""

import gc
import subprocess
import sys
import threading

import pytest
from PIL import Image

import foveal
from foveal.api.collector import collection_paused
from foveal.frontend import prompt_files
from foveal.runtime import graphs
from tests.support.picture_files import saved

# Each takes milliseconds or more to import, and serves some other command, device, family or format.
NOT_NEEDED = {
    *("asyncio", "multiprocessing", "ssl", "unittest", "numpy.random"),
    *("filelock", "httpx2", "huggingface_hub", "tqdm", "typer", "fastapi", "llguidance", "onnx_ir"),
    *("av", "loky", "pillow_heif", "pypdfium2", "PIL.WebPImagePlugin"),
    *("cupy", "openvino", "torch", "foveal.checkpoint", "foveal.graph", "foveal.families.qwen_tower"),
}
SCRIPT = """
import sys
import foveal

foveal.load(sys.argv[1], threads=1).generate("What is this?", sys.argv[2:], max_tokens=2, temperature=0)
print(*sys.modules)
"""


def test_a_folder_answers_about_a_png_and_a_jpeg_without_the_heavy_modules(folder, tmp_path):
    pictures = [tmp_path / "red.png", tmp_path / "red.jpg"]
    for path in pictures:
        Image.new("RGB", (40, 30), "red").save(path)
    imported = subprocess.check_output([sys.executable, "-c", SCRIPT, folder, *pictures], text=True).split()
    assert "onnxruntime" in imported
    assert NOT_NEEDED.intersection(imported) == set()


def test_graphs_open_while_the_tokenizer_is_read_and_load_reports_their_errors(folder, monkeypatch):
    both_began, read = threading.Barrier(2, timeout=30), prompt_files.read_prompt_builder

    def open_tower(*_):
        both_began.wait()
        raise foveal.ModelError("The vision graph is broken.")

    def read_prompt_builder(*arguments):
        both_began.wait()
        return read(*arguments)

    monkeypatch.setattr(graphs, "Tower", open_tower)
    monkeypatch.setattr(prompt_files, "read_prompt_builder", read_prompt_builder)
    with pytest.raises(foveal.ModelError, match="vision graph is broken"):
        foveal.load(folder)


def test_heif_is_read_in_a_process_that_has_not_imported_its_plugin(tmp_path):
    (path := tmp_path / "red.heic").write_bytes(saved(Image.new("RGB", (40, 30), "red"), "HEIF"))
    script = "import sys, foveal.media.opening as m; print(m.open_medium(sys.argv[1]).decode().size)"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "(40, 30)"


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_found(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError), collection_paused():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
