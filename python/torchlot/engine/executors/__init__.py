"""Executors, which compute the clipped gradient sum of a batch."""

from torchlot.engine.executors.base import Executor
from torchlot.engine.executors.eager import EagerExecutor

__all__ = ["EagerExecutor", "Executor"]
