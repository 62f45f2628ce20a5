"""Small models with and without cross-example dependence, for `validation_corpus.py`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import torchlot

RECORD_COUNT, WIDTH, VOCABULARY_SIZE, CLASS_COUNT = 1024, 32, 48, 4
MASK_TOKEN = 1


@dataclass
class Case:
    create_model: Callable[[], nn.Module]
    compute_losses: Callable[[Any, Any], Tensor]
    create_dataset: Callable[[], Any]
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_size: int = 64


def create_table() -> TensorDataset:
    inputs = torch.randn(RECORD_COUNT, WIDTH)
    return TensorDataset(inputs, inputs[:, :CLASS_COUNT].argmax(1))


def create_sequences() -> list[tuple[Tensor, Tensor]]:
    lengths = torch.randint(8, 13, (RECORD_COUNT,)).tolist()
    sequences = [torch.randint(2, VOCABULARY_SIZE, (length,)) for length in lengths]
    return [(ids, ids[0] % CLASS_COUNT) for ids in sequences]


def pad_records(records: list[Any], side: str = "right") -> tuple[Tensor, Tensor]:
    sequences, labels = zip(*records, strict=True)
    return pad_sequence(list(sequences), batch_first=True, padding_side=side), torch.stack(labels)


def classify(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def regress(logits: Tensor, labels: Tensor) -> Tensor:
    return (100 * logits[:, 0] - 33 * labels).square()


def return_first(first: Any, *_: Any) -> Any:
    return first


def create_table_case(
    inputs: Callable[[Tensor], Tensor] = return_first,
    hidden: Callable[[Tensor], Tensor] = return_first,
    losses: Callable[[Tensor, Tensor], Tensor] = return_first,
    layer: Callable[[], nn.Module] = nn.Identity,
    criterion: Callable[[Tensor, Tensor], Tensor] = classify,
) -> Case:
    """A perceptron, whose `inputs`, `hidden` activations and `losses` pass through functions."""

    def create_model() -> nn.Module:
        body = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, 128), layer())
        return nn.Sequential(body, nn.Sequential(nn.GELU(), nn.Linear(128, CLASS_COUNT)))

    def compute_losses(model: Any, data: Any) -> Tensor:
        activations = model[0](inputs(data[0]).to(model[0][0].weight.dtype))
        return losses(criterion(model[1](hidden(activations)), data[1]), data[1])

    return Case(create_model, compute_losses, create_table)


def pool_masked(hidden: Tensor, mask: Tensor) -> Tensor:
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def pool_last(hidden: Tensor, mask: Tensor) -> Tensor:
    return hidden[torch.arange(len(hidden)), mask.sum(1) - 1]


def create_sequence_case(
    create_layer: Callable[[], nn.Module],
    encode: Callable[[Any, Tensor, Tensor], Tensor],
    pool: Callable[[Tensor, Tensor], Tensor] = pool_masked,
    criterion: Callable[[Tensor, Tensor], Tensor] = classify,
    side: str = "right",
) -> Case:
    def create_model() -> nn.Module:
        embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        return nn.Sequential(embedding, create_layer(), nn.Linear(WIDTH, CLASS_COUNT))

    def compute_losses(model: Any, data: Any) -> Tensor:
        mask = data[0] > 0
        return criterion(model[2](pool(encode(model[1], model[0](data[0]), mask), mask)), data[1])

    return Case(create_model, compute_losses, create_sequences, partial(pad_records, side=side), 16)


def create_language_case(
    model_type: str, compute_losses: Callable[[Any, Tensor], Tensor], **options: Any
) -> Case:
    def create_model() -> nn.Module:
        sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "vocab_size": VOCABULARY_SIZE}
        config = transformers.AutoConfig.for_model(model_type, **sizes, **options)
        is_masked = model_type == "bert"
        factory = (
            transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
        )
        return factory.from_config(config).train()

    return Case(
        create_model,
        lambda model, data: compute_losses(model, data[0]),
        create_sequences,
        pad_records,
        8,
    )


def predict_masked(model: Any, ids: Tensor, has_mask: bool = True) -> Tensor:
    is_target = torch.bernoulli(0.15 * (ids > 0)).bool()
    attention_mask = ids > 0 if has_mask else None
    logits = model(ids.masked_fill(is_target, MASK_TOKEN), attention_mask=attention_mask).logits
    return torchlot.token_cross_entropy(logits, ids.masked_fill(~is_target, -100))


def predict_next(model: Any, ids: Tensor, ignore_index: int = 0) -> Tensor:
    logits = model(ids, attention_mask=ids > 0, use_cache=False).logits
    return torchlot.token_cross_entropy(logits, ids, shift=True, ignore_index=ignore_index)


def center_gradient(hidden: Tensor) -> Tensor:
    hidden.register_hook(lambda grad: grad - grad.mean(0))
    return hidden


def crop_rows(inputs: Tensor) -> Tensor:
    padded = F.pad(inputs, (1, 1))
    return torch.stack([row.narrow(0, int(torch.randint(3, ())), WIDTH) for row in padded])


def skip_unlabelled(case: Case) -> Case:
    def compute_losses(model: Any, data: Any) -> Tensor:
        is_labelled = data[0][:, 0] > 2
        if not is_labelled.any():
            return torch.zeros(len(is_labelled))
        return case.compute_losses(model, data) * is_labelled

    return Case(case.create_model, compute_losses, case.create_dataset)


def attend(layer: Any, hidden: Tensor, mask: Tensor) -> Tensor:
    return layer(hidden, src_key_padding_mask=~mask)


def convolve(layer: Any, hidden: Tensor, _: Tensor) -> Tensor:
    return layer(hidden.transpose(1, 2)).transpose(1, 2)


def run_recurrence(layer: Any, hidden: Tensor, _: Tensor) -> Tensor:
    return layer(hidden)[0]


create_attention = partial(nn.TransformerEncoderLayer, WIDTH, 2, 64, batch_first=True)
create_convolution = partial(nn.Conv1d, WIDTH, WIDTH, 3, padding=1)
create_recurrence = partial(nn.RNN, WIDTH, WIDTH, batch_first=True)
create_linear = partial(nn.Linear, WIDTH, WIDTH)
BERT = {"num_hidden_layers": 1, "intermediate_size": 64, "max_position_embeddings": 16}
OPT = {
    "num_hidden_layers": 3,
    "ffn_dim": 64,
    "word_embed_proj_dim": WIDTH,
    "max_position_embeddings": 16,
}

INDEPENDENT_CASES = {
    "perceptron": create_table_case(),
    "regression": create_table_case(criterion=regress),
    "dropout": create_table_case(layer=nn.Dropout),
    "layer norm": create_table_case(layer=partial(nn.LayerNorm, 128)),
    "group norm": create_table_case(layer=partial(nn.GroupNorm, 4, 128)),
    "batch norm in eval mode": create_table_case(layer=lambda: nn.BatchNorm1d(128).eval()),
    "checkpointing": create_table_case(hidden=partial(checkpoint, torch.tanh, use_reentrant=False)),
    "top-k activations": create_table_case(hidden=lambda h: h * (h >= h.topk(16)[0][:, -1:])),
    "rounded activations": create_table_case(hidden=lambda h: h + (h.round() - h).detach()),
    "latent noise": create_table_case(hidden=lambda h: h + torch.randn_like(h) / 8),
    "NumPy noise": create_table_case(lambda x: x + torch.from_numpy(np.random.randn(*x.shape)) / 8),
    "noise in a loop": create_table_case(
        lambda x: torch.stack([row + torch.randn(WIDTH) / 8 for row in x])
    ),
    "crops in a loop": create_table_case(crop_rows),
    "signs from random": create_table_case(
        lambda x: x * torch.tensor([[random.choice((-1, 1))] for _ in x])
    ),
    "rare labels": skip_unlabelled(create_table_case()),
    "masked attention": create_sequence_case(create_attention, attend),
    "masked attention, regression": create_sequence_case(
        create_attention, attend, criterion=regress
    ),
    "masked convolution": create_sequence_case(
        create_convolution, lambda layer, h, mask: convolve(layer, h * mask[..., None], mask)
    ),
    "recurrence": create_sequence_case(create_recurrence, run_recurrence, pool_last),
    "masked LM": create_language_case("bert", predict_masked, **BERT),
    "layer dropout": create_language_case("opt", predict_next, layerdrop=0.1, **OPT),
}

DEPENDENT_CASES = {
    "batch size": create_table_case(losses=lambda losses, _: losses / len(losses)),
    "label count": create_table_case(losses=lambda losses, y: losses / (1 + (y > 0).sum())),
    "class weights": create_table_case(losses=lambda losses, y: losses * len(y) / y.bincount()[y]),
    "hardest half": create_table_case(losses=lambda losses, _: losses * (losses > losses.median())),
    "normalized losses": create_table_case(
        losses=lambda losses, _: losses / losses.detach().mean()
    ),
    "row weights": create_table_case(
        losses=lambda losses, y: losses * torch.linspace(1, 1.02, len(y))
    ),
    "centered inputs": create_table_case(lambda x: x - x.mean(0)),
    "scaled inputs": create_table_case(lambda x: x / x.std()),
    "1% of the next row": create_table_case(lambda x: x + x.roll(1, 0) / 100),
    "mixup": create_table_case(lambda x: x + x[torch.randperm(len(x))] / 8),
    "mixup by sorting": create_table_case(lambda x: x + x[torch.rand(len(x)).argsort()] / 8),
    "mixup by NumPy": create_table_case(lambda x: x + x[np.random.permutation(len(x))] / 8),
    "mixup in 1% of steps": create_table_case(lambda x: x + x.flip(0) * (random.random() < 0.01)),
    "2% of a detached mean": create_table_case(hidden=lambda h: h - h.detach().mean(0) / 50),
    "quantization by batch range": create_table_case(
        hidden=lambda h: h + ((h * (s := 127 / h.abs().max())).round() / s - h).detach()
    ),
    "centered gradient": create_table_case(hidden=center_gradient),
    "attention to padding": create_sequence_case(create_attention, lambda layer, h, _: layer(h)),
    "attention to padding, regression": create_sequence_case(
        create_attention, lambda layer, h, _: layer(h), criterion=regress
    ),
    "convolution over padding": create_sequence_case(create_convolution, convolve),
    "mean over padding": create_sequence_case(
        create_linear, lambda layer, h, _: layer(h), lambda h, _: h.mean(1)
    ),
    "recurrence over left padding": create_sequence_case(
        create_recurrence, run_recurrence, side="left"
    ),
    "masked LM without a mask": create_language_case(
        "bert", partial(predict_masked, has_mask=False), **BERT
    ),
    "loss on padding": create_language_case("opt", partial(predict_next, ignore_index=-100), **OPT),
}
