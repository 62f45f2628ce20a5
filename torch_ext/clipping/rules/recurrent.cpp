// Operators that run whole recurrent layers: all layers and directions of an nn.RNNBase on cuDNN,
// and one direction of one layer of an nn.LSTM on oneDNN. The inputs of both are the sequence, the
// weights of each layer and direction, and the two initial states. The outputs are the last
// layer's hidden states and the two final states.
#include <ATen/TensorSubclassLikeUtils.h>

#include <memory>
#include <ranges>

#include "torch_ext/backend.h"
#include "torch_ext/clipping/rule.h"
#include "torch_ext/clipping/rules/recurrent_layer.h"

namespace torchlot::clipping {
namespace {

enum RecurrentOutput : uint8_t { kOutputSequence, kFinalHidden, kFinalCell };

constexpr size_t kInputSequence = 0;

size_t get_initial_hidden_index(const Node& node) { return node.num_outputs() - 2; }

bool is_recurrent_weight(const Node& node, size_t input) {
  return input != kInputSequence && input < get_initial_hidden_index(node);
}

// What either operator saved. The layouts are the operator's own.
struct RecurrentCall {
  CellType cell_type;
  int64_t layer_count = 1;
  int64_t direction_count = 1;
  size_t weights_per_direction;  // among the node's inputs
  bool has_biases;
  bool is_batch_first = false;
  bool is_reversed = false;
  at::Tensor input;
  at::Tensor output;
  at::Tensor initial_hidden;
  at::Tensor initial_cell;
  std::vector<at::Tensor> weights;
};

// Gives float32 matrix products on a GPU the precision of cuDNN's recurrent layers for `type`. That
// is TF32 by default, and TF32 represents half-precision operands exactly.
class CudnnPrecisionGuard {
 public:
  CudnnPrecisionGuard(c10::Device device, at::ScalarType type) {
    if (type == at::kDouble || get_kernels(device).gpu == nullptr) {
      return;
    }
    if (type == at::kFloat && !at::globalContext().allowTF32CuDNN(at::Float32Op::RNN)) {
      no_tf32_.emplace();
    } else if (get_precision() != at::Float32Precision::TF32) {
      // torch has no thread-local way to enable TF32.
      previous_precision_ = get_precision();
      set_precision(at::Float32Precision::TF32);
    }
  }

  CudnnPrecisionGuard(const CudnnPrecisionGuard&) = delete;
  CudnnPrecisionGuard& operator=(const CudnnPrecisionGuard&) = delete;

  ~CudnnPrecisionGuard() {
    if (previous_precision_) {
      // If the setting was inherited from the backend's, it must remain so.
      set_precision(at::Float32Precision::NONE);
      if (get_precision() != *previous_precision_) {
        set_precision(*previous_precision_);
      }
    }
  }

 private:
  static at::Float32Precision get_precision() {
    return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  }
  static void set_precision(at::Float32Precision precision) {
    at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL,
                                            precision);
  }

  std::optional<at::NoTF32Guard> no_tf32_;
  std::optional<at::Float32Precision> previous_precision_;
};

// The operator's backward pass, for the gradient of one output.
class RecurrentStack {
 public:
  RecurrentStack(RecurrentCall call, size_t output, const at::Tensor& output_grad)
      : call_(std::move(call)) {
    const CudnnPrecisionGuard precision(call_.input.device(), call_.input.scalar_type());
    compute_gates();
    run_backward(output, widen_tensor(output_grad));
  }

  [[nodiscard]] ExampleGrads split_weight_grad(const BatchedOpEdge& op) {
    const size_t index = op.input_index - 1;
    const auto weight = static_cast<RecurrentLayer::Weight>(index % call_.weights_per_direction);
    return layers_[index / call_.weights_per_direction]
        .split_weight_grad(weight, op.axis)
        .reshape(op.input_shape);
  }

  // Of the input sequence or an initial state.
  [[nodiscard]] at::Tensor compute_input_grad(const Node& node, size_t input) const {
    const CudnnPrecisionGuard precision(call_.input.device(), call_.input.scalar_type());
    if (input == kInputSequence) {
      return swap_if_time_major(sum_input_grads(0));
    }
    std::vector<at::Tensor> grads;
    grads.reserve(layers_.size());
    for (const RecurrentLayer& layer : layers_) {
      grads.push_back(input == get_initial_hidden_index(node) ? layer.compute_initial_hidden_grad()
                                                              : layer.get_initial_cell_grad());
    }
    return at::stack(grads).view(call_.initial_hidden.sizes());
  }

 private:
  [[nodiscard]] int64_t get_hidden_size() const { return call_.initial_hidden.size(-1); }

  [[nodiscard]] at::Tensor swap_if_time_major(const at::Tensor& sequences) const {
    return call_.is_batch_first ? sequences : sequences.transpose(0, 1);
  }

  [[nodiscard]] at::Tensor select_direction(const at::Tensor& sequences, int64_t direction) const {
    return sequences.narrow(2, direction * get_hidden_size(), get_hidden_size());
  }

  // `index` counts the directions of all layers.
  [[nodiscard]] at::Tensor select_state(const at::Tensor& states, int64_t index) const {
    return states.reshape({-1, states.size(-2), get_hidden_size()}).select(0, index);
  }

  [[nodiscard]] RecurrentLayer::Operands get_operands(int64_t index,
                                                      const at::Tensor& input) const {
    const int64_t row_count = count_gates(call_.cell_type) * get_hidden_size();
    // Autocast passes every weight as a column.
    const auto get_weight = [&](size_t offset) {
      return widen_tensor(call_.weights[(index * call_.weights_per_direction) + offset])
          .reshape({row_count, -1});
    };
    const auto get_bias = [&](size_t offset) {
      return call_.has_biases ? get_weight(offset).flatten().contiguous()
                              : input.new_zeros({row_count});
    };
    const bool is_lstm = call_.cell_type == CellType::kLstm;
    return {.cell_type = call_.cell_type,
            .is_reversed = call_.is_reversed || index % call_.direction_count == 1,
            .input = input,
            .input_weight = get_weight(0),
            .hidden_weight = get_weight(1),
            .input_bias = get_bias(2),
            .hidden_bias = get_bias(3),
            .initial_hidden = widen_tensor(select_state(call_.initial_hidden, index)),
            .initial_cell =
                is_lstm ? widen_tensor(select_state(call_.initial_cell, index)) : at::Tensor()};
  }

  void compute_gates() {
    at::Tensor input = widen_tensor(swap_if_time_major(call_.input).contiguous());
    const at::Tensor saved_outputs = swap_if_time_major(call_.output);
    for (int64_t depth = 0; depth < call_.layer_count; ++depth) {
      // The operator saves only the last layer's outputs.
      const bool is_last = depth + 1 == call_.layer_count;
      const at::Tensor outputs = is_last ? saved_outputs : input.new_empty(saved_outputs.sizes());
      for (int64_t direction = 0; direction < call_.direction_count; ++direction) {
        RecurrentLayer& layer = layers_.emplace_back(get_operands(std::ssize(layers_), input));
        if (is_last) {
          layer.compute_gates_from(select_direction(outputs, direction));
        } else {
          layer.run_forward(select_direction(outputs, direction));
        }
      }
      input = outputs;
    }
  }

  void run_backward(size_t output, const at::Tensor& grad) {
    at::Tensor sequence_grad = output == kOutputSequence ? swap_if_time_major(grad) : at::Tensor();
    for (int64_t depth = call_.layer_count - 1; depth >= 0; --depth) {
      for (int64_t direction = 0; direction < call_.direction_count; ++direction) {
        const int64_t index = (depth * call_.direction_count) + direction;
        const at::Tensor none;
        layers_[index].run_backward(
            {.outputs = sequence_grad.defined() ? select_direction(sequence_grad, direction) : none,
             .final_hidden = output == kFinalHidden ? select_state(grad, index) : none,
             .final_cell = output == kFinalCell ? select_state(grad, index) : none});
      }
      if (depth > 0) {
        sequence_grad = sum_input_grads(depth);
      }
    }
  }

  [[nodiscard]] at::Tensor sum_input_grads(int64_t depth) const {
    const int64_t first = depth * call_.direction_count;
    const at::Tensor grad = layers_[first].compute_input_grad();
    return call_.direction_count == 1 ? grad : grad.add_(layers_[first + 1].compute_input_grad());
  }

  RecurrentCall call_;
  std::vector<RecurrentLayer> layers_;  // one for each direction of each layer
};

ExampleMapping propagate_recurrent(const BatchedOpEdge& op, bool is_batch_first) {
  // In a state or a time-major sequence, the batch dimension is the last but one.
  const auto get_batch_dim = [&](bool is_sequence, int64_t rank) {
    return is_sequence && is_batch_first ? 0 : rank - 2;
  };
  if (op.axis.dim != get_batch_dim(op.output_index == kOutputSequence, op.output_rank())) {
    return kUnknownMapping;
  }
  return is_recurrent_weight(*op.node, op.input_index)
             ? kSharedMapping
             : op.map_to_input_dim(
                   get_batch_dim(op.input_index == kInputSequence, op.input_rank()));
}

PreparedGrads prepare_recurrent(const OpEdge& op, RecurrentCall call,
                                const at::Tensor& output_grad) {
  const auto stack =
      std::make_shared<RecurrentStack>(std::move(call), op.output_index, output_grad);
  PreparedGrads prepared{.compute_example_grads = [stack](const BatchedOpEdge& op) {
    return stack->split_weight_grad(op);
  }};
  const Node* node = op.node;
  const bool needs_weight_grads =
      std::ranges::any_of(std::views::iota(size_t{1}, get_initial_hidden_index(*node)),
                          [&](size_t input) { return node->task_should_compute_output(input); });
  // In half precision, upstream layers must get the gradient that they would in a batch of one,
  // including any overflow. So the operator's own backward function computes it.
  if (output_grad.scalar_type() == widen_type(output_grad.scalar_type()) && !needs_weight_grads) {
    prepared.input_grads = [stack, node](size_t input) {
      return stack->compute_input_grad(*node, input);
    };
  }
  return prepared;
}

PreparedGrads prepare_onednn_lstm(const OpEdge& op, const at::Tensor& output_grad) {
  auto& node = op.as<nodes::MkldnnRnnLayerBackward0>();
  return prepare_recurrent(
      op,
      {.cell_type = CellType::kLstm,
       .weights_per_direction = 4,
       .has_biases = node.has_biases,
       .is_reversed = node.reverse,
       .input = op.unpack_saved(node.input_),
       .output = op.unpack_saved(node.result0_),
       .initial_hidden = op.unpack_saved(node.hx__),
       .initial_cell = op.unpack_saved(node.cx__),
       .weights = {op.unpack_saved(node.weight0_), op.unpack_saved(node.weight1_),
                   op.unpack_saved(node.weight2_), op.unpack_saved(node.weight3_)}},
      output_grad);
}

ExampleMapping propagate_cudnn_rnn(const BatchedOpEdge& op) {
  const auto& node = op.as<nodes::CudnnRnnBackward0>();
  if (!node.batch_sizes.empty()) {
    return kUnknownMapping;  // packed sequences have no batch dimension
  }
  // RecurrentLayer has no projection, and cuDNN does not expose its dropout masks.
  const bool has_dropout = node.train && node.dropout > 0 && node.num_layers > 1;
  if (is_recurrent_weight(node, op.input_index) && (has_dropout || node.proj_size != 0)) {
    return kUnknownMapping;
  }
  return propagate_recurrent(op, node.batch_first);
}

PreparedGrads prepare_cudnn_rnn(const OpEdge& op, const at::Tensor& output_grad) {
  auto& node = op.as<nodes::CudnnRnnBackward0>();
  RecurrentCall call{.cell_type = static_cast<CellType>(node.mode),
                     .layer_count = node.num_layers,
                     .direction_count = node.bidirectional ? 2 : 1,
                     .weights_per_direction = static_cast<size_t>(node.weight_stride0),
                     .has_biases = node.weight_stride0 == 4,
                     .is_batch_first = node.batch_first,
                     .input = op.unpack_saved(node.input_),
                     .output = op.unpack_saved(node.result0_),
                     .initial_hidden = op.unpack_saved(node.hx_),
                     .initial_cell = op.unpack_saved(node.cx_)};
  for (torch::autograd::SavedVariable& weight : node.weight_) {
    call.weights.push_back(op.unpack_saved(weight));
  }
  PreparedGrads prepared = prepare_recurrent(op, std::move(call), output_grad);
  // Without any output gradient, cuDNN's backward function returns a list of undefined tensors,
  // which __torch_dispatch__ cannot pass back. The independence test uses that protocol.
  if (at::isTensorSubclassLike(output_grad)) {
    prepared.input_grads = nullptr;
  }
  return prepared;
}

const RuleRegistration kOnednnLstm({"MkldnnRnnLayerBackward0"},
                                   {.propagate_batch_axis =
                                        [](const BatchedOpEdge& op) {
                                          return propagate_recurrent(op, /*is_batch_first=*/false);
                                        },
                                    .prepare_grads = prepare_onednn_lstm});
const RuleRegistration kCudnnRnn({"CudnnRnnBackward0"},
                                 {.propagate_batch_axis = propagate_cudnn_rnn,
                                  .prepare_grads = prepare_cudnn_rnn});

}  // namespace
}  // namespace torchlot::clipping
