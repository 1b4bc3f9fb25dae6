"""Compiles the kernels for a GPU that is not here, from the launches that an 8B model makes.

It is a program because Triton either interprets or compiles, for the life of a process.
"""

import itertools
import json
import sys

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tailrace.backends import interface
from tailrace.backends.interface import Attention, CacheShape, Linear, Rotary, Segment
from tailrace.backends.pytorch.batch import Inputs, batch_of, tile_tokens
from tailrace.backends.pytorch.cache import Cache
from tailrace.backends.pytorch.kernels.launch import TritonKernels
from tailrace.backends.pytorch.layers import Projection
from tailrace.backends.pytorch.matrices import cut_out, pack, whole
from tailrace.backends.pytorch.plain import Heads, Norm
from tailrace.core.runs import Run
from tailrace.core.weights import Blocks, Plain, Trellis
from tests.support.devices import THOROUGH
from tests.support.synthetic import random_weight

PRODUCTS = [(Blocks(6, 256, 16, minimums=True), 64), (Trellis(7, "mul1"), 1)]
CACHES = [("q6", 128, 1)]
if THOROUGH:
    LAYOUTS = [Plain("f32"), Plain("bf16"), Blocks(4, rotated=True), Blocks(8), Trellis(8, "mcg")]
    LAYOUTS += [Blocks(3, 256, 16), Blocks(4, 256, 32, lookup=True), Blocks(5, minimums=True)]
    PRODUCTS += itertools.product(LAYOUTS, (1, 16, 64))
    CACHES += [("f16", 128, 1), ("f16", 128, 512), ("f16", 256, 512), ("f32", 256, 1)]
    CACHES += [("q4", 128, 512), ("q8", 256, 1), ("f16", 64, 512), ("q6", 80, 1)]


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_only(function, *arguments, warmup, run=JITFunction.run, **keywords):
    kernel = run(function, *arguments, warmup=True, **keywords)
    facts = {
        "kernel": kernel.name,
        "target": kernel.metadata.target.arch,
        "shared": kernel.metadata.shared,
        "binary": len(kernel.asm["cubin"]),
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }
    print(json.dumps(facts))


def launch_everything():
    kernels = TritonKernels()
    for layout, tokens in PRODUCTS:
        weight = random_weight(128, 4096, layout, ordered=layout == Blocks(8))
        matrix = cut_out(weight, list(pack(weight, None, lambda: None)), whole(weight))
        layer = Linear([Segment("w")], interface.Norm(np.ones(4096, np.float32), 1e-5))
        project = Projection(kernels, layer, [128], [matrix])
        routed = tokens == 1 and isinstance(layout, Blocks) and layout.rotated
        for experts in (None, torch.zeros(1, dtype=torch.int32))[: 1 + routed]:
            project(torch.zeros(tokens, 4096), (), torch.zeros(tokens, 128), experts)
    for mode, head_dim, tokens in CACHES:
        shape, norm = CacheShape(1, 32, 8, head_dim, mode), Norm(torch.ones(head_dim), 1e-5, None)
        attention = Attention(Rotary((1.0,) * 64), 0.1, window=1024, softcap=50.0)
        if head_dim < 128:  # Each choice the other way.
            attention, norm = Attention(Rotary(), 0.1, causal=False), None
        frequencies = torch.tensor(attention.rotary.frequencies)
        heads = Heads(attention, norm, norm, frequencies, Cache(shape, 1, torch.device("cpu")))
        runs = [Run([0] * tokens, 0, [0] * 16, 1)]
        batch = batch_of(runs, tile_tokens(runs, shape), {})
        inputs = Inputs(batch, torch.from_numpy(batch.numbers))
        kernels.attend(torch.zeros(tokens, 48 * head_dim), heads, inputs)


if __name__ == "__main__":
    JITFunction.run = compile_only
    driver.set_active(AbsentGpu(int(sys.argv[1])))
    launch_everything()
