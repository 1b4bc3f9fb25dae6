"""A model's weights by our names, whichever format holds them."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tailrace.checkpoints import converted, exl2, exl3, gptq
from tailrace.checkpoints.architectures import FAMILIES
from tailrace.checkpoints.config import unsupported
from tailrace.checkpoints.files import parts_of
from tailrace.checkpoints.gguf import blocks, config
from tailrace.checkpoints.gguf.header import is_gguf, read_gguf
from tailrace.checkpoints.locate import weight_files
from tailrace.checkpoints.naming import Place, places
from tailrace.checkpoints.safetensors import FLOATS, Tensor, read_header
from tailrace.checkpoints.spec import ModelSpec
from tailrace.checkpoints.tensors import Tensors, read
from tailrace.core.weights import Band, Codes, Floats, Piece, Plain, Weight

_PLAIN = {"F32": Plain("f32"), "F16": Plain("f16"), "BF16": Plain("bf16")}
_MARKS = {".q_weight": "exl2", ".trellis": "exl3", ".qweight": "gptq"}


class Checkpoint:
    def __init__(self, location: Path, spec: ModelSpec) -> None:
        self._spec, self._gguf = spec, is_gguf(location)
        self._family = FAMILIES[spec.family]
        if self._gguf:
            self.files = [location.with_name(name) for name in parts_of(location.name)]
            found = list(read_gguf(location).tensors.values())
        else:
            self.files = weight_files(location)
            found = [tensor for path in self.files for tensor in read_header(path)]
        self._tensors = tensors = Tensors(location, found)
        self._spellings = (config.spelling(spec.family),) if self._gguf else self._family.spellings
        self.manifest = None if self._gguf else converted.read_manifest(location)

        # None for floats in safetensors, which are ours to quantise.
        self.format: str | None = next(
            (kind for mark, kind in _MARKS.items() if any(t.name.endswith(mark) for t in found)),
            None,
        )
        self._readers: dict[str, Callable[[Tensors, str, int, int], Weight]] = {
            ".q_weight": exl2.matrix,
            ".trellis": exl3.matrix,
        }
        self.variant = ""  # What the weights' values depend on, besides their files.
        if self._gguf:
            sizes = Counter[str]()
            for tensor in found:
                sizes[tensor.dtype] += math.prod(tensor.shape)
            self.format = " ".join(["gguf", *(dtype for dtype, _ in sizes.most_common(1))])
        elif self.manifest:
            self.format = self.manifest.weights
            self._readers[".weight.codes"] = functools.partial(converted.matrix, self.manifest)
        elif self.format == "gptq":
            scheme = gptq.read_scheme(tensors.location)
            self.format, self.variant = scheme.name.removesuffix("_v2"), scheme.name
            self._readers[".qweight"] = functools.partial(gptq.matrix, scheme)

    def is_quantised(self, name: str, rows: int) -> bool:
        return self._find(name, rows, tuple(self._readers)) is not None

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        # A stack of experts is a bare parameter, with no `.weight`.
        if (found := self._find(name, rows, (*self._readers, ".weight", ""))) is None:
            raise self._tensors.lacking(f"{name}.weight")
        place, mark = found
        if mark in self._readers:
            whole = self._readers[mark](self._tensors, place.name, math.prod(place.shape), columns)
        else:
            whole = self._whole(name, place.name + mark, place.shape, columns)
        index = self._index(name, rows) + place.first
        if whole.rows == rows and np.array_equal(index, np.arange(rows)):
            return whole
        if whole.output_factors is not None:
            raise unsupported(self._tensors.location, f"a fused {place.name} in EXL3")
        bands = (b._replace(read=functools.partial(_pick, b.read, index)) for b in whole.bands)
        return dataclasses.replace(whole, rows=rows, bands=tuple(bands))

    def vector(self, name: str, size: int) -> Floats:
        layer, _, kind = name.rpartition(".")
        if (found := self._find(layer, size, (f".{kind}",))) is None:
            raise self._tensors.lacking(name)
        place, mark = found
        values = read(self._get(place.name + mark, place.shape, FLOATS)).astype(np.float32)
        folded = self._spec.norm_offset if self._gguf and kind == "weight" else 0
        picked: Floats = values.ravel()[self._index(layer, size) + place.first] - np.float32(folded)
        return picked

    def _find(self, name: str, rows: int, marks: tuple[str, ...]) -> tuple[Place, str] | None:
        for place in places(self._spec, name, rows, self._spellings):
            for mark in marks:
                if place.name + mark in self._tensors:
                    return place, mark
        return None

    def _get(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Tensor:
        padded = tuple(map(exl3.padded, shape))
        is_padded = self.format == "exl3" and self._tensors.by_name[name].shape == padded
        return self._tensors.get(name, padded if is_padded else shape, dtypes)

    def _whole(self, ours: str, name: str, shape: tuple[int, ...], columns: int) -> Weight:
        rows = math.prod(shape)
        if self._family.transposed and ".layers." in ours and not self._gguf:
            flipped = self._get(name, (columns, rows), FLOATS)
            band = Band(
                _PLAIN[flipped.dtype],
                columns,
                lambda start, stop: read(flipped, (slice(None), slice(start, stop))).T,
            )
            return Weight(rows, columns, (band,))
        tensor = self._get(name, (*shape, columns), FLOATS + tuple(blocks.TYPES) * self._gguf)
        tensor = replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
        if tensor.dtype not in FLOATS:
            return Weight(rows, columns, (blocks.band(tensor),))
        band = Band(
            _PLAIN[tensor.dtype],
            columns,
            lambda start, stop: read(tensor, (slice(start, stop), slice(columns))),
        )
        return Weight(rows, columns, (band,))

    def _index(self, name: str, rows: int) -> NDArray[np.int32]:
        """Which stored row each of ours is."""
        index = np.arange(rows, dtype=np.int32)
        interleaved = self._gguf and self._spec.family in config.INTERLEAVED
        if interleaved and name.endswith(("q_proj", "k_proj")):
            return index.reshape(-1, self._spec.head_dim // 2, 2).swapaxes(1, 2).ravel()
        return index


def _pick(
    read_whole: Callable[[int, int], Piece], index: NDArray[np.int32], start: int, stop: int
) -> Piece:
    first, last = int(index[start:stop].min()), int(index[start:stop].max())

    def pick(field: NDArray[Any]) -> NDArray[Any]:
        return field[index[start:stop] - first]

    piece = read_whole(first, last + 1)
    return piece.map(pick) if isinstance(piece, Codes) else pick(piece)
