#include "torch_ext/clipping/backward.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <tuple>

#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

using torch::autograd::variable_list;

class GradientCaptureHook : public torch::autograd::FunctionPreHook {
 public:
  GradientCaptureHook(size_t output_index, std::function<void(const at::Tensor&)> on_gradient)
      : output_index_(output_index), on_gradient_(std::move(on_gradient)) {}

  variable_list operator()(const variable_list& grads) override {
    if (grads[output_index_].defined()) {
      on_gradient_(grads[output_index_]);
    }
    return grads;
  }

 private:
  size_t output_index_;
  std::function<void(const at::Tensor&)> on_gradient_;
};

// This hook and AddInputGradsHook together bypass a node's backward function for one output.
class DropGradientHook : public torch::autograd::FunctionPreHook {
 public:
  explicit DropGradientHook(size_t output_index) : output_index_(output_index) {}

  variable_list operator()(const variable_list& grads) override {
    variable_list remaining_grads = grads;
    remaining_grads[output_index_].reset();
    return remaining_grads;
  }

 private:
  size_t output_index_;
};

class AddInputGradsHook : public torch::autograd::FunctionPostHook {
 public:
  AddInputGradsHook(const Node& node, InputGrads input_grads)
      : node_(node), input_grads_(std::move(input_grads)) {}

  variable_list operator()(const variable_list& grads, const variable_list& /*outputs*/) override {
    // Release the captured tensors as early as the node would release its own.
    const InputGrads input_grads = std::exchange(input_grads_, {});
    variable_list sums = grads;
    for (size_t input_index = 0; input_index < sums.size(); ++input_index) {
      if (node_.task_should_compute_output(input_index)) {
        const at::Tensor grad = input_grads(input_index);
        sums[input_index] = sums[input_index].defined() ? sums[input_index] + grad : grad;
      }
    }
    return sums;
  }

 private:
  const Node& node_;
  InputGrads input_grads_;
};

c10::Stream get_current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void wait_for_stream(c10::Stream producer, c10::Stream consumer) {
  c10::Event event(producer.device_type());
  event.record(producer);
  event.block(consumer);
}

// A node runs on the stream of its forward pass. Capture hooks on two concurrent streams would race
// on the accumulated norms.
void run_on_stream(c10::Stream stream, const std::function<void()>& body) {
  const c10::Stream node_stream = get_current_stream(stream.device());
  if (node_stream == stream) {
    body();
    return;
  }
  wait_for_stream(node_stream, stream);
  const c10::StreamGuard guard(stream);
  body();
  wait_for_stream(stream, node_stream);
}

template <typename Hook, typename Hooks>
void remove_hooks(Hooks& hooks) {
  std::erase_if(hooks,
                [](const auto& hook) { return dynamic_cast<const Hook*>(hook.get()) != nullptr; });
}

void add_capture_hook(const Edge& output, std::function<void(const at::Tensor&)> on_gradient) {
  output.function->add_tensor_pre_hook(
      std::make_unique<GradientCaptureHook>(output.input_nr, std::move(on_gradient)));
}

void override_backward(const Edge& output, InputGrads input_grads) {
  Node& node = *output.function;
  node.add_pre_hook(std::make_unique<DropGradientHook>(output.input_nr));
  node.add_post_hook(std::make_unique<AddInputGradsHook>(node, std::move(input_grads)));
}

void remove_clipping_hooks(const Edge& output) {
  remove_hooks<GradientCaptureHook>(output.function->tensor_pre_hooks());
  remove_hooks<DropGradientHook>(output.function->pre_hooks());
  remove_hooks<AddInputGradsHook>(output.function->post_hooks());
}

}  // namespace

std::vector<at::Tensor> run_backward(const std::vector<Edge>& roots,
                                     const std::vector<at::Tensor>& grads,
                                     const std::vector<Edge>& targets, bool retain_graph) {
  // With no targets, the engine would run the entire graph.
  if (roots.empty() || targets.empty()) {
    return std::vector<at::Tensor>(targets.size());
  }
  return torch::autograd::Engine::get_default_engine().execute(roots, variable_list(grads),
                                                               retain_graph, /*create_graph=*/false,
                                                               /*accumulate_grad=*/false, targets);
}

BackwardPass BackwardPass::with_retained_graph() const {
  BackwardPass pass = *this;
  pass.retain_graph = true;
  return pass;
}

std::vector<at::Tensor> BackwardPass::run(std::vector<Edge> targets,
                                          const at::Tensor& loss_weights) const {
  const size_t target_count = targets.size();
  targets.insert(targets.end(), custom_function_inputs.begin(), custom_function_inputs.end());
  at::Tensor loss_grads = loss_weights.defined() ? (loss_weights * scale).to(losses.options())
                                                 : at::full_like(losses, scale);
  if (is_included) {
    loss_grads = loss_grads * *is_included;
  }
  std::vector<at::Tensor> grads = run_backward({torch::autograd::impl::gradient_edge(losses)},
                                               {loss_grads}, targets, retain_graph);
  grads.resize(target_count);
  return grads;
}

void BackwardPass::run_with_hooks(
    const std::vector<Edge>& outputs, std::vector<Edge> targets,
    const std::function<InputGrads(size_t, const at::Tensor&)>& on_gradient,
    const at::Tensor& loss_weights) const {
  const Edge root = torch::autograd::impl::gradient_edge(losses);
  const auto hook_guard = c10::make_scope_exit([&] {
    remove_clipping_hooks(root);
    std::ranges::for_each(outputs, remove_clipping_hooks);
  });
  // A custom function can run a nested backward pass through the same nodes. Only its return value
  // matters, so capture gradients only in the graph task that starts at the losses.
  std::optional<int> outer_task_id;
  add_capture_hook(root, [&](const at::Tensor&) {
    outer_task_id = outer_task_id.value_or(torch::autograd::get_current_graph_task_id());
  });
  const c10::Stream stream = get_current_stream(losses.device());
  for (size_t i = 0; i < outputs.size(); ++i) {
    add_capture_hook(outputs[i], [&, i](const at::Tensor& grad) {
      if (torch::autograd::get_current_graph_task_id() != outer_task_id) {
        return;
      }
      InputGrads input_grads;
      run_on_stream(stream, [&] {
        input_grads = on_gradient(
            i, runs_user_code ? materialize_tensor(grad).clone() : materialize_tensor(grad));
      });
      // User code could run the node again, in a nested backward pass. A node on another stream
      // would read memory that the allocator may reuse on this one.
      if (input_grads && !runs_user_code && get_current_stream(stream.device()) == stream) {
        override_backward(outputs[i], std::move(input_grads));
      }
    });
  }
  std::ignore = run(std::move(targets), loss_weights);
}

std::vector<at::Tensor> compute_parameter_grads(const BackwardPass& pass, at::TensorList params) {
  std::vector<Edge> targets;
  for (const at::Tensor& param : params) {
    if (param.requires_grad()) {
      targets.push_back(torch::autograd::impl::gradient_edge(param));
    }
  }
  const variable_list target_grads = pass.run(targets);
  std::vector<at::Tensor> grads;
  for (auto next = target_grads.begin(); const at::Tensor& param : params) {
    grads.push_back(param.requires_grad() ? materialize_tensor(*next++) : at::Tensor());
  }
  return grads;
}

}  // namespace torchlot::clipping
