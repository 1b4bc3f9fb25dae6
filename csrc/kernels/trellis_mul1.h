// The codebook mul1: a weight is linear in the sum of its hash's bytes. With 8-bit input, summing
// them and multiplying is one dot product. A chunk's sums are below 2^24, so floats give the same.
#pragma once

namespace tailrace {
namespace {

constexpr int kChunkTiles = kTrellisChunk / kTrellisTile;
constexpr int kDecodedTokens = 8 * kTileTokens;  // Whose sums are held at once.
static_assert(4 * 255 * 127 * kTrellisChunk < 1 << 24);

void quantise_for_mul1(const float* row, int columns, TrellisInput* out) {
  for (const float* end = row + columns; row < end; row += kTrellisChunk, ++out) {
    Vec extent = splat(0.0f), total = extent;
    for (int i = 0; i < kTrellisChunk; i += kLanes) extent = max(extent, abs(load(row + i)));
    const float step = first(max(splat(1e-30f), mul(max_lanes(extent), splat(1.0f / 127))));
    int8_t bytes[kTrellisChunk];
    for (int i = 0; i < kTrellisChunk; i += kLanes) {
      const Vec codes = nearest(mul(load(row + i), splat(1.0f / step)));
      store(out->codes + i, codes);
      store_bytes(bytes + i, codes);
      total = add(total, codes);
    }
    for (int i = 0; i < kTrellisChunk; ++i) out->repeated[i] = repeat_code(bytes[i]);
    out->scale = step * (887.0f / 131072);
    out->offset = step * (-452608.0f / 131072) * first(sum_lanes(total));
  }
}

struct Mul1Scratch {
  Codes windows[16][kChunkTiles][kCodeParts];  // Each word of a stream, below the one before it.
  DecodedChunk weights;
  float sums[kDecodedTokens][kStripRows];
};

void read_windows(const uint8_t* from, int half_bits, Mul1Scratch& __restrict out) {
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    const Words before = words_before(from, half_bits);
    const uint16_t* high = reinterpret_cast<const uint16_t*>(&before);
    for (int word = 0; word < half_bits; ++word, high = halves(from), from += sizeof(Words)) {
      __builtin_prefetch(from + kPrefetchBytes, 0, 2);
      UNROLL for (int part = 0; part < kCodeParts; ++part) {
        const int lane = part * kCodeLanes;
        out.windows[word][tile][part] = join_words(high + lane, halves(from) + lane);
      }
    }
  }
}

// Calls visit(tile, column within it, second, hashes) for one part of every column's lanes.
template <class Visit>
INLINE void for_each_hash(const Mul1Scratch& scratch, int half_bits, int part, Visit visit) {
#pragma GCC unroll 1
  for (int column = 0; column < kTrellisTile; ++column) {
    const unsigned last[2] = {unsigned(state_end(half_bits, column, 0) - 1),
                              unsigned(state_end(half_bits, column, 1) - 1)};
    UNROLL for (int tile = 0; tile < kChunkTiles; ++tile) {
      UNROLL for (int second = 0; second < 2; ++second) {
        const Codes window = scratch.windows[last[second] / 16][tile][part];
        const Codes states = shift_right(window, 15 - last[second] % 16) & 0xffff;
        visit(tile, column, second, states * 0x83dcd12d);
      }
    }
  }
}

template <int Tokens>
void mul1_tile(Mul1Scratch& scratch, int half_bits, const TrellisInput* input, int stride) {
  constexpr int kChains = Tokens == 1 ? 2 : 1;  // Or a lone token would wait for its own sums.
  for (int part = 0; part < kCodeParts; ++part) {
    Codes sums[Tokens][2][kChains] = {};
    for_each_hash(scratch, half_bits, part,
                  [&](int tile, int column, int second, Codes hashes) INLINE_LAMBDA {
                    UNROLL for (int token = 0; token < Tokens; ++token) {
                      const int32_t* codes = input[token * stride].repeated + column;
                      Codes& sum = sums[token][second][tile % kChains];
                      sum = add_byte_products(sum, hashes, codes[tile * kTrellisTile]);
                    }
                  });
    UNROLL for (int token = 0; token < Tokens; ++token) {
      UNROLL for (int second = 0; second < 2; ++second) {
        const Codes* chains = sums[token][second];
        store_sums(scratch.sums[token] + second * kLanes + part * kCodeLanes,
                   kChains == 1 ? chains[0] : chains[0] + chains[kChains - 1]);
      }
    }
  }
}

void decode_mul1(Mul1Scratch& scratch, int half_bits) {
  for (int part = 0; part < kCodeParts; ++part) {
    for_each_hash(scratch, half_bits, part,
                  [&](int tile, int column, int second, Codes hashes) INLINE_LAMBDA {
                    float* weights = scratch.weights[second][tile * kTrellisTile + column];
                    store_sums(weights + part * kCodeLanes,
                               add_byte_products(Codes{}, hashes, repeat_code(1)));
                  });
  }
}

void multiply_mul1(const Matrix& matrix, const uint8_t* strip, const void* rows, int tokens,
                   float* out, uint8_t* bytes) {
  static_assert(sizeof(Mul1Scratch) <= strip_scratch_bytes(0));
  Mul1Scratch& scratch = *reinterpret_cast<Mul1Scratch*>(bytes);
  const int half_bits = matrix.format.bits, chunks = matrix.columns / kTrellisChunk;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    read_windows(strip + strip_bytes(matrix.format, chunk * kTrellisChunk), half_bits, scratch);
    if (tokens > kDecodeInTile) decode_mul1(scratch, half_bits);
    for (int first = 0; first < tokens; first += kDecodedTokens) {
      const TrellisInput* input = static_cast<const TrellisInput*>(rows) + first * chunks + chunk;
      const int count = lesser(kDecodedTokens, tokens - first);
      if (tokens > kDecodeInTile) {
        __builtin_memset(scratch.sums, 0, count * sizeof scratch.sums[0]);
        multiply_decoded(scratch.weights, input->codes, chunks * sizeof *input / sizeof(float),
                         count, scratch.sums[0]);
      } else {
        with_constant<kDecodeInTile>(
            count, [&]<int Tokens>() { mul1_tile<Tokens>(scratch, half_bits, input, chunks); });
      }
      for (int token = 0; token < count; ++token, input += chunks) {
        UNROLL for (int lane = 0; lane < kStripRows; lane += kLanes) {
          float* cell = out + (first + token) * kStripRows + lane;
          const Vec sums = load(scratch.sums[token] + lane);
          store(cell, add(load(cell), fma(sums, splat(input->scale), splat(input->offset))));
        }
      }
    }
  }
}

}  // namespace
}  // namespace tailrace
