// The clipping rule of an ATen operator. Each file in rules/ registers one family of operators.
#pragma once

#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string_view>

#include "torch_ext/clipping/backward.h"
#include "torch_ext/clipping/example_grads.h"
#include "torch_ext/clipping/example_mapping.h"
#include "torch_ext/clipping/graph.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {

namespace nodes = torch::autograd::generated;

// One input of an operator, paired with one of its outputs.
struct OpEdge {
  Node* node;
  size_t input_index;  // counts differentiable inputs only, in the order of the schema
  size_t output_index;
  Shape input_shape;
  Shape output_shape;
  bool input_is_weight = false;  // the input appears to derive from parameters only

  static OpEdge create(Node& node, size_t input_index, size_t output_index);

  [[nodiscard]] const Edge& input_edge() const { return node->next_edge(input_index); }
  [[nodiscard]] Edge output_edge() const {
    return {node->getptr(), static_cast<uint32_t>(output_index)};
  }

  // Whether the running backward pass needs the batch gradient of any of `input_indices`.
  [[nodiscard]] bool needs_any_grad(std::initializer_list<size_t> input_indices) const {
    return std::ranges::any_of(input_indices,
                               [&](size_t i) { return node->task_should_compute_output(i); });
  }

  // Rules do not support complex dtypes, because per-example gradients are stored as real tensors.
  [[nodiscard]] bool is_real() const {
    return !c10::isComplexType(node->input_metadata(output_index).dtype().toScalarType());
  }

  template <typename Backward>
  [[nodiscard]] Backward& as() const {
    return dynamic_cast<Backward&>(*node);
  }
  // Returns a dense tensor, for any saved layout.
  [[nodiscard]] at::Tensor unpack_saved(torch::autograd::SavedVariable& variable) const {
    return materialize_tensor(unpack_saved_tensor(*node, variable));
  }
  [[nodiscard]] int64_t input_rank() const { return std::ssize(input_shape); }
  [[nodiscard]] int64_t output_rank() const { return std::ssize(output_shape); }
  [[nodiscard]] int64_t wrap_input_dim(int64_t dim) const {
    return c10::maybe_wrap_dim(dim, input_rank());
  }
  [[nodiscard]] int64_t wrap_output_dim(int64_t dim) const {
    return c10::maybe_wrap_dim(dim, output_rank());
  }
};

// An OpEdge whose output has a known batch axis.
struct BatchedOpEdge : OpEdge {
  ExampleAxis axis;

  // The mapping of an input that has the output's batch axis at dimension `dim`.
  [[nodiscard]] ExampleMapping map_to_input_dim(int64_t dim) const {
    return ExampleMapping::from_axis(
        {.dim = dim, .run_length = axis.run_length, .example_count = axis.example_count},
        input_shape);
  }
};

inline constexpr ExampleMapping kUnknownMapping{};
inline constexpr ExampleMapping kSharedMapping{.is_shared = true};

// The position of an output within the input that it is a slice of.
struct SliceInfo {
  std::optional<int64_t> output_dim;  // the sliced dimension, unless the output drops it
  int64_t start;
};

// Intermediate results for one output gradient, which several inputs share.
struct PreparedGrads {
  std::function<ExampleGrads(const BatchedOpEdge&)> compute_example_grads;
  // Optional. If set, it replaces the operator's own backward function.
  InputGrads input_grads;
};

// Every member is optional. Cases that a rule does not cover use the probe or the slow path.
struct Rule {
  // If an input has as many elements as the output, its element e affects only output element e.
  bool preserves_element_order = false;

  // The operator gathers or scatters by index, so it may read a table or reorder the batch.
  bool is_lookup = false;

  // Returns the input's mapping. It may depend on shapes and attributes, but never on
  // floating-point values.
  std::function<ExampleMapping(const BatchedOpEdge&)> propagate_batch_axis;

  // Returns the per-example gradients of an input that `propagate_batch_axis` reports as shared.
  std::function<ExampleGrads(const BatchedOpEdge&, const at::Tensor& output_grad)>
      compute_example_grads;

  // An alternative to `compute_example_grads`. It receives the first site of each output.
  std::function<PreparedGrads(const OpEdge&, const at::Tensor& output_grad)> prepare_grads;

  // The per-example vector-Jacobian product, for an operator whose inputs derive from parameters
  // only.
  std::function<ExampleGrads(const OpEdge&, const ExampleGrads& output_grads)> compute_vjp;

  // Restricts `compute_vjp` to some edges.
  std::function<bool(const OpEdge&)> supports_vjp;

  // Given that the entire output belongs to `example_index`, returns the mapping of the input that
  // it was sliced from, if that has a batch axis.
  std::function<ExampleMapping(const OpEdge&, int64_t example_index, int64_t example_count)>
      infer_batch_axis;

  // Set if the output is a slice of the input, whose other elements may belong to no example.
  std::function<SliceInfo(const OpEdge&)> get_slice_info;

  // Inputs from this index on fill only part of the output, so they may belong to no example.
  size_t first_partial_input = SIZE_MAX;

  // The operator writes to its first input without reading it.
  bool overwrites_first_input = false;

  // Returns the reason that this node violates the privacy guarantee, or an empty string.
  std::function<std::string_view(const Node&)> get_unsupported_reason;

  [[nodiscard]] bool has_example_grads() const { return compute_example_grads || prepare_grads; }
};

// The rule callbacks for an input that is broadcast to the output's shape and added to it.
ExampleMapping propagate_broadcast(const BatchedOpEdge& op);
ExampleGrads compute_broadcast_grads(const BatchedOpEdge& op, const at::Tensor& output_grad);

// `propagate_batch_axis` for a layer whose inputs are a batch-first tensor and then its weights.
ExampleMapping propagate_layer(const BatchedOpEdge& op);

// An instance at namespace scope registers `rule` for the autograd nodes named `names`.
struct RuleRegistration {
  RuleRegistration(std::initializer_list<std::string_view> names, const Rule& rule);
};

// Returns an empty rule for an unregistered operator.
const Rule& get_rule(const Node& node);

}  // namespace torchlot::clipping
