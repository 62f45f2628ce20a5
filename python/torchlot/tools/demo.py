"""Trains on scikit-learn's digits with privacy, and times that against non-private training."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import torchlot

BATCH_SIZE = 256
DELTA = 1e-5


def run_demo() -> None:
    torch.manual_seed(0)
    train_dataset, test_dataset = load_digits()
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.GroupNorm(8, 32),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    trainer = make_trainer(model, train_dataset)
    trainer.fit()

    images, labels = test_dataset.tensors
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    private_seconds, plain_seconds = measure_step_times(model, train_dataset)
    print(f"accuracy  {accuracy:.1%} on {len(labels)} held-out digits")
    print(f"epsilon   {trainer.epsilon():.2f} at delta {DELTA:g}")
    print(
        f"cost      {private_seconds / plain_seconds:.2f}x a plain step "
        f"({private_seconds * 1e3:.2f} ms private, {plain_seconds * 1e3:.2f} ms plain)"
    )


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    digits = datasets.load_digits()
    # Pixel values range from 0 to 16. Scaling by the data's own statistics would not be private.
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    labels = torch.tensor(digits.target)
    is_test = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~is_test], labels[~is_test]), TensorDataset(
        images[is_test], labels[is_test]
    )


def loss_fn(model: nn.Module, data: list[Tensor]) -> Tensor:
    images, labels = data
    return F.cross_entropy(model(images), labels, reduction="none")


def make_trainer(model: nn.Module, data: TensorDataset) -> torchlot.DPTrainer:
    loader = torchlot.DataLoader(data, torchlot.PoissonSampler(len(data), BATCH_SIZE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    return torchlot.DPTrainer(
        model, optimizer, loss_fn, loader, max_grad_norm=1.0, epsilon=3.0, delta=DELTA, epochs=40
    )


def measure_step_times(model: nn.Module, data: TensorDataset) -> tuple[float, float]:
    """The median seconds of a private and a plain step, interleaved on copies of `model`."""
    trainer = make_trainer(copy.deepcopy(model), data)
    plain_model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain_model.parameters(), lr=0.01)

    def run_plain_step() -> None:
        indices = torch.randint(len(data), (BATCH_SIZE,))
        optimizer.zero_grad()
        loss_fn(
            plain_model, [tensor.index_select(0, indices) for tensor in data.tensors]
        ).mean().backward()
        optimizer.step()

    times = [
        (measure_seconds(trainer.step), measure_seconds(run_plain_step))
        for _ in range(trainer.planned_steps)
    ]
    private_seconds, plain_seconds = map(statistics.median, zip(*times, strict=True))
    return private_seconds, plain_seconds


def measure_seconds(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
