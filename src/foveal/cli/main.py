"""The commands and their flags."""

import io
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import foveal
from foveal.cli import flags
from foveal.cli.exits import run_interruptibly
from foveal.cli.head_start import prepare_for
from foveal.cli.output import emit
from foveal.errors import FovealError
from foveal.options import (
    DEFAULT_CACHE_MB,
    DEFAULT_HITS,
    DEFAULT_MAX_BATCH,
    DEFAULT_MAX_TOKENS,
    DEFAULT_MODEL,
    SERVER_DEFAULTS,
    Detail,
    Precision,
    ServerOptions,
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
def run(
    call: typer.Context,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="- reads standard input.")] = None,
    media: flags.Media = None,
    model: flags.Model = DEFAULT_MODEL,
    as_json: flags.Json = False,
    draw: Annotated[
        Path | None, typer.Option(metavar="OUT.png", help="Draw the answer's boxes on the last picture.")
    ] = None,
    batch: Annotated[
        Path | None, typer.Option(metavar="IN.jsonl", help="Answer each line of a file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.jsonl", help="Where a batch goes; it resumes."),
    ] = None,
    ray: flags.Ray = None,
    detail: flags.Detail = "full",
    max_pixels: flags.MaxPixels = None,
    fps: flags.Fps = None,
    max_frames: flags.MaxFrames = None,
    pages: flags.Pages = None,
    password: flags.Password = None,
    thinking: flags.Thinking = None,
    max_tokens: flags.MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    frequency_penalty: flags.FrequencyPenalty = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    include_stop_str_in_output: flags.IncludeStop = None,
    skip_special_tokens: flags.SkipSpecialTokens = None,
    schema: flags.Schema = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    tower_device: flags.TowerDevice = None,
    stages: flags.Stages = None,
    threads: flags.Threads = None,
    max_batch: flags.MaxBatch = DEFAULT_MAX_BATCH,
    cache_mb: flags.CacheMb = DEFAULT_CACHE_MB,
    context: flags.Context = None,
    hico: flags.Hico = None,
    prompt_lookup: flags.PromptLookup = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Answer a prompt about pictures, videos and PDFs, or a batch of prompts.

    \b
    foveal run "What is the total?" receipt.png
    foveal run "Sum this up." report.pdf --pages 1-2
    foveal run --batch questions.jsonl -o answers.jsonl
    """
    prepare_for(media or [])
    load, options = flags.for_load(call.params), flags.for_request(call.params)
    if batch is not None and draw is not None:
        raise FovealError("--draw is for one prompt. The lines that a batch writes hold their boxes.")
    if batch is None and ray is not None:
        raise FovealError("--ray spreads a batch over a cluster. Add --batch, or leave it out.")
    if batch is not None and prompt is None:
        from foveal.cli.batch import run_batch

        run_batch(batch, output, load, options, ray)
    elif batch is None and prompt is not None and output is None:
        from foveal.cli.answers import answer_once

        answer_once(
            sys.stdin.read() if prompt == "-" else prompt,
            media or [],
            load,
            options,
            as_json=as_json,
            draw=draw,
        )
    else:
        raise FovealError("Give either a PROMPT with its media, or --batch IN.jsonl with -o OUT.jsonl.")


@app.command()
def chat(
    call: typer.Context,
    media: flags.Media = None,
    model: flags.Model = DEFAULT_MODEL,
    detail: flags.Detail = "full",
    max_pixels: flags.MaxPixels = None,
    fps: flags.Fps = None,
    max_frames: flags.MaxFrames = None,
    pages: flags.Pages = None,
    password: flags.Password = None,
    thinking: flags.Thinking = None,
    max_tokens: flags.MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    frequency_penalty: flags.FrequencyPenalty = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    include_stop_str_in_output: flags.IncludeStop = None,
    skip_special_tokens: flags.SkipSpecialTokens = None,
    schema: flags.Schema = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    tower_device: flags.TowerDevice = None,
    stages: flags.Stages = None,
    threads: flags.Threads = None,
    cache_mb: flags.CacheMb = DEFAULT_CACHE_MB,
    context: flags.Context = None,
    hico: flags.Hico = None,
    prompt_lookup: flags.PromptLookup = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Talk about pictures, videos and PDFs, one line a turn.

    \b
    foveal chat photo.jpg

    Inside, /file PATH adds a medium to the next turn, /pages 2-3 chooses its pages,
    /clear starts afresh and /exit leaves.
    """
    prepare_for(media or [])
    from foveal.cli.chat import run_chat

    run_chat(media or [], flags.for_load(call.params), flags.for_request(call.params))


@app.command()
def serve(
    call: typer.Context,
    model: flags.Model = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    drain_timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="For open requests to finish after SIGTERM.")
    ] = 300,
    api_key: Annotated[
        str | None, typer.Option(envvar="FOVEAL_API_KEY", metavar="KEY", help="That callers must send.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="That answers carry. Default: the model's.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Fetch media from here. Can be repeated.")
    ] = None,
    allowed_local_media_path: Annotated[
        str | None, typer.Option(metavar="DIRECTORY", help="Read file URLs inside this.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let its web pages call. Can be repeated.")
    ] = None,
    max_queue: Annotated[int, typer.Option(help="Requests that may wait.")] = SERVER_DEFAULTS["max_queue"],
    max_body_mb: Annotated[int, typer.Option(help="Of a request, and of what it fetches.")] = SERVER_DEFAULTS[
        "max_body_mb"
    ],
    max_media: Annotated[
        int, typer.Option(help="Pictures, videos and pages in a request.")
    ] = SERVER_DEFAULTS["max_media"],
    max_input_pixels: Annotated[
        int, typer.Option(help="Of a picture or a frame, as it is sent.")
    ] = SERVER_DEFAULTS["max_input_pixels"],
    fetch_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For all of a request's URLs.")
    ] = SERVER_DEFAULTS["fetch_timeout"],
    detail: flags.Detail = "full",
    max_pixels: flags.MaxPixels = None,
    fps: flags.Fps = None,
    max_frames: flags.MaxFrames = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    tower_device: flags.TowerDevice = None,
    stages: flags.Stages = None,
    threads: flags.Threads = None,
    max_batch: flags.MaxBatch = DEFAULT_MAX_BATCH,
    cache_mb: flags.CacheMb = DEFAULT_CACHE_MB,
    context: flags.Context = None,
    hico: flags.Hico = None,
    prompt_lookup: flags.PromptLookup = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Serve OpenAI's API, and a page to chat on.

    \b
    foveal serve -m Qwen/Qwen3-VL-2B-Instruct --port 8000
    """
    from foveal.cli.serving import run_server

    options = {name: call.params[name] for name in ServerOptions.__optional_keys__}
    run_server(host, port, drain_timeout, flags.for_load(call.params), options)


@app.command()
def index(
    call: typer.Context,
    folder: flags.IndexFolder,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="PDFs, pictures and folders.")],
    model: flags.Retriever = None,
    compact: Annotated[
        bool, typer.Option("--compact", help="Keep only the codes: a sixth of the size, and a rougher order.")
    ] = False,
    drop_missing: Annotated[
        bool, typer.Option("--drop-missing", help="Also drop files whose whole folder is gone.")
    ] = False,
    ray: flags.Ray = None,
    as_json: flags.Json = False,
    detail: Annotated[Detail | None, typer.Option(help="As for run. Default: the index's, or full.")] = None,
    max_pixels: flags.MaxPixels = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    tower_device: flags.TowerDevice = None,
    stages: flags.Stages = None,
    threads: flags.Threads = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Make pages searchable by how they look. Run it again to add what is new and drop what is gone.

    \b
    foveal index papers.index ~/papers -m vidore/colSmol-256M
    """
    from foveal.cli.searching import update_index

    choices = {"compact": compact or None, "detail": detail, "max_pixels": max_pixels, "ray": ray}
    update_index(
        folder, paths, flags.for_load(call.params), as_json=as_json, drop_missing=drop_missing, **choices
    )


@app.command()
def search(
    call: typer.Context,
    folder: flags.IndexFolder,
    query: Annotated[str, typer.Argument(metavar="QUERY")],
    k: Annotated[int, typer.Option("-k", metavar="N", help="How many pages.")] = DEFAULT_HITS,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Also write the pages, with heat maps of what matched.")
    ] = None,
    answer: Annotated[
        bool, typer.Option("--answer", help="Answer from the best pages, and cite them.")
    ] = False,
    answer_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help=f"Implies --answer. Default: {DEFAULT_MODEL}.")
    ] = None,
    answer_pages: Annotated[int, typer.Option(metavar="N", min=1, help="The most that it reads.")] = 3,
    max_tokens: flags.MaxTokens = DEFAULT_MAX_TOKENS,
    temperature: flags.Temperature = None,
    detail: flags.Detail = "full",
    max_pixels: flags.MaxPixels = None,
    model: flags.Retriever = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    base: flags.Base = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Find the pages that match a query.

    \b
    foveal search papers.index "revenue by region" --html found.html
    foveal search papers.index "What was the revenue in Asia?" --answer

    --max-tokens, --temperature, --detail and --max-pixels are for the answer.
    """
    from foveal.cli.searching import search_index

    options = flags.for_request(call.params)
    answering = {"model": answer_model or DEFAULT_MODEL, "pages": answer_pages, "options": options}
    search_index(
        folder,
        query,
        k,
        flags.for_load(call.params),
        as_json=as_json,
        html=html,
        answering=answering if answer or answer_model else None,
    )


@app.command()
def export(
    call: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id or a checkpoint directory.", autocompletion=flags.hub_ids
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write.")],
    precision: flags.Precision = None,
    target: Annotated[
        Target | None, typer.Option(help="Where the folder will run. Default: what --device needs, or cpu.")
    ] = None,
    device: flags.Device = None,
    tower_device: flags.TowerDevice = None,
    stages: flags.Stages = None,
    vision_buckets: Annotated[
        str | None, typer.Option(metavar="N,...", help="Static: patches in a picture. Default: 1024,4096.")
    ] = None,
    context_buckets: Annotated[
        str | None, typer.Option(metavar="N,...", help="Static: tokens in a request. Default: 1024,4096.")
    ] = None,
    batch_sizes: Annotated[
        str | None, typer.Option(metavar="N,...", help="Static: requests in a decode step. Default: 1,4.")
    ] = None,
    prefill_chunk: Annotated[
        int | None, typer.Option(help="Static: tokens of a prompt in one step. Default: 128.")
    ] = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="The decoder alone, taking input_ids.")
    ] = False,
    hico: flags.Hico = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Compile a checkpoint into a folder that stands alone.

    \b
    foveal export HuggingFaceTB/SmolVLM-256M-Instruct -o smolvlm --precision int4
    """
    folder = foveal.export(
        model,
        output,
        **{name: value for name, value in call.params.items() if name not in ("model", "output")},
    )
    emit(f"{folder}\n")


@app.command()
def inspect(
    call: typer.Context,
    model: flags.ModelArgument,
    media: flags.Media = None,
    as_json: flags.Json = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Also run the largest request, and report its peak memory.")
    ] = False,
    detail: flags.Detail = "full",
    max_pixels: flags.MaxPixels = None,
    fps: flags.Fps = None,
    max_frames: flags.MaxFrames = None,
    pages: flags.Pages = None,
    password: flags.Password = None,
    precision: flags.Precision = None,
    context: flags.Context = None,
    hico: flags.Hico = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Say what a model is, how many tokens media take, and how much memory it needs.

    \b
    foveal inspect HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg clip.mp4

    Only --measure downloads the weights.
    """
    from foveal.api.inspection import describe
    from foveal.cli.facts import render

    facts = describe(
        flags.for_load(call.params), media or [], flags.for_request(call.params), measure=measure
    )
    emit(render(facts, as_json=as_json) + "\n")


@app.command()
def verify(
    call: typer.Context,
    model: flags.ModelArgument,
    reference: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="Default: the one that MODEL was compiled from.")
    ] = None,
    as_json: flags.Json = False,
    precision: flags.Precision = None,
    device: flags.Device = None,
    tower_device: flags.TowerDevice = None,
    stages: flags.Stages = None,
    threads: flags.Threads = None,
    hico: flags.Hico = None,
    base: flags.Base = None,
    revision: flags.Revision = None,
    token: flags.Token = None,
    offline: flags.Offline = False,
) -> None:
    """Compare a model with transformers, stage by stage. Exits with 1 if a stage differs.

    \b
    foveal verify HuggingFaceTB/SmolVLM-256M-Instruct --precision f32

    Without the extra foveal[verify], it compares with Foveal's own f32.
    """
    from foveal.cli.verification import render
    from foveal.verify import report

    result = report.verify(flags.for_load(call.params), reference)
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
    every: Annotated[bool, typer.Option("--all", help="Every model.")] = False,
    precision: Annotated[Precision | None, typer.Option(help="Only this one. Default: each.")] = None,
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
