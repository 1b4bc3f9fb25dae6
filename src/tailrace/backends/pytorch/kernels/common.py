"""What the kernels share."""

import triton
import triton.language as tl

from tailrace.backends.pytorch import cache

LARGEST_HALF = tl.constexpr(cache.LARGEST_HALF)


@triton.jit
def narrowed(values, dtype: tl.constexpr):
    if dtype == tl.float16:
        values = tl.clamp(values, -LARGEST_HALF, LARGEST_HALF, tl.PropagateNan.ALL)
    return values.to(dtype)


@triton.jit
def hadamard(values, SIZE: tl.constexpr, STAGES: tl.constexpr):
    """Of each 2 ** STAGES values. A stage puts the sums of neighbours before their differences."""
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(values, (SIZE >> STAGES, 1 << STAGES >> 1, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (SIZE,))
    return values * 2.0 ** (-STAGES / 2)


@triton.jit
def _plane(plane, rows, live, words, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    word = start // COLUMNS * (COLUMNS * WIDTH // 32) + tl.arange(0, COLUMNS * WIDTH // 32)
    pointers = plane.to(tl.pointer_type(tl.int32)) + rows[:, None] * words + word[None, :]
    loaded = tl.load(pointers, live[:, None] & (word < words)[None, :], 0)
    shifts = tl.arange(0, 32 // WIDTH) * WIDTH
    fields = (loaded[:, :, None] >> shifts[None, None, :]) & ((1 << WIDTH) - 1)
    return tl.reshape(fields, (rows.shape[0], COLUMNS))


@triton.jit
def load_codes(
    low,
    high,
    rows,
    live,
    low_words,
    high_words,
    start,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """From planes that are LOW and HIGH bits wide. `start` is a multiple of COLUMNS."""
    codes = _plane(low, rows, live, low_words, start, LOW, COLUMNS)
    if HIGH > 0:
        codes |= _plane(high, rows, live, high_words, start, HIGH, COLUMNS) << LOW
    return codes


@triton.jit
def less(codes, ZERO: tl.constexpr):
    """codes - ZERO as floats, through the bits of 2 ** 23, since a conversion is much slower."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
