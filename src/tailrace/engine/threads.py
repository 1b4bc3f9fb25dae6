"""Blocking work that may be abandoned."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")


async def in_daemon_thread(work: Callable[[], Value]) -> Value:
    """Unlike `asyncio.to_thread`, a download that is under way does not hold up the exit."""
    outcome: Future[Value] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
