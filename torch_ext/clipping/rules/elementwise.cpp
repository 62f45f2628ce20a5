// Elementwise operators, with broadcasting. A parameter may be an operand of an addition,
// subtraction, multiplication or division with the batch.
#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

constexpr int64_t kMaxDenseWeightSize = 1 << 14;

Rule create_elementwise_rule(Rule rule = {}) {
  rule.preserves_element_order = true;
  rule.propagate_batch_axis = propagate_broadcast;
  return rule;
}

// For operators that are linear in each input, with the constant coefficient `coefficient(op)`.
template <typename GetCoefficient>
Rule create_linear_rule(GetCoefficient coefficient) {
  return create_elementwise_rule(
      {.compute_example_grads =
           [coefficient](const BatchedOpEdge& op, const at::Tensor& grad) {
             return compute_broadcast_grads(op, grad).scale(coefficient(op));
           },
       .compute_vjp =
           [coefficient](const OpEdge& op, const ExampleGrads& grads) {
             return grads.sum_to(op.input_shape).scale(coefficient(op));
           }});
}

const RuleRegistration kIdentities({"ExpandBackward0", "AddBackward1", "SubBackward1"},
                                   create_linear_rule([](const OpEdge&) { return 1.0; }));

// Autocast converts the weights of cuDNN's recurrent layers with copy_.
const RuleRegistration kCopy(
    {"CopyBackwards"},
    create_elementwise_rule({.compute_vjp =
                                 [](const OpEdge& op, const ExampleGrads& grads) {
                                   return grads.sum_to(op.input_shape);
                                 },
                             .supports_vjp = [](const OpEdge& op) { return op.input_index == 1; },
                             .overwrites_first_input = true}));

const RuleRegistration kNeg({"NegBackward0"},
                            create_linear_rule([](const OpEdge&) { return -1.0; }));

const RuleRegistration kAdd({"AddBackward0"}, create_linear_rule([](const OpEdge& op) {
                              return op.input_index == 0
                                         ? 1
                                         : op.as<nodes::AddBackward0>().alpha.toDouble();
                            }));

const RuleRegistration kSub({"SubBackward0"}, create_linear_rule([](const OpEdge& op) {
                              return op.input_index == 0
                                         ? 1
                                         : -op.as<nodes::SubBackward0>().alpha.toDouble();
                            }));

at::Tensor get_other_factor(const OpEdge& op) {
  auto& node = op.as<nodes::MulBackward0>();
  return op.unpack_saved(op.input_index == 0 ? node.other_ : node.self_);
}

ExampleGrads compute_mul_grads(const BatchedOpEdge& op, const at::Tensor& grad) {
  return compute_broadcast_grads(op, widen_tensor(grad) * get_other_factor(op));
}

ExampleGrads compute_div_grads(const BatchedOpEdge& op, const at::Tensor& grad) {
  auto& node = op.as<nodes::DivBackward0>();
  const at::Tensor divisor = op.unpack_saved(node.other_);
  const at::Tensor quotient = widen_tensor(grad) / divisor;
  return compute_broadcast_grads(
      op, op.input_index == 0 ? quotient : -quotient * op.unpack_saved(node.self_) / divisor);
}

ExampleGrads compute_mul_vjp(const OpEdge& op, const ExampleGrads& grads) {
  return grads.multiply(get_other_factor(op)).sum_to(op.input_shape);
}

at::Tensor get_divisor(const OpEdge& op) {
  return op.unpack_saved(op.as<nodes::DivBackward0>().other_);
}

ExampleGrads compute_div_vjp(const OpEdge& op, const ExampleGrads& grads) {
  return grads.multiply(grads.right().new_ones({}) / get_divisor(op)).sum_to(op.input_shape);
}

// Returns a mask of the output elements that do not come from this input.
at::Tensor get_unselected_mask(const OpEdge& op) {
  if (auto* fill = dynamic_cast<nodes::MaskedFillBackward0*>(op.node)) {
    return op.unpack_saved(fill->mask_);
  }
  const at::Tensor condition = op.unpack_saved(op.as<nodes::WhereBackward0>().condition_);
  return op.input_index == 0 ? condition == 0 : condition != 0;
}

ExampleGrads compute_where_grads(const BatchedOpEdge& op, const at::Tensor& grad) {
  return compute_broadcast_grads(op, grad.masked_fill(get_unselected_mask(op), 0));
}

ExampleGrads compute_where_vjp(const OpEdge& op, const ExampleGrads& grads) {
  return ExampleGrads::dense(grads.to_dense().masked_fill(get_unselected_mask(op), 0))
      .sum_to(op.input_shape);
}

// Dense per-example gradients of a large weight would exhaust memory. Those of position embeddings
// are only as large as activations.
bool allows_dense_grads(const OpEdge& op) {
  return !op.input_is_weight || c10::multiply_integers(op.output_shape) <= kMaxDenseWeightSize;
}

ExampleGrads compute_prelu_grads(const BatchedOpEdge& op, const at::Tensor& grad) {
  auto& node = op.as<nodes::PreluKernelBackward0>();
  const at::Tensor input = op.unpack_saved(node.self_);
  const at::Tensor slope = op.input_index == 0
                               ? at::where(input > 0, 1, op.unpack_saved(node.weight_))
                               : input.clamp_max(0);
  return compute_broadcast_grads(op, widen_tensor(grad) * slope);
}

const RuleRegistration kMul({"MulBackward0"},
                            create_elementwise_rule({.compute_example_grads = compute_mul_grads,
                                                     .compute_vjp = compute_mul_vjp,
                                                     .supports_vjp = [](const OpEdge& op) {
                                                       return allows_dense_grads(op) ||
                                                              get_other_factor(op).numel() == 1;
                                                     }}));
const RuleRegistration kDiv({"DivBackward0"},
                            create_elementwise_rule({.compute_example_grads = compute_div_grads,
                                                     .compute_vjp = compute_div_vjp,
                                                     .supports_vjp = [](const OpEdge& op) {
                                                       return op.input_index == 0 &&
                                                              (allows_dense_grads(op) ||
                                                               get_divisor(op).numel() == 1);
                                                     }}));
const RuleRegistration kWhere({"MaskedFillBackward0", "WhereBackward0"},
                              create_elementwise_rule({.compute_example_grads = compute_where_grads,
                                                       .compute_vjp = compute_where_vjp,
                                                       .supports_vjp = allows_dense_grads}));
const RuleRegistration kPrelu(
    {"PreluKernelBackward0"},
    create_elementwise_rule({.compute_example_grads = compute_prelu_grads}));

// Loss operators match only with reduction="none": a scalar result has no batch axis.
// clang-format off
const RuleRegistration kOthers({
    "AbsBackward0", "AcosBackward0", "AcoshBackward0", "AddcdivBackward0", "AddcmulBackward0",
    "AsinBackward0", "AsinhBackward0", "Atan2Backward0", "AtanBackward0", "AtanhBackward0",
    "BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0", "CeilBackward0",
    "CeluBackward0", "CeluBackward1", "ClampBackward0", "ClampBackward1", "ClampMaxBackward0",
    "ClampMaxBackward1", "ClampMinBackward0", "ClampMinBackward1", "CosBackward0",
    "CoshBackward0", "DigammaBackward0", "DivBackward1", "DivBackward2", "DivBackward3",
    "EluBackward0", "EluBackward1", "ErfBackward0", "ErfcBackward0", "ErfinvBackward0",
    "Exp2Backward0", "ExpBackward0", "Expm1Backward0", "FillBackward0", "FillBackward1",
    "FillBackward2", "FillBackward3",
    "FloorBackward0", "FmaxBackward0", "FminBackward0", "FmodBackward0", "FracBackward0",
    "GeluBackward0", "HardshrinkBackward0", "HardsigmoidBackward0", "HardswishBackward0",
    "HardtanhBackward0", "HuberLossBackward0", "HypotBackward0", "LeakyReluBackward0",
    "LeakyReluBackward1", "LerpBackward0", "LerpBackward1", "LgammaBackward0", "Log10Backward0",
    "Log1PBackward0", "Log2Backward0", "LogBackward0", "LogSigmoidBackward0", "LogaddexpBackward0",
    "LogitBackward0", "MaximumBackward0", "MinimumBackward0",
    "MishBackward0", "MseLossBackward0", "MulBackward1", "NanToNumBackward0",
    "NativeDropoutBackward0", "PowBackward0", "PowBackward1", "PowBackward2",
    "ReciprocalBackward0", "ReluBackward0", "RemainderBackward0",
    "RoundBackward0", "RreluWithNoiseBackward0", "RreluWithNoiseBackward1", "RsqrtBackward0",
    "RsubBackward0", "RsubBackward1", "SgnBackward0", "SigmoidBackward0", "SignBackward0",
    "SiluBackward0", "SinBackward0", "SinhBackward0", "SmoothL1LossBackward0",
    "SoftMarginLossBackward0", "SoftplusBackward0", "SoftshrinkBackward0", "SqrtBackward0",
    "TanBackward0", "TanhBackward0", "ThresholdBackward0", "ThresholdBackward1", "TrilBackward0",
    "TriuBackward0", "TruncBackward0", "XlogyBackward0", "XlogyBackward1",
    "XlogyBackward2", "ZeroBackward0"},
    create_elementwise_rule());
// clang-format on

}  // namespace
}  // namespace torchlot::clipping
