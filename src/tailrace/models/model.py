"""A model on a backend: its weights, its cache, and the one forward pass."""

from collections.abc import Callable, Iterable

import numpy as np

from tailrace.backends import native
from tailrace.backends.native import AttentionShape, Backend, CacheType, Floats, Matrix, Program
from tailrace.checkpoints.spec import EMBEDDING, FINAL_NORM, ModelSpec, layer_name
from tailrace.core.options import MAX_STEP_TOKENS, CacheMode
from tailrace.core.runs import Run
from tailrace.models import rope
from tailrace.models.source import Source
from tailrace.models.weight_cache import packed_weights


def attention_shape(spec: ModelSpec, cache_mode: CacheMode) -> AttentionShape:
    return AttentionShape(
        spec.layers, spec.heads, spec.kv_heads, spec.head_dim, CacheType[cache_mode]
    )


def record_forward(program: Program, source: Source, matrices: dict[str, Matrix]) -> int:
    """Records the operations from tokens to logits, and returns the value that holds the logits."""
    spec = source.spec

    def normed_linear(value: int, norm: str, names: Iterable[str], gated: bool = False) -> int:
        segments = [matrices[name] for name in names]
        return program.linear(
            value, segments, source.floats(norm).tolist(), spec.norm_epsilon, gated
        )

    hidden = program.embed(matrices[EMBEDDING])
    for layer in range(spec.layers):
        names = [layer_name(layer, f"self_attn.{part}_proj") for part in "qkv"]
        qkv = normed_linear(hidden, layer_name(layer, "input_layernorm"), names)
        attended = program.attend(qkv, layer)
        if layer == spec.layers - 1:  # The other rows have now left their keys and values.
            program.keep_output_rows([hidden, attended])
        program.add_linear(hidden, attended, [matrices[layer_name(layer, "self_attn.o_proj")]])

        names = [layer_name(layer, f"mlp.{part}_proj") for part in ("gate", "up")]
        inner = normed_linear(hidden, layer_name(layer, "post_attention_layernorm"), names, True)
        program.add_linear(hidden, inner, [matrices[layer_name(layer, "mlp.down_proj")]])
        for value in (qkv, attended, inner):
            program.release(value)
    return normed_linear(hidden, FINAL_NORM, [spec.output_name])


class Model:
    def __init__(
        self,
        source: Source,
        backend: Backend,
        cache_mode: CacheMode,
        pages: int,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.spec = spec = source.spec
        self.warnings: list[str] = []
        memory = packed_weights(source, backend, progress, self.warnings.append)
        matrices, offset = {}, 0
        for name, size in source.packed_sizes.items():
            packed = np.frombuffer(memory, np.uint8, size, offset)
            matrices[name] = native.matrix(packed, source.formats[name], *source.shapes[name])
            offset += size
        self._program = Program(
            backend.device,
            attention_shape(spec, cache_mode),
            pages,
            rope.frequencies(spec.rope, spec.head_dim),
            rope.amplitude(spec.rope),
            MAX_STEP_TOKENS,
        )
        self._logits = record_forward(self._program, source, matrices)

    def begin(self, runs: list[Run]) -> None:
        """Starts a batch, and gives up any that is unfinished."""
        self._program.begin(
            [token for run in runs for token in run.tokens],
            [(run.position, len(run.tokens), run.outputs, run.pages) for run in runs],
        )

    def advance(self, seconds: float) -> bool:
        """Computes for about this long. Returns whether the batch is done."""
        return self._program.advance(seconds)

    @property
    def attention_seconds(self) -> float:
        return self._program.attention_seconds

    def logits(self) -> Floats:
        """A row for each output of the finished batch. The next batch overwrites them."""
        return self._program.rows(self._logits)

    def forward(self, runs: list[Run]) -> Floats:
        self.begin(runs)
        self.advance(float("inf"))
        return self.logits()
