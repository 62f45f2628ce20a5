"""The fused recurrent operators: oneDNN's LSTM layer, cuDNN's layers, and a GPU's single steps."""

import contextlib
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchlot
from cudnn_stubs import stub_fused_cells, use_cudnn
from reference import (
    Lambda,
    OpRecorder,
    assert_close,
    assert_matches_reference,
    compute_norm,
    compute_reference_sum,
    get_clipping_paths,
    output_loss,
)


def make_encoder_decoder(transform_states=lambda states: states):
    def forward(m, x):
        states, final_states = m.encoder(m.fc(x))
        return m.decoder(transform_states(states), final_states)[0]

    return Lambda(
        forward,
        fc=nn.Linear(4, 5),
        encoder=nn.LSTM(5, 19, batch_first=True, bidirectional=True),
        decoder=nn.LSTM(38, 19, batch_first=True, bidirectional=True),
    )


def register_doubling_hook(states):
    states.register_hook(lambda grad: 2 * grad)
    return states


@pytest.fixture
def cudnn(backend):
    with use_cudnn(is_stub=backend != "cuda"):
        yield


@pytest.mark.parametrize("is_stub", [False, True])
@pytest.mark.parametrize("transform_states", [lambda states: states, register_doubling_hook])
@pytest.mark.parametrize("step_count", [1, 7])
def test_gradients_pass_through_every_input_and_output(is_stub, transform_states, step_count):
    model = make_encoder_decoder(transform_states)
    with use_cudnn(is_stub):
        assert_matches_reference(model, output_loss, [torch.randn(3, step_count, 4)])


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 0.3, 5, 300])
def test_gates_from_nearly_zero_to_saturated(scale):
    def loss_fn(model, data):
        return model(data[0])[0].sum((1, 2))

    model = nn.LSTM(6, 33, bias=False, batch_first=True)
    assert_matches_reference(model, loss_fn, [scale * torch.randn(3, 5, 6)])


def test_a_retained_graph_is_unchanged():
    model, data = make_encoder_decoder(), [torch.randn(3, 4, 4)]
    losses = output_loss(model, data)
    expected = torch.autograd.grad(losses.sum(), list(model.parameters()), retain_graph=True)
    for _ in range(2):
        actual = torchlot.clipped_grad(losses, model.parameters(), 1e9, retain_graph=True)
        assert_close(actual, expected)
    assert_close(torch.autograd.grad(losses.sum(), list(model.parameters())), expected, 0)


CELLS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *args, **kwargs: nn.RNN(*args, nonlinearity="relu", **kwargs),
}
# The indices of the outputs: the sequence, the final hidden state and the final cell state.
ALL_OUTPUTS = (0, 1, 2)


def make_model(cell, outputs=ALL_OUTPUTS, hidden_size=6, **options):
    """A recurrent layer whose input and initial states depend on parameters and on the example."""
    options = {"batch_first": True} | options
    layer = CELLS[cell](5, hidden_size, **options)
    state_count = layer.num_layers * (1 + layer.bidirectional)

    def forward(m, x):
        sequences = m.fc(x)
        states = m.state(x[:, 0]).view(len(x), 2, state_count, -1).permute(1, 2, 0, 3).contiguous()
        output, final = m.layer(
            sequences if options["batch_first"] else sequences.transpose(0, 1),
            states.unbind() if cell == "lstm" else states[0],
        )
        results = [output if options["batch_first"] else output.transpose(0, 1)]
        results += [state.transpose(0, 1) for state in (final if cell == "lstm" else [final])]
        return torch.cat([r.flatten(1) for i, r in enumerate(results) if i in outputs], 1).to(x)

    state = nn.Linear(4, 2 * state_count * hidden_size)
    return Lambda(forward, fc=nn.Linear(4, 5), state=state, layer=layer)


def assert_is_fast_and_exact(model, data, tolerance=2e-5):
    assert_matches_reference(model, output_loss, data, tolerance)
    assert set(get_clipping_paths(model, output_loss, data).values()) == {"fast"}


CONFIGURATIONS = {
    "default": {},
    "time-major": {"batch_first": False},
    "bidirectional": {"bidirectional": True},
    "three layers": {"num_layers": 3},
    "deep, bidirectional and time-major without biases": {
        "num_layers": 2,
        "bidirectional": True,
        "batch_first": False,
        "bias": False,
    },
}


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-11)])
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_cudnn_layers_match_the_reference(cell, configuration, dtype, tolerance):
    model = make_model(cell, **CONFIGURATIONS[configuration]).to(dtype)
    assert_is_fast_and_exact(model, [torch.randn(3, 4, 4, dtype=dtype)], tolerance)


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize(
    ("cell", "output"), [("lstm", 0), ("lstm", 1), ("lstm", 2), ("gru", 0), ("gru", 1), ("tanh", 1)]
)
def test_cudnn_gradient_through_one_output(cell, output):
    model = make_model(cell, [output], num_layers=2, bidirectional=True)
    assert_is_fast_and_exact(model, [torch.randn(3, 5, 4)])


# Equal sizes must not confuse the batch axis. 37 units leave a remainder after the vector loop,
# and 21 sequences of them take several blocks.
@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("sizes", [(2, 1, 1), (4, 4, 4), (21, 2, 37)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_cudnn_sizes(cell, sizes):
    example_count, step_count, hidden_size = sizes
    model = make_model(cell, hidden_size=hidden_size, num_layers=2, bidirectional=True)
    assert_is_fast_and_exact(model, [torch.randn(example_count, step_count, 4)])


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("frozen", ["layer.", "_l0", "_l1", "weight_ih", "bias", "fc.", "state."])
def test_cudnn_with_frozen_parameters(frozen):
    model = make_model("gru", num_layers=2)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_is_fast_and_exact(model, [torch.randn(3, 4, 4)])


def fold_sequences(m, x):
    return m.layer(m.fc(x).view(-1, 2, 5))[0]


def reorder_examples(m, x):
    order = torch.arange(len(x)).roll(1)
    return m.layer(m.fc(x[order]))[0][order.argsort()]


def reuse_layer(m, x):
    return m.layer(m.layer(m.fc(x))[0])[0]


def checkpoint_layer(m, x):
    return checkpoint(m.layer, m.fc(x), use_reentrant=False)[0]


def sum_outputs(m, x):
    return m.layer(m.fc(x))[0].sum((1, 2))  # whose gradient has strides of zero


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize(
    "forward", [fold_sequences, reorder_examples, reuse_layer, checkpoint_layer, sum_outputs]
)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_cudnn_in_other_graphs(cell, forward):
    model = Lambda(forward, fc=nn.Linear(4, 5), layer=CELLS[cell](5, 5, 2, batch_first=True))
    data = [torch.randn(3, 4, 4)]
    assert_matches_reference(model, output_loss, data)
    expected_path = "probe" if forward is reorder_examples else "fast"
    assert set(get_clipping_paths(model, output_loss, data).values()) == {expected_path}


@pytest.mark.usefixtures("cudnn")
def test_a_recurrence_along_the_batch_is_rejected():
    model = Lambda(lambda m, x: m.layer(m.fc(x))[0], fc=nn.Linear(4, 5), layer=nn.GRU(5, 6))
    with pytest.raises(torchlot.PrivacyError, match="CudnnRnnBackward0"):
        torchlot.clipped_grad(output_loss(model, [torch.randn(3, 3, 4)]), model.parameters(), 1.0)


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("cell", CELLS)
def test_a_non_finite_example_does_not_affect_the_others(cell, value):
    model, sequences = make_model(cell, num_layers=2, bidirectional=True), torch.randn(4, 3, 4)
    expected = compute_reference_sum(model, output_loss, [sequences[1:]], 0.5)
    sequences[0, 1, 2] = value
    actual = torchlot.clipped_grad(output_loss(model, [sequences]), model.parameters(), 0.5)
    assert_close(actual, expected)


@pytest.mark.parametrize("use_autocast", [False, True])
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_cudnn_in_float16(cudnn, cell, use_autocast):
    def loss_fn(model, data):
        with torch.autocast(data[0].device.type, torch.float16, enabled=use_autocast):
            return output_loss(model, data).float() / 16

    model, data = make_model(cell, num_layers=2, bidirectional=True), [torch.randn(3, 4, 4)]
    expected = compute_reference_sum(model, lambda *args: output_loss(*args) / 16, data, 0.01)
    if not use_autocast:
        model, data = model.half(), [data[0].half()]
    assert_close(
        torchlot.clipped_grad(loss_fn(model, data), model.parameters(), 0.01), expected, 0.01
    )
    assert set(get_clipping_paths(model, loss_fn, data).values()) == {"fast"}


def pack_sequences(m, x):
    lengths = torch.full((len(x),), x.shape[1], device="cpu")
    return m.layer(pack_padded_sequence(m.fc(x), lengths, batch_first=True))[1][0][-1]


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize(
    ("options", "is_packed"), [({"dropout": 0.5}, False), ({"proj_size": 3}, False), ({}, True)]
)
def test_unsupported_configurations_take_the_slow_path(options, is_packed):
    model = Lambda(
        pack_sequences if is_packed else lambda m, x: m.layer(m.fc(x))[0],
        fc=nn.Linear(4, 5),
        layer=nn.LSTM(5, 6, 2, batch_first=True, **options),
    )
    data, parameters = [torch.randn(3, 4, 4)], list(model.parameters())
    # The reference must use this graph's dropout masks.
    losses = output_loss(model, data)
    grads = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    factors = [min(1, 0.01 / compute_norm(grad)) for grad in grads]
    expected = [sum(map(torch.mul, parts, factors)) for parts in zip(*grads, strict=True)]
    assert_close(torchlot.clipped_grad(losses, parameters, 0.01), expected)
    paths = get_clipping_paths(model, output_loss, data)
    assert {path for name, path in paths.items() if name.startswith("layer")} == {"slow"}
    assert paths["fc.weight"] == ("probe" if is_packed else "fast")


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("has_dispatch_mode", [False, True])
def test_the_backward_pass_of_cudnn_runs_only_under_a_dispatch_mode(has_dispatch_mode):
    model, data = make_model("lstm"), [torch.randn(3, 4, 4)]
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        OpRecorder() if has_dispatch_mode else contextlib.nullcontext(),
    ):
        actual = torchlot.clipped_grad(output_loss(model, data), model.parameters(), 1.0)
    calls = [event for event in profile.events() if event.name == "aten::_cudnn_rnn_backward"]
    assert calls
    # Without an output gradient it returns before it calls any operator.
    innermost = min(calls, key=lambda event: event.cpu_time_total)
    assert bool(innermost.cpu_children) == has_dispatch_mode
    assert_close(actual, compute_reference_sum(model, output_loss, data, 1.0))


@pytest.mark.parametrize("allow_tf32", [False, True])
@pytest.mark.parametrize("matmul_precision", ["none", "ieee", "tf32"])
def test_products_use_tf32_if_cudnn_may(shim, request, matmul_precision, allow_tf32):
    class PrecisionRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.out:
                precisions.append(matmul.fp32_precision)
            return func(*args, **kwargs or {})

    matmul, precisions = torch.backends.cuda.matmul, []
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = matmul_precision
    layer = nn.LSTM(4, 6, batch_first=True)
    with use_cudnn(is_stub=True, allow_tf32=allow_tf32):
        losses = layer(torch.randn(3, 9, 4))[0].sum((1, 2))
        with PrecisionRecorder():
            torchlot.clipped_grad(losses, layer.parameters(), 1.0)
    assert precisions[:8] == ["tf32" if allow_tf32 else matmul_precision] * 8
    assert matmul.fp32_precision == matmul_precision


@pytest.mark.parametrize("cell", CELLS)
def test_the_cudnn_rule_reads_no_value_on_the_host(shim, cell):
    shim.use_meta_as_gpu(True)
    try:
        with torch.device("meta"), use_cudnn(is_stub=True):
            layer = CELLS[cell](4, 6, 2, batch_first=True, bidirectional=True)
            losses = layer(torch.randn(3, 5, 4))[0].sum((1, 2))
            with OpRecorder() as recorder:
                sums = torchlot.clipped_grad(losses, layer.parameters(), 1.0)
    finally:
        shim.use_meta_as_gpu(False)
    assert [total.shape for total in sums] == [weight.shape for weight in layer.parameters()]
    assert not [name for name, tensor in recorder.inputs if tensor.is_cpu and tensor.dim() > 0]


@pytest.mark.cuda
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_large_layer_in_tf32_without_synchronization(cell):
    with torch.device("cuda"), use_cudnn(is_stub=False, allow_tf32=True):
        model, data = make_model(cell, [0], hidden_size=512), [torch.randn(16, 100, 4)]
        expected = compute_reference_sum(model, output_loss, data, 1.0)
        losses = output_loss(model, data)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = torchlot.clipped_grad(losses, model.parameters(), 1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(actual, expected, 0.01)
        for index in range(3):
            mask = torch.arange(16) == index
            grads = torchlot.clipped_grad(output_loss(model, data), model.parameters(), 1.0, mask)
            assert 0.99 < compute_norm(grads) <= 1


def make_unrolled_model(cell_type, reorders):
    """Calls the operators that `cell_type` dispatches to on a GPU."""

    def forward(m, x):
        order = x[:, 0, 0].argsort() if reorders else slice(None)
        hidden = cell = m.initial_state.expand(len(x), -1)
        for step in m.fc(x[order]).unbind(1):
            products = step @ m.cell.weight_ih.T, hidden @ m.cell.weight_hh.T
            biases = m.cell.bias_ih, m.cell.bias_hh
            if cell_type is nn.LSTMCell:
                hidden, cell, _ = torch.ops.aten._thnn_fused_lstm_cell(*products, cell, *biases)
            else:
                hidden, _ = torch.ops.aten._thnn_fused_gru_cell(*products, hidden, *biases)
        return (hidden + cell)[order.argsort() if reorders else order]

    return Lambda(forward, fc=nn.Linear(4, 5), cell=cell_type(5, 6), initial_state=torch.randn(6))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize(("reorders", "path"), [(False, "fast"), (True, "probe")])
@pytest.mark.parametrize("example_count", [3, 6, 24])
def test_fused_cells(cell_type, reorders, path, example_count):
    model, data = make_unrolled_model(cell_type, reorders), [torch.randn(example_count, 3, 4)]
    with stub_fused_cells():
        assert_matches_reference(model, output_loss, data)
        assert set(get_clipping_paths(model, output_loss, data).values()) == {path}
