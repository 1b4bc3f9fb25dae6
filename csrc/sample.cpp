#include "sample.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>

namespace tailrace {
namespace {

// A total order, so that no result depends on how the library partitions.
constexpr auto likelier = [](const Sampler::Candidate& a, const Sampler::Candidate& b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
};

// Uniform in (0, 1): the finaliser of SplitMix64.
double luck(uint64_t key, int32_t token) {
  uint64_t z = key + (uint64_t(token) + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (double(int64_t((z ^ z >> 31) >> 12)) + 0.5) * 0x1p-52;
}

}  // namespace

float Sampler::find_peaks(std::span<const float> logits) {
  const int whole = int(logits.size() / kPeakGroup);
  peaks_.resize(whole);
  kernels_.group_peaks(logits.data(), whole, peaks_.data());
  if (logits.size() % kPeakGroup) {
    peaks_.push_back(std::ranges::max(logits.subspan(size_t(whole) * kPeakGroup)));
  }
  float peak = -INFINITY;
  bool ordered = true;
  for (float group_peak : peaks_) {
    peak = std::max(peak, group_peak);
    ordered &= !std::isnan(group_peak);
  }
  if (!ordered || !std::isfinite(peak)) throw std::domain_error("the logits are not finite");
  return peak;
}

void Sampler::gather(std::span<const float> logits, float floor) {
  candidates_.clear();
  for (size_t group = 0; group < peaks_.size(); ++group) {
    if (peaks_[group] < floor) continue;
    Candidate found[kPeakGroup];
    int count = 0;
    const size_t end = std::min(logits.size(), (group + 1) * kPeakGroup);
    for (size_t token = group * kPeakGroup; token < end; ++token) {
      found[count] = {logits[token], int32_t(token)};
      count += logits[token] >= floor;
    }
    candidates_.insert(candidates_.end(), found, found + count);
  }
}

// Turns the candidates' logits into weights, and returns their sum.
float Sampler::weigh(float peak, float temperature) {
  const int count = int(candidates_.size());
  spare_.assign(ceil_div(count, kLanes) * kLanes, -INFINITY);
  for (int i = 0; i < count; ++i) spare_[i] = candidates_[i].weight;
  const float total = kernels_.exponentiate(spare_.data(), int(spare_.size()), peak,
                                            1 / temperature, spare_.data());
  for (int i = 0; i < count; ++i) candidates_[i].weight = spare_[i];
  return total;
}

// Tokens that tie with the last one stay too.
void Sampler::keep_top_k(int count) {
  if (int(candidates_.size()) <= count) return;
  spare_.clear();
  for (const Candidate& candidate : candidates_) spare_.push_back(candidate.weight);
  std::ranges::nth_element(spare_, spare_.begin() + count - 1, std::greater{});
  std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < spare_[count - 1]; });
}

// Keeps the likeliest tokens until their weight reaches `mass`, by halving the range of the cut.
void Sampler::keep_mass(double mass) {
  auto low = candidates_.begin(), high = candidates_.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, likelier);
    double ahead = 0.0;
    for (auto it = low; it != middle; ++it) ahead += it->weight;
    if (ahead >= mass) {
      high = middle;
    } else {
      mass -= ahead;
      low = middle;
    }
  }
  candidates_.erase(high, candidates_.end());
}

std::span<const Sampler::Candidate> Sampler::truncate(std::span<const float> logits,
                                                      const Truncation& how) {
  const float peak = find_peaks(logits);
  if (how.temperature < 1e-20f) {
    gather(logits, peak);
    if (candidates_.empty()) throw std::domain_error("the logits are not finite");
    candidates_ = {{1.0f, candidates_[0].token}};
    return candidates_;
  }

  float floor = std::max(peak - how.depth * how.temperature, -3e38f);
  if (how.top_k > 0 && how.top_k <= int(peaks_.size())) {
    spare_ =
        peaks_;  // The k best groups hold at least k tokens as good as the worst of their peaks.
    std::ranges::nth_element(spare_, spare_.begin() + how.top_k - 1, std::greater{});
    floor = std::max(floor, spare_[how.top_k - 1]);
  }
  gather(logits, floor);
  if (how.top_k > 0) keep_top_k(how.top_k);
  const float total = weigh(peak, how.temperature);

  // All the tokens below an equal share of the mass to be cut cannot add up to it.
  const float cut = std::min(1.0f, (1 - how.top_p) * total / float(candidates_.size()));
  const float least = std::max(cut, how.min_p);
  if (least > 0) std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < least; });
  if (how.top_p < 1) keep_mass(double(how.top_p) * total);
  if (candidates_.empty()) throw std::domain_error("the logits are not finite");
  return candidates_;
}

int32_t Sampler::draw(std::span<const Candidate> candidates, uint64_t key) {
  int32_t winner = candidates.front().token;
  double best = INFINITY;
  for (const Candidate& candidate : candidates) {
    const double u = luck(key, candidate.token);
    if (u > best * candidate.weight) continue;  // -log(1 - u) is larger still.
    if (const double time = -std::log1p(-u) / candidate.weight; time < best) {
      best = time;
      winner = candidate.token;
    }
  }
  return winner;
}

}  // namespace tailrace
