// Matrix products, to which linear layers, attention and einsum decompose.
#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

using torch::autograd::SavedVariable;

// The output is beta * addend + alpha * left @ right, where `right` may be a vector.
struct Product {
  SavedVariable* left;
  SavedVariable* right;
  bool has_addend = false;
  at::Scalar alpha = 1;
  at::Scalar beta = 1;
};

enum class Operand : uint8_t { kAddend, kLeft, kRight };

Operand get_operand(const OpEdge& op, const Product& product) {
  return static_cast<Operand>(op.input_index + (product.has_addend ? 0 : 1));
}

// Output rows depend only on the left operand's rows, and columns on the right operand's columns.
ExampleMapping propagate_product(const BatchedOpEdge& op, const Product& product) {
  const Operand operand = get_operand(op, product);
  if (operand == Operand::kAddend) {
    return propagate_broadcast(op);
  }
  const int64_t row_dim = op.output_rank() == 3 ? 1 : 0;
  const int64_t other_operand_dim = operand == Operand::kLeft ? row_dim + 1 : row_dim;
  return op.axis.dim == other_operand_dim ? kSharedMapping : op.map_to_input_dim(op.axis.dim);
}

ExampleGrads compute_product_grads(const BatchedOpEdge& op, const at::Tensor& output_grad,
                                   const Product& product) {
  const Operand operand = get_operand(op, product);
  if (operand == Operand::kAddend) {
    return compute_broadcast_grads(op, output_grad).scale(product.beta);
  }
  // Both become [example_count, (matrix_count), rows per example, width].
  at::Tensor grad =
      op.axis.split_by_example(output_grad.dim() == 1 ? output_grad.unsqueeze(1) : output_grad);
  at::Tensor other = op.axis.split_by_example(
      op.unpack_saved(operand == Operand::kLeft ? *product.right : *product.left));
  if (operand == Operand::kLeft) {
    grad = grad.transpose(-1, -2);
    other = other.transpose(-1, -2);
  }
  const at::Tensor& left = operand == Operand::kLeft ? grad : other;
  const at::Tensor& right = operand == Operand::kLeft ? other : grad;
  if (grad.dim() == 4 && grad.size(1) > 1) {
    return ExampleGrads::dense(
               at::matmul(widen_tensor(left).transpose(-1, -2), widen_tensor(right)))
        .scale(product.alpha);
  }
  return ExampleGrads::outer_products(left.flatten(1, -2), right.flatten(1, -2), op.input_shape)
      .scale(product.alpha);
}

// For a product of two weights, as in a merged adapter. Factored gradients remain factored.
ExampleGrads compute_mm_vjp(const OpEdge& op, const ExampleGrads& grads) {
  auto& node = op.as<nodes::MmBackward0>();
  const at::Tensor other = op.unpack_saved(op.input_index == 0 ? node.mat2_ : node.self_)
                               .to(grads.right().scalar_type());
  if (grads.form() == ExampleGrads::Form::kDense || grads.right().size(2) != grads.shape()[1]) {
    return ExampleGrads::dense(op.input_index == 0 ? grads.to_dense().matmul(other.t())
                                                   : other.t().matmul(grads.to_dense()));
  }
  const bool are_lookups = grads.form() == ExampleGrads::Form::kSparseRows;
  if (op.input_index == 0) {
    const auto create_factored =
        are_lookups ? ExampleGrads::sparse_rows : ExampleGrads::outer_products;
    return create_factored(grads.left(), grads.right().matmul(other.t()), op.input_shape);
  }
  const at::Tensor left = are_lookups ? other.index({grads.left()}) : grads.left().matmul(other);
  return ExampleGrads::outer_products(left, grads.right(), op.input_shape);
}

// An operand without a gradient may be batch data.
bool is_product_of_weights(const OpEdge& op) {
  return op.input_is_weight && std::ranges::all_of(op.node->next_edges(), &Edge::is_valid);
}

template <typename Backward>
Rule create_product_rule(SavedVariable Backward::* left, SavedVariable Backward::* right) {
  const auto get_product = [left, right](const OpEdge& op) {
    auto& node = op.as<Backward>();
    Product product{.left = &(node.*left), .right = &(node.*right)};
    if constexpr (requires { node.beta; }) {
      product.has_addend = true;
      product.alpha = node.alpha;
      product.beta = node.beta;
    }
    return product;
  };
  return {.propagate_batch_axis =
              [=](const BatchedOpEdge& op) { return propagate_product(op, get_product(op)); },
          .compute_example_grads =
              [=](const BatchedOpEdge& op, const at::Tensor& grad) {
                return compute_product_grads(op, grad, get_product(op));
              }};
}

#define TORCHLOT_PRODUCT_RULE(Backward, left, right) \
  const RuleRegistration k##Backward(                \
      {#Backward}, create_product_rule(&nodes::Backward::left, &nodes::Backward::right))

Rule create_mm_rule() {
  Rule rule = create_product_rule(&nodes::MmBackward0::self_, &nodes::MmBackward0::mat2_);
  rule.compute_vjp = compute_mm_vjp;
  rule.supports_vjp = is_product_of_weights;
  return rule;
}

const RuleRegistration kMm({"MmBackward0"}, create_mm_rule());
TORCHLOT_PRODUCT_RULE(AddmmBackward0, mat1_, mat2_);
TORCHLOT_PRODUCT_RULE(BmmBackward0, self_, mat2_);
TORCHLOT_PRODUCT_RULE(BaddbmmBackward0, batch1_, batch2_);
TORCHLOT_PRODUCT_RULE(MvBackward0, self_, vec_);
TORCHLOT_PRODUCT_RULE(AddmvBackward0, mat_, vec_);

}  // namespace
}  // namespace torchlot::clipping
