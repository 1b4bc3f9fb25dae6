"""Gives every request an id that its reply and its log line share."""

import uuid

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.engine.record import REQUEST_ID_LENGTH

# OpenAI's clients read the first, and Anthropic's the second.
REPLY_HEADERS = ("x-request-id", "request-id")


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        asked = MutableHeaders(scope=scope)
        given = asked.get("x-request-id", "")[:REQUEST_ID_LENGTH].strip()
        asked["x-request-id"] = label = given or f"req_{uuid.uuid4().hex}"
        added = [(name.encode(), label.encode("latin-1")) for name in REPLY_HEADERS]

        async def labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            await send(message)

        await self._app(scope, receive, labelled)
