"""NaN or infinity from a graph is an error, and never becomes an answer."""

import numpy as np

from foveal.errors import RequestError
from foveal.runtime.devices.backend import Array


class NotFiniteError(RequestError):
    """A graph's numbers overflowed."""


def check_finite(values: Array, stage: str) -> Array:
    if not np.isfinite(values).all():
        raise NotFiniteError(
            f"The {stage} gave NaN or infinity, so there is no answer. "
            "Its numbers overflow at this precision: use f32 on the CPU, or int8 with FOVEAL_KERNELS=off."
        )
    return values
