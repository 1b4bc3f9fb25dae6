"""Divides a model among devices: by whole layers, or with a share of every layer for each."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tailrace.backends.interface import CacheShape, Linear, Segment, Value
from tailrace.backends.pytorch import operations as op
from tailrace.backends.pytorch.cache import page_bytes
from tailrace.backends.pytorch.matrices import Cut, whole
from tailrace.backends.pytorch.operations import PARTIAL, Block, matrix_names, output_width
from tailrace.core.weights import BLOCK, HADAMARD_SPAN, Weight


class Share(NamedTuple):
    blocks: list[Block]
    cuts: dict[str, Cut]
    cache: CacheShape  # With its own numbers of layers and heads.
    after_keep: bool = False  # It begins where only the output rows are left.


def _count(kind: type, blocks: Sequence[Block]) -> int:
    return sum(isinstance(operation, kind) for block in blocks for operation in block)


def by_layers(
    blocks: Sequence[Block],
    weights: Mapping[str, Weight],
    cache: CacheShape,
    pages: int,
    rooms: Sequence[float],
    size: Callable[[str, Cut], int],
) -> list[Share]:
    """Fills each device in turn. The last takes all that is left, whether or not it fits."""
    layer_bytes = pages * page_bytes(cache._replace(layers=1))
    shares, start = [], 0
    for index, room in enumerate(rooms):
        cuts: dict[str, Cut] = {}
        stop = start
        for block in blocks[start:]:
            new = {name: whole(weights[name]) for name in matrix_names(block) if name not in cuts}
            room -= sum(itertools.starmap(size, new.items()))
            room -= layer_bytes * _count(op.Attend, [block])
            if room < 0 and index < len(rooms) - 1:
                break
            cuts |= new
            stop += 1
        own = list(blocks[start:stop])
        shape = cache._replace(layers=_count(op.Attend, own))
        shares.append(Share(own, cuts, shape, after_keep=bool(_count(op.Keep, blocks[:start]))))
        start = stop
    return shares


def by_tensors(
    blocks: Sequence[Block],
    weights: Mapping[str, Weight],
    cache: CacheShape,
    proportions: Sequence[float],
) -> list[Share]:
    """Whole KV heads, whole experts, and rows of the rest. A rank may get none of one kind."""
    return [_Rank(weights, cache, proportions, i).share(blocks) for i in range(len(proportions))]


class _Rank:
    """Every rank makes the same `Sum`s in the same order, whatever else it leaves out."""

    def __init__(
        self,
        weights: Mapping[str, Weight],
        cache: CacheShape,
        proportions: Sequence[float],
        rank: int,
    ) -> None:
        self._weights, self._cache, self._proportions, self._rank = (
            weights,
            cache,
            proportions,
            rank,
        )
        self._heads = self._part(cache.kv_heads, 1)
        self._cuts: dict[str, Cut] = {}
        self._held: dict[Value, range] = {}  # Its columns of each value that is divided.
        self._dealt = [0] * len(proportions)  # Experts, in all layers so far.

    def share(self, blocks: Sequence[Block]) -> Share:
        own = [[new for old in block for new in self._divide(old, block)] for block in blocks]
        cache, count = self._cache, len(self._heads)
        heads = count * cache.heads // cache.kv_heads
        return Share(own, self._cuts, cache._replace(heads=heads, kv_heads=count))

    def _part(self, total: int, unit: int = 0) -> range:
        unit = unit or (HADAMARD_SPAN if total >= 16 * HADAMARD_SPAN else BLOCK)
        before = (sum(self._proportions[:end]) for end in (self._rank, self._rank + 1))
        units = (round(-(-total // unit) * each / sum(self._proportions)) for each in before)
        return range(*(min(total, each * unit) for each in units))

    def _of_heads(self, width: int) -> range:
        each = width // self._cache.kv_heads
        return range(self._heads.start * each, self._heads.stop * each)

    def _divide(self, operation: op.Operation, block: Block) -> Iterator[op.Operation]:
        weights = self._weights
        match operation:
            case op.Embed(out, table, _, positions):
                for name in filter(None, (table, positions)):
                    if rows := self._part(weights[name].rows):
                        self._cuts[name] = Cut(rows, range(weights[name].columns))
                yield from (operation, op.Sum(out, weights[table].columns))
            case op.Project(out, value) if value in self._held:
                yield from self._close(operation)
            case op.Project(out, value, layer):
                attended = any(isinstance(o, op.Attend) and o.value == out for o in block)
                yield from self._by_rows(operation, self._of_heads if attended else self._part)
                if operation is block[-1]:
                    yield op.Sum(out, output_width(layer, weights), self._held.pop(out).start)
            case op.Attend(out):
                self._held[out] = self._of_heads(self._cache.heads * self._cache.head_dim)
                if self._heads:
                    yield operation
            case op.Mix(out, _, mixture):
                own = [i for i in range(len(mixture.experts)) if self._deal() == self._rank]
                if own:
                    yield (mix := operation._replace(own=own))
                    self._cuts |= {name: whole(weights[name]) for name in matrix_names([mix])}
                yield op.Sum(out, weights[mixture.router.name].columns)
            case _:
                yield operation

    def _deal(self) -> int:
        loads = [(n + 1) / share for n, share in zip(self._dealt, self._proportions, strict=True)]
        rank = loads.index(min(loads))
        self._dealt[rank] += 1
        return rank

    def _by_rows(self, project: op.Project, part: Callable[[int], range]) -> Iterator[op.Operation]:
        segments = []
        for name, bias in project.layer.segments:
            weight = self._weights[name]
            self._held[project.out] = rows = part(weight.rows)
            if rows:
                self._cuts[name] = Cut(rows, range(weight.columns))
                segments.append(
                    Segment(name, None if bias is None else bias[rows.start : rows.stop])
                )
        if segments:
            yield project._replace(layer=project.layer._replace(segments=segments))

    def _close(self, project: op.Project) -> Iterator[op.Operation]:
        """Multiplies a divided value, and leaves the whole product on every rank."""
        ((name, bias),) = project.layer.segments
        weight, columns = self._weights[name], self._held.pop(project.value)
        out = PARTIAL if project.add else project.out
        if weight.order is not None:  # Each of its groups draws on every rank's inputs.
            yield op.Sum(project.value, weight.columns, columns.start)
            yield from self._by_rows(op.Project(out, project.value, project.layer), self._part)
            yield op.Sum(out, weight.rows, self._held.pop(out).start)
        else:
            if columns:
                self._cuts[name] = Cut(range(weight.rows), columns)
                segment = Segment(name, None if columns.start else bias)
                yield op.Project(out, project.value, Linear([segment]))
            yield op.Sum(out, weight.rows)
        if project.add:
            yield op.Add(project.out, out)
