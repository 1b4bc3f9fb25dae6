// The codebooks 3inst and mcg: a weight is the sum of its hash's two halves, read as f16.
#pragma once

namespace tailrace {
namespace {

struct HalvesScratch {
  Words states[kTrellisChunk][2];  // For each stream's first row, and for its second.
  DecodedChunk weights;
};

template <int HalfBits>
void read_states(const uint8_t* from, HalvesScratch& __restrict out) {
  for (int start = 0; start < kTrellisChunk; start += kTrellisTile) {
    Words words[1 + HalfBits];
    words[0] = words_before(from, HalfBits);
    UNROLL for (int i = 1; i <= HalfBits; ++i, from += sizeof(Words)) {
      if (i % 2) __builtin_prefetch(from + kPrefetchBytes, 0, 2);
      __builtin_memcpy(&words[i], from, sizeof(Words));
    }
    UNROLL for (int column = 0; column < kTrellisTile; ++column) {
      UNROLL for (int second = 0; second < 2; ++second) {
        const int end = state_end(HalfBits, column, second), word = end / 16, shift = end % 16;
        out.states[start + column][second] =
            shift ? words[word] << shift | words[word + 1] >> (16 - shift) : words[word];
      }
    }
  }
}

template <int HalfBits = 16>
auto state_reader(int half_bits) -> void (*)(const uint8_t*, HalvesScratch&) {
  if constexpr (HalfBits > 2) {
    if (half_bits != HalfBits) return state_reader<HalfBits - (HalfBits > 8 ? 2 : 1)>(half_bits);
  }
  return read_states<HalfBits>;
}

// One column of both panels.
template <Codebook Book>
INLINE void decode(const Words (&column)[2], Vec (&weights)[2]) {
  constexpr uint32_t kFactor = Book == Codebook::mcg ? 0xcbac1fed : 89226354;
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
    low = (low & 0x8fff) ^ 0x3b60;
    high = (high & 0x8fff) ^ 0x3b60;
    __builtin_memcpy(terms[0] + row, &low, sizeof low);
    __builtin_memcpy(terms[1] + row, &high, sizeof high);
  }
  asm("" : "+m"(terms));  // A load widens halves by itself, where a register would take shuffles.
  UNROLL for (int panel = 0; panel < 2; ++panel) {
    weights[panel] = add(load_f16(terms[0] + panel * kLanes), load_f16(terms[1] + panel * kLanes));
  }
}

template <Codebook Book, int Tokens>
void halves_tile(const HalvesScratch& scratch, const float* input, int stride, float* out) {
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

template <Codebook Book>
void multiply_halves(const Matrix& matrix, const uint8_t* strip, const void* rows, int tokens,
                     float* out, uint8_t* bytes) {
  static_assert(sizeof(HalvesScratch) <= strip_scratch_bytes(0));
  HalvesScratch& scratch = *reinterpret_cast<HalvesScratch*>(bytes);
  const auto read = state_reader(matrix.format.bits);
  const int columns = matrix.columns;
  for (int start = 0; start < columns; start += kTrellisChunk) {
    const float* input = static_cast<const float*>(rows) + start;
    read(strip + strip_bytes(matrix.format, start), scratch);
    if (tokens <= kDecodeInTile) {
      with_constant<kDecodeInTile>(
          tokens, [&]<int Tokens>() { halves_tile<Book, Tokens>(scratch, input, columns, out); });
      continue;
    }
    for (int k = 0; k < kTrellisChunk; ++k) {
      Vec weights[2];
      decode<Book>(scratch.states[k], weights);
      for (int panel = 0; panel < 2; ++panel) store(scratch.weights[panel][k], weights[panel]);
    }
    multiply_decoded(scratch.weights, input, columns, tokens, out);
  }
}

}  // namespace
}  // namespace tailrace
