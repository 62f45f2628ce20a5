// Operators that slice a tensor, or concatenate tensors, along one dimension.
#include <algorithm>

#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

// The position of a slice within the full tensor.
struct Slice {
  int64_t dim;
  int64_t start;
  int64_t step = 1;
  bool drops_dim = false;  // the slice selects one index along `dim`, and drops that dimension
};

// Returns the slice's `shape` with the rank of the full tensor.
Shape restore_dropped_dim(const Slice& slice, Shape shape) {
  if (slice.drops_dim) {
    shape.insert(shape.begin() + slice.dim, 1);
  }
  return shape;
}

bool is_period_aligned(const Slice& slice, const ExampleAxis& axis) {
  return slice.step == 1 && slice.start % axis.period() == 0;
}

// Returns the example that all `length` indices of `slice` belong to, if there is one.
std::optional<int64_t> find_single_example(const Slice& slice, int64_t length,
                                           const ExampleAxis& axis) {
  const int64_t first = slice.start / axis.run_length;
  const int64_t last = (slice.start + ((length - 1) * slice.step)) / axis.run_length;
  return first == last ? std::optional(first % axis.example_count) : std::nullopt;
}

// For operators whose output is a slice of the input.
Rule create_slice_rule(Slice (*get_slice)(const OpEdge&)) {
  const auto propagate_batch_axis = [get_slice](const BatchedOpEdge& op) {
    const Slice slice = get_slice(op);
    const int64_t dim = op.axis.dim + (slice.drops_dim && op.axis.dim >= slice.dim ? 1 : 0);
    return dim != slice.dim || is_period_aligned(slice, op.axis) ? op.map_to_input_dim(dim)
                                                                 : kUnknownMapping;
  };
  const auto compute_vjp = [get_slice](const OpEdge& op, const ExampleGrads& grads) {
    const Slice slice = get_slice(op);
    return grads.reshape(restore_dropped_dim(slice, op.output_shape))
        .embed_slice(slice.dim, slice.start, slice.step, op.input_shape[slice.dim]);
  };
  const auto infer_batch_axis = [get_slice](const OpEdge& op, int64_t example_index,
                                            int64_t example_count) {
    const Slice slice = get_slice(op);
    const ExampleAxis axis{.dim = slice.dim,
                           .run_length = op.input_shape[slice.dim] / example_count,
                           .example_count = example_count};
    const int64_t length = restore_dropped_dim(slice, op.output_shape)[slice.dim];
    // A slice shorter than `run_length` may be rows of a ragged batch that match by coincidence.
    const bool is_example_run =
        length == axis.run_length && find_single_example(slice, length, axis) == example_index;
    return is_example_run ? ExampleMapping::from_axis(axis, op.input_shape) : kUnknownMapping;
  };
  const auto get_slice_info = [get_slice](const OpEdge& op) {
    const Slice slice = get_slice(op);
    return SliceInfo{.output_dim = slice.drops_dim ? std::nullopt : std::optional(slice.dim),
                     .start = slice.start};
  };
  return {.propagate_batch_axis = propagate_batch_axis,
          .compute_vjp = compute_vjp,
          .infer_batch_axis = infer_batch_axis,
          .get_slice_info = get_slice_info};
}

// For operators whose input is a slice of the output.
Rule create_concatenation_rule(Slice (*get_slice)(const OpEdge&)) {
  const auto propagate_batch_axis = [get_slice](const BatchedOpEdge& op) {
    const Slice slice = get_slice(op);
    if (op.axis.dim != slice.dim) {
      return op.map_to_input_dim(op.axis.dim -
                                 (slice.drops_dim && op.axis.dim > slice.dim ? 1 : 0));
    }
    if (const auto single_example = find_single_example(
            slice, restore_dropped_dim(slice, op.input_shape)[slice.dim], op.axis)) {
      return ExampleMapping{.single_example = single_example};
    }
    return is_period_aligned(slice, op.axis) ? op.map_to_input_dim(slice.dim) : kUnknownMapping;
  };
  const auto compute_vjp = [get_slice](const OpEdge& op, const ExampleGrads& grads) {
    const Slice slice = get_slice(op);
    const int64_t length = restore_dropped_dim(slice, op.input_shape)[slice.dim];
    return ExampleGrads::dense(grads.to_dense().narrow(slice.dim + 1, slice.start, length))
        .reshape(op.input_shape);
  };
  return {.propagate_batch_axis = propagate_batch_axis,
          .compute_vjp = compute_vjp,
          .first_partial_input = 0};
}

Slice get_slice_range(const OpEdge& op) {
  const auto& node = op.as<nodes::SliceBackward0>();
  const int64_t dim = op.wrap_input_dim(node.dim);
  const int64_t start = node.start ? node.start->expect_int() : 0;
  return {.dim = dim,
          .start = start < 0 ? std::max<int64_t>(start + op.input_shape[dim], 0) : start,
          .step = node.step.expect_int()};
}

Slice get_select_range(const OpEdge& op) {
  const auto& node = op.as<nodes::SelectBackward0>();
  const int64_t dim = op.wrap_input_dim(node.dim);
  const int64_t index = node.index.expect_int();
  return {.dim = dim, .start = index < 0 ? index + op.input_shape[dim] : index, .drops_dim = true};
}

Slice get_unbind_range(const OpEdge& op) {
  return {.dim = op.wrap_input_dim(op.as<nodes::UnbindBackward0>().dim),
          .start = static_cast<int64_t>(op.output_index),
          .drops_dim = true};
}

template <typename Split>
Slice get_split_range(const OpEdge& op) {
  Slice slice{.dim = op.wrap_input_dim(op.as<Split>().dim), .start = 0};
  for (size_t index = 0; index < op.output_index; ++index) {
    slice.start += get_output_shape(*op.node, index)[slice.dim];
  }
  return slice;
}

Slice get_cat_range(const OpEdge& op) {
  const auto& node = op.as<nodes::CatBackward0>();
  Slice slice{.dim = op.wrap_output_dim(node.dim), .start = 0};
  for (size_t index = 0; index < op.input_index; ++index) {
    // cat() also accepts empty 1-D tensors, whatever the rank of its other inputs.
    const auto& sizes = node.tensors_args_sizes_symint[index];
    slice.start += std::ssize(sizes) == op.output_rank() ? sizes[slice.dim].expect_int() : 0;
  }
  return slice;
}

Slice get_stack_range(const OpEdge& op) {
  return {.dim = op.wrap_output_dim(op.as<nodes::StackBackward0>().dim),
          .start = static_cast<int64_t>(op.input_index),
          .drops_dim = true};
}

const RuleRegistration kSlice({"SliceBackward0"}, create_slice_rule(get_slice_range));
const RuleRegistration kSelect({"SelectBackward0"}, create_slice_rule(get_select_range));
const RuleRegistration kUnbind({"UnbindBackward0"}, create_slice_rule(get_unbind_range));
const RuleRegistration kSplit({"SplitBackward0"},
                              create_slice_rule(get_split_range<nodes::SplitBackward0>));
const RuleRegistration kSplitBySizes(
    {"SplitWithSizesBackward0"},
    create_slice_rule(get_split_range<nodes::SplitWithSizesBackward0>));
const RuleRegistration kUnsafeSplit(
    {"UnsafeSplitBackward0"}, create_slice_rule(get_split_range<nodes::UnsafeSplitBackward0>));
const RuleRegistration kUnsafeSplitBySizes(
    {"UnsafeSplitWithSizesBackward0"},
    create_slice_rule(get_split_range<nodes::UnsafeSplitWithSizesBackward0>));
const RuleRegistration kCat({"CatBackward0"}, create_concatenation_rule(get_cat_range));
const RuleRegistration kStack({"StackBackward0"}, create_concatenation_rule(get_stack_range));

}  // namespace
}  // namespace torchlot::clipping
