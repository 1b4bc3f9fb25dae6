// Sixteen 16-bit words are one AVX2 register, on AVX-512 too.
#pragma once

namespace tailrace {
namespace {

INLINE Words multiply_high(Words words, uint16_t factor) {
  return Words(_mm256_mulhi_epu16(__m256i(words), _mm256_set1_epi16(int16_t(factor))));
}
INLINE Words add_bytes(Words words) {
  return Words(_mm256_maddubs_epi16(__m256i(words), _mm256_set1_epi8(1)));
}

}  // namespace
}  // namespace tailrace
