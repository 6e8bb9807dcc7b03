"""The public surface, a promise to a line. To add new ones: python -m tests.compatibility.surface"""

import dataclasses
import inspect
import tempfile
import typing
from pathlib import Path

import pydantic
import typer

import foveal
from foveal.cli.main import app
from foveal.server import protocol, responses_protocol

SNAPSHOT = Path(__file__).with_name("surface.txt")
_SPECIAL = ("__enter__", "__iter__", "__next__")
_MADE_BY_FOVEAL = (foveal.Model, foveal.Stream)


def _call(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = [
        each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD
    ]
    yield f"{name} needs ({', '.join(required)})"
    for place, each in enumerate(parameters):
        if each.kind == each.VAR_KEYWORD:
            (options,) = typing.get_args(each.annotation)
            yield from (f"{name} takes {key}" for key in options.__optional_keys__)
        else:
            where = "" if each.kind == each.KEYWORD_ONLY else f" at {place}"
            yield f"{name} takes {each.name}{where}" + (
                "" if each.default is each.empty else f" = {each.default!r}"
            )


def python():
    for short in foveal.__all__:
        name, value = f"foveal.{short}", getattr(foveal, short)
        if not inspect.isclass(value):
            yield from _call(name, value)
        elif issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            if value not in _MADE_BY_FOVEAL:
                yield from _call(name, value)
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            yield from (f"{name} has {field.name}" for field in fields)
            for key, member in inspect.getmembers(value):
                if key in vars(value) and (not key.startswith("_") or key in _SPECIAL):
                    yield from _call(f"{name}.{key}", member) if callable(member) else [f"{name} has {key}"]


def _choices(hint):
    within = typing.get_args(hint)
    return (
        within
        if typing.get_origin(hint) is typing.Literal
        else [c for each in within for c in _choices(each)]
    )


def commands():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        name, arguments = (
            f"foveal {name}".strip(),
            [each for each in command.params if each.opts[0][0] != "-"],
        )
        yield f"{name} needs ({', '.join(each.name for each in command.params if each.required)})"
        for each in command.params:
            if each in arguments:
                yield f"{name} takes {each.name} at {arguments.index(each)}{', repeated' * (each.nargs < 0)}"
                continue
            default = "" if each.default is None else f" = {each.default!r}"
            for flag in (*each.opts, *each.secondary_opts):
                yield f"{name} {flag}{' VALUE' * (not each.is_flag)}{', repeated' * each.multiple}{default}"
            hint = typing.get_type_hints(command.callback).get(each.name)
            yield from (f"{name} {each.opts[0]} {choice}" for choice in _choices(hint))
            yield from [f"{name} reads {each.envvar}"] if each.envvar else []


def routes(model):
    for route in foveal.create_app(model).routes:
        if not route.path.startswith("/page/"):  # those serve only the chat page, and can change with it
            yield from (f"{method} {route.path}" for method in route.methods)
    for kind in (*vars(protocol).values(), *vars(responses_protocol).values()):
        if inspect.isclass(kind) and issubclass(kind, protocol.Strict):
            inherited = kind.__base__.model_fields if kind.__base__ is not pydantic.BaseModel else {}
            for key in (
                kind.model_fields.keys() - inherited.keys() - {"as_in_chat"}
            ):  # the server fills that one
                alias = kind.model_fields[key].validation_alias or key
                yield from (
                    f"request {kind.__name__} takes {each}" for each in getattr(alias, "choices", [alias])
                )


def current(model):
    return {*python(), *commands(), *routes(model)}


def recorded():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    from tests.support.checkpoints import text_checkpoint

    with tempfile.TemporaryDirectory() as scratch:
        folder = foveal.export(text_checkpoint(Path(scratch, "checkpoint")), Path(scratch, "folder"))
        lines = sorted(recorded() | current(foveal.load(folder)))
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
