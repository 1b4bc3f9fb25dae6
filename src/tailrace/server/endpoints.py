"""Adds routes that check a key, and that answer every failure in one shape."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.errors import Refusal
from tailrace.server.keys import Identity, Keys
from tailrace.server.responses import error_response

Handler = Callable[[Request, Identity], Awaitable[Response]]
Level = Literal["anyone", "api", "admin"]

_STRANGER = Identity("", admin=False)


class Endpoints:
    def __init__(self, keys: Keys) -> None:
        self.router, self._keys = APIRouter(), keys

    def add(
        self, method: str, path: str, handler: Handler, level: Level = "api", **schema: Any
    ) -> None:
        """`schema` adds to the route's entry in /openapi.json."""

        async def endpoint(request: Request) -> Response:
            try:
                return await handler(request, self._admit(request, level))
            except Exception as error:
                return error_response(error)

        self.router.add_api_route(
            path,
            endpoint,
            methods=[method],
            name=path.removeprefix("/v1/"),
            description=handler.__doc__,
            openapi_extra=schema | {"x-key": level},
        )

    def _admit(self, request: Request, level: Level) -> Identity:
        if level == "anyone":
            return _STRANGER
        identity = self._keys.identify(request.headers)
        if level == "admin" and not identity.admin:
            raise Refusal(401, "invalid_admin_key", "This needs an admin key, not an API key.")
        return identity
