"""From text, token ids or messages to the tokens of a prompt, off the event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tailrace.core.errors import ContextLengthExceeded, InvalidRequest, QueueFull
from tailrace.engine.grammars import GrammarCompiler
from tailrace.engine.sandboxes import Sandboxes
from tailrace.text.tasks import Render
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.vocabulary import Vocabulary

Value = TypeVar("Value")

_INLINE_CHARACTERS = 2048  # Quicker to tokenise than to hand to a thread.
_COUNTABLE_TOKENS = 1 << 20
_MOST_COUNTING = 256
_CONTINUE_HERE = "\ue000continue here\ue000"


class Chat(msgspec.Struct, frozen=True, kw_only=True):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    template: str = ""  # In place of the model's own.
    response_prefix: str = ""


Prompt = str | list[int] | Chat


def copied(value: object, shape: Any, field: str) -> Any:
    """A checked copy, so that the caller may go on to change the original."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=shape)
    except UnicodeEncodeError:
        raise InvalidRequest("the text holds a lone surrogate", field) from None
    except (msgspec.MsgspecError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequest(str(error).replace("`", ""), field) from None


def chat_prompt(
    messages: object,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    chat_template: str = "",
    response_prefix: str = "",
) -> Chat:
    chat = Chat(
        messages=copied(messages, list[dict[str, Any]], "messages"),
        tools=copied(tools, list[dict[str, Any]] | None, "tools"),
        variables=copied(chat_template_kwargs or {}, dict[str, Any], "chat_template_kwargs"),
        add_generation_prompt=add_generation_prompt and not continue_final_message,
        continue_final_message=continue_final_message,
        template=copied(chat_template, str, "chat_template"),
        response_prefix=copied(response_prefix, str, "response_prefix"),
    )
    if not chat.messages or not all(isinstance(each.get("role"), str) for each in chat.messages):
        raise InvalidRequest("at least one message is needed, and each needs a role", "messages")
    if taken := chat.variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise InvalidRequest(f"{min(taken)} has a field of its own", "chat_template_kwargs")
    if continue_final_message:
        if not isinstance(chat.messages[-1].get("content"), str):
            raise InvalidRequest("the last message has no text", "continue_final_message")
        chat.messages[-1]["content"] += _CONTINUE_HERE
    return chat


class Prompts:
    def __init__(self, folder: Path) -> None:
        self.vocabulary = Vocabulary(folder)
        self.tokenizer = Tokenizer(self.vocabulary)
        self.grammars = GrammarCompiler(folder)
        self._sandboxes = Sandboxes()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="tailrace-prompts")
        self._counting, self._counting_turn = 0, asyncio.Lock()

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._sandboxes.close()
        await self.grammars.sandboxes.close()

    async def in_thread(self, work: Callable[[], Value]) -> Value:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def count(self, prompt: Prompt, field: str, **options: bool) -> list[int]:
        """Tokens for their own sake. One call runs at a time, which leaves a thread for jobs."""
        if self._counting >= _MOST_COUNTING:
            raise QueueFull(f"{self._counting} texts wait to be tokenised. Try again shortly.")
        self._counting += 1
        try:
            async with self._counting_turn:
                return await self.tokens(prompt, _COUNTABLE_TOKENS, field, **options)
        finally:
            self._counting -= 1

    async def tokens(
        self,
        prompt: Prompt,
        context: int,
        field: str,
        *,
        add_bos: bool = True,
        parse_special: bool = True,
    ) -> list[int]:
        """Fewer than `context` tokens, or ContextLengthExceeded."""
        whole = True
        if isinstance(prompt, list):
            ids = prompt
        else:
            plain = add_bos and isinstance(prompt, str)  # A template writes its own BOS.
            text = prompt if isinstance(prompt, str) else await self._render(prompt)

            def encode() -> tuple[list[int], bool]:
                return self.tokenizer.encode_within(
                    text, context, add_special_tokens=plain, parse_special=parse_special
                )

            # The first text with specials spelt out opens a second tokeniser, which is slow.
            quick = len(text) < _INLINE_CHARACTERS and parse_special
            ids, whole = encode() if quick else await self.in_thread(encode)
        if len(ids) >= context:
            raise ContextLengthExceeded(
                f"it has {'' if whole else 'over '}{len(ids)} tokens, but the maximum context "
                f"length is {context} tokens, reply included. Shorten it.",
                field,
            )
        self.check_ids(ids, field)
        return ids

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        size = self.vocabulary.size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise InvalidRequest(f"{stray} is not a token id: they run from 0 to {size - 1}", field)

    async def _render(self, chat: Chat) -> str:
        config = self.vocabulary.config
        if not (chat.template or config.templates):
            raise InvalidRequest(
                "this model has no chat template; send a prompt instead", "messages"
            )
        name = "tool_use" if chat.tools and "tool_use" in config.templates else "default"
        variables = {
            **config.special_tokens,
            **chat.variables,
            "messages": chat.messages,
            "tools": chat.tools,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        template = chat.template or config.templates[name]
        text = await self._sandboxes.run(Render(template, variables), "messages")
        if not chat.continue_final_message:
            return text + chat.response_prefix
        if _CONTINUE_HERE not in text:
            raise InvalidRequest("the template drops the last message", "continue_final_message")
        return text.rpartition(_CONTINUE_HERE)[0] + chat.response_prefix
