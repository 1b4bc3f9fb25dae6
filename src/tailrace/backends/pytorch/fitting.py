"""Whether a model and its cache fit the devices, worked out before anything is loaded."""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tailrace.backends.interface import CacheShape
from tailrace.backends.pytorch import shares
from tailrace.backends.pytorch.cache import page_bytes
from tailrace.backends.pytorch.devices import GIB, MIB
from tailrace.backends.pytorch.matrices import matrix_bytes
from tailrace.backends.pytorch.operations import Block
from tailrace.backends.pytorch.shares import Share
from tailrace.core.errors import StartupError
from tailrace.core.options import PAGE_TOKENS
from tailrace.core.weights import Weight

LEAST_PAGES = 2


class Room(NamedTuple):
    device: str
    size: float  # Bytes, for weights and cache.


class Aside(NamedTuple):
    """A draft model's bytes, which the first device holds."""

    weights: int = 0
    page: int = 0


class Fitting:
    def __init__(
        self,
        blocks: list[Block],
        weights: Mapping[str, Weight],
        cache: CacheShape,
        rooms: Sequence[Room],
        proportions: Sequence[float],  # Of tensor-parallel ranks; empty for a split by layers.
        aside: Aside,
    ) -> None:
        self._blocks, self._weights, self._cache = blocks, weights, cache
        self._rooms, self._aside = rooms, aside
        self._size = functools.cache(lambda name, cut: matrix_bytes(weights[name], cut))
        self._ranks = shares.by_tensors(blocks, weights, cache, proportions) if proportions else []

    def place(self, pages: int) -> list[tuple[str, Share]]:
        """Raises StartupError, with the numbers, if it does not fit."""
        if not self._fits(pages):
            raise StartupError(self._refusal(pages))
        placed = zip(self._rooms, self._shares(pages), strict=True)
        return [(room.device, share) for room, share in placed if share.blocks]

    def most_pages(self, limit: int) -> int:
        if self._fits(limit):
            return limit
        return bisect.bisect_left(range(1, limit), True, key=lambda pages: not self._fits(pages))

    def _shares(self, pages: int) -> list[Share]:
        sizes = [room.size for room in self._rooms]
        sizes[0] -= self._set_aside(pages)
        return self._ranks or shares.by_layers(
            self._blocks, self._weights, self._cache, pages + 1, sizes, self._size
        )

    def _set_aside(self, pages: int) -> int:
        return self._aside.weights + (pages + 1) * self._aside.page

    def _needs(self, pages: int) -> list[int]:
        needs = [
            sum(map(self._size, share.cuts, share.cuts.values()))
            + (pages + 1) * page_bytes(share.cache)
            for share in self._shares(pages)
        ]
        return [needs[0] + self._set_aside(pages), *needs[1:]]

    def _fits(self, pages: int) -> bool:
        pairs = zip(self._needs(pages), self._rooms, strict=True)
        return all(need <= room.size for need, room in pairs)

    def _refusal(self, pages: int) -> str:
        most = self.most_pages(pages)
        needs = self._needs(pages if most >= LEAST_PAGES else LEAST_PAGES)
        numbers = "; ".join(
            f"{room.device} would need {_amount(need)} and has room for {_amount(room.size)}"
            for need, room in zip(needs, self._rooms, strict=True)
        )
        if most < LEAST_PAGES:
            return (
                f"There is not enough memory for the model: {numbers}. Use q4 weights or a smaller "
                "model, or give it more with gpu_split."
            )
        return (
            f"There is not enough memory for a cache of {pages * PAGE_TOKENS} tokens: {numbers}. "
            f"Ask for at most {most * PAGE_TOKENS}, or for a smaller cache mode."
        )


def _amount(size: float) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB else f"{math.ceil(size / MIB)} MiB"
