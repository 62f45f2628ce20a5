"""Custom training loops over `PrivacyEngine` and over `clipped_grad`."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import torchlot
from ranks import assert_identical, run_on_ranks, take_steps
from reference import (
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    compute_reference_sum,
    make_classification_dataset,
    make_trainer,
)
from torchlot import DataLoader, PoissonSampler, PrivacyEngine, PrivacyError


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 3))


def make_engine(model, dataset=None, loss_fn=classification_loss, **options):
    """Has the defaults of `make_trainer`."""
    dataset = make_classification_dataset() if dataset is None else dataset
    loader = DataLoader(dataset, PoissonSampler(len(dataset), 16, seed=1))
    noise = {} if "epsilon" in options else {"noise_multiplier": 1.0}
    defaults = {"max_grad_norm": 1.0, "delta": 1e-5, **noise}
    return PrivacyEngine(model, loss_fn, loader, **defaults | options)


def run_custom_loop(engine, optimizer, step_count):
    for _ in range(step_count):
        engine.compute_private_gradients()
        optimizer.step()


def make_grouped_optimizer(model):
    """Its parameter order differs from the model's."""
    parameters = list(model.parameters())
    return torch.optim.AdamW([{"params": parameters[1::2], "lr": 0.1}, {"params": parameters[::2]}])


def compare_custom_loop_with_trainer(rank, **options):
    """Freezes a layer halfway. Returns the final weights."""
    options = {"seed": 3, "epochs": 2, **options}
    model = make_model()
    engine, optimizer = make_engine(model, **options), make_grouped_optimizer(model)
    for is_trained in (True, False):
        model[0].requires_grad_(is_trained)
        run_custom_loop(engine, optimizer, engine.planned_steps // 2)

    trainer_model = make_model()
    optimizer = make_grouped_optimizer(trainer_model)
    trainer = make_trainer(trainer_model, optimizer=optimizer, **options)
    for is_trained in (True, False):
        trainer_model[0].requires_grad_(is_trained)
        take_steps(trainer, trainer.planned_steps // 2)

    assert are_tensors_equal(clone_weights(model), clone_weights(trainer_model))
    assert engine.steps_taken == trainer.steps_taken == trainer.engine.steps_taken == 8
    assert (engine.epsilon(), engine.explain()) == (trainer.epsilon(), trainer.explain())
    return clone_weights(model)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 5}, {"epsilon": 8}])
def test_a_custom_loop_equals_the_trainer_bitwise(options):
    compare_custom_loop_with_trainer(0, **options)


def run_distributed_checks(rank):
    weights = compare_custom_loop_with_trainer(rank, block_bytes=32)

    def loss_fn(model, data):
        if is_failing:
            raise ValueError("bad record")
        return classification_loss(model, data)

    is_failing, dataset = rank == 1, make_classification_dataset()
    torch.manual_seed(rank)
    model = nn.Linear(4, 3)
    engine = make_engine(model, dataset, loss_fn, noise_multiplier=0)
    with pytest.raises(ValueError, match="On rank 1: bad record"):
        engine.compute_private_gradients()
    is_failing = False
    engine.load_state_dict(engine.state_dict())
    engine.compute_private_gradients()
    batch = dataset[engine.loader.sampler.sample_global_batch(1)]
    expected = compute_reference_sum(model, classification_loss, batch, 1.0)
    assert_close([16 * parameter.grad for parameter in model.parameters()], expected)
    with pytest.raises(PrivacyError, match=r"max_grad_norm is 1\.0 on rank 0, and 2\.0 on rank 1"):
        make_engine(model, dataset, max_grad_norm=1 + rank).compute_private_gradients()
    return weights + clone_weights(model)


def test_a_custom_loop_runs_in_a_process_group():
    assert_identical(run_on_ranks(2, run_distributed_checks))


def test_the_budget_is_enforced():
    engine = make_engine(make_model(), epsilon=8, epochs=2)
    for _ in range(engine.planned_steps):
        assert engine.compute_private_gradients() is None
    assert 7.99 < engine.epsilon() <= 8
    with pytest.raises(PrivacyError, match="budget of epsilon=8 is spent"):
        engine.compute_private_gradients()


def test_frozen_parameters_get_no_gradient_and_do_not_change():
    model = make_model()
    model[0].requires_grad_(False)
    before = clone_weights(model)
    run_custom_loop(make_engine(model), torch.optim.AdamW(model.parameters()), 3)
    assert [p.grad is None for p in model.parameters()] == [True, True, False, False]
    assert list(map(torch.equal, before, clone_weights(model))) == [True, True, False, False]


def test_a_frozen_batch_norm_in_training_mode_is_rejected():
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 3))
    engine = make_engine(model)
    with pytest.raises(PrivacyError, match="BatchNorm1d '0'"):
        engine.compute_private_gradients()
    assert not model[0].running_mean.any()
    assert (engine.steps_taken, model[1].weight.grad) == (0, None)


def run_clipped_grad_loop(model, dataset, optimizer):
    """The loop that the manual gives."""
    sampler, noise = PoissonSampler(len(dataset), 16), torchlot.GaussianNoise()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for data, mask, _ in DataLoader(dataset, sampler):
        gradients = torchlot.clipped_grad(classification_loss(model, data), parameters, 1.0, mask)
        noise.add_(gradients, 1.0, scale=1 / sampler.expected_batch_size)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()


def run_engine_loop(model, dataset, optimizer):
    run_custom_loop(make_engine(model, dataset), optimizer, 4)


@pytest.mark.parametrize("run_loop", [run_engine_loop, run_clipped_grad_loop])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_weights_of_any_dtype_train_beside_a_frozen_layer(run_loop, dtype):
    model = make_model().to(dtype)
    model[0].requires_grad_(False)
    inputs, labels = make_classification_dataset().tensors
    before = clone_weights(model)
    run_loop(model, TensorDataset(inputs.to(dtype), labels), torch.optim.SGD(model.parameters(), 1))
    assert model[3].weight.grad.dtype == dtype
    assert list(map(torch.equal, before, clone_weights(model))) == [True, True, False, False]


@pytest.mark.parametrize("is_per_step", [False, True])
@pytest.mark.parametrize("method", ["parameters", "named_parameters"])
def test_parameters_restricts_clipping_and_gradients(method, is_per_step):
    model, dataset = make_model().eval(), make_classification_dataset()
    model[0].bias.grad = unrelated_gradient = torch.ones(8)
    selection = {"parameters": getattr(model[3], method)()}
    options = {"noise_multiplier": 0, "max_grad_norm": 0.1}
    engine = make_engine(model, dataset, **options, **({} if is_per_step else selection))
    engine.compute_private_gradients(**(selection if is_per_step else {}))
    assert model[0].weight.grad is None
    assert model[0].bias.grad is unrelated_gradient
    assert engine.explain().count("not trained") == 2

    reference = copy.deepcopy(model)
    reference[0].requires_grad_(False)
    batch = dataset[engine.loader.sampler.batch(0)]
    expected = compute_reference_sum(reference, classification_loss, batch, 0.1)
    assert_close([16 * parameter.grad for parameter in model[3].parameters()], expected)
    engine.compute_private_gradients()
    assert (model[0].weight.grad is not None) == is_per_step


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([], "no parameter that requires a gradient"),
        (nn.Parameter(torch.ones(7)), r"shape \[7\], at index 0, that the model lacks"),
        (["0.weight"], "parameters contains a str"),
        (nn.Linear(4, 3), "parameters contains a Linear"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        make_engine(make_model(), parameters=parameters)
    engine = make_engine(make_model())
    with pytest.raises(ValueError, match=message):
        engine.compute_private_gradients(parameters)
    assert engine.steps_taken == 0


@pytest.mark.parametrize(
    "change_model",
    [
        lambda model: model.append(nn.Linear(3, 3)),
        lambda model: model.insert(1, nn.Linear(8, 8)),
        lambda model: model.__setitem__(3, nn.Linear(8, 3)),
        lambda model: model.__delitem__(1),
        lambda model: setattr(model[0], "bias", nn.Parameter(torch.zeros(8))),
        lambda model: setattr(model[0], "bias", None),
    ],
)
def test_the_selection_follows_changes_to_the_model(change_model):
    model = make_model()
    engine = make_engine(model)
    engine.compute_private_gradients()
    change_model(model)
    model.zero_grad()
    engine.compute_private_gradients()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert "not trained" not in engine.explain()


def test_the_trainer_rejects_a_parameter_that_has_left_the_model():
    trainer = take_steps(make_trainer(make_model()), 1)
    trainer.model[3] = nn.Linear(8, 3)
    with pytest.raises(ValueError, match="that the model lacks"):
        trainer.step()


def test_the_state_has_no_weights_and_resumes_bitwise(tmp_path):
    def start_run():
        model = make_model()
        return model, make_engine(model, seed=3), torch.optim.SGD(model.parameters(), 0.1)

    model, engine, optimizer = start_run()
    run_custom_loop(engine, optimizer, 3)
    torch.save([model.state_dict(), engine.state_dict()], tmp_path / "run.pt")
    run_custom_loop(engine, optimizer, 3)

    resumed_model, resumed, optimizer = start_run()
    weights, state = torch.load(tmp_path / "run.pt", weights_only=True)
    assert [key for key, value in state.items() if torch.is_tensor(value)] == ["torch_rng"]
    assert not state.keys() & {"model", "optimizer"}
    resumed_model.load_state_dict(weights)
    resumed.load_state_dict(state)
    run_custom_loop(resumed, optimizer, 3)
    assert are_tensors_equal(clone_weights(resumed_model), clone_weights(model))
    resumed.load_state_dict(state)
    assert (resumed.steps_taken, resumed.epsilon()) == (6, engine.epsilon())
    assert resumed.loader.sampler.position == 6


def test_an_invalid_state_changes_nothing():
    other = make_engine(make_model(), noise_multiplier=0.5)
    other.compute_private_gradients()
    state = other.state_dict()
    with pytest.raises(PrivacyError, match="past the budget"):
        make_engine(make_model(), epsilon=1).load_state_dict(state)
    engine = make_engine(make_model())
    with pytest.raises(ValueError, match="not the state of a torchlot engine"):
        engine.load_state_dict(make_trainer().state_dict())
    del state["torch_rng"]
    with pytest.raises(ValueError, match="state is corrupt"):
        engine.load_state_dict(state)
    assert (engine.steps_taken, engine.loader.sampler.position) == (0, 0)


def test_an_overwritten_weight_blocks_the_engine_until_the_weights_are_reloaded(monkeypatch):
    def loss_fn(model, data):
        if is_writing:
            model[0].weight.detach()[0] = data[0][0]
        return classification_loss(model, data)

    # With neither a lazy nor an eager copy, a write is permanent.
    monkeypatch.setattr("torchlot._core.snapshots._MAX_COPIED_BYTES", 0)
    is_writing, model = False, make_model().share_memory()
    engine = make_engine(model, loss_fn=loss_fn)
    engine.compute_private_gradients()
    weights, state = copy.deepcopy(model.state_dict()), engine.state_dict()
    is_writing = True
    with pytest.raises(PrivacyError, match=r"'0\.weight'"):
        engine.compute_private_gradients()
    is_writing = False
    engine.load_state_dict(state)
    for call in (engine.compute_private_gradients, engine.state_dict):
        with pytest.raises(PrivacyError, match="could not be restored"):
            call()
    model.load_state_dict(weights)
    engine.load_state_dict(state)
    engine.compute_private_gradients()
    assert engine.steps_taken == 2


def test_calls_during_a_step_are_rejected():
    def loss_fn(model, data):
        for call in (engine.state_dict, engine.compute_private_gradients, load_state):
            with pytest.raises(RuntimeError, match="in the middle of a step"):
                call()
        return classification_loss(model, data)

    def load_state():
        engine.load_state_dict(state)

    engine = make_engine(make_model(), loss_fn=loss_fn)
    state = engine.state_dict()
    engine.compute_private_gradients()
    assert engine.steps_taken == 1


def test_a_step_is_recorded_before_its_noise_and_a_failure_leaves_no_gradient():
    model = make_model()
    engine = make_engine(model)
    engine.compute_private_gradients()
    failing_noise = mock.patch.object(torchlot.GaussianNoise, "add_", side_effect=MemoryError)
    with failing_noise, pytest.raises(MemoryError):
        engine.compute_private_gradients()
    assert engine.steps_taken == 2
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["max_grad_norm", "noise_multiplier", "planned_steps"])
def test_privacy_settings_are_read_only(name):
    trainer = make_trainer(max_grad_norm=4, noise_multiplier=4)
    for owner in (trainer, trainer.engine):
        with pytest.raises(AttributeError):
            setattr(owner, name, 0.01)
        assert getattr(owner, name) == 4


def test_an_engine_cannot_be_copied():
    with pytest.raises(PrivacyError, match="budget"):
        copy.deepcopy(make_engine(make_model()))
