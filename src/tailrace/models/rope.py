"""Rotary frequencies, under each kind of scaling."""

import math

import numpy as np

from tailrace.checkpoints.spec import Rope


def frequencies(rope: Rope, head_dim: int) -> list[float]:
    # In 32 bits at each stage, as in training: the last digit matters at long positions.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    plain = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    kept = _share_kept(rope, plain.astype(np.float64), head_dim).astype(np.float32)
    return [float(value) for value in plain * kept + plain / np.float32(rope.factor) * (1 - kept)]


def _share_kept(rope: Rope, plain: np.ndarray, head_dim: int) -> np.ndarray:
    """For each pair, 1 if it turns as trained, and 0 if it is slowed by the whole factor."""
    length = rope.original_max_position_embeddings
    match rope.rope_type:
        case "default":
            return np.ones_like(plain)
        case "linear":
            return np.zeros_like(plain)
        case "llama3":
            turns = length * plain / (2 * math.pi)
            return _ramp(turns, rope.low_freq_factor, rope.high_freq_factor)
        case "yarn":
            low, high = (
                head_dim
                * math.log(length / (2 * math.pi * turns))
                / (2 * math.log(rope.rope_theta))
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            return _ramp(np.arange(len(plain)), min(high, head_dim - 1), max(low, 0))


def _ramp(values: np.ndarray, zero: float, one: float) -> np.ndarray:
    return np.asarray(np.clip(1 - (values - one) / (zero - one or 0.001), 0, 1))


def amplitude(rope: Rope) -> float:
    """YaRN sharpens attention as it stretches the context."""
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    stretch = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + stretch * rope.mscale) / (1 + stretch * rope.mscale_all_dim)
    return 1 + stretch
