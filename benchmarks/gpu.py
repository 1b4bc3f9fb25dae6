"""A random model with the shape of Llama 3 8B, against the card's memory rate and `transformers`.

python -m benchmarks.gpu [--layers N]
"""

import argparse
import gc
import os
import re
import statistics
import sys
import tempfile
import time

import torch
from msgspec.structs import replace

from tailrace.backends.interface import Draw
from tailrace.backends.native import Backend
from tailrace.backends.pytorch.backend import TorchBackend
from tailrace.backends.pytorch.devices import free_bytes
from tailrace.checkpoints.spec import EMBEDDING, Layer
from tailrace.core.errors import StartupError
from tailrace.core.options import Options
from tailrace.core.runs import Run
from tailrace.core.weights import Blocks, Trellis
from tailrace.models.model import Model
from tests.support.synthetic import ROPE, random_source, small_spec

LAYOUTS = {"q4": Blocks(4, rotated=True), "EXL3, 4 bits": Trellis(8, "mul1")}
DEPTH, STREAMS, GOAL = 512, 16, 0.8


def seconds(work, rounds):
    """The median. `work` must wait for the device."""
    times = []
    for _ in range(rounds + 2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def memory_rate(device, size):
    """Bytes a second, of eight reads in a row of more than any cache holds."""
    values = torch.ones(size // 4, device=device)
    return 8 * size / seconds(lambda: sum(values.sum() for _ in range(8)).item(), 5)


def repeated(spec, layout):
    """Every layer has the first one's numbers, but memory of its own on the device."""
    source = random_source(replace(spec, layers=spec.layers[:1]), layout)

    def first(name):
        return re.sub(r"layers\.\d+", "layers.0", name)

    source.spec = spec
    source.matrices = {name: source.matrices[first(name)] for name in spec.matrix_shapes()}
    source.vectors = {name: source.vectors[first(name)] for name in spec.vector_sizes()}
    return source


def ours(backend, spec, layout, rounds):
    source = repeated(spec, layout)
    read = backend.weight_bytes({n: m for n, m in source.matrices.items() if n != EMBEDDING})
    each = DEPTH // 32 + 1
    model = Model(source, backend, "f16", STREAMS * each)
    tables = [list(range(i * each, (i + 1) * each)) for i in range(STREAMS)]

    def step(runs):
        model.begin(runs)
        model.advance(float("inf"))
        model.draw([Draw(0, 0, 1, 0, 0)] * len(runs), spec.vocabulary)

    prompt, decodes = [Run([1] * DEPTH, 0, tables[0], 1)], [Run([1], DEPTH, t, 1) for t in tables]
    times = [seconds(lambda r=runs: step(r), rounds) for runs in (prompt, decodes[:1], decodes)]
    return read, times


@torch.inference_mode()
def theirs(device, spec, rounds):
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

    config = LlamaConfig(
        vocab_size=spec.vocabulary,
        hidden_size=spec.width,
        intermediate_size=spec.mlp_width,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
    )
    with torch.device(device):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def step(streams, tokens, cache):
        given = torch.ones(streams, tokens, dtype=torch.long, device=device)
        # The cache's keyword differs between releases, and its place does not.
        model(given, None, None, cache, logits_to_keep=1).logits.argmax(-1).tolist()

    times = [seconds(lambda: step(1, DEPTH, DynamicCache(config=config)), rounds)]
    step(1, DEPTH, cache := DynamicCache(config=config))
    for streams in (1, STREAMS):
        cache.batch_repeat_interleave(streams)
        times.append(seconds(lambda n=streams: step(n, 1, cache), rounds))
    read = sum(each.nbytes for each in model.parameters()) - model.lm_head.weight.nbytes
    return read, times


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--layers", type=int, help="32, or as many as the card holds in bf16")
    parser.add_argument("--shrink", type=int, default=1, help="narrows it, to try this program")
    parser.add_argument("--rounds", type=int, default=20)
    given = parser.parse_args(arguments)
    options = Options(backend="torch", device=given.device, gpu_split_auto=False)
    backend, shrink = TorchBackend(options, Backend(), print), given.shrink
    layers = given.layers or min(32, int((free_bytes(given.device) - 4e9) / 0.5e9))
    spec = small_spec(
        vocabulary=128256 // shrink,
        width=4096 // shrink,
        mlp_width=14336 // shrink,
        layers=(Layer(ROPE),) * layers,
        heads=32 // shrink,
        kv_heads=max(1, 8 // shrink),
        head_dim=128,
        attention_scale=128**-0.5,
    )
    rate = memory_rate(given.device, (1 << 30) // shrink)
    card = torch.cuda.get_device_name() if given.device == "cuda" else given.device
    print(f"{card} reads {rate / 1e9:.0f} GB/s. torch {torch.__version__}, {backend.level}.")
    print(f"{layers} layers, {DEPTH} tokens deep, in tokens a second:\n")
    print(f"| | prompt | one stream | {STREAMS} streams | one stream, of the memory rate |")
    print("|---|---|---|---|---|")

    def row(name, read, times):
        speeds = (f"{n / each:.0f}" for n, each in zip((DEPTH, 1, STREAMS), times, strict=True))
        print(f"| {name} | {' | '.join(speeds)} | {read / times[1] / rate:.0%} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()

    for name, layout in LAYOUTS.items():
        row(name, *ours(backend, spec, layout, given.rounds))
    row("transformers", *theirs(given.device, spec, given.rounds))
    print(f"\nThe goal for one stream is {GOAL:.0%} of the memory rate.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TAILRACE_CACHE"]:
        try:
            main(sys.argv[1:])
        except StartupError as error:
            sys.exit(str(error))
