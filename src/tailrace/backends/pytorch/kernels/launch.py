"""Chooses each kernel's tiles, and launches it."""

from typing import Any

import torch
from torch import Tensor

from tailrace.backends.pytorch.batch import Inputs, has_small_heads
from tailrace.backends.pytorch.bits import plane_widths
from tailrace.backends.pytorch.cache import Cache
from tailrace.backends.pytorch.decoding import MIXERS, levels
from tailrace.backends.pytorch.kernels import attention, products
from tailrace.backends.pytorch.matrices import Band, Matrix
from tailrace.backends.pytorch.plain import Heads, Kernels, Norm
from tailrace.core.weights import HADAMARD_SPAN, Blocks, Trellis

_TRANSFORM_SIZE = 1024
_MOST_SPLITS = 32
_BUSY_PROGRAMS = 256  # Attention is split until it has about two for each of a large GPU's cores.


class TritonKernels(Kernels):
    name = "triton"
    capturable = True

    def prepare(self, values: Tensor, norm: Norm | None, matrix: Matrix) -> Tensor:
        if norm and norm.bias is not None:
            values, norm = norm(values), None
        out = values.new_empty(
            (len(values), matrix.stored_columns),
            dtype=torch.float32 if matrix.exact else torch.float16,
        )
        _transform(values, out, matrix.span, norm, matrix.order, matrix.input_factors, matrix.lead)
        return out

    def restore(self, values: Tensor, factors: Tensor) -> Tensor:
        _transform(values, out := torch.empty_like(values), HADAMARD_SPAN, after=factors)
        return out

    def multiply(
        self, values: Tensor, band: Band, out: Tensor, add: bool, experts: Tensor | None = None
    ) -> None:
        (tokens, outputs), layout, tensors = out.shape, band.layout, band.tensors
        data, high, table = tensors["data"], tensors.get("high"), None
        form: dict[str, Any] = {}
        if isinstance(layout, Blocks):
            low_bits, high_bits = plane_widths(layout.bits)
            form = {"LOW": low_bits, "HIGH": high_bits}
            form |= {"GROUP": layout.group, "SUBGROUP": layout.subgroup}
            table = levels(out.device) if layout.lookup else None
        elif isinstance(layout, Trellis):
            multiplier, addend = MIXERS[layout.codebook]
            form = {"HALF_BITS": layout.half_bits, "MULTIPLIER": multiplier, "ADDEND": addend}
            form |= {"BYTES": layout.codebook == "mul1"}
        if tokens == 1 or experts is not None:
            tile = (1, 16, 256) if isinstance(layout, Trellis) else (1, 8, 512)
        elif values.dtype == torch.float32:
            tile = (16, 32, 64)
        else:
            tile = (16, 32, 128) if tokens <= 32 else (64, 64, 64)
        products.product[-(-outputs // tile[1]), -(-tokens // tile[0])](
            values,
            out,
            experts,
            tokens,
            values.stride(0),
            out.stride(0),
            outputs,
            band.columns,
            data,
            _words(data),
            high,
            _words(high),
            *map(tensors.get, ("scales", "minimums", "sub_scales", "sub_minimums")),
            table,
            add,
            *tile,
            **form,
            num_stages=2,
        )

    def store(self, qkv: Tensor, heads: Heads, inputs: Inputs) -> Tensor:
        how, query_norm, key_norm, frequencies, cache = heads
        _, count, kv_count, head_dim, _ = cache.shape
        if not _fusable(query_norm, key_norm):
            return super().store(qkv, heads, inputs)
        queries = qkv.new_empty(len(qkv), count, head_dim)
        attention.store[len(qkv), count + 2 * kv_count](
            qkv,
            queries,
            inputs.pages,
            inputs.positions,
            inputs.turns(how.rotary, frequencies) if len(frequencies) else None,
            query_norm and query_norm.weight,
            key_norm and key_norm.weight,
            query_norm.epsilon if query_norm else 0.0,
            float(how.scale),
            HEADS=count,
            PAIRS=len(frequencies),
            STAGES=_stages(cache.span),
            **_cache_arguments(cache),
            num_warps=1,
        )
        return queries

    def attend(self, qkv: Tensor, heads: Heads, inputs: Inputs) -> Tensor:
        how, cache = heads.attention, heads.cache
        _, count, kv_count, head_dim, _ = cache.shape
        queries, tiles, group = self.store(qkv, heads, inputs), len(inputs.tiles), count // kv_count
        # By the batch's shape alone, so that a graph serves any depth.
        splits = min(_MOST_SPLITS, -(-_BUSY_PROGRAMS // (tiles * kv_count)))
        parts = qkv.new_empty(len(qkv) * count, splits, head_dim)
        totals, out = qkv.new_empty(parts.shape[:2]), qkv.new_empty(len(qkv), count * head_dim)
        roomy = has_small_heads(cache.shape)
        attention.attend[tiles, kv_count, splits](
            queries,
            parts,
            totals,
            inputs.tiles,
            inputs.tables,
            GROUP=group,
            WINDOW=how.window,
            SOFTCAP=how.softcap,
            CAUSAL=how.causal,
            QUERIES=_power_of_two(max(16, inputs.batch.tile_tokens * group)),
            KEYS=64 if roomy and cache.bits == 16 else 32,
            **_cache_arguments(cache),
            num_stages=2 if roomy else 1,
            num_warps=4 if head_dim <= 128 else 8,
        )
        most, stages = _MOST_SPLITS if splits > 1 else 1, _stages(cache.span)
        attention.merge[(len(parts),)](
            parts, totals, out, splits, most, stages, head_dim, _power_of_two(head_dim)
        )
        return out


def _transform(
    values: Tensor,
    out: Tensor,
    span: int,
    norm: Norm | None = None,
    order: Tensor | None = None,
    before: Tensor | None = None,
    lead: int = 0,
    after: Tensor | None = None,
) -> None:
    products.transform[len(out), -(-out.shape[1] // _TRANSFORM_SIZE)](
        values,
        out,
        norm and norm.weight,
        order,
        before,
        after,
        norm.epsilon if norm else 0.0,
        values.stride(0),
        values.shape[1],
        out.shape[1],
        lead,
        _stages(span),
        _TRANSFORM_SIZE,
    )


def _fusable(query_norm: Norm | None, key_norm: Norm | None) -> bool:
    if not (query_norm and key_norm):
        return query_norm is key_norm
    plain = query_norm.bias is None and key_norm.bias is None
    return plain and query_norm.epsilon == key_norm.epsilon


def _cache_arguments(cache: Cache) -> dict[str, Any]:
    low, high = plane_widths(cache.bits)
    return {name: cache.tensors.get(name) for name in ("data", "high", "scales")} | {
        "KV_HEADS": cache.shape.kv_heads,
        "DIM": cache.shape.head_dim,
        "SIZE": _power_of_two(cache.shape.head_dim),
        "LOW": low,
        "HIGH": high,
    }


def _words(plane: Tensor | None) -> int:
    return 0 if plane is None else plane.shape[1] * plane.element_size() // 4


def _stages(span: int) -> int:
    return span.bit_length() - 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
