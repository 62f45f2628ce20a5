// One fused step of an LSTM or a GRU on a GPU, after its two matrix products. The inputs are those
// products, the state, and a bias for each product. All but the biases are batch-first matrices.
#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

enum CellInput : uint8_t { kInputGates, kHiddenGates, kState, kInputGateBias, kHiddenGateBias };

ExampleMapping propagate_cell(const BatchedOpEdge& op) {
  if (op.axis.dim != 0) {
    return kUnknownMapping;
  }
  return op.input_index < kInputGateBias ? op.map_to_input_dim(0) : kSharedMapping;
}

// A bias has the gradient of the product that it is added to.
PreparedGrads prepare_bias_grads(const at::Tensor& input_gate_grads,
                                 const at::Tensor& hidden_gate_grads) {
  return {.compute_example_grads = [=](const BatchedOpEdge& op) {
    return compute_broadcast_grads(
        op, op.input_index == kInputGateBias ? input_gate_grads : hidden_gate_grads);
  }};
}

// The outputs are the hidden state and the cell state.
PreparedGrads prepare_lstm_cell(const OpEdge& op, const at::Tensor& output_grad) {
  auto& node = op.as<nodes::ThnnFusedLstmCellBackward0>();
  const auto get_output_grad = [&](size_t output_index) {
    return op.output_index == output_index ? std::optional(output_grad) : std::nullopt;
  };
  const at::Tensor gate_grads = std::get<0>(at::_thnn_fused_lstm_cell_backward(
      get_output_grad(0), get_output_grad(1), op.unpack_saved(node.cx_),
      op.unpack_saved(node.result1_), op.unpack_saved(node.result2_), /*has_bias=*/false));
  return prepare_bias_grads(gate_grads, gate_grads);
}

PreparedGrads prepare_gru_cell(const OpEdge& op, const at::Tensor& output_grad) {
  const auto grads = at::_thnn_fused_gru_cell_backward(
      output_grad, op.unpack_saved(op.as<nodes::ThnnFusedGruCellBackward0>().result1_),
      /*has_bias=*/false);
  return prepare_bias_grads(std::get<kInputGates>(grads), std::get<kHiddenGates>(grads));
}

const RuleRegistration kLstmCell({"ThnnFusedLstmCellBackward0"},
                                 {.propagate_batch_axis = propagate_cell,
                                  .prepare_grads = prepare_lstm_cell});
const RuleRegistration kGruCell({"ThnnFusedGruCellBackward0"},
                                {.propagate_batch_axis = propagate_cell,
                                 .prepare_grads = prepare_gru_cell});

}  // namespace
}  // namespace torchlot::clipping
