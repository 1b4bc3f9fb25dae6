// EXL3's trellis: each weight is a hash of the last 16 bits of a stream. The last rounding of a
// codebook, to 16 bits, is left out.
#pragma once

namespace tailrace {
namespace {

constexpr int kTrellisChunk = kHadamardSpan;  // Columns whose states stay in L1.
constexpr int kDecodeInTile = 2;              // For more tokens, weights are decoded once.

struct TrellisScratch {
  Words states[2][kTrellisChunk];  // For each stream's first row, and for its second.
  float weights[2][kTrellisChunk][kLanes];
};

template <int HalfBits>
void read_states(const uint8_t* from, TrellisScratch& __restrict out) {
  for (int start = 0; start < kTrellisChunk; start += kTrellisTile) {
    Words words[1 + HalfBits];
    UNROLL for (int i = 1; i <= HalfBits; ++i, from += sizeof(Words)) {
      if (i % 2) __builtin_prefetch(from + kPrefetchBytes, 0, 2);
      __builtin_memcpy(&words[i], from, sizeof(Words));
    }
    // A stream's first states begin in the one before it, round its tile's ring.
    const Words w = words[HalfBits];
    words[0] = Words{w[7],  w[0], w[1], w[2],  w[3],  w[4],  w[5],  w[6],
                     w[15], w[8], w[9], w[10], w[11], w[12], w[13], w[14]};
#pragma GCC unroll 32
    for (int step = 0; step < 2 * kTrellisTile; ++step) {
      const int end = (step + 1) * HalfBits / 2, word = end / 16, shift = end % 16;
      const int column = 2 * (step >> 3) + (step & 1) + 8 * (step >> 1 & 1);
      out.states[step >> 2 & 1][start + column] =
          shift ? words[word] << shift | words[word + 1] >> (16 - shift) : words[word];
    }
  }
}

template <int HalfBits = 16>
auto state_reader(int half_bits) -> void (*)(const uint8_t*, TrellisScratch&) {
  if constexpr (HalfBits > 2) {
    if (half_bits != HalfBits) return state_reader<HalfBits - (HalfBits > 8 ? 2 : 1)>(half_bits);
  }
  return read_states<HalfBits>;
}

INLINE Vec as_halves(Words words) {
  uint16_t stored[kLanes];
  __builtin_memcpy(stored, &words, sizeof words);
  return load_f16(stored);
}

// For mul1, the sum of the hash's bytes times 2^-24, which is what it means as a half.
template <Codebook Book>
INLINE Vec decode(Words states) {
  constexpr uint32_t kFactor = Book == Codebook::mul1  ? 0x83dcd12d
                               : Book == Codebook::mcg ? 0xcbac1fed
                                                       : 89226354;
  Words low = states * uint16_t(kFactor);
  Words high = multiply_high(states, uint16_t(kFactor)) + states * uint16_t(kFactor >> 16);
  if constexpr (Book == Codebook::mul1) return as_halves(add_bytes(low) + add_bytes(high));
  if constexpr (Book == Codebook::three_inst) {
    constexpr uint32_t kTerm = 64248484;
    low += uint16_t(kTerm);
    high += uint16_t(kTerm >> 16) - Words(low < uint16_t(kTerm));  // A true lane is -1.
  }
  return add(as_halves((low & 0x8fff) ^ 0x3b60), as_halves((high & 0x8fff) ^ 0x3b60));
}

// Puts one token's outputs in order, and completes mul1, which is linear in what was summed.
template <Codebook Book>
void finish_trellis(const float* input, int columns, float* out) {
  if constexpr (Book == Codebook::mul1) {
    Vec total = splat(0.0f);
    for (int i = 0; i < columns; i += kLanes) total = add(total, load(input + i));
    const Vec offset = mul(sum_lanes(total), splat(-452608.0f / 131072));
    for (int i = 0; i < kStripRows; i += kLanes) {
      store(out + i, fma(load(out + i), splat(887.0f * 128), offset));
    }
  }
  for (int i = kLanes / 2; i < kLanes; ++i) {
    const float moved = out[i];
    out[i] = out[i + kLanes / 2];
    out[i + kLanes / 2] = moved;
  }
}

// `out` must start as zeros.
template <Codebook Book>
void multiply_trellis(const Matrix& matrix, const uint8_t* strip, const float* input, int tokens,
                      float* out, uint8_t* bytes) {
  static_assert(sizeof(TrellisScratch) <= strip_scratch_bytes(0));
  TrellisScratch& scratch = *reinterpret_cast<TrellisScratch*>(bytes);
  const auto read = state_reader(matrix.format.bits);
  const int columns = matrix.columns;
  for (int start = 0; start < columns; start += kTrellisChunk) {
    read(strip + strip_bytes(matrix.format, start), scratch);
    for (int half = 0; half < 2; ++half) {
      const auto column = [&](int k)
                              INLINE_LAMBDA { return decode<Book>(scratch.states[half][k]); };
      if (tokens <= kDecodeInTile) {
        multiply_panel<kDecodeInTile>(input + start, columns, kTrellisChunk, tokens,
                                      out + half * kLanes, column);
      } else {
        for (int k = 0; k < kTrellisChunk; ++k) store(scratch.weights[half][k], column(k));
      }
    }
    if (tokens > kDecodeInTile) {
      multiply_floats<Layout::f32>(reinterpret_cast<const uint8_t*>(scratch.weights), kTrellisChunk,
                                   input + start, columns, tokens, out);
    }
  }
  for (int token = 0; token < tokens; ++token) {
    finish_trellis<Book>(input + size_t(token) * columns, columns, out + token * kStripRows);
  }
}

}  // namespace
}  // namespace tailrace
