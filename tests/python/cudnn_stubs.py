"""CPU implementations of the recurrent operators that torch has only for a GPU."""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch import _VF

# In the order of cudnnRNNMode_t.
MODES = ["rnn_relu", "rnn_tanh", "lstm", "gru"]


def compute_vjp(function, inputs, output_grads):
    """Runs autograd from inside a kernel. An output whose gradient is None is skipped."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(autograd, False):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        pairs = zip(function(*inputs), output_grads, strict=False)
        outputs, grads = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        return torch.autograd.grad(outputs, inputs, grads, materialize_grads=True)


def run_native_layers(settings, input, hidden, cell, *weights):
    mode, _, _, layer_count, batch_first, dropout, train, bidirectional, batch_sizes = settings
    dtype = input.dtype
    input, hidden, cell, *weights = (
        tensor.to(torch.promote_types(dtype, torch.float32))
        for tensor in (input, hidden, cell, *weights)
    )
    weights_per_direction = len(weights) // len(hidden)
    if weights[0].shape[1] == 1:  # from autocast
        row_count = {"lstm": 4, "gru": 3}.get(MODES[mode], 1) * hidden.shape[-1]
        weights = [weight.view(row_count, -1).squeeze(1) for weight in weights]
    states = (hidden, cell) if MODES[mode] == "lstm" else hidden
    options = weights, weights_per_direction >= 4, layer_count, dropout, train, bidirectional
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # the backward pass needs the same dropout masks
        if batch_sizes:
            outputs = getattr(torch, MODES[mode])(
                input, torch.tensor(batch_sizes), states, *options
            )
        else:
            outputs = getattr(torch, MODES[mode])(input, states, *options, batch_first)
    return [output.to(dtype) for output in outputs]


def run_cudnn_forward(input, weights, _stride, _buffer, hidden, cell, *settings):
    cell = hidden if cell is None else cell
    outputs = run_native_layers(settings[:9], input, hidden, cell, *weights)
    return *outputs, *(input.new_empty(0) for _ in range(5 - len(outputs)))


def run_cudnn_backward(input, weights, _stride, _buffer, hidden, cell, _output, *rest):
    output_grads, settings = rest[:3], rest[3:12]
    if all(grad is None for grad in output_grads):
        return None, None, None, []  # cuDNN returns undefined tensors, which Python cannot
    inputs = input, hidden, hidden if cell is None else cell, *weights
    grads = compute_vjp(partial(run_native_layers, settings), inputs, output_grads)
    return *grads[:3], list(grads[3:])


def dispatch_to_cudnn(name, input, *args):
    """What `torch.lstm` and the like do on a GPU, including their autocast rule."""
    if not torch.backends.cudnn.enabled:
        return getattr(torch, name)(input, *args)
    is_packed = torch.is_tensor(args[0]) and args[0].dtype == torch.int64
    batch_sizes, *args = (args[0].tolist(), *args[1:], False) if is_packed else ([], *args)
    states, weights, _, layer_count, dropout, train, bidirectional, batch_first = args
    states = [state.contiguous() for state in (states if name == "lstm" else [states])]
    if torch.is_autocast_enabled("cpu"):
        input, *states = (tensor.half() for tensor in (input, *states))
        weights = [input.new_empty(w.numel(), 1).copy_(w.view(-1, 1)) for w in weights]
    hidden, cell = (*states, None)[:2]
    hidden_size = states[-1].shape[-1]
    projection_size = hidden.shape[-1] if hidden.shape[-1] != hidden_size else 0
    with torch.autocast("cpu", enabled=False):
        outputs = torch._cudnn_rnn(
            *(input, weights, len(weights) // len(hidden), None, hidden, cell, MODES.index(name)),
            *(hidden_size, projection_size, layer_count, batch_first, dropout, train),
            *(bidirectional, batch_sizes, None),
        )
    return outputs[: 1 + len(states)]


@contextlib.contextmanager
def use_cudnn(is_stub, allow_tf32=False):
    """With `is_stub`, nn.LSTM, nn.GRU and nn.RNN record cuDNN's autograd node on the CPU."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32))
        if is_stub:
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("_cudnn_rnn", run_cudnn_forward, "CPU")
            library.impl("_cudnn_rnn_backward", run_cudnn_backward, "CPU")
            for name in MODES:
                stack.enter_context(mock.patch.object(_VF, name, partial(dispatch_to_cudnn, name)))
        yield


def run_lstm_cell(gates, cell):
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def run_gru_cell(input_gates, hidden_gates, hidden):
    input_parts, hidden_parts = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, update = ((input_parts[i] + hidden_parts[i]).sigmoid() for i in (0, 1))
    return (torch.lerp((input_parts[2] + reset * hidden_parts[2]).tanh(), hidden, update),)


@contextlib.contextmanager
def stub_fused_cells():
    """Registers the single-step operators. Their workspaces hold their inputs."""

    def run_lstm_forward(input_gates, hidden_gates, cell, input_bias, hidden_bias):
        gates = input_gates + hidden_gates + input_bias + hidden_bias
        return *run_lstm_cell(gates, cell), gates

    def run_lstm_backward(hidden_grad, cell_grad, cell, _, gates, has_bias):
        grads = compute_vjp(run_lstm_cell, (gates, cell), (hidden_grad, cell_grad))
        return *grads, grads[0].sum(0) if has_bias else None

    def run_gru_forward(input_gates, hidden_gates, hidden, input_bias, hidden_bias):
        inputs = input_gates + input_bias, hidden_gates + hidden_bias, hidden
        return *run_gru_cell(*inputs), torch.cat(inputs, 1)

    def run_gru_backward(grad, workspace, has_bias):
        grads = compute_vjp(run_gru_cell, workspace.split(3 * grad.shape[1], 1), [grad])
        return *grads, *(each.sum(0) if has_bias else None for each in grads[:2])

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_thnn_fused_lstm_cell", run_lstm_forward, "CPU")
        library.impl("_thnn_fused_lstm_cell_backward_impl", run_lstm_backward, "CPU")
        library.impl("_thnn_fused_gru_cell", run_gru_forward, "CPU")
        library.impl("_thnn_fused_gru_cell_backward", run_gru_backward, "CPU")
        yield
