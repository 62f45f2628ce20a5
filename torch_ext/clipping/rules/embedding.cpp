#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

// `ids` is [examples, ...] and `grads` is [examples, ..., width].
ExampleGrads make_table_grads(const OpEdge& op, const at::Tensor& ids, const at::Tensor& grads) {
  const at::Tensor rows = ids.reshape({ids.size(0), -1}).to(at::kLong);
  at::Tensor values = grads.reshape({rows.size(0), rows.size(1), -1});
  if (const int64_t padding = op.as<nodes::EmbeddingBackward0>().padding_idx.expect_int();
      padding >= 0) {
    values = values.masked_fill(rows.eq(padding).unsqueeze(2), 0);
  }
  return ExampleGrads::sparse_rows(rows, values, op.input_shape);
}

at::Tensor get_embedding_ids(const OpEdge& op) {
  return op.unpack_saved(op.as<nodes::EmbeddingBackward0>().indices_);
}

ExampleMapping propagate_embedding(const BatchedOpEdge& op) {
  return op.axis.dim < op.output_rank() - 1 ? kSharedMapping : kUnknownMapping;
}

ExampleGrads compute_embedding_grads(const BatchedOpEdge& op, const at::Tensor& output_grad) {
  return make_table_grads(op, op.axis.split_by_example(get_embedding_ids(op)),
                          op.axis.split_by_example(output_grad));
}

// The whole batch shares the ids, as it does positions.
ExampleGrads compute_embedding_vjp(const OpEdge& op, const ExampleGrads& output_grads) {
  const at::Tensor grads = output_grads.to_dense();
  return make_table_grads(op, get_embedding_ids(op).flatten().expand({grads.size(0), -1}), grads);
}

enum class BagMode : uint8_t { kSum, kMean, kMax };

ExampleMapping propagate_bag(const BatchedOpEdge& op) {
  const auto mode = static_cast<BagMode>(op.as<nodes::EmbeddingBagBackward0>().mode);
  return op.input_index == 0 && op.axis.dim == 0 && mode != BagMode::kMax ? kSharedMapping
                                                                          : kUnknownMapping;
}

ExampleGrads compute_bag_grads(const BatchedOpEdge& op, const at::Tensor& output_grad) {
  auto& node = op.as<nodes::EmbeddingBagBackward0>();
  const at::Tensor ids = op.unpack_saved(node.indices_).to(at::kLong);
  if (ids.numel() == 0) {
    const at::Tensor zeros = output_grad.new_zeros({op.axis.example_count, 1, output_grad.size(1)});
    return ExampleGrads::sparse_rows(ids.new_zeros({op.axis.example_count, 1}), zeros,
                                     op.input_shape);
  }
  const int64_t bag_count = output_grad.size(0);
  const at::Tensor starts = op.unpack_saved(node.offsets_).narrow(0, 0, bag_count).to(at::kLong);
  const at::Tensor bags =
      at::searchsorted(starts.contiguous(), at::arange(ids.numel(), ids.options()),
                       /*out_int32=*/false, /*right=*/true) -
      1;
  const at::Tensor is_counted = ids != node.padding_idx;
  at::Tensor values = widen_tensor(output_grad).index_select(0, bags);
  if (static_cast<BagMode>(node.mode) == BagMode::kMean) {
    const at::Tensor sizes =
        ids.new_zeros({bag_count}).index_add_(0, bags, is_counted.to(at::kLong));
    values /= sizes.take(bags).unsqueeze(1);
  } else if (const at::Tensor weights = op.unpack_saved(node.per_sample_weights_);
             weights.defined()) {
    values *= weights.unsqueeze(1);
    if (op.axis.unassigned_rows.defined()) {
      op.axis.validate_unassigned_rows(
          weights.new_zeros({bag_count}).index_add_(0, bags, weights * 0));
    }
  }
  const at::Tensor example_indices =
      op.axis.get_example_indices(bag_count, ids.device()).take(bags);
  const auto axis = ExampleAxis::from_example_indices(
      0, example_indices.masked_fill(~is_counted, -1), op.axis.example_count);
  return ExampleGrads::sparse_rows(axis.split_by_example(ids), axis.split_by_example(values),
                                   op.input_shape);
}

template <typename Backward>
std::string_view get_frequency_scaling_reason(const Node& node) {
  return dynamic_cast<const Backward&>(node).scale_grad_by_freq
             ? "has cross-example dependence: scale_grad_by_freq divides by counts over the batch. "
               "Turn it off."
             : "";
}

const RuleRegistration kEmbedding(
    {"EmbeddingBackward0"},
    {.is_lookup = true,
     .propagate_batch_axis = propagate_embedding,
     .compute_example_grads = compute_embedding_grads,
     .compute_vjp = compute_embedding_vjp,
     .get_unsupported_reason = get_frequency_scaling_reason<nodes::EmbeddingBackward0>});

const RuleRegistration kBag(
    {"EmbeddingBagBackward0"},
    {.is_lookup = true,
     .propagate_batch_axis = propagate_bag,
     .compute_example_grads = compute_bag_grads,
     .get_unsupported_reason = get_frequency_scaling_reason<nodes::EmbeddingBagBackward0>});

}  // namespace
}  // namespace torchlot::clipping
