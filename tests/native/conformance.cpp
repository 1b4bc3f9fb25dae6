// Runs a small random model on each instruction set, in several batchings, and demands the very
// bits of the scalar reference. It needs no Python, so it also runs under an emulator.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "dispatch.h"
#include "program.h"
#include "sample.h"
#include "weights.h"

namespace tailrace {
extern const Kernels kEmulatedAvx512Kernels;
}

using namespace tailrace;

namespace {

// An odd number of blocks, rows that do not fill a strip, and a prompt of more than one span.
constexpr int kWidth = 96, kInner = 160, kVocabulary = 77, kTokens = 270, kOutputs = 30;

struct Case {
  WeightType weights;
  CacheType cache;
  int heads, kv_heads, head_dim;
};

constexpr Case kCases[] = {
    {WeightType::f32, CacheType::f32, 2, 2, 48}, {WeightType::bf16, CacheType::q4, 4, 2, 32},
    {WeightType::q8, CacheType::f16, 3, 1, 64},  {WeightType::q6, CacheType::q6, 2, 1, 80},
    {WeightType::q4, CacheType::q8, 4, 1, 16},
};

std::vector<float> run(const Kernels& kernels, const Case& c, int threads,
                       std::vector<int> chunks) {
  Device device(kernels, threads);
  std::mt19937 generator(7);
  const auto noise = [&](size_t count, float scale) {
    std::vector<float> values(count);
    for (float& value : values) {
      value = scale * (int(generator() % 2001) - 1000) / 1000 * (generator() % 97 ? 1 : 12);
    }
    return values;
  };
  std::deque<std::vector<uint8_t>> memory;
  const auto matrix = [&](int rows, int columns) {
    const std::vector<float> values = noise(size_t(rows) * columns, 0.15f);
    uint8_t* out = memory.emplace_back(matrix_bytes(c.weights, rows, columns)).data();
    if (is_quantised(c.weights)) {
      std::vector<uint8_t> codes(values.size());
      std::vector<uint16_t> scales(values.size() / kBlock);
      quantise(device, values.data(), rows, columns, bits_of(c.weights), codes.data(),
               scales.data());
      pack_codes(device, codes.data(), scales.data(), c.weights, rows, columns, out);
    } else {
      pack_floats(device, values.data(), c.weights, rows, columns, out);
    }
    return Matrix{out, c.weights, rows, columns};
  };
  const auto normed = [&](std::vector<Matrix> segments, Combine combine = Combine::concatenate) {
    return Linear{segments, combine, noise(kWidth, 1.0f), 1e-5f};
  };

  const int queries = c.heads * c.head_dim, keys = c.kv_heads * c.head_dim;
  const AttentionShape shape{1, c.heads, c.kv_heads, c.head_dim, c.cache};
  Program program(device, {shape, 9, noise(c.head_dim / 2, 0.5f), 1.0f}, kTokens);
  const int hidden = program.embed(matrix(kVocabulary, kWidth));
  const int qkv = program.linear(
      hidden, normed({matrix(queries, kWidth), matrix(keys, kWidth), matrix(keys, kWidth)}));
  const int attended = program.attend(qkv, 0);
  program.keep_output_rows({hidden, attended});
  program.add_linear(hidden, attended, {{matrix(kWidth, queries)}, Combine::add, {}, 0});
  const int inner = program.linear(
      hidden, normed({matrix(kInner, kWidth), matrix(kInner, kWidth)}, Combine::silu_gate));
  program.add_linear(hidden, inner, {{matrix(kWidth, kInner)}, Combine::add, {}, 0});
  const int logits = program.linear(hidden, normed({matrix(kVocabulary, kWidth)}));

  std::vector<float> results;
  Sampler sampler(kernels);
  for (int position = 0; int count : chunks) {
    std::vector<int32_t> tokens;
    for (int i = position; i < position + count; ++i) tokens.push_back(i * i % kVocabulary);
    const int outputs = std::clamp(position + count - (kTokens - kOutputs), 0, count);
    program.begin(tokens, {{position, count, outputs, {4, 0, 8, 2, 6, 1, 7, 3, 5}}});
    program.advance(INFINITY);
    for (int row = 0; row < outputs; ++row) {
      const std::span<const float> values(program.rows(logits).row(row), kVocabulary);
      results.insert(results.end(), values.begin(), values.end());
      results.push_back(Sampler::draw(sampler.truncate(values, {0.9f, 20, 0.9f, 0, 21}), 5));
    }
    position += count;
  }
  return results;
}

// Extreme weights against inputs of every shape: the sums that would overflow 16 bits first.
std::vector<float> run_extremes(const Kernels& kernels, WeightType type) {
  constexpr int kRows = 32, kInputs = 600;
  Device device(kernels, 1);
  std::mt19937 generator(3);
  std::vector<uint8_t> codes(kRows * kBlock), packed(matrix_bytes(type, kRows, kBlock));
  const int highest = 2 * zero_point(bits_of(type)) - 1;
  for (int i = 0; i < kRows * kBlock; ++i)
    codes[i] = highest * (i < 2 * kBlock ? i / kBlock : generator() % 2);
  pack_codes(device, codes.data(), std::vector<uint16_t>(kRows, 0x3c00).data(), type, kRows, kBlock,
             packed.data());
  std::vector<float> input(kInputs * kBlock), output(kInputs * kRows);
  for (int token = 0; token < kInputs; ++token) {
    float* row = &input[token * kBlock];
    for (int k = 0; k < 1 + token % kBlock; ++k) {
      row[token % 3 ? k : generator() % kBlock] =
          (token % 2 ? 1 : -1) * (1 + generator() % 50 * 1e-3f);
    }
    kernels.rotate(row, kBlock);  // The layer's own rotation undoes this one.
  }
  Linear{{{packed.data(), type, kRows, kBlock}}, Combine::concatenate, {}, 0}.run(
      device, {input.data(), kBlock}, {output.data(), kRows}, kInputs);
  return output;
}

}  // namespace

int main() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#ifdef EMULATED_AVX512
  sets.emplace_back("avx512", &kEmulatedAvx512Kernels);
#else
  for (const std::string& name : instruction_sets()) sets.emplace_back(name, &kernels_for(name));
#endif
  int failures = 0;
  const auto expect = [&](bool held, const std::string& set, const char* what, WeightType type) {
    if (!held) std::printf("FAILED %s: %s at %d bits\n", set.c_str(), what, bits_of(type));
    failures += !held;
  };
  for (const Case& c : kCases) {
    const std::vector<float> reference = run(kScalarKernels, c, 1, {kTokens});
    const bool alive = std::ranges::all_of(reference, [](float x) { return std::isfinite(x); }) &&
                       reference.size() == kOutputs * (kVocabulary + 1) &&
                       reference[0] != reference[1];
    expect(alive, "scalar", "the reference", c.weights);
    for (const auto& [name, kernels] : sets) {
      expect(run(*kernels, c, 2, {kTokens}) == reference, name, "whole", c.weights);
      expect(run(*kernels, c, 3, {33, 200, 9, 1, 2, 3, 4, 5, 1, 1, 11}) == reference, name,
             "chunked", c.weights);
      if (is_quantised(c.weights)) {
        expect(run_extremes(*kernels, c.weights) == run_extremes(kScalarKernels, c.weights), name,
               "extremes", c.weights);
      }
    }
  }
  for (const auto& [name, kernels] : sets) std::printf("checked %s\n", name.c_str());
  return failures != 0;
}
