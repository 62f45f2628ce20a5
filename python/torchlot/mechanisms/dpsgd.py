"""DP-SGD: independent Gaussian noise at every step, over Poisson-sampled batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchlot._core import GradientShard, Parameters, get_sum_dtype, validate_clip_norm
from torchlot.accounting import SampledGaussianEvent, get_privacy_events, resolve_noise_multiplier
from torchlot.data import PoissonSampler
from torchlot.mechanisms.base import Mechanism
from torchlot.mechanisms.budget import PrivacyBudget
from torchlot.noise import GaussianNoise

# No noise sample exceeds this many standard deviations.
_MAX_NOISE_MAGNITUDE = 12


class DPSGD(Mechanism):
    """If `noise_multiplier` is None, it is calibrated to `budget`."""

    def __init__(
        self,
        sampler: PoissonSampler,
        budget: PrivacyBudget,
        max_grad_norm: Any,
        noise_multiplier: Any,
        seed: int | None,
    ) -> None:
        self.max_grad_norm = validate_clip_norm(max_grad_norm)
        self._noise = GaussianNoise(seed)
        self.noise_multiplier = resolve_noise_multiplier(
            sampler, budget.epsilon, noise_multiplier, budget.planned_steps, budget.delta
        )
        self._events = get_privacy_events(sampler, self.noise_multiplier)
        self._scale = 1 / sampler.expected_batch_size
        self._valid_dtypes: set[torch.dtype] = set()

    def validate_parameters(self, parameters: Parameters) -> None:
        for dtype in {parameter.dtype for parameter in parameters.values()} - self._valid_dtypes:
            sum_dtype = torch.promote_types(dtype, torch.float32)
            max_noise = _MAX_NOISE_MAGNITUDE * self.noise_multiplier * self.max_grad_norm
            # An overflow would reveal the sum. Without noise, a huge norm just disables clipping.
            example_count = sum(event.size for event in self._events) if max_noise else 1
            for limit_dtype, magnitude in (
                (sum_dtype, example_count * self.max_grad_norm + max_noise),
                (dtype, max_noise * self._scale),
            ):
                if magnitude > torch.finfo(limit_dtype).max:
                    raise ValueError(
                        f"max_grad_norm={self.max_grad_norm:g} with noise_multiplier="
                        f"{self.noise_multiplier:g} can overflow {limit_dtype}: use smaller "
                        "values, or parameters of a wider dtype"
                    )
            self._valid_dtypes.add(dtype)

    def get_privacy_events(self) -> list[SampledGaussianEvent]:
        return self._events

    def add_noise_(
        self, shard: GradientShard, parameters: Parameters, step: int
    ) -> Iterator[list[Tensor]]:
        std = self.noise_multiplier * self.max_grad_norm
        self._noise.skip_to(step)
        if shard.layout is None or not self._noise.seeded:
            for bucket in shard.buckets:
                self._noise.add_(bucket, std, scale=self._scale)
                yield bucket
            return
        # A seed gives every rank the same stream. Each rank adds the noise of a single process and
        # keeps its own elements, so the noise is independent of world size and bucket size. The
        # sums go through the kernel, since noise that is added after rounding would expose them.
        views = shard.layout.expand_local_shard(block for (block,) in shard.buckets)
        sums = [
            torch.empty_like(parameter, dtype=get_sum_dtype([parameter])).copy_(view)
            for parameter, view in zip(parameters.values(), views, strict=True)
        ]
        del views
        self._noise.add_(sums, std, scale=self._scale)
        local_shard = shard.layout.select_local_shard(sums)
        del sums
        for block in local_shard:
            yield [block]
