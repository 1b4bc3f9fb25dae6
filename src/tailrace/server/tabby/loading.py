"""The events of POST /v1/model/load."""

import asyncio
from collections.abc import AsyncIterator

from tailrace.api.reply import Event, Json, Outgoing
from tailrace.config.layers import Config
from tailrace.server.hosting.switcher import LOAD_STEPS, Switcher


class Loading(Outgoing):
    """The load goes on if its client leaves. TabbyAPI counts layers where this counts steps."""

    def __init__(self, host: Switcher, name: str, request: Config, *, hurry: bool) -> None:
        super().__init__([], True, host.config["unread_timeout"])
        self._host, self._name = host, name
        self._steps: asyncio.Queue[int | Exception] = asyncio.Queue(LOAD_STEPS)
        host.spawn(self._load(request, hurry))

    async def whole(self) -> Json:
        return {"events": [event.data async for event in self.events()]}

    async def events(self) -> AsyncIterator[Event]:
        shown = 0
        while shown < LOAD_STEPS:
            if isinstance(step := await self._steps.get(), Exception):
                raise step
            for module in range(shown + 1, step + 1):
                if module == LOAD_STEPS and self._has_draft():  # A client stops at the model's end.
                    yield progress("draft", 1, 1, "processing")
                    yield progress("draft", 1, 1, "finished")
                yield progress("model", module, LOAD_STEPS, "processing")
            shown = step
        yield progress("model", LOAD_STEPS, LOAD_STEPS, "finished")

    def _has_draft(self) -> bool:
        return bool(self._host.model and self._host.model.recipe.options.get("draft_model"))

    async def _load(self, request: Config, hurry: bool) -> None:
        try:
            await self._host.load(self._name, request, hurry=hurry, on_step=self._steps.put_nowait)
            self._steps.put_nowait(LOAD_STEPS)
        except Exception as error:
            self._steps.put_nowait(error)


def progress(kind: str, module: int, modules: int, status: str) -> Event:
    return Event({"model_type": kind, "module": module, "modules": modules, "status": status})
