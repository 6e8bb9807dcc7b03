"""/tokenize: the tokens of a text, or of the prompt that a chat request would get."""

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from foveal.errors import ContextError
from foveal.frontend.frontend import Frontend
from foveal.prompt.messages import Turn
from foveal.server import protocol
from foveal.server.capacity import Held
from foveal.server.chat import read_messages
from foveal.server.contents import Contents
from foveal.server.errors import as_json
from foveal.server.request_settings import chat_settings
from foveal.server.service import Service

_MOST_CONTEXTS = 4  # clients ask in order to learn whether a prompt fits, so a longer one is counted too


async def tokenize(service: Service, request: protocol.Tokenize, held: Held) -> Response:
    contents = Contents(service.settings, service.frontend.prompts.vision, held)
    turns = await read_messages(request.messages, contents)
    return await run_in_threadpool(_response, service, request, turns)


def _response(service: Service, request: protocol.Tokenize, turns: list[Turn]) -> Response:
    context = service.plan.context
    frontend = service.frontend.with_context(_MOST_CONTEXTS * context)
    try:
        tokens = _tokens(frontend, service, request, turns)
    except ContextError as error:
        raise ContextError(
            f"This route counts up to {_MOST_CONTEXTS * context:,} tokens, which is {_MOST_CONTEXTS} times "
            "the model's context, and the prompt is longer. Send it in parts."
        ) from error
    spellings = frontend.prompts.tokenizer.spellings(tokens) if request.return_token_strs else None
    return as_json(
        {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": spellings}
    )


def _tokens(frontend: Frontend, service: Service, request: protocol.Tokenize, turns: list[Turn]) -> list[int]:
    if request.prompt is None:
        settings = chat_settings(request, service.framing(request), service.plan.context)
        return frontend.chat_request(turns, settings).prompt.token_ids
    if not request.prompt:
        return frontend.prompts.tokenizer.encode("", framed=request.add_special_tokens)
    return frontend.prompts.raw(request.prompt, framed=request.add_special_tokens).token_ids
