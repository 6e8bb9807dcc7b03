"""AWQ and GPTQ. They store a layer transposed, so each of its outputs is a column of `qweight`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.checkpoint.codes import unpack
from foveal.checkpoint.quantised.parts import check_part, misfit, missing, span
from foveal.checkpoint.quantised.settings import Quantisation, Scheme
from foveal.checkpoint.quantised.tensor import Layout, Levels, Quantised
from foveal.checkpoint.stored import DTYPES, Stored, chunk_rows, numpy_type

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of eight neighbouring outputs
_CHUNKS_AT_ONCE = 16  # each pass over the file collects the columns of this many, which take 8 MB at 4 bits


def find(stored: Mapping[str, Stored], settings: Quantisation) -> Iterator[Quantised]:
    for layer in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        names = [f"{layer}.{each}" for each in ("qweight", "qzeros", "scales")]
        if absent := [name for name in names if name not in stored]:
            raise missing(absent[0])
        words, zeros, scales = parts = [stored[name] for name in names]
        for part, dtypes in zip(parts, (["I32"], ["I32"], DTYPES), strict=True):
            check_part(part, dtypes)
            if len(part.shape) != 2:
                raise misfit(part)
        outputs, is_awq = scales.shape[1], settings.method == "AWQ"
        bits = 32 * zeros.shape[1] // outputs
        if bits not in ((4,) if is_awq else (2, 4, 8)) or outputs * bits % 32:
            raise misfit(zeros)
        check_part(zeros, ["I32"], (scales.shape[0], outputs * bits // 32))
        check_part(words, ["I32"], (words.shape[0], zeros.shape[1] if is_awq else outputs))
        shape = (outputs, words.shape[0] if is_awq else words.shape[0] * 32 // bits)
        if not is_awq and (groups := stored.get(f"{layer}.g_idx")):
            check_part(groups, ["I32", "I64"], shape[1:])
            parts.append(groups)
        layout = partial(_layout, parts, shape, bits, settings)
        yield Quantised(f"{layer}.weight", words.shard, shape, parts, layout)


def _layout(parts: list[Stored], shape: tuple[int, int], bits: int, settings: Quantisation) -> Layout:
    """The zero points and the groups are small. They are read here, as they decide how it can be compiled."""
    words, zeros, scales, *indices = parts
    size = span(scales, shape[1], scales.shape[0], [each.block[1] for each in settings.schemes])
    in_order = np.arange(shape[1]) // size
    groups = indices[0].whole() if indices else in_order
    if not 0 <= groups.min() <= groups.max() < scales.shape[0]:
        raise misfit(indices[0])
    shuffled = not np.array_equal(groups, in_order)
    if settings.schemes[0].shuffled and not indices:
        raise missing(words.name.removesuffix("qweight") + "g_idx")
    points = (_zero_points(each, bits, settings) for each in zeros.chunks())
    ends = [end for each in points for end in (int(each.min()), int(each.max()))]
    return Layout(
        Scheme("int", bits, (1, size), set(ends) != {1 << (bits - 1)}, shuffled),
        partial(_levels, words, zeros, scales, shape, bits, settings),
        indices[0].whole if shuffled else None,
        highest_zero=max(ends),
    )


def _levels(
    words: Stored,
    zeros: Stored,
    scales: Stored,
    shape: tuple[int, int],
    bits: int,
    settings: Quantisation,
    rows: slice,
) -> Iterator[Levels]:
    per_word, is_awq = 32 // bits, settings.method == "AWQ"
    assert rows.start % per_word == rows.stop % per_word == 0, "a word cannot be cut"
    chunks, packing = (
        chunk_rows(shape, rows, multiple=per_word, quantised=True),
        (per_word if is_awq else 1, per_word, 1),
    )
    for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
        some = chunks[first : first + _CHUNKS_AT_ONCE]
        read = (_columns(*each, some) for each in zip((words, zeros, scales), packing, strict=True))
        for own_words, own_zeros, own_scales in zip(*read, strict=True):
            levels = _awq_fields(own_words).T if is_awq else unpack(own_words.T, bits)
            yield Levels(levels, own_scales.T.astype(np.float32), _zero_points(own_zeros, bits, settings).T)


def _columns(tensor: Stored, packing: int, outputs: list[slice]) -> list[NDArray[Any]]:
    """For each run of outputs, its columns of the tensor. One column holds `packing` outputs."""
    start, stop = outputs[0].start // packing, outputs[-1].stop // packing
    columns = np.empty((tensor.shape[0], stop - start), numpy_type(tensor.dtype))
    for rows in chunk_rows(tensor.shape, quantised=True):
        columns[rows] = tensor.read(rows)[:, start:stop]
    return np.split(columns, [each.start // packing - start for each in outputs[1:]], axis=1)


def _awq_fields(words: NDArray[np.int32]) -> NDArray[np.uint8]:
    return unpack(words, 4).reshape(-1, 8)[:, _AWQ_PLACES].reshape(len(words), -1)


def _zero_points(words: NDArray[np.int32], bits: int, settings: Quantisation) -> NDArray[np.integer]:
    if settings.method == "AWQ":
        return _awq_fields(words)
    if settings.zeros_lowered == "by word":
        ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))  # a 1 in each field
        return unpack(words.view(np.uint32) + ones, bits)
    return unpack(words, bits) + np.int16(settings.zeros_lowered == "by field")
