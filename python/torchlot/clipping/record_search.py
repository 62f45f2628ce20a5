"""Finds the records that make a batch non-finite, by testing ever smaller groups."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchlot._core import _C
from torchlot.clipping.gradients import ClippedSum
from torchlot.clipping.non_finite import is_non_finite_error, validate_gradients, validate_losses

# The search splits each failing group into this many parts. Its worst case is 4/3 trials a record.
_SEARCH_FAN_OUT = 4


def find_non_finite_records(
    records: list[Any],
    compute_losses: Callable[[list[Any]], Tensor],
    parameters: Mapping[str, Tensor],
) -> set[int]:
    """Returns indices of `records` that make a batch of two copies of themselves non-finite.

    One such record can conceal others, so search the remaining records again if their batch fails.
    """

    def find_suspects(indices: list[int]) -> list[int]:
        # The copy reveals a record that is finite alone, but makes other rows non-finite.
        rows = indices * 2 if len(indices) == 1 else indices
        losses = compute_losses([records[index] for index in rows])
        try:
            if losses.requires_grad:
                _validate_batch(losses, parameters)
        except _C.InseparableError as error:
            if is_non_finite_error(error):
                flags = zip(indices, losses.isfinite().tolist(), strict=False)
                return [index for index, is_finite in flags if not is_finite] or indices
        return []

    def search_group(indices: list[int]) -> set[int]:
        suspects = find_suspects(indices)
        if len(indices) == 1 or not suspects:
            return set(suspects)
        return search_parts(suspects) or search_parts(sorted(set(indices) - set(suspects)))

    def search_parts(indices: list[int]) -> set[int]:
        size = max(math.ceil(len(indices) / _SEARCH_FAN_OUT), 1)
        parts = (indices[start : start + size] for start in range(0, len(indices), size))
        return set().union(*map(search_group, parts))

    return search_group(list(range(len(records))))


def _validate_batch(losses: Tensor, parameters: Mapping[str, Tensor]) -> None:
    """Clipping rejects a graph that is unsafe to differentiate. The mask skips its slow path."""
    validate_losses(losses)
    ClippedSum(parameters.items(), 1.0).add(
        losses,
        torch.zeros(len(losses), dtype=torch.bool),
        retain_graph=True,
        after_backward=partial(validate_gradients, losses, list(parameters.values())),
    )
