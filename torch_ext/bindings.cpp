// The Python module. Only this file and direct_bindings.h depend on Python.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/utils/pybind.h>

#include "csrc/kernels/clip_math.h"
#include "csrc/random/keys.h"
#include "csrc/sampling/sampler_statistics.h"
#include "torch_ext/clipping/clipped_grad.h"
#include "torch_ext/clipping/privacy_error.h"
#include "torch_ext/data/sampler_core.h"
#include "torch_ext/data/staged_batch.h"
#include "torch_ext/data/tensor_table.h"
#include "torch_ext/direct_bindings.h"
#include "torch_ext/noise.h"
#include "torch_ext/ops/ops.h"

namespace py = pybind11;

namespace torchlot {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// The operations that expand_seed needs, on a Python integer of any size.
struct PythonInteger {
  py::object value;

  explicit operator uint32_t() const { return (value & py::int_(UINT32_MAX)).cast<uint32_t>(); }
  void operator>>=(int bits) { value = value >> py::int_(bits); }
};

void bind_operators(py::module_& module) {
  module.attr("MIN_CLIP_NORM") = kMinClipNorm;
  module.def("segment_reduce", make_direct_binding(segment_reduce));
  module.def("example_norms", make_direct_binding(example_norms));
  module.def("clipped_sum", make_direct_binding(clipped_sum));
  module.def("pad_to_multiple", make_direct_binding(pad_to_multiple));
  module.def("add_noise_", make_direct_binding(add_noise_));
}

void bind_keys(py::module_& module) {
  module.def("key_from_entropy", key_from_entropy);
  module.def("key_from_seed",
             [](const py::int_& seed) { return expand_seed(PythonInteger{seed}); });
}

void bind_sampler_settings(py::module_& module) {
  using OptionalInt = std::optional<int64_t>;
  py::class_<Stream>(module, "Stream")
      .def(py::init<int64_t, std::optional<double>, std::optional<double>, OptionalInt,
                    std::optional<std::string>>());

  py::class_<PoissonSettings>(module, "PoissonSettings").def(py::init<double, OptionalInt>());

  py::class_<StratifiedSettings>(module, "StratifiedSettings")
      .def(py::init<int64_t, std::string, OptionalInt, std::string>())
      .def_readonly("batch_size", &StratifiedSettings::batch_size)
      .def_readonly("method", &StratifiedSettings::method)
      .def_readonly("shuffle_block_size", &StratifiedSettings::shuffle_block_size)
      .def_readonly("seed", &StratifiedSettings::seed);

  py::class_<SamplerConfig>(module, "SamplerConfig")
      .def(py::init<decltype(SamplerConfig::settings), std::optional<Key>, OptionalInt, int64_t,
                    int64_t, std::function<Key()>>());

  py::class_<SamplerState>(module, "SamplerState")
      .def(py::init<int64_t, std::vector<int64_t>, StreamNames, std::vector<double>,
                    std::optional<StratifiedSettings>>())
      .def_readonly("position", &SamplerState::position)
      .def_readonly("sizes", &SamplerState::sizes)
      .def_readonly("names", &SamplerState::names)
      .def_readonly("shares", &SamplerState::shares)
      .def_readonly("order", &SamplerState::order);
}

void bind_sampler(py::module_& module) {
  py::class_<BatchGenerator>(module, "BatchGenerator")
      .def_property_readonly("expected_batch_size", &BatchGenerator::expected_batch_size)
      .def_property_readonly("epoch_size",
                             [](const BatchGenerator& self) { return self.mixture().epoch_size(); })
      .def("generate_global_batch", &BatchGenerator::generate_global_batch);

  py::class_<SamplerCore>(module, "SamplerCore")
      .def(py::init<std::vector<Stream>, SamplerConfig>())
      .def_property_readonly("expected_batch_size", &SamplerCore::expected_batch_size)
      .def_property_readonly("total_size",
                             [](const SamplerCore& self) { return self.mixture().total_size(); })
      .def_property_readonly("steps", &SamplerCore::steps)
      .def_property_readonly("position", &SamplerCore::position)
      .def_property_readonly("consumed_step_count", &SamplerCore::consumed_step_count)
      .def("get_shares", &SamplerCore::get_shares)
      .def("get_rates", &SamplerCore::get_rates)
      .def("get_caps", &SamplerCore::get_caps)
      .def("sample_batch", &SamplerCore::sample_batch)
      .def("sample_global_batch", &SamplerCore::sample_global_batch)
      .def("create_simulation_generator", &SamplerCore::create_simulation_generator)
      .def("validate_not_forked", &SamplerCore::validate_not_forked)
      .def("resolve_padding_multiple", &SamplerCore::resolve_padding_multiple)
      .def("split_and_pad", &SamplerCore::split_and_pad)
      .def("advance_position", &SamplerCore::advance_position)
      .def("seek", &SamplerCore::seek)
      .def("skip_consumed_steps", &SamplerCore::skip_consumed_steps)
      .def("begin_epoch", &SamplerCore::begin_epoch)
      .def("get_state", &SamplerCore::get_state)
      .def("validate_state", &SamplerCore::validate_state);
}

void bind_sampler_statistics(py::module_& module) {
  using StreamCounts = SamplerStatistics::StreamCounts;
  py::class_<StreamCounts>(module, "StreamCounts")
      .def_readonly("sampled_count", &StreamCounts::sampled_count)
      .def_readonly("pair_count", &StreamCounts::pair_count)
      .def_readonly("distance_sum", &StreamCounts::distance_sum);

  using MaxDeviation = SamplerStatistics::MaxDeviation;
  py::class_<MaxDeviation>(module, "MaxDeviation")
      .def_readonly("step", &MaxDeviation::step)
      .def_readonly("stream", &MaxDeviation::stream)
      .def_readonly("row_count", &MaxDeviation::row_count)
      .def_readonly("expected_row_count", &MaxDeviation::expected_row_count);

  using Totals = SamplerStatistics::Totals;
  py::class_<Totals>(module, "SamplerTotals")
      .def_readonly("streams", &Totals::streams)
      .def_readonly("global_deviation", &Totals::global_deviation)
      .def_readonly("rank_deviation", &Totals::rank_deviation)
      .def_readonly("max_drift", &Totals::max_drift)
      .def_readonly("padding_row_count", &Totals::padding_row_count)
      .def_readonly("padded_lengths", &Totals::padded_lengths);

  py::class_<SamplerStatistics>(module, "SamplerStatistics")
      .def(py::init<const BatchGenerator&, int64_t, int64_t, int64_t>(), py::keep_alive<1, 2>())
      .def("advance_to", &SamplerStatistics::advance_to, ReleaseGil())
      .def("get_totals", &SamplerStatistics::totals, py::return_value_policy::copy)
      .def("count_distinct", &SamplerStatistics::count_distinct, ReleaseGil());
}

void bind_tensor_table(py::module_& module) {
  py::class_<TensorTable, TensorTable::Pointer>(module, "TensorTable")
      .def_static("from_tensors", &TensorTable::from_tensors)
      .def_static("concatenate", &TensorTable::concatenate)
      .def_static("select_subset", &TensorTable::select_subset)
      .def("gather", &TensorTable::gather, ReleaseGil())
      .def("get_packed_row_bytes", &TensorTable::get_packed_row_bytes)
      .def("has_version_counters",
           [](const TensorTable& self) { return self.get_signature().has_value(); });

  py::class_<StagedBatch>(module, "StagedBatch")
      .def(
          py::init([](TensorTable::Pointer table, const std::vector<PaddedMicrobatch>& microbatches,
                      bool pin_memory, bool in_background) {
            const py::gil_scoped_release no_gil;
            return std::make_unique<StagedBatch>(std::move(table), microbatches, pin_memory,
                                                 in_background);
          }))
      .def("take_buffer", &StagedBatch::take_buffer, ReleaseGil())
      .def("is_current", &StagedBatch::is_current)
      .def("unpack_buffer", &StagedBatch::unpack_buffer);
}

void bind_privacy(py::module_& module) {
  const auto error =
      py::register_exception<PrivacyError>(module, "PrivacyError", PyExc_RuntimeError);
  error.attr("__module__") = "torchlot";
  error.attr("__doc__") = "Continuing would void the privacy guarantee.";
  py::register_exception<InseparableError>(module, "InseparableError", error);

  py::class_<GaussianNoise>(module, "GaussianNoise")
      .def(py::init<std::optional<Key>>())
      .def_property_readonly("handle", &GaussianNoise::handle)
      .def(
          "add_",
          [](GaussianNoise& self, const std::vector<at::Tensor>& tensors, double stddev,
             double scale) { self.add_(tensors, stddev, scale); },
          ReleaseGil())
      .def("skip_to", &GaussianNoise::skip_to);

  py::class_<ClippedGradSum>(module, "ClippedGradSum")
      .def(py::init<std::vector<at::Tensor>, double, std::vector<std::string>>())
      .def(
          "add",
          [](ClippedGradSum& self, const at::Tensor& losses, const std::optional<at::Tensor>& mask,
             bool retain_graph, const ClippedGradSum::GradientCallback& receive,
             const std::function<void()>& after_backward, const py::function& on_custom_function) {
            const auto pass_node = [&](torch::autograd::Node& node) {
              const py::gil_scoped_acquire gil;
              on_custom_function(py::reinterpret_steal<py::object>(
                  torch::autograd::functionToPyObject(node.getptr())));
            };
            return self.add(losses, mask, retain_graph, receive,
                            {.on_custom_function = pass_node, .after = after_backward});
          },
          ReleaseGil())
      .def("is_reached", &ClippedGradSum::is_reached)
      .def("take", &ClippedGradSum::take, ReleaseGil())
      .def_property_readonly("methods", &ClippedGradSum::methods);
}

}  // namespace
}  // namespace torchlot

PYBIND11_MODULE(_C, module) {
  torchlot::bind_operators(module);
  torchlot::bind_keys(module);
  torchlot::bind_sampler_settings(module);
  torchlot::bind_sampler(module);
  torchlot::bind_sampler_statistics(module);
  torchlot::bind_tensor_table(module);
  torchlot::bind_privacy(module);
}
