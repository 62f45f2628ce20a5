// Indexing by tensors: x[:, indices], x[arange(B), indices] and table[ids].
#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

// Whether `index`, broadcast to `shape`, selects row i for each example i along `axis`.
bool is_identity_index(const at::Tensor& index, at::IntArrayRef shape, const ExampleAxis& axis) {
  const at::Tensor rows =
      axis.split_by_example(index.expand(shape)).reshape({axis.example_count, -1});
  return rows.eq(at::arange(axis.example_count, rows.options()).unsqueeze(1)).all().item<bool>();
}

struct Indices {
  Shape indexed_dims;  // the input dimensions that an index or a mask covers
  std::vector<std::pair<int64_t, at::Tensor>> integer_indices;
};

Indices get_indices(const OpEdge& op) {
  std::vector<std::pair<int64_t, at::Tensor>> integer_indices;
  Shape indexed_dims;
  int64_t next_dim = 0;
  for (auto& saved : op.as<nodes::IndexBackward0>().indices_) {
    const at::Tensor index = op.unpack_saved(saved);
    if (!index.defined()) {
      ++next_dim;
      continue;
    }
    const bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    if (!is_mask) {
      integer_indices.emplace_back(next_dim, index);
    }
    for (int64_t remaining = is_mask ? index.dim() : 1; remaining > 0; --remaining) {
      indexed_dims.push_back(next_dim++);
    }
  }
  return {.indexed_dims = indexed_dims, .integer_indices = integer_indices};
}

// Whether the operator reads entire rows of a weight with one index tensor.
bool is_table_lookup(const OpEdge& op, const Indices& indices) {
  return op.input_is_weight && indices.indexed_dims == Shape{0} &&
         indices.integer_indices.size() == 1;
}

ExampleMapping propagate_index(const BatchedOpEdge& op) {
  const Indices indices = get_indices(op);
  const auto& [indexed_dims, integer_indices] = indices;
  if (indexed_dims.empty()) {
    return kUnknownMapping;
  }

  // The indices' broadcast shape replaces the indexed dimensions if they are adjacent, and
  // otherwise comes first.
  const int64_t index_rank = op.output_rank() - (op.input_rank() - std::ssize(indexed_dims));
  const int64_t first_dim =
      indexed_dims.back() - indexed_dims.front() + 1 == std::ssize(indexed_dims)
          ? indexed_dims.front()
          : 0;
  if (op.axis.dim < first_dim || op.axis.dim >= first_dim + index_rank) {
    int64_t dim = op.axis.dim < first_dim ? op.axis.dim : op.axis.dim - index_rank;
    for (const int64_t indexed_dim : indexed_dims) {
      dim += indexed_dim <= dim ? 1 : 0;
    }
    return op.map_to_input_dim(dim);
  }

  if (op.input_is_weight) {
    return is_table_lookup(op, indices) ? kSharedMapping : kUnknownMapping;
  }
  const int64_t example_count = op.axis.example_count;
  const at::IntArrayRef shape = at::IntArrayRef(op.output_shape).slice(first_dim, index_rank);
  const ExampleAxis index_axis{.dim = op.axis.dim - first_dim,
                               .run_length = op.axis.run_length,
                               .example_count = example_count};
  for (const auto& [dim, index] : integer_indices) {
    if (op.input_shape[dim] == example_count && is_identity_index(index, shape, index_axis)) {
      ExampleMapping mapping = ExampleMapping::from_axis(
          {.dim = dim, .run_length = 1, .example_count = example_count}, op.input_shape);
      mapping.is_from_indices = true;
      return mapping;
    }
  }
  return kUnknownMapping;
}

ExampleMapping propagate_index_select(const BatchedOpEdge& op) {
  const int64_t dim = op.wrap_input_dim(op.as<nodes::IndexSelectBackward0>().dim);
  if (op.axis.dim != dim) {
    return op.map_to_input_dim(op.axis.dim);
  }
  return op.input_is_weight && dim == 0 ? kSharedMapping : kUnknownMapping;
}

// `ids` is [example_count, ...], and `grads` has one table row per id.
ExampleGrads compute_indexed_grads(const OpEdge& op, const at::Tensor& ids,
                                   const at::Tensor& grads) {
  const at::Tensor rows = ids.reshape({ids.size(0), -1})
                              .to(grads.device(), at::kLong)
                              .remainder(op.input_shape.front());
  return ExampleGrads::sparse_rows(rows, grads.reshape({rows.size(0), rows.size(1), -1}),
                                   op.input_shape);
}

Rule create_lookup_rule(ExampleMapping (*propagate_batch_axis)(const BatchedOpEdge&),
                        at::Tensor (*get_ids)(const OpEdge&), bool (*supports_vjp)(const OpEdge&)) {
  return {.is_lookup = true,
          .propagate_batch_axis = propagate_batch_axis,
          .compute_example_grads =
              [get_ids](const BatchedOpEdge& op, const at::Tensor& grad) {
                return compute_indexed_grads(op, op.axis.split_by_example(get_ids(op)),
                                             op.axis.split_by_example(grad));
              },
          // All examples share the ids, as with relative position embeddings.
          .compute_vjp =
              [get_ids](const OpEdge& op, const ExampleGrads& output_grads) {
                const at::Tensor grads = output_grads.to_dense();
                return compute_indexed_grads(op, get_ids(op).flatten().expand({grads.size(0), -1}),
                                             grads);
              },
          .supports_vjp = supports_vjp};
}

const RuleRegistration kIndex(
    {"IndexBackward0"},
    create_lookup_rule(
        propagate_index, [](const OpEdge& op) { return get_indices(op).integer_indices[0].second; },
        [](const OpEdge& op) {
          return op.input_is_weight && is_table_lookup(op, get_indices(op));
        }));

const RuleRegistration kIndexSelect(
    {"IndexSelectBackward0"},
    create_lookup_rule(
        propagate_index_select,
        [](const OpEdge& op) {
          return op.unpack_saved(op.as<nodes::IndexSelectBackward0>().index_).flatten();
        },
        [](const OpEdge& op) {
          return op.input_is_weight && op.input_rank() > 0 &&
                 op.wrap_input_dim(op.as<nodes::IndexSelectBackward0>().dim) == 0;
        }));

// Their indices are not inputs in the graph, so their outputs would be classified as weights.
const RuleRegistration kOtherLookups({"MaskedSelectBackward0", "TakeBackward0"},
                                     {.is_lookup = true});

}  // namespace
}  // namespace torchlot::clipping
