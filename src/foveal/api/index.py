"""A searchable index of pages."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from foveal.api.cluster import connected
from foveal.api.loading import full_name, load_model
from foveal.api.model import Model
from foveal.api.pages import Retriever, describe, embed_wanted, embedder_for, heat_of, typed_vectors
from foveal.api.settings import IndexSettings, LoadSettings
from foveal.errors import FovealError, MediaError, ModelError, RequestError
from foveal.frontend.answers import Answer
from foveal.frontend.validation import checked, listed, stated
from foveal.manifest import is_folder
from foveal.media.documents import open_document
from foveal.media.pictures import Picture
from foveal.options import DEFAULT_HITS, Detail, LoadOptions, Options
from foveal.paths import user_path
from foveal.progress import log
from foveal.prompt.messages import Messages
from foveal.retrieval.html import Card, render
from foveal.retrieval.record import Record
from foveal.retrieval.search import Hit, Searcher
from foveal.retrieval.store import Page, Store, lancedb
from foveal.retrieval.survey import roots_of
from foveal.retrieval.update import IndexReport, Wanted, update

_PAGES_A_TASK = 4
_CITE = "Answer from these pages alone, and cite each that you use by its number, as in [1]."


class Index:
    """Pages of PDFs and pictures, found by how they look. The folder is made by the first `update`.

    `model` is a retriever, or its name, which is loaded with `options` when it is needed.
    By default it is the one that the index was made with. Threads can share an index.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Model | str | os.PathLike[str] | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        allowed = frozenset() if isinstance(model, Model) else LoadOptions.__optional_keys__
        if stray := stated(options).keys() - allowed:
            raise RequestError(f"Wrong option: {min(stray)} is unknown, or is not for a loaded model.")
        self._settings = checked(LoadSettings, stated(options) | {"cache_mb": 0})  # no page comes twice
        self._folder = user_path(folder).absolute()
        self._searcher = Searcher(Store(self._folder), options.get("threads"))
        self._given, self._own = model, list[Model]()
        self._loading_lock = threading.Lock()

    def update(
        self,
        paths: Iterable[str | os.PathLike[str]],
        *,
        compact: bool | None = None,
        detail: Detail | None = None,
        max_pixels: int | None = None,
        drop_missing: bool = False,
        ray: str | None = None,
    ) -> IndexReport:
        """Add what is new or changed in these files and folders, and drop what was deleted.

        `compact` keeps only the codes, a sixth of the size. It, `detail` and `max_pixels` are set for good
        by the first pages. `drop_missing` also drops files whose whole folder is gone.
        `ray` is the address of a Ray cluster, or "local".
        """
        asked = checked(IndexSettings, {"compact": compact, "detail": detail, "max_pixels": max_pixels})
        store, named = Store(self._folder), list(listed(paths, "paths"))
        loading = self._loading(held := store.record())
        with ExitStack() as stack:
            # Ray forks, so it starts before LanceDB has threads.
            cluster = None if ray is None else stack.enter_context(connected(ray, loading))
            lancedb()
            roots = roots_of(named, store.files() if held else {}, drop_missing)
            stack.enter_context(store.alone())
            loading = self._loading(held := store.record())  # another process may have made it meanwhile
            if held and store.is_empty():  # so nothing binds it yet
                asked = checked(
                    IndexSettings,
                    held.model_dump(include=set(IndexSettings.model_fields)) | stated(asked.model_dump()),
                )
                held = None
            if held:
                held.check_settings(**asked.model_dump(), precision=loading.precision)
            if isinstance(self._given, Model):
                retriever = Retriever.loaded(self._given)
            else:
                retriever = cluster.call(Retriever.found) if cluster else Retriever.found(loading)
            record = describe(retriever, held, asked)

            def embed(wanted: Sequence[Wanted]) -> Iterator[Page | str]:
                if cluster:
                    return cluster.map(partial(embed_wanted, record=record), wanted, _PAGES_A_TASK)
                return embed_wanted(self._model(record), wanted, record)

            return update(store, roots, embed, record, drop_missing)

    def search(self, query: str, k: int = DEFAULT_HITS) -> list[Hit]:
        """The `k` pages that match best, best first."""
        if type(k) is not int or k < 1:
            raise RequestError(f"Wrong option: k is {k!r:.40}, but it is a count from 1 up.")
        record = self._record()
        embedder = embedder_for(self._model(record), record)
        return self._searcher.search(record, embedder.run(embedder.query_prompt(query)).vectors, k)

    def html(self, query: str, hits: Sequence[Hit], answer: str | None = None) -> str:
        """Return an HTML document that shows each page, under a heat map of what matched."""
        record = self._record()
        embedder, cards = embedder_for(self._model(record), record), []
        typed = typed_vectors(embedder, query)
        for hit in hits:
            try:
                picture = self._picture(hit)
                heat = heat_of(embedder, record, typed, picture, self._searcher.vectors(record, hit))
                cards.append(Card.of(hit, picture.decode(), heat))
            except MediaError as error:
                log.warning("%s", error)
                cards.append(Card(hit, fault=str(error)))
        return render(query, cards, answer)

    def answer(self, query: str, hits: Sequence[Hit], model: Model, **options: Unpack[Options]) -> Answer:
        """Have `model` answer from these pages. It is asked to cite `hits[0]` as [1], and so on."""
        return model.generate(question_about(self, query, hits), **options)

    def close(self) -> None:
        """Free the codes, and the model if the index loaded it."""
        self._searcher.forget()
        while self._own:
            self._own.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _record(self) -> Record:
        if (record := Store(self._folder).record()) is None:
            raise FovealError(f"There is no index at {self._folder}. Make one with foveal index.")
        lancedb()
        return record

    def _loading(self, record: Record | None) -> LoadSettings:
        if isinstance(self._given, Model):
            retriever = Retriever.loaded(self._given)
            return LoadSettings(**retriever.origin, precision=retriever.manifest.precision, cache_mb=0)
        if record is None:
            if self._given is None:
                raise RequestError("A new index needs a model. Give one, as in -m vidore/colSmol-256M.")
            return self._settings.model_copy(update={"model": self._given})
        name = record.model if self._given is None else os.fspath(self._given)
        if self._given is None and Path(name).is_absolute() and not Path(name).exists():
            raise ModelError(f"The index's model was at {name}, which is gone. Give its new place with -m.")
        is_recorded = record.model in (name, full_name(name))
        usual: dict[str, Any] = {"revision": record.revision, "base": record.base} if is_recorded else {}
        usual |= {} if is_folder(user_path(name)) else {"precision": record.precision}
        left_open = {key: usual[key] for key in usual.keys() - self._settings.model_fields_set}
        return self._settings.model_copy(update={"model": name, **left_open})

    def _model(self, record: Record) -> Model:
        with self._loading_lock:
            if not isinstance(self._given, Model) and not self._own:
                self._own.append(load_model(self._loading(record)))
        return self._given if isinstance(self._given, Model) else self._own[0]

    def _picture(self, hit: Hit) -> Picture:
        document = open_document(Path(hit.path), hit.path)
        if document.digest != self._searcher.digest(self._record(), hit):
            raise MediaError(f"{hit.path} has changed since it was indexed. Run foveal index again.")
        return document.page(hit.page - 1)


def question_about(index: Index, query: str, hits: Sequence[Hit]) -> Messages:
    """The message that shows a generating model these pages, and asks it to answer from them."""
    if not hits:
        raise RequestError("There is no page to answer from. Add some to the index.")
    parts: list[dict[str, Any]] = []
    for number, hit in enumerate(hits, 1):
        parts += [{"type": "text", "text": f"[{number}] "}, {"type": "image", "image": index._picture(hit)}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": f"{_CITE}\n{query}"}]}]
