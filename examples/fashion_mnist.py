"""Trains a small CNN on Fashion-MNIST at epsilon 3.

The model and settings are those of Tramèr and Boneh (arXiv 2011.11660), who report 86.0%. The data
is Debian's `dataset-fashion-mnist`, or any directory with the four IDX files, gzipped or not.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import torchlot

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def read_idx(directory: Path, name: str) -> Tensor:
    # The search is recursive, because torchvision stores these files in a subdirectory.
    path = next((p for pattern in (name, f"{name}.gz") for p in directory.rglob(pattern)), None)
    if path is None:
        raise SystemExit(
            f"{directory} does not contain {name}: install dataset-fashion-mnist, or pass the "
            "directory that contains the IDX files"
        )
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def load_split(directory: Path, split: str) -> TensorDataset:
    images = read_idx(directory, f"{split}-images-idx3-ubyte").unsqueeze(1) / 255
    return TensorDataset(images, read_idx(directory, f"{split}-labels-idx1-ubyte").long())


def compute_losses(model: nn.Module, data: list[Tensor]) -> Tensor:
    images, labels = data
    return F.cross_entropy(model(images), labels, reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=DEBIAN_DIRECTORY)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--epsilon", type=float, default=3.0)
    arguments = parser.parse_args()
    train, test = load_split(arguments.directory, "train"), load_split(arguments.directory, "t10k")

    model = nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=4.0, momentum=0.9)
    loader = torchlot.DataLoader(train, torchlot.PoissonSampler(len(train), 2048))
    trainer = torchlot.DPTrainer(
        model,
        optimizer,
        compute_losses,
        loader,
        max_grad_norm=0.1,
        epsilon=arguments.epsilon,
        delta=1e-5,
        epochs=arguments.epochs,
    )
    trainer.fit()

    images, labels = test.tensors
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.2%} at epsilon {trainer.epsilon():.2f}, delta 1e-5")


if __name__ == "__main__":
    main()
