"""The CPU workloads, and the models, data and trainers that the benchmarks share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

import torchlot
from timing import Action

BATCHES_PER_DATASET = 40


class Workload(NamedTuple):
    create_model: Callable[[], nn.Module]
    create_data: Callable[[int], tuple[Tensor, Tensor]]
    batch_size: int
    target: float  # private step time over plain step time
    optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.SGD


def compute_losses(model: nn.Module, data: list[Tensor]) -> Tensor:
    output, labels = model(data[0]), data[1]
    logits = getattr(output, "logits", output)
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return losses if labels.dim() == 1 else losses.view(labels.shape).mean(1)


def create_optimizer_step(
    optimizer: torch.optim.Optimizer, compute_loss: Callable[[], Tensor]
) -> Action:
    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def create_trainer(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: Callable[[nn.Module, Any], Tensor],
    dataset: Dataset,
    sampler: torchlot.PoissonSampler,
    **options: Any,
) -> torchlot.DPTrainer:
    loader = torchlot.DataLoader(dataset, sampler)
    privacy = {"max_grad_norm": 1.0, "noise_multiplier": 1.0, "delta": 1e-5}
    return torchlot.DPTrainer(model, optimizer, loss_fn, loader, **privacy, **options)


def make_private_with_opacus(
    model: nn.Module, optimizer: torch.optim.Optimizer, dataset: Dataset, batch_size: int, mode: str
) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[Tensor], Tensor]]:
    """Returns the wrapped model and optimizer, and the reduction of the per-example losses.

    Opacus is timed on batches of fixed size, with its default, insecure noise.
    """
    import opacus

    model, optimizer, *others = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=nn.Identity(),
        data_loader=torch.utils.data.DataLoader(dataset, batch_size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    return model, optimizer, others[0] if mode == "ghost" else torch.mean


def create_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def create_small_cnn() -> nn.Module:
    return nn.Sequential(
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


def create_conv_net() -> nn.Module:
    model = nn.Sequential()
    for in_channels, channels in ((3, 32), (32, 64), (64, 128), (128, 256)):
        model.extend(
            [
                nn.Conv2d(in_channels, channels, 3, padding=1),
                nn.GroupNorm(8, channels),
                nn.ReLU(),
                nn.AvgPool2d(2),
            ]
        )
    return model.extend([nn.Flatten(), nn.Linear(1024, 10)])


class TransformerBlock(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output_projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.qkv_projection(x).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output_projection(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary_size: int = 8192, width: int = 256, max_length: int = 64) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocabulary_size, width)
        self.position_embedding = nn.Embedding(max_length, width)
        blocks = [TransformerBlock(width, head_count=4) for _ in range(4)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary_size))

    def forward(self, token_ids: Tensor) -> Tensor:
        # Opacus needs the positions expanded over the batch.
        positions = torch.arange(token_ids.shape[1]).repeat(len(token_ids), 1)
        return self.layers(self.token_embedding(token_ids) + self.position_embedding(positions))


class RecurrentClassifier(nn.Module):
    def __init__(
        self, layer_class: type[nn.RNNBase], input_size: int, hidden_size: int, **options: Any
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(30_000, input_size)
        self.layer = layer_class(input_size, hidden_size, batch_first=True, **options)
        self.head = nn.Linear(hidden_size * (1 + self.layer.bidirectional), 10)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.head(self.layer(self.embedding(token_ids))[0][:, -1])


def create_recommender(
    id_count: int, lookup_count: int = 16, width: int = 128, class_count: int = 2
) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(id_count, 32),
        nn.Flatten(),
        nn.Linear(lookup_count * 32, width),
        nn.ReLU(),
        nn.Linear(width, class_count),
    )


def create_transformer(class_name: str, **config: Any) -> nn.Module:
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


def create_features(shape: tuple[int, ...], row_count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(row_count, *shape), torch.randint(10, (row_count,))


def create_labeled_ids(
    id_count: int, length: int, row_count: int, class_count: int = 10
) -> tuple[Tensor, Tensor]:
    return torch.randint(id_count, (row_count, length)), torch.randint(class_count, (row_count,))


def create_token_pairs(vocabulary_size: int, length: int, row_count: int) -> tuple[Tensor, ...]:
    return torch.randint(vocabulary_size, (2, row_count, length)).unbind()


WORKLOADS = {
    "mlp": Workload(create_mlp, partial(create_features, (784,)), 256, 1.15),
    "small-cnn": Workload(create_small_cnn, partial(create_features, (1, 28, 28)), 256, 1.10),
    "conv-net": Workload(create_conv_net, partial(create_features, (3, 32, 32)), 128, 1.25),
    "gpt": Workload(Gpt, partial(create_token_pairs, 8192, 64), 32, 1.15),
    "recommender": Workload(
        partial(create_recommender, 1_000_000),
        partial(create_labeled_ids, 1_000_000, 16, class_count=2),
        512,
        1.50,
    ),
}
