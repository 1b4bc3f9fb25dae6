"""Holds one choice to a grammar."""

from typing import TYPE_CHECKING

import numpy as np

from tailrace.backends.native import Floats

if TYPE_CHECKING:
    from llguidance import LLMatcher

# What to add to eight logits, for each value of their byte in the mask.
_PENALTIES = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf
).astype(np.float32)


class Constraint:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher.deep_copy()

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits += _PENALTIES.take(allowed, axis=0).ravel()[: len(logits)]

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def pop(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the grammar cannot be enforced: {self._matcher.get_error()[:300]}")
