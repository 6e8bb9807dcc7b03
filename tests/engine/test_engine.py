import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import pytest
from PIL import Image

import foveal
from tests.support.checkpoints import copy, edit_json, edit_tensors, noise
from tests.support.engine import REQUESTS, count_work, forced_together


@pytest.fixture(scope="module")
def alone(folder):
    return [foveal.load(folder).generate(**request).token_ids for request in REQUESTS]


@pytest.mark.parametrize("max_batch", [1, 3, 8])
def test_an_answer_is_the_same_alone_in_a_batch_and_warm(max_batch, folder, alone):
    model = foveal.load(folder, max_batch=max_batch)
    work = count_work(model)
    for _ in ("cold", "warm"):
        answers = dict(model.batch(REQUESTS))
        assert [answers[index].token_ids for index in range(len(REQUESTS))] == alone
    assert min(max_batch, 3) <= max(rows for rows, _, _ in work["runs"]) <= max_batch


def test_streams_join_and_leave_at_any_step(model, alone):
    first, dropped = model.stream(**REQUESTS[0]), model.stream("Hello", max_tokens=500)
    pieces = [next(first), next(dropped) and ""]
    last = model.stream(**REQUESTS[2])
    next(last)
    dropped.close()  # leaves a gap between two running sequences
    written = len(dropped._job.token_ids)
    pieces += [piece for piece, _ in zip_longest(first, last, fillvalue="")]
    assert [first.answer.token_ids, last.answer.token_ids] == [alone[0], alone[2]]
    assert "".join(pieces) == first.answer.text
    assert len(dropped._job.token_ids) == written


def test_threads_share_a_model(model, alone):
    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(lambda request: model.generate(**request).token_ids, REQUESTS * 3)) == alone * 3


def test_a_dropped_stream_frees_its_slot(folder):
    model = foveal.load(folder, max_batch=1)
    work = count_work(model)
    next(model.stream("Hello", max_tokens=1000))
    model.generate("Goodbye", max_tokens=1)
    assert len(work["runs"]) < 20


def test_a_request_cancelled_inside_a_picture_leaves_nothing_behind(model, alone):
    work = count_work(model)
    with model.stream("Hello", [noise(90, 90, seed=99)]):
        model._engine.run_until(lambda: work["passes"] >= 2)
    assert model.generate(**REQUESTS[1]).token_ids == alone[1]


def test_memory_grows_under_a_running_request(model, folder, alone):
    running = model.stream(**REQUESTS[0])
    next(running)
    before = model._engine.graphs.stages[0].memory.capacity
    long = model.logits("x" * 1500)
    assert model._engine.graphs.stages[0].memory.capacity > before
    assert running.answer.token_ids == alone[0]
    np.testing.assert_allclose(long, foveal.load(folder).logits("x" * 1500), atol=1e-4)


def test_prefill_is_chunked_and_computes_logits_once(model):
    work = count_work(model)
    answer = model.generate("x" * 600, max_tokens=2)
    assert work["runs"] == [(1, 256, 0), (1, 256, 0), (1, answer.prompt_tokens - 512, 1), (1, 1, 1)]


def test_a_second_question_runs_no_tower_and_only_its_own_tokens(model, folder):
    model.generate("What is this?", [noise(90, 90)], max_tokens=3)
    work = count_work(model)
    warm = model.generate("Zebra?", [noise(90, 90)], max_tokens=8)
    assert work["passes"] == 0
    assert work["runs"][0][1] == warm.prompt_tokens - warm.cached_tokens < 20
    assert warm.token_ids == foveal.load(folder).generate("Zebra?", [noise(90, 90)], max_tokens=8).token_ids


def test_a_picture_at_another_place_comes_from_the_vision_cache(model):
    model.logits("Hello", [noise(90, 90)])
    work = count_work(model)
    model.logits("Hello", [noise(10, 10, seed=1), noise(90, 90)], detail="full")
    assert work["passes"] == 10  # the new picture's


def test_caches_tell_pictures_and_settings_apart(model, folder, tmp_path):
    path, seen = tmp_path / "same name.png", []
    for colour, options in [
        ("red", {}),
        ("blue", {}),
        ("blue", {"detail": "low"}),
        ("blue", {"max_pixels": 4096}),
    ]:
        Image.new("RGB", (90, 90), colour).save(path)
        seen.append(model.logits("Colour?", [path], **options))
        np.testing.assert_allclose(
            seen[-1], foveal.load(folder).logits("Colour?", [path], **options), atol=1e-4
        )
    assert len({each.tobytes() for each in seen}) == 4


def test_caches_stay_within_their_budget(folder):
    model = foveal.load(folder, cache_mb=1)
    engine = model._engine
    for seed in range(40):
        model.logits("x" * 400, [noise(90, 90, seed)])
    held = engine.vision_cache.size_bytes + engine.graphs.state.parts[0].bytes_with({})
    assert 0.7 * 2**20 < held <= 2**20
    assert (
        engine.vision_cache.size_bytes
        == sum(each.nbytes for each in engine.vision_cache._features.values())
        <= 2**18
    )


def test_the_context_is_a_hard_limit(model):
    overhead = model.generate("x", max_tokens=1).prompt_tokens - 1
    full = model.generate("x" * (2048 - overhead), max_tokens=50)
    assert (full.prompt_tokens, len(full.token_ids), full.finish_reason) == (2048, 1, "length")
    with pytest.raises(foveal.ContextError, match=r"2,049 tokens.*2,048"):
        model.generate("x" * (2049 - overhead))
    with pytest.raises(foveal.ContextError, match="2,400 of them for images"):
        model.generate("x", [noise(90, 90)] * 60)
    with pytest.raises(foveal.ContextError, match="characters"):
        model.generate("x" * 10**7)


def test_a_stop_token_and_a_stop_string_end_the_answer(model, vlm, tmp_path):
    whole = model.generate("Hello", max_tokens=30)
    stop = whole.text[6:9]
    stopped = model.generate("Hello", max_tokens=30, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (whole.text.split(stop)[0], "stop")

    checkpoint = copy(vlm, tmp_path / "checkpoint")
    edit_json(checkpoint / "generation_config.json", eos_token_id=[2, whole.token_ids[3]])
    ended = foveal.load(checkpoint, precision="f32").generate("Hello")
    assert ended.token_ids == whole.token_ids[: whole.token_ids.index(whole.token_ids[3]) + 1]
    assert ended.finish_reason == "stop"


def test_a_bad_request_fails_alone(model, alone, tmp_path):
    noise(90, 90).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:-2000])  # its header is whole, so it fails inside the engine
    bad = [{"prompt": "Hello", "media": [path]}, {"prompt": "Hello", "top_p": 2}, {"promt": "Hello"}]
    results = dict(model.batch([REQUESTS[0], *bad, REQUESTS[1]]))
    assert [type(results[index]) for index in (1, 2, 3)] == [foveal.MediaError, *[foveal.RequestError] * 2]
    assert [results[0].token_ids, results[4].token_ids] == alone[:2]


@pytest.mark.parametrize(
    ("tensor", "stage"),
    [
        ("model.vision_model.post_layernorm.weight", "vision encoder"),
        ("model.text_model.norm.weight", "decoder"),
    ],
)
def test_an_overflow_is_an_error_and_not_an_answer(tensor, stage, vlm, tmp_path):
    checkpoint = copy(vlm, tmp_path / "checkpoint")
    edit_tensors(checkpoint, lambda tensors: tensors[tensor].fill_(3e38))
    with pytest.raises(foveal.FovealError, match=f"The {stage} gave NaN"):
        foveal.load(checkpoint, precision="f32").generate("Hello", [noise(9, 9)])


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": float("nan")}, {"max_tokens": 0}, {"stop": ""}, {"tempreature": 1}],
)
def test_a_wrong_option_is_named(options, model):
    with pytest.raises(foveal.RequestError, match=next(iter(options))):
        model.generate("Hello", **options)


def test_a_closed_model_says_so(model):
    model.close()
    with pytest.raises(foveal.FovealError, match="closed"):
        model.generate("Hello")


@pytest.mark.parametrize("inside", ["zeros", "wait", "address"])
def test_ctrl_c_in_the_middle_of_a_step_harms_no_other_request(inside, model, alone, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    running = model.stream(**REQUESTS[0])
    next(running)
    backend = model._engine.graphs.backend
    original = getattr(backend, inside)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, inside, interrupted)
        model.generate("x" * 1500)
    assert running.answer.token_ids == alone[0]
    assert model.generate(**REQUESTS[1]).token_ids == alone[1]


def test_a_text_request_is_answered_while_another_ones_picture_is_in_the_encoder(model, alone):
    graphs, entered, go = model._engine.graphs, threading.Event(), threading.Event()
    encode = graphs.encode
    graphs.encode = lambda feed: entered.set() or (go.wait(60) and encode(feed))
    with model.stream(**REQUESTS[2]) as slow:
        model._engine.run_until(entered.is_set)
        assert model.generate(**REQUESTS[0]).token_ids == alone[0]
        assert not slow._job.token_ids
        go.set()
        assert slow.answer.token_ids == alone[2]


def test_a_picture_is_answered_while_another_one_is_slow_to_decode(model, alone):
    job, go = model._job("Hello", [noise(30, 30, seed=99)], {"max_tokens": 2}), threading.Event()
    layout = job.next_layout
    feeds = layout.feeds
    object.__setattr__(layout, "feeds", lambda: go.wait(60) and feeds())
    model._engine.submit(job)
    assert model.generate(**REQUESTS[1]).token_ids == alone[1]
    assert job.is_running and not job.token_ids
    go.set()
    model._engine.run_until(lambda: job.outcome)
    assert job.outcome == "length"


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_requests_that_outgrow_the_memory_are_paused_and_none_fails(precision, vlm, monkeypatch):
    model = foveal.load(vlm, precision=precision, prompt_lookup=False)
    requests = [each | {"max_tokens": 230} for each in REQUESTS[:3]]
    expected = [forced_together(model, [each])[0] for each in requests]
    engine, stop, paused = model._engine, model._engine._steps.scheduler.sequences.stop, []
    room = 64 * sum(
        -(-len(model._job(each["prompt"], each["media"], {}).keys) // 64) + 1 for each in requests
    )
    limits = dict.fromkeys(engine.graphs.state.limits, room * engine.graphs.state.token_bytes)
    monkeypatch.setattr(engine.budget, "state_limits", lambda *_: limits)
    engine._steps.scheduler.sequences.stop = lambda job, keep: paused.append(not keep) or stop(job, keep=keep)
    exact = engine.graphs.is_batch_invariant
    np.testing.assert_allclose(forced_together(model, requests), expected, rtol=0, atol=0 if exact else 1e-3)
    assert any(paused)


def test_a_step_runs_only_the_live_tokens_and_still_guesses(vlm):
    model = foveal.load(vlm, prompt_lookup=True)
    work = count_work(model)
    limits = [60, *[2] * 6, 60]
    forced_together(model, [{"prompt": f"{at}", "media": [], "max_tokens": n} for at, n in enumerate(limits)])
    assert work["runs"][0][0] == 8  # all eight prompts are read in one step
    assert {sequences for sequences, _, _ in work["runs"][2:]} == {2}
    assert 2 < max(tokens for _, tokens, _ in work["runs"][2:]) <= 8


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("a fault")])
def test_a_prompt_whose_run_fails_ends_no_answer_and_tries_again_if_it_lacked_memory(error, model, alone):
    running, graphs = model.stream(**REQUESTS[0]), model._engine.graphs
    next(running)
    run = graphs.run

    def failing_beside_others(segments, *others, **options):
        if segments[0].tokens > 1 and not running._job.outcome:
            raise error
        return run(segments, *others, **options)

    graphs.run = failing_beside_others
    ((_, result),) = model.batch([REQUESTS[3]])
    assert result.token_ids == alone[3] if isinstance(error, MemoryError) else "a fault" in str(result)
    assert running.answer.token_ids == alone[0]


def test_a_request_that_runs_out_of_memory_alone_is_told_so(model, monkeypatch):
    model.generate("Hello", max_tokens=1)
    monkeypatch.setattr(model._engine.graphs, "run", lambda *_, **__: bytearray(1 << 60))
    with pytest.raises(foveal.RequestError, match="no memory left"):
        model.generate("Goodbye")


def test_encoding_a_medium_needs_no_place_in_the_batch(folder):
    model = foveal.load(folder, max_batch=1)
    with model.stream("Hello", max_tokens=2000) as stream:
        stream._job._choose = lambda _: 50
        next(stream)
        model.encode(noise(40, 40), detail="low")
        assert stream._job.outcome is None


@pytest.mark.parametrize("kind", ["picture", "video"])
def test_a_short_medium_is_decoded_although_long_ones_are_stuck(kind, model):
    def job_of(seed, **options):
        frames = [noise(90, 90, seed + at) for at in range(1 if options else 12)]
        part = (
            {"type": "video", "video": frames} if kind == "video" else {"type": "image", "image": frames[0]}
        )
        return model._job([{"role": "user", "content": [part]}], [], {"max_tokens": 1, **options})

    go, stuck = threading.Event(), [job_of(100 * seed) for seed in range(1, 4)]
    for job in stuck:
        layout = job.next_layout
        object.__setattr__(layout, "feeds", lambda feeds=layout.feeds: go.wait(60) and feeds())
        model._engine.submit(job)
    model._engine.step()
    model._engine.submit(short := job_of(0, detail="low"))
    model._engine.run_until(lambda: short.outcome)
    assert short.outcome == "length" and not any(job.outcome for job in stuck)
    go.set()
    model._engine.run_until(lambda: all(job.outcome for job in stuck))
