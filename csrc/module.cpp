// The Python face of the native backend. Every size is checked here or in what it calls.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "dispatch.h"
#include "program.h"
#include "sample.h"
#include "weights.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tailrace {
namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

size_t checked_bytes(WeightType type, size_t rows, size_t columns) {
  require(rows > 0 && columns > 0 && rows < 1 << 26 && columns < 1 << 22,
          "no matrix has that size");
  require(!is_quantised(type) || columns % kBlock == 0, "a quantised row is a multiple of 32 wide");
  return matrix_bytes(type, int(rows), int(columns));
}

template <class Codes, class Scales>
void check_quantised(WeightType type, const Codes& codes, const Scales& scales) {
  checked_bytes(type, codes.shape(0), codes.shape(1));
  require(is_quantised(type) && scales.shape(0) == codes.shape(0) &&
              scales.shape(1) * kBlock == codes.shape(1),
          "codes need one scale for every 32");
}

void clear_for(Array<uint8_t, 1>& out, WeightType type, size_t rows, size_t columns) {
  require(out.size() == checked_bytes(type, rows, columns), "the output has the wrong size");
  std::fill_n(out.data(), out.size(), 0);
}

void bind_weights(nb::module_& module) {
  nb::enum_<WeightType>(module, "WeightType")
      .value("f32", WeightType::f32)
      .value("bf16", WeightType::bf16)
      .value("q8", WeightType::q8)
      .value("q6", WeightType::q6)
      .value("q4", WeightType::q4);
  module.def("matrix_bytes", checked_bytes);

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Array<const uint8_t, 1> data, WeightType type, size_t rows,
             size_t columns) {
            require(data.size() == checked_bytes(type, rows, columns),
                    "the data has the wrong size");
            new (self) Matrix{data.data(), type, int(rows), int(columns)};
          },
          "data"_a.noconvert(), "type"_a, "rows"_a, "columns"_a, nb::keep_alive<1, 2>());

  nb::class_<Device>(module, "Device")
      .def("__init__",
           [](Device* self, const std::string& instruction_set, int threads) {
             require(threads > 0, "a device needs a thread");
             new (self) Device(kernels_for(instruction_set), threads);
           })
      .def(
          "quantise",
          [](Device& self, Array<const float, 2> values, WeightType type, Array<uint8_t, 2> codes,
             Array<uint16_t, 2> scales) {
            check_quantised(type, codes, scales);
            require(values.shape(0) == codes.shape(0) && values.shape(1) == codes.shape(1),
                    "one code is needed for each value");
            quantise(self, values.data(), int(values.shape(0)), int(values.shape(1)), bits_of(type),
                     codes.data(), scales.data());
          },
          "values"_a, "type"_a, "codes"_a.noconvert(), "scales"_a.noconvert())
      .def(
          "pack_codes",
          [](Device& self, Array<const uint8_t, 2> codes, Array<const uint16_t, 2> scales,
             WeightType type, Array<uint8_t, 1> out) {
            check_quantised(type, codes, scales);
            clear_for(out, type, codes.shape(0), codes.shape(1));
            pack_codes(self, codes.data(), scales.data(), type, int(codes.shape(0)),
                       int(codes.shape(1)), out.data());
          },
          "codes"_a, "scales"_a, "type"_a, "out"_a.noconvert())
      .def(
          "pack_floats",
          [](Device& self, Array<const float, 2> values, WeightType type, Array<uint8_t, 1> out) {
            require(!is_quantised(type), "floats pack into a float type");
            clear_for(out, type, values.shape(0), values.shape(1));
            pack_floats(self, values.data(), type, int(values.shape(0)), int(values.shape(1)),
                        out.data());
          },
          "values"_a, "type"_a, "out"_a.noconvert());
}

void bind_program(nb::module_& module) {
  nb::enum_<CacheType>(module, "CacheType")
      .value("f32", CacheType::f32)
      .value("f16", CacheType::f16)
      .value("q8", CacheType::q8)
      .value("q6", CacheType::q6)
      .value("q4", CacheType::q4);
  nb::class_<AttentionShape>(module, "AttentionShape")
      .def(nb::init<int, int, int, int, CacheType>())
      .def_prop_ro("page_bytes", &AttentionShape::page_bytes);

  using RunTuple = std::tuple<int, int, int, std::vector<int32_t>>;
  // The list of segments is kept alive, and with it the matrices' memory.
  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, Device& device, AttentionShape shape, int pages,
             std::vector<float> frequencies, float amplitude, int max_tokens) {
            new (self)
                Program(device, {shape, pages, std::move(frequencies), amplitude}, max_tokens);
          },
          nb::keep_alive<1, 2>())
      .def("embed", &Program::embed, nb::keep_alive<1, 2>())
      .def(
          "linear",
          [](Program& self, int input, std::vector<Matrix> segments, std::vector<float> norm_weight,
             float norm_epsilon, bool gated) {
            return self.linear(
                input, {std::move(segments), gated ? Combine::silu_gate : Combine::concatenate,
                        std::move(norm_weight), norm_epsilon});
          },
          nb::keep_alive<1, 3>())
      .def(
          "add_linear",
          [](Program& self, int target, int input, std::vector<Matrix> segments) {
            self.add_linear(target, input, {std::move(segments), Combine::add, {}, 0.0f});
          },
          nb::keep_alive<1, 4>())
      .def("attend", &Program::attend)
      .def("keep_output_rows", &Program::keep_output_rows)
      .def("release", &Program::release)
      .def("begin",
           [](Program& self, std::vector<int32_t> tokens, std::vector<RunTuple> tuples) {
             std::vector<Run> runs;
             for (auto& [position, count, outputs, pages] : tuples) {
               runs.push_back({position, count, outputs, std::move(pages)});
             }
             self.begin(std::move(tokens), std::move(runs));
           })
      .def("advance", &Program::advance, Unlocked())
      .def_prop_ro("attention_seconds", &Program::attention_seconds)
      .def(
          "rows",
          [](Program& self, int value) {
            const Rows rows = self.rows(value);
            return nb::ndarray<nb::numpy, float, nb::ndim<2>>(
                rows.data, {size_t(self.row_count()), size_t(rows.width)}, nb::handle(),
                {Rows::stride_for(rows.width), 1});
          },
          nb::rv_policy::reference_internal);
}

template <class T, class Field>
nb::ndarray<nb::numpy, T, nb::ndim<1>> column(std::span<const Sampler::Candidate> candidates,
                                              Field field) {
  T* values = new T[candidates.size()];
  const nb::capsule owner(values, [](void* p) noexcept { delete[] static_cast<T*>(p); });
  std::ranges::transform(candidates, values, field);
  return {values, {candidates.size()}, owner};
}

void bind_sampler(nb::module_& module) {
  using Logits = Array<const float, 1>;
  nb::class_<Sampler>(module, "Sampler")
      .def("__init__",
           [](Sampler* self, const std::string& instruction_set) {
             new (self) Sampler(kernels_for(instruction_set));
           })
      .def("sample",
           [](Sampler& self, Logits logits, float temperature, int top_k, float top_p, float min_p,
              uint64_t key) {
             const Truncation how{temperature, top_k, top_p, min_p, Truncation::kNegligible};
             return Sampler::draw(self.truncate({logits.data(), logits.size()}, how), key);
           })
      .def("survivors", [](Sampler& self, Logits logits, float temperature, int top_k, float top_p,
                           float min_p) {
        const Truncation how{temperature, top_k, top_p, min_p, Truncation::kRepresentable};
        const auto kept = self.truncate({logits.data(), logits.size()}, how);
        return std::tuple(column<int32_t>(kept, &Sampler::Candidate::token),
                          column<float>(kept, &Sampler::Candidate::weight));
      });
}

}  // namespace
}  // namespace tailrace

NB_MODULE(_native, module) {
  module.attr("PAGE_TOKENS") = tailrace::kPageTokens;
  module.def("instruction_sets", tailrace::instruction_sets);
  tailrace::bind_weights(module);
  tailrace::bind_program(module);
  tailrace::bind_sampler(module);
}
