// The backward pass of one direction of one recurrent layer. Unlike those of cuDNN and oneDNN, it
// exposes the gates' gradients, from which the per-example weight gradients follow.
#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/kernels/recurrent_math.h"
#include "torch_ext/clipping/example_grads.h"
#include "torch_ext/clipping/example_mapping.h"

namespace torchlot::clipping {

// Sequences are batch-first and in time order, whatever the direction. All tensors have one type,
// float32 or float64. Below, N counts sequences, T steps, I inputs, H hidden units and G gates.
class RecurrentLayer {
 public:
  // In the order of torch's weight lists.
  enum class Weight : uint8_t { kInput, kHidden, kInputBias, kHiddenBias };

  struct Operands {
    CellType cell_type;
    bool is_reversed;
    at::Tensor input;           // [N, T, I], contiguous
    at::Tensor input_weight;    // [G * H, I]
    at::Tensor hidden_weight;   // [G * H, H]
    at::Tensor input_bias;      // [G * H], contiguous
    at::Tensor hidden_bias;     // likewise
    at::Tensor initial_hidden;  // [N, H]
    at::Tensor initial_cell;    // likewise, for an LSTM
  };

  // An undefined gradient is zero.
  struct OutputGrads {
    at::Tensor outputs;       // [N, T, H]
    at::Tensor final_hidden;  // [N, H]
    at::Tensor final_cell;    // likewise
  };

  explicit RecurrentLayer(Operands operands);

  // Either of these two computes the gates. Given the `outputs`, [N, T, H], all steps share one
  // matrix product. Otherwise each step takes its own, and writes to `outputs`.
  void compute_gates_from(const at::Tensor& outputs);
  void run_forward(const at::Tensor& outputs);

  // Replaces the gates by their gradients. The remaining methods read those.
  void run_backward(const OutputGrads& grads);

  // `axis` assigns the sequences to examples.
  [[nodiscard]] ExampleGrads split_weight_grad(Weight weight, ExampleAxis axis);
  [[nodiscard]] at::Tensor compute_input_grad() const;
  [[nodiscard]] at::Tensor compute_initial_hidden_grad() const;
  [[nodiscard]] const at::Tensor& get_initial_cell_grad() const { return state_grads_; }

 private:
  [[nodiscard]] bool is_gru() const { return operands_.cell_type == CellType::kGru; }
  [[nodiscard]] bool is_lstm() const { return operands_.cell_type == CellType::kLstm; }
  [[nodiscard]] RecurrentBuffers get_buffers() const;
  [[nodiscard]] at::Tensor allocate_sequences() const;
  void fill_previous_hidden(const at::Tensor& outputs);
  [[nodiscard]] RecurrentForwardArgs prepare_forward_args();

  Operands operands_;
  at::Tensor previous_hidden_;  // [N, T, H]: the hidden state before each step
  // See RecurrentBuffers, RecurrentForwardArgs and RecurrentBackwardArgs.
  at::Tensor gates_;
  at::Tensor hidden_gates_;  // the same tensor as `gates_`, except in a GRU
  at::Tensor previous_cells_;
  at::Tensor states_;
  at::Tensor state_grads_;
  at::Tensor product_grads_;
  at::Tensor gate_sums_;  // [N, G * H], computed on first use
};

}  // namespace torchlot::clipping
