"""Runs templates and grammar compilation in processes that can be killed."""

import asyncio

from tailrace.core.errors import InvalidRequest
from tailrace.engine.child import Respondent
from tailrace.text.tasks import CPU_SECONDS, Answer, Compile, Render

_MOST_PROCESSES = 2  # So that one task that runs away holds up no other.
_WALL_SECONDS = 30.0  # A backstop: the process limits its own CPU time.


class Sandboxes:
    """One process is kept between tasks. Others exist only while tasks overlap."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_MOST_PROCESSES)
        self._idle: list[Respondent[Answer]] = []
        self._running: set[asyncio.Task[Answer | None]] = set()
        self._callers = 0

    async def run(self, task: Render | Compile, field: str) -> str:
        self._callers += 1
        try:
            await self._turns.acquire()
            # A caller that leaves does not take the process with it: its time is bounded anyway.
            running = asyncio.create_task(self._serve(task))
            self._running.add(running)
            running.add_done_callback(self._running.discard)
            answer = await asyncio.shield(running)
        finally:
            self._callers -= 1
        subject = "the chat template" if isinstance(task, Render) else "it"
        if answer is None:
            problem = f"{subject} needs more than {CPU_SECONDS} s of CPU time, or too much memory"
            raise InvalidRequest(problem, field)
        if answer.error is not None:
            failed = "refused them" if isinstance(task, Render) else "is invalid or unsupported"
            raise InvalidRequest(f"{subject} {failed}: {answer.error}", field)
        return answer.text

    async def close(self) -> None:
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        while self._idle:
            await self._idle.pop().child.stop()

    async def _serve(self, task: Render | Compile) -> Answer | None:
        sandbox = answer = None
        try:
            while self._idle and self._idle[-1].child.lost.is_set():
                await self._idle.pop().child.stop()
            if self._idle:
                sandbox = self._idle.pop()
            else:
                sandbox = Respondent[Answer]("tailrace.text.sandbox", Answer)
                await sandbox.child.connect()
            answer = await sandbox.ask(task, _WALL_SECONDS)
            return answer
        finally:
            self._turns.release()
            if sandbox and answer and (not self._idle or self._callers > len(self._running)):
                self._idle.append(sandbox)
            elif sandbox:
                await sandbox.child.stop()
