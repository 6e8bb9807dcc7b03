"""A searchable index of pages."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, get_args

import numpy as np
from numpy.typing import NDArray

from foveal.api.abilities import check_reads_pages, check_retrieves
from foveal.api.cluster import Cluster, connected
from foveal.api.loading import full_name, load_model
from foveal.api.model import Model
from foveal.api.page_reading import CACHE_MB, PageReading
from foveal.api.page_texts import texts_of
from foveal.api.pages import Retriever, describe, embed_wanted, embedder_for, heat_of, typed_vectors
from foveal.api.settings import IndexSettings, LoadSettings
from foveal.errors import FovealError, MediaError, ModelError, RequestError
from foveal.frontend.answers import Answer
from foveal.frontend.validation import checked, listed, stated
from foveal.manifest import is_folder
from foveal.media.documents import PageOfFile, open_document
from foveal.media.pictures import Picture
from foveal.options import DEFAULT_HITS, DEFAULT_PAGE_MODEL, Detail, LoadOptions, Options, SearchMode
from foveal.paths import user_path
from foveal.progress import log
from foveal.prompt.inputs import Framing
from foveal.prompt.messages import Messages, checked_text
from foveal.retrieval.excerpts import excerpt
from foveal.retrieval.fusion import fused
from foveal.retrieval.hits import Hit
from foveal.retrieval.html import Card, render
from foveal.retrieval.record import IndexRecord, Record
from foveal.retrieval.search import Searcher
from foveal.retrieval.store import Page, Store, lancedb
from foveal.retrieval.survey import roots_of
from foveal.retrieval.update import Fill, IndexReport, update

_PAGES_A_TASK = 4
_FUSED_HITS = 50  # of each ranking
_LONGEST_TEXT_QUERY = 10_000  # characters
_CITE = "Answer from these pages alone, and cite each that you use by its number, as in [1]."


class Index:
    """Pages of PDFs and pictures, found by their text or their look. The first `update` makes the folder.

    `model` is a retriever, or its name, which is loaded with `options` when it is needed. By default it is
    the one that the index was made with, and a new index without one holds text. Threads can share an index.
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
        text: bool = False,
        convert_model: Model | str | os.PathLike[str] | None = None,
    ) -> IndexReport:
        """Add what is new or changed in these files and folders, and drop what was deleted.

        `compact` keeps only the codes, a sixth of the size. It, `detail` and `max_pixels` are set for good
        by the first pages. `drop_missing` also drops files whose whole folder is gone.
        `ray` is the address of a Ray cluster, or "local".
        `text` indexes the pages' text beside a retriever's vectors. An index with no retriever always has it.
        `convert_model` reads the pages that have no text layer. By default it is that of `convert`.
        """
        asked = checked(IndexSettings, {"compact": compact, "detail": detail, "max_pixels": max_pixels})
        store, named = Store(self._folder), list(listed(paths, "paths"))
        loading = self._loading(held := store.record())
        if convert_model is not None and loading and not (text or (held and held.text)):
            raise RequestError("convert_model reads text, which this index would not hold. Add --text.")
        if compact and not loading:
            raise RequestError("compact is for a retriever's vectors. Give one with -m, or leave it out.")
        converting = self._converting(convert_model, has_retriever=bool(loading))
        if loading and not isinstance(held, Record):
            check_retrieves(self._given if isinstance(self._given, Model) else loading)
        if convert_model is not None:
            check_reads_pages(convert_model if isinstance(convert_model, Model) else converting)
        with ExitStack() as stack:
            # Ray forks, so it starts before LanceDB has threads.
            cluster = None if ray is None else stack.enter_context(connected(ray, loading or converting))
            lancedb()
            roots = roots_of(named, store.files() if held else {}, drop_missing)
            stack.enter_context(store.alone())
            loading = self._loading(held := store.record())  # another process may have made it meanwhile
            record = self._described(store, loading, asked, cluster) if loading else held or IndexRecord()
            fills: dict[str, Fill] = {}
            if text or not loading or (held and held.text):
                record, loaded = (
                    record.with_text(),
                    convert_model if isinstance(convert_model, Model) else None,
                )
                framing = Framing() if loading else Framing(detail=detail or "full", max_pixels=max_pixels)
                reading = PageReading(
                    converting, cluster.for_model(converting) if cluster else loaded, framing
                )
                fills["texts"] = partial(texts_of, reading=reading)
            if isinstance(record, Record):
                fills["pages"] = partial(self._embed, record=record, cluster=cluster)
            return update(store, roots, fills, record, drop_missing)

    def search(self, query: str, k: int = DEFAULT_HITS, *, mode: SearchMode | None = None) -> list[Hit]:
        """The `k` pages that match best, best first.

        `mode` searches the "text", the retriever's "vector"s, or both as a "hybrid". By default it searches
        all that the index holds.
        """
        if type(k) is not int or k < 1:
            raise RequestError(f"Wrong option: k is {k!r:.40}, but it is a count from 1 up.")
        record = self._record()
        vectors, uses_text = self._searched(record, mode)
        if Store(self._folder).unfinished:
            log.warning("An update of the index is running or was stopped, so it may lack some pages.")
        depth, rankings = max(k, _FUSED_HITS) if vectors and uses_text else k, []
        if vectors:
            embedder = embedder_for(self._model(vectors), vectors)
            embedded = embedder.run(embedder.query_prompt(query)).vectors
            rankings.append(self._searcher.search(vectors, embedded, depth))
        if uses_text:
            rankings.append(self._searcher.search_text(record, _checked_query(query), depth))
        if len(rankings) == 1:
            return rankings[0]
        # A page with the query's very words, such as an invoice's number, is in two of the three rankings.
        return fused([*rankings, self._searcher.search_text(record, query, depth, only_phrase=True)], k)

    def html(
        self, query: str, hits: Sequence[Hit], answer: str | None = None, *, mode: SearchMode | None = None
    ) -> str:
        """Return an HTML document that shows each page, with a heat map or an excerpt of what matched."""
        record, cards = self._record(), []
        vectors, uses_text = self._searched(record, mode)
        heat = self._heat_maps(vectors, query) if vectors else lambda hit, picture: None
        for hit in hits:
            quoted = excerpt(self._searcher.text(record, hit), query) if uses_text else []
            try:
                picture = self._picture(hit)
                cards.append(Card.of(hit, picture.decode(), heat(hit, picture), quoted))
            except MediaError as error:
                log.warning("%s", error)
                cards.append(Card(hit, fault=str(error), excerpt=quoted))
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

    def _record(self) -> IndexRecord:
        if (record := Store(self._folder).record()) is None:
            raise FovealError(f"There is no index at {self._folder}. Make one with foveal index.")
        lancedb()
        return record

    def _searched(self, record: IndexRecord, mode: SearchMode | None) -> tuple[Record | None, bool]:
        """The record of the vectors if a search in this mode uses them, and whether it uses the text."""
        if mode not in (None, *get_args(SearchMode)):
            raise RequestError(f"Wrong option: mode is {mode!r:.40}, but it is text, vector or hybrid.")
        vectors = record if isinstance(record, Record) and mode != "text" else None
        if not vectors and (mode in ("vector", "hybrid") or (mode is None and self._given is not None)):
            raise RequestError(
                "The index has only text, and no vectors. Add them with foveal index -m MODEL."
            )
        if not record.text and mode in ("text", "hybrid"):
            raise RequestError("The index has only vectors, and no text. Add it with foveal index --text.")
        return vectors, record.text and mode != "vector"

    def _described(
        self, store: Store, loading: LoadSettings, asked: IndexSettings, cluster: Cluster | None
    ) -> Record:
        """The record of the index's vectors, once this retriever has added to them."""
        held = record if isinstance(record := store.record(), Record) else None
        if held and not store.has_vectors():  # so nothing binds it yet
            earlier = held.model_dump(include=set(IndexSettings.model_fields))
            asked, held = checked(IndexSettings, earlier | stated(asked.model_dump())), None
        if held:
            held.check_settings(**asked.model_dump(), precision=loading.precision)
        if isinstance(self._given, Model):
            return describe(Retriever.loaded(self._given), held, asked)
        return describe(cluster.call(Retriever.found) if cluster else Retriever.found(loading), held, asked)

    def _embed(
        self, wanted: Sequence[PageOfFile], record: Record, cluster: Cluster | None
    ) -> Iterator[Page | str]:
        if cluster:
            return cluster.map(partial(embed_wanted, record=record), wanted, _PAGES_A_TASK)
        return embed_wanted(self._model(record), wanted, record)

    def _heat_maps(self, record: Record, query: str) -> Callable[[Hit, Picture], NDArray[np.float32] | None]:
        embedder = embedder_for(self._model(record), record)
        typed = typed_vectors(embedder, query)
        return lambda hit, page: heat_of(embedder, record, typed, page, self._searcher.vectors(record, hit))

    def _converting(
        self, model: Model | str | os.PathLike[str] | None, *, has_retriever: bool
    ) -> LoadSettings:
        """How the model that reads scans is loaded. Options that choose files are the retriever's."""
        if isinstance(model, Model):
            return model._settings
        shared = (
            {"device", "threads", "token", "offline"} if has_retriever else self._settings.model_fields_set
        )
        options = {name: getattr(self._settings, name) for name in shared}
        return LoadSettings(**options | {"model": model or DEFAULT_PAGE_MODEL, "cache_mb": CACHE_MB})

    def _loading(self, record: IndexRecord | None) -> LoadSettings | None:
        """How the retriever is loaded. None for an index that has none, and is given none."""
        if isinstance(self._given, Model):
            retriever = Retriever.loaded(self._given)
            return LoadSettings(**retriever.origin, precision=retriever.manifest.precision, cache_mb=0)
        if not isinstance(record, Record):
            return None if self._given is None else self._settings.model_copy(update={"model": self._given})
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
                loading = self._loading(record)
                assert loading is not None
                self._own.append(load_model(loading))
        return self._given if isinstance(self._given, Model) else self._own[0]

    def _picture(self, hit: Hit) -> Picture:
        document = open_document(Path(hit.path), hit.path)
        if document.digest != self._searcher.digest(self._record(), hit):
            raise MediaError(f"{hit.path} has changed since it was indexed. Run foveal index again.")
        return document.page(hit.page - 1)


def _checked_query(query: str) -> str:
    if not isinstance(query, str) or not query.strip():
        raise RequestError("A query is a text that is not empty. Write something.")
    if len(query) > _LONGEST_TEXT_QUERY:
        raise RequestError(f"The query is over the limit of {_LONGEST_TEXT_QUERY:,} characters. Shorten it.")
    return checked_text(query)


def question_about(index: Index, query: str, hits: Sequence[Hit]) -> Messages:
    """The message that shows a generating model these pages, and asks it to answer from them."""
    if not hits:
        raise RequestError("There is no page to answer from. Try other words, or add pages to the index.")
    parts: list[dict[str, Any]] = []
    for number, hit in enumerate(hits, 1):
        parts += [{"type": "text", "text": f"[{number}] "}, {"type": "image", "image": index._picture(hit)}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": f"{_CITE}\n{query}"}]}]
