// Finds trellis paths for EXL3 tiles by beam search: quick enough for a whole small model, at about
// twice the error of a full Viterbi search. benchmarks/formats.py builds and calls it.
#include <algorithm>
#include <cstdint>
#include <vector>

namespace {

constexpr int kSteps = 256;
constexpr size_t kBeam = 8;
constexpr size_t kClosingBeam = 512;  // The last states are forced, so many ways in are kept.

struct Path {
  float cost;
  uint16_t state, opening;  // Its latest state, and its first.
  int parent;
};

void keep_best(std::vector<Path>& paths, size_t count) {
  if (paths.size() <= count) return;
  std::ranges::nth_element(paths, paths.begin() + count, {}, &Path::cost);
  paths.resize(count);
}

void encode_tile(const float* targets, const float* codebook, int bits, uint16_t* states) {
  static thread_local std::vector<Path> paths[kSteps];
  const int shared = 16 - bits;  // The ring's last bits are the high bits of its first state.
  const auto cost = [&](int state, int step) {
    return (codebook[state] - targets[step]) * (codebook[state] - targets[step]);
  };
  paths[0].clear();
  for (int state = 0; state < 1 << 16; state += 257) {
    paths[0].push_back({cost(state, 0), uint16_t(state), uint16_t(state), 0});
  }
  for (int step = 1; step < kSteps; ++step) {
    const int after = (kSteps - 1 - step) * bits, forced = std::clamp(shared - after, 0, bits);
    keep_best(paths[step - 1], after < shared + 2 * bits ? kClosingBeam : kBeam);
    paths[step].clear();
    for (int parent = 0; const Path& path : paths[step - 1]) {
      const int closing = forced ? path.opening >> (bits + after) & ((1 << forced) - 1) : 0;
      for (int choice = 0; choice < 1 << (bits - forced); ++choice) {
        const auto state = uint16_t(path.state << bits | choice << forced | closing);
        paths[step].push_back({path.cost + cost(state, step), state, path.opening, parent});
      }
      ++parent;
    }
  }
  keep_best(paths[kSteps - 1], 1);
  for (int step = kSteps - 1, index = 0; step >= 0; index = paths[step--][index].parent) {
    states[step] = paths[step][index].state;
  }
}

}  // namespace

extern "C" void encode(const float* targets, const float* codebook, int bits, int tiles,
                       uint16_t* states) {
#pragma omp parallel for schedule(dynamic, 64)
  for (int tile = 0; tile < tiles; ++tile) {
    encode_tile(targets + size_t(tile) * kSteps, codebook, bits, states + size_t(tile) * kSteps);
  }
}
