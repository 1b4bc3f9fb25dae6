"""OpenAI's `/v1/chat/completions`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.api import openai
from tailrace.api.body import note_ignored, parse
from tailrace.api.conversation import Conversation, Exchange, message
from tailrace.api.reply import Caller, Event, Json, Reply, spelling_out
from tailrace.api.tools import MAX_TOOLS, Tool, ToolName
from tailrace.api.turn import Call, Change, Turn
from tailrace.core.errors import InvalidRequest
from tailrace.core.outputs import Choice, Logprob
from tailrace.engine.engine import Engine
from tailrace.text.reply import Reasoning, Text

_REFUSED = openai.REFUSED | {
    "audio": "only text is generated",
    "echo": "it works only in /v1/completions",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "web_search_options": "there is no web search",
}


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Function(Struct):
    name: ToolName
    arguments: str | dict[str, Any] = ""


class ToolCall(Struct):
    function: Function
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        text = self.content or ""
        if not isinstance(text, str):
            text = "\n".join(part.text for part in text)
        calls = [
            (call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()
        ]
        extras = {
            name: getattr(self, name) for name in ("name", "reasoning_content", "tool_call_id")
        }
        return message(self.role, text, [*calls]) | {
            k: v for k, v in extras.items() if v is not None
        }


class FunctionTool(Struct):
    type: Literal["function"]
    function: Tool


class ReasoningControls(Struct):
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None


class Body(openai.Common, kw_only=True):
    messages: list[Message]
    logprobs: bool | openai.Alternatives = False
    top_logprobs: openai.Alternatives = 0
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    verbosity: str | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningControls | bool | str | None = None
    template_vars: dict[str, Any] = {}
    response_prefix: str = ""
    modalities: list[Literal["text"]] = []


class ChatCompletion(Reply):
    def __init__(self, engine: Engine, body: Json, caller: Caller) -> None:
        fields, settings = parse(body, Body, _REFUSED)
        self._body = fields
        if fields.logprobs:
            counted = 0 if fields.logprobs is True else fields.logprobs
            settings["logprobs"] = fields.top_logprobs or counted
        elif fields.top_logprobs:
            raise InvalidRequest("it needs logprobs to be true", "top_logprobs")
        self._wanted = fields.apply(settings)
        choice = fields.tool_choice
        conversation = Conversation(
            messages=[each.for_template() for each in fields.messages],
            settings=settings,
            tools=[tool.function for tool in fields.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=fields.parallel_tool_calls,
            variables=fields.chat_template_kwargs | fields.template_vars,
            response_prefix=fields.response_prefix,
            add_generation_prompt=fields.add_generation_prompt,
            continue_final_message=fields.continue_final_message,
        )
        template = caller.rules.template_for(engine)
        conversation.think(
            template,
            enabled=fields.enable_thinking,
            effort=fields.reasoning_effort,
            verbosity=fields.verbosity,
        )
        if isinstance(controls := fields.reasoning, ReasoningControls):
            conversation.think(template, enabled=controls.enabled, effort=controls.effort)
            if controls.max_tokens:
                note_ignored("reasoning.max_tokens")
        elif controls is not None:
            note_ignored("reasoning")
        self._exchange = Exchange(engine, conversation, caller)
        super().__init__(engine, caller, [self._exchange.job], fields.stream)

    async def whole(self) -> Json:
        result = await self._exchange.whole()
        scores = sum(len(choice.logprobs) for choice in result.choices)
        tables = await spelling_out(
            scores, lambda: [self._logprobs(c.logprobs) for c in result.choices]
        )
        choices = [
            {
                "index": index,
                "message": _message(self._exchange.turns[chosen]),
                "logprobs": tables[chosen],
                "stop_str": self._stop_text(result.choices[chosen]),
                **openai.ending(
                    self._exchange.turns[chosen].finish_reason, result.choices[chosen].stopped_by
                ),
            }
            for index, chosen in enumerate(openai.best(result.choices, self._wanted))
        ]
        return self._envelope("chat.completion", choices) | {"usage": openai.usage([result])}

    async def events(self) -> AsyncIterator[Event]:
        for index in range(self._wanted):
            yield self._chunk(index, {"role": "assistant", "content": ""})
        async for delta, changes in self._exchange.changes():
            turn = self._exchange.turns[delta.index]
            pieces = [_piece(turn, change) for change in changes] or [{}] * bool(delta.logprobs)
            for number, piece in enumerate(pieces):
                logprobs = self._logprobs(delta.logprobs) if number == 0 else None
                yield self._chunk(delta.index, piece, logprobs)
            if turn.finish_reason:
                yield self._chunk(delta.index, {}, reason=turn.finish_reason)
        if self._body.wants_usage:
            usage = openai.usage([self._exchange.job.partial()])
            yield Event(self._envelope("chat.completion.chunk", []) | {"usage": usage})
        yield openai.DONE

    def _chunk(
        self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None
    ) -> Event:
        ending = openai.streamed_ending(reason, self.jobs[0], index)
        choice = {"index": index, "delta": delta, "logprobs": logprobs, **ending}
        return Event(self._envelope("chat.completion.chunk", [choice]))

    def _stop_text(self, choice: Choice) -> str | None:
        if isinstance(choice.stopped_by, str):
            return choice.stopped_by
        if choice.finish_reason != "stop" or not choice.token_ids:
            return None
        return self.engine.token_bytes(choice.token_ids[-1]).decode(errors="replace")

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self.jobs[0].id}",
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _logprobs(self, scores: list[Logprob]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            data = self.engine.token_bytes(token)
            text = data.decode(errors="replace")
            return {"token": text, "token_id": token, "logprob": logprob, "bytes": list(data)}

        if not self._body.logprobs:
            return None
        content = [
            entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*t) for t in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None}


def _call(call: Call, arguments: str) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _message(turn: Turn) -> Json:
    built: Json = {"role": "assistant", "content": turn.joined(Text), "refusal": None}
    if reasoning := turn.joined(Reasoning):
        built["reasoning_content"] = reasoning
    if turn.calls:
        built["content"] = built["content"] or None
        built["tool_calls"] = [_call(call, call.arguments) for call in turn.calls]
    return built


def _piece(turn: Turn, change: Change) -> Json:
    item = change.item
    if not isinstance(item, Call):
        return {"content" if item.kind is Text else "reasoning_content": change.text}
    more = _call(item, "") if change.opened else {"function": {"arguments": change.text}}
    return {"tool_calls": [{"index": turn.calls.index(item), **more}]}
