"""The workloads of gpu_steps.py. Models have random weights, so nothing is downloaded.

Each library is imported by the workloads that use it, since the imports take seconds.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torchlot
from workloads import (
    RecurrentClassifier,
    create_features,
    create_labeled_ids,
    create_mlp,
    create_recommender,
    create_small_cnn,
    create_transformer,
)

GPT2_VOCABULARY_SIZE = 50_257
LLAMA_VOCABULARY_SIZE = 128_256
TABLE_ROW_COUNT = 10_000_000
LOOKUP_COUNT = 26

_AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class GpuWorkload(NamedTuple):
    description: str
    create_model: Callable[[], nn.Module]
    # (inputs, labels) for a classifier, and (token_ids,) for a causal language model.
    create_data: Callable[[int], tuple[Tensor, ...]]
    batch_size: int
    target: float  # private step time over plain step time
    precision: str = "float32"  # or "tf32", or an autocast dtype
    microbatch_size: int | None = None

    def compute_losses(self, model: nn.Module, data: list[Tensor]) -> Tensor:
        dtype = _AUTOCAST_DTYPES.get(self.precision)
        with torch.autocast(data[0].device.type, dtype, enabled=dtype is not None):
            output = model(data[0])
            logits = getattr(output, "logits", output)
            if len(data) == 1:
                return torchlot.token_cross_entropy(logits, data[0], shift=True)
            return F.cross_entropy(logits, data[1], reduction="none")


class WideBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(nn.GroupNorm(16, in_channels), nn.ReLU())
        self.residual = nn.Sequential(
            nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False),
            nn.GroupNorm(16, channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
        )
        self.projection = None
        if in_channels != channels:
            self.projection = nn.Conv2d(in_channels, channels, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        shortcut = x if self.projection is None else self.projection(activated)
        return shortcut + self.residual(activated)


def create_wide_resnet() -> nn.Module:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False))
    for in_channels, channels, stride in ((16, 64, 1), (64, 128, 2), (128, 256, 2)):
        model.extend([WideBlock(in_channels, channels, stride), WideBlock(channels, channels, 1)])
    return model.extend(
        [
            nn.GroupNorm(16, 256),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(256, 10),
        ]
    )


def create_resnet(
    name: str, memory_format: torch.memory_format = torch.contiguous_format
) -> nn.Module:
    import torchvision

    model = torchvision.models.get_model(name, norm_layer=partial(nn.GroupNorm, 32))
    return model.to(memory_format=memory_format)


create_vit = partial(create_transformer, "ViTForImageClassification", num_labels=1000)
create_bert = partial(create_transformer, "BertForSequenceClassification", num_labels=10)
create_gpt2 = partial(create_transformer, "GPT2LMHeadModel", use_cache=False)
# The shape of Llama 3.2 1B.
create_llama = partial(
    create_transformer,
    "LlamaForCausalLM",
    vocab_size=LLAMA_VOCABULARY_SIZE,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    use_cache=False,
)


def create_llama_with_lora() -> nn.Module:
    """The frozen weights are bfloat16, and the adapters float32."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(create_llama().bfloat16(), config)


def create_token_ids(vocabulary_size: int, length: int, row_count: int) -> tuple[Tensor]:
    return (torch.randint(vocabulary_size, (row_count, length)),)


GPU_WORKLOADS = {
    "mlp": GpuWorkload(
        "MLP 784-1024-1024-10", create_mlp, partial(create_features, (784,)), 256, 1.5
    ),
    "cnn": GpuWorkload(
        "Fashion-MNIST CNN", create_small_cnn, partial(create_features, (1, 28, 28)), 2048, 1.5
    ),
    "wide-resnet": GpuWorkload(
        "Wide ResNet 16-4, 32 px",
        create_wide_resnet,
        partial(create_features, (3, 32, 32)),
        512,
        1.3,
    ),
    "resnet50": GpuWorkload(
        "ResNet-50, 224 px",
        partial(create_resnet, "resnet50"),
        partial(create_features, (3, 224, 224)),
        128,
        1.3,
        "bfloat16",
    ),
    "vit": GpuWorkload(
        "ViT-B/16", create_vit, partial(create_features, (3, 224, 224)), 128, 1.15, "bfloat16"
    ),
    "bert-32": GpuWorkload(
        "BERT-base, 128 tokens",
        create_bert,
        partial(create_labeled_ids, 30_000, 128),
        32,
        1.25,
        "bfloat16",
    ),
    "bert-256": GpuWorkload(
        "BERT-base, 128 tokens",
        create_bert,
        partial(create_labeled_ids, 30_000, 128),
        256,
        1.15,
        "bfloat16",
    ),
    "gpt2-128": GpuWorkload(
        "GPT-2, 128 tokens",
        create_gpt2,
        partial(create_token_ids, GPT2_VOCABULARY_SIZE, 128),
        32,
        1.2,
        "bfloat16",
    ),
    "gpt2-1024": GpuWorkload(
        "GPT-2, 1,024 tokens",
        create_gpt2,
        partial(create_token_ids, GPT2_VOCABULARY_SIZE, 1024),
        16,
        1.07,
        "bfloat16",
    ),
    "llama-lora": GpuWorkload(
        "Llama 1B, LoRA rank 16, 512 tokens",
        create_llama_with_lora,
        partial(create_token_ids, LLAMA_VOCABULARY_SIZE, 512),
        16,
        1.05,
        "bfloat16",
    ),
    "llama": GpuWorkload(
        "Llama 1B, 1,024 tokens",
        create_llama,
        partial(create_token_ids, LLAMA_VOCABULARY_SIZE, 1024),
        8,
        1.15,
        "bfloat16",
        microbatch_size=12,  # the largest Poisson batches do not fit in 80 GB
    ),
    "lstm": GpuWorkload(
        "LSTM 256-512, 100 tokens",
        partial(RecurrentClassifier, nn.LSTM, 256, 512),
        partial(create_labeled_ids, 30_000, 100),
        256,
        2.0,
    ),
    "recommender": GpuWorkload(
        "26 lookups in a 10,000,000 x 32 table",
        partial(create_recommender, TABLE_ROW_COUNT, LOOKUP_COUNT, width=256, class_count=10),
        partial(create_labeled_ids, TABLE_ROW_COUNT, LOOKUP_COUNT),
        4096,
        1.3,
    ),
}

# Other shapes and precisions of the same families, each with its family's target.
UNTUNED_GPU_WORKLOADS = {
    "mlp-tf32": GPU_WORKLOADS["mlp"]._replace(batch_size=1000, precision="tf32"),
    "resnet18-channels-last": GpuWorkload(
        "ResNet-18, channels-last, 160 px",
        partial(create_resnet, "resnet18", torch.channels_last),
        partial(create_features, (3, 160, 160)),
        200,
        1.3,
        "bfloat16",
    ),
    "vit-small": GpuWorkload(
        "ViT-S/16, 160 px",
        partial(
            create_vit,
            image_size=160,
            hidden_size=384,
            intermediate_size=1536,
            num_attention_heads=6,
        ),
        partial(create_features, (3, 160, 160)),
        300,
        1.15,
        "bfloat16",
    ),
    "bert-float16": GpuWorkload(
        "BERT-base, 77 tokens",
        create_bert,
        partial(create_labeled_ids, 30_000, 77),
        96,
        1.25,
        "float16",
    ),
    "gpt2-tf32": GpuWorkload(
        "GPT-2, 333 tokens",
        create_gpt2,
        partial(create_token_ids, GPT2_VOCABULARY_SIZE, 333),
        20,
        1.2,
        "tf32",
    ),
    "bilstm": GpuWorkload(
        "Bidirectional LSTM 128-256, 2 layers, 75 tokens",
        partial(RecurrentClassifier, nn.LSTM, 128, 256, num_layers=2, bidirectional=True),
        partial(create_labeled_ids, 30_000, 75),
        96,
        2.0,
    ),
}
