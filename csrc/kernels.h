// The table of functions that each instruction set fills in. All give bit-identical results.
#pragma once

#include "layout.h"

namespace tailrace {

struct Kernels {
  // out[token][32] = a strip of `matrix` times the tokens. `input` is tiles of ActivationBlock for
  // a quantised matrix and rows of floats otherwise. `scratch` holds one strip at 8 bits.
  void (*multiply_strip)(const Matrix& matrix, int strip, const void* input, int tokens, float* out,
                         uint8_t* scratch);
  // Writes every kTileTokens-th block of `out`, for weights of `bits` bits.
  void (*quantise_activations)(const float* row, int columns, int bits, ActivationBlock* out);
  // Quantises [32 columns][16 rows] in place to signed codes, and writes 16 f16 scales.
  void (*quantise_weights)(float* block, int bits, uint16_t* scales);

  void (*rms_norm)(const float* row, const float* weight, int columns, float epsilon, float* out);
  void (*silu_gate)(float* gate, const float* up, int count);
  // out[i] = exp((logits[i] - peak) * scale); returns their sum. `count` is a multiple of 16.
  float (*exponentiate)(const float* logits, int count, float peak, float scale, float* out);
  // peaks[i] = the largest of logits[64 * i .. 64 * i + 63].
  void (*group_peaks)(const float* logits, int groups, float* peaks);

  void (*store_token)(const HeadView& head, int position, const float* key, const float* value);
  // Turns a query into the basis of a quantised cache, or an output back out of it.
  void (*rotate)(float* vector, int head_dim);
  // Attends over one span. Row r sees the positions below visible[r], which never decreases.
  void (*attend_span)(const HeadView& head, int span, const float* queries, const int* visible,
                      int rows, Partial& out);
  // Folds the next span into the spans before it.
  void (*merge_partial)(Partial& sum, const Partial& next, int rows, int head_dim);
};

constexpr int kPeakGroup = 4 * kLanes;

extern const Kernels kScalarKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

}  // namespace tailrace
