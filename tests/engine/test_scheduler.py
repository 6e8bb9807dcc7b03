"""The scheduler, the prefix cache and the page tables, with no model.

The simulation checks at every step that a sequence reads its own past, from pages and from a recurrent
state, and that no page is written while another sequence has it.
"""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.engine import scheduler, sequences
from foveal.engine.prefixes import common_prefix
from foveal.runtime.state import pages
from tests.support.simulation import Simulation


@pytest.fixture(autouse=True, scope="module")
def small_sizes():
    """So that prompts of a dozen tokens cross pages, share prefixes and run out of memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "PAGE", 3)
        patch.setattr(sequences, "_GROWTH_STEP", 3)
        patch.setattr(sequences, "_HEADROOM", 1)
        patch.setattr(sequences, "_SHORTEST_BRANCH", 3)
        patch.setattr(scheduler, "_WORTH_WAITING", 2)
        yield


PROMPTS = st.builds(
    str.__add__, st.sampled_from(["", "abab", "aAAAb", "aAAAbBBa"]), st.text("abAB", min_size=1, max_size=10)
)
ARRIVALS = st.tuples(PROMPTS, st.text("ab", min_size=1, max_size=14), st.none() | st.integers(1, 9))
SIMULATIONS = st.builds(
    Simulation,
    max_batch=st.integers(1, 4),
    chunk=st.integers(2, 6),
    cache=st.sampled_from([0, 4, 30]),
    limit=st.sampled_from([5, 9, 14, math.inf]),
    recurrent=st.booleans(),
    guesses=st.booleans(),
    pass_steps=st.integers(1, 3),
    window=st.none() | st.integers(1, 7),
    two_way=st.booleans(),
)


@settings(max_examples=250)
@given(SIMULATIONS, st.lists(ARRIVALS | st.integers(-12, 2), min_size=5, max_size=40))
def test_any_order_of_arrivals_steps_and_cancellations_ends_and_leaks_nothing(simulation, events):
    for event in events:
        if isinstance(event, tuple):
            simulation.add(*event)
        elif simulation.live and event >= 0:
            simulation.remove(simulation.live[event % len(simulation.live)])
        elif simulation.live:
            simulation.step()
    simulation.finish()
    cache, memory = simulation.scheduler.sequences.cache, simulation.memory
    assert all(sequence in cache.sequences for sequence in memory.lengths)
    assert cache.size_bytes <= cache._max_bytes or (cache.is_on and len(memory.lengths) == 1)
    while cache.evict():
        pass
    assert (len(memory.tables.in_use), memory.states) == (0, {})


@settings(max_examples=60)
@given(SIMULATIONS, st.sampled_from(["b" * 40, "b" + "A" * 8 + "b"]), st.sampled_from(["aa", "aBa"]))
def test_a_long_request_ends_under_an_endless_stream_of_short_ones(simulation, long_prompt, short_prompt):
    long = simulation.add(long_prompt, "abab")
    while long in simulation.live:
        while len(simulation.live) < 7:
            simulation.add(f"{simulation.steps}-{len(simulation.live)}"[::-1][:3] + short_prompt, "ab")
        simulation.step()
        assert simulation.steps < 600


@pytest.mark.parametrize("long_prompt", ["b" * 400, ("b" + "A" * 13) * 3 + "b"])
@pytest.mark.parametrize("others", [1, 9])
def test_a_short_request_passes_long_ones(long_prompt, others):
    simulation = Simulation(pass_steps=50)
    for index in range(others):
        simulation.add(str(index) + long_prompt)
    for _ in range(3):
        simulation.step()
    short = simulation.add("aaa", "b" * 16)
    while short in simulation.live:
        simulation.step()
    assert simulation.steps <= 3 + 16 + 1
    assert sum(each.prefilled for each in simulation.live) <= 7 * simulation.chunk


def test_answers_keep_moving_while_a_long_prompt_is_read():
    simulation = Simulation()
    early = simulation.add("ab", "b" * 200)
    simulation.step()
    late = simulation.add("bAAAAbbbbBBBBb")
    while late in simulation.live:
        assert simulation.step().pieces[0].work is early


def test_short_prompts_are_packed_into_one_step():
    simulation = Simulation(chunk=9)
    requests = [simulation.add(prompt) for prompt in ("1aa", "2aa", "3aa")]
    assert [piece.work for piece in simulation.step().pieces] == requests


@pytest.mark.parametrize("recurrent", [False, True])
def test_requests_that_arrive_together_compute_their_common_prefix_once(recurrent):
    simulation, prefix = Simulation(recurrent=recurrent), "aAAAAbbbbbbb"
    requests = [simulation.add(prefix + ending, "aaa") for ending in ("1aa", "2aa", "3aa", "1aa")]
    simulation.finish()
    assert sum(each.prefilled for each in requests) <= len(prefix) + 4 * 3
    assert sum(bool(each.encoded) for each in requests) == 1


def test_a_common_prefix_does_not_hold_a_short_request_behind_pictures():
    simulation = Simulation(pass_steps=50)
    long = simulation.add("system prompt" + "A" * 13 + "b")
    simulation.step()
    short = simulation.add("system prompt hi")
    while short in simulation.live:
        simulation.step()
    assert (short.reused, long.encoded) == (len("system prompt"), set())
    assert simulation.steps < 10


def test_a_short_match_does_not_destroy_a_long_cached_prompt():
    simulation = Simulation()
    for keys in ("abbbbbbbb", "aaa", "abbbbbbbbaa"):
        last = simulation.add(keys)
        simulation.finish()
    assert last.reused == 9


@pytest.mark.parametrize("state", [{"recurrent": True}, {"window": 4}])
@pytest.mark.parametrize("cache", [1, 1000])
def test_a_chat_goes_on_from_the_snapshot_at_the_end_of_its_history(cache, state):
    simulation, history = Simulation(cache=cache, **state), ""
    for _ in range(5):
        before, history = len(history), history + "question:"
        turn = simulation.add(history + "<think>", "abba", len(history))
        simulation.finish()
        assert turn.reused == max(0, before - len("abba"))
        history += "abba"


@pytest.mark.parametrize("state", [{"recurrent": True}, {"window": 2, "two_way": True}])
def test_a_second_question_goes_on_from_the_snapshot_after_the_picture(state):
    simulation = Simulation(**state)
    for question in ("what is this?", "so?"):
        last = simulation.add("aAAAAA" + question)
        simulation.finish()
    assert (last.reused, last.encoded) == (6, set())


@pytest.mark.parametrize("recurrent", [False, True])
def test_when_memory_runs_out_the_youngest_is_paused_and_then_resumed(recurrent):
    simulation = Simulation(limit=12, recurrent=recurrent)
    requests = [simulation.add(prompt, "ab" * 10) for prompt in ("1aa", "2aa", "3aa")]
    simulation.finish()
    assert simulation.pauses
    assert simulation.finished[0] is requests[0]
    assert requests[0].prefilled == 3 < requests[2].prefilled


@given(st.integers(0, 700), st.integers(0, 300), st.integers(0, 300))
def test_the_common_prefix_of_long_lists(shared, left, right):
    assert common_prefix([0] * shared + [1] * left, [0] * shared + [2] * right) == shared


def test_a_request_that_cannot_start_yet_leaves_the_cache_alone():
    simulation = Simulation(limit=12)
    simulation.add("1aaaaa")
    simulation.finish()
    simulation.add("2aaaaaaaaaaa", "bbbbb")
    simulation.step()
    large = simulation.add("3" * 27)
    simulation.step()
    assert not large.is_running and simulation.scheduler.sequences.cache.sequences
    simulation.finish()
