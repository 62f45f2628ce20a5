// In-place operators on views. Autograd records them on the view's base and describes the view by
// its strides, so the batch axis is propagated through storage offsets.
#include <torch/csrc/autograd/functions/tensor.h>

#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

struct StridedView {
  at::IntArrayRef sizes;
  at::IntArrayRef strides;
  int64_t offset;  // from the start of the base
};

StridedView get_relative_view(const at::TensorGeometry& geometry, const at::TensorGeometry& base) {
  return {.sizes = geometry.sizes(),
          .strides = geometry.strides(),
          .offset = geometry.storage_offset() - base.storage_offset()};
}

// Returns s such that the element at storage offset p belongs to example (p / s) % example_count.
std::optional<int64_t> find_storage_stride(const StridedView& view, const ExampleAxis& axis) {
  const int64_t stride = view.strides[axis.dim] * axis.run_length;
  const int64_t period = stride * axis.example_count;
  if (stride == 0 || view.offset < 0 || view.sizes[axis.dim] % axis.period() != 0) {
    return std::nullopt;
  }
  int64_t max_offset = (view.offset % period) + stride - view.strides[axis.dim];
  for (int64_t dim = 0; dim < std::ssize(view.sizes); ++dim) {
    if (dim != axis.dim) {
      max_offset += (view.sizes[dim] - 1) * (view.strides[dim] % period);
    }
  }
  return max_offset < stride ? std::optional(stride) : std::nullopt;
}

// Returns the axis of `target` that maps storage to examples as `axis` of `source` does.
std::optional<ExampleAxis> find_equivalent_axis(const StridedView& source, const ExampleAxis& axis,
                                                const StridedView& target) {
  const std::optional<int64_t> stride = find_storage_stride(source, axis);
  for (int64_t dim = 0; stride && dim < std::ssize(target.sizes); ++dim) {
    if (target.strides[dim] > 0 && *stride % target.strides[dim] == 0) {
      ExampleAxis candidate{.dim = dim,
                            .run_length = *stride / target.strides[dim],
                            .example_count = axis.example_count};
      if (find_storage_stride(target, candidate) == stride) {
        return candidate;
      }
    }
  }
  return std::nullopt;
}

template <typename Backward>
ExampleMapping propagate_as_strided(const BatchedOpEdge& op) {
  const auto& node = op.as<Backward>();
  const at::TensorGeometry& base = node.self_geometry;
  const StridedView view{.sizes = op.output_shape,
                         .strides = C10_AS_INTARRAYREF_SLOW(node.stride),
                         .offset = node.storage_offset
                                       ? node.storage_offset->expect_int() - base.storage_offset()
                                       : 0};
  const auto axis = find_equivalent_axis(view, op.axis, get_relative_view(base, base));
  return axis ? ExampleMapping::from_axis(*axis, op.input_shape) : kUnknownMapping;
}

// Input 0 is the base before the update. The rest are the in-place operator's other inputs.
ExampleMapping propagate_copy_slices(const BatchedOpEdge& op) {
  const auto& node = op.as<torch::autograd::CopySlices>();
  TORCH_CHECK(node.fn, torch::autograd::ERR_BACKWARD_TWICE);
  const auto axis = find_equivalent_axis(get_relative_view(node.base, node.base), op.axis,
                                         get_relative_view(node.view, node.base));
  if (!axis || !get_rule(*node.fn).preserves_element_order) {
    return kUnknownMapping;
  }
  if (op.input_index == 0) {
    return op.map_to_input_dim(op.axis.dim);
  }
  BatchedOpEdge inner_op{op, *axis};
  inner_op.output_shape = Shape(node.view.sizes());
  return propagate_broadcast(inner_op);
}

const RuleRegistration kAsStrided(
    {"AsStridedBackward0"},
    {.propagate_batch_axis = propagate_as_strided<nodes::AsStridedBackward0>});
const RuleRegistration kAsStridedInPlace(
    {"AsStridedBackward1"},
    {.propagate_batch_axis = propagate_as_strided<nodes::AsStridedBackward1>});
const RuleRegistration kCopySlices({"CopySlices"}, {.propagate_batch_axis = propagate_copy_slices,
                                                    .first_partial_input = 1});

}  // namespace
}  // namespace torchlot::clipping
