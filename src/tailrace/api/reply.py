"""What every dialect gives to whoever carries its reply."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, TypeVar

from tailrace.api.errors import Failure, error_body
from tailrace.engine.engine import Engine
from tailrace.engine.job import Job

Json = dict[str, Any]
Value = TypeVar("Value")

_INLINE_SCORES = 64


async def spelling_out(scores: int, work: Callable[[], Value]) -> Value:
    """Runs `work`, in a thread if it has so many logprobs to write that streams would wait."""
    return work() if scores < _INLINE_SCORES else await asyncio.to_thread(work)


class Caller(NamedTuple):
    request_id: str = ""
    owner: str = ""


class Event(NamedTuple):
    data: Json | str
    name: str = ""


class Reply(ABC):
    """Enter each of `jobs` with `async with`, then take `whole` or `events`."""

    def __init__(self, engine: Engine, jobs: list[Job], stream: bool) -> None:
        self.engine, self.jobs, self.stream = engine, jobs, stream
        self.model, self.created = engine.info.name, int(time.time())

    @abstractmethod
    async def whole(self) -> Json: ...

    @abstractmethod
    def events(self) -> AsyncIterator[Event]: ...

    def error_event(self, failure: Failure) -> Event:
        return Event(error_body(failure))
