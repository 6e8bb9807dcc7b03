"""A PEFT LoRA adapter, merged into each chunk of the base model's rows as it is read."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, PositiveInt, field_validator

from foveal.checkpoint.shards import list_tensors
from foveal.checkpoint.stored import Stored
from foveal.checkpoint.weight import Floats, Weight
from foveal.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRAINED_BESIDE = "non_lora_trainables.bin"  # whole tensors, as VideoChat-Flash's trainer saves them
PEFT_PREFIX = "base_model.model."
BASE_ADVICE = "Give the checkpoint that the adapter was trained on with --base (base= in Python)."

Number = TypeVar("Number", int, float)

# Maps the suffix of an adapter tensor's name to the module's tensor that it changes, and to its role.
_SUFFIXES = {
    ".lora_A.weight": ("weight", "A"),
    ".lora_B.weight": ("weight", "B"),
    ".lora_embedding_A": ("weight", "table A"),
    ".lora_embedding_B": ("weight", "table B"),
    ".lora_magnitude_vector": ("weight", "magnitude"),
    ".lora_magnitude_vector.weight": ("weight", "magnitude"),
    ".lora_B.bias": ("bias", "offset"),
    ".base_layer.weight": ("weight", "whole"),
    ".base_layer.bias": ("bias", "whole"),
}


class LoraSettings(BaseModel):
    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    # These change the model in ways that no merged weight can express.
    alora_invocation_tokens: None = None
    layer_replication: None = None
    use_qalora: Literal[False] = False
    # Foveal does not merge these.
    target_parameters: Any = None
    trainable_token_indices: Any = None

    @field_validator("target_parameters", "trainable_token_indices")
    @classmethod
    def _unused(cls, stated: Any) -> None:
        if stated:
            raise ValueError("that is not supported; merge the adapter with PEFT first")

    @field_validator("init_lora_weights")
    @classmethod
    def _base_is_unchanged(cls, start: bool | str) -> bool | str:
        if isinstance(start, str) and start not in ("gaussian", "eva", "orthogonal"):
            raise ValueError("that may rewrite the base weights; merge the adapter with PEFT first")
        return start


@dataclass(frozen=True)
class Change:
    """What an adapter does to one tensor."""

    rank: int
    scale: float
    dora: bool
    parts: dict[str, Stored] = field(default_factory=dict)

    def apply(self, weight: Weight) -> Weight:
        if "whole" in self.parts:
            weight = Weight(weight.name, weight.shape, self._part("whole", *weight.shape).chunks)
        if "offset" in self.parts:
            offset = self._part("offset", *weight.shape)
            return weight.map_rows(lambda rows, where: rows + self.scale * offset.whole()[where])
        return self._low_rank(weight) if self.parts.keys() - {"whole"} else weight

    def digest(self) -> bytes:
        return b"".join(
            [repr(self.scale).encode(), *(part.digest() for _, part in sorted(self.parts.items()))]
        )

    def _low_rank(self, weight: Weight) -> Weight:
        rank, (outputs, *inputs) = self.rank, weight.shape
        table = "table A" in self.parts or "table B" in self.parts  # an embedding's factors are transposed
        if table:
            left, right = self._part("table A", rank, outputs), self._part("table B", *inputs, rank)
        else:  # a convolution's B has a kernel of one
            left, right = (
                self._part("B", outputs, rank, *[1] * (len(inputs) - 1)),
                self._part("A", rank, *inputs),
            )
        dora = self.dora or "magnitude" in self.parts
        if dora and (table or len(inputs) != 1):
            raise ModelError(f"Foveal merges DoRA into linear layers, not {weight.name}. Merge it with PEFT.")
        magnitude = self._part("magnitude", outputs) if dora else None

        def chunks() -> Iterator[Floats]:
            ups, downs = (part.as_matrix().whole() for part in (left, right))
            if table:
                ups, downs = ups.T, downs.T

            def merged(rows: Floats, where: slice) -> Floats:
                rows = rows + (self.scale * ups[where] @ downs).reshape(rows.shape)
                if magnitude is not None:
                    rows *= (magnitude.whole()[where] / np.linalg.norm(rows, axis=1))[:, None]
                return rows

            return weight.map_rows(merged).chunks()

        return replace(weight, chunks=chunks)

    def _part(self, part: str, *shape: int) -> Weight:
        if part not in self.parts:
            present = min(tensor.name for tensor in self.parts.values())
            raise ModelError(
                f"The adapter has {present}, but not the {part} that goes with it. Save it again."
            )
        if (tensor := self.parts[part]).shape != shape:
            raise ModelError(
                f"The adapter's tensor {tensor.name} has shape {list(tensor.shape)}, but the base model and "
                f"the rank in {ADAPTER_CONFIG} need {list(shape)}. {BASE_ADVICE}"
            )
        return tensor.weight(shape)


@dataclass(frozen=True)
class Adapter:
    settings: LoraSettings
    files: Sequence[Path]

    def changes(self, own_name: Callable[[str], str]) -> dict[str, Change]:
        """The change to each base tensor. An adapter tensor with no known suffix replaces its namesake."""
        changes: dict[str, Change] = {}
        for tensor in list_tensors(self.files):
            name = tensor.name.removeprefix(PEFT_PREFIX)
            suffix = next(filter(name.endswith, _SUFFIXES), "")
            module = name.removesuffix(suffix)
            target, part = (
                (f"{module}.{_SUFFIXES[suffix][0]}", _SUFFIXES[suffix][1]) if suffix else (name, "whole")
            )
            change = changes.setdefault(own_name(target), self._change(module))
            if (first := change.parts.setdefault(part, tensor)) is not tensor:
                raise ModelError(
                    f"The adapter's {first.name} and {tensor.name} are for the same place in the model. "
                    "Save the adapter again."
                )
        if not changes:
            raise ModelError(
                f"{self.files[0]} holds no tensors, so the adapter would do nothing. Save it again."
            )
        return changes

    def _change(self, module: str) -> Change:
        settings = self.settings
        rank = _for_module(module, settings.rank_pattern, settings.r)
        alpha = _for_module(module, settings.alpha_pattern, settings.lora_alpha)
        return Change(rank, alpha / (math.sqrt(rank) if settings.use_rslora else rank), settings.use_dora)


def _for_module(module: str, patterns: Mapping[re.Pattern[str], Number] | None, default: Number) -> Number:
    """The value of the first pattern that matches the end of the module's dotted name."""
    for key, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({key.pattern})", module):
            return value
    return default
