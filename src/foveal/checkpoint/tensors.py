"""A checkpoint's tensors under the names that its family uses, with a check that none goes unused."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from foveal.architecture import Naming
from foveal.checkpoint.lora import BASE_ADVICE, Adapter, Change
from foveal.checkpoint.quantised.listing import joined
from foveal.checkpoint.quantised.settings import Quantisation, converted
from foveal.checkpoint.quantised.tensor import Quantised
from foveal.checkpoint.shards import is_from_mlx, list_tensors
from foveal.checkpoint.stored import DTYPES, Stored
from foveal.checkpoint.weight import Weight
from foveal.errors import ModelError
from foveal.progress import log


@dataclass(frozen=True)
class QuantisedUse:
    """A quantised tensor that the model uses."""

    parameters: int
    bits: int
    obstacle: str | None  # why its codes cannot be kept, if the checkpoint is the cause


class Tensors:
    def __init__(
        self,
        shards: Sequence[Path],
        naming: Naming | None = None,
        adapter: Adapter | None = None,
        quantisation: Quantisation | None = None,
    ) -> None:
        self.quantisation = quantisation
        self._shards = shards
        self._naming = naming = naming or Naming()
        self._adapter = adapter
        self._stored: dict[str, Stored | Quantised] = {}
        for tensor in joined(
            (each for each in list_tensors(shards) if not naming.skips(each.name)), quantisation
        ):
            first = self._stored.setdefault(naming.own(tensor.name), tensor)
            if first is not tensor:
                raise ModelError(f"The tensor {first.name} is in both {first.shard} and {tensor.shard}.")
        self._changes: dict[str, Change] = adapter.changes(naming.own) if adapter else {}
        self._taken: dict[str, tuple[int, ...]] = {}
        self._skipped: set[str] = set()
        self._applied: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def parameters(self) -> int:
        """The number of parameters in the tensors taken so far."""
        return sum(map(math.prod, self._taken.values()))

    def quantised(self) -> dict[str, QuantisedUse]:
        """The quantised tensors among those taken so far, by the names in a weight's `sources`."""
        uses = {}
        for name, shape in self._taken.items():
            change = self._changes.get(name)
            if isinstance(tensor := self._stored.get(name), Quantised) and not (
                change and "whole" in change.parts
            ):
                obstacle = "the adapter is merged into them" if change else tensor.obstacle
                uses[tensor.name] = QuantisedUse(math.prod(shape), tensor.layout.scheme.bits, obstacle)
        return uses

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._stored[name].shape if name in self._stored else None

    def take(self, name: str, *shape: int, tied_to: str | None = None) -> Weight:
        """Mark a tensor as used and return it. It must have `shape`. With `tied_to`, that tensor is read."""
        source = tied_to or name
        if source not in self._stored and source in self._changes and "whole" in self._changes[source].parts:
            self._stored[source] = self._changes[source].parts["whole"]  # a layer that the adapter adds
        try:
            weight = self._read(source, shape)
        except ModelError:
            self._refuse_mlx()
            raise
        if tied_to:  # the table is rounded again, so its copy does not count as keeping the codes
            weight = replace(weight.map(lambda rows: rows), sources=())
        self._taken[source] = shape
        if name not in self._changes and self._adapter and self._adapter.settings.ensure_weight_tying:
            name = source
        self._applied.add(name)
        return self._changes[name].apply(weight) if name in self._changes else weight

    def skip(self, name: str) -> None:
        """Leave a tensor out on purpose, if it is there."""
        self._skipped.add(name)

    def skip_taken(self) -> None:
        """Mark all tensors taken so far as skipped, such as the vision encoder's in a text-only export."""
        self._skipped.update(self._taken)
        self._taken.clear()

    def check_all_taken(self) -> None:
        unread = self._stored.keys() - self._taken.keys() - self._skipped
        if left := {name for name in unread if not self._is_filler(name)}:
            self._refuse_mlx()
            raise ModelError(
                f"The tensor {_first_of([self._stored[name] for name in left])} is left over: the model that "
                "config.json describes has no place for it. Check that config.json belongs to these weights."
            )
        left = self._changes.keys() - self._applied
        # A layer that the model never runs, such as an audio encoder's, is the same with or without a change.
        idle = {name for name in left if name in self._skipped or self._naming.skips(name)}
        if left := left if idle == self._changes.keys() else left - idle:
            unused = [tensor for name in left for tensor in self._changes[name].parts.values()]
            raise ModelError(
                f"The adapter's tensor {_first_of(unused)} has no place in the base model. {BASE_ADVICE}"
            )
        if idle:
            log.info(
                "The adapter also changes %d tensors that are never run, such as %s.", len(idle), min(idle)
            )

    def fingerprint(self) -> str:
        """A hash of the weights' content. It does not depend on their path, sharding or tensor names."""
        digest = hashlib.sha256()
        for name in sorted(self._taken):
            digest.update(self._stored[name].digest())
        for _, change in sorted(self._changes.items()):
            digest.update(change.digest())
        return digest.hexdigest()[:32]

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self._stored:
            raise ModelError(
                f"The tensor {self._stored_name(name)} is missing. "
                "Check that config.json belongs to these weights."
            )
        return self._stored[name].weight(shape)

    def _is_filler(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for a layer that has none."""
        bias, weight = self._stored[name], name.removesuffix("bias") + "weight"
        if weight not in self._taken or not isinstance(self._stored.get(weight), Quantised):
            return False
        return (
            isinstance(bias, Stored)
            and bias.dtype in DTYPES
            and not any(each.any() for each in bias.chunks())
        )

    def _refuse_mlx(self) -> None:
        """An unquantised conversion has an ordinary config, and shows only where its tensors do not fit."""
        if self._shards and is_from_mlx(self._shards[0]):
            raise converted(self._shards[0].name, "MLX")

    def _stored_name(self, name: str) -> str:
        """`name` as this checkpoint would spell it."""
        for theirs, own in self._naming.prefixes.items():
            others = (each.name == theirs + key.removeprefix(own) for key, each in self._stored.items())
            if name.startswith(own) and any(others):
                return theirs + name.removeprefix(own)
        return name


class AssumedTensors(Tensors):
    """Pretends to hold any tensor, without values, to size a model whose weights are not downloaded."""

    def __init__(
        self,
        naming: Naming | None = None,
        adapter: Adapter | None = None,
        quantisation: Quantisation | None = None,
    ) -> None:
        super().__init__([], naming, adapter, quantisation)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        return Weight(name, shape, lambda: iter(()))


def _first_of(tensors: Sequence[Stored | Quantised]) -> str:
    first, *others = sorted(tensor.name for tensor in tensors)
    return f"{first} (and {len(others)} more)" if others else first
