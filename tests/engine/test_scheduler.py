"""The scheduler alone, over a memory that holds keys where the real one holds tensors."""

from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.engine.scheduler import Scheduler, Work


class Memory:
    def __init__(self, slots):
        self.slots = [[] for _ in range(slots)]

    def share(self, source, target, tokens):
        assert source != target
        self.slots[target] = self.slots[source][:tokens]

    def truncate(self, slot, tokens):
        del self.slots[slot][tokens:]

    def free(self, slot):
        self.slots[slot] = []


class Simulation:
    def __init__(self, slots=2, chunk=4, cache_tokens=1000):
        self.memory = Memory(slots)
        self.scheduler = Scheduler(self.memory, slots=slots, chunk=chunk, cache_tokens=cache_tokens)
        self.chunk = chunk
        self.remaining = {}
        self.encoded = set()

    def add(self, keys, answer=1):
        """Each capital letter is a visual token, and a run of them is one medium."""
        starts = [i for i, key in enumerate(keys) if key.isupper() and not keys[i - 1 : i].isupper()]
        media = [range(i, len(keys) - len(keys[i:].lstrip("AB"))) for i in starts]
        work = Work(list(keys), media)
        self.remaining[work] = answer
        self.scheduler.add(work)
        return work

    def remove(self, work):
        self.scheduler.remove(work)
        del self.remaining[work]

    def step(self):
        plan = self.scheduler.plan()
        assert plan.decode or plan.encode or plan.prefill, "work is waiting, and nothing moves"
        admitted = [work.slot for work in self.remaining if work.slot >= 0]
        assert len(set(admitted)) == len(admitted)
        for work in plan.decode:
            self.run(work, range(work.computed, work.computed + 1))
        if plan.encode:
            self.encoded.add((plan.encode, plan.encode.next_medium))
            self.scheduler.encoded(plan.encode)
        if plan.prefill:
            work, chunk = plan.prefill
            assert min(2, self.chunk, len(work.keys)) <= len(chunk) <= self.chunk + 1
            assert all(
                (work, i) in self.encoded for i, span in enumerate(work.media) if set(span) & set(chunk)
            )
            self.run(work, chunk)
        return plan

    def run(self, work, tokens):
        slot = self.memory.slots[work.slot]
        assert slot == work.keys[: tokens.start], "the slot holds another sequence's past"
        slot += work.keys[tokens.start : tokens.stop]
        self.scheduler.computed(work, len(tokens))
        if work.computed == len(work.keys):
            self.remaining[work] -= 1
            if self.remaining[work]:
                self.scheduler.generated(work, "a")
            else:
                self.remove(work)

    def finish(self):
        while self.remaining:
            self.step()


ADD = st.tuples(st.text("abAB", min_size=1, max_size=12), st.integers(1, 6))


@settings(max_examples=400)
@given(
    st.integers(1, 4), st.integers(1, 5), st.integers(0, 30), st.lists(ADD | st.integers(-9, 3), max_size=40)
)
def test_any_order_of_arrivals_steps_and_cancellations(slots, chunk, budget, events):
    simulation = Simulation(slots, chunk, budget)
    for event in events:
        live = list(simulation.remaining)
        if isinstance(event, tuple):
            simulation.add(*event)
        elif live and event >= 0:
            simulation.remove(live[event % len(live)])
        elif live:
            simulation.step()
    simulation.finish()
    held = [len(slot) for slot in simulation.memory.slots if slot]
    assert sum(held) <= budget or len(held) == 1


def test_answers_keep_moving_while_a_long_prompt_is_read():
    simulation = Simulation()
    early = simulation.add("ab", answer=20)
    simulation.step()
    late = simulation.add("bAAAAbbbbBBBBb")
    while late in simulation.remaining:
        assert simulation.step().decode == [early]


def test_a_prefix_is_taken_from_a_running_sequence_without_its_medium():
    simulation = Simulation()
    simulation.add("aAAAAbb", answer=20)
    second = simulation.add("aAAAAab")
    simulation.finish()
    assert second.reused == 5
    assert (second, 0) not in simulation.encoded


def test_a_short_match_does_not_destroy_a_long_cached_prompt():
    simulation = Simulation()
    for keys in ("abbbbbbbb", "aa", "abbbbbbbbaa"):
        last = simulation.add(keys)
        simulation.finish()
    assert last.reused == 9
