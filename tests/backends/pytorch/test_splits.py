"""Several devices, on models that need no download."""

import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from tailrace.backends.pytorch.operations import Recording, Sum
from tailrace.backends.pytorch.shares import by_tensors
from tailrace.core.child import ending_abruptly
from tailrace.core.errors import StartupError
from tailrace.core.runs import Run
from tailrace.core.weights import Blocks
from tailrace.models.forward import Forward
from tailrace.models.model import Model, cache_shape
from tests.backends.pytorch.cases import PAGES, SOURCES, TOKENS, check, expected
from tests.support.devices import DEVICE, torch_backend
from tests.support.synthetic import random_source, small_spec

MIB = 1 / 1024
several = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="it needs two GPUs"
)


@several
@pytest.mark.parametrize("case", SOURCES)
def test_a_split_by_layers_anywhere(case):
    source, placements = SOURCES[case], set()
    backend = torch_backend()
    size = backend.weight_bytes(source.matrices)
    size += (PAGES + 1) * backend.page_bytes(cache_shape(source.spec, "f32"))
    for part in (0.15, 0.65, 0.999):
        backend = torch_backend(gpu_split=(part * size / 2**30, 1))
        check(Model(source, backend, "f32", PAGES), case, 1e-4)
        placements.add(backend.placement)
    assert len(placements) >= 2


@pytest.mark.skipif(DEVICE == "cpu", reason="test_ranks.py does this on the CPU")
@several
def test_graphs_over_nccl():
    """In a process that can just exit: NCCL cannot be closed while a graph holds on to it."""
    command = [sys.executable, "-m", "tests.backends.pytorch.test_splits"]
    assert b"They agree" in subprocess.check_output(command, timeout=180)


def check_ranks(level):
    backend = torch_backend(level, gpu_split=(3, 1), tensor_parallel=True)
    for case in ("biases", "soft caps", "permuted", "trellis"):
        model = Model(SOURCES[case], backend, "f16", PAGES)
        check(model, case, 0.05)
        replayed = model.forward([Run(TOKENS[:3], 0, [0], 3)])
        assert np.abs(replayed - expected(case)[:3]).max() < 0.05


def test_eight_kv_heads_go_on_six_equal_cards():
    spec = small_spec(heads=32, kv_heads=8, mlp_width=3584)
    source = random_source(spec, Blocks(4))
    Forward(recording := Recording(), spec, source.vectors).record()
    shares = by_tensors(recording.blocks(), source.matrices, cache_shape(spec, "f16"), [16] * 6)
    assert sorted(share.cache.kv_heads for share in shares) == [1, 1, 1, 1, 2, 2]
    widths = [len(share.cuts["model.layers.0.mlp.up_proj"].rows) for share in shares]
    assert (sum(widths), set(widths)) == (3584, {512, 640})
    sums = [[o[:2] for b in share.blocks for o in b if isinstance(o, Sum)] for share in shares]
    assert sums == [sums[0]] * 6
    assert len(sums[0]) == 2 * len(spec.layers) + 2


@several
def test_a_split_that_cannot_fit_is_refused_before_a_weight_is_read():
    source = random_source(small_spec(vocabulary=40_000), Blocks(8))
    for name, weight in source.matrices.items():
        bands = tuple(band._replace(read=pytest.fail) for band in weight.bands)
        source.matrices[name] = dataclasses.replace(weight, bands=bands)
    with pytest.raises(StartupError, match=r"would need 3 MiB and has room for 1 MiB\. Use q4"):
        Model(source, torch_backend(gpu_split=(3 * MIB, MIB)), "f16", PAGES)
    with pytest.raises(StartupError, match=r"cache of 64000 tokens.*at most \d+") as refusal:
        Model(source, torch_backend(gpu_split=(3 * MIB, 4 * MIB)), "f16", 2000)
    most = int(re.search(r"at most (\d+)", str(refusal.value))[1]) // 32
    source = random_source(source.spec, Blocks(8))
    Model(source, torch_backend(gpu_split=(3 * MIB, 4 * MIB)), "f16", most)
    with pytest.raises(StartupError):
        Model(source, torch_backend(gpu_split=(3 * MIB, 4 * MIB)), "f16", most + 1)


if __name__ == "__main__":
    with ending_abruptly():
        check_ranks("graphs" if DEVICE == "cuda" else "plain")
        print("They agree.", flush=True)
