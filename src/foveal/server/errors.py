"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from foveal.engine.finite import NotFiniteError
from foveal.errors import ContextError, FovealError, ModelError, RequestError
from foveal.frontend.validation import OptionError
from foveal.progress import log

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class Refusal(RequestError):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers


def refusal_of(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OptionError):
        return Refusal(str(error), param=error.option)
    if isinstance(error, RequestError | ModelError) and not isinstance(error, NotFiniteError):
        return Refusal(
            str(error), code="context_length_exceeded" if isinstance(error, ContextError) else None
        )
    log.error("A request failed.", exc_info=error)
    return Refusal(str(error) if isinstance(error, FovealError) else "The server failed. See its log.", 500)


def body_of(refusal: Refusal) -> dict[str, Any]:
    kind = _TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def as_json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response. It is in ASCII, since a message can quote text that is not valid Unicode."""
    return Response(json.dumps(value), status, headers, "application/json")


def response_of(error: Exception) -> Response:
    refusal = refusal_of(error)
    return as_json(body_of(refusal), refusal.status, refusal.headers)
