"""The one chat request that every dialect becomes, and the one stream of parts that it gives."""

import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace.api import tools
from tailrace.api.body import note_ignored
from tailrace.api.reply import Caller, Json
from tailrace.api.rules import Rules
from tailrace.api.tools import Tool
from tailrace.api.turn import Change, Turn
from tailrace.core.errors import InvalidRequest
from tailrace.core.outputs import Delta, Result
from tailrace.core.settings import GRAMMAR_SETTINGS
from tailrace.engine.engine import Engine
from tailrace.text.reply import Reasoning, ReplyParser
from tailrace.text.tool_calls import Syntax, syntax_of


@dataclass(kw_only=True)
class Conversation:
    messages: list[Json]  # As chat templates expect them.
    settings: dict[str, Any]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    parallel_calls: bool = True
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_prefix: str = ""

    def prompt(self, engine: Engine, rules: Rules) -> tuple[list[Json], Json]:
        """The messages as the template needs them, and the other arguments that shape a prompt."""
        messages, template = self.messages, rules.template_for(engine)
        variables = rules.default_variables | self.variables | rules.forced_variables
        if "developer" not in template:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        offered = [] if self.tool_choice == "none" else [tool.definition() for tool in self.tools]
        if "tools_json" in template:
            messages, variables = tools.with_json(messages, offered, variables)
        elif not re.search(r"\btools\b", template):
            messages, offered = tools.spelt_out(messages, offered), []
        return messages, {
            "tools": offered or None,
            "chat_template": rules.template,
            "chat_template_kwargs": variables,
            "response_prefix": self.response_prefix,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }

    def think(
        self,
        template: str,
        *,
        enabled: bool | None = None,
        effort: str | None = None,
        verbosity: str | None = None,
    ) -> None:
        """Passes a dialect's reasoning controls to the template, if it has any use for them."""
        controls = {"enable_thinking": enabled, "reasoning_effort": effort, "verbosity": verbosity}
        for name, value in controls.items():
            if value is not None and name in template:
                self.variables.setdefault(name, value)
            elif value:
                note_ignored(name)


def message(role: str, content: str, calls: list[tuple[str, str, object]] | None = None) -> Json:
    """`calls` are the id, name and arguments of each. Templates expect arguments as objects."""
    built: Json = {"role": role, "content": content}
    if calls:
        built["tool_calls"] = [
            {
                "id": call,
                "type": "function",
                "function": {"name": name, "arguments": _parsed(given)},
            }
            for call, name, given in calls
        ]
    return built


def _parsed(arguments: object) -> object:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def single_choice(settings: dict[str, Any]) -> None:
    if settings.get("n", 1) != 1:
        raise InvalidRequest("this API has room for one choice", "n")


def require_json(settings: dict[str, Any], schema: Json | None, field: str) -> None:
    """With no schema, any object will do."""
    if any(settings.get(name) for name in GRAMMAR_SETTINGS):
        raise InvalidRequest("it cannot be combined with another constraint on the text", field)
    settings["json_schema"] = schema or {"type": "object"}


class Exchange:
    """A conversation that has been given to the engine."""

    def __init__(self, engine: Engine, conversation: Conversation, caller: Caller) -> None:
        self._engine, self._conversation = engine, conversation
        self._rules = rules = caller.rules
        self._template = template = rules.template_for(engine)
        settings = dict(conversation.settings)
        self._syntax: Syntax | None = None
        if settings.get("max_tokens") == 0:
            del settings["max_tokens"]
        settings = rules.settings(settings)
        if rules.template_stops and isinstance(stop := settings.get("stop", []), list):
            settings["stop"] = [*stop, *rules.template_stops]
        if conversation.tool_choice == "required":
            schema = tools.calls_schema(
                conversation.tools, conversation.named_tool, conversation.parallel_calls
            )
            require_json(settings, schema, "tool_choice")
            self._syntax = "json"
        self._constrained = any(settings.get(name) for name in GRAMMAR_SETTINGS)
        if conversation.tools and conversation.tool_choice == "auto":
            if self._constrained:
                problem = "structured output leaves no room for a call; set it to none"
                raise InvalidRequest(problem, "tool_choice")
            self._syntax = rules.tool_syntax or syntax_of(template)
            settings["skip_special_tokens"] = False  # Some models open a call with one.
            if any(tool.strict for tool in conversation.tools):
                note_ignored("tools.strict")  # Only forced calls are held to their schema.
        messages, arguments = conversation.prompt(engine, rules)
        self.job = caller.submit(engine.chat, messages, settings, **arguments)
        self.turns: list[Turn] = []

    async def changes(self) -> AsyncIterator[tuple[Delta, list[Change]]]:
        self._open_turns(self.job.partial())
        async for delta in self.job:
            yield delta, self.turns[delta.index].feed(delta.text, delta.finish_reason)

    async def whole(self) -> Result:
        result = await self.job
        self._open_turns(result)
        for turn, choice in zip(self.turns, result.choices, strict=True):
            turn.feed(choice.text, choice.finish_reason)
        return result

    def reasoning_tokens(self, result: Result) -> int:
        """Those of the first choice, up to and including the tag that ends its reasoning."""
        if not self.turns[0].joined(Reasoning):
            return 0
        text, end = b"", self._rules.reasoning_tags[1].encode()
        for count, token in enumerate(result.token_ids, 1):
            text = text[-len(end) :] + self._engine.token_bytes(token)
            if end in text:
                return count
        return len(result.token_ids)

    def _open_turns(self, result: Result) -> None:
        rules, (opening, closing) = self._rules, self._rules.reasoning_tags
        reasons = closing in self._template if rules.reasons is None else rules.reasons
        may_think = reasons and not self._constrained
        prompt_end = b"".join(map(self._engine.token_bytes, result.prompt_token_ids[-8:]))
        if (opened := rules.starts_in_reasoning) is None:
            opened = prompt_end.rstrip().endswith(opening.encode())
        schemas = {tool.name: tool.parameters or {} for tool in self._conversation.tools}
        self.turns = [
            Turn(
                ReplyParser(
                    may_think=may_think,
                    thinking=may_think and opened,
                    tags=rules.reasoning_tags,
                    syntax=self._syntax,
                    schemas=schemas,
                ),
                None if self._conversation.parallel_calls else 1,
            )
            for _ in result.choices
        ]
