"""The commands and their flags."""

import io
import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import foveal
from foveal.api.collector import collection_paused
from foveal.cli import flags
from foveal.cli.exits import run_interruptibly
from foveal.cli.head_start import prepare_for
from foveal.cli.output import emit, printable
from foveal.errors import FovealError
from foveal.options import (
    DEFAULT_HITS,
    DEFAULT_MODEL,
    DEFAULT_PAGE_MODEL,
    Detail,
    OutputFormat,
    Precision,
    SearchMode,
    Target,
)

app = typer.Typer(
    help='Compile vision-language models to ONNX and run them.\n\nTry: foveal run "What is this?" photo.jpg',
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        emit(f"foveal {version('foveal')}\n")
        raise typer.Exit


@app.callback()
def _before_a_command(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
@flags.taking(flags.MEDIA, flags.PAGES, flags.EXCERPT, flags.ANSWER, flags.SINGLE_ANSWER, flags.LOADING)
def run(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="The question, or - to read it from standard input."),
    ] = None,
    media: flags.Media = None,
    model: flags.Model = DEFAULT_MODEL,
    as_json: flags.Json = False,
    draw: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Draw the answer's boxes on the last image.")
    ] = None,
    each: Annotated[
        str | None,
        typer.Option(
            metavar="file|page|SECONDS",
            help="Ask about every file, every page, or every window of this many seconds of a video. "
            "MEDIA can then be folders.",
        ),
    ] = None,
    batch: Annotated[
        Path | None, typer.Option(metavar="IN.jsonl", help="Answer each line of a file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The .jsonl file for the answers of --batch or --each, or a .csv file for those of --each. "
            "Run the command again to resume.",
        ),
    ] = None,
    ray: flags.Ray = None,
    prefill: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The start of the answer, which the model continues.")
    ] = None,
    **shared: Any,
) -> None:
    """Answer a prompt about images, videos and PDFs, or a batch of prompts.

    \b
    foveal run "What is the total?" receipt.png
    foveal run "Sum this up." report.pdf --pages 1-2
    foveal run "What is this?" photos/ --each file -o labels.csv
    foveal run --batch questions.jsonl -o answers.jsonl
    """
    prepare_for(media or [])
    with collection_paused():
        from foveal.cli.answers import answer_once, messages_of
        from foveal.cli.flag_values import load_options, load_settings, request_options, request_settings

    if batch is not None and prefill is not None:
        raise FovealError(
            "--prefill is for one prompt. In a batch, end a line's messages with the start of the answer, "
            "and add --continue-final-message."
        )
    if batch is not None and each is not None:
        raise FovealError("--each makes a batch of its own from a prompt and paths. Leave --batch out.")
    is_batch = batch is not None or each is not None
    if is_batch and draw is not None:
        raise FovealError("--draw is for one prompt. The lines that a batch writes hold their boxes.")
    if not is_batch and ray is not None:
        raise FovealError("--ray spreads a batch over a cluster. Add --batch or --each, or leave it out.")
    destination = output or (lambda result: emit(json.dumps(result) + "\n"))
    if batch is not None and prompt is None:
        foveal.run_batch(
            batch, destination, model, ray=ray, **load_options(shared), **request_options(shared)
        )
    elif each is not None and prompt is not None:
        messages = messages_of(sys.stdin.read() if prompt == "-" else prompt, prefill)
        options = load_options(shared) | request_options(shared)
        options |= {} if prefill is None else {"continue_final_message": True}
        foveal.run_each(messages, media or [], destination, model, each=each, ray=ray, **options)
        if output is not None and output.suffix:
            emit(f"{printable(str(output))}\n")
    elif batch is None and prompt is not None and output is None:
        answer_once(
            sys.stdin.read() if prompt == "-" else prompt,
            media or [],
            load_settings(model, shared),
            request_settings(shared),
            prefill=prefill,
            as_json=as_json,
            draw=draw,
        )
    else:
        raise FovealError(
            "Give either a PROMPT with its media, or --batch IN.jsonl with -o OUT.jsonl. "
            "For a table of answers about many files, give a PROMPT and paths with --each file -o OUT.csv."
        )


@app.command()
@flags.taking(
    flags.MEDIA, flags.PAGES, flags.EXCERPT, flags.ANSWER, flags.without(flags.LOADING, "max_batch")
)
def chat(media: flags.Media = None, model: flags.Model = DEFAULT_MODEL, **shared: Any) -> None:
    """Talk about images, videos and PDFs, one line a turn.

    \b
    foveal chat photo.jpg

    Inside, /file PATH adds a medium to the next turn, /pages 2-3 chooses its pages,
    /clear starts afresh and /exit leaves.
    """
    prepare_for(media or [])
    from foveal.cli.chat import run_chat
    from foveal.cli.flag_values import load_settings, request_settings

    run_chat(media or [], load_settings(model, shared), request_settings(shared))


@app.command()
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
            help="The directory to write to, with the figures. Default: standard output, for one file.",
        ),
    ] = None,
    to: Annotated[
        OutputFormat, typer.Option(help="The format to write. json is Docling's document format.")
    ] = "markdown",
    model: flags.Model = DEFAULT_PAGE_MODEL,
    ray: flags.Ray = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the outputs, failures and doubtful numbers as JSON.")
    ] = False,
    **shared: Any,
) -> None:
    """Convert PDFs and scans to Markdown, HTML, JSON or text.

    \b
    foveal convert report.pdf > report.md
    foveal convert ~/papers -o markdown

    With -o, run it again to resume, or to convert what has changed. Exits with 1 if a file or a page failed.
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


@app.command()
@flags.taking(flags.SERVER, flags.MEDIA, flags.LOADING)
def serve(
    model: flags.Model = DEFAULT_MODEL,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes any free one.")
    ] = 8000,
    drain_timeout: Annotated[
        int,
        typer.Option(
            min=1, metavar="SECONDS", help="How long open requests may take to finish after SIGTERM."
        ),
    ] = 300,
    **shared: Any,
) -> None:
    """Serve OpenAI's API, and a page to chat on.

    \b
    foveal serve -m Qwen/Qwen3-VL-2B-Instruct --port 8000
    """
    from foveal.cli.flag_values import load_settings
    from foveal.cli.serving import run_server
    from foveal.frontend.validation import checked, stated
    from foveal.server.settings import Settings

    settings = checked(Settings, stated({name: shared[name] for name in flags.SERVER | flags.MEDIA}))
    run_server(host, port, drain_timeout, load_settings(model, shared), settings)


@app.command()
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
            help="A retriever, to find pages by how they look. Default: the index's own, or none.",
        ),
    ] = None,
    text: Annotated[
        bool, typer.Option("--text", help="Index the pages' text too, beside the retriever's vectors.")
    ] = False,
    convert_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help=f"The model that reads pages with no text layer. Default: {DEFAULT_PAGE_MODEL}.",
        ),
    ] = None,
    compact: Annotated[
        bool,
        typer.Option(
            "--compact", help="Keep only quantised vectors: a sixth of the size, and a rougher ranking."
        ),
    ] = False,
    drop_missing: Annotated[
        bool, typer.Option("--drop-missing", help="Also drop files whose whole folder is gone.")
    ] = False,
    ray: flags.Ray = None,
    as_json: flags.Json = False,
    detail: Annotated[
        Detail | None, typer.Option(help="How much of a page the model sees. Default: the index's, or full.")
    ] = None,
    **shared: Any,
) -> None:
    """Make pages searchable by their text, or by how they look. Run it again to bring the index up to date.

    \b
    foveal index papers.index ~/papers
    foveal index papers.index ~/papers -m vidore/colSmol-256M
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


@app.command()
@flags.taking(
    flags.only(flags.ANSWER, "max_tokens", "temperature"),
    flags.only(flags.MEDIA, "detail", "max_pixels"),
    flags.only(flags.LOADING, "precision", "device", "threads", "base", "token", "offline"),
)
def search(
    folder: flags.IndexFolder,
    query: Annotated[str, typer.Argument(metavar="QUERY")],
    k: Annotated[int, typer.Option("-k", metavar="N", help="How many pages to list.")] = DEFAULT_HITS,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Also write the pages as HTML, and mark what matched.")
    ] = None,
    mode: Annotated[
        SearchMode | None,
        typer.Option(help="Search the pages' text, their vectors, or both. Default: all that the index has."),
    ] = None,
    answer: Annotated[
        bool, typer.Option("--answer", help="Answer from the best pages, and cite them.")
    ] = False,
    answer_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help=f"The model that answers. Implies --answer. Default: {DEFAULT_MODEL}."
        ),
    ] = None,
    answer_pages: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most pages that the answer is written from.")
    ] = 3,
    instruction: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Tells an embedding model what to find. Default: the model's own."),
    ] = None,
    model: flags.Retriever = None,
    **shared: Any,
) -> None:
    """Find the pages that match a query.

    \b
    foveal search papers.index "revenue by region" --html found.html
    foveal search papers.index "What was the revenue in Asia?" --answer

    --max-tokens, --temperature, --detail and --max-pixels are for the answer.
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


@app.command()
@flags.taking(flags.PRECISION, flags.DEVICES, flags.VARIANT, flags.SOURCE)
def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id or a checkpoint directory.", autocompletion=flags.hub_ids
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write.")],
    target: Annotated[
        Target | None, typer.Option(help="Where the folder will run. Default: what --device needs, or cpu.")
    ] = None,
    vision_buckets: Annotated[
        str | None,
        typer.Option(
            metavar="N,...", help="For --target static: the patch counts of an image. Default: 1024,4096."
        ),
    ] = None,
    context_buckets: Annotated[
        str | None,
        typer.Option(
            metavar="N,...", help="For --target static: the token counts of a request. Default: 1024,4096."
        ),
    ] = None,
    batch_sizes: Annotated[
        str | None,
        typer.Option(
            metavar="N,...", help="For --target static: the batch sizes of a decode step. Default: 1,4."
        ),
    ] = None,
    prefill_chunk: Annotated[
        int | None, typer.Option(help="For --target static: the tokens in a prefill step. Default: 128.")
    ] = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Export only the decoder, with input_ids as its input.")
    ] = False,
    **shared: Any,
) -> None:
    """Compile a checkpoint into a folder that stands alone.

    \b
    foveal export HuggingFaceTB/SmolVLM-256M-Instruct -o smolvlm --precision int4
    """
    folder = foveal.export(
        model,
        output,
        target=target,
        vision_buckets=vision_buckets,
        context_buckets=context_buckets,
        batch_sizes=batch_sizes,
        prefill_chunk=prefill_chunk,
        text_only=text_only,
        **shared,
    )
    emit(f"{folder}\n")


@app.command()
@flags.taking(
    flags.MEDIA,
    flags.PAGES,
    flags.EXCERPT,
    flags.PRECISION,
    flags.only(flags.ENGINE, "context"),
    flags.VARIANT,
    flags.SOURCE,
)
def inspect(
    model: flags.ModelArgument,
    media: flags.Media = None,
    as_json: flags.Json = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Also run the largest request, and report its peak memory.")
    ] = False,
    **shared: Any,
) -> None:
    """Say what a model is, how many tokens media take, and how much memory it needs.

    \b
    foveal inspect HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg clip.mp4

    Only --measure downloads the weights.
    """
    from foveal.api.inspection import describe
    from foveal.cli.facts import render
    from foveal.cli.flag_values import load_settings, request_settings

    facts = describe(load_settings(model, shared), media or [], request_settings(shared), measure=measure)
    emit(render(facts, as_json=as_json) + "\n")


@app.command()
@flags.taking(flags.PRECISION, flags.DEVICES, flags.THREADS, flags.VARIANT, flags.SOURCE)
def verify(
    model: flags.ModelArgument,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="CHECKPOINT",
            help="The checkpoint to compare with. Default: the one that MODEL was compiled from.",
        ),
    ] = None,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Compare a model with transformers, stage by stage. Exits with 1 if a stage differs.

    \b
    foveal verify HuggingFaceTB/SmolVLM-256M-Instruct --precision f32

    Without the extra foveal[verify], it compares with Foveal's own f32.
    """
    from foveal.cli.flag_values import load_settings
    from foveal.cli.verification import render
    from foveal.verify import report

    result = report.verify(load_settings(model, shared), reference)
    emit(render(result, as_json=as_json) + "\n")
    raise typer.Exit(1 if result.first_difference else 0)


@app.command("list")
def list_models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the compiled models that are kept under FOVEAL_HOME."""
    from foveal.cli.inventory import print_entries

    print_entries(as_json=as_json)


@app.command()
def remove(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="A name that list shows, or a checkpoint's directory.",
            autocompletion=flags.compiled_names,
        ),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Delete every compiled model.")] = False,
    precision: Annotated[
        Precision | None, typer.Option(help="Delete only this precision. Default: all.")
    ] = None,
) -> None:
    """Delete compiled models from FOVEAL_HOME. Checkpoints and exported folders stay.

    \b
    foveal remove HuggingFaceTB/SmolVLM-256M-Instruct --precision f32
    """
    from foveal.cli.inventory import remove_entries

    if bool(models) == every:
        raise FovealError("Give either the models to remove, or --all. foveal list shows them.")
    remove_entries(models or [], precision)


def main() -> None:
    logging.getLogger("foveal").addHandler(logging.StreamHandler())
    logging.getLogger("foveal").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the prompt's own check names the bad character
    try:
        run_interruptibly(lambda: app(prog_name="foveal"))
    except FovealError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
