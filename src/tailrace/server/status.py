"""The server at this moment, in the figures that /metrics and the dashboard share."""

from typing import get_args

from msgspec import Struct

from tailrace.core.options import PAGE_TOKENS
from tailrace.engine.engine import journal_of
from tailrace.engine.record import Phase
from tailrace.server.hosting.switcher import Switcher


class Status(Struct):
    problem: str | None
    jobs: dict[Phase, int]
    model: str | None = None  # None until one has loaded.
    asleep: bool = False  # It was idle, and the next request loads it again.
    oldest_wait: float = 0.0
    cache_used: int = 0  # In tokens.
    cache_capacity: int = 0


def status_of(host: Switcher) -> Status:
    status = Status(host.problem, dict.fromkeys(get_args(Phase), 0))
    status.jobs["queued"] = host.turns.waiting  # For a model that is being changed or woken.
    if host.model and host.model.info:
        status.model, status.cache_capacity = host.model.recipe.name, host.model.info.cache_tokens
        status.asleep = host.engine is None and not host.problem
    if host.engine is None:
        return status
    journal = journal_of(host.engine)
    now, status.cache_used = journal.clock(), journal.pages_in_use * PAGE_TOKENS
    for record in journal.live.values():
        phase, since = record.phases[-1]
        status.jobs[phase] += 1
        if phase == "queued":
            status.oldest_wait = max(status.oldest_wait, now - since)
    return status
