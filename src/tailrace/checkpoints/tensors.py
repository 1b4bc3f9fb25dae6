"""Reads safetensors a few rows at a time, so that no whole copy of a model is ever in memory."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoints.files import REPAIR, shaped
from tailrace.checkpoints.locate import weight_files
from tailrace.core.errors import StartupError

_MAX_HEADER_BYTES = 100 << 20
# numpy has no bf16, which is why the safetensors library cannot do this reading.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class Tensor(msgspec.Struct, frozen=True):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """As stored, except that bf16 is widened."""
        count = len(range(self.shape[0])[start:stop])
        dtype, width = np.dtype(_DTYPES[self.dtype]), math.prod(self.shape[1:])
        offset = self.offset + start * width * dtype.itemsize
        values = np.fromfile(self.path, dtype, count * width, offset=offset)
        if self.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if self.dtype != "U8" and not np.isfinite(values).all():
            raise StartupError(f"{self.name} in {self.path} holds NaN or infinity. {REPAIR}")
        return values.reshape(count, *self.shape[1:])


class Tensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = weight_files(folder)
        self._tensors = {t.name: t for path in self.files for t in _read_header(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise StartupError(f"The weights in {self.folder} lack {name}. {REPAIR}")
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise StartupError(
                f"{name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for {' or '.join(dtypes)} {list(shape)}. Check that the files are of one "
                "model."
            )
        return tensor


def _read_header(path: Path) -> list[Tensor]:
    if not path.exists():
        raise StartupError(f"{path} is missing, and only safetensors weights are read. {REPAIR}")
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            if length > min(size, _MAX_HEADER_BYTES):
                raise ValueError
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise StartupError(f"{path} is truncated, or is not safetensors. {REPAIR}") from None
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in shaped(header, dict[str, _Entry], path).items():
        start, end = (8 + length + offset for offset in entry.data_offsets)
        if end > size:
            raise StartupError(f"{path} is truncated: {name} ends past its {size} bytes. {REPAIR}")
        dtype = _DTYPES.get(entry.dtype)
        if dtype and end - start != math.prod(entry.shape) * np.dtype(dtype).itemsize:
            raise StartupError(f"{path} is damaged: {name} has the wrong size. {REPAIR}")
        tensors.append(Tensor(name, path, entry.dtype, entry.shape, start))
    return tensors
