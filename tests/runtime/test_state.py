"""The memories of the runners, with no model. Each token stores a number of its own, which is read back."""

import mmap
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.layer_specs import FullCache, LayerSpec, RecurrentState, StateTensor, WindowCache
from foveal.manifest import DecoderShape
from foveal.runtime.devices import Cpu
from foveal.runtime.state.contiguous import ContiguousMemory
from foveal.runtime.state.decoder import DecoderState
from foveal.runtime.state.paged import PagedMemory
from foveal.runtime.state.pages import PAGE

STATE = RecurrentState(tensors=(StateTensor(name="sum", shape=(2,)),))
SPECS = (
    LayerSpec(mixer="attention", rotary_channels=2, state=FullCache()),
    LayerSpec(mixer="gated_delta_net", rotary_channels=0, state=STATE),
)
SIZES = {"vocabulary": 9, "width": 4, "layers": 2, "heads": 1, "kv_heads": 1, "context": 1 << 16}
ROWS = 3


class Gpu(Cpu):
    """Its arrays take all their memory at once, and it has none for more than `most` bytes in one."""

    allocates_lazily, most = False, 1 << 30

    def zeros(self, shape, dtype):
        if np.prod(shape) * dtype.itemsize > self.most:
            raise MemoryError
        return np.zeros(shape, dtype)

    def discard(self, array, rows):
        pass


def shape_of(recurrent):
    return DecoderShape(**SIZES, head_size=16, layer_specs=SPECS * recurrent)


def append_contiguous(memory, sequences, values):
    """Appends the same values to each, and returns all that each then holds, and its recurrent sum."""
    rows, held = memory.arrange(sequences, len(values), from_start=len(values) % 2), []
    assert sorted(rows) == list(range(min(rows), min(rows) + len(rows)))
    for sequence, row in zip(sequences, rows, strict=True):
        start, keys, state = memory.lengths[sequence], memory._arrays[0], memory._arrays[-1]
        keys[row, 0, start : start + len(values), 0] = values
        memory.lengths[sequence] += len(values)
        if memory.recurrent_bytes:
            state[row, 0] += sum(values)
        held.append((keys[row, 0, : start + len(values), 0].tolist(), state[row].flat[0]))
    return held


def append_paged(memory, sequences, values):
    feed, held = memory.extend(sequences, [len(values)] * len(sequences)) | memory.pools, []
    for start, table, slot in zip(feed["past_lengths"], feed["page_table"], feed["state_slots"], strict=True):
        places, state = np.arange(start + len(values)), feed["recurrent_states"][slot]
        feed["kv_pages"][table[places[start:] // PAGE], 0, 0, places[start:] % PAGE] = values
        state[:1] += sum(values)
        held.append((feed["kv_pages"][table[places // PAGE], 0, 0, places % PAGE].tolist(), state[:1].sum()))
    return held


KINDS = {
    "paged": (lambda shape: PagedMemory(Cpu(1), shape, range(2)), append_paged),
    "contiguous": (
        lambda shape: ContiguousMemory(Cpu(1), shape, range(2), ROWS, Cpu.dtype),
        append_contiguous,
    ),
    "on a GPU": (lambda shape: ContiguousMemory(Gpu(1), shape, range(2), ROWS, Cpu.dtype), append_contiguous),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(random=st.randoms(use_true_random=True), recurrent=st.booleans())
def test_every_sequence_keeps_its_own_tokens(kind, random, recurrent):
    make, append = KINDS[kind]
    memory, expected = make(shape_of(recurrent)), {}
    for new in range(40):
        action, filled = random.random(), [each for each in expected if expected[each]]
        if action < 0.15 or not expected:
            memory.start(new)
            expected[new] = []
        elif action < 0.45 and filled:
            source = random.choice(filled)
            kept = len(expected[source]) if recurrent else random.randint(1, len(expected[source]))
            target = new if recurrent or action < 0.35 else source
            memory.fork(source, new, kept) if target == new else memory.truncate(source, kept)
            expected[target] = expected[source][:kept]
        elif action < 0.6:
            del expected[gone := random.choice(list(expected))]
            memory.free(gone)
            memory.release()
        else:
            batch = random.sample(list(expected), random.randint(1, min(ROWS, len(expected))))
            values = [random.randint(1, 99) for _ in range(random.choice([1, 2, 63, 64, 700, 2100]))]
            memory.reserve(dict.fromkeys(batch, len(values)), random.choice([0, 1 << 30]))
            for sequence, (held, total) in zip(batch, append(memory, batch, values), strict=True):
                expected[sequence] = expected[sequence] + values
                assert held == expected[sequence]
                assert not recurrent or total == sum(held)
        assert memory.lengths == {sequence: len(values) for sequence, values in expected.items()}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(random=st.randoms(use_true_random=True), window=st.sampled_from([1, 64, 100]))
def test_every_sequence_keeps_its_own_window(kind, random, window):
    spec = LayerSpec(
        mixer="attention", rotary_channels=2, state=WindowCache(window=window, kv_heads=1, head_size=8)
    )
    memory, expected = KINDS[kind][0](DecoderShape(**SIZES, head_size=16, layer_specs=(spec, SPECS[0]))), {}
    state = DecoderState([memory])
    for new in range(60):
        action, filled = random.random(), [each for each in expected if expected[each]]
        if action < 0.1 or not expected:
            memory.start(new)
            expected[new] = []
        elif action < 0.35 and filled:
            source = random.choice(filled)
            kept = random.randint(max(1, state.shortest_prefix(source)), len(expected[source]))
            target = new if action < 0.25 else source
            memory.fork(source, new, kept) if target == new else memory.truncate(source, kept)
            expected[target] = expected[source][:kept]
        elif action < 0.42:
            del expected[gone := random.choice(list(expected))]
            memory.free(gone)
            memory.release()
        else:
            batch = random.sample(list(expected), random.randint(1, min(ROWS, len(expected))))
            values = [random.randint(1, 99) for _ in range(random.choice([1, 63, 64, 257]))]
            memory.reserve(dict.fromkeys(batch, len(values)), random.choice([0, 1 << 30]))
            for sequence, held in zip(batch, append_in_window(memory, batch, values), strict=True):
                expected[sequence] = expected[sequence] + values
                assert held == expected[sequence][-len(held) :]
                needed = min(len(expected[sequence]), window - 1 + len(values))
                assert needed <= len(held) < needed + PAGE


def append_in_window(memory, sequences, values):
    """Appends the same values to each, and yields all that its window's cache then holds."""
    if isinstance(memory, PagedMemory):
        feed = memory.extend(sequences, [len(values)] * len(sequences)) | memory.pools
        for sequence, table in zip(sequences, feed["window_page_table"], strict=True):
            places = np.arange(memory.starts[sequence], memory.lengths[sequence])
            new = places[-len(values) :]
            feed["window_kv_pages"][table[new // PAGE], 0, 0, new % PAGE] = values
            yield feed["window_kv_pages"][table[places // PAGE], 0, 0, places % PAGE].tolist()
        return
    for sequence, row in zip(
        sequences, memory.arrange(sequences, len(values), from_start=False), strict=True
    ):
        memory.lengths[sequence] += len(values)
        held = memory._arrays[0][row, 0, : memory.lengths[sequence] - memory.starts[sequence], 0]
        held[-len(values) :] = values
        yield held.tolist()


def resident_bytes(array):
    with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
        file.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        present = np.frombuffer(file.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return int((present >> np.uint64(63)).sum()) * mmap.PAGESIZE


@pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's page map")
def test_pages_take_what_the_tokens_need_and_are_given_back():
    memory = PagedMemory(Cpu(1), shape_of(recurrent=False), range(2))
    lengths = [8000, *[100] * 7]
    for sequence, tokens in enumerate(lengths):
        memory.start(sequence)
        feed = memory.extend([sequence], [tokens]) | memory.pools
        feed["kv_pages"][feed["page_table"][0]] = 1
    assert 1 <= resident_bytes(feed["kv_pages"]) / (sum(lengths) * memory.token_bytes) <= 1.2
    for sequence in range(len(lengths)):
        memory.free(sequence)
    memory.release()
    assert resident_bytes(feed["kv_pages"]) == 0


def test_contiguous_rows_shrink_once_the_long_sequence_is_gone():
    memory = ContiguousMemory(Gpu(1), shape_of(recurrent=False), range(2), ROWS, Cpu.dtype)
    for sequence, tokens in enumerate([8000, 100]):
        memory.start(sequence)
        append_contiguous(memory, [sequence], [7] * tokens)
    memory.free(0)
    memory.release()
    assert memory.capacity == 1024
    assert append_contiguous(memory, [1], [8])[0][0] == [7] * 100 + [8]


def test_a_device_that_runs_out_refuses_the_step_and_loses_nothing():
    memory = ContiguousMemory(backend := Gpu(1), shape_of(recurrent=False), range(2), ROWS, Cpu.dtype)
    state = DecoderState([memory])
    for sequence in range(2):
        state.start(sequence)
    append_contiguous(memory, [0, 1], [7] * 1008)
    backend.most = 3 * 1024 * 16 * 4
    assert not state.reserve({0: 1, 1: 1})
    state.free(0)
    assert state.reserve({1: 1})
    assert append_contiguous(memory, [1], [8])[0][0] == [7] * 1008 + [8]


def test_running_sequences_change_rows_without_allocating():
    memory = ContiguousMemory(backend := Gpu(1), shape_of(recurrent=True), range(2), ROWS, Cpu.dtype)
    for sequence in range(ROWS):
        memory.start(sequence)
    memory.reserve(dict.fromkeys(range(ROWS), 9), 0)
    backend.most = 0
    for sequence in range(ROWS):
        append_contiguous(memory, [sequence], [sequence + 1] * 2)
    assert append_contiguous(memory, [0, 2], [9]) == [([1, 1, 9], 11), ([3, 3, 9], 15)]
    assert append_contiguous(memory, [1], [9, 9]) == [([2, 2, 9, 9], 22)]


def test_a_sequence_that_runs_alone_past_the_limit_takes_one_row():
    memory = ContiguousMemory(Gpu(1), shape_of(recurrent=False), range(2), ROWS, Cpu.dtype)
    memory.start(0)
    append_contiguous(memory, [0], [7] * 2000)
    assert (memory.rows, memory.capacity) == (1, 2048)
