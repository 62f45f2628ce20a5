"""The dtype and memory layout of gradients."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor


def get_sum_dtype(parameters: Iterable[Tensor]) -> torch.dtype:
    """Returns the dtype that holds the clipped sums of all `parameters`: float32 or wider."""
    return functools.reduce(torch.promote_types, (p.dtype for p in parameters), torch.float32)


def set_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor]) -> None:
    """Sets each `.grad`, with its parameter's dtype and strides. Fused optimizers assume both."""
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient.dtype != parameter.dtype or gradient.stride() != parameter.stride():
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient
