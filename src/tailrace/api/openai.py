"""What OpenAI's chat and text completions have in common."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.api.body import convert
from tailrace.api.conversation import require_json
from tailrace.api.reply import Event, Json
from tailrace.core.errors import InvalidRequest
from tailrace.core.outputs import Choice, Result
from tailrace.engine.job import Job

Alternatives = Annotated[int, Meta(ge=0, le=20)]

DONE = Event("[DONE]")
REFUSED = {"use_beam_search": "beam search is not supported"}


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json", "json_object", "json_schema"]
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
        if form and form.type in ("json", "json_object"):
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


def ending(reason: str | None, stopped_by: str | int | None = None) -> Json:
    """`eos_reason` is TabbyAPI's. OpenAI has no word for a loop, so it gets the nearest."""
    if reason is None:
        return {"finish_reason": None}
    if reason == "loop":
        return {"finish_reason": "length", "eos_reason": "loop_detected"}
    stop = "stop_string" if isinstance(stopped_by, str) else "stop_token"
    return {"finish_reason": reason, "eos_reason": "max_new_tokens" if reason == "length" else stop}


def streamed_ending(reason: str | None, job: Job, index: int) -> Json:
    return ending(reason, job.partial().choices[index].stopped_by if reason == "stop" else None)


def _rate(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 1) if tokens > 0 and seconds > 0 else 0.0


def usage(results: list[Result]) -> Json:
    """With TabbyAPI's times, which for a batch are those of its slowest prompt."""
    read = sum(result.usage.prompt_tokens for result in results)
    cached = sum(result.usage.cached_tokens for result in results)
    written = sum(result.usage.completion_tokens for result in results)
    times = max((r.timings for r in results), key=lambda t: t.queue + t.prefill + t.decode)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
        "prompt_time": round(times.prefill, 3),
        "prompt_tokens_per_sec": _rate(read - cached, times.prefill),
        "completion_time": round(times.decode, 3),
        "completion_tokens_per_sec": _rate(
            written - sum(len(r.choices) for r in results), times.decode
        ),
        "total_time": round(times.queue + times.prefill + times.decode, 3),
    }


def card(name: str, kind: str = "model", **more: object) -> Json:
    return {"id": name, "object": kind, "created": 0, "owned_by": "tailrace", **more}


def listing(items: Iterable[object]) -> Json:
    return {"object": "list", "data": list(items)}
