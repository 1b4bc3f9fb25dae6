"""What a job gives its reader."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "loop", "cancelled", "timeout", "error"]
JobState = Literal["pending", "active", "parked"]


class Logprob(Struct, frozen=True, gc=False):
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this position, best first."""


class Delta(Struct, frozen=True, kw_only=True):
    """All that one choice has produced since it was last read."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None


class Choice(Struct, frozen=True, kw_only=True):
    text: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    stopped_by: str | int | None
    """The stop string or token id that ended it, unless that was EOS."""


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Timings(Struct, frozen=True, kw_only=True):
    """In seconds. The first three follow one another."""

    queue: float
    prefill: float
    decode: float
    longest_gap: float


class Result(Struct, frozen=True, kw_only=True):
    """A job's output. `text` and `token_ids` are those of its first choice."""

    choices: list[Choice]
    finish_reason: FinishReason | None
    usage: Usage
    timings: Timings
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob]
    """If asked for, one for each token of the prompt after the first."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids


class Embeddings(Struct, frozen=True, kw_only=True):
    vectors: list[list[float]]
    tokens: int
    """Read in all, after each text was cut to the model's length."""


class JobInfo(Struct, frozen=True, kw_only=True):
    id: str
    request_id: str
    owner: str
    state: JobState
    age: float
    prompt_tokens: int
    completion_tokens: int
    pages: int


class Snapshot(Struct, frozen=True, kw_only=True):
    """A job is listed until the worker has let go of it."""

    pending: list[JobInfo]
    active: list[JobInfo]
    parked: list[JobInfo]
    pages_in_use: int
    pages_total: int
    worker_pid: int | None
    worker_restarts: int
    problem: str | None
    """Why the engine is unhealthy, or None."""


class ModelInfo(Struct, frozen=True, kw_only=True):
    """The model, and what each `auto` option came to."""

    name: str
    context: int
    weights: str
    weight_bytes: int
    cache_mode: str
    cache_tokens: int
    cache_bytes: int
    threads: int
    instruction_set: str
    devices: str = "cpu"
    """Such as `cpu`, or `cuda:0 (layers: 20), cuda:1 (layers: 12)`."""
    unread_timeout: float
    chat_template: str
