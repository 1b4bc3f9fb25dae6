// AVX-512 without VNNI, as on Skylake's Xeons.
#include "avx512_vectors.h"
#include "x86_runs.h"

namespace tailrace {
namespace {

// Or compilers regroup the sums, and run out of registers.
INLINE void pin(__m512i& sum) { asm volatile("" : "+v"(sum)); }

INLINE Codes add_pair_products(Codes sums, Codes pairs, int32_t pair) {
  __m512i sum = _mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi32(pair));
  pin(sum = _mm512_add_epi32(__m512i(sums), sum));
  return Codes(sum);
}
INLINE Codes add_byte_products(Codes sums, Codes bytes, int32_t repeated) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(bytes), _mm512_set1_epi8(1));
  return add_pair_products(sums, Codes(pairs), repeated);
}

template <class Store, int Bits, int Tokens>
[[gnu::noinline]] void integer_tile(const Tile& tile, Prefetcher ahead) {
  constexpr int kRunSteps = lesser(Store::kSteps, run_steps(Bits));
  const uint8_t* const strip = tile.weights;
  float* const out = tile.out;
  const ActivationBlock* input = tile.input;
  for (int block = 0, blocks = tile.blocks; block < blocks; ++block, input += kTileTokens) {
    UNROLL for (int p = 0; p < 2; ++p) ahead.advance();
    __m512i wide[Tokens][2];
    UNROLL for (int run = 0; run < Store::kSteps / kRunSteps; ++run) {
      __m512i sums[Tokens][2];
      UNROLL for (int i = 0; i < kRunSteps; ++i) {
        const int step = run * kRunSteps + i;
        __m512i weights[2];
        UNROLL for (int p = 0; p < 2; ++p) {
          weights[p] = __m512i(load_step<Store::kBits>(Store::codes(strip, block, p), step));
        }
        UNROLL for (int token = 0; token < Tokens; ++token) {
          const __m512i four = _mm512_set1_epi32(load_word(input[token].codes + 4 * step));
          const __m512i offset = _mm512_set1_epi32(load_word(input[token].run_offsets[run]));
          UNROLL for (int p = 0; p < 2; ++p) {
            __m512i& sum = sums[token][p];
            sum = _mm512_add_epi16(i ? sum : offset, _mm512_maddubs_epi16(weights[p], four));
            pin(sum);
          }
        }
      }
      UNROLL for (int token = 0; token < Tokens; ++token) {
        UNROLL for (int p = 0; p < 2; ++p) {
          const __m512i sum = _mm512_madd_epi16(sums[token][p], _mm512_set1_epi16(1));
          wide[token][p] = run ? _mm512_add_epi32(wide[token][p], sum) : sum;
        }
      }
    }
    UNROLL for (int p = 0; p < 2; ++p) {
      const Vec scales = Store::scales(strip, block, p);
      UNROLL for (int token = 0; token < Tokens; ++token) {
        float* cell = out + token * kStripRows + p * kPanelRows;
        store(cell, fma(_mm512_cvtepi32_ps(wide[token][p]), mul(scales, splat(input[token].scale)),
                        load(cell)));
      }
    }
  }
}

}  // namespace
}  // namespace tailrace

#include "../kernels/table.h"

const tailrace::Kernels tailrace::kAvx512BwKernels = tailrace::kTable;
