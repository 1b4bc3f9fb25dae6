// Without VNNI, products are summed in 16 bits, a run of steps at a time.
#pragma once

namespace tailrace {
namespace {

INLINE int32_t repeat_code(int8_t code) { return int32_t(uint16_t(code) * 0x10001u); }

template <int Bits>
INLINE void write_offsets(ActivationBlock& block, int zero) {
  const auto half_run = [&](int start) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block.codes + start));
    __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(1), codes);
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
    return _mm_mullo_epi16(sums, _mm_set1_epi16(int16_t(-zero)));
  };
  const __m128i low = half_run(0), high = half_run(kLanes);
  _mm_storel_epi64(
      reinterpret_cast<__m128i*>(block.run_offsets),
      run_steps(Bits) == kSteps ? _mm_add_epi16(low, high) : _mm_unpacklo_epi32(low, high));
}

}  // namespace
}  // namespace tailrace
