"""The APIs that generate, by their path."""

from collections.abc import Callable

import msgspec

from tailrace.api import chat, completions, messages, responses
from tailrace.api.reply import Caller, Json, Reply
from tailrace.engine.engine import Engine

Dialect = Callable[[Engine, Json, Caller], Reply]

DIALECTS: dict[str, tuple[Dialect, type[msgspec.Struct]]] = {
    "/v1/chat/completions": (chat.ChatCompletion, chat.Body),
    "/v1/completions": (completions.Completion, completions.Body),
    "/v1/responses": (responses.Response, responses.Body),
    "/v1/messages": (messages.AnthropicMessage, messages.Body),
}
