"""The format that `tailrace convert` writes. docs/models.md defines it; it never changes."""

import json
import math
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tailrace.checkpoints.files import read_json, shaped
from tailrace.core.errors import StartupError

MANIFEST = "tailrace.json"
FORMAT_VERSION = 1
BLOCK = 32

Quantised = Literal["q8", "q6", "q4"]


class _Version(Struct):
    format_version: int


class Manifest(Struct, frozen=True):
    weights: Quantised
    tensors: dict[str, Quantised]


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    values = read_json(path)
    if (version := shaped(values, _Version, path).format_version) != FORMAT_VERSION:
        raise StartupError(f"{folder} is in format {version}, which needs a newer tailrace.")
    return shaped(values, Manifest, path)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    values = {
        "format_version": FORMAT_VERSION,
        "weights": manifest.weights,
        "tensors": manifest.tensors,
    }
    (folder / MANIFEST).write_text(json.dumps(values, indent=1) + "\n")


def bits_of(weights: str) -> int:
    return int(weights.removeprefix("q"))


def regroup_bits(values: NDArray[np.uint8], bits: int, new_bits: int) -> NDArray[np.uint8]:
    """Reads each row as a little-endian stream of `bits`-bit fields, and cuts it anew."""
    if bits == new_bits:
        return values
    span = math.lcm(bits, new_bits)
    groups = values.reshape(len(values), -1, span // bits)
    words = np.zeros(groups.shape[:2], np.uint32)
    for i in range(span // bits):
        words |= groups[..., i].astype(np.uint32) << (i * bits)
    fields = [(words >> shift) & ((1 << new_bits) - 1) for shift in range(0, span, new_bits)]
    return np.stack([field.astype(np.uint8) for field in fields], axis=-1).reshape(len(values), -1)
