"""The `foveal` program: its list of commands, and how it reports errors."""

import io
import logging
import sys
from typing import Annotated

import typer

from foveal.cli.commands import documents, models, prompts
from foveal.cli.exits import run_interruptibly
from foveal.cli.help_sections import in_sections
from foveal.cli.output import emit
from foveal.errors import FovealError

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


# The help of a long command starts with the flags that are named here, in this order.
app.command(
    cls=in_sections("model", "detail", "max_tokens", "temperature", "pages", "schema", "choice", "as_json")
)(prompts.run)
app.command(cls=in_sections("model", "detail", "max_tokens", "temperature", "pages"))(prompts.chat)
app.command(cls=in_sections("output", "to", "pages", "model", "as_json"))(documents.convert)
app.command(cls=in_sections("model", "host", "port", "api_key", "detail"))(prompts.serve)
app.command(cls=in_sections("model", "text", "as_json"))(documents.index)
app.command(cls=in_sections("k", "answer", "html", "as_json"))(documents.search)
app.command(cls=in_sections("output", "precision", "target"))(models.export)
app.command(cls=in_sections("as_json", "measure", "detail", "precision"))(models.inspect)
app.command(cls=in_sections("precision", "reference", "as_json"))(models.verify)
app.command("list")(models.list_models)
app.command()(models.remove)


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
