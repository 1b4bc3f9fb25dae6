// EXL3's trellis: each weight is a hash of the last 16 bits of a stream. The last rounding of a
// codebook, to 16 bits, is left out. This is what the codebooks share.
#pragma once

namespace tailrace {
namespace {

constexpr int kTrellisChunk = kHadamardSpan;  // Columns whose states stay in L1.
// For more tokens than have their sums in registers, weights are decoded once, into memory.
constexpr int kDecodeInTile = lesser(kTileTokens, ceil_div(kVecRegisters, 3));

using DecodedChunk = float[2][kTrellisChunk][kLanes];

// How many bits of its stream have gone by at the end of a state. `second` is of the stream's rows.
constexpr int state_end(int half_bits, int column, int second) {
  const int step = column % 8 / 2 * 8 + second * 4 + column / 8 * 2 + column % 2;
  return (step + 1) * half_bits / 2;
}

// A stream's first states begin in the last word of the one before it, round its tile's ring.
INLINE Words words_before(const uint8_t* tile, int half_bits) {
  Words w;
  __builtin_memcpy(&w, tile + (half_bits - 1) * sizeof w, sizeof w);
  return Words{w[7],  w[0], w[1], w[2],  w[3],  w[4],  w[5],  w[6],
               w[15], w[8], w[9], w[10], w[11], w[12], w[13], w[14]};
}

INLINE void multiply_decoded(const DecodedChunk& weights, const float* input, int stride,
                             int tokens, float* out) {
  multiply_floats<Layout::f32>(reinterpret_cast<const uint8_t*>(weights), kTrellisChunk, input,
                               stride, tokens, out);
}

// Kernels leave every stream's first row in one panel, and its second in the other.
void put_rows_in_order(float* out, int tokens) {
  for (int token = 0; token < tokens; ++token, out += kStripRows) {
    for (int i = kLanes / 2; i < kLanes; ++i) {
      const float moved = out[i];
      out[i] = out[i + kLanes / 2];
      out[i + kLanes / 2] = moved;
    }
  }
}

}  // namespace
}  // namespace tailrace
