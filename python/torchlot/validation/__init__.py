"""Checks that a model treats its examples independently and stores no data."""

from torchlot.validation.model_state import CopyOnWriteError, ModelStateGuard
from torchlot.validation.per_example import replace_batch_norm, token_cross_entropy
from torchlot.validation.validator import ModelValidator, StepValidator

__all__ = [
    "CopyOnWriteError",
    "ModelStateGuard",
    "ModelValidator",
    "StepValidator",
    "replace_batch_norm",
    "token_cross_entropy",
]
