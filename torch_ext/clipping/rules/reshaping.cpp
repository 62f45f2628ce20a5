// Operators that rearrange or repeat all of a tensor's elements.
#include <numeric>

#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

const RuleRegistration kReshapes({"AliasBackward0", "CloneBackward0", "ReshapeAliasBackward0",
                                  "SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2",
                                  "SqueezeBackward3", "SqueezeBackward4", "SqueezeBackward5",
                                  "ToCopyBackward0", "UnsafeViewBackward0", "UnsqueezeBackward0",
                                  "UnsqueezeBackward1", "ViewBackward0"},
                                 {.preserves_element_order = true,
                                  .compute_vjp = [](const OpEdge& op, const ExampleGrads& grads) {
                                    return grads.reshape(op.input_shape);
                                  }});

// Dimension d of the output is dimension get_source_dims(op)[d] of the input.
Rule create_permutation_rule(Shape (*get_source_dims)(const OpEdge&)) {
  return {.propagate_batch_axis =
              [get_source_dims](const BatchedOpEdge& op) {
                return op.map_to_input_dim(get_source_dims(op)[op.axis.dim]);
              },
          .compute_vjp =
              [get_source_dims](const OpEdge& op, const ExampleGrads& grads) {
                Shape inverse(op.input_shape.size());
                for (int64_t dim = 0; const int64_t source : get_source_dims(op)) {
                  inverse[source] = dim++;
                }
                return grads.permute(inverse);
              }};
}

Shape get_swapped_dims(const OpEdge& op, int64_t first, int64_t second) {
  Shape dims(op.input_shape.size());
  std::ranges::iota(dims, 0);
  if (!dims.empty()) {
    std::swap(dims[op.wrap_input_dim(first)], dims[op.wrap_input_dim(second)]);
  }
  return dims;
}

template <typename Transpose>
Shape get_transposed_dims(const OpEdge& op) {
  return get_swapped_dims(op, op.as<Transpose>().dim0, op.as<Transpose>().dim1);
}

Shape get_permuted_dims(const OpEdge& op) {
  Shape dims;
  for (const int64_t dim : op.as<nodes::PermuteBackward0>().dims) {
    dims.push_back(op.wrap_input_dim(dim));
  }
  return dims;
}

const RuleRegistration kT({"TBackward0", "TBackward1"},
                          create_permutation_rule([](const OpEdge& op) {
                            return get_swapped_dims(op, 0, -1);
                          }));
const RuleRegistration kTranspose(
    {"TransposeBackward0"},
    create_permutation_rule(get_transposed_dims<nodes::TransposeBackward0>));
const RuleRegistration kTransposeInPlace(
    {"TransposeBackward1"},
    create_permutation_rule(get_transposed_dims<nodes::TransposeBackward1>));
const RuleRegistration kPermute({"PermuteBackward0"}, create_permutation_rule(get_permuted_dims));

// Repetition is broadcasting, if each dimension is viewed as (repeat count, size).
ExampleGrads compute_repeat_vjp(const OpEdge& op, const ExampleGrads& grads) {
  Shape sizes(op.output_rank() - op.input_rank(), 1);
  sizes.append(op.input_shape);
  Shape repeated_shape;
  Shape summed_shape;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    repeated_shape.append({grads.shape()[dim] / sizes[dim], sizes[dim]});
    summed_shape.append({1, sizes[dim]});
  }
  return grads.reshape(repeated_shape).sum_to(summed_shape).reshape(op.input_shape);
}

ExampleMapping propagate_repeat(const BatchedOpEdge& op) {
  const int64_t dim = op.axis.dim - (op.output_rank() - op.input_rank());
  // The input is shared if each example's rows consist of entire copies of it.
  return dim < 0 || op.axis.run_length % op.input_shape[dim] == 0 ? kSharedMapping
                                                                  : op.map_to_input_dim(dim);
}

ExampleGrads compute_repeat_grads(const BatchedOpEdge& op, const at::Tensor& grad) {
  return compute_repeat_vjp(op, ExampleGrads::dense(op.axis.split_by_example(grad)));
}

const RuleRegistration kRepeat({"RepeatBackward0"}, {.propagate_batch_axis = propagate_repeat,
                                                     .compute_example_grads = compute_repeat_grads,
                                                     .compute_vjp = compute_repeat_vjp});

}  // namespace
}  // namespace torchlot::clipping
