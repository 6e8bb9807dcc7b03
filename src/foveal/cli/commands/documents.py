"""The commands that work on collections of documents: convert, index and search."""

from pathlib import Path
from typing import Annotated, Any

import typer

import foveal
from foveal.cli import flags
from foveal.cli.head_start import prepare_for
from foveal.errors import FovealError
from foveal.options import DEFAULT_HITS, DEFAULT_MODEL, DEFAULT_PAGE_MODEL, Detail, OutputFormat, SearchMode


@flags.taking(
    flags.PAGES,
    flags.only(flags.MEDIA, "detail", "max_pixels"),
    flags.without(flags.LOADING, "cache_mb", "hico"),
)
def convert(
    paths: flags.Documents,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="The directory for the converted files and their figures. Without it, a single file is "
            "converted to standard output.",
        ),
    ] = None,
    to: Annotated[
        OutputFormat, typer.Option(help="The format to write. json is Docling's document format.")
    ] = "markdown",
    model: flags.Model = DEFAULT_PAGE_MODEL,
    ray: flags.Ray = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print a JSON report of the files written, the failures and the numbers to check. Needs -o.",
        ),
    ] = False,
    **shared: Any,
) -> None:
    """Convert PDFs and scans to Markdown, HTML, JSON or text.

    \b
    foveal convert report.pdf > report.md
    foveal convert ~/papers -o markdown

    With -o, running the same command again resumes it, and converts only what is new or has changed.
    The exit status is 1 if a file or a page failed.
    """
    prepare_for(paths)
    from foveal.cli.converting import emit_beside_bar, print_report

    if as_json and output is None:
        raise FovealError(
            "--json prints a report, and needs -o DIR. For the document in JSON, use --to json."
        )
    report = foveal.convert(
        paths, emit_beside_bar if output is None else output, to=to, model=model, ray=ray, **shared
    )
    print_report(report, has_directory=output is not None, as_json=as_json)
    raise typer.Exit(1 if report.errors else 0)


@flags.taking(
    flags.only(flags.MEDIA, "max_pixels"), flags.PRECISION, flags.DEVICES, flags.THREADS, flags.SOURCE
)
def index(
    folder: flags.IndexFolder,
    paths: flags.Documents,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="A retrieval model, which finds pages by how they look. Default: the one that made the "
            "index. A new index without one holds only text.",
        ),
    ] = None,
    text: Annotated[
        bool, typer.Option("--text", help="With a retrieval model, also index the pages' text.")
    ] = False,
    convert_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The model that reads scans and other pages with no text layer. Default: "
            f"{DEFAULT_PAGE_MODEL}.",
        ),
    ] = None,
    compact: Annotated[
        bool,
        typer.Option(
            "--compact",
            help="Store only quantised vectors. They take a sixth of the space, but the ranking is less "
            "exact.",
        ),
    ] = False,
    drop_missing: Annotated[
        bool,
        typer.Option(
            "--drop-missing",
            help="Remove files from the index even if their whole folder is missing, as when a disk is "
            "unplugged.",
        ),
    ] = False,
    ray: flags.Ray = None,
    as_json: flags.Json = False,
    detail: Annotated[
        Detail | None,
        typer.Option(
            help="The resolution at which the model sees a page. Default: what the index was made with, or "
            "full."
        ),
    ] = None,
    **shared: Any,
) -> None:
    """Build a search index of the pages of PDFs and images.

    \b
    foveal index papers.index ~/papers
    foveal index papers.index ~/papers -m vidore/colSmol-256M

    The first example indexes the pages' text, and the second indexes how they look.
    Run the command again to bring the index up to date.
    """
    from foveal.cli.flag_values import load_options
    from foveal.cli.searching import print_report

    with foveal.Index(folder, model, **load_options(shared)) as pages:
        report = pages.update(
            paths,
            compact=compact or None,
            detail=detail,
            max_pixels=shared["max_pixels"],
            drop_missing=drop_missing,
            ray=ray,
            text=text,
            convert_model=convert_model,
        )
    print_report(report, as_json=as_json)


@flags.taking(
    flags.only(flags.ANSWER, "max_tokens", "temperature"),
    flags.only(flags.MEDIA, "detail", "max_pixels"),
    flags.only(flags.LOADING, "precision", "device", "threads", "base", "token", "offline"),
)
def search(
    folder: flags.IndexFolder,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="The words to search for, or a question.")],
    k: Annotated[int, typer.Option("-k", metavar="N", help="How many pages to list.")] = DEFAULT_HITS,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT.html", help="Also write an HTML file that shows the pages and marks what matched."
        ),
    ] = None,
    mode: Annotated[
        SearchMode | None,
        typer.Option(help="Search the pages' text, their vectors, or both. Default: all that the index has."),
    ] = None,
    answer: Annotated[
        bool, typer.Option("--answer", help="Answer the query from the best pages, and cite them.")
    ] = False,
    answer_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help=f"The model that answers. Implies --answer. Default: {DEFAULT_MODEL}."
        ),
    ] = None,
    answer_pages: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most pages that the model reads to write the answer.")
    ] = 3,
    instruction: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="An instruction that tells an embedding model what to find. Default: the model's own.",
        ),
    ] = None,
    model: flags.Retriever = None,
    **shared: Any,
) -> None:
    """Find the pages in an index that match a query.

    \b
    foveal search papers.index "revenue by region" --html found.html
    foveal search papers.index "What was the revenue in Asia?" --answer

    --max-tokens, --temperature, --detail and --max-pixels apply only with --answer.
    """
    from foveal.cli.flag_values import load_options, load_settings, request_settings
    from foveal.cli.searching import Answering, search_index

    for_both_models = {name: shared[name] for name in ("device", "threads", "token", "offline")}
    answering = Answering(
        load_settings(answer_model or DEFAULT_MODEL, for_both_models), request_settings(shared), answer_pages
    )
    with foveal.Index(folder, model, **load_options(shared)) as pages:
        search_index(
            pages,
            query,
            k,
            mode=mode,
            instruction=instruction,
            as_json=as_json,
            html=html,
            answering=answering if answer or answer_model else None,
        )
