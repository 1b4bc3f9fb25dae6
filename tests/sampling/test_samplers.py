"""Against `transformers` where it has the sampler, and against the plain maths elsewhere."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

from tailrace.core.protocol import Request
from tailrace.core.settings import Settings
from tailrace.sampling.loops import is_looping
from tailrace.sampling.sampler import Sampler
from tailrace.text.tokenizer import Tokenizer

SIZE = 3001
PROMPT, OUTPUT = [500, 501, 502, 503, 500], [900, 901, 900, 502, 900]


def noise(seed, spread=3.0):
    return (np.random.default_rng(seed).standard_normal(SIZE) * spread).astype(np.float32)


def softmax(logits):
    weights = np.exp(np.float64(logits) - np.max(logits))
    return weights / weights.sum()


def normalised(weights):
    return weights / weights.sum()


@pytest.fixture
def make(vocabulary, backend):
    def sampler(prompt=PROMPT, output=OUTPUT, breakers=(), **settings):
        request = Request(
            prompt=prompt, settings=Settings(**{"seed": 0} | settings), dry_breakers=list(breakers)
        )
        made = Sampler(request, 0, vocabulary, backend)
        for token in output:
            made.push(token)
        return made

    return sampler


@pytest.fixture
def probabilities(make):
    def of(logits, **settings):
        sampler, logits, dense = make(**settings), logits.copy(), np.zeros(len(logits))
        sampler.adjust(logits)
        tokens, p = sampler.distribution(logits)
        dense[tokens] = p
        return dense

    return of


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"temperature": 0.7}, [hf.TemperatureLogitsWarper(0.7)]),
        ({"top_k": 7}, [hf.TopKLogitsWarper(7)]),
        ({"top_k": 500}, [hf.TopKLogitsWarper(500)]),
        ({"top_p": 0.9}, [hf.TopPLogitsWarper(0.9)]),
        ({"top_p": 0.0}, [hf.TopPLogitsWarper(0.0)]),
        ({"min_p": 0.02}, [hf.MinPLogitsWarper(0.02)]),
        ({"typical": 0.6}, [hf.TypicalLogitsWarper(0.6)]),
        ({"repetition_penalty": 1.4}, [hf.RepetitionPenaltyLogitsProcessor(1.4)]),
        ({"logit_bias": {5: 9.0}}, [hf.SequenceBiasLogitsProcessor([[[5], 9.0]])]),
        ({"banned_tokens": (5, 6)}, [hf.SuppressTokensLogitsProcessor([5, 6])]),
        ({"min_tokens": 6}, [hf.MinNewTokensLengthLogitsProcessor(5, 6, 2)]),
        (
            {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.1, "typical": 0.9},
            [
                hf.TemperatureLogitsWarper(1.5),
                hf.TopKLogitsWarper(40),
                hf.TopPLogitsWarper(0.9),
                hf.MinPLogitsWarper(0.1),
                hf.TypicalLogitsWarper(0.9),
            ],
        ),
        (
            {"temperature": 3.0, "top_p": 0.8, "temperature_last": True},
            [hf.TopPLogitsWarper(0.8), hf.TemperatureLogitsWarper(3.0)],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_against_transformers(probabilities, settings, processors, seed):
    logits = noise(seed)
    scores = hf.LogitsProcessorList(processors)(
        torch.tensor([PROMPT + OUTPUT]), torch.tensor(logits[None])
    )
    assert_same(probabilities(logits, **settings), softmax(scores[0].numpy()))


@pytest.mark.parametrize(("reach", "decay"), [(-1, 0), (0, 0), (2, 0), (2, 5), (0, 3)])
def test_penalties_with_range_and_decay(probabilities, reach, decay):
    def weighted(tokens):
        for distance, token in enumerate(reversed(tokens)):
            if reach < 0 or distance < reach + decay:
                yield token, 1 if reach < 0 or distance <= reach else 1 - (distance - reach) / decay

    logits = noise(0)
    expected = np.float64(logits)
    for token, weight in dict(reversed(list(weighted(PROMPT + OUTPUT)))).items():
        expected[token] *= (1 + weight * 0.5) ** (-1 if expected[token] > 0 else 1)
    for token, weight in dict(reversed(list(weighted(OUTPUT)))).items():
        expected[token] -= 0.7 * weight
    for token, weight in weighted(OUTPUT):
        expected[token] -= -0.3 * weight
    settings = {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": -0.3}
    found = probabilities(logits, penalty_range=reach, repetition_decay=decay, **settings)
    assert_same(found, softmax(expected))


A, B, C, X, Y, Z, NEWLINE = 81, 82, 83, 104, 105, 106, 198


@pytest.mark.parametrize(
    ("history", "more", "penalties"),
    [
        ([A, B, C, X, B, C, Y, A, B, C, X, Z, A, B, C], {}, {X: 2 * 2 * 1.75}),
        ([B, C, Y, A, B, C], {}, {Y: 2}),
        ([B, C, Y, A, B, C], {"dry_allowed_length": 3}, {}),
        ([B, C, Y, A, B, C], {"dry_range": 5}, {}),
        ([A, NEWLINE, C, X, A, NEWLINE, C], {}, {}),
        ([A, NEWLINE, C, X, A, NEWLINE, C], {"breakers": [A]}, {X: 2}),
        ([A] * 30, {"dry_base": 1.1}, {A: 2 * 1.1**27}),
    ],
)
def test_dry(probabilities, history, more, penalties):
    logits = noise(0)
    expected = np.float64(logits)
    for token, penalty in penalties.items():
        expected[token] -= penalty
    assert_same(
        probabilities(logits, prompt=history, output=[], dry_multiplier=2, **more),
        softmax(expected),
    )


def test_the_other_cuts(probabilities):
    logits = noise(1)
    p = softmax(logits)
    assert_same(probabilities(logits, top_a=0.5), normalised(p * (p >= 0.5 * p.max() ** 2)))
    assert_same(
        probabilities(logits, mirostat_mode=2, mirostat_tau=4), normalised(p * (p >= 2**-8))
    )
    assert_same(
        probabilities(logits, allowed_tokens=(4, 9)), normalised(p * np.isin(range(SIZE), [4, 9]))
    )
    ranked = np.sort(p)[::-1]
    curvature = normalised(np.abs(ranked[:-2] - 2 * ranked[1:-1] + ranked[2:]))
    last = next(i for i in range(SIZE) if curvature[: i + 1].sum() > 0.9)
    assert_same(probabilities(logits, tfs=0.9), normalised(p * (p >= ranked[last])))
    assert_same(probabilities(logits, tfs=0, typical=0), p)


def test_smoothing_and_dynamic_temperature(probabilities):
    logits = noise(2)
    smoothed = -0.3 * (np.float64(logits) - logits.max()) ** 2
    assert_same(probabilities(logits, smoothing_factor=0.3, temperature=2), softmax(smoothed / 2))
    p = normalised(softmax(logits) * (logits >= np.sort(logits)[-30]))
    entropy = -sum(x * math.log(x) for x in p if x)
    temperature = 0.5 + 1.5 * (entropy / math.log(30)) ** 2
    found = probabilities(logits, top_k=30, min_temp=0.5, max_temp=2, temp_exponent=2)
    assert_same(found, normalised(p ** (1 / temperature)))


def spiked(masses):
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[list(masses)] = np.log(list(masses.values()))
    return logits


def test_xtc_is_the_mean_of_its_coin_flip(probabilities):
    logits = spiked({A: 0.4, NEWLINE: 0.25, B: 0.18, C: 0.12, X: 0.05})
    p = softmax(logits)
    excluded = normalised(p * ~np.isin(range(SIZE), [A, B]))
    assert_same(probabilities(logits, xtc_probability=0.3), 0.7 * p + 0.3 * excluded)


P = np.array([0.5, 0.3, 0.15, 0.05])
ADAPTED = np.abs(P - 0.2) / 0.3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, P),
        ({"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"top_a": 0.01}, P),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"skew": 1.0}, np.diff(np.cumsum([0, *P]) ** math.e)),
        ({"adaptive_target": 0.2}, softmax(5 - 10 * ADAPTED**2 / (1 + ADAPTED))),
    ],
)
def test_draws_follow_the_distribution(make, settings, expected):
    logits = spiked(dict(zip((A, B, C, X), P, strict=True)))
    drawn = Counter(make(seed=seed, **settings).draw(logits.copy()) for seed in range(4000))
    assert np.allclose([drawn[token] / 4000 for token in (A, B, C, X)], expected, atol=0.025)


def test_mirostat_and_adaptive_p_follow_their_draws(make):
    logits = spiked(dict(zip((A, B, C, X), P, strict=True)))
    sampler = make(mirostat_mode=2, mirostat_tau=5, mirostat_eta=0.1, adaptive_target=0.2)
    p = softmax(logits)[sampler.draw(logits.copy())]
    assert sampler.state == pytest.approx((10 + 0.1 * (5 + math.log2(p)), 0.9 * 0.2 + 0.1 * p))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error(make, value):
    with pytest.raises(ValueError, match="not finite"):
        make().draw(np.full(SIZE, value, np.float32))


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("ha " * 900, True),
        ("Well. " + "I am sorry, but I cannot answer that question. " * 120, True),
        (" ".join(f"w{i}" for i in range(90)) * 9, True),
        ("".join(f"| {i} | 0 | 0 | 0 | none |\n" for i in range(200)), False),
        ("".join(f"    self.field_{i} = None\n" for i in range(200)), False),
        ("".join(f"{i}. Repeat the exercise.\n" for i in range(200)), False),
        ("[" + "0, " * 200 + "]" + " ".join(map(str, range(200))), False),
        (" ".join(f"w{i}" for i in range(110)) * 3, False),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_loops_are_told_from_honest_repetition(vocabulary, text, loops):
    tokens = Tokenizer(vocabulary).encode(text, add_special_tokens=False)
    assert len(tokens) > 800
    assert any(is_looping(tokens[:length], 800) for length in range(len(tokens))) == loops
