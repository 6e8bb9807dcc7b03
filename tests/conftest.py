import gc
import os
from functools import cache
from unittest import mock

import hypothesis
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The folders with the longest files start first, so that no process is left with one at the end."""
    slow = ("end_to_end", "compiler", "families", "verify", "runtime")
    items.sort(key=lambda item: (*slow, item.path.parent.name).index(item.path.parent.name))


def pytest_collection_finish():
    """The garbage collector would otherwise walk all of torch and transformers again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def one_core(request):
    """Models default to one thread, because a second only spins while another test process has its core.

    The tests of the engine and the runtime keep the machine's own default, and so does every new process.
    """
    if request.path.parent.name in ("engine", "runtime"):
        yield
    else:
        with mock.patch("psutil.cpu_count", return_value=1):
            yield


@pytest.fixture(scope="session", autouse=True)
def foveal_home(tmp_path_factory):
    """The processes of one test run share it, so each real model is compiled once."""
    own = tmp_path_factory.getbasetemp()
    os.environ["FOVEAL_HOME"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "home")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.checkpoints import text_checkpoint

    return text_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    from tests.support.checkpoints import vision_checkpoint

    return vision_checkpoint(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def folder(vlm, tmp_path_factory):
    import foveal

    return foveal.export(vlm, tmp_path_factory.mktemp("folder"), precision="f32")


@pytest.fixture
def model(folder):
    import foveal

    with foveal.load(folder) as model:
        yield model


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Gives a family's checkpoint as transformers saves it, or as it was first published."""
    from tests.support.qwen_checkpoints import published, qwen_checkpoint
    from tests.support.remote_checkpoints import WRITERS

    @cache
    def checkpoint(kind, first_release=False):
        folder = tmp_path_factory.mktemp(kind) / kind
        if kind in WRITERS:
            return WRITERS[kind](folder)
        return published(checkpoint(kind), folder) if first_release else qwen_checkpoint(folder, kind)

    return checkpoint


@pytest.fixture(scope="session")
def film(tmp_path_factory):
    """3.7 seconds, which at 2 frames a second is an odd number of them."""
    from tests.support.films import write_film

    return write_film(tmp_path_factory.mktemp("film") / "film.mp4", count=37, size=(150, 100))


@pytest.fixture(scope="session")
def retriever(qwen, vlm, tmp_path_factory):
    """Gives a retriever's checkpoint on a backbone, in colpali-engine's layout or in transformers'."""
    from tests.support.retriever_checkpoints import engine_layout, transformers_layout

    @cache
    def checkpoint(kind="qwen2_vl", layout="engine"):
        write = {"engine": engine_layout, "transformers": transformers_layout}[layout]
        return write(
            vlm if kind == "idefics3" else qwen(kind), tmp_path_factory.mktemp("col") / f"col-{kind}"
        )

    return checkpoint


@pytest.fixture(scope="session")
def doctags_model(vlm, tmp_path_factory):
    """A compiled folder whose vocabulary has DocTags."""
    import foveal
    from tests.support.page_models import doctags_checkpoint

    scratch = tmp_path_factory.mktemp("doctags")
    return foveal.export(doctags_checkpoint(vlm, scratch / "checkpoint"), scratch / "folder")
