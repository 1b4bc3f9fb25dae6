"""Puts a LoRA adapter on a model's backend."""

from pathlib import Path

import numpy as np

from tailrace.checkpoints.lora import read_pairs
from tailrace.checkpoints.tensors import read
from tailrace.models.model import Model


def load_adapter(model: Model, folder: Path) -> object:
    halves = {
        name: (
            read(pair.first).astype(np.float32),
            read(pair.second, pair.rows).astype(np.float32) * np.float32(pair.factor),
        )
        for name, pair in read_pairs(folder, model.spec).items()
    }
    return model.adapter(halves)
