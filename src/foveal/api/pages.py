"""What a model does for an index. Some of it runs on the workers of a cluster."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.api.loading import full_name, prepared
from foveal.api.model import Model, frontend_of
from foveal.api.settings import IndexSettings, LoadSettings
from foveal.engine.vectors import Vectors
from foveal.errors import MediaError, RequestError
from foveal.families.registry import inputs_of
from foveal.frontend.embedding import Embedder, retrieval_prompts
from foveal.manifest import Manifest, read_whole_folder
from foveal.media.documents import PageOfFile, open_unchanged
from foveal.media.pdfs import DPI
from foveal.media.pictures import Picture
from foveal.progress import log
from foveal.prompt.inputs import Inputs
from foveal.retrieval.codes import coded_count
from foveal.retrieval.record import POOLED_FORMAT, VectorRecord
from foveal.retrieval.scores import heat
from foveal.retrieval.store import Page

_ANY_PAGE = (1654, 2339)  # A4


class Retriever(NamedTuple):
    """What is known of a retriever without loading it."""

    name: str
    manifest: Manifest
    inputs: Inputs
    base: str | None  # of an adapter, if the user chose it

    @classmethod
    def found(cls, loading: LoadSettings) -> "Retriever":
        manifest = read_whole_folder(folder := prepared(loading))
        retrieval_prompts(manifest)
        inputs = inputs_of(folder, manifest)
        assert inputs is not None
        return cls(
            full_name(loading.model), manifest, inputs, full_name(loading.base) if loading.base else None
        )

    @classmethod
    def loaded(cls, model: Model) -> "Retriever":
        frontend, loading = frontend_of(model), model._settings
        base = str(loading.base) if loading.base else None
        return cls(str(loading.model), frontend.manifest, frontend.embedder.inputs, base)

    @property
    def origin(self) -> dict[str, Any]:
        """The arguments with which `load` finds the same files."""
        return {
            "model": self.name,
            "base": self.base,
            "revision": None if Path(self.name).is_absolute() else self.manifest.revision,
        }


def describe(retriever: Retriever, held: VectorRecord | None, asked: IndexSettings) -> VectorRecord:
    """The record of an index that this model fills. The model may have moved since `held` was written."""
    manifest, inputs = retriever.manifest, retriever.inputs
    if held:
        held.check_model(manifest, inputs)
        held.check_settings(precision=manifest.precision)
        if manifest.retrieval != held.prompts:
            log.warning(
                "%s now has other prompts than when this index was made. The index keeps using the old "
                "ones, so that all its pages are comparable. To use the new prompts, make a new index.",
                manifest.source,
            )
        return held.model_copy(update=retriever.origin)
    prompts = retrieval_prompts(manifest)
    if prompts.pooled and asked.compact:
        raise RequestError(
            f"compact is for models with many vectors per page, but {manifest.source} gives one, which the "
            "index stores in f16. Leave compact out."
        )
    record = VectorRecord(
        format=POOLED_FORMAT if prompts.pooled else 1,
        **retriever.origin,
        identity=manifest.identity,
        precision=manifest.precision,
        width=manifest.decoder.vector_width,
        prompts=prompts,
        inputs=inputs.model_dump(mode="json"),
        position_axes=len(inputs.positions(1, [])),
        dpi=DPI,
        detail=asked.detail or "full",
        max_pixels=asked.max_pixels,
        compact=bool(asked.compact),
    )
    # A pixel limit that no page can meet is refused before the index takes it for good.
    inputs.lay_out_picture(Picture(_ANY_PAGE, b"", Image.Image), record.framing)
    return record


def embedder_for(model: Model, record: VectorRecord) -> Embedder:
    """Checks that this is the index's model, and gives it the prompts that the index recorded."""
    embedder = model._embedder
    record.check_model(model._manifest, embedder.inputs)
    return embedder.with_prompts(record.prompts)


def embed_wanted(model: Model, wanted: Sequence[PageOfFile], record: VectorRecord) -> Iterator[Page | str]:
    embedder = embedder_for(model, record)
    for (path, digest), pages in groupby(wanted, attrgetter("path", "digest")):
        try:
            document = open_unchanged(path, digest)
        except MediaError as error:
            yield str(error)
            continue
        for page in pages:
            try:
                prompt = embedder.page_prompt(document.page(page.number - 1), record.framing)
                vectors = embedder.run(prompt).vectors
                if record.is_pooled:
                    yield Page.without_codes(digest, page.number, vectors)
                else:
                    yield Page.of(digest, page.number, vectors, record.compact)
            except RequestError as error:
                yield page.failed(str(error))


def typed_vectors(embedder: Embedder, query: str) -> Vectors:
    """The vectors of the words that the user typed."""
    prompt = embedder.query_prompt(query)
    return embedder.run(prompt).vectors[embedder.typed_part(prompt)]


def heat_of(
    embedder: Embedder, record: VectorRecord, typed: Vectors, page: Picture, vectors: Vectors
) -> NDArray[np.float32]:
    """[rows, columns] over the page, from 0 to 1."""
    prompt = embedder.page_prompt(page, record.framing)
    (span,), count = prompt.spans, len(prompt.token_ids)
    if len(vectors) != (coded_count(count) if record.compact else count):
        raise MediaError(
            "This page is now rendered at another size than when it was indexed, so its heat map would not "
            "fit it. Make a new index."
        )
    return heat(typed, vectors[span.rows[embedder.inputs.token_map(span.layout.outline)]])
