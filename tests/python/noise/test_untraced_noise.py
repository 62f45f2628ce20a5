"""Transforms that would drop, share or constant-fold noise are rejected."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torchlot
from deployed import assert_all_distinct
from torchscript import ignore_warnings, trace

pytestmark = ignore_warnings
GENERATOR = torchlot.GaussianNoise()


@pytest.fixture(params=["operator", "generator"])
def add_noise(request):
    return torchlot.add_noise_ if request.param == "operator" else GENERATOR.add_


def make_noisy_constant_function(add_noise):
    def function(x):
        constant = torch.zeros(5)
        add_noise(constant, 1.0)
        return x + constant

    return function


@pytest.mark.parametrize(
    "alias", [lambda y: y.data, lambda y: y.data[1:], lambda y: y.data.detach()]
)
def test_trace_of_an_untraced_alias_is_rejected(add_noise, alias):
    def compute_noisy_output(x):
        y = x * 2
        add_noise(alias(y), 1.0)
        return y

    with pytest.raises(torchlot.PrivacyError, match="would lose the noise"):
        trace(compute_noisy_output, torch.zeros(5), check_trace=False)


@pytest.mark.parametrize("randomness", ["error", "different"])
def test_vmap_is_rejected(add_noise, randomness):
    mapped = torch.vmap(make_noisy_constant_function(add_noise), randomness=randomness)
    with pytest.raises(torchlot.PrivacyError, match="Under vmap"):
        mapped(torch.zeros(2, 5))
    with pytest.raises(Exception, match="Under vmap"):
        torch.compile(mapped, backend="aot_eager", fullgraph=True)(torch.zeros(2, 5))


def test_symbolic_trace_of_a_constant_is_rejected(add_noise):
    with pytest.raises(torchlot.PrivacyError, match="repeat one noise sample"):
        torch.fx.symbolic_trace(make_noisy_constant_function(add_noise))
    graph = make_fx(make_noisy_constant_function(add_noise))(torch.zeros(5))
    assert_all_distinct(graph(torch.zeros(5)) for _ in range(2))


def test_symbolic_trace_of_an_input_samples_new_noise():
    def compute_noisy_output(x):
        y = x * 2
        torchlot.add_noise_(y, 1.0)
        return y

    graph = torch.fx.symbolic_trace(compute_noisy_output)
    assert_all_distinct(graph(torch.zeros(5)) for _ in range(2))
