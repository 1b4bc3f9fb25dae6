"""Finds banned strings among the tokens that have not yet been sent."""

import bisect
import codecs
import itertools

from tailrace.text.scanning import first_match, undecided_from


def _fold(text: str) -> str:
    """Lower case, with every character kept at its index."""
    return "".join(character.lower()[0] for character in text)


class BannedStrings:
    def __init__(self, phrases: tuple[str, ...]) -> None:
        self._phrases = [_fold(phrase) for phrase in phrases]

    def check(self, tokens: list[bytes]) -> tuple[int, bool]:
        """Returns how many leading tokens are clear, and whether a banned string starts next."""
        # A character that is not yet whole stays in the decoder, and so is never counted clear.
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(b"".join(tokens))
        folded = _fold(text)
        match = first_match(folded, self._phrases)
        start = match[0] if match else undecided_from(folded, self._phrases)
        clear_bytes = len(text[:start].encode(errors="surrogateescape"))
        ends = list(itertools.accumulate(map(len, tokens)))
        clear = bisect.bisect_right(ends, clear_bytes)
        while not match and 0 < clear < len(tokens) and _continues_a_character(tokens[clear]):
            clear -= 1
        return clear, match is not None


def _continues_a_character(token: bytes) -> bool:
    return b"\x80" <= token[:1] < b"\xc0"
