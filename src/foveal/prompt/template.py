"""A checkpoint's chat template, run in Jinja's sandbox with the settings that transformers uses."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foveal.errors import ModelError, RequestError

# The variables by which templates turn thinking on, and the value that does so.
THINKING = {"enable_thinking": True, "thinking": True, "skip_reasoning": False}


@dataclass(frozen=True, kw_only=True)
class TemplateOptions:
    """What a request tells the chat template besides its messages. None leaves a choice to the template."""

    thinking: bool | None = None
    reasoning_effort: str | None = None
    preserve_thinking: bool | None = None  # whether earlier answers keep their reasoning
    add_vision_id: bool | None = None  # whether images and videos are numbered, as in "Picture 1: "
    tools: Sequence[Mapping[str, Any]] | None = None
    continue_final_message: bool = False  # the answer continues the last message, and starts no new turn


DEFAULT_OPTIONS = TemplateOptions()


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. It changes no output."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's interface)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            tree = environment.parse(source)
            self.variables = {name.name for name in tree.find_all(Name)}
            self.source, self.switches = source, THINKING.keys() & self.variables
            self._template = environment.from_string(tree, globals=dict(variables))
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template is broken on line {error.lineno}: {error}") from error

    def render(
        self, messages: Sequence[Mapping[str, Any]], options: TemplateOptions = DEFAULT_OPTIONS
    ) -> str:
        variables: dict[str, object] = {
            "reasoning_effort": options.reasoning_effort,
            "preserve_thinking": options.preserve_thinking,
            "add_vision_id": options.add_vision_id,
        }
        if options.thinking is not None:
            variables |= {name: options.thinking == THINKING[name] for name in self.switches}
        try:
            return self._template.render(
                messages=messages,
                add_generation_prompt=not options.continue_final_message,
                tools=options.tools,
                documents=None,
                # Templates test whether a variable is defined, so one without a value is left out.
                **{name: value for name, value in variables.items() if value is not None},
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}") from error
