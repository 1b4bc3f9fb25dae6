"""Guesses that a sequence will go on as it did the last time that it ended like this."""

import numpy as np

LONGEST_MATCH = 8


class NgramIndex:
    def __init__(self) -> None:
        self._tokens = np.empty(0, np.int32)
        self._settled = 0

    def lookup(self, tokens: list[int], settled: int) -> tuple[int, int]:
        """The length of the longest earlier match of the end of `tokens`, and where it goes on.

        The first `settled` tokens will never change.
        """
        if len(tokens) > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * len(tokens))
        self._tokens[self._settled : len(tokens)] = tokens[self._settled :]
        self._settled = settled
        ends, length = np.flatnonzero(self._tokens[: len(tokens) - 1] == tokens[-1]), 1
        if not len(ends):
            return 0, 0
        # Matching further than we report tells apart the places where a phrase recurs.
        while len(ends) > 1 and length < min(4 * LONGEST_MATCH, len(tokens)):
            deep = ends[ends >= length]
            longer = deep[self._tokens[deep - length] == tokens[-1 - length]]
            if not len(longer):
                break
            ends, length = longer, length + 1
        end = int(ends[-1])
        while length < min(LONGEST_MATCH, end + 1) and tokens[end - length] == tokens[-1 - length]:
            length += 1
        return min(length, LONGEST_MATCH), end + 1
