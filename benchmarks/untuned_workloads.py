"""Batch sizes, optimizers and models that the CPU code was not tuned for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import timm
import torch
from torch import nn

import torchlot
from workloads import (
    WORKLOADS,
    Gpt,
    RecurrentClassifier,
    Workload,
    create_features,
    create_labeled_ids,
    create_recommender,
    create_token_pairs,
    create_transformer,
)

TARGET = 1.35

create_small_transformer = partial(
    create_transformer,
    num_hidden_layers=4,
    hidden_size=256,
    intermediate_size=1024,
    num_attention_heads=4,
)
create_distilgpt2 = partial(create_transformer, "GPT2LMHeadModel", n_layer=6, use_cache=False)
create_sentences = partial(create_labeled_ids, 30_000, 128)


def create_distilgpt2_with_lora() -> nn.Module:
    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(create_distilgpt2(), config)


def define_variant(name: str, **changes: Any) -> Workload:
    return WORKLOADS[name]._replace(target=TARGET, **changes)


def define_gpt(length: int, batch_size: int) -> Workload:
    create_data = partial(create_token_pairs, 8192, length)
    return Workload(partial(Gpt, max_length=length), create_data, batch_size, TARGET)


def define_recurrent(layer_class: type[nn.RNNBase]) -> Workload:
    create_model = partial(RecurrentClassifier, layer_class, 128, 256)
    return Workload(create_model, create_sentences, 32, TARGET)


def define_transformer(
    create_model: Callable[[], nn.Module], create_data: Any, batch_size: int
) -> Workload:
    return Workload(create_model, create_data, batch_size, TARGET, torch.optim.AdamW)


def define_timm_model(name: str) -> Workload:
    def create_model() -> nn.Module:
        return torchlot.replace_batch_norm(timm.create_model(name, num_classes=10))

    return Workload(create_model, partial(create_features, (3, 96, 96)), 32, TARGET)


UNTUNED_WORKLOADS = {
    "mlp-8": define_variant("mlp", batch_size=8),
    "mlp-32": define_variant("mlp", batch_size=32),
    "mlp-4096": define_variant("mlp", batch_size=4096),
    "mlp-adam": define_variant("mlp", optimizer_class=torch.optim.Adam),
    "small-cnn-16": define_variant("small-cnn", batch_size=16),
    "small-cnn-2048": define_variant("small-cnn", batch_size=2048),
    "conv-net-32": define_variant("conv-net", batch_size=32),
    "recommender-200k": Workload(
        partial(create_recommender, 200_000),
        partial(create_labeled_ids, 200_000, 16, class_count=2),
        512,
        1.5,
    ),
    "gpt-16-tokens": define_gpt(16, 64),
    "gpt-256-tokens": define_gpt(256, 8),
    "gpt-1024-tokens": define_gpt(1024, 4),
}

# Opacus does not support these without changes to the model.
LIBRARY_WORKLOADS = {
    "lstm": define_recurrent(nn.LSTM),
    "gru": define_recurrent(nn.GRU),
    "distilgpt2": define_transformer(create_distilgpt2, partial(create_token_pairs, 50_257, 32), 8),
    "distilgpt2-lora": define_transformer(
        create_distilgpt2_with_lora, partial(create_token_pairs, 50_257, 32), 8
    ),
    "bert": define_transformer(
        partial(create_small_transformer, "BertForSequenceClassification", num_labels=10),
        create_sentences,
        16,
    ),
    "vit": define_transformer(
        partial(
            create_small_transformer, "ViTForImageClassification", num_labels=10, image_size=128
        ),
        partial(create_features, (3, 128, 128)),
        32,
    ),
    "llama": define_transformer(
        partial(create_small_transformer, "LlamaForCausalLM", vocab_size=8192),
        partial(create_token_pairs, 8192, 64),
        16,
    ),
    "resnet18": define_timm_model("resnet18"),
    "mobilenet": define_timm_model("mobilenetv2_100"),
}
