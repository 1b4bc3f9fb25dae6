// An RMS norm or, if it has a bias, a layer norm.
#pragma once

#include <vector>

#include "device.h"

namespace tailrace {

struct Norm {
  std::vector<float> weight = {};  // Without one, it changes nothing.
  float epsilon = 0.0f;
  std::vector<float> bias = {};

  void check(int width) const {
    require(weight.empty() || (int(weight.size()) == width && width % kLanes == 0),
            "a norm must be as wide as its input, and a multiple of 16");
    require(bias.empty() || bias.size() == weight.size(), "a norm's bias must match its weight");
  }

  // Returns `out`, or `row` if there is nothing to do.
  const float* apply(const Kernels& kernels, const float* row, float* out) const {
    if (weight.empty()) return row;
    kernels.normalise(row, weight.data(), bias.empty() ? nullptr : bias.data(), int(weight.size()),
                      epsilon, out);
    return out;
  }
};

}  // namespace tailrace
