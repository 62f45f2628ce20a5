"""`DPTrainer`: the optimizer step, the fit loop and checkpoints."""

from torchlot.training.trainer import DPTrainer

__all__ = ["DPTrainer"]
