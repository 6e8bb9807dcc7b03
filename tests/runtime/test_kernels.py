"""Each of Foveal's own operators, in every build, against NumPy in float64."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.graph import quantize
from foveal.runtime.packed import opened_for
from tests.support.kernel_builds import every_build, library

pytestmark = pytest.mark.parametrize("build", every_build())
seeds = st.integers(0, 1000).map(np.random.default_rng)
NOTHING, RMS_NORM, LAYER_NORM, ACTIVATION, GATED = range(5)
FORMS = {  # of a product, with their attributes
    "rows": {},
    "signed rows": {},
    "int4": {"bits": 4},
    "int8": {"bits": 8},
    "int8, fine inputs": {"bits": 8, "input_bits": 16},
}


def session(build, kind, inputs, attributes, outputs=(np.float32,), cores=2):
    """One node. `inputs` maps each name to an array, or to None for one that is left out.

    The kernels cut their work for `cores`, and two threads do it.
    """
    values, constants = {}, {name for name in ("codes", "scales", "zeros") if inputs.get(name) is not None}
    for name, array in inputs.items():
        if array is not None:
            tensor = ir.tensor(array, name=name)
            values[name] = ir.val(name, tensor.dtype, const_value=tensor if name in constants else None)
    node = ir.node(kind, list(map(values.get, inputs)), attributes, domain="foveal", num_outputs=len(outputs))
    for index, (value, dtype) in enumerate(zip(node.outputs, outputs, strict=True)):
        value.name, value.dtype = f"output{index}", ir.DataType.from_numpy(np.dtype(dtype))
    graph = ir.Graph(
        [value for name, value in values.items() if name not in constants],
        node.outputs,
        nodes=[node],
        initializers=[values[name] for name in constants],
        opset_imports={"": 23, "foveal": 1},
        name=kind,
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(library(build)))
    # As in a folder, the weights are mapped from a file. Windows cannot delete that while the session lasts.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        ir.save(ir.Model(graph, ir_version=11), path := Path(scratch) / "g.onnx", external_data="g.data")
        return opened_for(cores, library(build), lambda: ort.InferenceSession(path, options))[0]


def run(build, kind, inputs, attributes):
    opened = session(build, kind, inputs, attributes)
    return opened.run(None, {each.name: inputs[each.name] for each in opened.get_inputs()})[0]


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def stored(weight, form):
    """The operator, its codes and scales, and the weights that they stand for."""
    if form in ("signed rows", "rows"):
        levels, scales = quantize.to_rows(weight)
        codes = levels if form == "signed rows" else levels.view(np.uint8) ^ 128
        return "RowProduct", np.ascontiguousarray(codes.T), scales, levels * scales[:, None].astype(float)
    bits = 4 if form == "int4" else 8
    codes, scales = quantize.to_blocks(weight, bits, 8 * bits)
    levels = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, -1) if bits == 4 else codes
    values = (levels - 2.0 ** (bits - 1)) * scales[..., None]
    return "BlockProduct", codes, scales, values.reshape(len(weight), -1)[:, : weight.shape[1]]


def product(build, x, weight, form, rotation, before=NOTHING, **optional):
    kind, codes, scales, values = stored(weight, form)
    inputs = {"x": x, "codes": codes, "scales": scales}
    inputs |= {name: optional.get(name) for name in ("bias", "gain", "shift", "addend")}
    attributes = {"rotation": rotation, "before": before, "epsilon": 0.1, "linear": 1.5, "cubic": 0.1}
    width = x.shape[-1] // (2 if before == GATED else 1)
    return run(build, kind, inputs, attributes | FORMS[form] | {"inputs": width}), values


def prepared(x, before, gain, shift):
    if before in (RMS_NORM, LAYER_NORM):
        x = x - (before == LAYER_NORM) * x.mean(axis=-1, keepdims=True)
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 0.1) * gain + shift
    if before == NOTHING:
        return x
    x, other = np.split(x, 2, axis=-1) if before == GATED else (x, 1)
    return x * (1 + np.tanh((1.5 * x + 0.1 * x**3) / 2)) / 2 * other


@settings(max_examples=150)
@given(
    random=seeds,
    sizes=st.tuples(st.sampled_from([1, 2, 7, 9, 23, 70, 101]), st.integers(2, 300), st.integers(1, 150)),
    form=st.sampled_from([*FORMS]),
    before=st.integers(NOTHING, GATED),
    extras=st.sets(st.sampled_from(["bias", "addend"])),
)
def test_a_product_is_within_the_rounding_of_its_input(build, random, sizes, form, before, extras):
    rows, inputs, outputs = sizes
    padded = inputs + -inputs % 16
    rotation = int(np.gcd(padded, 32 if "rows" in form else 64))
    x = normal(random, 1, rows, inputs * (2 if before == GATED else 1)) + 0.5
    x *= 10 ** random.uniform(-2, 2, (rows, 1)).astype(np.float32)  # no row may drown another
    shapes = {"bias": [outputs], "addend": [1, rows, outputs], "gain": [inputs], "shift": [inputs]}
    extras = extras | {RMS_NORM: {"gain"}, LAYER_NORM: {"gain", "shift"}}.get(before, set())
    given = {name: normal(random, *shapes[name]) for name in sorted(extras)}
    ours, weights = product(build, x, normal(random, outputs, padded), form, rotation, before, **given)

    x = prepared(x.astype(float), before, given.get("gain"), given.get("shift", 0))
    x = np.pad(x, [(0, 0), (0, 0), (0, padded - inputs)]).reshape(-1, rotation) @ quantize.hadamard(rotation)
    x = x.reshape(1, rows, padded)
    exact = x @ weights.T + given.get("bias", 0) + given.get("addend", 0)
    # Each input is off by up to half a step, evenly spread. This allows six deviations of their sum.
    levels = 127 * (256 if "fine" in form else 1)
    deviation = np.abs(x).max(axis=-1, keepdims=True) / levels / 12**0.5 * np.linalg.norm(weights, axis=-1)
    assert (np.abs(ours - exact) <= 6 * deviation + 1e-6 * np.abs(exact) + 1e-6).all()


@settings(max_examples=40)
@given(
    random=seeds,
    sizes=st.tuples(st.sampled_from([1, 7, 23, 101]), st.integers(1, 9), st.integers(1, 300)),
    has_zeros=st.booleans(),
)
def test_a_checkpoints_own_codes_give_the_exact_product(build, random, sizes, has_zeros):
    """The inputs are whole numbers that peak at 127 in each block, so they are not rounded."""
    rows, blocks, outputs = sizes
    x = random.integers(-127, 128, (1, rows, blocks, 32)).astype(np.float32)
    x[..., 5], x[0, 0] = 127, -127
    levels = random.integers(0, 16, (outputs, blocks, 32), np.uint8)
    levels[0] = 15  # with the first row, the largest sum there is
    zeros = (
        random.integers(0, 16, (outputs, blocks), np.uint8) if has_zeros else np.full((outputs, blocks), 8)
    )
    scales = normal(random, outputs, blocks).astype(np.float16).astype(np.float32)
    weights = ((levels - zeros[..., None].astype(float)) * scales[..., None]).reshape(outputs, -1)

    def multiplied(x):
        inputs = {"x": x, "codes": quantize.packed(levels, 4), "scales": scales}
        inputs |= dict.fromkeys(["bias", "gain", "shift", "addend"])
        inputs["zeros"] = quantize.packed(zeros, 4) if has_zeros else None
        form = {
            "inputs": 32 * blocks,
            "rotation": 1,
            "before": NOTHING,
            "bits": 4,
            "zero_points": int(has_zeros),
        }
        return run(build, "BlockProduct", inputs, form)

    together = multiplied(x := x.reshape(1, rows, -1))
    assert (np.abs(together - x @ weights.T) <= 5e-7 * (np.abs(x) @ np.abs(weights).T)).all()
    assert np.array_equal(multiplied(x[:, -1:]), together[:, -1:])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_the_largest_bytes_do_not_saturate(build, form, signs):
    """The rotation turns one channel in 32 into 32 equal ones, so every input is at its peak."""
    x = np.tile(np.eye(1, 32, dtype=np.float32), (1, 3, 128)) * signs[0]
    ours, weights = product(build, x, np.full((5, 4096), signs[1], np.float32), form, 32)
    np.testing.assert_allclose(ours, np.tile(weights.sum(axis=1) * signs[0] / 32**0.5, (1, 3, 1)), rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_is_the_same_to_the_bit_beside_any_others(build, form, bad):
    random = np.random.default_rng(0)
    x, weight = normal(random, 1, 107, 192), normal(random, 590, 192)  # a few rows take these in four streams
    x[0, 3, 50], x[0, 4] = bad, 0
    together, _ = product(build, x, weight, form, 32)
    assert not np.isfinite(together[0, 3]).any()
    assert not together[0, 4].any()
    for rows in (slice(0, 1), slice(5, 8), slice(100, 107)):
        assert np.array_equal(product(build, x[:, rows], weight, form, 32)[0], together[:, rows])


def turned(x, angles):
    """x is [batch, tokens, heads, size]."""
    low, high = np.split(x.astype(float), 2, axis=-1)
    cos, sin = np.cos(angles)[:, :, None], np.sin(angles)[:, :, None]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def attention_weights(query, key, visible):
    scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1) / query.shape[-1] ** 0.5
    scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def mix(weights, value):
    mixed = (weights @ value.swapaxes(1, 2)).swapaxes(1, 2)
    return mixed.reshape(*mixed.shape[:2], -1)


def attention_inputs(query, key, value, angles):
    """The three side by side, as a product leaves them."""
    parts = [each.reshape(*each.shape[:2], -1) for each in (query, key, value)]
    starts = np.cumsum([0, *(each.shape[-1] for each in parts)]).tolist()
    inputs = dict.fromkeys(("query", "key", "value"), np.concatenate(parts, axis=-1))
    form = dict(zip((f"{name}_start" for name in inputs), starts, strict=False))
    for name in ("query", "key"):
        inputs |= {f"{name}_cos": np.cos(angles), f"{name}_sin": np.sin(angles)}
    return inputs, form | {"heads": query.shape[2], "head_size": query.shape[3]}


@settings(max_examples=60)
@given(
    random=seeds,
    tokens=st.sampled_from([1, 5, 64, 97, 256, 257, 600]),
    size=st.sampled_from([2, 16, 64, 72, 80, 88, 104]),
    loudness=st.sampled_from([0, 1, 3, 30]),
    key_mean=st.sampled_from([0, 50]),
    masked=st.booleans(),
)
def test_a_towers_attention(build, random, tokens, size, loudness, key_mean, masked):
    query, key, value = normal(random, 3, 2, tokens, 2, size)
    query, key = query * loudness, key + key_mean
    angles = normal(random, 2, tokens, size // 2) * (not key_mean)
    counts = random.integers(1, tokens + 1, 2, np.int32) if masked else np.full(2, tokens)
    inputs, form = attention_inputs(query, key, value, angles)
    ours = run(build, "Attention", inputs | {"counts": counts if masked else None}, form)
    visible = np.arange(tokens) < counts[:, None, None, None]
    weights = attention_weights(turned(query, angles), turned(key, angles), visible)
    exact, squares = mix(weights, value), weights**2
    # Each value is off by up to half of an 8-bit step. Each score is off by a deviation of at most 0.03,
    # however long the query is, and moves the result towards its key's value. This allows six of both.
    step = np.ptp(value, axis=1).reshape(2, 1, -1) / 127
    total = mix(squares, np.ones_like(value))
    spread = mix(squares, value.astype(float) ** 2) - 2 * exact * mix(squares, value) + exact**2 * total
    deviation = np.sqrt(step**2 / 12 * total + 0.03**2 * np.abs(spread))
    assert (np.abs(ours - exact) <= 6 * deviation + 1e-6).all()
    assert np.linalg.norm(ours - exact) <= 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("part", range(3))
def test_a_towers_attention_does_not_lose_a_nan(build, part):
    parts = normal(np.random.default_rng(0), 3, 1, 300, 1, 64)
    parts[part, 0, 5, 0, 7] = np.nan
    ours = run(build, "Attention", *attention_inputs(*parts, np.zeros((1, 300, 32), np.float32)))
    assert np.isnan(ours[0, 5, 7])


def test_equal_keys_and_values_do_not_overflow_the_sums(build):
    query = np.full((1, 700, 1, 64), 1e3, np.float32)
    inputs, form = attention_inputs(query, query, -query, np.zeros((1, 700, 32), np.float32))
    np.testing.assert_allclose(run(build, "Attention", inputs, form), -1e3, rtol=1e-3)


def cached_attention(build, query, key, value, angles, steps):
    """Feeds one sequence in `steps`, beside an idle one."""
    cache = [np.zeros((2, key.shape[2], 640, key.shape[3]), np.float16) for _ in range(2)]
    opened, results, start = None, [], 0
    for count in steps:
        parts = (np.repeat(each[:, start : start + count], 2, axis=0) for each in (query, key, value, angles))
        inputs, form = attention_inputs(*parts)
        start += count
        inputs |= {"keys": cache[0], "values": cache[1], "fresh": np.int32([0, count])}
        inputs |= {"last": np.int32([0, start - 1])}
        form |= {"kv_heads": key.shape[2], "scale": key.shape[3] ** -0.5}
        opened = opened or session(
            build, "CachedAttention", inputs, form, (np.float32, np.float16, np.float16)
        )
        binding = opened.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("output0")
        for name, array in zip(("output1", "output2"), cache, strict=True):
            binding.bind_output(name, "cpu", 0, np.float16, array.shape, array.ctypes.data)
        opened.run_with_iobinding(binding)
        results.append(binding.copy_outputs_to_cpu()[0][1:])
    assert not any(each[0].any() for each in cache)
    return np.concatenate(results, axis=1)


def paged_attention(build, query, key, value, angles, steps, cores=2):
    """Feeds one sequence in `steps`, each packed after as many tokens of another. Their pages are mixed."""
    heads, size = key.shape[2:]
    pool = np.zeros((20, 2, 2 * heads, 64 * size), np.float16)
    table = np.random.default_rng(0).permutation(20).reshape(2, 10).astype(np.int32)
    opened, results, start = None, [], 0
    for count in steps:
        own = [each[:, start : start + count] for each in (query, key, value, angles)]
        inputs, form = attention_inputs(*(np.concatenate([-each, each], axis=1) for each in own))
        inputs |= {"pool": pool, "table": table, "offsets": np.int32([0, count, 2 * count])}
        inputs |= {"past": np.int32([start, start])}
        form |= {"kv_heads": heads, "scale": size**-0.5, "layer": 1}
        opened = opened or session(build, "PagedAttention", inputs, form, cores=cores)
        results.append(opened.run(None, inputs)[0][:, count:])
        start += count
    assert not pool[:, 0].any()
    return np.concatenate(results, axis=1)


@settings(max_examples=30)
@given(
    random=seeds,
    steps=st.lists(st.sampled_from([1, 2, 8, 16, 17, 63, 127]), min_size=1, max_size=5),
    size=st.sampled_from([16, 64, 80, 128]),
    group=st.sampled_from([1, 3, 7]),
)
def test_a_decoders_attention_is_the_same_in_any_steps(build, random, steps, size, group):
    steps = [250, *steps] if sum(steps) < 390 else steps  # so that most cross the end of a chunk
    tokens = sum(steps)
    query, (key, value) = normal(random, 1, tokens, 2 * group, size), normal(random, 2, 1, tokens, 2, size)
    angles = normal(random, 1, tokens, size // 2)
    ours = cached_attention(build, query, key, value, angles, steps)
    assert np.array_equal(ours, cached_attention(build, query, key, value, angles, [tokens]))
    for cores in (2, 32):
        assert np.array_equal(ours, paged_attention(build, query, key, value, angles, steps, cores))
    key, value = (np.repeat(each, group, axis=2) for each in (turned(key, angles), value))
    exact = mix(attention_weights(turned(query, angles), key, np.tri(tokens, dtype=bool)), value)
    np.testing.assert_allclose(ours, exact, rtol=0, atol=4e-3)  # f16 rounds a value of 4 by 2e-3


def windowed_attention(build, query, key, value, angles, steps, window, lookaheads, cores=2):
    """Returns the result, and that of a node which only reads the cache, for each step's last token.

    The table stops naming a page as soon as the window has left it.
    """
    heads, size = key.shape[2:]
    pool, opened, results, start = np.zeros((12, 1, 2 * heads, 64 * size), np.float16), {}, [], 0
    for count in steps:
        stop, table = start + count, np.arange(12, dtype=np.int32)[None, ::-1].copy()
        table[0, : max(0, start + 1 - window) // 64 if window else 0] = -1
        inputs, form = attention_inputs(*(each[:, start:stop] for each in (query, key, value, angles)))
        form |= {"kv_heads": heads, "scale": size**-0.5, "layer": 0, "window": window}
        writing = inputs | {"pool": pool, "table": table, "offsets": np.int32([0, count])}
        writing |= {"past": np.int32([start]), "lookaheads": lookaheads[start:stop]}
        reading = writing | {name: each[:, -1:] if "query" in name else None for name, each in inputs.items()}
        reading |= {"offsets": np.int32([0, 1]), "past": np.int32([stop - 1]), "lookaheads": None}
        for kind, feed in enumerate((writing, reading)):
            opened[kind] = opened.get(kind) or session(build, "PagedAttention", feed, form, cores=cores)
            results += opened[kind].run(None, {name: each for name, each in feed.items() if each is not None})
        start = stop
    return np.concatenate(results[::2], axis=1), np.concatenate(results[1::2], axis=1)


@settings(max_examples=25)
@given(
    random=seeds,
    steps=st.lists(st.sampled_from([1, 5, 16, 17, 90, 140]), min_size=1, max_size=3),
    window=st.sampled_from([0, 1, 24, 64, 257, 300]),
    size=st.sampled_from([16, 80]),
    group=st.sampled_from([1, 4]),
)
def test_windows_and_runs_that_see_each_other(build, random, steps, window, size, group):
    steps = [250, 3, *steps]
    tokens, ends = sum(steps), np.cumsum(steps)
    query, (key, value) = normal(random, 1, tokens, 2 * group, size), normal(random, 2, 1, tokens, 2, size)
    parts, lookaheads = (query, key, value, normal(random, 1, tokens, size // 2)), np.zeros(tokens, np.int32)
    for start, stop in zip(ends - steps, ends, strict=True):  # each step has one run, which may be empty
        first, last = np.sort(random.integers(start, stop + 1, 2))
        lookaheads[first:last] = np.arange(last - first)[::-1]
    ours, read = windowed_attention(build, *parts, steps, window, lookaheads)
    assert np.array_equal(read, ours[:, ends - 1])
    for others, cores in [([tokens], 2), (steps, 32)]:
        assert np.array_equal(ours, windowed_attention(build, *parts, others, window, lookaheads, cores)[0])
    places = np.arange(tokens)
    visible = (places <= (places + lookaheads)[:, None]) & (places > places[:, None] - (window or tokens))
    key, value = (np.repeat(each, group, axis=2) for each in (turned(key, parts[3]), value))
    exact = mix(attention_weights(turned(query, parts[3]), key, visible), value)
    np.testing.assert_allclose(ours, exact, rtol=0, atol=4e-3)  # f16 rounds a value of 4 by 2e-3


def test_a_token_cannot_see_past_its_step(build):
    ones = np.ones((1, 4, 1, 16), np.float32)
    with pytest.raises(Exception, match="a token sees further"):
        windowed_attention(build, ones, ones, ones, ones[:, :, 0, :8], [4], 0, np.int32([0, 3, 2, 1]))


def test_the_soft_cap(build):
    x = np.float32([*normal(np.random.default_rng(0), 40_003) * 40, 0, 1e30, -1e30, np.nan])[None, None]
    ours = run(build, "SoftCap", {"x": x}, {"limit": 30.0})
    np.testing.assert_allclose(ours, 30 * np.tanh(x.astype(float) / 30), rtol=0, atol=1e-4)  # 2^x has 4e-6


def test_a_key_too_large_for_the_cache_is_not_dropped(build):
    query, key, value = np.ones((3, 1, 2, 1, 16), np.float32)
    key[0, 0, 0, 3] = -1e5
    assert np.isnan(
        cached_attention(build, query, key, value, np.zeros((1, 2, 8), np.float32), [2])[0, 1]
    ).all()


@pytest.mark.parametrize("attention", [cached_attention, paged_attention])
def test_a_length_past_the_cache_is_an_error(attention, build):
    query = np.ones((1, 641, 1, 16), np.float32)
    with pytest.raises(Exception, match="a length is out of range"):
        attention(build, query, query, query, query[:, :, 0, :8], [641])


@settings(max_examples=25)
@given(seeds, st.integers(1, 8), st.sampled_from([16, 48, 64, 80, 128]), st.integers(1, 9), st.booleans())
def test_products_with_the_blocks_of_a_table(build, random, rows, size, count, transposed):
    blocks, table = normal(random, 11, 64, size).astype(np.float16), random.integers(11, size=6 * count)
    held = blocks[table].reshape(2, 3, -1, size).astype(float)
    held = held.swapaxes(2, 3) if transposed else held
    inputs = {
        "x": normal(random, 2, 3, rows, held.shape[2]),
        "blocks": blocks,
        "table": table.astype(np.int32),
    }
    result = run(build, "TableProduct", inputs, {"transposed": int(transposed)})
    np.testing.assert_allclose(result, inputs["x"] @ held, rtol=0, atol=1e-4)
    inputs["table"][-1] = 11
    with pytest.raises(Exception, match="a block that is not there"):
        run(build, "TableProduct", inputs, {"transposed": int(transposed)})


def test_a_single_number_is_not_read_as_a_whole_bias(build):
    x, weight = np.ones((1, 1, 32), np.float32), np.ones((40, 32), np.float32)
    with pytest.raises(Exception, match="has the wrong size"):
        product(build, x, weight, "int8", 32, bias=np.array(1, np.float32))
