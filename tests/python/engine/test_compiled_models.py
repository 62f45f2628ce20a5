"""DPTrainer with scripted, traced, compiled and exported models."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import torchlot
from reference import (
    Lambda,
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    compute_reference_sum,
    make_classification_dataset,
    make_trainer,
    measure_update,
)
from torchscript import deserialize_module, ignore_warnings, script, serialize_module, trace

pytestmark = ignore_warnings

SAMPLE = torch.ones(5, 4)


def make_network():
    return nn.Sequential(
        nn.Linear(4, 8), nn.LayerNorm(8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    )


def convert_last_module(convert):
    return lambda model: nn.Sequential(*model[:2], convert(model[2]))


def compile_in_place(model):
    model.compile(backend="aot_eager")
    return model


def wrap_in_checkpoint(submodule):
    return Lambda(lambda m, x: checkpoint(m.submodule, x, use_reentrant=False), submodule=submodule)


CONVERTERS = {
    "scripted": script,
    "scripted and loaded": lambda model: deserialize_module(serialize_module(script(model))),
    "traced": lambda model: trace(model, SAMPLE),
    "partly scripted": convert_last_module(script),
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
    "compiled in place": compile_in_place,
    "partly compiled, in a checkpoint": convert_last_module(
        lambda submodule: wrap_in_checkpoint(torch.compile(submodule, backend="aot_eager"))
    ),
    "exported": lambda model: torch.export.export(
        model, (SAMPLE,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    ).module(),
}


@pytest.mark.parametrize("converter", CONVERTERS)
def test_update_matches_reference_on_fast_path(converter):
    plain, dataset = make_network(), make_classification_dataset()
    model = CONVERTERS[converter](copy.deepcopy(plain))
    trainer = make_trainer(model, dataset, noise_multiplier=0, max_grad_norm=0.5)
    for step in range(4):
        # Calls between steps, as in evaluation, trigger compilation.
        for _ in range(3 * (step % 2 == 0)):
            model(SAMPLE)
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(model.parameters()).detach(), plain.parameters()
        )
        data = dataset[trainer.loader.sampler.batch(step)]
        expected = compute_reference_sum(plain, classification_loss, data, 0.5)
        assert_close([16 * update for update in measure_update(trainer)], expected, 1e-4)
        assert trainer.explain().count("fast path") == len(expected)
        assert "slow" not in trainer.explain()


def test_step_does_not_compile_or_disable_compiler():
    counter = CompileCounter()
    model = torch.compile(make_network(), backend=counter)
    make_trainer(model, loss_fn=torch.compile(classification_loss, backend=counter)).step()
    assert counter.frame_count == 0
    model(SAMPLE)
    assert counter.frame_count == 1


class StoreInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        self.last = x[0].detach()
        return x


class SubtractBatchMean(nn.Module):
    def forward(self, x):
        return x - x.mean(0).detach()


@pytest.mark.parametrize("converter", ["scripted", "compiled"])
@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: nn.BatchNorm1d(3), "own state|cross-example dependence"),
        (StoreInput, "own state"),
        (SubtractBatchMean, "cross-example dependence"),
    ],
)
def test_privacy_violations_are_rejected(converter, make_layer, message):
    model = CONVERTERS[converter](nn.Sequential(nn.Linear(4, 3), make_layer()))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(torchlot.PrivacyError, match=message):
        make_trainer(model).step()
    assert are_tensors_equal(model.state_dict().values(), before.values())


def test_torch_cond_is_rejected():
    def branch(m, x):
        return m.first(x) + torch.cond(m.first.bias.sum() > 0, m.second, m.second, (x,))

    with pytest.raises(NotImplementedError, match="cond"):
        make_trainer(Lambda(branch, first=nn.Linear(4, 3), second=nn.Linear(4, 3))).step()


@pytest.mark.parametrize("converter", ["scripted", "compiled"])
def test_dropout_model_resumes_from_checkpoint(converter):
    def create_trainer():
        torch.manual_seed(0)
        model = CONVERTERS[converter](nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)))
        return make_trainer(model, seed=0)

    resumed, uninterrupted = create_trainer(), create_trainer()
    uninterrupted.step()
    state = uninterrupted.state_dict()
    uninterrupted.step()
    resumed.load_state_dict(state)
    resumed.step()
    assert are_tensors_equal(clone_weights(resumed.model), clone_weights(uninterrupted.model))
