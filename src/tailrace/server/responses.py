"""Carries a reply to the client, and ends its jobs when the client goes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar, cast

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tailrace.api import body
from tailrace.api.errors import Refusal, describe, error_body
from tailrace.api.reply import Event, Json, Outgoing
from tailrace.core.errors import Cancelled, QueueFull, TailraceError

Value = TypeVar("Value")

BODY_SECONDS = 30.0
PING_SECONDS = 5.0
_INLINE_BYTES = 1 << 16

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger("tailrace")


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    failure = describe(error)
    if not isinstance(error, TailraceError):
        logger.error("a request failed unexpectedly", exc_info=error)
    response = json_response(error_body(failure), failure.status)
    if failure.status in (429, 503):
        response.headers["retry-after"] = str(QueueFull.retry_after)
    elif failure.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif failure.code == "body_timeout":
        response.headers["connection"] = "close"
    return response


async def read_json(request: Request) -> Json:
    too_large = Refusal(413, "body_too_large", f"The body is over {body.MAX_BODY_BYTES} bytes.")
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > body.MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "body_timeout", f"The body took over {BODY_SECONDS:g} s.") from None
    if len(data) < _INLINE_BYTES:
        decoded = body.decode(bytes(data))
    else:
        decoded = await asyncio.to_thread(body.decode, bytes(data))
    request.state.tailrace_body = decoded  # For `log_requests`.
    return decoded


async def while_connected(request: Request, work: Coroutine[Any, Any, Value]) -> Value:
    """Cancels `work` if the client goes. The body must have been read."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(_disconnection(request.receive))
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Cancelled("The client has gone.")
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def encode_event(event: Event) -> bytes:
    data = event.data.encode() if isinstance(event.data, str) else msgspec.json.encode(event.data)
    name = f"event: {event.name}\n".encode() if event.name else b""
    return name + b"data: " + data + b"\n\n"


class _ClientGone(Exception):
    """It has closed its connection, or has stopped reading from it."""


class ReplyResponse(Response):
    def __init__(self, reply: Outgoing, ping_seconds: float = PING_SECONDS) -> None:
        super().__init__()
        self._reply, self._ping_seconds = reply, ping_seconds
        self._writing = asyncio.Lock()
        self._quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        watcher = asyncio.create_task(self._watch(receive))
        try:
            # The jobs are left, and so logged, only after the last byte has been handed over.
            async with contextlib.AsyncExitStack() as jobs:
                with contextlib.suppress(_ClientGone):
                    if response := await self._answer(jobs):
                        await self._write_whole(response)
        finally:
            watcher.cancel()
            self._cancel("the end of its request")
            self._reply.finish()

    async def _answer(self, jobs: contextlib.AsyncExitStack) -> Response | None:
        """Returns what is left to send, which is nothing after a stream."""
        try:
            for job in self._reply.jobs:
                await jobs.enter_async_context(job)
            if not self._reply.stream:
                return json_response(await self._reply.whole())
        except Exception as error:
            return error_response(error)
        await self._write(
            {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
        )
        pinger = asyncio.create_task(self._ping())
        last = b""
        try:
            events = cast("AsyncGenerator[Event, None]", self._reply.events())
            async with contextlib.aclosing(events):
                async for event in events:
                    await self._write_body(encode_event(event))
        except _ClientGone:
            raise
        except Exception as error:
            if not isinstance(error, TailraceError):
                logger.exception("a stream failed unexpectedly")
            last = encode_event(self._reply.error_event(describe(error)))
        finally:
            pinger.cancel()
        await self._write({"type": "http.response.body", "body": last})
        return None

    async def _write_whole(self, response: Response) -> None:
        head = {"status": response.status_code, "headers": response.raw_headers}
        await self._write({"type": "http.response.start", **head})
        await self._write_body(bytes(response.body))
        await self._write({"type": "http.response.body"})  # This waits for the socket to take it.

    async def _watch(self, receive: Receive) -> None:
        await _disconnection(receive)
        self._cancel("a disconnect")

    async def _ping(self) -> None:
        """Proxies and clients drop a stream that stays silent through a long queue or prompt."""
        with contextlib.suppress(_ClientGone):
            while self._ping_seconds:
                self._quiet = True
                await asyncio.sleep(self._ping_seconds)
                if self._quiet:
                    await self._write_body(b": waiting\n\n")

    async def _write_body(self, data: bytes) -> None:
        self._quiet = False
        await self._write({"type": "http.response.body", "body": data, "more_body": True})

    async def _write(self, message: Message) -> None:
        try:
            async with self._writing, asyncio.timeout(self._reply.patience):
                await self._send(message)
        except OSError as error:
            self._cancel(
                "a client that stopped reading"
                if isinstance(error, TimeoutError)
                else "a disconnect"
            )
            raise _ClientGone from None

    def _cancel(self, by: str) -> None:
        for job in self._reply.jobs:
            job.cancel(by)
