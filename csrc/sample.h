// From logits to a token, without sorting the vocabulary.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels.h"

namespace tailrace {

struct Truncation {
  static constexpr float kNegligible = 21.0f;     // Under 1e-9 of the best token's probability.
  static constexpr float kRepresentable = 59.0f;  // For samplers that may yet flatten the tail.

  float temperature;  // 0 takes the likeliest token.
  int top_k;          // 0 is off.
  float top_p;
  float min_p;
  float depth;  // Tokens this far below the best, after temperature, are dropped.
};

class Sampler {
 public:
  struct Candidate {
    float weight;
    int32_t token;
  };

  explicit Sampler(const Kernels& kernels) : kernels_(kernels) {}

  // The tokens that survive, in no order, with weights in proportion to their probabilities.
  // Throws std::domain_error unless the largest logit is finite.
  std::span<const Candidate> truncate(std::span<const float> logits, const Truncation& how);

  // The draw is a race in which each token's luck depends on `key` and the token alone. So two
  // models with like distributions mostly agree under one key, which speculation makes use of.
  static int32_t draw(std::span<const Candidate> candidates, uint64_t key);

 private:
  float find_peaks(std::span<const float> logits);
  void gather(std::span<const float> logits, float floor);
  float weigh(float peak, float temperature);
  void keep_top_k(int count);
  void keep_mass(double mass);

  const Kernels& kernels_;
  std::vector<float> peaks_, spare_;
  std::vector<Candidate> candidates_;
};

}  // namespace tailrace
