// Layer, RMS, group and batch normalization. Each has the inputs (activations, weight, bias).
#include "torch_ext/backend.h"
#include "torch_ext/clipping/rule.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

constexpr size_t kGammaInput = 1;
constexpr size_t kBetaInput = 2;

template <typename Backward>
ExampleMapping propagate_layer_norm(const BatchedOpEdge& op) {
  const auto& normalized = op.as<Backward>().normalized_shape;
  if (op.axis.dim >= op.output_rank() - std::ssize(normalized)) {
    return kUnknownMapping;
  }
  return op.input_index == 0 ? op.map_to_input_dim(op.axis.dim) : kSharedMapping;
}

// Returns the gradients of the weight and of the bias. `means` is undefined for an RMS norm.
std::vector<at::Tensor> compute_layer_norm_grads(const BatchedOpEdge& op, const at::Tensor& input,
                                                 const at::Tensor& output_grad,
                                                 const at::Tensor& means,
                                                 const at::Tensor& inverse_deviations) {
  const at::ScalarType type = at::result_type(input, output_grad);
  const auto split = [&](const at::Tensor& tensor, at::ScalarType type) {
    return op.axis.split_by_example(tensor).to(type).contiguous();
  };
  const at::IntArrayRef rows = input.sizes().slice(0, input.dim() - op.input_rank());
  const auto split_statistic = [&](const at::Tensor& statistic) {
    return statistic.defined() ? split(statistic.reshape(rows), widen_type(type)) : statistic;
  };
  const at::Tensor values = split(input, type);
  const at::Tensor output_grads = split(output_grad, type);
  const at::Tensor row_means = split_statistic(means);
  const at::Tensor row_scales = split_statistic(inverse_deviations);
  const at::Tensor grads =
      row_scales.new_empty({2, row_scales.size(0), c10::multiply_integers(op.input_shape)});
  run_kernel(input.device(), &Backend::compute_layer_norm_grads,
             LayerNormGrads{.examples = grads.size(1),
                            .rows = row_scales.numel() / grads.size(1),
                            .columns = grads.size(2),
                            .input = get_float_pointer(values),
                            .output_grad = output_grads.const_data_ptr(),
                            .means = row_means.defined() ? row_means.const_data_ptr() : nullptr,
                            .inverse_deviations = row_scales.const_data_ptr(),
                            .grads = grads.data_ptr()});
  return grads.unbind();
}

PreparedGrads prepare_layer_norm(const OpEdge& /*op*/, const at::Tensor& output_grad) {
  // The bias reuses the weight's pass over the gradient, if the weight is trained.
  const auto bias_grads = std::make_shared<at::Tensor>();
  return {.compute_example_grads = [=](const BatchedOpEdge& op) {
    if (op.input_index != kGammaInput) {
      return bias_grads->defined() ? ExampleGrads::dense(*bias_grads).reshape(op.input_shape)
                                   : compute_broadcast_grads(op, output_grad);
    }
    auto& node = op.as<nodes::NativeLayerNormBackward0>();
    const std::vector<at::Tensor> grads =
        compute_layer_norm_grads(op, op.unpack_saved(node.input_), output_grad,
                                 op.unpack_saved(node.result1_), op.unpack_saved(node.result2_));
    *bias_grads = grads[1];
    return ExampleGrads::dense(grads[0]).reshape(op.input_shape);
  }};
}

ExampleGrads compute_rms_norm_grads(const BatchedOpEdge& op, const at::Tensor& output_grad) {
  auto& node = op.as<nodes::FusedRmsNormBackward0>();
  const std::vector<at::Tensor> grads = compute_layer_norm_grads(
      op, op.unpack_saved(node.input_), output_grad, {}, op.unpack_saved(node.result1_));
  return ExampleGrads::dense(grads[0]).reshape(op.input_shape);
}

// `per_channel` is [images, channels].
ExampleGrads sum_images(const BatchedOpEdge& op, const at::Tensor& per_channel) {
  return ExampleGrads::dense(op.axis.split_by_example(per_channel)).sum_to(op.input_shape);
}

at::Tensor flatten_pixels(const at::Tensor& tensor) {
  return widen_tensor(tensor).reshape({tensor.size(0), tensor.size(1), -1});
}

// From each image's gradients of the weight and of the bias, which are [images, channels].
PreparedGrads prepare_from_image_grads(const at::Tensor& weight_grads,
                                       const at::Tensor& bias_grads) {
  return {.compute_example_grads = [=](const BatchedOpEdge& op) {
    return sum_images(op, op.input_index == kGammaInput ? weight_grads : bias_grads);
  }};
}

PreparedGrads prepare_group_norm(const OpEdge& op, const at::Tensor& output_grad) {
  // A gradient penalty also reaches the statistics, which do not depend on the weights.
  if (op.output_index != 0) {
    const at::Tensor zeros = output_grad.new_zeros({output_grad.size(0), op.input_shape[0]});
    return prepare_from_image_grads(zeros, zeros);
  }
  // Viewed as one image with every image's channels, the batch gives a gradient for each image.
  const at::Tensor grad = flatten_pixels(output_grad).contiguous();
  auto& node = op.as<nodes::NativeGroupNormBackward0>();
  const int64_t channels = grad.size(0) * grad.size(1);
  const auto convert = [&](const at::Tensor& saved) {
    return saved.to(grad.scalar_type()).contiguous();
  };
  // The input's gradient needs the same sums, which the node would otherwise compute again.
  const at::Tensor input = op.unpack_saved(node.input_);
  const at::Tensor weight = op.unpack_saved(node.weight_);
  // CUDA's kernel takes the groups as a grid's second dimension.
  const bool fits_grid = input.is_cpu() || grad.size(0) * node.group <= 65535;
  const bool overrides_backward =
      fits_grid && input.scalar_type() == grad.scalar_type() && input.is_contiguous() &&
      weight.defined() && op.needs_any_grad({0}) && !op.needs_any_grad({kGammaInput, kBetaInput});
  const auto [input_grad, weight_grads, bias_grads] = at::native_group_norm_backward(
      grad.view({1, channels, -1}), convert(input).view({1, channels, -1}),
      convert(op.unpack_saved(node.result1_)).view({1, -1}),
      convert(op.unpack_saved(node.result2_)).view({1, -1}),
      overrides_backward ? weight.repeat({grad.size(0)}) : grad.new_ones({channels}), /*N=*/1,
      channels, grad.size(2), grad.size(0) * node.group, {overrides_backward, true, true});
  PreparedGrads prepared = prepare_from_image_grads(weight_grads.view({grad.size(0), -1}),
                                                    bias_grads.view({grad.size(0), -1}));
  if (overrides_backward) {
    prepared.input_grads = [grads = input_grad.view(input.sizes())](size_t) { return grads; };
  }
  return prepared;
}

// Instance norm is batch norm on one image that has every example's channels.
bool is_instance_norm(const Shape& shape) { return shape[0] == 1; }

template <typename Backward>
ExampleMapping propagate_batch_norm(const BatchedOpEdge& op) {
  if (op.axis.dim == 1) {
    return op.map_to_input_dim(op.input_index == 0 ? 1 : 0);
  }
  return op.as<Backward>().training ? kUnknownMapping : propagate_layer(op);
}

double get_norm_epsilon(const nodes::NativeBatchNormBackward0& node) { return node.eps; }
double get_norm_epsilon(const nodes::CudnnBatchNormBackward0& node) { return node.epsilon; }

// The statistics are fixed, or `propagate_batch_norm` would not have shared the input.
template <typename Backward>
ExampleGrads compute_batch_norm_grads(const BatchedOpEdge& op, const at::Tensor& output_grad) {
  const at::Tensor grad = flatten_pixels(output_grad);
  if (op.input_index != kGammaInput) {
    return sum_images(op, grad.sum(2));
  }
  auto& node = op.as<Backward>();
  const at::Tensor centered = flatten_pixels(op.unpack_saved(node.input_)) -
                              op.unpack_saved(node.running_mean_).unsqueeze(1);
  return sum_images(
      op, centered.mul_(grad).sum(2) *
              (widen_tensor(op.unpack_saved(node.running_var_)) + get_norm_epsilon(node)).rsqrt());
}

template <typename Backward>
std::string_view get_batch_statistics_reason(const Node& node) {
  const bool training = dynamic_cast<const Backward&>(node).training;
  return training && !is_instance_norm(get_output_shape(node, 0))
             ? "has cross-example dependence: BatchNorm in training mode uses the batch's "
               "statistics. Replace it "
               "with GroupNorm, as torchlot.replace_batch_norm(model) does, or fix its statistics "
               "with eval()."
             : "";
}

template <typename Backward>
Rule make_batch_norm_rule() {
  return {.propagate_batch_axis = propagate_batch_norm<Backward>,
          .compute_example_grads = compute_batch_norm_grads<Backward>,
          .get_unsupported_reason = get_batch_statistics_reason<Backward>};
}

const RuleRegistration kLayerNorm(
    {"NativeLayerNormBackward0"},
    {.propagate_batch_axis = propagate_layer_norm<nodes::NativeLayerNormBackward0>,
     .prepare_grads = prepare_layer_norm});
const RuleRegistration kGroupNorm({"NativeGroupNormBackward0"},
                                  {.propagate_batch_axis = propagate_layer,
                                   .prepare_grads = prepare_group_norm});
const RuleRegistration kRmsNorm(
    {"FusedRmsNormBackward0"},
    {.propagate_batch_axis = propagate_layer_norm<nodes::FusedRmsNormBackward0>,
     .compute_example_grads = compute_rms_norm_grads});
const RuleRegistration kBatchNorm({"NativeBatchNormBackward0"},
                                  make_batch_norm_rule<nodes::NativeBatchNormBackward0>());
const RuleRegistration kCudnnBatchNorm({"CudnnBatchNormBackward0"},
                                       make_batch_norm_rule<nodes::CudnnBatchNormBackward0>());

}  // namespace
}  // namespace torchlot::clipping
