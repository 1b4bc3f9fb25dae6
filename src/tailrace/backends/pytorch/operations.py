"""A forward pass as plain data, which can be sized, divided and sent to other processes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailrace.backends.interface import Attention, Linear, Mixture, Norm, Value
from tailrace.core.weights import Weight


class Embed(NamedTuple):
    out: Value
    table: str
    scale: float
    positions: str | None


class Project(NamedTuple):
    out: Value
    value: Value
    layer: Linear
    add: bool = False


class Normalise(NamedTuple):
    out: Value
    value: Value
    norm: Norm


class Add(NamedTuple):
    out: Value
    value: Value


class Attend(NamedTuple):
    out: Value
    value: Value
    attention: Attention


class Mix(NamedTuple):
    out: Value
    value: Value
    mixture: Mixture
    own: Sequence[int]  # The experts that are computed here.


class Keep(NamedTuple):
    values: Sequence[Value]


class Release(NamedTuple):
    value: Value


class Sum(NamedTuple):
    """Across ranks. Each pads what it has of the value, which begins at `start`, with zeros."""

    value: Value
    width: int
    start: int = 0


Operation = Embed | Project | Normalise | Add | Attend | Mix | Keep | Release | Sum
# The embedding, one layer or the output layer. Only STREAM passes from a block to the next.
Block = list[Operation]

STREAM: Value = 0
PARTIAL: Value = -1  # What is about to be added to the stream.


class Recording:
    def __init__(self) -> None:
        self._operations: list[Operation] = []
        self._values = itertools.count(STREAM + 1)

    def embed(self, table: str, scale: float, positions: str | None) -> Value:
        self._operations.append(Embed(STREAM, table, scale, positions))
        return STREAM

    def linear(self, value: Value, layer: Linear) -> Value:
        self._operations.append(Project(out := next(self._values), value, layer))
        return out

    def add_linear(self, target: Value, value: Value, layer: Linear) -> None:
        self._operations.append(Project(target, value, layer, add=True))

    def add_mixture(self, target: Value, mixture: Mixture) -> None:
        every = range(len(mixture.experts))
        self._operations += Mix(PARTIAL, target, mixture, every), Add(target, PARTIAL)

    def normalise(self, value: Value, norm: Norm) -> None:
        self._operations.append(Normalise(value, value, norm))

    def add_normalised(self, target: Value, value: Value, norm: Norm) -> None:
        self._operations += Normalise(PARTIAL, value, norm), Add(target, PARTIAL)

    def attend(self, qkv: Value, layer: int, attention: Attention) -> Value:
        self._operations.append(Attend(out := next(self._values), qkv, attention))
        return out

    def keep_output_rows(self, values: Sequence[Value]) -> None:
        self._operations.append(Keep(values))

    def release(self, value: Value) -> None:
        self._operations.append(Release(value))

    def blocks(self) -> list[Block]:
        operations = self._operations
        attended = {each.value for each in operations if isinstance(each, Attend)}
        starts = [
            index
            for index, each in enumerate(operations)
            if isinstance(each, Project)
            and (each.out in attended or (each is operations[-1] and not each.add))
        ]
        return [operations[a:b] for a, b in itertools.pairwise([0, *starts, len(operations)])]


def matrix_names(block: Block) -> Iterator[str]:
    for operation in block:
        match operation:
            case Embed(_, table, _, positions):
                yield from filter(None, (table, positions))
            case Project(layer=layer):
                yield from (segment.name for segment in layer.segments)
            case Mix(mixture=mixture, own=own):
                yield mixture.router.name
                halves = (half for expert in own for half in mixture.experts[expert])
                yield from (segment.name for half in halves for segment in half.segments)


def output_width(layer: Linear, weights: Mapping[str, Weight]) -> int:
    return sum(weights[segment.name].rows for segment in layer.segments) // (1 + layer.gated)
