// AVX-512 with VNNI.
#include "avx512_vectors.h"

namespace tailrace {
namespace {

INLINE Codes add_pair_products(Codes sums, Codes pairs, int32_t pair) {
  return Codes(_mm512_dpwssd_epi32(__m512i(sums), __m512i(pairs), _mm512_set1_epi32(pair)));
}

INLINE int32_t repeat_code(int8_t code) { return int32_t(uint8_t(code) * 0x01010101u); }
INLINE Codes add_byte_products(Codes sums, Codes bytes, int32_t repeated) {
  return Codes(_mm512_dpbusd_epi32(__m512i(sums), __m512i(bytes), _mm512_set1_epi32(repeated)));
}

template <int Bits>
INLINE void write_offsets(ActivationBlock& block, int zero) {
  const auto pairs = [&](int start) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block.codes + start));
    return _mm_maddubs_epi16(_mm_set1_epi8(1), codes);
  };
  __m128i sums =
      _mm_madd_epi16(_mm_add_epi16(pairs(0), pairs(kLanes)), _mm_set1_epi16(int16_t(-zero)));
  sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4e));
  block.offset = _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xb1)));
}

template <class Store, int Bits, int Tokens>
[[gnu::noinline]] void integer_tile(const Tile& tile, Prefetcher ahead) {
  const auto cell = [&](int token, int p) {
    return tile.out + token * kStripRows + p * kPanelRows;
  };
  Vec totals[Tokens][2];
  UNROLL for (int token = 0; token < Tokens; ++token) {
    UNROLL for (int p = 0; p < 2; ++p) totals[token][p] = load(cell(token, p));
  }
  const ActivationBlock* input = tile.input;
  for (int block = 0; block < tile.blocks; ++block, input += kTileTokens) {
    __m512i sums[Tokens][2];
    UNROLL for (int p = 0; p < 2; ++p) {
      ahead.advance();
      UNROLL for (int token = 0; token < Tokens; ++token) {
        sums[token][p] = _mm512_set1_epi32(input[token].offset);
      }
    }
    UNROLL for (int step = 0; step < Store::kSteps; ++step) {
      __m512i weights[2];
      UNROLL for (int p = 0; p < 2; ++p) {
        weights[p] = __m512i(load_step<Store::kBits>(Store::codes(tile.weights, block, p), step));
      }
      UNROLL for (int token = 0; token < Tokens; ++token) {
        const __m512i four = _mm512_set1_epi32(load_word(input[token].codes + 4 * step));
        UNROLL for (int p = 0; p < 2; ++p) {
          sums[token][p] = _mm512_dpbusd_epi32(sums[token][p], weights[p], four);
        }
      }
    }
    UNROLL for (int p = 0; p < 2; ++p) {
      const Vec scales = Store::scales(tile.weights, block, p);
      UNROLL for (int token = 0; token < Tokens; ++token) {
        totals[token][p] = fma(_mm512_cvtepi32_ps(sums[token][p]),
                               mul(scales, splat(input[token].scale)), totals[token][p]);
      }
    }
  }
  UNROLL for (int token = 0; token < Tokens; ++token) {
    UNROLL for (int p = 0; p < 2; ++p) store(cell(token, p), totals[token][p]);
  }
}

}  // namespace
}  // namespace tailrace

#include "../kernels/table.h"

const tailrace::Kernels tailrace::kAvx512Kernels = tailrace::kTable;
