"""Checks that the stored parts of a quantised tensor fit together."""

from collections.abc import Collection, Iterable

from foveal.checkpoint.stored import Stored
from foveal.errors import ModelError


def misfit(part: Stored) -> ModelError:
    return ModelError(
        f"The tensor {part.name}, {part.dtype} of shape {list(part.shape)}, does not fit the rest of "
        "its layer and quantization_config. Check that config.json belongs to these weights."
    )


def check_part(part: Stored, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> None:
    if part.dtype not in dtypes or 0 in part.shape or shape not in (None, part.shape):
        raise misfit(part)


def missing(name: str) -> ModelError:
    return ModelError(
        f"The tensor {name} is missing, and its layer is quantised. Fetch the checkpoint again."
    )


def span(part: Stored, length: int, count: int, stated: Iterable[int]) -> int:
    """How many of `length` weights share each of the `count` values along an axis of `part`.

    The last group can be short. Then only a size that the config has `stated` tells how long the others are.
    """
    if count in (1, length):
        return length // count
    sizes = {size for size in stated if size and -(-length // size) == count}
    if not sizes and length % count == 0:
        return length // count
    if len(sizes) != 1:
        raise misfit(part)
    return sizes.pop()
