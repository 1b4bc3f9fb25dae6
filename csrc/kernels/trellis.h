// EXL3's trellis: each weight is a hash of the last 16 bits of a stream. The last rounding of a
// codebook, to 16 bits, is left out.
#pragma once

namespace tailrace {
namespace {

constexpr int kTrellisChunk = kHadamardSpan;  // Columns whose states stay in L1.
// For more tokens than have their sums in registers, weights are decoded once, into memory.
constexpr int kDecodeInTile = lesser(kTileTokens, ceil_div(kVecRegisters, 3));

struct TrellisScratch {
  Words states[kTrellisChunk][2];  // For each stream's first row, and for its second.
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
      out.states[start + column][step >> 2 & 1] =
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

// One column of both panels. For mul1 it is the sum of the hash's bytes times 2^-24, which is what
// that means as a half.
template <Codebook Book>
INLINE void decode(const Words (&column)[2], Vec (&weights)[2]) {
  constexpr uint32_t kFactor = Book == Codebook::mul1  ? 0x83dcd12d
                               : Book == Codebook::mcg ? 0xcbac1fed
                                                       : 89226354;
  alignas(kLineBytes) uint16_t terms[2][kStripRows];
  UNROLL for (int row = 0; row < kStripRows; row += sizeof(Hashes) / 2) {
    Hashes states;
    __builtin_memcpy(&states, column + row / kLanes, sizeof states);
    Hashes low = states * uint16_t(kFactor);
    Hashes high = multiply_high(states, uint16_t(kFactor)) + states * uint16_t(kFactor >> 16);
    if constexpr (Book == Codebook::three_inst) {
      constexpr uint32_t kTerm = 64248484;
      low += uint16_t(kTerm);
      high += uint16_t(kTerm >> 16);
      high = low < uint16_t(kTerm) ? high + 1 : high;
    }
    if constexpr (Book == Codebook::mul1) {
      low = add_bytes(low) + add_bytes(high);
    } else {
      low = (low & 0x8fff) ^ 0x3b60;
      high = (high & 0x8fff) ^ 0x3b60;
      __builtin_memcpy(terms[1] + row, &high, sizeof high);
    }
    __builtin_memcpy(terms[0] + row, &low, sizeof low);
  }
  asm("" : "+m"(terms));  // A load widens halves by itself, where a register would take shuffles.
  UNROLL for (int panel = 0; panel < 2; ++panel) {
    weights[panel] = load_f16(terms[0] + panel * kLanes);
    if constexpr (Book != Codebook::mul1) {
      weights[panel] = add(weights[panel], load_f16(terms[1] + panel * kLanes));
    }
  }
}

template <Codebook Book, int Tokens>
void trellis_tile(const TrellisScratch& scratch, const float* input, int stride, float* out) {
  const auto cell = [&](int token, int panel) { return out + token * kStripRows + panel * kLanes; };
  Vec sums[Tokens][2];
  for_each_cell(sums, [&](Vec& sum, int token, int panel) { sum = load(cell(token, panel)); });
  for (int k = 0; k < kTrellisChunk; ++k) {
    Vec weights[2];
    decode<Book>(scratch.states[k], weights);
    for_each_cell(sums, [&](Vec& sum, int token, int panel) {
      sum = fma(splat(input[size_t(token) * stride + k]), weights[panel], sum);
    });
  }
  for_each_cell(sums, [&](Vec& sum, int token, int panel) { store(cell(token, panel), sum); });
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
    if (tokens <= kDecodeInTile) {
      with_constant<kDecodeInTile>(tokens, [&]<int Tokens>() {
        trellis_tile<Book, Tokens>(scratch, input + start, columns, out);
      });
      continue;
    }
    for (int k = 0; k < kTrellisChunk; ++k) {
      Vec weights[2];
      decode<Book>(scratch.states[k], weights);
      for (int panel = 0; panel < 2; ++panel) store(scratch.weights[panel][k], weights[panel]);
    }
    multiply_floats<Layout::f32>(reinterpret_cast<const uint8_t*>(scratch.weights), kTrellisChunk,
                                 input + start, columns, tokens, out);
  }
  for (int token = 0; token < tokens; ++token) {
    finish_trellis<Book>(input + size_t(token) * columns, columns, out + token * kStripRows);
  }
}

}  // namespace
}  // namespace tailrace
