"""Products with packed weights, which are decoded in registers."""

import triton
import triton.language as tl

from tailrace.backends.pytorch.kernels.common import hadamard, less, load_codes, narrowed


@triton.jit
def transform(
    source,
    out,
    norm,
    order,
    before,
    after,
    epsilon,
    stride,
    width,
    stored,
    lead,
    STAGES: tl.constexpr,
    SIZE: tl.constexpr,
):
    """An RMS norm, a permutation or padding, factors, a Hadamard and factors, each if given."""
    source += tl.program_id(0) * stride
    column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    inside = column < stored
    index = column - lead
    if order is not None:
        index = tl.load(order + column, inside, 0)
    given = inside & (index >= 0) & (index < width)
    values = tl.load(source + index, given, 0.0)
    if norm is not None:
        squares = tl.zeros((4096,), tl.float32)
        for start in range(0, width, 4096):
            at = start + tl.arange(0, 4096)
            part = tl.load(source + at, at < width, 0.0)
            squares += part * part
        values *= tl.rsqrt(tl.sum(squares) / width + epsilon) * tl.load(norm + index, given, 0.0)
    if before is not None:
        values *= tl.load(before + column, inside, 0.0)
    values = hadamard(values, SIZE, STAGES)
    if after is not None:
        values *= tl.load(after + column, inside, 0.0)
    out += tl.program_id(0) * stored
    tl.store(out + column, narrowed(values, out.dtype.element_ty), inside)


@triton.jit
def _factors(wide, fine, rows, live, at, columns, GROUP: tl.constexpr, SUBGROUP: tl.constexpr):
    mask = live[:, None] & (at < columns)[None, :]
    offsets = rows[:, None] * (columns // GROUP) + (at // GROUP)[None, :]
    factors = tl.load(wide + offsets, mask, 0.0).to(tl.float32)
    if SUBGROUP > 0:
        offsets = rows[:, None] * (columns // SUBGROUP) + (at // SUBGROUP)[None, :]
        factors *= tl.load(fine + offsets, mask, 0).to(tl.float32)
    return factors[:, :, None]


@triton.jit
def _codebook(states, MULTIPLIER: tl.constexpr, ADDEND: tl.constexpr, BYTES: tl.constexpr):
    mixed = states * tl.full((), MULTIPLIER, tl.uint32) + tl.full((), ADDEND, tl.uint32)
    if BYTES:
        pairs = (mixed & 0x00FF00FF) + ((mixed >> 8) & 0x00FF00FF)
        sums = less((pairs * 0x10001) >> 16, 0)
        values = (sums * (887 / 131072) - 452608 / 131072).to(tl.float16)
    else:
        halves = (mixed & tl.full((), 0x8FFF8FFF, tl.uint32)) ^ 0x3B603B60
        low = halves.to(tl.uint16).to(tl.float16, bitcast=True)
        values = low + (halves >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return values


@triton.jit
def _trellis_states(data, rows, live, words, start, HALF_BITS: tl.constexpr, SIZE: tl.constexpr):
    """Neighbouring inputs have neighbouring states, so one window of 32 bits holds both."""
    WORDS: tl.constexpr = 4 * HALF_BITS
    column = (start + 2 * tl.arange(0, SIZE // 2))[None, :]
    row = (rows % 16).to(tl.int32)[:, None]
    step = row % 8 * 32 + column % 8 // 2 * 8 + row // 8 * 4 + column % 16 // 8 * 2 + 1
    last = (step + 1) * HALF_BITS // 2 - 1
    tile = data + (rows // 16)[:, None] * words + column // 16 * WORDS
    mask = live[:, None] & (column // 16 * WORDS < words)
    later = tl.load(tile + last // 32, mask, 0).to(tl.uint32, bitcast=True)
    earlier = tl.load(tile + (last // 32 + WORDS - 1) % WORDS, mask, 0).to(tl.uint32, bitcast=True)
    end = (last % 32).to(tl.uint32)
    window = (later >> (31 - end)) | (earlier << end << 1)
    states = tl.join(window >> ((HALF_BITS + 1) // 2), window) & 0xFFFF
    return tl.reshape(states, (rows.shape[0], SIZE))


@triton.jit(do_not_specialize=["tokens"])
def product(
    inputs,
    out,
    experts,
    tokens,
    input_stride,
    out_stride,
    outputs,
    columns,
    data,
    data_words,
    high,
    high_words,
    scales,
    minimums,
    sub_scales,
    sub_minimums,
    levels,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOW: tl.constexpr = 0,
    HIGH: tl.constexpr = 0,
    GROUP: tl.constexpr = 0,
    SUBGROUP: tl.constexpr = 0,
    HALF_BITS: tl.constexpr = 0,
    MULTIPLIER: tl.constexpr = 0,
    ADDEND: tl.constexpr = 0,
    BYTES: tl.constexpr = False,
):
    """A tile of TOKENS by ROWS. One token is bound by memory, and leaves the tensor cores alone."""
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, live = output.to(tl.int64), output < outputs
    if experts is not None:
        expert = tl.load(experts + tl.program_id(1))
        rows += expert * outputs
        live &= expert >= 0  # Another rank's, which gives zeros.
    sums = tl.zeros((ROWS, COLUMNS if TOKENS == 1 else TOKENS), tl.float32)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = (column < columns)[None, :]
        if HALF_BITS > 0:
            states = _trellis_states(data, rows, live, data_words, start, HALF_BITS, COLUMNS)
            weights = _codebook(states, MULTIPLIER, ADDEND, BYTES)
        elif LOW > 0:
            codes = load_codes(
                data, high, rows, live, data_words, high_words, start, LOW, HIGH, COLUMNS
            )
            if levels is not None:
                weights = tl.load(levels + codes)
            else:
                weights = less(codes, 1 << (LOW + HIGH - 1) if minimums is None else 0)
            ALIKE: tl.constexpr = 16 if SUBGROUP % 32 else 32  # Columns with the same factors.
            at = start + ALIKE * tl.arange(0, COLUMNS // ALIKE)
            weights = tl.reshape(weights, (ROWS, COLUMNS // ALIKE, ALIKE))
            weights *= _factors(scales, sub_scales, rows, live, at, columns, GROUP, SUBGROUP)
            if minimums is not None:
                weights += _factors(
                    minimums, sub_minimums, rows, live, at, columns, GROUP, SUBGROUP
                )
            weights = tl.reshape(weights, (ROWS, COLUMNS))
        else:
            offsets = rows[:, None] * columns + column[None, :]
            weights = tl.load(data + offsets, live[:, None] & inside, 0.0).to(tl.float32)
        offsets = token[:, None] * input_stride + column[None, :]
        values = tl.load(inputs + offsets, (token < tokens)[:, None] & inside, 0.0)
        if TOKENS == 1:
            sums += weights.to(tl.float32) * values.to(tl.float32)
        else:
            sums = tl.dot(weights.to(values.dtype), tl.trans(values), sums, input_precision="ieee")
    if TOKENS == 1:
        sums = tl.sum(sums, 1, keep_dims=True)
    out += token[None, :] * out_stride + output[:, None]
    wanted = (token < tokens)[None, :] & (output < outputs)[:, None]
    if ADD:
        sums += tl.load(out, wanted, 0.0)
    tl.store(out, sums, wanted)
