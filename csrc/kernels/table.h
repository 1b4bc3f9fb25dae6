// Builds the portable kernels over the including file's primitives, and lists them.
#pragma once

// Each of these uses the ones before it.
// clang-format off
#include "vector_math.h"
#include "rowwise.h"
#include "quantise.h"
#include "multiply.h"
#include "cache.h"
#include "attend.h"
// clang-format on

namespace tailrace {
namespace {

constexpr Kernels kTable{
    .multiply_strip = multiply_strip,
    .quantise_activations = quantise_activations,
    .quantise_weights = quantise_weights,
    .rms_norm = rms_norm,
    .silu_gate = silu_gate,
    .exponentiate = exponentiate,
    .group_peaks = group_peaks,
    .store_token = store_token,
    .rotate = rotate,
    .attend_span = attend_span,
    .merge_partial = merge_partial,
};

}  // namespace
}  // namespace tailrace
