"""How long a step will take, learnt from the steps before it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tailrace.core.runs import Run

# Reading a position from the cache costs about as much as this many queries' arithmetic on it.
_READ_IN_QUERIES = 3


def attention_work(position: int, tokens: int) -> float:
    return (tokens + _READ_IN_QUERIES) * (position + tokens / 2)


def _learn(old: float, new: float) -> float:
    """One stalled step must not shrink the chunks for long."""
    return old + 0.3 * (min(new, 3 * old) - old)


@dataclass(slots=True)
class CostModel:
    """The linear layers take `floor` to read and `per_token` to multiply, and the two overlap."""

    floor: float
    per_token: float
    per_attention: float = 0.0

    @classmethod
    def from_first_step(cls, seconds: float) -> "CostModel":
        return cls(floor=seconds, per_token=seconds / 4)

    def estimate(self, tokens: int, work: float) -> float:
        return math.hypot(self.floor, self.per_token * tokens) + self.per_attention * work

    def observe(self, runs: Iterable[Run], seconds: float, attention_seconds: float) -> None:
        tokens, work = 0, 0.0
        for run in runs:
            tokens += len(run.tokens)
            work += attention_work(run.position, len(run.tokens))
        dense = seconds - attention_seconds
        # Neither part can exceed the whole. This undoes a first step that waited for the disk.
        self.floor = min(self.floor, dense)
        self.per_token = min(self.per_token, dense / tokens)

        def without(known: float) -> float:
            return math.sqrt(max(dense**2 - known**2, dense**2 / 4))

        if tokens <= 3:
            self.floor = _learn(self.floor, without(self.per_token * tokens))
        else:
            self.per_token = _learn(self.per_token, without(self.floor) / tokens)
        if work >= 256 and attention_seconds:  # Less is mostly fixed overhead.
            rate = attention_seconds / work
            self.per_attention = _learn(self.per_attention, rate) if self.per_attention else rate
