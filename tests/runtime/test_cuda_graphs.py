"""How the CUDA backend checks, drops and frees its recordings. These run on the stand-in, with no GPU."""

import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import foveal
from foveal.runtime import devices
from foveal.runtime.devices import cuda
from tests.support.checkpoints import noise
from tests.support.engine import forced_together
from tests.support.stand_in_gpu import POOL, Replaying, StandIn, array_at

REQUESTS = [{"prompt": "Why? " * count, "media": [], "max_tokens": 8} for count in (3, 30)]
GIVING_UP = "goes on without CUDA graphs"


@pytest.fixture(scope="module")
def folders(vlm, tmp_path_factory):
    """By their number of stages."""
    return {
        len(places): foveal.export(vlm, tmp_path_factory.mktemp("cuda"), device=",".join(places))
        for places in (["cuda:0"], ["cuda:0", "cuda:0"])
    }


@pytest.fixture
def load(folders, monkeypatch):
    monkeypatch.setitem(devices.BACKENDS, "cuda", StandIn)
    return lambda stages=1, **options: foveal.load(folders[stages], **options)


@pytest.fixture
def plain(load, monkeypatch):
    """The logits of REQUESTS without recordings."""
    with monkeypatch.context() as patch:
        patch.setenv("FOVEAL_CUDA_GRAPHS", "off")
        return forced_together(load(), REQUESTS)


def assert_right(model, plain):
    """f16 rounds a logit differently in another batch, by a few of its steps of 0.002."""
    np.testing.assert_allclose(forced_together(model, REQUESTS), plain, rtol=0, atol=0.02)


def runs(model):
    return model._engine.graphs.stages[0]._session.runs


@pytest.mark.parametrize("stages", [1, 2])
def test_sound_recordings_are_checked_once_and_then_replayed(stages, load, plain, caplog):
    assert_right(model := load(stages), plain)
    first = runs(model).index("record")
    assert runs(model)[first : first + 3] == ["record", "replay", "plain"]
    runs(model).clear()
    assert_right(model, plain)
    assert runs(model).count("replay") >= 7
    assert "record" not in runs(model)
    assert GIVING_UP not in caplog.text


def keep_recorded(monkeypatch, name):
    """Makes replays read the input `name` as it was when they were recorded."""

    def record(self, binding):
        binding.kept = array_at(binding.inputs[name]).copy()
        self.compute(binding)

    def replay(self, binding):
        array_at(binding.inputs[name])[...] = binding.kept
        self.compute(binding)

    monkeypatch.setattr(Replaying, "record", record)
    monkeypatch.setattr(Replaying, "replay", replay)


@pytest.mark.parametrize("name", ["inputs_embeds", "position_ids", "new_lengths", "last_indices", "wanted"])
def test_a_replay_that_keeps_a_recorded_input_is_given_up(name, load, plain, monkeypatch, caplog):
    keep_recorded(monkeypatch, name)
    assert_right(model := load(), plain)
    assert caplog.text.count(GIVING_UP) == 1
    runs(model).clear()
    assert_right(model, plain)
    assert set(runs(model)) == {"plain"}


def computes_nothing(self, binding):
    pass


def gives_nan(self, binding):
    self.compute(binding)
    array_at(next(iter(binding.outputs.values())))[...] = np.nan


def stores_no_keys(self, binding):
    caches = [array_at(place) for name, place in binding.outputs.items() if name.startswith("present")]
    before = [each.copy() for each in caches]
    self.compute(binding)
    for cache, old in zip(caches, before, strict=True):
        cache[...] = old


def fails(self, binding):
    raise RuntimeError("CUDA failure 900")


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    ("when", "fault", "words"),
    [
        ("replay", computes_nothing, "differs from a plain one"),
        ("replay", gives_nan, "differs from a plain one"),
        ("replay", stores_no_keys, "differs from a plain one"),
        ("replay", fails, "CUDA failure 900"),
        ("record", fails, "CUDA failure 900"),
    ],
)
def test_a_faulty_recording_is_given_up(when, fault, words, stages, load, plain, monkeypatch, caplog):
    monkeypatch.setattr(Replaying, when, fault)
    assert_right(load(stages), plain)
    assert caplog.text.count(GIVING_UP) == caplog.text.count(words) == stages


@pytest.mark.parametrize("recorded_before", [False, True])
def test_a_step_that_fails_drops_its_recording(recorded_before, load, plain, monkeypatch, caplog):
    model = load()
    if recorded_before:
        assert_right(model, plain)
    with monkeypatch.context() as patch, model.stream("Hello", max_tokens=6, temperature=0) as stream:
        model._engine.run_until(lambda: stream._job.token_ids)
        patch.setattr(Replaying, "compute", fails)
        with pytest.raises(foveal.FovealError, match="CUDA failure 900"):
            list(stream)
    runs(model).clear()
    model.generate("Hello", max_tokens=3, temperature=0)
    assert runs(model) == ["plain", "record", "replay", "plain", "replay"]
    assert_right(model, plain)
    assert GIVING_UP not in caplog.text


@pytest.mark.parametrize(("switch", "enabled"), [("on", ["decoder.onnx"]), ("off", [])])
def test_only_a_session_that_records_is_opened_for_it(switch, enabled, load, monkeypatch):
    opened = {}

    def open_session(graph, options, providers):
        ((name, opened[graph.name]),) = providers
        return SimpleNamespace(get_providers=lambda: [name])

    monkeypatch.setenv("FOVEAL_CUDA_GRAPHS", switch)
    monkeypatch.setattr(cuda, "open_session", open_session)
    monkeypatch.setattr(StandIn, "open", cuda.Cuda.open)
    load()
    assert len(opened) == 3
    assert [name for name, settings in opened.items() if settings["enable_cuda_graph"]] == enabled


def watch_freeing(model, monkeypatch):
    """A list that gains each thing that is freed, and whether the lock was held then."""
    events, engine = [], model._engine
    graphs, (stage,) = engine.graphs, engine.graphs.stages
    watched = {
        "session": [stage._session, graphs.tower._session, graphs._embedding._session],
        "cache": stage.memory._arrays,
        "features": engine.vision_cache._features.values(),
    }

    def note(kind):
        events.append((kind, cuda._IN_USE._is_owned()))

    for kind, things in watched.items():
        for each in things:
            weakref.finalize(each, note, kind)
    monkeypatch.setattr(POOL, "free_all_blocks", lambda: note("pool"))
    return events


@pytest.mark.parametrize("open_stream", [False, True])
def test_closing_frees_under_the_lock_and_then_empties_the_pool(open_stream, load, monkeypatch):
    model = load()
    answer = model.generate("Why?", [noise(80, 50)], max_tokens=4, temperature=0)
    stream = model.stream("Why?", [noise(80, 50)], max_tokens=4, temperature=0) if open_stream else None
    gc.collect()
    events = watch_freeing(model, monkeypatch)
    model.close()
    if open_stream:
        assert stream.answer.token_ids == answer.token_ids
        assert not events
        del stream
    kinds = [kind for kind, _ in events]
    assert [kinds.count(each) for each in ("session", "cache", "features")] == [3, 4, 1]
    assert kinds[-1] == "pool"
    assert all(locked for kind, locked in events if kind != "features")  # those only go back to the pool


def test_the_garbage_collector_can_free_a_model_on_the_runner(load):
    models, freed = [load()], threading.Event()
    backend = models[0]._engine.graphs.backend
    weakref.finalize(models[0]._engine.graphs.stages[0]._session, freed.set)
    with backend.active():
        cuda._RUNNER.submit(models.clear).result(timeout=60)
    assert freed.is_set()
