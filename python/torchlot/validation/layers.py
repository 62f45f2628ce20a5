"""Rejects the standard layers that are known to violate the privacy guarantee."""

from collections.abc import Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from torchlot._core import PrivacyError


def validate_layers(modules: Mapping[str, nn.Module], requires_independence: bool) -> None:
    """Raises a `PrivacyError` that names the first such layer in `modules`, and the fix."""
    for name, module in modules.items():
        label = f"{type(module).__name__} '{name}'" if name else type(module).__name__
        if isinstance(module, _BatchNorm):
            has_running_stats = module.running_mean is not None
            if module.training if has_running_stats else requires_independence:
                raise PrivacyError(
                    f"{label} causes cross-example dependence: it normalizes with batch "
                    "statistics. Replace it with GroupNorm, as torchlot.replace_batch_norm(model) "
                    "does, or call eval() on it to use its pretrained statistics."
                )
        elif isinstance(module, _InstanceNorm):
            if module.training and module.track_running_stats:
                raise PrivacyError(
                    f"{label} stores running statistics of the data, without noise. Pass "
                    "track_running_stats=False."
                )
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise PrivacyError(
                f"{label} has max_norm={module.max_norm}, so it renormalizes the rows that the "
                "data indexes, without noise. Pass max_norm=None."
            )
