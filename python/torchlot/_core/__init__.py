"""The compiled extension, and utilities that every other package uses."""

from torchlot._core.arguments import (
    add_error_context,
    key_from_seed,
    validate_clip_norm,
    validate_delta,
    validate_integer,
    validate_positive,
    validate_state_format,
)
from torchlot._core.gradients import get_sum_dtype, set_gradients
from torchlot._core.interfaces import GradientShard, GradientSink, LossFunction, Parameters
from torchlot._core.native import _C, PrivacyError, cmake_prefix_path, library_path
from torchlot._core.optimizers import WeightUpdater, get_state_dicts, wrap_in_list
from torchlot._core.process_group import broadcast_from_rank_0, get_rank_and_world_size
from torchlot._core.reentrancy import ReentrancyGuard
from torchlot._core.rng import RngManager, get_rng_states, seed_worker, set_rng_states
from torchlot._core.snapshots import (
    ChangeFlag,
    TensorSnapshot,
    compare_trees,
    compute_checksums,
    read_any_async,
)

__all__ = [
    "_C",
    "ChangeFlag",
    "GradientShard",
    "GradientSink",
    "LossFunction",
    "Parameters",
    "PrivacyError",
    "ReentrancyGuard",
    "RngManager",
    "TensorSnapshot",
    "WeightUpdater",
    "add_error_context",
    "broadcast_from_rank_0",
    "cmake_prefix_path",
    "compare_trees",
    "compute_checksums",
    "get_rank_and_world_size",
    "get_rng_states",
    "get_state_dicts",
    "get_sum_dtype",
    "key_from_seed",
    "library_path",
    "read_any_async",
    "seed_worker",
    "set_gradients",
    "set_rng_states",
    "validate_clip_norm",
    "validate_delta",
    "validate_integer",
    "validate_positive",
    "validate_state_format",
    "wrap_in_list",
]
