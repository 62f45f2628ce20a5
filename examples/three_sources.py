"""Trains one classifier on three sources of very different sizes, without and with privacy.

The sources are Fashion-MNIST's clothes, and the handwritten digits and two photographs that come
with scikit-learn. The clothes are Debian's `dataset-fashion-mnist`, or any directory with the four
IDX files. It needs scikit-learn and Pillow.
"""

import argparse
from pathlib import Path

import torch
from fashion_mnist import DEBIAN_DIRECTORY, compute_losses, load_split
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, TensorDataset

import torchlot

PROPORTIONS = {"clothes": 0.8, "digits": 0.1, "photos": 0.1}
BATCH_SIZE = 512
CLASS_COUNT = 22


def split_train_test(images: Tensor, labels: Tensor) -> tuple[TensorDataset, TensorDataset]:
    images = F.interpolate(images.float().unsqueeze(1), size=28, mode="bilinear")
    is_test = torch.arange(len(labels)) % 4 == 0
    return (
        TensorDataset(images[~is_test], labels[~is_test]),
        TensorDataset(images[is_test], labels[is_test]),
    )


def load_sources(directory: Path) -> dict[str, tuple[TensorDataset, TensorDataset]]:
    """Classes 0 to 9 are clothes, 10 to 19 are digits, and 20 and 21 are the photographs."""
    digits = datasets.load_digits()
    photos = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images])
    patches = (photos / 255).mean(3).unfold(1, 14, 14).unfold(2, 14, 14).flatten(1, 2)
    return {
        "clothes": (load_split(directory, "train"), load_split(directory, "t10k")),
        "digits": split_train_test(
            torch.tensor(digits.images) / 16, torch.tensor(digits.target) + 10
        ),
        "photos": split_train_test(
            patches.flatten(0, 1), torch.tensor([20, 21]).repeat_interleave(patches.shape[1])
        ),
    }


def create_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, CLASS_COUNT),
    )


def train_without_privacy(
    dataset: ConcatDataset, streams: list[torchlot.Stream], epochs: int
) -> nn.Module:
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = torchlot.DataLoader(dataset, torchlot.StratifiedSampler(streams, BATCH_SIZE))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            compute_losses(model, batch.data).mean().backward()
            optimizer.step()
    print("rows from each source in the last batch:", batch.stream.bincount().tolist())
    return model


def train_with_privacy(
    dataset: ConcatDataset, streams: list[torchlot.Stream], epochs: int, epsilon: float
) -> torchlot.DPTrainer:
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = torchlot.DataLoader(dataset, torchlot.PoissonSampler(streams, BATCH_SIZE))
    trainer = torchlot.DPTrainer(
        model,
        optimizer,
        compute_losses,
        loader,
        max_grad_norm=1.0,
        epsilon=epsilon,
        delta=1e-5,
        epochs=epochs,
    )
    trainer.fit()
    return trainer


@torch.no_grad()
def compute_accuracy(model: nn.Module, test: TensorDataset) -> float:
    images, labels = test.tensors
    return (model(images).argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=DEBIAN_DIRECTORY)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--epsilon", type=float, default=3.0)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs is {arguments.epochs}: use at least 1")

    sources = load_sources(arguments.directory)
    dataset = ConcatDataset(train for train, _ in sources.values())
    streams = [
        torchlot.Stream(len(train), proportion=PROPORTIONS[name], name=name)
        for name, (train, _) in sources.items()
    ]
    plain_model = train_without_privacy(dataset, streams, arguments.epochs)
    trainer = train_with_privacy(dataset, streams, arguments.epochs, arguments.epsilon)

    print("source   examples   plain  private  epsilon")
    for name, (train, test) in sources.items():
        print(
            f"{name:<8} {len(train):>8,} {compute_accuracy(plain_model, test):>7.1%} "
            f"{compute_accuracy(trainer.model, test):>8.1%} {trainer.epsilon(name):>8.2f}"
        )


if __name__ == "__main__":
    main()
