"""From tokens to text, one at a time. A character or a stop string may span tokens."""

import codecs

from tailrace.text.scanning import Scanner


class Detokenizer:
    def __init__(self, stop: tuple[str, ...]) -> None:
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner(stop)
        self.stopped_by: str | None = None

    def feed(self, data: bytes, *, last: bool = False) -> str:
        """The text that is now certain."""
        text, self.stopped_by = self._scanner.feed(self._characters.decode(data, last))
        return text + self._scanner.held if last and self.stopped_by is None else text
