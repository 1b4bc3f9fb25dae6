"""The routes. They need no middleware, so they keep their guarantees inside any FastAPI app."""

import re
from collections.abc import Callable, Iterable

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api import chat, completions, messages, openai, responses
from tailrace.api.errors import Refusal
from tailrace.api.reply import Caller, Json, Reply
from tailrace.core.outputs import JobInfo
from tailrace.engine.engine import Engine
from tailrace.server.endpoints import Endpoints, Handler
from tailrace.server.host import Host
from tailrace.server.keys import Identity, Keys
from tailrace.server.openapi import request_body
from tailrace.server.responses import ReplyResponse, json_response, read_json

Dialect = Callable[[Engine, Json, Caller], Reply]

_DIALECTS: dict[str, tuple[Dialect, type[msgspec.Struct]]] = {
    "/v1/chat/completions": (chat.ChatCompletion, chat.Body),
    "/v1/completions": (completions.Completion, completions.Body),
    "/v1/responses": (responses.Response, responses.Body),
    "/v1/messages": (messages.AnthropicMessage, messages.Body),
}


def router(
    engine: Engine, *, api_keys: Iterable[str] = (), admin_keys: Iterable[str] = ()
) -> APIRouter:
    """The engine may be started later, as in a lifespan. With no keys, anyone may do anything."""
    endpoints = Endpoints(Keys(api_keys, admin_keys))
    add_routes(endpoints, Host(engine))
    return endpoints.router


def add_routes(endpoints: Endpoints, host: Host) -> None:
    def generate(dialect: Dialect) -> Handler:
        async def handler(request: Request, identity: Identity) -> Response:
            caller = Caller(request.headers.get("x-request-id", ""), identity.owner)
            return ReplyResponse(dialect(host.loaded(), await read_json(request), caller))

        return handler

    def visible_jobs(identity: Identity) -> list[JobInfo]:
        if host.engine is None:
            return []
        now = host.engine.snapshot()
        jobs = [*now.pending, *now.active, *now.parked]
        return [job for job in jobs if identity.admin or job.owner == identity.owner]

    async def count_tokens(request: Request, _: Identity) -> Response:
        return json_response(await messages.count_tokens(host.loaded(), await read_json(request)))

    async def list_models(*_: object) -> Response:
        return json_response(openai.models(host.loaded()))

    async def list_requests(_: Request, identity: Identity) -> Response:
        return json_response({"object": "list", "data": visible_jobs(identity)})

    async def cancel_request(request: Request, identity: Identity) -> Response:
        wanted = re.sub(r"^(chatcmpl-|cmpl-|resp_|msg_)", "", request.path_params["id"])
        if not any(job.id == wanted for job in visible_jobs(identity)):
            raise Refusal(404, "not_found", "None of your running requests has that id.")
        host.loaded().cancel(wanted, by=f"DELETE from {identity.owner or 'a client'}")
        return json_response({"id": wanted, "object": "request", "cancelled": True})

    add = endpoints.add
    for path, (dialect, shape) in _DIALECTS.items():
        add("POST", path, generate(dialect), requestBody=request_body(shape))
    add("POST", "/v1/messages/count_tokens", count_tokens, requestBody=request_body(messages.Body))
    add("GET", "/v1/models", list_models)
    add("GET", "/v1/requests", list_requests)
    parameter = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
    add("DELETE", "/v1/requests/{id}", cancel_request, parameters=[parameter])

    @endpoints.router.get("/health")
    async def health() -> Response:
        """503, with the reason, unless work would make progress."""
        if problem := host.problem:
            return json_response({"status": "unhealthy", "reason": problem}, 503)
        return json_response({"status": "healthy"})

    @endpoints.router.get("/health/live")
    async def live() -> Response:
        """200 for as long as this process answers, even while it replaces its worker."""
        return json_response({"status": "alive"})
