// Convolutions in one to three dimensions: strided, dilated, grouped or transposed.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include "csrc/kernels/cpu/conv_grad.h"
#include "torch_ext/backend.h"
#include "torch_ext/clipping/products.h"
#include "torch_ext/clipping/rule.h"
#include "torch_ext/clipping/tiled_products.h"

namespace torchlot::clipping {
namespace {

constexpr size_t kWeightInput = 1;
constexpr size_t kBiasInput = 2;
constexpr int64_t kValuesInCache = 3 << 20;
constexpr int64_t kPatchValuesPerThread = 100'000;
// A Gram matrix of fewer columns does not fill a vector.
constexpr int64_t kMinPixelChannels = 16;

// `images` and `grads` are [examples, images per example, channels, spatial...].
cpu::ConvShape get_conv_shape(const nodes::ConvolutionBackward0& node, at::IntArrayRef weight,
                              const at::Tensor& images, const at::Tensor& grads) {
  const int64_t groups = node.groups.expect_int();
  cpu::ConvShape shape{.examples = images.size(0),
                       .images_per_example = images.size(1),
                       .groups = groups,
                       .in_channels = weight[1],
                       .out_channels = weight[0] / groups};
  const int64_t rank = std::ssize(weight) - 2;
  for (int64_t i = 0; i < rank; ++i) {
    // One value can stand for every axis.
    const auto get_setting = [i](const auto& values) {
      return values[values.size() == 1 ? 0 : i].expect_int();
    };
    shape.axes[shape.axes.size() - rank + i] = {.input = images.size(3 + i),
                                                .output = grads.size(3 + i),
                                                .kernel = weight[2 + i],
                                                .stride = get_setting(node.stride),
                                                .padding = get_setting(node.padding),
                                                .dilation = get_setting(node.dilation)};
  }
  return shape;
}

ExampleGrads compute_dense_conv_grads(const cpu::ConvShape& shape, at::IntArrayRef weight,
                                      const at::Tensor& images, const at::Tensor& grads) {
  const int64_t taps = c10::multiply_integers(weight.slice(1));
  const at::Tensor values = allocate_uninitialized(
      {shape.examples, shape.groups, taps, shape.out_channels}, images.options());
  AT_DISPATCH_FLOATING_TYPES(values.scalar_type(), "compute_conv_example_grads", [&] {
    cpu::compute_conv_example_grads(shape, images.const_data_ptr<scalar_t>(),
                                    grads.const_data_ptr<scalar_t>(), values.data_ptr<scalar_t>());
  });
  return ExampleGrads::dense(values.transpose(2, 3)).reshape(weight);
}

at::Tensor extract_patches(cpu::ConvShape shape, int64_t positions, int64_t patch_size,
                           const at::Tensor& images) {
  shape.examples = images.size(0);
  const at::Tensor patches = images.new_empty({shape.examples, positions, patch_size});
  AT_DISPATCH_FLOATING_TYPES(patches.scalar_type(), "extract_conv_patches", [&] {
    cpu::extract_conv_patches(shape, images.const_data_ptr<scalar_t>(),
                              patches.data_ptr<scalar_t>());
  });
  return patches;
}

// Patches overlap, so the pixels' Gram matrices are often far cheaper than theirs.
bool prefers_pixel_grams(const cpu::ConvShape& shape, int64_t positions, int64_t patch_size) {
  int64_t pixels = 1;
  for (const cpu::ConvAxis& axis : shape.axes) {
    pixels *= axis.input;
  }
  const int64_t taps = patch_size / shape.in_channels;
  const bool is_as_exact =
      Grams::count_roundings(shape.in_channels) + taps - 1 <= Grams::count_roundings(patch_size);
  return shape.images_per_example == 1 && is_as_exact && shape.in_channels >= kMinPixelChannels &&
         2 * pixels * pixels < taps * positions * positions;
}

at::Tensor compute_patch_grams(const cpu::ConvShape& shape, int64_t positions, int64_t patch_size,
                               const at::Tensor& images) {
  if (prefers_pixel_grams(shape, positions, patch_size)) {
    const at::Tensor pixel_grams = compute_gram(images.squeeze(1).flatten(2).transpose(1, 2));
    const at::Tensor grams = images.new_empty({shape.examples, positions, positions});
    cpu::compute_conv_patch_grams(shape, pixel_grams.const_data_ptr<float>(),
                                  grams.data_ptr<float>());
    return grams;
  }
  // The patches are made a few examples at a time, and stay in cache.
  const int64_t examples_per_thread = ceil_div(kPatchValuesPerThread, positions * patch_size);
  std::vector<at::Tensor> grams;
  for (const at::Tensor& chunk : images.split(at::get_num_threads() * examples_per_thread)) {
    grams.push_back(compute_gram(extract_patches(shape, positions, patch_size, chunk)));
  }
  return at::cat(grams);
}

// Then a value that is not finite shows in the norm, and its example is left out of the sum.
bool reads_every_pixel(const cpu::ConvShape& shape) {
  return std::ranges::all_of(shape.axes, [](const cpu::ConvAxis& axis) {
    return axis.dilation == 1 && axis.stride <= axis.kernel &&
           ((axis.output - 1) * axis.stride) + axis.kernel >= axis.padding + axis.input;
  });
}

ExampleGrads make_factored_conv_grads(const nodes::ConvolutionBackward0& node,
                                      const cpu::ConvShape& shape, at::IntArrayRef weight,
                                      const at::Tensor& images, const at::Tensor& grads) {
  const at::Tensor by_position = grads.flatten(3).transpose(2, 3).flatten(1, 2);
  const int64_t patch_size = c10::multiply_integers(weight.slice(1));
  const auto weight_grad = [stride = node.stride, padding = node.padding, dilation = node.dilation,
                            weight = weight.vec(), output = grads.sizes().vec()](
                               const at::Tensor& grads, const at::Tensor& images) {
    const at::Tensor by_channel = grads.unflatten(1, {output[1], -1}).transpose(2, 3);
    return std::get<kWeightInput>(at::convolution_backward_symint(
        by_channel.reshape(output).flatten(0, 1), images.flatten(0, 1), images.new_empty(weight),
        std::nullopt, stride, padding, dilation, /*transposed=*/false, {0}, /*groups=*/1,
        {false, true, false}));
  };
  const ExampleGrads factors = ExampleGrads::convolution(
      by_position, images,
      {.patch_size = patch_size,
       .extract_patches = std::bind_front(extract_patches, shape, by_position.size(1), patch_size),
       .compute_patch_grams =
           std::bind_front(compute_patch_grams, shape, by_position.size(1), patch_size),
       .compute_weight_grad = weight_grad},
      weight);
  const bool stays_folded = !node.transposed && by_position.size(1) > 1 &&
                            reads_every_pixel(shape) && convolves_in_float32(images);
  return stays_folded ? factors : factors.materialize();
}

// Stores the patches, with ATen's views and products.
ExampleGrads unfold_conv_grads(const cpu::ConvShape& shape, at::IntArrayRef weight,
                               const at::Tensor& images, const at::Tensor& grads) {
  // Each of the three spatial axes becomes positions, and adds a last dimension of taps.
  at::Tensor patches =
      images.view({shape.examples, shape.images_per_example, shape.groups, shape.in_channels,
                   shape.axes[0].input, shape.axes[1].input, shape.axes[2].input});
  c10::DimVector padding;
  for (const cpu::ConvAxis& axis : shape.axes) {
    padding.insert(padding.begin(),
                   {axis.padding, axis.get_padded_input_size() - axis.input - axis.padding});
  }
  if (std::ranges::any_of(padding, std::identity())) {
    patches = at::constant_pad_nd(patches, padding);
  }
  for (int64_t dim = 4; const cpu::ConvAxis& axis : shape.axes) {
    patches = patches.unfold(dim, axis.get_window_size(), axis.stride)
                  .narrow(dim, 0, axis.output)
                  .slice(-1, 0, {}, axis.dilation);
    ++dim;
  }
  // Both become [examples, groups, positions, width].
  patches = patches.permute({0, 2, 1, 4, 5, 6, 3, 7, 8, 9}).flatten(6).flatten(2, 5);
  const at::Tensor by_position =
      grads
          .reshape({shape.examples, shape.images_per_example, shape.groups, shape.out_channels, -1})
          .permute({0, 2, 1, 4, 3})
          .flatten(2, 3);
  if (shape.groups == 1) {
    return ExampleGrads::outer_products(by_position.squeeze(1), patches.squeeze(1), weight);
  }
  return ExampleGrads::dense(at::matmul(widen_tensor(by_position).mT(), widen_tensor(patches)))
      .reshape(weight);
}

ExampleGrads compute_gpu_conv_grads(const cpu::ConvShape& shape, at::IntArrayRef weight,
                                    const at::Tensor& images, const at::Tensor& grads) {
  // Without overlapping patches it is a linear layer, which cuBLAS multiplies faster.
  const bool is_linear_layer =
      multiplies_in_bfloat16(images) &&
      std::ranges::all_of(shape.axes, [](const auto& axis) { return axis.kernel <= axis.stride; });
  // The kernel's tiles are far larger than a typical group.
  if (is_linear_layer || shape.groups > 1 || images.scalar_type() != grads.scalar_type() ||
      !TiledProducts::supports_operand(images, 2) || !TiledProducts::supports_operand(grads, 2)) {
    return unfold_conv_grads(shape, weight, images, grads);
  }
  TiledProducts products(shape, grads, images, weight);
  return products.exceeds_operand_size() ? ExampleGrads::recomputed(std::move(products), weight)
                                         : ExampleGrads::dense(products.compute_values());
}

ExampleGrads compute_convolution_grads(const BatchedOpEdge& op, const at::Tensor& output_grad) {
  at::Tensor grads = op.axis.split_by_example(output_grad);
  if (op.input_index == kBiasInput) {
    return ExampleGrads::dense(
        grads.flatten(3).sum({1, 3}, /*keepdim=*/false, widen_type(grads.scalar_type())));
  }
  auto& node = op.as<nodes::ConvolutionBackward0>();
  at::Tensor images = op.axis.split_by_example(op.unpack_saved(node.input_));
  if (node.transposed) {
    // It is the adjoint of the convolution that maps its output to its input.
    std::swap(images, grads);
  }
  const at::IntArrayRef weight = op.input_shape;
  const cpu::ConvShape shape = get_conv_shape(node, weight, images, grads);
  if (get_kernels(images.device()).gpu != nullptr) {
    return compute_gpu_conv_grads(shape, weight, images, grads);
  }
  images = widen_tensor(images).contiguous();
  grads = widen_tensor(grads).contiguous();
  const int64_t positions = grads.numel() / (shape.examples * weight[0]);
  // The dense kernel builds no patches, so it is preferred at equal cost while its result fits in
  // cache.
  const bool is_small = shape.examples * c10::multiply_integers(weight) <= kValuesInCache;
  const bool is_dense = shape.groups > 1 || ExampleGrads::prefers_dense(
                                                is_small ? positions * 3 / 2 : positions, weight[0],
                                                c10::multiply_integers(weight.slice(1)));
  if (!is_dense) {
    return make_factored_conv_grads(node, shape, weight, images, grads);
  }
  const auto compute = [shape, weight = weight.vec(), images, grads] {
    return compute_dense_conv_grads(shape, weight, images, grads);
  };
  const bool exceeds_activations =
      shape.examples * c10::multiply_integers(weight) > images.numel() + grads.numel();
  return exceeds_activations ? ExampleGrads::deferred(compute, weight) : compute();
}

const RuleRegistration kConvolution({"ConvolutionBackward0"},
                                    {.propagate_batch_axis = propagate_layer,
                                     .compute_example_grads = compute_convolution_grads});

}  // namespace
}  // namespace torchlot::clipping
