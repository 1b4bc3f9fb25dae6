"""Tools: the schema of a forced call, and a prompt for models whose template knows none."""

import itertools
import json
from typing import Annotated, Any

from msgspec import Meta, Struct

from tailrace.api.reply import Json
from tailrace.core.errors import InvalidRequest

MAX_TOOLS = 512
_MOST_FORCED_CALLS = 8

ToolName = Annotated[str, Meta(min_length=1, max_length=128)]


class Tool(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


def calls_schema(tools: list[Tool], named: str | None, parallel: bool) -> Json:
    """A JSON list of calls, which any model can be held to, whatever syntax it was trained on."""
    chosen = [tool for tool in tools if named in (None, tool.name)]
    if not chosen:
        raise InvalidRequest(f"tools has no {named or 'tool'} to call", "tool_choice")
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/tool{i}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for i, tool in enumerate(chosen)
    ]
    return {
        "type": "array",
        "items": {"anyOf": calls},
        "minItems": 1,
        "maxItems": _MOST_FORCED_CALLS if parallel and not named else 1,
        "$defs": {
            f"tool{i}": _arguments(tool, f"#/$defs/tool{i}") for i, tool in enumerate(chosen)
        },
    }


def _arguments(tool: Tool, root: str) -> Any:
    """Unless its schema says otherwise, a call has only the parameters that are listed."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    schema.pop("$id", None)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return _rerooted(schema, root)


def _rerooted(value: Any, root: str) -> Any:
    if isinstance(value, list):
        return [_rerooted(item, root) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _rerooted(item, root) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_calls_as_text(message: Json) -> Json:
    calls = [
        f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>"
        for call in message.get("tool_calls", [])
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def with_json(messages: list[Json], tools: list[Json], variables: Json) -> tuple[list[Json], Json]:
    """Templates written for early TabbyAPI expect tools and calls as ready-made JSON."""
    messages = [
        each | {"tool_calls_json": _as_json(each["tool_calls"])} if "tool_calls" in each else each
        for each in messages
    ]
    return messages, {"tools_json": _as_json(tools) if tools else None} | variables


def spelt_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The same conversation with its tools, calls and results as plain text, in Hermes' tags."""
    plain: list[Json] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    guide = "\n".join(
        [
            "These tools are available to you:",
            *(_as_json(tool["function"]) for tool in tools),
            "To use one, write:",
            '<tool_call>\n{"name": "its name", "arguments": {its arguments}}\n</tool_call>',
        ]
    )
    if plain and plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{guide}"}, *plain[1:]]
    return [{"role": "system", "content": guide}, *plain]
