// The elementwise arithmetic of recurrent cells, shared by all backends. The caller computes the
// matrix products. Every array holds double if `is_double`, and otherwise float.
#pragma once

#include <cmath>

#include "csrc/elementary.h"

namespace torchlot {

// The values are those of cudnnRNNMode_t.
enum class CellType : uint8_t { kRelu, kTanh, kLstm, kGru };

// An LSTM's gates are input, forget, candidate and output. A GRU's are reset, update and candidate.
constexpr int64_t count_gates(CellType type) {
  if (type == CellType::kLstm) {
    return 4;
  }
  return type == CellType::kGru ? 3 : 1;
}

// [sequence_count, step_count, hidden_size], contiguous in the last dimension.
struct StridedSequences {
  void* data;
  int64_t sequence_stride;
  int64_t time_stride;

  template <typename Real>
  [[nodiscard]] TORCHLOT_HOST_DEVICE Real* get_row(int64_t sequence, int64_t time) const {
    return static_cast<Real*>(data) + (sequence * sequence_stride) + (time * time_stride);
  }
};

// The buffers of one direction of one layer, all contiguous.
struct RecurrentBuffers {
  CellType cell_type;
  bool is_double;
  bool is_reversed;
  int64_t sequence_count;
  int64_t step_count;
  int64_t hidden_size;
  // [sequence_count, step_count, gates, hidden_size]. It first holds the matrix products. The
  // forward kernel replaces them by the activations, and the backward kernel by their gradients.
  void* gates;
  // The same for the hidden state's products in a GRU. Other cells sum both products in `gates`.
  void* hidden_gates;
  // [sequence_count, step_count, hidden_size]. Before each step: an LSTM's cell state, which the
  // forward kernel writes, or a GRU's hidden state.
  void* previous_states;

  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_time(int64_t step) const {
    return is_reversed ? step_count - 1 - step : step;
  }
};

// Runs the steps in [first_step, end_step).
struct RecurrentForwardArgs {
  RecurrentBuffers buffers;
  int64_t first_step;
  int64_t end_step;
  const void* input_bias;  // [gates, hidden_size]
  const void* hidden_bias;
  // [sequence_count, hidden_size], updated in place: an LSTM's cell state or a GRU's hidden state.
  void* states;
  StridedSequences outputs;  // not written if `data` is null
};

// Backpropagates through one step.
struct RecurrentBackwardArgs {
  RecurrentBuffers buffers;
  int64_t step;
  StridedSequences output_grads;
  // [sequence_count, hidden_size]: the hidden state's gradient through the next step's product.
  const void* hidden_grads;
  // Likewise, and updated in place: the gradient of an LSTM's cell state, or that of a GRU's hidden
  // state through the next step's interpolation.
  void* state_grads;
  // The result, [sequence_count, gates, hidden_size]: the gradient of the hidden state's product.
  void* product_grads;
};

template <typename Real>
TORCHLOT_HOST_DEVICE Real compute_sigmoid(Real x) {
  const Real decay = compute_exp(-std::abs(x));
  return (x < 0 ? decay : 1) / (1 + decay);
}

template <typename Real>
TORCHLOT_HOST_DEVICE Real compute_tanh(Real x) {
  constexpr auto kSeries = make_exp_series<Real>();
  const Real power = -2 * std::abs(x);
  // Near zero, e^power - 1 cancels, so it is summed from the series without its constant term.
  const Real expm1 = power > Real{-11} / 32
                         ? power * evaluate_polynomial<Real, kSeries.size(), 1>(kSeries, power)
                         : compute_exp(power) - 1;
  return std::copysign(expm1 / (2 + expm1), x);
}

// One sequence at one step. Each method processes one hidden unit, and loads before it stores.
template <CellType type, typename Real>
class RecurrentCell {
 public:
  TORCHLOT_HOST_DEVICE RecurrentCell(const RecurrentBuffers& buffers, int64_t sequence,
                                     int64_t step)
      : sequence_(sequence), time_(buffers.get_time(step)), size_(buffers.hidden_size) {
    const int64_t offset = ((sequence * buffers.step_count) + time_) * size_;
    gates_ = static_cast<Real*>(buffers.gates) + (offset * kGateCount);
    hidden_gates_ = static_cast<Real*>(buffers.hidden_gates) + (offset * kGateCount);
    previous_states_ = static_cast<Real*>(buffers.previous_states) + offset;
  }

  template <bool writes_output>
  TORCHLOT_HOST_DEVICE void run_forward(const RecurrentForwardArgs& args, int64_t unit) const {
    const auto input_part = [&](int64_t gate) {
      const int64_t index = (gate * size_) + unit;
      return gates_[index] + static_cast<const Real*>(args.input_bias)[index];
    };
    const auto hidden_part = [&](int64_t gate) {
      const int64_t index = (gate * size_) + unit;
      const Real bias = static_cast<const Real*>(args.hidden_bias)[index];
      return type == CellType::kGru ? hidden_gates_[index] + bias : bias;
    };
    Real* state = static_cast<Real*>(args.states) + (sequence_ * size_) + unit;
    const Real first = input_part(0) + hidden_part(0);
    [[maybe_unused]] Real hidden = 0;
    if constexpr (type == CellType::kLstm) {
      const Real input = compute_sigmoid(first);
      const Real forget = compute_sigmoid(input_part(1) + hidden_part(1));
      const Real candidate = compute_tanh(input_part(2) + hidden_part(2));
      const Real output = compute_sigmoid(input_part(3) + hidden_part(3));
      const Real previous = *state;
      const Real cell = (forget * previous) + (input * candidate);
      store_gates(gates_, unit, input, forget, candidate, output);
      previous_states_[unit] = previous;
      *state = cell;
      hidden = output * compute_tanh(cell);
    } else if constexpr (type == CellType::kGru) {
      const Real reset = compute_sigmoid(first);
      const Real update = compute_sigmoid(input_part(1) + hidden_part(1));
      const Real hidden_candidate = hidden_part(2);
      const Real candidate = compute_tanh(input_part(2) + (reset * hidden_candidate));
      hidden = candidate + (update * (*state - candidate));
      store_gates(gates_, unit, reset, update, candidate);
      hidden_gates_[(2 * size_) + unit] = hidden_candidate;
      *state = hidden;
    } else if constexpr (type == CellType::kTanh) {
      hidden = gates_[unit] = compute_tanh(first);
    } else {
      hidden = gates_[unit] = first < 0 ? 0 : first;
    }
    if constexpr (writes_output) {
      args.outputs.get_row<Real>(sequence_, time_)[unit] = hidden;
    }
  }

  TORCHLOT_HOST_DEVICE void run_backward(const RecurrentBackwardArgs& args, int64_t unit) const {
    const int64_t index = (sequence_ * size_) + unit;
    Real* state_grad = static_cast<Real*>(args.state_grads) + index;
    Real* product_grads = static_cast<Real*>(args.product_grads) + (sequence_ * size_ * kGateCount);
    const Real hidden_grad = static_cast<const Real*>(args.hidden_grads)[index] +
                             args.output_grads.get_row<Real>(sequence_, time_)[unit];
    if constexpr (type == CellType::kLstm) {
      const Real input = gates_[unit];
      const Real forget = gates_[size_ + unit];
      const Real candidate = gates_[(2 * size_) + unit];
      const Real output = gates_[(3 * size_) + unit];
      const Real previous = previous_states_[unit];
      const Real cell_tanh = compute_tanh((forget * previous) + (input * candidate));
      const Real cell_grad = *state_grad + (hidden_grad * output * (1 - (cell_tanh * cell_tanh)));
      const Real input_grad = cell_grad * candidate * input * (1 - input);
      const Real forget_grad = cell_grad * previous * forget * (1 - forget);
      const Real candidate_grad = cell_grad * input * (1 - (candidate * candidate));
      const Real output_grad = hidden_grad * cell_tanh * output * (1 - output);
      store_gates(gates_, unit, input_grad, forget_grad, candidate_grad, output_grad);
      store_gates(product_grads, unit, input_grad, forget_grad, candidate_grad, output_grad);
      *state_grad = cell_grad * forget;
    } else if constexpr (type == CellType::kGru) {
      const Real reset = gates_[unit];
      const Real update = gates_[size_ + unit];
      const Real candidate = gates_[(2 * size_) + unit];
      const Real hidden_candidate = hidden_gates_[(2 * size_) + unit];
      const Real grad = hidden_grad + *state_grad;
      const Real candidate_grad = grad * (1 - update) * (1 - (candidate * candidate));
      const Real reset_grad = candidate_grad * hidden_candidate * reset * (1 - reset);
      const Real update_grad = grad * (previous_states_[unit] - candidate) * update * (1 - update);
      store_gates(gates_, unit, reset_grad, update_grad, candidate_grad);
      store_gates(hidden_gates_, unit, reset_grad, update_grad, candidate_grad * reset);
      store_gates(product_grads, unit, reset_grad, update_grad, candidate_grad * reset);
      *state_grad = grad * update;
    } else if constexpr (type == CellType::kTanh) {
      const Real hidden = gates_[unit];
      product_grads[unit] = gates_[unit] = hidden_grad * (1 - (hidden * hidden));
    } else {
      product_grads[unit] = gates_[unit] = gates_[unit] <= 0 ? 0 : hidden_grad;
    }
  }

 private:
  static constexpr int64_t kGateCount = count_gates(type);

  template <typename... Values>
  TORCHLOT_HOST_DEVICE void store_gates(Real* gates, int64_t unit, Values... values) const {
    int64_t gate = 0;
    ((gates[(gate++ * size_) + unit] = values), ...);
  }

  int64_t sequence_;
  int64_t time_;
  int64_t size_;
  Real* gates_;
  Real* hidden_gates_;
  Real* previous_states_;
};

// Calls `body.operator()<Cell>()` with the RecurrentCell that `buffers` describes.
template <typename Body>
void dispatch_cell(const RecurrentBuffers& buffers, const Body& body) {
  const auto dispatch_real = [&]<CellType type> {
    if (buffers.is_double) {
      body.template operator()<RecurrentCell<type, double>>();
    } else {
      body.template operator()<RecurrentCell<type, float>>();
    }
  };
  switch (buffers.cell_type) {
    case CellType::kRelu:
      return dispatch_real.template operator()<CellType::kRelu>();
    case CellType::kTanh:
      return dispatch_real.template operator()<CellType::kTanh>();
    case CellType::kLstm:
      return dispatch_real.template operator()<CellType::kLstm>();
    case CellType::kGru:
      return dispatch_real.template operator()<CellType::kGru>();
  }
}

}  // namespace torchlot
