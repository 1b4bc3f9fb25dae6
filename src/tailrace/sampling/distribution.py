"""Samplers that reshape a whole distribution.

Each takes probabilities that sum to 1, likeliest first, and returns weights for the same tokens.
A weight of 0 cuts its token.
"""

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float64]


def at_least(p: Weights, threshold: float) -> Weights:
    return np.where(p >= min(threshold, p[0]), p, 0)


def tail_free(p: Weights, share: float) -> Weights:
    curvature = np.abs(np.diff(p, 2))
    if not curvature.any():
        return p
    last = np.searchsorted(np.cumsum(curvature / curvature.sum()), share, side="right")
    return np.where(np.arange(len(p)) <= last, p, 0)


def entropy(p: Weights) -> float:
    return float(-(p * np.log(p)).sum())


def typical(p: Weights, mass: float) -> Weights:
    distance = np.abs(-np.log(p) - entropy(p))
    order = np.argsort(distance, kind="stable")
    last = min(int(np.searchsorted(np.cumsum(p[order]), mass)), len(p) - 1)
    return np.asarray(np.where(distance <= distance[order[last]], p, 0))


def tempered(p: Weights, temperature: float) -> Weights:
    if temperature < 1e-6:
        return np.asarray(np.arange(len(p)) == 0, np.float64)
    weights: Weights = (p / p[0]) ** (1 / temperature)
    return weights


def dynamic_temperature(p: Weights, low: float, high: float, exponent: float) -> Weights:
    if len(p) == 1:
        return p
    return tempered(p, low + (high - low) * (entropy(p) / np.log(len(p))) ** exponent)


def exclude_top_choices(p: Weights, top: NDArray[np.intp], probability: float) -> Weights:
    """XTC, as the mean of its coin flip. `top` indexes the top choices; the last of them stays."""
    excluded = np.zeros(len(p), bool)
    excluded[top[:-1]] = True
    mass = p[excluded].sum()
    return p * np.where(excluded, 1 - probability, 1 + probability * mass / p[~excluded].sum())


def adaptive(p: Weights, aim: float) -> Weights:
    distance = np.abs(p - aim) / 0.3
    weights: Weights = np.exp(-10 * distance**2 / (1 + distance))
    return weights
