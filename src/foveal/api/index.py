"""A searchable index of pages."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, get_args

import numpy as np
from numpy.typing import NDArray

from foveal.api.abilities import check_reads_pages, check_retrieves
from foveal.api.cluster import Cluster, connected
from foveal.api.index_models import IndexModels, ModelOrName
from foveal.api.loading import full_name
from foveal.api.model import Model
from foveal.api.page_model import PageModel
from foveal.api.page_texts import texts_of
from foveal.api.pages import Retriever, describe, embed_wanted, embedder_for, heat_of, typed_vectors
from foveal.api.settings import IndexSettings, LoadSettings
from foveal.errors import FovealError, MediaError, RequestError
from foveal.frontend.answers import Answer
from foveal.frontend.validation import checked, listed, stated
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
from foveal.retrieval.record import IndexRecord, VectorRecord
from foveal.retrieval.search import Searcher
from foveal.retrieval.store import Page, Store, lancedb
from foveal.retrieval.survey import roots_of
from foveal.retrieval.update import Fill, IndexReport, update

_PAGES_A_TASK = 4
_FUSED_HITS = 50  # of each ranking
_LONGEST_TEXT_QUERY = 10_000  # characters
_CITE = "Answer from these pages alone, and cite each that you use by its number, as in [1]."


class Index:
    """An index that finds pages of PDFs and images by their text or by how they look.

    The first `update` creates `folder`. `model` is a loaded retriever, or the name of one, which is loaded
    with `options` when it is needed. The default is the retriever that the index was made with. A new index
    without a retriever holds only text. Threads can share an index.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Model | str | os.PathLike[str] | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        allowed = frozenset() if isinstance(model, Model) else LoadOptions.__optional_keys__
        if stray := stated(options).keys() - allowed:
            raise RequestError(
                f"Wrong option: {min(stray)} is unknown, or cannot be used with a model that is already "
                "loaded."
            )
        self._models = IndexModels(model, checked(LoadSettings, stated(options) | {"cache_mb": 0}))
        self._folder = user_path(folder).absolute()
        self._searcher = Searcher(Store(self._folder), options.get("threads"))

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

        `compact` stores only quantised vectors, which take a sixth of the space. `compact`, `detail` and
        `max_pixels` cannot be changed once the index has pages.
        `drop_missing` also drops the files of a folder that no longer exists.
        `ray` is the address of a Ray cluster, or "local".
        `text` indexes the pages' text as well as their vectors. Without a retriever, text is always indexed.
        `convert_model` reads the pages that have no text layer. By default it is the one that was last given,
        or else the default model of `foveal.convert`.
        """
        asked = checked(IndexSettings, {"compact": compact, "detail": detail, "max_pixels": max_pixels})
        store, named = Store(self._folder), list(listed(paths, "paths"))
        first_model = self._check_models(held := store.record(), asked, text, convert_model)
        with ExitStack() as stack:
            # Ray forks, so it starts before LanceDB has threads.
            cluster = None if ray is None else stack.enter_context(connected(ray, first_model))
            lancedb()
            roots = roots_of(named, store.files() if held else {}, drop_missing)
            stack.enter_context(store.alone())
            held = store.record()  # another process may have made it meanwhile
            retriever = self._models.retriever_settings(held)
            record = self._described(store, retriever, asked, cluster) if retriever else held or IndexRecord()
            fills: dict[str, Fill] = {}
            if text or not retriever or (held and held.text):
                loading = self._models.page_model_settings(convert_model, held)
                loaded = convert_model if isinstance(convert_model, Model) else None
                framing = Framing() if retriever else Framing(detail=detail or "full", max_pixels=max_pixels)
                reader = PageModel(loading, cluster.for_model(loading) if cluster else loaded, framing)
                fills["texts"] = partial(texts_of, model=reader)
                name = full_name(loading.model)
                record = record.with_text(None if name == DEFAULT_PAGE_MODEL else name)
            if isinstance(record, VectorRecord):
                fills["pages"] = partial(self._embed, record=record, cluster=cluster)
            return update(store, roots, fills, record, drop_missing)

    def search(
        self,
        query: str,
        k: int = DEFAULT_HITS,
        *,
        mode: SearchMode | None = None,
        instruction: str | None = None,
    ) -> list[Hit]:
        """Return the `k` pages that match `query` best, best first.

        `mode` is "text" for the pages' text, "vector" for the retriever's vectors, or "hybrid" for both. The
        default is all that the index holds. `instruction` tells an embedding model what to find.
        """
        if type(k) is not int or k < 1:
            raise RequestError(f"Wrong option: k is {k!r:.40}, but it must be a whole number from 1 up.")
        record = self._record()
        vector_record, uses_text = self._searched(record, mode)
        if Store(self._folder).unfinished:
            log.warning("An update of the index is running or was stopped, so it may lack some pages.")
        if vector_record is None and instruction is not None:
            raise RequestError(
                "An instruction applies only to a search by vectors, and this search is by text. Leave it "
                "out."
            )
        if vector_record is None:
            return self._searcher.search_text(record, _checked_query(query), k)
        embedder = embedder_for(self._models.retriever(vector_record), vector_record)
        vectors, depth = embedder.run(embedder.query_prompt(query, instruction)).vectors, max(k, _FUSED_HITS)
        if not uses_text:
            return self._searcher.search(vector_record, vectors, k)
        by_text = self._searcher.search_text(record, _checked_query(query), depth)
        return fused(by_text, self._searcher.search(vector_record, vectors, depth), k)

    def html(
        self, query: str, hits: Sequence[Hit], answer: str | None = None, *, mode: SearchMode | None = None
    ) -> str:
        """Return an HTML document that shows each page, with a heat map or an excerpt of what matched."""
        record, cards = self._record(), []
        vector_record, uses_text = self._searched(record, mode)
        heat = self._heat_maps(vector_record, query)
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
        """Free the vectors that are held in memory, and the model if the index loaded it."""
        self._searcher.forget()
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _record(self) -> IndexRecord:
        if (record := Store(self._folder).record()) is None:
            raise FovealError(f"There is no index at {self._folder}. Make one with foveal index.")
        lancedb()
        return record

    def _searched(self, record: IndexRecord, mode: SearchMode | None) -> tuple[VectorRecord | None, bool]:
        """The record of the vectors if a search in this mode uses them, and whether it uses the text."""
        if mode not in (None, *get_args(SearchMode)):
            raise RequestError(f"Wrong option: mode is {mode!r:.40}, but it must be text, vector or hybrid.")
        searched = record if isinstance(record, VectorRecord) and mode != "text" else None
        if not searched and (
            mode in ("vector", "hybrid") or (mode is None and self._models.given is not None)
        ):
            raise RequestError(
                "The index has only text, and no vectors. Add them with foveal index -m MODEL."
            )
        if not record.text and mode in ("text", "hybrid"):
            raise RequestError("The index has only vectors, and no text. Add it with foveal index --text.")
        return searched, record.text and mode != "vector"

    def _check_models(
        self, held: IndexRecord | None, asked: IndexSettings, text: bool, convert_model: ModelOrName | None
    ) -> LoadSettings:
        """Refuse a model that cannot do its job. Returns the retriever's settings, or else the other's."""
        retriever, given = self._models.retriever_settings(held), self._models.given
        reader = self._models.page_model_settings(convert_model, held)
        if convert_model is not None and retriever and not (text or (held and held.text)):
            raise RequestError(
                "convert_model reads the text of scanned pages, but this index would not store text. Add "
                "--text."
            )
        if asked.compact and not retriever:
            raise RequestError(
                "compact applies only to a retriever's vectors. Give a retriever with -m, or leave compact "
                "out."
            )
        if retriever and not isinstance(held, VectorRecord):
            check_retrieves(given if isinstance(given, Model) else retriever)
        if convert_model is not None:
            check_reads_pages(convert_model if isinstance(convert_model, Model) else reader)
        return retriever or reader

    def _described(
        self, store: Store, loading: LoadSettings, asked: IndexSettings, cluster: Cluster | None
    ) -> VectorRecord:
        """The record of the index's vectors, once this retriever has added to them."""
        held = record if isinstance(record := store.record(), VectorRecord) else None
        if held and not store.has_vectors():  # so nothing binds it yet
            earlier = held.model_dump(include=set(IndexSettings.model_fields))
            asked, held = checked(IndexSettings, earlier | stated(asked.model_dump())), None
        if held:
            held.check_settings(**asked.model_dump(), precision=loading.precision)
        if isinstance(given := self._models.given, Model):
            return describe(Retriever.loaded(given), held, asked)
        return describe(cluster.call(Retriever.found) if cluster else Retriever.found(loading), held, asked)

    def _embed(
        self, wanted: Sequence[PageOfFile], record: VectorRecord, cluster: Cluster | None
    ) -> Iterator[Page | str]:
        if cluster:
            return cluster.map(partial(embed_wanted, record=record), wanted, _PAGES_A_TASK)
        return embed_wanted(self._models.retriever(record), wanted, record)

    def _heat_maps(
        self, record: VectorRecord | None, query: str
    ) -> Callable[[Hit, Picture], NDArray[np.float32] | None]:
        if record is None or record.is_pooled:  # one vector says nothing of where a page matches
            return lambda hit, page: None
        embedder = embedder_for(self._models.retriever(record), record)
        typed = typed_vectors(embedder, query)

        def heat(hit: Hit, page: Picture) -> NDArray[np.float32] | None:
            vectors = self._searcher.vectors(record, hit)
            return None if vectors is None else heat_of(embedder, record, typed, page, vectors)

        return heat

    def _picture(self, hit: Hit) -> Picture:
        document = open_document(Path(hit.path), hit.path)
        if document.digest != self._searcher.digest(self._record(), hit):
            raise MediaError(f"{hit.path} has changed since it was indexed. Run foveal index again.")
        return document.page(hit.page - 1)


def _checked_query(query: str) -> str:
    if not isinstance(query, str) or not query.strip():
        raise RequestError("The query must be a string that is not empty. Write what to search for.")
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
