"""`foveal.convert`: documents to Markdown, HTML, JSON or text."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Unpack

from foveal.api.abilities import check_reads_pages
from foveal.api.cluster import connected
from foveal.api.model import Model
from foveal.api.page_model import CACHE_MB, PageModel
from foveal.api.runners import loading_of
from foveal.api.settings import ConvertSettings, LoadSettings
from foveal.conversion.ledger import open_ledger
from foveal.conversion.report import ConversionReport
from foveal.conversion.sources import find_sources, roots_of
from foveal.errors import MediaError, RequestError, extra
from foveal.frontend.validation import checked, listed, stated
from foveal.options import DEFAULT_PAGE_MODEL, ConvertOptions, OutputFormat
from foveal.paths import is_directory, user_path
from foveal.prompt.inputs import Framing

AnyPath = str | os.PathLike[str]


def convert(
    paths: AnyPath | Iterable[AnyPath],
    output: AnyPath | Callable[[str], object] | None = None,
    *,
    to: OutputFormat = "markdown",
    model: Model | AnyPath = DEFAULT_PAGE_MODEL,
    ray: str | None = None,
    **options: Unpack[ConvertOptions],
) -> ConversionReport:
    """Convert PDFs, images and folders of them, as `foveal convert` does.

    `output` is the directory to write to, where a later call resumes the work. For a single file it can be
    a function, which is called with each piece of the result, or None, for the result in the report's `text`.
    `model` is a loaded model, or a name that is loaded only if a page needs reading.
    `options` are `pages`, `password`, `detail`, `max_pixels`, and the arguments of `load`.
    `ray` is the address of a Ray cluster, or "local".
    """
    given = stated(options)
    load_options = {name: given.pop(name) for name in given.keys() & LoadSettings.model_fields}
    settings = checked(ConvertSettings, given | {"to": to})
    loading = loading_of(model, load_options, cache_mb=CACHE_MB)
    loaded = model if isinstance(model, Model) else None
    roots = roots_of([paths] if isinstance(paths, str | os.PathLike) else list(listed(paths, "paths")))
    directory = _directory(output, roots)

    report = ConversionReport()
    if not (sources := find_sources(roots, settings, report.errors.append)) and not report.errors:
        raise MediaError(
            "There is no PDF or image to convert under those paths. Check the paths, and --pages if you "
            "gave it."
        )
    check_reads_pages(loaded or loading)
    with extra("convert", "Converting documents"):
        from foveal.conversion.outputs import OutputDirectory, convert_to_stream

    with ExitStack() as stack:
        cluster = None if ray is None else stack.enter_context(connected(ray, loading))
        framing = Framing(detail=settings.detail, max_pixels=settings.max_pixels)
        reader = PageModel(loading, cluster or loaded, framing, settings.password)
        if directory:
            ledger = stack.enter_context(open_ledger(directory, reader.fingerprint()))
            OutputDirectory(directory, ledger, to, settings.password, report).convert(sources, reader.read)
        else:
            pieces = stack.enter_context(closing(convert_to_stream(sources[0], reader.read, to, report)))
            if callable(output):
                for piece in pieces:
                    output(piece)
            else:
                report.text = "".join(pieces)
    report.doubts.sort(key=lambda each: (each.path, each.page))
    return report


def _directory(output: AnyPath | Callable[[str], object] | None, roots: list[Path]) -> Path | None:
    if output is None or callable(output):
        if len(roots) != 1 or is_directory(roots[0]):
            raise RequestError("A folder or several files need a directory for their outputs. Add -o DIR.")
        return None
    if not os.fspath(output) or (os.path.lexists(user_path(output)) and not is_directory(user_path(output))):
        raise RequestError(
            f"The output {os.fspath(output)!r} is not a directory. Give a new or an existing directory."
        )
    return user_path(output)
