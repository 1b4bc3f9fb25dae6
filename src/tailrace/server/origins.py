"""Keeps web pages away from a server that has no key."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.api.errors import Refusal
from tailrace.server.responses import error_response


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


class OriginGuard:
    """CORS only hides a reply from a page. This stops its request from running at all."""

    def __init__(self, app: ASGIApp, allowed: list[str]) -> None:
        self._app, self._allowed = app, allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._permits(Headers(scope=scope)):
            message = (
                "A web page of another origin cannot use a server that has no key. Start it with "
                "--allow-origin for that page, or with --api-key."
            )
            await error_response(Refusal(403, "origin_not_allowed", message))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _permits(self, headers: Headers) -> bool:
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        if "*" in self._allowed or origin in self._allowed:
            return True
        # A page can point its own name at 127.0.0.1, and its requests then look like our own.
        local = is_loopback(_hostname(host))
        if origin:
            return local and origin.partition("://")[2] == host
        if local or not headers.get("user-agent", "").startswith("Mozilla"):
            return True
        return any(allowed.partition("://")[2] == host for allowed in self._allowed)
