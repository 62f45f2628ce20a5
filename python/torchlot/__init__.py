"""Differentially private training for PyTorch."""

from torchlot import accounting
from torchlot._core import PrivacyError, cmake_prefix_path, library_path
from torchlot.clipping import clipped_grad
from torchlot.data import (
    Batch,
    DataLoader,
    EmptySafeCollate,
    PoissonSampler,
    StratifiedSampler,
    Stream,
)
from torchlot.engine import PrivacyEngine
from torchlot.noise import GaussianNoise
from torchlot.ops import add_noise_, clipped_sum, example_norms, pad_to_multiple, segment_reduce
from torchlot.tools import Audit, Budget, Simulation, audit, budget, simulate
from torchlot.training import DPTrainer
from torchlot.validation import replace_batch_norm, token_cross_entropy

__all__ = [
    "Audit",
    "Batch",
    "Budget",
    "DPTrainer",
    "DataLoader",
    "EmptySafeCollate",
    "GaussianNoise",
    "PoissonSampler",
    "PrivacyEngine",
    "PrivacyError",
    "Simulation",
    "StratifiedSampler",
    "Stream",
    "accounting",
    "add_noise_",
    "audit",
    "budget",
    "clipped_grad",
    "clipped_sum",
    "cmake_prefix_path",
    "example_norms",
    "library_path",
    "pad_to_multiple",
    "replace_batch_norm",
    "segment_reduce",
    "simulate",
    "token_cross_entropy",
]
