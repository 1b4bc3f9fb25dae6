// A linear layer, with the norm before it and the gate or residual after it fused in.
#pragma once

#include <vector>

#include "device.h"

namespace tailrace {

enum class Combine {
  concatenate,  // out = the segments' outputs, side by side
  add,          // out += the same
  silu_gate,    // out = silu(first segment) * second segment
};

struct Linear {
  std::vector<Matrix> segments;  // Each may have a type of its own.
  Combine combine = Combine::concatenate;
  std::vector<float> norm_weight;  // RMS norm of the input, unless empty.
  float norm_epsilon = 0.0f;

  // Throws unless the shapes agree.
  int output_width(int input_width) const;
  void run(Device& device, Rows input, Rows output, int tokens) const;
};

}  // namespace tailrace
