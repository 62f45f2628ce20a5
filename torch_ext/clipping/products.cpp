#include "torch_ext/clipping/products.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/cpu/kernels.h"
#include "torch_ext/backend.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

// Each term can cost a library's sum one unit in its last place, so long sums are split.
constexpr int64_t kMaxLibrarySumLength = 2048;

// Up to this row count, typical examples of GPT-2, BERT, ViT, Llama and ResNet use under 0.7 of
// bfloat16's tolerance. The error from scaling grows with the square root of the row count.
constexpr int64_t kMaxShortFactorRows = 768;

// From this many rows, a CPU's product must split its sum: a single sum of 5,000 equal rows is
// too small by 6e-5.
constexpr int64_t kLongSumRows = 1024;

// A narrower result is not worth transposing the wide factor for.
constexpr int64_t kMinOnednnColumns = 64;

// Whether the user has let the CPU round this operation's float32 operands.
bool is_precision_lowered(at::Float32Op operation) {
  const at::Float32Precision precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, operation);
  return precision == at::Float32Precision::TF32 || precision == at::Float32Precision::BF16;
}

at::Tensor compute_float32_gram(const at::Tensor& tensor) {
  const at::Tensor rows = make_rows_contiguous(tensor);
  const at::Tensor grams =
      rows.new_empty({Grams::count_chunks(rows.size(2)), rows.size(0), rows.size(1), rows.size(1)});
  cpu::compute_grams({.values = rows.const_data_ptr<float>(),
                      .example_stride = rows.stride(0),
                      .row_stride = rows.stride(1),
                      .examples = rows.size(0),
                      .rows = rows.size(1),
                      .columns = rows.size(2),
                      .grams = grams.data_ptr<float>()});
  return grams.size(0) == 1 ? grams[0] : grams.sum(0);
}

// On AMD processors with AVX-512, oneDNN is twice as fast as the MKL that torch multiplies matrices
// with. With AVX2 it is over twice as slow. It prepares each new shape, for a millisecond or more.
bool prefers_onednn(const at::Tensor& left, int64_t columns) {
  // Row counts of a few hundred recur, so their preparation is amortized.
  const int64_t rows = std::max<int64_t>(left.size(0), 512);
  return rows * left.size(1) * columns >= (1 << 27) && convolves_in_float32(left) &&
         cpu::get_best_isa() == cpu::Isa::kAvx512 && at::hasMKLDNN() &&
         at::globalContext().userEnabledMkldnn();
}

// left^T right is the weight gradient of a 1x1 convolution. That transposes neither factor.
at::Tensor multiply_by_convolution(const at::Tensor& left, const at::Tensor& right) {
  const auto as_image = [](const at::Tensor& rows) {
    return rows.contiguous().view({1, rows.size(0), 1, rows.size(1)}).permute({0, 3, 1, 2});
  };
  const at::Tensor weight = left.new_empty({left.size(1), right.size(1), 1, 1});
  return std::get<1>(at::convolution_backward(
      as_image(left), as_image(right), weight, std::nullopt, /*stride=*/{1, 1}, /*padding=*/{0, 0},
      /*dilation=*/{1, 1}, /*transposed=*/false, {0, 0}, /*groups=*/1, {false, true, false}));
}

at::Tensor apply_onednn_linear(const at::Tensor& rows, const at::Tensor& weight) {
  static const c10::OperatorHandle linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  torch::jit::Stack stack{rows.contiguous(),      weight,
                          /*bias=*/c10::IValue(),
                          /*activation=*/"none",  c10::List<std::optional<at::Scalar>>(),
                          /*algorithm=*/""};
  linear.callBoxed(stack);
  return stack.front().toTensor();
}

}  // namespace

bool multiplies_in_bfloat16(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 && get_kernels(tensor.device()).gpu != nullptr;
}

bool convolves_in_float32(const at::Tensor& tensor) {
  // Without oneDNN a convolution is made of matrix products.
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat &&
         !is_precision_lowered(at::Float32Op::CONV) && !is_precision_lowered(at::Float32Op::MATMUL);
}

bool is_long_bfloat16_factor(const at::Tensor& factor) {
  return factor.scalar_type() == at::kBFloat16 && factor.size(1) > kMaxShortFactorRows;
}

Factor describe_factor(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(!tensor.is_neg(), "a kernel would miss this tensor's sign");
  // Only hide_non_finite writes through it, and that restores what it changed.
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .type = tensor.scalar_type(),
          .rows = tensor.size(1),
          .columns = tensor.size(2),
          .example_stride = tensor.stride(0),
          .row_stride = tensor.stride(1),
          .column_stride = tensor.stride(2)};
}

at::Tensor make_rows_contiguous(const at::Tensor& tensor) {
  if (tensor.stride(-1) == 1) {
    return tensor;
  }
  const GpuKernels* gpu = get_kernels(tensor.device()).gpu;
  if (gpu == nullptr || tensor.scalar_type() == at::kDouble || !tensor.mT().is_contiguous()) {
    return tensor.contiguous();
  }
  at::Tensor output = at::empty(tensor.sizes(), tensor.options());
  DeviceWorkspace workspace(tensor.device());
  gpu->transpose(workspace,
                 {.input = tensor.const_data_ptr(),
                  .output = output.data_ptr(),
                  .element_bytes = tensor.element_size(),
                  .matrices = c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 2)),
                  .rows = tensor.size(-1),
                  .columns = tensor.size(-2)});
  return output;
}

at::Tensor compute_gram(const at::Tensor& rows) {
  if (rows.scalar_type() == at::kFloat) {
    return compute_float32_gram(rows);
  }
  at::Tensor sum;
  for (const at::Tensor& part : rows.split(kMaxLibrarySumLength, 2)) {
    accumulate(sum, at::bmm(part, part.mT()));
  }
  return sum.contiguous();
}

bool has_fused_gram(const at::Tensor& factor) {
  return factor.scalar_type() != at::kDouble && get_kernels(factor.device()).gpu != nullptr;
}

double get_gram_error(const at::Tensor& factor, int64_t columns) {
  const at::ScalarType type = factor.scalar_type();
  // A library may truncate, which counts as two roundings.
  int64_t roundings =
      2 * (std::min(columns, kMaxLibrarySumLength) + ceil_div(columns, kMaxLibrarySumLength));
  if (has_fused_gram(factor)) {
    roundings = FusedGramNorms::count_roundings(type, columns);
  } else if (type == at::kFloat) {
    roundings = Grams::count_roundings(columns);
  }
  return static_cast<double>(roundings) * get_epsilon(type) / 2;
}

void add_product(at::Tensor& sum, at::IntArrayRef shape, const at::Tensor& left,
                 const at::Tensor& right) {
  const at::NoTF32Guard full_precision;
  const at::ScalarType type = left.scalar_type();
  const int64_t rows = left.size(0);
  if (rows >= kLongSumRows && prefers_onednn(left, right.size(1))) {
    accumulate(sum, multiply_by_convolution(left, right).reshape(shape));
  } else if (right.size(1) >= kMinOnednnColumns && prefers_onednn(left, right.size(1))) {
    // This transposes `left`, and unlike the convolution writes the result only once.
    accumulate(sum, apply_onednn_linear(left.t(), right.contiguous().t()).view(shape));
  } else if (type == at::kBFloat16 && left.is_cuda()) {
    // Without those tensor cores, cuBLAS has no such product. Widening is exact.
    const c10::DeviceGuard guard(left.device());
    const at::Tensor product = get_kernels(left.device()).gpu->has_bfloat16_tensor_cores()
                                   ? at::mm(left.t(), right, at::kFloat)
                                   : at::mm(left.t().to(at::kFloat), right.to(at::kFloat));
    accumulate(sum, product.view(shape));
  } else if (left.is_cpu() &&
             (type == at::kBFloat16 || is_precision_lowered(at::Float32Op::MATMUL))) {
    // The guard does not reach the CPU's setting, and float64 has none.
    const at::Tensor product = at::mm(left.t().to(at::kDouble), right.to(at::kDouble));
    accumulate(sum, product.to(widen_type(type)).view(shape));
  } else if (left.is_cpu() && rows >= kLongSumRows) {
    for (int64_t first = 0; first < rows; first += kLongSumRows / 2) {
      const int64_t last = first + (kLongSumRows / 2);
      accumulate(sum,
                 at::mm(left.slice(0, first, last).t(), right.slice(0, first, last)).view(shape));
    }
  } else if (is_contiguous_of_type(sum, type)) {
    sum.view({left.size(1), right.size(1)}).addmm_(left.t(), right);
  } else {
    accumulate(sum, at::mm(left.t(), right).view(shape));
  }
}

at::Tensor apply_linear(const at::Tensor& rows, const at::Tensor& weight) {
  return prefers_onednn(rows, weight.size(0)) ? apply_onednn_linear(rows, weight.contiguous())
                                              : at::linear(rows, weight);
}

void accumulate(at::Tensor& sum, const at::Tensor& addend) {
  sum = sum.defined() ? sum.add_(addend) : addend;
}

bool is_contiguous_of_type(const at::Tensor& sum, at::ScalarType type) {
  return sum.defined() && sum.is_contiguous() && sum.scalar_type() == type;
}

}  // namespace torchlot::clipping
