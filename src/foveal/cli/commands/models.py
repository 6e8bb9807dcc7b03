"""The commands that manage models: export, inspect, verify, list and remove."""

from pathlib import Path
from typing import Annotated, Any

import typer

import foveal
from foveal.cli import flags
from foveal.cli.output import emit
from foveal.errors import FovealError
from foveal.options import Precision, Target


@flags.taking(flags.PRECISION, flags.DEVICES, flags.VARIANT, flags.SOURCE)
def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face model id or a checkpoint directory.",
            autocompletion=flags.hub_ids,
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write.")],
    target: Annotated[
        Target | None,
        typer.Option(
            help="The runtime to compile for. static has fixed shapes, for OpenVINO and QNN, and genai is "
            "for onnxruntime-genai. Default: what --device needs, or cpu."
        ),
    ] = None,
    vision_buckets: Annotated[
        str | None,
        typer.Option(
            metavar="N,...",
            help="For --target static: the image sizes to compile for, in patches. Default: 1024,4096.",
        ),
    ] = None,
    context_buckets: Annotated[
        str | None,
        typer.Option(
            metavar="N,...",
            help="For --target static: the context lengths to compile for, in tokens. Default: 1024,4096.",
        ),
    ] = None,
    batch_sizes: Annotated[
        str | None,
        typer.Option(
            metavar="N,...",
            help="For --target static: the batch sizes to compile decoding for. Default: 1,4.",
        ),
    ] = None,
    prefill_chunk: Annotated[
        int | None,
        typer.Option(help="For --target static: the number of tokens in each prefill step. Default: 128."),
    ] = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Export only the decoder, with input_ids as its input.")
    ] = False,
    **shared: Any,
) -> None:
    """Compile a checkpoint into a self-contained ONNX folder.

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
        bool,
        typer.Option(
            "--measure",
            help="Also run the largest request that the options allow, and report its peak memory.",
        ),
    ] = False,
    **shared: Any,
) -> None:
    """Describe a model and the memory that it needs.

    \b
    foveal inspect HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg clip.mp4

    With MEDIA, it also counts the tokens that each file takes. The weights are downloaded only for --measure.
    """
    from foveal.api.inspection import describe
    from foveal.cli.facts import render
    from foveal.cli.flag_values import load_settings, request_settings

    facts = describe(load_settings(model, shared), media or [], request_settings(shared), measure=measure)
    emit(render(facts, as_json=as_json) + "\n")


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
    """Compare a model with transformers, stage by stage.

    \b
    foveal verify HuggingFaceTB/SmolVLM-256M-Instruct --precision f32

    If the extra foveal[verify] is not installed, it compares with the same model in Foveal at f32.
    The exit status is 1 if a stage differs.
    """
    from foveal.cli.flag_values import load_settings
    from foveal.cli.verification import render
    from foveal.verify import report

    result = report.verify(load_settings(model, shared), reference)
    emit(render(result, as_json=as_json) + "\n")
    raise typer.Exit(1 if result.first_difference else 0)


def list_models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the compiled models that are cached in FOVEAL_HOME."""
    from foveal.cli.inventory import print_entries

    print_entries(as_json=as_json)


def remove(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="A name that foveal list shows, or a checkpoint directory.",
            autocompletion=flags.compiled_names,
        ),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Delete every compiled model.")] = False,
    precision: Annotated[
        Precision | None, typer.Option(help="Delete only this precision. Default: all.")
    ] = None,
) -> None:
    """Delete compiled models from FOVEAL_HOME.

    \b
    foveal remove HuggingFaceTB/SmolVLM-256M-Instruct --precision f32

    Downloaded checkpoints and exported folders are not deleted.
    """
    from foveal.cli.inventory import remove_entries

    if bool(models) == every:
        raise FovealError("Give either the models to remove, or --all. foveal list shows them.")
    remove_entries(models or [], precision)
