"""Per-example replacements for the two most common causes of cross-example dependence."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from torchlot._core import validate_integer

# Normalizing fewer channels at a single spatial position would discard most of the input.
_MIN_GROUP_SIZE = 4


def token_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    shift: bool = False,
    reduction: Literal["mean", "sum"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Computes each example's cross-entropy over its tokens, in shape `[B]` and float32 or wider.

    `logits` is `[B, T, classes]` and `labels` is `[B, T]`. Labels equal to `ignore_index` are
    excluded, and an example with only such labels has a loss of 0. With `shift`, each position
    predicts the next label, as in a causal language model.
    """
    if labels.dim() != 2 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits has {logits.dim()} dimensions and labels has {labels.dim()}, and their sizes "
            "must be [B, T, classes] and [B, T]: put the classes last"
        )
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}: use 'mean' or 'sum'")
    if shift:
        # Shift the labels, because slicing the logits would copy them.
        labels = F.pad(labels, (0, 1), value=ignore_index)[:, 1:]
    losses = F.cross_entropy(
        logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)),
        labels.flatten(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    sums = losses.view(labels.shape).sum(1)
    return sums if reduction == "sum" else sums / (labels != ignore_index).sum(1).clamp_min(1)


def replace_batch_norm(model: nn.Module, *, max_groups: int = 32) -> nn.Module:
    """Replaces each batch norm in `model` by a `GroupNorm`, in place, and returns the model.

    Each new layer reuses the `weight` and `bias` objects, and discards the running statistics. Its
    group count is the largest divisor of the channel count that is at most `max_groups` and leaves
    at least four channels per group. A `BatchNorm1d` gets one group.
    """
    max_groups = validate_integer("max_groups", max_groups)
    if isinstance(model, _BatchNorm):
        return _create_group_norm("model", model, max_groups)
    # Create all replacements first, so that an exception leaves the model unchanged.
    replacements = {
        module: _create_group_norm(name, module, max_groups)
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm)
    }
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, _BatchNorm):
            model.set_submodule(name, replacements[module])
    return model


def _create_group_norm(name: str, layer: _BatchNorm, max_groups: int) -> nn.Module:
    channel_count = layer.num_features
    limit = (
        1
        if isinstance(layer, nn.BatchNorm1d)
        else min(max_groups, channel_count // _MIN_GROUP_SIZE)
    )
    group_count = next(count for count in range(max(limit, 1), 0, -1) if channel_count % count == 0)
    norm = nn.GroupNorm(group_count, channel_count, layer.eps, layer.affine).train(layer.training)
    norm.weight, norm.bias = layer.weight, layer.bias
    if type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return norm
    # timm's BatchNormAct2d applies these two submodules after normalizing.
    if list(layer._modules) == ["drop", "act"]:
        return nn.Sequential(norm, *layer.children()).train(layer.training)
    raise ValueError(
        f"'{name}' is a {type(layer).__name__}, a batch norm that overrides forward(), which a "
        "GroupNorm would not run. Replace that layer manually."
    )
