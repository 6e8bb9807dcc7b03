"""Reads pages with a model that is loaded already, one that is loaded when needed, or a Ray cluster."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from foveal.api.batches.fingerprints import digest, model_fingerprint
from foveal.api.cluster import Cluster
from foveal.api.loading import load_model
from foveal.api.model import Model, frontend_of
from foveal.api.runners import Runner, call_with_manifest
from foveal.api.settings import LoadSettings
from foveal.conversion.reader import PageReader
from foveal.conversion.results import PageResult
from foveal.media.documents import PageOfFile
from foveal.prompt.inputs import Framing

# No page comes twice. The caches only have to hold a page while the model reads on past a loop in it.
CACHE_MB = 64
_PAGES_A_TASK = 4


@dataclass(frozen=True)
class PageModel:
    loading: LoadSettings
    runner: Runner
    framing: Framing
    password: str | None = None

    def fingerprint(self) -> str:
        """A hash of all that shapes a result. A checkpoint is compiled for it, but no model is loaded."""
        model = call_with_manifest(self.runner, self.loading, model_fingerprint)
        return digest([model, self.framing.detail, self.framing.max_pixels])

    def read(self, pages: Iterable[PageOfFile]) -> Iterator[PageResult]:
        work = partial(_read, framing=self.framing, password=self.password)
        if isinstance(self.runner, Cluster):
            yield from self.runner.map(work, list(pages), _PAGES_A_TASK)
        elif self.runner:
            yield from work(self.runner, pages)
        else:
            with load_model(self.loading) as model:
                yield from work(model, pages)


def _read(
    model: Model, pages: Iterable[PageOfFile], framing: Framing, password: str | None
) -> Iterator[PageResult]:
    return PageReader(frontend_of(model), framing, password).read(pages)
