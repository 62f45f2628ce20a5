"""Shared test helpers, and the reference result: one float64 backward pass per example."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import TensorDataset

import torchlot
from torchlot.clipping import ClippedSum


def convert_to_float64(data):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, data)


def compute_norm(tensors):
    return math.hypot(*(torch.linalg.vector_norm(t.double()).item() for t in tensors))


def compute_example_grads(model, loss_fn, data):
    """Yields each example's gradient, computed in a batch of one."""
    model = copy.deepcopy(model).double()
    params = [p for p in model.parameters() if p.requires_grad]
    for row in range(len(data[0])):
        loss = loss_fn(model, convert_to_float64([column[row : row + 1] for column in data]))
        grads = torch.autograd.grad(loss.sum(), params, allow_unused=True, materialize_grads=True)
        yield [grad.to_dense() for grad in grads]


def compute_reference_sum(model, loss_fn, data, max_norm, mask=None):
    total = [
        torch.zeros_like(p, dtype=torch.float64) for p in model.parameters() if p.requires_grad
    ]
    for row, grads in enumerate(compute_example_grads(model, loss_fn, data)):
        norm = compute_norm(grads)
        if (mask is None or mask[row]) and 0 < norm < math.inf:
            for tensor, grad in zip(total, grads, strict=True):
                tensor += grad * min(1, max_norm / norm)
    return total


def assert_close(actual, expected, tolerance=2e-5):
    """Bounds each tensor's error relative to its norm plus 2% of the total norm."""
    assert [t.shape for t in actual] == [t.shape for t in expected]
    for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
        limit = tolerance * (compute_norm([second]) + 0.02 * compute_norm(expected))
        assert compute_norm([first.double() - second]) <= limit, f"tensor {index}"


def assert_matches_reference(model, loss_fn, data, tolerance=2e-5):
    # The median norm clips half of the examples.
    max_norm = (
        torch.tensor([compute_norm(g) for g in compute_example_grads(model, loss_fn, data)])
        .median()
        .item()
    )
    params = [p for p in model.parameters() if p.requires_grad]
    actual = torchlot.clipped_grad(loss_fn(model, data), params, max_norm)
    assert_close(actual, compute_reference_sum(model, loss_fn, data, max_norm), tolerance)


def get_clipping_paths(model, loss_fn, data):
    """Maps each trainable parameter to "fast", "probe", "slow" or "unused"."""
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = ClippedSum(params.items(), 1.0)
    total.add(loss_fn(model, data))
    return {
        name: "probe" if "probe" in method else method.split()[0]
        for name, method in zip(params, total.methods, strict=True)
    }


def output_loss(model, data):
    output = model(*data)
    return (output.reshape(len(data[0]), -1) - 0.3).square().sum(1)


def classification_loss(model, data):
    return F.cross_entropy(model(data[0]), data[1], reduction="none")


class Lambda(torch.nn.Module):
    """A module that calls `function(self, *inputs)`. `attributes` are its layers and parameters."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, torch.nn.Parameter(value) if torch.is_tensor(value) else value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class OpRecorder(TorchDispatchMode):
    """Records an (operator name, tensor) pair for each tensor argument of each operator."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.inputs += [
            (func.overloadpacket.__name__, argument)
            for argument in tree_leaves(args)
            if torch.is_tensor(argument)
        ]
        return func(*args, **kwargs or {})


def make_classification_dataset(size=64, feature_count=4, class_count=3):
    return TensorDataset(torch.randn(size, feature_count), torch.randint(class_count, (size,)))


def make_trainer(
    model=None,
    dataset=None,
    loss_fn=classification_loss,
    *,
    batch_size=16,
    sampler=None,
    optimizer=None,
    loader_options=None,
    **options,
):
    model = torch.nn.Linear(4, 3) if model is None else model
    dataset = make_classification_dataset() if dataset is None else dataset
    sampler = sampler or torchlot.PoissonSampler(len(dataset), batch_size, seed=1)
    loader = torchlot.DataLoader(dataset, sampler, **(loader_options or {}))
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
    defaults = {"max_grad_norm": 1.0, "delta": 1e-5} | (
        {} if "epsilon" in options else {"noise_multiplier": 1.0}
    )
    return torchlot.DPTrainer(model, optimizer, loss_fn, loader, **defaults | options)


def clone_weights(model):
    return [p.detach().clone() for p in model.parameters()]


def measure_update(trainer):
    """Runs one step, and returns each parameter's old value minus its new value."""
    before = clone_weights(trainer.model)
    trainer.step()
    return [old - new for old, new in zip(before, clone_weights(trainer.model), strict=True)]


def compute_trainer_sum(model, loss_fn, data, max_norm, **options):
    """Returns the clipped sum of a trainer step that samples every example."""
    size = len(data[0])
    trainer = make_trainer(
        copy.deepcopy(model),
        TensorDataset(*data),
        loss_fn,
        batch_size=size,
        noise_multiplier=0.0,
        max_grad_norm=max_norm,
        **options,
    )
    return [size * tensor for tensor in measure_update(trainer)]


def assert_requires_retry(model, loss_fn, data):
    with pytest.raises(torchlot.PrivacyError, match="one example at a time, as DPTrainer does"):
        torchlot.clipped_grad(loss_fn(model, data), model.parameters(), 0.5)
    assert_close(
        compute_trainer_sum(model, loss_fn, data, 0.5),
        compute_reference_sum(model, loss_fn, data, 0.5),
    )


def are_tensors_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def assert_step_rejected(trainer, message):
    before, steps = copy.deepcopy(trainer.model.state_dict()), trainer.steps_taken
    with pytest.raises(torchlot.PrivacyError, match=message):
        trainer.step()
    assert list(trainer.model.state_dict()) == list(before)
    assert are_tensors_equal(trainer.model.state_dict().values(), before.values())
    assert trainer.steps_taken == steps
