"""Finds phrases in text that arrives in pieces."""

from collections.abc import Iterable


def first_match(text: str, phrases: Iterable[str]) -> tuple[int, str] | None:
    """The start and the text of the phrase that is complete first."""
    found = [(at + len(phrase), at, phrase) for phrase in phrases if (at := text.find(phrase)) >= 0]
    return min(found)[1:] if found else None


def undecided_from(text: str, phrases: Iterable[str]) -> int:
    """Where the longest tail of `text` that could grow into a phrase starts."""
    earliest = len(text)
    for phrase in phrases:
        start = text.find(phrase[0], max(0, len(text) - len(phrase) + 1), earliest)
        while start >= 0 and not phrase.startswith(text[start:]):
            start = text.find(phrase[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class Scanner:
    """Passes text on up to a phrase, and holds back whatever may be the start of one."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.phrases = tuple(phrases)
        self.held = ""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Returns the clear text, and the phrase if one was found. What follows it is `held`."""
        text = self.held + piece
        if match := first_match(text, self.phrases):
            start, phrase = match
            self.held = text[start + len(phrase) :]
            return text[:start], phrase
        start = undecided_from(text, self.phrases)
        self.held = text[start:]
        return text[:start], None
