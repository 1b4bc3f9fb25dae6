"""Adds routes that check a key, and that answer every failure in one shape."""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tailrace.api.errors import Refusal
from tailrace.api.reply import shortened
from tailrace.engine.log import log
from tailrace.server.keys import STRANGER, Identity, Keys
from tailrace.server.responses import error_response

Handler = Callable[[Request, Identity], Awaitable[Response]]
Level = Literal["anyone", "api", "admin"]

_LOGGED_PATH = 256
_SECRET = re.compile(r"^(hf_)?token$|(api|admin)[_-]?key|authorization|password", re.IGNORECASE)


class Endpoints:
    def __init__(self, keys: Keys, logged: Callable[[str], bool] = lambda _: False) -> None:
        """`logged` chooses the paths whose requests go to the log."""
        self.router, self._keys, self._logged = APIRouter(), keys, logged

    def add(
        self, method: str, path: str, handler: Handler, level: Level = "api", **schema: Any
    ) -> None:
        """`schema` adds to the route's entry in /openapi.json."""

        async def endpoint(request: Request) -> Response:
            identity = STRANGER
            try:
                identity = self._admit(request, level)
                return await handler(request, identity)
            except Exception as error:
                return error_response(error)
            finally:
                asked = request.scope["path"] if "{" in path else path
                if level != "anyone" and self._logged(asked):
                    self._log(request, self._keys.hidden(asked)[:_LOGGED_PATH], identity)

        self.router.add_api_route(
            path,
            endpoint,
            methods=[method],
            name=path.removeprefix("/v1/"),
            description=handler.__doc__,
            openapi_extra=schema | {"x-key": level},
        )

    def _log(self, request: Request, path: str, identity: Identity) -> None:
        """Headers and the query are left out, for any of them may hold a secret."""
        body = getattr(request.state, "tailrace_body", {})
        shown = {name: "<hidden>" if _SECRET.search(name) else body[name] for name in body}
        text = shortened(self._keys.hidden(msgspec.json.encode(shown).decode()))
        log(
            logging.INFO, "request", method=request.method, path=path, key=identity.owner, body=text
        )

    def _admit(self, request: Request, level: Level) -> Identity:
        if level == "anyone":
            return STRANGER
        identity = self._keys.identify(request.headers)
        if level == "admin" and not identity.admin:
            raise Refusal(401, "invalid_admin_key", "This needs an admin key, not an API key.")
        return identity
