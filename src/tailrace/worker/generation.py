"""One job in the worker: its choices, and the sequences that feed them logits."""

from dataclasses import dataclass, field

import msgspec

from tailrace.backends.interface import Draw
from tailrace.backends.native import Backend, Floats
from tailrace.core.options import UNREAD_TOKENS
from tailrace.core.protocol import Output, Report, Status, Submit
from tailrace.core.runs import Run
from tailrace.sampling.constraint import Constraint
from tailrace.sampling.logprobs import log_total, logprob_of
from tailrace.scheduler.pages import Sequence
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.waiting import Job
from tailrace.text.vocabulary import Vocabulary
from tailrace.worker.choice import Choice
from tailrace.worker.preparation import Prepared

# A row of logits for each output of a step, or the token that a device drew from it.
Results = Floats | list[int]


@dataclass(eq=False, slots=True)
class Lane:
    """A choice with its sequence, and with a second one if a negative prompt guides it."""

    choice: Choice
    sequences: list[Sequence]
    early: dict[Sequence, Floats] = field(default_factory=dict)  # Logits that await their twin's.

    @property
    def settled(self) -> int:
        """How many tokens of its first sequence can no longer be rewound."""
        return self.sequences[0].prompt_length + len(self.choice.committed)


class Generation:
    def __init__(
        self,
        submit: Submit,
        scheduler: Scheduler,
        vocabulary: Vocabulary,
        backend: Backend,
        prepared: Prepared,
    ) -> None:
        self.request = request = submit.request
        self._scheduler, self._backend = scheduler, backend
        self.read = submit.read
        self._produced = sum(len(choice.tokens) for choice in submit.committed)
        self._cached_tokens: int | None = None
        self.lanes: dict[Sequence, Lane] = {}

        settings = request.settings
        salt = msgspec.msgpack.encode((settings.cache_salt, request.adapters))
        prompts = [prompt for prompt in (request.prompt, request.negative_prompt) if prompt]
        for index, committed in enumerate(submit.committed):
            if committed.finished:
                continue
            constraint = Constraint(prepared.matcher) if prepared.matcher else None
            choice = Choice(submit.job, index, request, committed, vocabulary, backend, constraint)
            sequences = [
                Sequence(prompt + committed.tokens, len(prompt), salt, prepared.adapters, family=i)
                for i, prompt in enumerate(prompts)
            ]
            self.lanes |= dict.fromkeys(sequences, Lane(choice, sequences))
            if index == 0 and settings.prompt_logprobs >= 0 and not committed.tokens:
                sequences[0].score_from = submit.scored
        self.job = Job(submit.job, list(self.lanes), request.owner, settings.priority, submit.alone)
        self._first = self.job.sequences[0]

    @property
    def outran_reader(self) -> bool:
        return self._produced - self.read >= UNREAD_TOKENS * len({*self.lanes.values()})

    def status(self) -> Status:
        job = self.job
        cached = self._first.reused if self._cached_tokens is None else self._cached_tokens
        pages = sum(len(sequence.pages) for sequence in job.sequences)
        if len(job.sequences) > 1:
            pages = len({page for sequence in job.sequences for page in sequence.pages})
        return Status(job.id, job.state, pages, min(cached, len(self.request.prompt) - 1))

    def plain_draws(self, sequence: Sequence, run: Run) -> list[Draw] | None:
        """One for each of the run's outputs, if a device can make them."""
        lane = self.lanes[sequence]
        if sequence.score_from is not None or lane.sequences[1:]:
            return None
        return lane.choice.plain_draws(run.outputs)

    def absorb(self, sequence: Sequence, run: Run, logits: Results, report: Report) -> None:
        if (lane := self.lanes.get(sequence)) is None:
            return
        known = min(len(run.tokens), sequence.remaining)
        self._scheduler.pool.advance(sequence, run.position + known)
        if sequence.score_from is not None:
            assert not isinstance(logits, list)
            logits = self._score(sequence, logits, report)
        if sequence.remaining:
            return
        if self._cached_tokens is None:
            self._cached_tokens = self._first.reused
        if lane.choice.room == 0:
            report.outputs.append(Output(self.job.id, lane.choice.index, [], "", [], (), "length"))
            self._finish(lane)
        elif len(lane.sequences) == 1:
            self._follow_guesses(lane, logits, run.tokens[known:], report)
        else:
            assert not isinstance(logits, list)
            lane.early[sequence] = logits[0] - log_total(logits[0])
            if len(lane.early) == 2 and not any(twin.remaining for twin in lane.sequences):
                positive, negative = (lane.early.pop(twin) for twin in lane.sequences)
                self._draw(
                    lane, negative + self.request.settings.cfg_scale * (positive - negative), report
                )

    def _score(self, sequence: Sequence, logits: Floats, report: Report) -> Floats:
        """Reports the logprobs of prompt tokens, and returns the rows that are left."""
        first = sequence.computed - len(logits) + 1
        targets = sequence.tokens[first : sequence.computed + 1]
        alternatives = self.request.settings.prompt_logprobs
        if targets:
            scores = [
                logprob_of(self._backend, row, target, alternatives)
                for row, target in zip(logits, targets, strict=False)
            ]
            report.scores.append((self.job.id, scores))
        if len(logits):
            sequence.score_from = sequence.computed if sequence.remaining else None
        return logits[len(targets) :]

    def _follow_guesses(
        self, lane: Lane, logits: Results, guesses: list[int], report: Report
    ) -> None:
        """Each token is drawn just as without guesses. A right guess means its row is ready."""
        (sequence,) = lane.sequences
        for row, guess in zip(logits, [*guesses, -1], strict=True):
            if self._draw(lane, row, report) != guess:
                return
            self._scheduler.pool.advance(sequence, len(sequence.tokens))

    def _draw(self, lane: Lane, logits: Floats | int, report: Report) -> int | None:
        """Returns the token, if the lane goes on from it."""
        choice, before = lane.choice, len(report.outputs)
        token = choice.step(logits, report.outputs)
        if len(report.outputs) > before:
            self._produced += len(report.outputs) - before
            self.job.alone = False  # It has passed the place where it was suspected.
        if choice.ending:
            self._finish(lane)
            return None
        for sequence in lane.sequences:
            if token is None:
                self._scheduler.pool.replace_tail(
                    sequence, sequence.prompt_length + choice.length, []
                )
            else:
                sequence.tokens.append(token)
        return token

    def _finish(self, lane: Lane) -> None:
        for sequence in lane.sequences:
            self._scheduler.finish(self.job, sequence)
            del self.lanes[sequence]
