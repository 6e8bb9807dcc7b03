"""The commands that answer prompts: run, chat and serve."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import foveal
from foveal.api.collector import collection_paused
from foveal.cli import flags
from foveal.cli.head_start import prepare_for
from foveal.cli.output import emit, printable
from foveal.errors import FovealError
from foveal.options import DEFAULT_MODEL


@flags.taking(flags.MEDIA, flags.PAGES, flags.EXCERPT, flags.ANSWER, flags.SINGLE_ANSWER, flags.LOADING)
def run(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="The question to ask, or - to read it from standard input."),
    ] = None,
    media: flags.Media = None,
    model: flags.Model = DEFAULT_MODEL,
    as_json: flags.Json = False,
    draw: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT.png",
            help="Save a copy of the last image with the answer's bounding boxes drawn on it.",
        ),
    ] = None,
    each: Annotated[
        str | None,
        typer.Option(
            metavar="file|page|SECONDS",
            help="Ask the prompt separately about each file, each page, or each window of this many seconds "
            "of a video. MEDIA can then include folders.",
        ),
    ] = None,
    batch: Annotated[
        Path | None, typer.Option(metavar="IN.jsonl", help="Answer each request in a JSON Lines file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Where --batch or --each writes its answers: a .jsonl file, or with --each also a .csv "
            "file. Run the same command again to resume. Default: standard output.",
        ),
    ] = None,
    ray: flags.Ray = None,
    prefill: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Start the answer with this text, and let the model continue."),
    ] = None,
    **shared: Any,
) -> None:
    """Answer a prompt, or many, about images, videos and PDFs.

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
        raise FovealError(
            "--each makes a batch of its own from a prompt and paths, so it cannot be combined with "
            "--batch. Leave one out."
        )
    is_batch = batch is not None or each is not None
    if is_batch and draw is not None:
        raise FovealError(
            "--draw is for one prompt. In a batch, each line of the output lists its bounding boxes."
        )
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


@flags.taking(
    flags.MEDIA, flags.PAGES, flags.EXCERPT, flags.ANSWER, flags.without(flags.LOADING, "max_batch")
)
def chat(media: flags.Media = None, model: flags.Model = DEFAULT_MODEL, **shared: Any) -> None:
    """Chat about images, videos and PDFs in the terminal.

    \b
    foveal chat photo.jpg

    Each line that you type is one message, or one of these commands:

    \b
    /file PATH   Attach an image, a video or a PDF to the next message.
    /pages 2-3   Choose the pages of the PDFs in the next message.
    /clear       Start a new chat.
    /exit        Quit.
    """
    prepare_for(media or [])
    from foveal.cli.chat import run_chat
    from foveal.cli.flag_values import load_settings, request_settings

    run_chat(media or [], load_settings(model, shared), request_settings(shared))


@flags.taking(flags.SERVER, flags.MEDIA, flags.LOADING)
def serve(
    model: flags.Model = DEFAULT_MODEL,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Use 0.0.0.0 to accept other machines.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free port.")
    ] = 8000,
    drain_timeout: Annotated[
        int,
        typer.Option(
            min=1, metavar="SECONDS", help="How long open requests may take to finish after SIGTERM."
        ),
    ] = 300,
    **shared: Any,
) -> None:
    """Start an OpenAI-compatible server, with a chat page at /.

    \b
    foveal serve -m Qwen/Qwen3-VL-2B-Instruct --port 8000
    """
    from foveal.cli.flag_values import load_settings
    from foveal.cli.serving import run_server
    from foveal.frontend.validation import checked, stated
    from foveal.server.settings import Settings

    settings = checked(Settings, stated({name: shared[name] for name in flags.SERVER | flags.MEDIA}))
    run_server(host, port, drain_timeout, load_settings(model, shared), settings)
