"""The unit of work that passes from the scheduler to a model."""

from typing import NamedTuple


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    position: int  # Of the first.
    pages: list[int]
    outputs: int  # How many of the last tokens need logits.
