"""What OpenAI's chat and text completions have in common."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.api.body import convert
from tailrace.api.conversation import require_json
from tailrace.api.reply import Event, Json
from tailrace.core.errors import InvalidRequest
from tailrace.core.outputs import Choice, Result
from tailrace.engine.engine import Engine

Alternatives = Annotated[int, Meta(ge=0, le=20)]

DONE = Event("[DONE]")
REFUSED = {"use_beam_search": "beam search is not supported"}


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class Common(Struct, kw_only=True):
    model: str = ""  # One model is served, under any name.
    user: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    best_of: Annotated[int, Meta(ge=1, le=128)] = 1

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def apply(self, settings: dict[str, Any]) -> int:
        """Adds the settings that these fields imply. Returns how many choices the client gets."""
        form = self.response_format
        if form and form.type == "json_object":
            require_json(settings, None, "response_format")
        elif form and form.type == "json_schema":
            if not form.json_schema:
                raise InvalidRequest("it is required", "response_format.json_schema")
            wrapped = "schema" in form.json_schema or "name" in form.json_schema
            named = convert(form.json_schema, NamedSchema, "response_format.json_schema")
            require_json(settings, named.schema if wrapped else form.json_schema, "response_format")

        wanted: int = convert(settings.get("n", 1), int, "n")
        if self.best_of > 1 and self.best_of != wanted:
            if self.best_of < wanted or wanted < 1 or self.stream:
                raise InvalidRequest("it must be at least n, and cannot be streamed", "best_of")
            settings["n"] = self.best_of
            settings.setdefault("logprobs", 0)
        return wanted


def best(choices: list[Choice], wanted: int) -> list[int]:
    """The indices of the choices with the highest log-probability per token."""
    if len(choices) == wanted:
        return list(range(wanted))
    means = [sum(each.logprob for each in c.logprobs) / max(1, len(c.logprobs)) for c in choices]
    return sorted(range(len(choices)), key=lambda index: -means[index])[:wanted]


def ending(reason: str | None) -> Json:
    """OpenAI has no word for a loop, so it goes beside the nearest."""
    if reason == "loop":
        return {"finish_reason": "length", "eos_reason": "loop_detected"}
    return {"finish_reason": reason}


def usage(results: list[Result]) -> Json:
    return {
        "prompt_tokens": sum(result.usage.prompt_tokens for result in results),
        "completion_tokens": sum(result.usage.completion_tokens for result in results),
        "total_tokens": sum(result.usage.total_tokens for result in results),
        "prompt_tokens_details": {"cached_tokens": sum(r.usage.cached_tokens for r in results)},
    }


def models(engine: Engine) -> Json:
    info = engine.info
    card = {"id": info.name, "object": "model", "created": 0, "owned_by": "tailrace"}
    return {"object": "list", "data": [card | {"max_model_len": info.context}]}
