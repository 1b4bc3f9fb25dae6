"""Where a file may keep one of our matrices: under another name, or as rows of a larger one."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailrace.checkpoints.spec import QKV, ModelSpec


class Place(NamedTuple):
    name: str
    first: int  # The row where ours starts.
    shape: tuple[int, ...]  # Of the whole, without its columns.


def places(
    spec: ModelSpec, name: str, rows: int, spellings: Sequence[dict[str, str]]
) -> Iterator[Place]:
    """Our own name comes first. Norms and biases go by the name of their layer."""
    for place in _wholes(spec, name, rows):
        yield place
        for spelling in spellings:
            spelt = place.name
            for pattern, replacement in spelling.items():
                spelt = re.sub(pattern, replacement, spelt)
            yield place._replace(name=spelt)


def _wholes(spec: ModelSpec, name: str, rows: int) -> Iterator[Place]:
    yield Place(name, 0, (rows,))
    parent, _, part = name.rpartition(".")
    halves = ("gate_proj", "up_proj") if spec.gated else ()
    if part in QKV:
        sizes = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        yield Place(f"{parent}.qkv_proj", sum(sizes[: QKV.index(part)]), (sum(sizes),))
    elif part in halves:
        yield Place(f"{parent}.gate_up_proj", halves.index(part) * rows, (2 * rows,))
    if found := re.fullmatch(r"(.*\.experts)\.(\d+)", parent):
        stack, expert, count = found[1], int(found[2]), spec.experts.count
        yield Place(f"{stack}.{part}", expert * rows, (count, rows))
        if part in halves:
            first = (2 * expert + halves.index(part)) * rows
            yield Place(f"{stack}.gate_up_proj", first, (count, 2 * rows))
