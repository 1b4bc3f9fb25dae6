"""The C++ kernels."""

import os

import numpy as np
from numpy.typing import NDArray

from tailrace.backends import _native
from tailrace.backends._native import AttentionShape, CacheType, Matrix, Program, WeightType
from tailrace.backends.machine import usable_cores
from tailrace.core.errors import StartupError
from tailrace.core.options import WeightFormat

__all__ = ["AttentionShape", "Backend", "CacheType", "Floats", "Matrix", "Program"]

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# Names the bytes that `pack` writes. Change it with csrc/layout.h or the search for scales.
LAYOUT_VERSION = 1
STRIP_ROWS = 32


def choose_instruction_set() -> str:
    available = _native.instruction_sets()
    chosen = os.environ.get("TAILRACE_ISA", "").strip().lower() or available[-1]
    if chosen not in available:
        raise StartupError(
            f"TAILRACE_ISA asks for {chosen!r}, but this processor runs {', '.join(available)}."
        )
    return chosen


def packed_bytes(kind: WeightFormat, rows: int, columns: int) -> int:
    return _native.matrix_bytes(WeightType[kind], rows, columns)


def matrix(packed: Bytes, kind: WeightFormat, rows: int, columns: int) -> Matrix:
    return Matrix(packed, WeightType[kind], rows, columns)


class Backend:
    def __init__(self, threads: int = 0, instruction_set: str = "") -> None:
        self.threads = threads or usable_cores()
        self.instruction_set = instruction_set or choose_instruction_set()
        self.device = _native.Device(self.instruction_set, self.threads)
        self.sampler = _native.Sampler(self.instruction_set)

    def quantise(self, values: Floats, kind: WeightFormat) -> tuple[Bytes, NDArray[np.float16]]:
        """A code for each value, and a scale for every 32."""
        rows, columns = values.shape
        codes = np.empty((rows, columns), np.uint8)
        scales = np.empty((rows, columns // 32), np.float16)
        self.device.quantise(values, WeightType[kind], codes, scales.view(np.uint16))
        return codes, scales

    def pack_codes(self, codes: Bytes, scales: NDArray[np.float16], kind: WeightFormat) -> Bytes:
        packed = np.empty(packed_bytes(kind, *codes.shape), np.uint8)
        self.device.pack_codes(codes, scales.view(np.uint16), WeightType[kind], packed)
        return packed

    def pack(self, values: Floats, kind: WeightFormat) -> Bytes:
        """Pieces of a matrix may be packed apart and joined, if cut at multiples of STRIP_ROWS."""
        if kind.startswith("q"):
            return self.pack_codes(*self.quantise(values, kind), kind)
        packed = np.empty(packed_bytes(kind, *values.shape), np.uint8)
        self.device.pack_floats(values, WeightType[kind], packed)
        return packed
