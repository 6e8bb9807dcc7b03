"""Each page's text for an index: from its text layer where it has one, and otherwise from a model."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from foveal.api.abilities import check_reads_pages
from foveal.api.model import Model
from foveal.api.page_reading import PageReading
from foveal.conversion.ink import Ink
from foveal.errors import MediaError
from foveal.media.documents import PageOfFile, open_unchanged
from foveal.progress import log
from foveal.retrieval.store import PageText


def texts_of(wanted: Sequence[PageOfFile], reading: PageReading) -> Iterator[PageText | str]:
    """A string says why a page failed. No model is needed if every page has a text layer or is blank."""
    opened = lru_cache(maxsize=1)(open_unchanged)
    scans: dict[tuple[str, int], tuple[PageOfFile, str]] = {}  # each with what little text it stores
    for page in wanted:
        try:
            document = opened(page.path, page.digest)
            layer = document.text_layer(page.number - 1)
            if layer.covers_page or Ink(document.page(page.number - 1).decode()).is_absent:
                yield PageText(page.digest, page.number, layer.text)
            else:
                scans[page.digest, page.number] = page, layer.text
        except MediaError as error:
            yield page.failed(str(error))
    if not scans:
        return

    check_reads_pages(reading.runner if isinstance(reading.runner, Model) else reading.loading)
    log.info("Pages with no text layer, which %s will read: %d.", reading.loading.model, len(scans))
    for result in reading.read(page for page, _ in scans.values()):
        page, stored = scans[result.digest, result.number]
        if result.error and not result.is_final:
            yield page.failed(result.error)
            continue
        if result.error:
            log.warning("Only some of a page's text is indexed. %s", page.failed(result.error))
        yield PageText(page.digest, page.number, f"{result.plain_text}\n{stored}".strip())
