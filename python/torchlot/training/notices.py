"""Messages about where `fit` starts. They show nothing computed from the data."""

import numbers
import sys

from torch import Tensor

from torchlot._core import WeightUpdater
from torchlot.engine import PrivacyEngine


def print_notice(engine: PrivacyEngine, message: str) -> None:
    if engine.loader.sampler.rank == 0:
        print(f"torchlot: {message}", file=sys.stderr)


def get_optimizer_settings(updater: WeightUpdater) -> dict[str, str]:
    groups = updater.param_groups
    return {
        name if len(groups) == 1 else f"group {index}'s {name}": _format_setting(value)
        for index, group in enumerate(groups)
        for name, value in group.items()
        if name not in ("params", "param_names")
    }


def describe_resume(
    engine: PrivacyEngine,
    source: str,
    step: int,
    given_settings: dict[str, str],
    loaded_settings: dict[str, str],
) -> str:
    changes = ", ".join(
        f"{name}={value} (not {given_settings[name]})"
        for name, value in loaded_settings.items()
        if given_settings.get(name, value) != value
    )
    return (
        f"Resumed from {source} at step {step} of {engine.planned_steps}. The weights and the "
        f"settings of the optimizer and the scheduler come from that file{changes and ': '}"
        f"{changes}. The trainer's arguments set max_grad_norm={engine.max_grad_norm:g} and "
        f"noise_multiplier={engine.noise_multiplier:.4g}."
    )


def _format_setting(value: object) -> str:
    if isinstance(value, Tensor):
        value = value.tolist()
    return (
        f"{value:.6g}"
        if isinstance(value, numbers.Real) and not isinstance(value, bool)
        else f"{value}"
    )
