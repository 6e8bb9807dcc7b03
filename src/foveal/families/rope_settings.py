"""Reads rotary settings in every layout that transformers has saved, and computes their frequencies."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from foveal.architecture import Rope
from foveal.families.checkpoint_settings import CheckpointSettings
from foveal.manifest import Count

Frequencies = NDArray[np.float32]

_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


def gather_rope_settings(config: Mapping[str, Any], default_theta: float, context: int) -> dict[str, Any]:
    """Older configs have rope_theta beside rope_scaling; newer ones have both in rope_parameters."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(stated, Mapping):
        raise ValueError(f"the rope settings are {stated!r}, but they should be an object")
    beside = {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None
    }
    newer = config.get("rope_parameters") or {}
    gathered = {
        "rope_theta": newer.get("rope_theta", default_theta),
        "rope_type": stated.get("type", "default"),
        "original_max_position_embeddings": context,
        **beside,
        **{key: value for key, value in stated.items() if value is not None},
    }
    # Qwen2-VL's first configs give its three axes as a type.
    return gathered | {"rope_type": "default"} if gathered["rope_type"] == "mrope" else gathered


def plain_frequencies(theta: float, channels: int) -> Frequencies:
    # These are float32, as in the reference, because the last bit matters at large positions.
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return np.float32(1) / np.asarray(theta ** exponents.astype(np.float64), np.float32)


class AxialRope(CheckpointSettings):
    """A vision encoder's rotation by row and column."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: PositiveFloat = 10_000.0


class RopeSettings(CheckpointSettings):
    rope_theta: PositiveFloat
    rope_type: Literal["default", "linear", "llama3", "yarn"]
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    mrope_section: tuple[Count, Count, Count] | None = None
    mrope_interleaved: bool | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    llama_4_scaling_beta: NonNegativeFloat | None = None  # only a decoder whose queries grow reads this

    @model_validator(mode="after")
    def _complete(self) -> "RopeSettings":
        for name in _NEEDS[self.rope_type]:
            if name not in self.model_fields_set:
                raise ValueError(f"rope of type {self.rope_type} needs {name}")
        return self

    def rope(self, channels: int) -> Rope:
        plain = plain_frequencies(self.rope_theta, channels)
        slowed = self._slowed(plain)
        frequencies = plain * (1 - slowed) + plain / np.float32(self.factor) * slowed
        return Rope(
            frequencies=tuple(frequencies.tolist()), axes=(0,) * len(plain), magnitude=self._magnitude()
        )

    def _slowed(self, plain: Frequencies) -> Frequencies:
        """For each frequency, how far it moves from its own value (0) to that value over `factor` (1)."""
        trained = self.original_max_position_embeddings
        match self.rope_type:
            case "default":
                return np.zeros_like(plain)
            case "linear":
                return np.ones_like(plain)
            case "llama3":
                turns = plain * np.float32(trained / math.tau)
                ramp = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
            case "yarn":
                pairs = len(plain)
                first, last = (
                    pairs * math.log(trained / (math.tau * turns), self.rope_theta)
                    for turns in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, 2 * pairs - 1)
                ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)
        return ramp.clip(0, 1).astype(np.float32)

    def _magnitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        rise = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:  # transformers ignores either one without the other
            return (1 + self.mscale * rise) / (1 + self.mscale_all_dim * rise)
        return 1 + rise
