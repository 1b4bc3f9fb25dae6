"""Splits a chat reply into reasoning, text and tool calls as it arrives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tailrace.text.scanning import Scanner
from tailrace.text.tool_calls import CallPart, CallReader, Syntax

THINK, END_THINK = "<think>", "</think>"

_OPENERS: dict[Syntax, str] = {
    "hermes": "<tool_call>",
    "xml": "<tool_call>",
    "llama3": "<|python_tag|>",
    "mistral": "[TOOL_CALLS]",
}
_CLOSER = "</tool_call>"
_BETWEEN_CALLS = " \t\r\n[],;"


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


Part = Reasoning | Text | CallPart


class ReplyParser:
    """The parts that it finds do not depend on how the text is split."""

    def __init__(
        self,
        *,
        may_think: bool = False,
        thinking: bool = False,
        tags: tuple[str, str] = (THINK, END_THINK),
        syntax: Syntax | None = None,
        schemas: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._may_think, self._syntax, self._schemas = may_think, syntax, schemas or {}
        self._think, self._end_think = tags
        self._opener = _OPENERS.get(syntax) if syntax else None
        self._pending = ""
        self._parts: list[Part] = []
        self._call = CallReader(self._schemas)
        self._call_prefix = ""  # Given back if what follows it turns out to be no call.
        self._blank = ""  # Whitespace that is dropped if a tag comes next.
        self._state = self._reasoning_start if thinking else self._start

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        self._pending += text
        while self._state(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    # Each state returns whether there is more to do with the text so far.

    def _start(self, last: bool) -> bool:
        head = self._pending.lstrip()
        if self._may_think and head.startswith(self._think):
            self._pending, self._state = head.removeprefix(self._think), self._reasoning_start
        elif self._may_think and self._think.startswith(head) and not last:
            return False
        else:
            self._state = self._answer_start
        return True

    def _reasoning_start(self, _: bool) -> bool:
        self._pending = self._pending.lstrip()
        if self._pending:
            self._state = self._reasoning
        return bool(self._pending)

    def _reasoning(self, last: bool) -> bool:
        if found := self._pass_on(Reasoning, self._end_think, last):
            self._blank, self._state = "", self._after_reasoning
        return found

    def _after_reasoning(self, _: bool) -> bool:
        self._pending = self._pending.lstrip()
        if self._pending:
            self._state = self._answer_start
        return bool(self._pending)

    def _answer_start(self, last: bool) -> bool:
        if self._syntax == "json":
            self._state = self._between_calls
        elif self._syntax == "llama3" and not self._pending.strip() and not last:
            return False
        elif self._syntax == "llama3" and self._pending.lstrip().startswith("{"):
            self._begin_call("")
        else:
            self._state = self._text
        return True

    def _text(self, last: bool) -> bool:
        if found := self._pass_on(Text, self._opener, last):
            self._call_prefix, self._blank = self._blank + (self._opener or ""), ""
            self._state = self._after_opener
        return found

    def _after_opener(self, last: bool) -> bool:
        rest = self._pending.lstrip(_BETWEEN_CALLS)
        if not (rest or last):
            return False
        skipped, self._pending = self._pending[: len(self._pending) - len(rest)], rest
        self._begin_call(self._call_prefix + skipped)
        return True

    def _begin_call(self, prefix: str) -> None:
        self._call, self._call_prefix, self._state = (
            CallReader(self._schemas),
            prefix,
            self._in_call,
        )

    def _in_call(self, last: bool) -> bool:
        call = self._call
        self._parts += call.feed(self._pending)
        self._pending = ""
        if last and not call.done:
            call.finish()
        if not call.done:
            return False
        self._pending = call.rest
        self._state = self._between_calls if call.started else self._text
        if not call.started and self._call_prefix:
            self._parts.append(Text(self._call_prefix))
        return True

    def _between_calls(self, last: bool) -> bool:
        rest = self._pending.lstrip()
        tags = [_CLOSER, self._opener] if self._opener else []
        if tag := next((tag for tag in tags if rest.startswith(tag)), None):
            self._pending = rest.removeprefix(tag)
            if tag != _CLOSER:
                self._call_prefix, self._state = tag, self._after_opener
        elif not rest or (not last and any(tag.startswith(rest) for tag in tags)):
            return False
        elif rest[0] in _BETWEEN_CALLS:
            self._pending = rest[1:]
        elif rest[0] == "{":
            self._pending = rest
            self._begin_call("")
        else:
            self._pending, self._state = rest, self._text
        return True

    def _pass_on(self, kind: type[Text | Reasoning], tag: str | None, last: bool) -> bool:
        """Emits the pending text up to `tag`, and returns whether the tag was found."""
        scanner = Scanner([tag] if tag else [])
        clear, found = scanner.feed(self._pending)
        text, self._pending = self._blank + clear, scanner.held
        if last and not found:
            text, self._pending = text + self._pending, ""
        keep = len(text.rstrip()) if found or (tag and not last) else len(text)
        self._blank = text[keep:]
        if keep:
            self._parts.append(kind(text[:keep]))
        return found is not None
