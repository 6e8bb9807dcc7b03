"""Guesses from the config which tensors are quantised, to size a model whose weights are not downloaded."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import translate
from pathlib import Path

from foveal.architecture import DecoderNames, Naming
from foveal.checkpoint.lora import Adapter
from foveal.checkpoint.quantised.settings import Quantisation, Scheme
from foveal.checkpoint.quantised.tensor import Layout, Quantised
from foveal.checkpoint.tensors import AssumedTensors
from foveal.checkpoint.weight import Weight


class EstimatedTensors(AssumedTensors):
    """Takes it that only the decoder is quantised, and that a mixture's experts are stored one by one."""

    def __init__(
        self, settings: Quantisation, naming: Naming, names: DecoderNames, adapter: Adapter | None
    ) -> None:
        super().__init__(naming, adapter, settings)
        self._layers = f"{names.body}.{names.layers}."
        self._head = names.head if settings.with_head else None
        self._ignored = _Layers(settings.ignored, anywhere=settings.method in ("AWQ", "FP8"))
        # A scheme that names its layers comes before one for all the rest.
        schemes = sorted(settings.schemes, key=lambda each: "Linear" in each.targets)
        self._schemes = [(each, _Layers(each.targets, anywhere=False)) for each in schemes]

    def __contains__(self, name: str) -> bool:
        return ".experts.0." in name

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if len(shape) != 2 or (scheme := self._scheme(name.removesuffix(".weight"))) is None:
            return super()._read(name, shape)
        layout = Layout(replace(scheme, block=(1, scheme.block[1] or shape[1])), lambda rows: iter(()))
        self._stored[name] = tensor = Quantised(name, Path(), shape, (), lambda: layout)
        return tensor.weight(shape)

    def _scheme(self, layer: str) -> Scheme | None:
        spellings = list(self._spellings(layer))
        if not (layer.startswith(self._layers) or layer == self._head) or self._ignored.include(spellings):
            return None
        chosen = (each for each, own in self._schemes if "Linear" in each.targets or own.include(spellings))
        return next(chosen, None)

    def _spellings(self, layer: str) -> Iterator[str]:
        yield layer
        for theirs, own in self._naming.prefixes.items():
            if layer.startswith(own):
                yield theirs + layer.removeprefix(own)


class _Layers:
    """A config's list of layers, as names, globs or patterns. Some formats match a name `anywhere`."""

    def __init__(self, entries: Iterable[str], *, anywhere: bool) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                with suppress(re.error):  # the weights themselves will tell
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif anywhere or "*" in entry:
                self._patterns.append(re.compile(translate(f"*{entry}*" if anywhere else entry)))
            else:
                self._names.add(entry)

    def include(self, spellings: list[str]) -> bool:
        dots = (
            (name, place) for name in spellings for place, letter in enumerate(f"{name}.") if letter == "."
        )
        return any(name[:place] in self._names for name, place in dots) or any(
            pattern.match(name) for pattern in self._patterns for name in spellings
        )
