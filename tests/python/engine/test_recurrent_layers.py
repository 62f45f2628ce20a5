"""Which calls of a recurrent layer run on cuDNN during a private step."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import TensorDataset

from cudnn_stubs import use_cudnn
from reference import (
    Lambda,
    assert_close,
    compute_reference_sum,
    compute_trainer_sum,
    make_trainer,
    output_loss,
)
from torchlot.clipping import iterate_upstream_nodes
from torchlot.engine.executors.recurrent_layers import RecurrentLayerRouter
from torchlot.validation.precision import select_float64_kernels


@pytest.fixture
def cudnn(device):
    with use_cudnn(is_stub=device.type != "cuda"):
        yield device


def wrap_layers(model):
    return RecurrentLayerRouter(model).wrap_layers(model.parameters())


def has_cudnn_node(tensor):
    return any(node.name() == "CudnnRnnBackward0" for node in iterate_upstream_nodes(tensor))


def pack_sequences(sequences):
    return pack_padded_sequence(sequences, [len(sequences)] * sequences.shape[1])


class PackingLstm(nn.LSTM):
    def forward(self, sequences):
        return super().forward(pack_sequences(sequences))


# Each has a layer, a function that prepares its input, and whether it runs on cuDNN.
ROUTES = {
    "default": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), torch.clone, True),
    "dropout": (lambda: nn.LSTM(4, 5, 2, dropout=0.1), torch.clone, False),
    "projection": (lambda: nn.LSTM(4, 5, proj_size=2), torch.clone, False),
    "evaluation mode": (lambda: nn.LSTM(4, 5).eval(), torch.clone, False),
    "packed": (lambda: nn.LSTM(4, 5), pack_sequences, False),
    "packed by a subclass": (lambda: PackingLstm(4, 5), torch.clone, False),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", ROUTES)
def test_cudnn_runs_only_what_has_a_rule(cudnn, name):
    make_layer, prepare_input, expected = ROUTES[name]
    layer, sequences = make_layer().to(cudnn), prepare_input(torch.randn(3, 2, 4, device=cudnn))
    with wrap_layers(layer):
        _, (hidden, _) = layer(sequences)
    assert has_cudnn_node(hidden) == expected


def test_the_float64_independence_test_runs_without_cudnn(cudnn):
    layer, sequences = nn.GRU(4, 5).to(cudnn), torch.randn(3, 2, 4, device=cudnn)
    with wrap_layers(layer), select_float64_kernels():
        output, _ = layer(input=sequences, hx=None)
    assert not has_cudnn_node(output)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_bfloat16_autocast_introduces_no_float16(cudnn, dtype, expected):
    layer, states = nn.LSTM(4, 4).to(cudnn), torch.randn(1, 2, 4, device=cudnn, dtype=dtype)
    with wrap_layers(layer), torch.autocast(cudnn.type, dtype):
        output, _ = layer(states, (states, states))
    assert has_cudnn_node(output)
    assert output.dtype == expected


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["__call__", "forward", "flatten_parameters"])
def test_cudnn_is_disabled_only_inside_the_layer(error, method):
    def record_state():
        states.append(torch.backends.cudnn.enabled)
        if error:
            raise error

    layer, states = nn.GRU(2, 2), []
    setattr(layer, method.replace("__call__", "forward"), record_state)
    attributes = dict(vars(layer))
    with contextlib.suppress(KeyboardInterrupt), wrap_layers(nn.Sequential(layer)):
        getattr(layer, method)()
        assert torch.backends.cudnn.enabled
    assert states == [False]
    assert torch.backends.cudnn.enabled
    assert vars(layer) == attributes


def test_a_layer_copied_during_a_step_uses_its_own_weights():
    layer = nn.GRU(2, 2)
    with wrap_layers(layer):
        clone = copy.deepcopy(layer)
    for parameter in clone.parameters():
        nn.init.zeros_(parameter)
    assert not clone(torch.ones(1, 2))[0].any()


def test_the_model_is_searched_only_when_its_parameters_change():
    model = nn.Sequential(nn.Linear(2, 2))
    router = RecurrentLayerRouter(model)
    with mock.patch.object(model, "modules", wraps=model.modules) as modules:
        for _ in range(3):
            with router.wrap_layers(model.parameters()):
                assert modules.call_count == 1
    model.append(nn.GRU(2, 2))
    with router.wrap_layers(model.parameters()):
        assert "forward" in vars(model[1])


def flatten_and_run(m, x):
    m.layer.flatten_parameters()
    return m.layer(m.fc(x))[0]


def make_model(layer_type, **options):
    layer = layer_type(5, 6, 2, batch_first=True, bidirectional=True, **options)
    return Lambda(flatten_and_run, fc=nn.Linear(4, 5), layer=layer)


@pytest.mark.parametrize("options", [{}, {"dropout": 0.2}])
@pytest.mark.parametrize("layer_type", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_trainer_takes_the_fast_path(device, layer_type, options):
    model = make_model(layer_type, **options).to(device)
    trainer = make_trainer(model, TensorDataset(torch.randn(32, 3, 4)), output_loss)
    trainer.step()
    assert trainer.explain().count("fast path") == len(list(model.parameters()))
    assert "probe" not in trainer.explain()
    assert ("CudnnRnnBackward0" in trainer.explain()) == (device.type == "cuda" and not options)


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("layer_type", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_trainer_with_weights_that_are_not_flattened(cudnn, layer_type):
    """`compute_trainer_sum` trains a deep copy, whose weights have separate storages."""
    model, sequences = make_model(layer_type).to(cudnn), torch.randn(8, 3, 4)
    expected = compute_reference_sum(model, output_loss, [sequences.to(cudnn)], 0.5)
    assert_close(compute_trainer_sum(model, output_loss, [sequences], 0.5), expected, 1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_a_steady_state_step_synchronizes_only_in_float16(dtype):
    def loss_fn(model, data):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return output_loss(model, data) / 100

    model = Lambda(flatten_and_run, fc=nn.Linear(4, 64), layer=nn.LSTM(64, 256, batch_first=True))
    trainer = make_trainer(model.cuda(), TensorDataset(torch.randn(64, 50, 4)), loss_fn)
    trainer.step()
    # In float16 the host reads whether any example overflowed.
    torch.cuda.set_sync_debug_mode("default" if dtype == torch.float16 else "error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.explain().count("fast path, at CudnnRnnBackward0") == 4
