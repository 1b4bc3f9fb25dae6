"""Writes a model with its weights already quantised."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from tailrace.backends.native import Backend
from tailrace.checkpoints.converted import Manifest, bits_of, regroup_bits, write_manifest
from tailrace.checkpoints.files import shaped
from tailrace.checkpoints.locate import INDEX, SMALL_FILES
from tailrace.core.errors import StartupError
from tailrace.models.source import Source

_SHARD_BYTES = 1 << 30


def convert(source: Source, target: Path, backend: Backend, progress: Callable[[], None]) -> None:
    """Calls `progress` after each tensor. The folder appears only when it is complete."""
    if source.manifest:
        raise StartupError(f"{source.folder} is already converted. Start from the original model.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise StartupError(f"{target} already exists. Choose a new folder, or remove that one.")
    manifest = shaped({"weights": source.weights, "tensors": source.formats}, Manifest, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".converting-") as scratch:
        folder = Path(scratch) / "model"
        folder.mkdir()
        for name in SMALL_FILES:
            if (source.folder / name).exists():
                shutil.copyfile(source.folder / name, folder / name)
        _write_shards(source, folder, backend, progress)
        write_manifest(folder, manifest)
        folder.rename(target)


def _write_shards(
    source: Source, folder: Path, backend: Backend, progress: Callable[[], None]
) -> None:
    placed: dict[str, str] = {}
    shard: dict[str, NDArray[Any]] = {}
    for count, name in enumerate(source.shapes, 1):
        shard |= _encode(source, name, backend)
        if count == len(source.shapes) or sum(t.nbytes for t in shard.values()) >= _SHARD_BYTES:
            file = f"model-{len(set(placed.values())) + 1:05}.safetensors"
            save_file(shard, folder / file)
            placed |= dict.fromkeys(shard, file)
            shard = {}
        progress()
    (folder / INDEX).write_text(json.dumps({"weight_map": placed}, indent=1) + "\n")


def _encode(source: Source, name: str, backend: Backend) -> dict[str, NDArray[Any]]:
    if (kind := source.formats.get(name)) is None:
        return {name: source.floats(name)}
    codes, scales = [], []
    for start, stop in source.pieces(name):
        piece, piece_scales = backend.quantise(source.floats(name, start, stop), kind)
        codes.append(regroup_bits(piece, bits_of(kind), 8))
        scales.append(piece_scales)
    return {f"{name}.codes": np.concatenate(codes), f"{name}.scales": np.concatenate(scales)}
