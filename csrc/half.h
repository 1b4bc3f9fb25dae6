// 16-bit floats without hardware help. They round to nearest even, as the hardware does.
#pragma once

#include <bit>
#include <cstdint>

namespace tailrace {

inline float from_bf16(uint16_t half) { return std::bit_cast<float>(uint32_t(half) << 16); }

inline uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float from_f16(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16;
  const uint32_t rest = uint32_t(half & 0x7fff) << 13;
  if ((half & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;  // Moves the exponent's bias from 15 to 127.
}

inline uint16_t to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  const float size = std::bit_cast<float>(bits);
  if (!(size < 65520.0f)) return uint16_t(sign | (size == size ? 0x7c00 : 0x7e00));
  // Floats just above 0.5 are spaced like f16 subnormals, so the addition does the rounding.
  if (size < 0x1p-14f) return uint16_t(sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7ff));
  return uint16_t(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

}  // namespace tailrace
