"""Reads tool calls out of a reply as it arrives, however the text is split."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Syntax = Literal["hermes", "xml", "llama3", "mistral", "json"]


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    """More JSON text for the call that started last."""

    text: str


CallPart = CallStart | Arguments

_NAME = r'"name"\s*:\s*("(?:[^"\\]|\\.)*")'
_JSON_HEAD = re.compile(
    rf'\s*\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?{_NAME}\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
)
_MISTRAL_HEAD = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*(?=\{)")
_XML_HEAD = re.compile(r"\s*<function=([^>\n]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_LONGEST_HEAD = 256


def syntax_of(template: str) -> Syntax:
    """A model whose template knows no tools is taught the Hermes form in its prompt."""
    if "<function=" in template and "<parameter=" in template:
        return "xml"
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "<|start_header_id|>" in template and "ipython" in template:
        return "llama3"
    return "hermes"


class _Nesting:
    """Follows a JSON object to its closing brace."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


class CallReader:
    """Reads one call. Once `done`, `rest` is the text after it, or all of it if it was no call."""

    def __init__(self, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        self.rest = ""
        self.done = self.started = False
        self._schemas = schemas
        self._read = self._head
        self._nesting = _Nesting()
        self._wrapped = False
        self._properties: Mapping[str, Any] = {}
        self._separator = "{"

    def feed(self, text: str) -> list[CallPart]:
        self.rest += text
        parts: list[CallPart] = []
        while not self.done and self._read(parts):
            pass
        return parts

    def finish(self) -> None:
        """The reply has ended. A call that was cut off leaves no text behind."""
        self.done = True
        if self.started:
            self.rest = ""

    def _start(self, name: object, parts: list[CallPart]) -> bool:
        self.started = isinstance(name, str) and name in self._schemas
        self.done = not self.started
        if self.started:
            parts.append(CallStart(str(name)))
        return self.started

    def _head(self, parts: list[CallPart]) -> bool:
        window = self.rest[:_LONGEST_HEAD]
        if match := _JSON_HEAD.match(window):
            name, self._wrapped, self._read = _loads(match[1]), True, self._arguments
        elif match := _MISTRAL_HEAD.match(window):
            name, self._read = match[1], self._arguments
        elif match := _XML_HEAD.match(window):
            name, self._read = match[1], self._parameter
            properties = self._schemas.get(name, {}).get("properties")
            self._properties = properties if isinstance(properties, dict) else {}
        elif window.lstrip().startswith("{"):
            return self._whole_object(parts)
        else:
            self.done = len(self.rest) >= _LONGEST_HEAD
            return False
        if self._start(name, parts):
            self.rest = self.rest[match.end() :]
        return True

    def _whole_object(self, parts: list[CallPart]) -> bool:
        """A call whose keys come in another order cannot be streamed."""
        if "}" not in self.rest or (end := _Nesting().end_in(self.rest)) is None:
            return False
        call = _loads(self.rest[:end])
        if self._start(call.get("name") if isinstance(call, dict) else None, parts):
            arguments = call.get("arguments", call.get("parameters", {}))
            text = (
                arguments
                if isinstance(arguments, str)
                else json.dumps(arguments, ensure_ascii=False)
            )
            parts.append(Arguments(text))
            self.rest, self.done = self.rest[end:], True
        return True

    def _arguments(self, parts: list[CallPart]) -> bool:
        end = self._nesting.end_in(self.rest)
        if self.rest:
            parts.append(Arguments(self.rest[:end]))
        self.rest = "" if end is None else self.rest[end:]
        if end is not None:
            self._nesting, self._read, self.done = _Nesting(1), self._wrapper, not self._wrapped
        return end is not None

    def _wrapper(self, parts: list[CallPart]) -> bool:
        end = self._nesting.end_in(self.rest)
        self.rest, self.done = "" if end is None else self.rest[end:], end is not None
        return False

    def _parameter(self, parts: list[CallPart]) -> bool:
        if self.rest.lstrip().startswith("</function>"):
            parts.append(Arguments("{}" if self._separator == "{" else "}"))
            self.rest, self.done = self.rest.partition("</function>")[2], True
            return False
        if "</parameter>" not in self.rest or not (match := _XML_PARAMETER.match(self.rest)):
            return False
        key, value = match[1], _typed(match[2], self._properties.get(match[1]))
        pair = json.dumps({key: value}, ensure_ascii=False)[1:-1]
        parts.append(Arguments(self._separator + pair))
        self.rest, self._separator = self.rest[match.end() :], ", "
        return True


def _loads(text: str) -> Any:
    """The text itself if it is not JSON."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False).encode()  # An escape may spell a lone surrogate.
    except (ValueError, RecursionError):
        return text
    return value


def _typed(text: str, schema: object) -> object:
    """XML parameters are bare text, and only the schema says whether `1` is a string."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind == "string" or (isinstance(kind, list) and "string" in kind and text != "null"):
        return text
    return _loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
