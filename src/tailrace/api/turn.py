"""A chat reply as blocks of text and tool calls, which each dialect only has to rename."""

import secrets
import string
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tailrace.core.outputs import FinishReason
from tailrace.text.reply import Part, Reasoning, ReplyParser, Text
from tailrace.text.tool_calls import Arguments, CallStart


@dataclass
class Call:
    name: str
    arguments: str = ""
    # Mistral's templates insist on nine letters and digits.
    id: str = field(
        default_factory=lambda: "".join(secrets.choice(string.ascii_letters) for _ in range(9))
    )


@dataclass
class Block:
    """A stretch of reasoning or of text."""

    kind: type[Reasoning | Text]
    text: str = ""


class Change(NamedTuple):
    """`text` has been added to a choice's block or call, which may have just been opened."""

    item: Block | Call
    text: str
    opened: bool


class Turn:
    """One choice's reply so far."""

    def __init__(self, parser: ReplyParser, most_calls: int | None) -> None:
        self.items: list[Block | Call] = []
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None
        self._parser, self._most_calls = parser, most_calls
        self._dropping = False

    @property
    def calls(self) -> list[Call]:
        return [item for item in self.items if isinstance(item, Call)]

    def joined(self, kind: type[Reasoning | Text]) -> str:
        return "".join(i.text for i in self.items if isinstance(i, Block) and i.kind is kind)

    def feed(self, text: str, finish_reason: FinishReason | None) -> list[Change]:
        parts = self._parser.feed(text, last=finish_reason is not None)
        changes = [change for part in parts if (change := self._add(part))]
        called = finish_reason == "stop" and self.calls
        self.finish_reason = "tool_calls" if called else finish_reason
        return changes

    def _add(self, part: Part) -> Change | None:
        last = self.items[-1] if self.items else None
        if isinstance(part, CallStart):
            self._dropping = len(self.calls) == self._most_calls
            if self._dropping:
                return None
            self.items.append(Call(part.name))
            return Change(self.items[-1], "", True)
        if isinstance(part, Arguments):
            if self._dropping or not isinstance(last, Call):
                return None
            last.arguments += part.text
            return Change(last, part.text, False)
        if isinstance(last, Block) and last.kind is type(part):
            last.text += part.text
            return Change(last, part.text, False)
        self.items.append(Block(type(part), part.text))
        return Change(self.items[-1], part.text, True)
