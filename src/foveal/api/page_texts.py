"""Each page's text for an index: from its text layer where it has one, and otherwise from a model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from foveal.api.abilities import check_reads_pages
from foveal.api.model import Model
from foveal.api.page_model import PageModel
from foveal.conversion.ink import Ink
from foveal.errors import MediaError, ModelError
from foveal.media.documents import PageOfFile, open_unchanged
from foveal.progress import log
from foveal.retrieval.store import PageText


def texts_of(wanted: Sequence[PageOfFile], model: PageModel) -> Iterator[PageText | str]:
    """A string says why a page failed. No model is needed if every page has a text layer or is blank."""
    opened = lru_cache(maxsize=1)(open_unchanged)
    scans: dict[PageOfFile, str] = {}  # each with what little text it stores
    for page in wanted:
        try:
            document = opened(page.path, page.digest)
            layer = document.text_layer(page.number - 1)
            if layer.covers_page or Ink(document.page(page.number - 1).decode()).is_absent:
                yield PageText.of(page.digest, page.number, layer.text, layer.hyphenated)
            else:
                scans[page] = layer.text
        except MediaError as error:
            yield page.failed(str(error))
    try:
        yield from _texts_of_scans(scans, model) if scans else ()
    except ModelError as error:
        first = next(iter(scans))
        yield (
            f"Pages with no text layer: {len(scans):,}, such as page {first.number} of {first.path}. "
            f"Reading them needs a model, which you can choose with --convert-model. {error}"
        )


def _texts_of_scans(scans: Mapping[PageOfFile, str], model: PageModel) -> Iterator[PageText | str]:
    check_reads_pages(model.runner if isinstance(model.runner, Model) else model.loading)
    log.info("Pages with no text layer, which %s will read: %d.", model.loading.model, len(scans))
    pages = {(page.digest, page.number): page for page in scans}
    for result in model.read(scans):
        page = pages[result.source_digest, result.number]
        if result.error and not result.is_final:
            yield page.failed(result.error)
            continue
        if result.error:
            log.warning("Only some of a page's text is indexed. %s", page.failed(result.error))
        yield PageText.of(page.digest, page.number, f"{result.plain_text}\n{scans[page]}".strip())
