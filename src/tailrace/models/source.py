"""A checkpoint, checked against its architecture, with the format that each matrix will take."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from tailrace.backends import native
from tailrace.backends.native import Backend, Floats
from tailrace.checkpoints.converted import BLOCK, bits_of, read_manifest, regroup_bits
from tailrace.checkpoints.spec import EMBEDDING, read_spec
from tailrace.checkpoints.tensors import Tensor, Tensors
from tailrace.core.errors import StartupError
from tailrace.core.options import WeightFormat

_FLOATS = ("BF16", "F16", "F32")
_PIECE_VALUES = 1 << 20


class Source:
    def __init__(self, folder: Path, weights: Literal["auto", WeightFormat]) -> None:
        self.folder = folder
        self.spec = read_spec(folder)
        self.shapes = self.spec.tensor_shapes()
        self.tensors = Tensors(folder)
        self.manifest = read_manifest(folder)
        if self.manifest and weights not in ("auto", self.manifest.weights):
            raise StartupError(
                f"{folder} was converted to {self.manifest.weights}, so it cannot load as "
                f"{weights}. Leave the weight format at auto, or use the original model."
            )
        usual = self.manifest.weights if self.manifest else "q8"
        self.weights: WeightFormat = usual if weights == "auto" else weights
        self.formats = {n: self._format(n) for n, shape in self.shapes.items() if len(shape) == 2}
        self._stored = {name: self._find(name) for name in self.shapes}
        self.packed_sizes = {
            name: native.packed_bytes(kind, *self.shapes[name])
            for name, kind in self.formats.items()
        }

    @property
    def packed_bytes(self) -> int:
        return sum(self.packed_sizes.values())

    def _format(self, name: str) -> WeightFormat:
        if self.weights.startswith("q") and self.shapes[name][1] % BLOCK:
            raise StartupError(
                f"{name} is {self.shapes[name][1]} wide, and {self.weights} needs a multiple of "
                f"{BLOCK}. Use bf16 weights."
            )
        if self.manifest:
            return self.manifest.tensors.get(name, self.weights)
        # For their size, these cost the most accuracy: `v_proj` alone is a quarter of q4's error.
        sensitive = name in (EMBEDDING, self.spec.output_name) or ".v_proj." in name
        return "q6" if self.weights == "q4" and sensitive else self.weights

    def _find(self, name: str) -> list[Tensor]:
        if not (self.manifest and name in self.formats):
            return [self.tensors.get(name, self.shapes[name], _FLOATS)]
        rows, columns = self.shapes[name]
        code_bytes = columns * bits_of(self.formats[name]) // 8
        return [
            self.tensors.get(f"{name}.codes", (rows, code_bytes), ("U8",)),
            self.tensors.get(f"{name}.scales", (rows, columns // BLOCK), ("F16",)),
        ]

    def floats(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        return self._stored[name][0].rows(start, stop).astype(np.float32, copy=False)

    def pieces(self, name: str) -> Iterator[tuple[int, int]]:
        """Ranges of rows that are small enough to hold as floats."""
        rows, columns = self.shapes[name]
        step = max(1, _PIECE_VALUES // columns // native.STRIP_ROWS) * native.STRIP_ROWS
        return ((start, start + step) for start in range(0, rows, step))

    def pack(self, backend: Backend) -> Iterator[native.Bytes]:
        """Every matrix in the backend's layout, piece by piece."""
        for name, kind in self.formats.items():
            for start, stop in self.pieces(name):
                if self.manifest:
                    codes, scales = (tensor.rows(start, stop) for tensor in self._stored[name])
                    yield backend.pack_codes(regroup_bits(codes, 8, bits_of(kind)), scales, kind)
                else:
                    yield backend.pack(self.floats(name, start, stop), kind)
