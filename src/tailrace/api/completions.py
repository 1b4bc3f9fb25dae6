"""OpenAI's `/v1/completions`."""

import asyncio
import codecs
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from tailrace.api import openai
from tailrace.api.body import convert, parse
from tailrace.api.reply import Caller, Event, Json, Reply, spelling_out
from tailrace.core.errors import InvalidRequest
from tailrace.core.outputs import Delta, Logprob, Result
from tailrace.engine.engine import Engine
from tailrace.engine.job import Job

MAX_PROMPTS = 128
_BATCH_SETTINGS_BYTES = 2 << 20  # Each prompt's job checks and carries its own copy.
_REFUSED = openai.REFUSED | {"suffix": "inserting text is not supported"}


class Body(openai.Common, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: openai.Alternatives | bool = False


def _prompts(prompt: str | list[Any]) -> Sequence[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    if len(prompt) > MAX_PROMPTS:
        raise InvalidRequest(f"a batch holds at most {MAX_PROMPTS} prompts", "prompt")
    batch: list[str | list[int]] = convert(prompt, list[str | list[int]], "prompt")
    return batch


class _Writer:
    """Turns one choice's deltas into OpenAI's, which count offsets in the whole text."""

    def __init__(self, engine: Engine, index: int, with_logprobs: bool) -> None:
        self._engine, self._index, self._with_logprobs = engine, index, with_logprobs
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def choice(self, text: str, scores: Sequence[Logprob | int], ending: Json) -> Json:
        """A bare token id is one that has no score: the first of the prompt."""
        logprobs = self._logprobs(scores) if self._with_logprobs else None
        return {"index": self._index, "text": text, "logprobs": logprobs, **ending}

    def _spelling(self, token: int) -> str:
        data = self._engine.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _logprobs(self, scores: Sequence[Logprob | int]) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for score in scores:
            token, logprob, top = score, None, None
            if isinstance(score, Logprob):
                token, logprob = score.token_id, score.logprob
                top = {
                    self._spelling(other): value for other, value in (*score.top, (token, logprob))
                }
            assert isinstance(token, int)
            table["tokens"].append(self._spelling(token))
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(top)
            table["text_offset"].append(self._offset)
            self._offset += len(self._characters.decode(self._engine.token_bytes(token)))
        return table


class Completion(Reply):
    def __init__(self, engine: Engine, body: Json, caller: Caller) -> None:
        self._body, settings = parse(body, Body, _REFUSED)
        logprobs, echo = self._body.logprobs, self._body.echo
        if logprobs is not False:
            settings["logprobs"] = int(logprobs)
        scoring_only = settings.get("max_tokens") == 0
        if echo and (scoring_only or logprobs is not False):
            settings["prompt_logprobs"] = int(logprobs)
        elif scoring_only:
            del settings["max_tokens"]
        self._wanted = self._body.apply(settings)
        settings = caller.rules.settings(settings)
        self._prompts = _prompts(self._body.prompt)
        if (
            len(self._prompts) > 1
            and len(self._prompts) * len(msgspec.json.encode(settings)) > _BATCH_SETTINGS_BYTES
        ):
            raise InvalidRequest("these settings are too large for so many prompts", "prompt")
        jobs: list[Job] = []
        try:
            for prompt in self._prompts:
                jobs.append(caller.submit(engine.generate, prompt, settings))
        except Exception:
            for job in jobs:
                job.cancel("a failure in its batch")
            raise
        super().__init__(engine, caller, jobs, self._body.stream)

    async def whole(self) -> Json:
        results: list[Result] = await asyncio.gather(*self.jobs)
        scores = sum(result.usage.total_tokens for result in results)
        choices = await spelling_out(
            scores * (self._body.logprobs is not False), lambda: self._choices(results)
        )
        return self._envelope(choices) | {"usage": openai.usage(results)}

    async def events(self) -> AsyncIterator[Event]:
        writers: dict[int, _Writer] = {}
        async for number, delta in self._deltas():
            index, text = number * self._wanted + delta.index, delta.text
            parts: list[Logprob | int] = [*delta.logprobs]
            if index not in writers:
                writers[index] = _Writer(self.engine, index, self._body.logprobs is not False)
                echoed, echoed_scores = self._echo(number, self.jobs[number].partial())
                text, parts = echoed + text, echoed_scores + parts
            if text or parts or delta.finish_reason:
                ending = openai.streamed_ending(delta.finish_reason, self.jobs[number], delta.index)
                write = functools.partial(writers[index].choice, text, parts, ending)
                yield Event(self._envelope([await spelling_out(len(parts), write)]))
        if self._body.wants_usage:
            results = [job.partial() for job in self.jobs]
            yield Event(self._envelope([]) | {"usage": openai.usage(results)})
        yield openai.DONE

    async def _deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Those of every job as they come, so that none is left unread for long."""
        if len(self.jobs) == 1:
            async for delta in self.jobs[0]:
                yield 0, delta
            return
        readers = [aiter(job) for job in self.jobs]

        async def read(number: int) -> tuple[int, Delta | None]:
            return number, await anext(readers[number], None)

        reading = {asyncio.create_task(read(number)) for number in range(len(readers))}
        try:
            while reading:
                done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    reading.remove(task)
                    number, following = task.result()
                    if following:
                        yield number, following
                        reading.add(asyncio.create_task(read(number)))
        finally:
            for task in reading:
                task.cancel()
            await asyncio.gather(*reading, return_exceptions=True)

    def _choices(self, results: list[Result]) -> list[Json]:
        choices: list[Json] = []
        for number, result in enumerate(results):
            echoed, scores = self._echo(number, result)
            for choice in (result.choices[i] for i in openai.best(result.choices, self._wanted)):
                writer = _Writer(self.engine, len(choices), self._body.logprobs is not False)
                all_scores = [*scores, *choice.logprobs]
                ending = openai.ending(choice.finish_reason, choice.stopped_by)
                choices.append(writer.choice(echoed + choice.text, all_scores, ending))
        return choices

    def _echo(self, number: int, result: Result) -> tuple[str, list[Logprob | int]]:
        if not self._body.echo:
            return "", []
        prompt = self._prompts[number]
        if not isinstance(prompt, str):
            prompt = b"".join(map(self.engine.token_bytes, prompt)).decode(errors="replace")
        return prompt, [result.prompt_token_ids[0], *result.prompt_logprobs]

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": f"cmpl-{self.jobs[0].id}",
            "object": "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
