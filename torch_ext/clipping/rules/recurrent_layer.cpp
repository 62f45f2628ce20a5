#include "torch_ext/clipping/rules/recurrent_layer.h"

#include <ATen/ATen.h>

#include "torch_ext/backend.h"
#include "torch_ext/clipping/products.h"

namespace torchlot::clipping {
namespace {

// [N, T, K] times the transpose of [M, K].
at::Tensor multiply_sequences(const at::Tensor& sequences, const at::Tensor& weight) {
  return apply_linear(sequences.flatten(0, 1), weight)
      .view({sequences.size(0), sequences.size(1), weight.size(0)});
}

StridedSequences describe_sequences(const at::Tensor& sequences) {
  return {.data = sequences.data_ptr(),
          .sequence_stride = sequences.stride(0),
          .time_stride = sequences.stride(1)};
}

}  // namespace

RecurrentLayer::RecurrentLayer(Operands operands)
    : operands_(std::move(operands)), previous_hidden_(allocate_sequences()) {}

void RecurrentLayer::compute_gates_from(const at::Tensor& outputs) {
  fill_previous_hidden(outputs);
  if (is_gru()) {
    gates_ = multiply_sequences(operands_.input, operands_.input_weight);
    hidden_gates_ = multiply_sequences(previous_hidden_, operands_.hidden_weight);
  } else if (is_lstm()) {
    // Concatenating the operands moves less memory than adding two products.
    hidden_gates_ = gates_ =
        multiply_sequences(at::cat({operands_.input, previous_hidden_}, 2),
                           at::cat({operands_.input_weight, operands_.hidden_weight}, 1));
  } else {
    // The only gate's activation is the output.
    hidden_gates_ = gates_ = allocate_sequences().copy_(outputs);
    return;
  }
  run_kernel(gates_.device(), &Backend::recurrent_forward, prepare_forward_args());
}

void RecurrentLayer::run_forward(const at::Tensor& outputs) {
  gates_ = multiply_sequences(operands_.input, operands_.input_weight);
  hidden_gates_ = is_gru() ? at::zeros_like(gates_) : gates_;
  RecurrentForwardArgs args = prepare_forward_args();
  args.outputs = describe_sequences(outputs);
  const at::Tensor transposed_weight = operands_.hidden_weight.t();
  at::Tensor hidden = operands_.initial_hidden;
  for (int64_t step = 0; step < args.buffers.step_count; ++step) {
    const int64_t time = args.buffers.get_time(step);
    hidden_gates_.select(1, time).addmm_(hidden, transposed_weight);
    args.first_step = step;
    args.end_step = step + 1;
    run_kernel(gates_.device(), &Backend::recurrent_forward, args);
    hidden = outputs.select(1, time);
  }
  fill_previous_hidden(outputs);
}

void RecurrentLayer::run_backward(const OutputGrads& grads) {
  const auto copy_or_zero = [&](const at::Tensor& grad) {
    const at::Tensor copy = gates_.new_empty(operands_.initial_hidden.sizes());
    return grad.defined() ? copy.copy_(grad) : copy.zero_();
  };
  at::Tensor hidden_grads = copy_or_zero(grads.final_hidden);
  state_grads_ = copy_or_zero(grads.final_cell);
  product_grads_ = gates_.new_empty({gates_.size(0), gates_.size(2)});
  at::Tensor output_grads = grads.outputs;
  if (!output_grads.defined()) {
    output_grads = gates_.new_zeros({previous_hidden_.size(2)}).expand_as(previous_hidden_);
  } else if (output_grads.stride(2) != 1) {
    output_grads = output_grads.contiguous();
  }
  RecurrentBackwardArgs args{.buffers = get_buffers(),
                             .step = gates_.size(1) - 1,
                             .output_grads = describe_sequences(output_grads),
                             .hidden_grads = hidden_grads.const_data_ptr(),
                             .state_grads = state_grads_.data_ptr(),
                             .product_grads = product_grads_.data_ptr()};
  // Both oneDNN and tensor cores are fastest if both operands are contiguous along the sum.
  const at::Tensor transposed_weight = operands_.hidden_weight.t().contiguous();
  const at::Tensor weight = transposed_weight.t();
  const Backend& kernels = get_kernels(gates_.device());
  DeviceWorkspace workspace(gates_.device());
  kernels.recurrent_backward(workspace, args);
  while (--args.step >= 0) {
    if (kernels.gpu != nullptr) {
      // The host bounds this loop, so it allocates nothing.
      at::mm_out(hidden_grads, product_grads_, weight);
    } else {
      hidden_grads = apply_linear(product_grads_, transposed_weight);
      args.hidden_grads = hidden_grads.const_data_ptr();
    }
    kernels.recurrent_backward(workspace, args);
  }
  previous_cells_.reset();
}

ExampleGrads RecurrentLayer::split_weight_grad(Weight weight, ExampleAxis axis) {
  axis.dim = 0;
  const auto split_rows = [&](const at::Tensor& rows) {
    return axis.split_by_example(rows).flatten(1, 2);
  };
  if (weight == Weight::kInput) {
    return ExampleGrads::outer_products(split_rows(gates_), split_rows(operands_.input),
                                        operands_.input_weight.sizes());
  }
  if (weight == Weight::kHidden) {
    return ExampleGrads::outer_products(split_rows(hidden_gates_), split_rows(previous_hidden_),
                                        operands_.hidden_weight.sizes());
  }
  if (weight == Weight::kHiddenBias && is_gru()) {
    return ExampleGrads::dense(split_rows(hidden_gates_).sum(1));
  }
  if (!gate_sums_.defined()) {
    gate_sums_ = gates_.sum(1);
  }
  return ExampleGrads::dense(axis.split_by_example(gate_sums_).sum(1));
}

at::Tensor RecurrentLayer::compute_input_grad() const {
  return multiply_sequences(gates_, operands_.input_weight.t());
}

at::Tensor RecurrentLayer::compute_initial_hidden_grad() const {
  const at::Tensor grad = apply_linear(product_grads_, operands_.hidden_weight.t());
  return is_gru() ? grad + state_grads_ : grad;
}

RecurrentBuffers RecurrentLayer::get_buffers() const {
  const at::Tensor& previous_states = is_lstm() ? previous_cells_ : previous_hidden_;
  return {.cell_type = operands_.cell_type,
          .is_double = gates_.scalar_type() == at::kDouble,
          .is_reversed = operands_.is_reversed,
          .sequence_count = gates_.size(0),
          .step_count = gates_.size(1),
          .hidden_size = operands_.hidden_weight.size(1),
          .gates = gates_.data_ptr(),
          .hidden_gates = hidden_gates_.data_ptr(),
          .previous_states = previous_states.data_ptr()};
}

at::Tensor RecurrentLayer::allocate_sequences() const {
  const at::Tensor& input = operands_.input;
  return allocate_uninitialized({input.size(0), input.size(1), operands_.hidden_weight.size(1)},
                                input.options());
}

void RecurrentLayer::fill_previous_hidden(const at::Tensor& outputs) {
  const bool is_reversed = operands_.is_reversed;
  const int64_t length = outputs.size(1) - 1;
  previous_hidden_.select(1, is_reversed ? length : 0).copy_(operands_.initial_hidden);
  previous_hidden_.narrow(1, is_reversed ? 0 : 1, length)
      .copy_(outputs.narrow(1, is_reversed ? 1 : 0, length));
}

// Allocates the states, and returns arguments for all steps that writes no outputs.
RecurrentForwardArgs RecurrentLayer::prepare_forward_args() {
  states_ = (is_lstm() ? operands_.initial_cell : operands_.initial_hidden)
                .clone(at::MemoryFormat::Contiguous);
  if (is_lstm()) {
    previous_cells_ = allocate_sequences();
  }
  return {.buffers = get_buffers(),
          .first_step = 0,
          .end_step = gates_.size(1),
          .input_bias = operands_.input_bias.const_data_ptr(),
          .hidden_bias = operands_.hidden_bias.const_data_ptr(),
          .states = states_.data_ptr()};
}

}  // namespace torchlot::clipping
