"""OpenAI's `/v1/responses`, without stored state."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace.api.body import convert, note_ignored, parse
from tailrace.api.conversation import Conversation, Exchange, message, require_json, single_choice
from tailrace.api.errors import Failure, error_body
from tailrace.api.reply import Caller, Event, Json, Reply
from tailrace.api.tools import MAX_TOOLS, Tool, ToolName
from tailrace.api.turn import Block, Call
from tailrace.core.errors import InvalidRequest
from tailrace.core.outputs import Result
from tailrace.engine.engine import Engine
from tailrace.text.reply import Text

_STATELESS = "nothing is stored here: send the whole conversation as input"
_REFUSED = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), _STATELESS),
    "top_logprobs": "logprobs are given by /v1/chat/completions",
}


class Part(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: ToolName
    arguments: str


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Part]


class Thought(Struct, tag="reasoning"):
    content: list[Part] | None = None


class FunctionTool(Tool, kw_only=True):
    type: Literal["function"]


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None


class TextOptions(Struct):
    format: Format | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class Body(Struct, kw_only=True):
    input: str | list[dict[str, Any]]
    model: str = ""
    user: str = ""
    instructions: str | None = None
    stream: bool = False
    store: bool = False  # The reply says that it was not stored.
    metadata: dict[str, str] = {}
    truncation: Literal["disabled"] = "disabled"
    max_output_tokens: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] = {}


def _text(content: str | list[Part] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def _messages(body: Body) -> list[Json]:
    messages = [message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, message("user", body.input)]
    typed = [{"type": "message"} | item for item in body.input]
    thought = ""
    for item in convert(typed, list[Message | FunctionCall | FunctionOutput | Thought], "input"):
        match item:
            case Thought():
                thought = _text(item.content)
                continue
            case Message():
                messages.append(message(item.role, _text(item.content)))
            case FunctionOutput():
                messages.append(
                    message("tool", _text(item.output)) | {"tool_call_id": item.call_id}
                )
            case FunctionCall():
                called = message("assistant", "", [(item.call_id, item.name, item.arguments)])
                if messages and messages[-1]["role"] == "assistant":
                    messages[-1].setdefault("tool_calls", []).extend(called["tool_calls"])
                else:
                    messages.append(called)
        if thought and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"], thought = thought, ""
    return messages


def _with_function_tools_only(body: Json) -> Json:
    """Coding agents offer hosted tools, such as web search, to every server, and work without.

    The reply's `tools` shows which were given to the model.
    """
    kept = []
    for tool in convert(body.get("tools", []), list[dict[str, Any]], "tools"):
        if isinstance(kind := tool.get("type"), str) and kind != "function":
            note_ignored(f"tools of type {kind}")
        else:
            kept.append(tool)
    return body | {"tools": kept}


class Response(Reply):
    def __init__(self, engine: Engine, body: Json, caller: Caller) -> None:
        fields, settings = parse(_with_function_tools_only(body), Body, _REFUSED)
        single_choice(settings)
        limit = fields.max_output_tokens
        if limit and settings.setdefault("max_tokens", limit) != limit:
            raise InvalidRequest("it differs from max_tokens", "max_output_tokens")
        if (form := fields.text and fields.text.format) and form.type != "text":
            require_json(settings, form.schema, "text.format")
        choice = fields.tool_choice
        conversation = Conversation(
            messages=_messages(fields),
            settings=settings,
            tools=[*fields.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.name,
            parallel_calls=fields.parallel_tool_calls,
            variables=fields.chat_template_kwargs,
        )
        if fields.reasoning:
            conversation.think(caller.rules.template_for(engine), effort=fields.reasoning.effort)
        self._body, self._given = fields, body
        self._exchange = Exchange(engine, conversation, caller)
        self._sequence = itertools.count()
        super().__init__(engine, caller, [self._exchange.job], fields.stream)

    async def whole(self) -> Json:
        return self._final(await self._exchange.whole())

    async def events(self) -> AsyncIterator[Event]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))
        index = -1
        async for _, changes in self._exchange.changes():
            for item, text, opened in changes:
                if opened:
                    for event in self._close(index, "completed"):
                        yield event
                    index += 1
                    for event in self._open(index, item):
                        yield event
                if text:
                    yield self._event(f"{_stream_of(item)}.delta", delta=text, **self._place(index))
        final = self._final(self._exchange.job.partial())
        for event in self._close(index, final["status"]):
            yield event
        yield self._event(final["status"], response=final)

    def error_event(self, failure: Failure) -> Event:
        details = {"code": failure.code, "message": failure.message, "param": failure.field}
        numbered = {"sequence_number": next(self._sequence)}
        return Event(error_body(failure) | details | numbered, "error")

    def _event(self, kind: str, **data: object) -> Event:
        name = f"response.{kind}"
        return Event({"type": name, "sequence_number": next(self._sequence), **data}, name)

    def _place(self, index: int) -> Json:
        place: Json = {"item_id": f"item_{self.jobs[0].id}_{index}", "output_index": index}
        item = self._exchange.turns[0].items[index]
        return place if isinstance(item, Call) else place | {"content_index": 0, "logprobs": []}

    def _open(self, index: int, item: Block | Call) -> Iterator[Event]:
        emptied: Json = {"arguments": ""} if isinstance(item, Call) else {"content": []}
        added = self._item(index, "in_progress") | emptied
        yield self._event("output_item.added", output_index=index, item=added)
        if isinstance(item, Block):
            yield self._event(
                "content_part.added", part=_part(item) | {"text": ""}, **self._place(index)
            )

    def _close(self, index: int, status: str) -> Iterator[Event]:
        if index < 0:
            return
        item, place = self._exchange.turns[0].items[index], self._place(index)
        if isinstance(item, Call):
            yield self._event(
                f"{_stream_of(item)}.done", name=item.name, arguments=item.arguments, **place
            )
        else:
            yield self._event(f"{_stream_of(item)}.done", text=item.text, **place)
            yield self._event("content_part.done", part=_part(item), **place)
        yield self._event("output_item.done", output_index=index, item=self._item(index, status))

    def _item(self, index: int, status: str) -> Json:
        item = self._exchange.turns[0].items[index]
        common = {"id": self._place(index)["item_id"], "status": status}
        if isinstance(item, Call):
            call = {"call_id": item.id, "name": item.name, "arguments": item.arguments}
            return {"type": "function_call", **common, **call}
        if item.kind is Text:
            return {"type": "message", **common, "role": "assistant", "content": [_part(item)]}
        return {"type": "reasoning", **common, "summary": [], "content": [_part(item)]}

    def _response(self, status: str) -> Json:
        body = self._body
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning")
        return {
            "id": f"resp_{self.jobs[0].id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tools": msgspec.to_builtins(body.tools),
            "tool_choice": self._given.get("tool_choice", "auto"),
            **{name: self._given.get(name) for name in echoed},
        }

    def _final(self, result: Result) -> Json:
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        count, usage = len(self._exchange.turns[0].items), result.usage
        return self._response(status) | {
            "output": [
                self._item(i, status if i == count - 1 else "completed") for i in range(count)
            ],
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            **({"eos_reason": "loop_detected"} if result.finish_reason == "loop" else {}),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {
                    "reasoning_tokens": self._exchange.reasoning_tokens(result)
                },
                "total_tokens": usage.total_tokens,
            },
        }


def _stream_of(item: Block | Call) -> str:
    if isinstance(item, Call):
        return "function_call_arguments"
    return "output_text" if item.kind is Text else "reasoning_text"


def _part(block: Block) -> Json:
    part: Json = {"type": _stream_of(block), "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind is Text else part
