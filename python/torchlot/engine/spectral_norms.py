"""Spectral normalization runs a power iteration in each forward pass, which writes to its buffers.

The estimate of a parameter's norm depends on that parameter only. The engine therefore runs the
iteration once per step, before it reads any data, and disables it while the model runs. The norm of
any other tensor may depend on data, so validation rejects that write like any other.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


class _NormEstimate(NamedTuple):
    norm: Any
    buffer_owner: nn.Module
    update_estimate: Callable[[], object]


def has_spectral_norm(model: nn.Module) -> bool:
    return any(_iterate_estimates(model))


@contextlib.contextmanager
def run_power_iteration(model: nn.Module) -> Iterator[None]:
    """Updates the estimates on entry and freezes them. If the block raises, they are restored."""
    estimates = list(_iterate_estimates(model))
    iteration_counts = [estimate.norm.n_power_iterations for estimate in estimates]
    snapshots = [
        (buffer, buffer.clone())
        for estimate in estimates
        for buffer in estimate.buffer_owner.buffers(recurse=False)
    ]
    try:
        for estimate in estimates:
            with torch.no_grad():
                estimate.update_estimate()
            estimate.norm.n_power_iterations = 0
        yield
    except BaseException:
        for buffer, values in snapshots:
            buffer.copy_(values)
        raise
    finally:
        for estimate, count in zip(estimates, iteration_counts, strict=True):
            estimate.norm.n_power_iterations = count


def _iterate_estimates(model: nn.Module) -> Iterator[_NormEstimate]:
    """torch implements spectral normalization both as a parametrization and as a hook."""
    for module in model.modules():
        first = module[0] if isinstance(module, ParametrizationList) else None
        # A vector's norm is exact, and has no estimate.
        if isinstance(first, _SpectralNorm) and hasattr(first, "_u"):
            yield _NormEstimate(first, first, partial(first, module.original))
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm) and f"{hook.name}_orig" in module._parameters:
                update_estimate = partial(hook.compute_weight, module, module.training)
                yield _NormEstimate(hook, module, update_estimate)
