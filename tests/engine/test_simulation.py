"""Set SIMULATION_SEEDS for a longer run, or SIMULATION_SEED to repeat one that failed."""

import inspect
import os
import textwrap
from collections import Counter

import pytest

from tailrace.engine.journal import Journal
from tailrace.scheduler.pages import PagePool, Sequence
from tailrace.scheduler.scheduler import Scheduler
from tailrace.worker.choice import Choice
from tailrace.worker.stepper import Stepper
from tests.support.simulation import Simulation

SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 25)))


def simulate(seeds, backend):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed, backend).run()
        except Exception as error:
            raise AssertionError(f"SIMULATION_SEED={seed} fails: {error!r}") from error
    return seen


def test_the_rules_hold_through_storms(backend):
    if only := os.environ.get("SIMULATION_SEED"):
        assert simulate([int(only)], backend)
        return
    seen = simulate(SEEDS, backend)
    hazards = [
        "crash",
        "refused",
        "reused",
        "active to pending",
        "active to parked",
        "parked to active",
    ]
    for what in [*hazards, "stop", "length", "cancelled", "timeout", "error"]:
        assert seen[what], f"no storm ever met: {what}"


BUGS = {
    "a page is published before it is full": (
        PagePool,
        "advance",
        "computed // PAGE_TOKENS",
        "pages_for(computed)",
    ),
    "an evicted page stays in the index": (
        PagePool,
        "_take",
        "del self._page_of[self._key_of.pop(page)]",
        "self._key_of.pop(page)",
    ),
    "a page's key forgets what came before it": (
        Sequence,
        "key",
        "parent + tokens.tobytes()",
        "b''",
    ),
    "a job that leaves the batch keeps its pages": (
        Scheduler,
        "_move",
        "self.pool.release(sequence)",
        "pass",
    ),
    "a job can end twice": (
        Journal,
        "end",
        "if record.ending:",
        "if record.ending and not record.in_worker:",
    ),
    "a replay loses the sampler's state": (
        Choice,
        "__init__",
        "if committed.sampler_state:",
        "if False:",
    ),
    "a parked job is never resumed": (
        Stepper,
        "handle",
        "self.scheduler.resume(generation.job)",
        "pass",
    ),
    "a reader is never waited for": (
        Stepper,
        "complete",
        "elif generation.outran_reader:",
        "elif False:",
    ),
    "a crash is blamed on the neighbours": (Journal, "_submit", "scored, suspect", "scored, False"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches(bug, backend, monkeypatch):
    owner, name, right, wrong = BUGS[bug]
    method = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(method))
    assert right in source
    planted = {}
    exec(source.replace(right, wrong), method.__globals__, planted)
    monkeypatch.setattr(owner, name, planted[name])
    with pytest.raises(AssertionError, match=r"SIMULATION_SEED=\d+ fails"):
        simulate(range(25), backend)
