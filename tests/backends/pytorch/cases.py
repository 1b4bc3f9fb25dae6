"""Small models that between them use every operation, and what they must compute."""

import copy
import functools

import numpy as np

from tailrace.backends.native import Backend
from tailrace.checkpoints.dequantise import rows_of
from tailrace.checkpoints.spec import QKV, Experts, Layer
from tailrace.core.runs import Run
from tailrace.core.weights import Band, Blocks, Plain, Trellis, Weight
from tailrace.models.model import Model
from tests.support.synthetic import ROPE, random_source, small_spec

TOKENS = np.random.default_rng(0).integers(0, 200, 70).tolist()
PAGES = 9
_ODD_HEADS = {"heads": 6, "kv_heads": 3, "head_dim": 48, "mlp_width": 288}

SOURCES = {
    "biases": random_source(
        small_spec(biased=(*QKV, "o_proj", "up_proj", "down_proj"), **_ODD_HEADS),
        Blocks(4, rotated=True),
    ),
    "soft caps": random_source(
        small_spec(
            layers=(Layer(ROPE, window=20), Layer(None)),
            norms="around",
            head_norms=True,
            tied=True,
            activation="gelu_tanh",
            embedding_scale=8.0,
            attention_softcap=2.0,
            logit_softcap=3.0,
        ),
        Blocks(5, minimums=True),
    ),
    "experts": random_source(
        small_spec(layers=(Layer(ROPE, routed=True),) * 2, experts=Experts(5, 2, 32)), Blocks(8)
    ),
    "encoder": random_source(
        small_spec(
            layers=(Layer(None),) * 2,
            encoder=True,
            tied=True,
            gated=False,
            norms="after",
            layer_norm=True,
            learnt_positions=True,
            activation="gelu",
            context=80,
        ),
        Plain("f16"),
    ),
    "permuted": random_source(
        small_spec(biased=("down_proj",), **_ODD_HEADS), Blocks(6), Blocks(3), ordered=True
    ),
    "trellis": random_source(small_spec(**_ODD_HEADS), Trellis(5, "mul1")),
}


def random_pairs(source, seed):
    """An adapter for every linear layer."""
    rng = np.random.default_rng(seed)
    return {
        name: (
            rng.standard_normal((4, weight.columns), np.float32) / weight.columns**0.5,
            rng.standard_normal((weight.rows, 4), np.float32) / 8,
        )
        for name, weight in source.matrices.items()
        if "embed" not in name
    }


@functools.cache
def expected(case, *adapters):
    """The native backend's outputs for TOKENS, in f32, with (seed, factor) adapters merged in."""
    source = copy.copy(SOURCES[case])
    matrices = {name: rows_of(weight, 0, weight.rows) for name, weight in source.matrices.items()}
    for seed, factor in adapters:
        for name, (first, second) in random_pairs(source, seed).items():
            matrices[name] = matrices[name] + factor * second @ first
    source.identity = f"{case} {adapters}", source.identity[1]
    source.matrices = {
        name: Weight(*m.shape, (Band(Plain("f32"), m.shape[1], lambda a, b, m=m: m[a:b]),))
        for name, m in matrices.items()
    }
    model = Model(source, Backend(1), "f32", PAGES)
    return model.forward([Run(TOKENS, 0, [0, 1, 2], len(TOKENS))]).copy()


def check(model, case, most):
    """In chunks, in a batch with adapters, and after steps that were given up."""
    first, second = (model.adapter(random_pairs(SOURCES[case], seed)) for seed in (1, 2))
    lanes = [
        ([4, 1, 7], (), expected(case)),
        ([0, 8, 2], ((first, 1.0), (second, -0.5)), expected(case, (1, 1.0), (2, -0.5))),
        ([3, 5, 6], ((second, 2.0),), expected(case, (2, 2.0))),
    ]
    steps = [(0, 20, 0), (20, 67, 3), (67, 68, 1), (68, 70, 2)]
    for start, stop, outputs in [(0, 70, 70)] if model.spec.encoder else steps:
        model.begin([Run(TOKENS[::-1][: stop - start], start, lanes[0][0], 1)])
        assert not any(model.advance(0) for _ in range(3))
        runs = [Run(TOKENS[start:stop], start, pages, outputs, own) for pages, own, _ in lanes]
        wanted = np.concatenate([rows[stop - outputs : stop] for *_, rows in lanes])
        np.testing.assert_allclose(model.forward(runs), wanted, rtol=0, atol=most)
