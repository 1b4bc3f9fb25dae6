// Where an integer tile finds a block's codes and scales.
#pragma once

namespace tailrace {
namespace {

// A register's worth of one step's codes, a byte each.
template <int Bits>
INLINE Codes load_step(const uint8_t* block, int step) {
  const auto field = [&](Field at, int place) INLINE_LAMBDA {
    Codes bytes;
    __builtin_memcpy(&bytes, block + at.plane, sizeof bytes);
    if (at.bits == 8) return bytes;
    bytes = at.shift < place ? bytes << (place - at.shift) : bytes >> (at.shift - place);
    return bytes & ((1u << at.bits) - 1) * 0x01010101u << place;
  };
  const Field low = low_field(Bits, step), high = high_field(Bits, step);
  return high.bits ? field(low, 0) | field(high, low.bits) : field(low, 0);
}

// Widens these steps' codes to bytes or, with a table, to its entries.
template <int Bits>
INLINE void unpack_steps(const uint8_t* block, int first, int count, uint8_t* __restrict out,
                         const uint8_t* table = nullptr) {
  UNROLL for (int step = 0; step < count; ++step) {
    UNROLL for (size_t part = 0; part < kLineBytes; part += sizeof(Codes)) {
      Codes codes = load_step<Bits>(block + part, first + step);
      if (table) codes = look_up(table, codes);
      __builtin_memcpy(out + step * kLineBytes + part, &codes, sizeof codes);
    }
  }
}

// A strip as it lies in memory.
template <int Bits>
struct Direct {
  static constexpr int kBits = Bits, kSteps = tailrace::kSteps;
  static constexpr GroupOffsets kAt = group_offsets({Layout::blocks, Bits});

  INLINE static const uint8_t* codes(const uint8_t* strip, size_t block, int panel) {
    return strip + block * kAt.end + kAt.codes + panel * Bits * kLineBytes;
  }
  INLINE static Vec scales(const uint8_t* strip, size_t block, int panel) {
    return load_f16(halves(strip + block * kAt.end) + panel * kPanelRows);
  }
};

// A strip that has been unpacked: weight = scale * (code - zero point) + centre.
template <int Steps>
struct Unpacked {
  static constexpr int kBits = 8, kSteps = Steps;

  struct Block {
    float scales[kPanelRows], centres[kPanelRows];
    uint8_t codes[Steps * kLineBytes];
  };

  INLINE static const Block& at(const uint8_t* strip, size_t block, int panel) {
    return reinterpret_cast<const Block*>(strip)[2 * block + panel];
  }
  INLINE static const uint8_t* codes(const uint8_t* strip, size_t block, int panel) {
    return at(strip, block, panel).codes;
  }
  INLINE static Vec scales(const uint8_t* strip, size_t block, int panel) {
    return load(at(strip, block, panel).scales);
  }
};

}  // namespace
}  // namespace tailrace
