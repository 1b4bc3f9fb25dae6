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

// A panel as it lies in memory.
template <int Bits>
struct Paired {
  static constexpr int kBits = Bits, kSteps = tailrace::kSteps;

  INLINE static const uint8_t* codes(const uint8_t* panel, int block) {
    return panel + codes_offset(Bits, block);
  }
  INLINE static Vec scales(const uint8_t* panel, int block) {
    return load_f16(halves(panel + scales_offset(Bits, block)));
  }
};

// A panel of groups that has been unpacked: weight = scale * (code - zero point) + centre.
template <int Steps>
struct Unpacked {
  static constexpr int kBits = 8, kSteps = Steps;

  struct Block {
    float scales[kPanelRows], centres[kPanelRows];
    uint8_t codes[Steps * kLineBytes];
  };

  INLINE static const Block& at(const uint8_t* panel, int block) {
    return reinterpret_cast<const Block*>(panel)[block];
  }
  INLINE static const uint8_t* codes(const uint8_t* panel, int block) {
    return at(panel, block).codes;
  }
  INLINE static Vec scales(const uint8_t* panel, int block) {
    return load(at(panel, block).scales);
  }
};

}  // namespace
}  // namespace tailrace
