// Operators that act along some dimensions, and independently at each index of the others:
// reductions, scans, pooling, padding and attention.
#include <algorithm>

#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

// An empty list means every dimension.
Shape to_dim_list(int64_t dim) { return {dim}; }
Shape to_dim_list(const std::vector<int64_t>& dims) { return {dims.begin(), dims.end()}; }
Shape to_dim_list(const c10::OptionalArray<int64_t>& dims) {
  return dims.list ? to_dim_list(*dims.list) : Shape{};
}

// The output either drops or keeps all the dimensions that the operator acts along.
template <typename Backward>
ExampleMapping propagate_along_dims(const BatchedOpEdge& op) {
  const auto& node = op.as<Backward>();
  Shape operated_dims;
  if constexpr (requires { node.dims; }) {
    operated_dims = to_dim_list(node.dims);
  } else {
    operated_dims = to_dim_list(node.dim);
  }
  const bool keeps_dims = op.output_rank() == op.input_rank();
  for (int64_t dim = 0, output_dim = 0; dim < op.input_rank(); ++dim) {
    const bool is_operated =
        operated_dims.empty() || std::ranges::any_of(operated_dims, [&](int64_t operated_dim) {
          return op.wrap_input_dim(operated_dim) == dim;
        });
    if ((keeps_dims || !is_operated) && output_dim++ == op.axis.dim) {
      return is_operated ? kUnknownMapping : op.map_to_input_dim(dim);
    }
  }
  return kUnknownMapping;
}

#define TORCHLOT_DIMENSIONWISE_RULE(Backward) \
  const RuleRegistration k##Backward(         \
      {#Backward}, {.propagate_batch_axis = propagate_along_dims<nodes::Backward>})

TORCHLOT_DIMENSIONWISE_RULE(AmaxBackward0);
TORCHLOT_DIMENSIONWISE_RULE(AminBackward0);
TORCHLOT_DIMENSIONWISE_RULE(CumprodBackward0);
TORCHLOT_DIMENSIONWISE_RULE(CumsumBackward0);
TORCHLOT_DIMENSIONWISE_RULE(FlipBackward0);
TORCHLOT_DIMENSIONWISE_RULE(GluBackward0);
TORCHLOT_DIMENSIONWISE_RULE(LinalgVectorNormBackward0);
TORCHLOT_DIMENSIONWISE_RULE(LogSoftmaxBackward0);
TORCHLOT_DIMENSIONWISE_RULE(LogcumsumexpBackward0);
TORCHLOT_DIMENSIONWISE_RULE(LogsumexpBackward0);
TORCHLOT_DIMENSIONWISE_RULE(MaxBackward0);
TORCHLOT_DIMENSIONWISE_RULE(MeanBackward1);
TORCHLOT_DIMENSIONWISE_RULE(MedianBackward1);
TORCHLOT_DIMENSIONWISE_RULE(MinBackward0);
TORCHLOT_DIMENSIONWISE_RULE(NansumBackward0);
TORCHLOT_DIMENSIONWISE_RULE(NormBackward1);
TORCHLOT_DIMENSIONWISE_RULE(ProdBackward1);
TORCHLOT_DIMENSIONWISE_RULE(RollBackward0);
TORCHLOT_DIMENSIONWISE_RULE(SafeSoftmaxBackward0);
TORCHLOT_DIMENSIONWISE_RULE(SoftmaxBackward0);
TORCHLOT_DIMENSIONWISE_RULE(SortBackward0);
TORCHLOT_DIMENSIONWISE_RULE(SortBackward1);
TORCHLOT_DIMENSIONWISE_RULE(StdBackward0);
TORCHLOT_DIMENSIONWISE_RULE(StdMeanBackward0);
TORCHLOT_DIMENSIONWISE_RULE(SumBackward1);
TORCHLOT_DIMENSIONWISE_RULE(TopkBackward0);
TORCHLOT_DIMENSIONWISE_RULE(VarBackward0);
TORCHLOT_DIMENSIONWISE_RULE(VarMeanBackward0);

const RuleRegistration kGather(
    {"GatherBackward0"},
    {.is_lookup = true, .propagate_batch_axis = propagate_along_dims<nodes::GatherBackward0>});
const RuleRegistration kScatter(
    {"ScatterBackward0"},
    {.is_lookup = true, .propagate_batch_axis = propagate_along_dims<nodes::ScatterBackward0>});
const RuleRegistration kScatterAdd(
    {"ScatterAddBackward0"},
    {.is_lookup = true, .propagate_batch_axis = propagate_along_dims<nodes::ScatterAddBackward0>});

// A full reduction has no batch axis. Registering it makes a mean loss that is broadcast back over
// the batch detectable as cross-example dependence.
const RuleRegistration kFullReductions({"MeanBackward0", "SumBackward0"},
                                       {.propagate_batch_axis = [](const BatchedOpEdge&) {
                                         return kUnknownMapping;
                                       }});

// For operators that preserve dimension 0 if the input's rank exceeds `operated_dim_count`.
Rule create_batch_first_rule(int64_t operated_dim_count) {
  return {.propagate_batch_axis = [operated_dim_count](const BatchedOpEdge& op) {
    const bool is_preserved = op.axis.dim == 0 && op.input_rank() > operated_dim_count &&
                              op.input_shape[0] == op.output_shape[0];
    return is_preserved ? op.map_to_input_dim(0) : kUnknownMapping;
  }};
}

const RuleRegistration kOverOneDim({"MultiMarginLossBackward0", "MultilabelMarginLossBackward0",
                                    "NllLossBackward0", "ReflectionPad1DBackward0",
                                    "ReplicationPad1DBackward0", "UpsampleLinear1DBackward0",
                                    "UpsampleNearest1DBackward0",
                                    "UpsampleNearestExact1DBackward0"},
                                   create_batch_first_rule(1));

const RuleRegistration kOverTwoDims(
    {"AdaptiveAvgPool2DBackward0", "AdaptiveMaxPool2DBackward0", "AvgPool2DBackward0",
     "MaxPool2DBackward0", "MaxPool2DWithIndicesBackward0", "MaxUnpool2DBackward0",
     "ReflectionPad2DBackward0", "ReplicationPad2DBackward0",
     "ScaledDotProductCudnnAttentionBackward0", "ScaledDotProductEfficientAttentionBackward0",
     "ScaledDotProductFlashAttentionBackward0", "ScaledDotProductFlashAttentionForCpuBackward0",
     "UpsampleBicubic2DAaBackward0", "UpsampleBicubic2DBackward0", "UpsampleBilinear2DAaBackward0",
     "UpsampleBilinear2DBackward0", "UpsampleNearest2DBackward0", "UpsampleNearestExact2DBackward0",
     "Col2ImBackward0"},
    create_batch_first_rule(2));

const RuleRegistration kOverThreeDims(
    {"AdaptiveAvgPool3DBackward0", "AdaptiveMaxPool3DBackward0", "AvgPool3DBackward0",
     "GridSampler2DBackward0", "Im2ColBackward0", "MaxPool3DWithIndicesBackward0",
     "NllLoss2DBackward0", "PixelShuffleBackward0", "PixelUnshuffleBackward0",
     "ReflectionPad3DBackward0", "ReplicationPad3DBackward0", "UpsampleNearest3DBackward0",
     "UpsampleNearestExact3DBackward0", "UpsampleTrilinear3DBackward0"},
    create_batch_first_rule(3));

ExampleMapping propagate_constant_pad(const BatchedOpEdge& op) {
  // Pairs of widths, starting from the last dimension.
  const auto& widths = op.as<nodes::ConstantPadNdBackward0>().pad;
  const int64_t pair_index = 2 * (op.output_rank() - 1 - op.axis.dim);
  const bool is_padded =
      pair_index < std::ssize(widths) && (widths[pair_index] != 0 || widths[pair_index + 1] != 0);
  return is_padded ? kUnknownMapping : op.map_to_input_dim(op.axis.dim);
}

ExampleGrads compute_constant_pad_vjp(const OpEdge& op, const ExampleGrads& grads) {
  std::vector<c10::SymInt> widths = op.as<nodes::ConstantPadNdBackward0>().pad;
  for (c10::SymInt& width : widths) {
    width = -width;
  }
  return ExampleGrads::dense(at::constant_pad_nd_symint(grads.to_dense(), widths));
}

ExampleMapping propagate_unfold(const BatchedOpEdge& op) {
  const int64_t window_dim = op.wrap_input_dim(op.as<nodes::UnfoldBackward0>().dimension);
  return op.axis.dim == window_dim ? kUnknownMapping : op.map_to_input_dim(op.axis.dim);
}

const RuleRegistration kConstantPad({"ConstantPadNdBackward0"},
                                    {.propagate_batch_axis = propagate_constant_pad,
                                     .compute_vjp = compute_constant_pad_vjp,
                                     .supports_vjp = [](const OpEdge& op) {
                                       return !op.input_is_weight;
                                     }});
const RuleRegistration kUnfold({"UnfoldBackward0"}, {.propagate_batch_axis = propagate_unfold});

}  // namespace
}  // namespace torchlot::clipping
