"""What the routes serve. They ask at each request, because a server's model can change."""

from collections.abc import Callable

from tailrace.core.errors import EngineUnavailable
from tailrace.engine.engine import Engine


class Host:
    def __init__(self, engine: Engine | None) -> None:
        self.engine = engine  # None while no model is loaded.
        self._watchers: list[Callable[[Engine], None]] = []

    def loaded(self) -> Engine:
        if self.engine is None:
            raise EngineUnavailable("No model is loaded. An admin can POST /v1/model/load.")
        return self.engine

    @property
    def problem(self) -> str | None:
        """Why work would make no progress, or None."""
        return self.engine.snapshot().problem if self.engine else None

    def watch(self, watcher: Callable[[Engine], None]) -> None:
        """Calls it with the present engine, and with each later one before that has any job."""
        self._watchers.append(watcher)
        if self.engine:
            watcher(self.engine)
