"""Discards TorchScript's optimized plans, whose fused autograd nodes clipping cannot analyze."""

from typing import Any

import torch
from torch import Tensor, nn

from torchlot._core import LossFunction
from torchlot.clipping import iterate_upstream_nodes


def prevent_script_fusion(loss_fn: LossFunction, model: nn.Module) -> LossFunction:
    """Wraps `loss_fn` if `model` has scripted modules, which other calls may have optimized."""
    scripts = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
    if not scripts:
        return loss_fn

    def compute_unfused_losses(model: Any, data: Any) -> Tensor:
        losses = loss_fn(model, data)
        if not (isinstance(losses, Tensor) and _is_fused(losses)):
            return losses
        # An optimized plan is used even with optimization disabled. Building a new plan takes
        # milliseconds, so the cache is flushed only when the graph has a fused node.
        for script in scripts:
            for name in script._c._method_names():
                script._c._get_method(name)._debug_flush_compilation_cache()
        return loss_fn(model, data)

    return compute_unfused_losses


def _is_fused(losses: Tensor) -> bool:
    return any(
        node.name().endswith("DifferentiableGraphBackward")
        for node in iterate_upstream_nodes(losses)
    )
