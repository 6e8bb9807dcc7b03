"""pydantic-ai, LangChain and Open WebUI's request, unchanged, against the real SmolVLM.

Its chat template has no tools. To install the first two: pip install --group clients
"""

import os
from unittest import mock

import pydantic
import pytest

from tests.support.helpers import ROOT
from tests.support.serving import data_url, image, server_process, text_of, user

pytestmark = pytest.mark.proof

SIGN = (ROOT / "examples" / "sign.png").read_bytes()
WHEN = "When does the bakery open?"
NO_TRACING = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true"}
NOT_INSTALLED = "install it with: pip install --group clients"


class Shop(pydantic.BaseModel):
    """What a shop's sign says."""

    name: str = pydantic.Field(max_length=30)
    opening_hour: int = pydantic.Field(ge=0, le=23)


@pytest.fixture(scope="module")
def served():
    with mock.patch.dict(os.environ, NO_TRACING), server_process("--threads", 1, "--detail", "low") as served:
        yield served


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(kind, served):
    ai = pytest.importorskip("pydantic_ai", reason=NOT_INSTALLED)
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    def agent(**options):
        provider = OpenAIProvider(base_url=f"{served.url}/v1", api_key="none")
        return ai.Agent(getattr(models, kind)("smolvlm", provider=provider), **options)

    question = [ai.BinaryContent(SIGN, media_type="image/png"), WHEN]
    plain = agent().run_sync(question)
    assert "7" in plain.output and agent().run_stream_sync(question).get_output() == plain.output

    first = agent(output_type=Shop).run_sync(question)
    assert first.output.opening_hour == 7
    assert agent(output_type=Shop).run_stream_sync(question).get_output() == first.output
    assert agent(output_type=ai.NativeOutput(Shop)).run_sync(question).output.opening_hour == 7
    later = agent(output_type=Shop).run_sync("And its name?", message_history=first.all_messages())
    assert isinstance(later.output, Shop)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(use_responses_api, served):
    langchain = pytest.importorskip("langchain_openai", reason=NOT_INSTALLED)
    model = langchain.ChatOpenAI(
        model="smolvlm", base_url=f"{served.url}/v1", api_key="none", use_responses_api=use_responses_api
    )
    question = [user(image(data_url(SIGN)), WHEN)]
    plain = model.invoke(question).text
    assert "7" in plain and "".join(each.text for each in model.stream(question)) == plain
    for method in ("function_calling", "json_schema"):
        assert model.with_structured_output(Shop, method=method).invoke(question).opening_hour == 7

    asked = [user("Look up the code word, and tell me what it is.")]
    called = model.bind_tools([Shop], tool_choice="any").invoke(asked)
    result = {
        "role": "tool",
        "tool_call_id": called.tool_calls[0]["id"],
        "content": "The code word is walrus.",
    }
    answer = model.bind_tools([Shop]).invoke(
        [*asked, called, result, user("What is the code word?")], max_tokens=60
    )
    assert "walrus" in answer.text.lower()


def test_the_ordinary_chat_of_open_webui(served):
    """It streams, attaches its built-in tools with pydantic's schemas, and sends no tool_choice."""

    def tool(name, **arguments):
        parameters = pydantic.create_model(name, **arguments).model_json_schema()
        described = {"name": name, "description": f"{name.replace('_', ' ').capitalize()}."}
        return {"type": "function", "function": described | {"parameters": parameters}}

    search = {"query": str, "count": (int, 5), "start_timestamp": (int | None, None)}
    tools = [
        tool("get_current_timestamp"),
        tool("calculate_timestamp", days_ago=(int, 0), weeks_ago=(int, 0)),
        *(
            tool(f"search_{each}", **search)
            for each in ("chats", "notes", "knowledge_bases", "knowledge_files")
        ),
        *(tool(f"view_{each}", id=str) for each in ("chat", "note", "knowledge_file")),
        tool("write_note", title=str, content=str),
    ]
    for message, word in [
        (user(WHEN, image(data_url(SIGN))), "7"),
        ({"role": "user", "content": "What is the capital of France?"}, "Paris"),
    ]:
        stream = served.client.chat.completions.create(
            model="smolvlm", messages=[message], tools=tools, stream=True, max_tokens=60
        )
        assert word in text_of(stream)
