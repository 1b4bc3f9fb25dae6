import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Halves = NDArray[np.uint16]
_Floats = NDArray[np.float32]

PAGE_TOKENS: int

def instruction_sets() -> list[str]: ...
def matrix_bytes(kind: WeightType, rows: int, columns: int, /) -> int: ...

class WeightType(enum.Enum):
    f32 = 32
    bf16 = 16
    q8 = 8
    q6 = 6
    q4 = 4

class CacheType(enum.Enum):
    f32 = 32
    f16 = 16
    q8 = 8
    q6 = 6
    q4 = 4

class Matrix:
    def __init__(self, data: _Bytes, kind: WeightType, rows: int, columns: int, /) -> None: ...

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def quantise(
        self, values: _Floats, kind: WeightType, codes: _Bytes, scales: _Halves, /
    ) -> None: ...
    def pack_codes(
        self, codes: _Bytes, scales: _Halves, kind: WeightType, out: _Bytes, /
    ) -> None: ...
    def pack_floats(self, values: _Floats, kind: WeightType, out: _Bytes, /) -> None: ...

class AttentionShape:
    def __init__(
        self, layers: int, heads: int, kv_heads: int, head_dim: int, kind: CacheType, /
    ) -> None: ...
    @property
    def page_bytes(self) -> int: ...

class Program:
    def __init__(
        self,
        device: Device,
        shape: AttentionShape,
        pages: int,
        frequencies: Sequence[float],
        amplitude: float,
        max_tokens: int,
        /,
    ) -> None: ...
    def embed(self, table: Matrix, /) -> int: ...
    def linear(
        self,
        value: int,
        segments: Sequence[Matrix],
        norm_weight: Sequence[float],
        norm_epsilon: float,
        gated: bool,
        /,
    ) -> int: ...
    def add_linear(self, target: int, value: int, segments: Sequence[Matrix], /) -> None: ...
    def attend(self, qkv: int, layer: int, /) -> int: ...
    def keep_output_rows(self, values: Sequence[int], /) -> None: ...
    def release(self, value: int, /) -> None: ...
    def begin(
        self, tokens: Sequence[int], runs: Sequence[tuple[int, int, int, Sequence[int]]], /
    ) -> None: ...
    def advance(self, seconds: float, /) -> bool: ...
    @property
    def attention_seconds(self) -> float: ...
    def rows(self, value: int, /) -> _Floats: ...

class Sampler:
    def __init__(self, instruction_set: str, /) -> None: ...
    def sample(
        self,
        logits: _Floats,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        key: int,
        /,
    ) -> int: ...
    def survivors(
        self, logits: _Floats, temperature: float, top_k: int, top_p: float, min_p: float, /
    ) -> tuple[NDArray[np.int32], _Floats]: ...
