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
from tailrace.checkpoints.converted import Manifest, write_manifest
from tailrace.checkpoints.dequantise import rows_of
from tailrace.checkpoints.files import shaped
from tailrace.checkpoints.locate import INDEX, SMALL_FILES
from tailrace.checkpoints.tensors import regroup_bits
from tailrace.core.errors import StartupError
from tailrace.core.weights import Blocks, Weight
from tailrace.models.source import Source

_SHARD_BYTES = 1 << 30


def convert(source: Source, target: Path, backend: Backend, progress: Callable[[], None]) -> None:
    """Calls `progress` after each matrix. The folder appears only when it is complete."""
    if source.format:
        raise StartupError(
            f"{source.location} is already quantised or converted. Start from the original model."
        )
    if source.spec.encoder:
        raise StartupError(f"{source.location} is an embedding model, and those run unquantised.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise StartupError(f"{target} already exists. Choose a new folder, or remove that one.")
    formats = {
        f"{name}.weight": f"q{layout.bits}"
        for name, weight in source.matrices.items()
        if isinstance(layout := weight.bands[0].layout, Blocks)
    }
    manifest = shaped({"weights": source.weights, "tensors": formats}, Manifest, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".converting-") as scratch:
        folder = Path(scratch) / "model"
        folder.mkdir()
        for name in SMALL_FILES:
            if (source.location / name).exists():
                shutil.copyfile(source.location / name, folder / name)
        _write_shards(source, folder, backend, progress)
        write_manifest(folder, manifest)
        folder.rename(target)


def _write_shards(
    source: Source, folder: Path, backend: Backend, progress: Callable[[], None]
) -> None:
    placed: dict[str, str] = {}
    shard: dict[str, NDArray[Any]] = dict(source.vectors)
    for count, (name, weight) in enumerate(source.matrices.items(), 1):
        shard |= _encode(f"{name}.weight", weight, backend)
        if count == len(source.matrices) or sum(t.nbytes for t in shard.values()) >= _SHARD_BYTES:
            file = f"model-{len(set(placed.values())) + 1:05}.safetensors"
            save_file(shard, folder / file)
            placed |= dict.fromkeys(shard, file)
            shard = {}
        progress()
    (folder / INDEX).write_text(json.dumps({"weight_map": placed}, indent=1) + "\n")


def _encode(name: str, weight: Weight, backend: Backend) -> dict[str, NDArray[Any]]:
    if not isinstance(layout := weight.bands[0].layout, Blocks):
        return {name: rows_of(weight, 0, weight.rows)}
    codes, scales = [], []
    for start, stop in weight.pieces():
        piece = backend.encoded(weight.bands[0].read(start, stop), layout)
        codes.append(regroup_bits(piece.codes, layout.bits, 8))
        scales.append(piece.scales)
    return {f"{name}.codes": np.concatenate(codes), f"{name}.scales": np.concatenate(scales)}
