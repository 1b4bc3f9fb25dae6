// Included first by each instruction set's file, which then defines, in an unnamed namespace:
//
//   Vec             16 floats, with the operations that isa/scalar.cpp defines plainly
//   kVecRegisters   how many Vec sums fit in registers beside their operands
//   Codes           a register of 32-bit lanes, with the operations that follow it in scalar.cpp
//   integer_tile    a strip of quantised weights times up to six tokens, over kernels/stores.h
//
// and ends with kernels/table.h. Those files call no template or inline function of the standard
// library, for the reason given at the top of layout.h.
#pragma once

#include "../kernels.h"

#ifdef PLAINLY_COMPILED  // Where speed does not matter, this saves minutes of compiling.
#define INLINE inline
#define INLINE_LAMBDA
#define UNROLL
#else
#define INLINE [[gnu::always_inline]] inline
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace tailrace {
namespace {

// Walks ahead of a kernel through the bytes that it will read next.
struct Prefetcher {
  const uint8_t* next;
  int stride;  // Bytes to fetch at each call.

  INLINE void advance() {
    for (int line = 0; line < stride; line += kLineBytes) __builtin_prefetch(next + line, 0, 2);
    next += stride;
  }
};

INLINE void prefetch_tokens(Destination destination, int first, int count) {
  for (int token = first; token < first + count; ++token) {
    __builtin_prefetch(destination.first + token * destination.stride);
    __builtin_prefetch(destination.first + token * destination.stride + kLanes);
  }
}

struct Tile {
  const uint8_t* weights;  // A strip.
  const ActivationBlock* input;
  int blocks;
  float* out;  // [token][32], which it adds to.
};

INLINE int32_t load_word(const void* bytes) {
  int32_t word;
  __builtin_memcpy(&word, bytes, sizeof word);
  return word;
}

INLINE const uint16_t* halves(const uint8_t* bytes) {
  return reinterpret_cast<const uint16_t*>(bytes);
}

}  // namespace
}  // namespace tailrace
