"""The kernels in plain torch. They run on any device, and are the reference for Triton's."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.backends.interface import Attention
from tailrace.backends.pytorch.batch import Inputs, Span
from tailrace.backends.pytorch.bits import rotated
from tailrace.backends.pytorch.cache import Cache
from tailrace.backends.pytorch.decoding import decoded
from tailrace.backends.pytorch.matrices import Band, Matrix
from tailrace.core.options import PAGE_TOKENS, pages_for
from tailrace.core.weights import HADAMARD_SPAN

# Weights are decoded this many at a time: to stay in a CPU's cache, or to keep a GPU busy.
_DECODED_ON_CPU, _DECODED_ON_GPU = 1 << 19, 1 << 22
_PAGES_AT_ONCE = 32  # Bounds attention's memory at any depth.


class Norm(NamedTuple):
    """As the interface's, on a device."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None

    def __call__(self, values: Tensor) -> Tensor:
        shape = list(self.weight.shape)
        if self.bias is None:
            return functional.rms_norm(values, shape, self.weight, self.epsilon)
        return functional.layer_norm(values, shape, self.weight, self.bias, self.epsilon)


class Heads(NamedTuple):
    """One layer's attention, on a device."""

    attention: Attention
    query_norm: Norm | None
    key_norm: Norm | None
    frequencies: Tensor
    cache: Cache


class Kernels:
    name = "plain"
    capturable = False  # Whether they take all that varies from tensors, as a graph needs.

    def prepare(self, values: Tensor, norm: Norm | None, matrix: Matrix) -> Tensor:
        """The input as the matrix's bands read it."""
        if norm:
            values = norm(values)
        if matrix.order is not None:
            values = values.index_select(1, matrix.order)
        if missing := matrix.stored_columns - values.shape[1]:
            values = functional.pad(values, (matrix.lead, missing - matrix.lead))
        if matrix.input_factors is not None:
            values = values * matrix.input_factors
        return rotated(values, matrix.span) if matrix.span > 1 else values

    def multiply(
        self, values: Tensor, band: Band, out: Tensor, add: bool, experts: Tensor | None = None
    ) -> None:
        """With `experts`, the band holds one matrix after another, and each row names its own."""
        assert experts is None
        if band.tensors["data"].dtype == torch.float32:
            _product(values, band.tensors["data"], out, add)
            return
        most = _DECODED_ON_CPU if out.device.type == "cpu" else _DECODED_ON_GPU
        step = max(1, most // band.columns // HADAMARD_SPAN) * HADAMARD_SPAN
        for start in range(0, band.rows, step):
            floats = decoded(band.between(start, start + step))
            _product(values, floats, out[:, start : start + step], add)

    def restore(self, values: Tensor, factors: Tensor) -> Tensor:
        """A trellis's output transform."""
        return rotated(values, HADAMARD_SPAN) * factors

    def attend(self, qkv: Tensor, heads: Heads, inputs: Inputs) -> Tensor:
        cache = heads.cache
        queries = self.store(qkv, heads, inputs).unflatten(1, (cache.shape.kv_heads, -1))
        attended = [
            _attend(queries[run.row : run.row + run.tokens], heads, run, inputs.tables)
            for run in inputs.batch.runs
        ]
        return cache.turned(torch.cat(attended)).flatten(1)

    def store(self, qkv: Tensor, heads: Heads, inputs: Inputs) -> Tensor:
        """Writes the keys and values. Returns [tokens, heads, head_dim] in the cache's basis."""
        attention, query_norm, key_norm, frequencies, cache = heads
        _, count, kv_count, head_dim, _ = cache.shape
        every = qkv.unflatten(1, (-1, head_dim)).clone()
        queries, keys = every[:, :count], every[:, count : count + kv_count]
        for part, norm in ((queries, query_norm), (keys, key_norm)):
            if norm:
                part.copy_(norm(part))
        if pairs := len(frequencies):
            cosines, sines = inputs.turns(attention.rotary, frequencies).split(1, 1)
            a, b = every[:, : count + kv_count, : 2 * pairs].split(pairs, -1)
            a[:], b[:] = a * cosines - b * sines, b * cosines + a * sines
        cache.write(inputs.pages, inputs.positions, every[:, count:].unflatten(1, (2, -1)))
        return cache.turned(queries) * attention.scale


def _product(values: Tensor, weights: Tensor, out: Tensor, add: bool) -> None:
    # With the weights on the right, a CPU's BLAS would first copy them all.
    (out.add_ if add else out.copy_)((weights @ values.T).T)


def _attend(queries: Tensor, heads: Heads, run: Span, tables: Tensor) -> Tensor:
    """`queries` is [tokens, KV heads, group, head_dim]. Nothing outside the run is ever read."""
    attention, device = heads.attention, queries.device
    rows = queries.transpose(0, 1).flatten(1, 2)
    first = max(0, run.position + 1 - attention.window) if attention.window else 0
    parts, totals = [], []
    pages = range(first // PAGE_TOKENS, pages_for(run.end), _PAGES_AT_ONCE)
    for page in pages:
        base = page * PAGE_TOKENS
        start, stop = max(first, base), min(run.end, base + _PAGES_AT_ONCE * PAGE_TOKENS)
        own = tables[run.table + page : run.table + pages_for(stop)]
        keys, values = heads.cache.read(own)[:, :, start - base : stop - base]
        scores = rows @ keys.mT
        if attention.softcap:
            scores = attention.softcap * (scores / attention.softcap).tanh()
        if run.tokens > 1 and (attention.window or stop > run.position):
            at = torch.arange(run.position, run.end, device=device)[:, None, None]
            ago = at - torch.arange(start, stop, device=device)
            hidden = (ago < 0) & attention.causal | (ago >= (attention.window or run.end))
            # Not infinity: some queries may see none of these pages.
            scores.unflatten(1, (run.tokens, -1)).masked_fill_(hidden, -1e30)
        parts.append(scores.softmax(-1) @ values)
        if len(pages) > 1:
            totals.append(scores.logsumexp(-1, keepdim=True))
    merged = (torch.stack(parts) * torch.stack(totals).softmax(0)).sum(0) if totals else parts[0]
    return torch.unflatten(merged, 1, (run.tokens, -1)).transpose(0, 1)
