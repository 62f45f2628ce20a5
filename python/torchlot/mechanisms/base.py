"""The interface of a noise mechanism."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from torchlot._core import GradientShard, Parameters
from torchlot.accounting import SampledGaussianEvent


class Mechanism(Protocol):
    """Noise, together with the accounting that is valid for it."""

    max_grad_norm: float
    noise_multiplier: float

    def validate_parameters(self, parameters: Parameters) -> None:
        """Raises ValueError if a noisy sum or a gradient could overflow its dtype."""

    def get_privacy_events(self) -> list[SampledGaussianEvent]:
        """Returns the accounting parameters of one step, for each stream of the sampler."""

    def add_noise_(
        self, shard: GradientShard, parameters: Parameters, step: int
    ) -> Iterator[list[Tensor]]:
        """Adds noise to each bucket in place, divides by the expected batch size, and yields it.

        The iterator is lazy, so that a bucket is in transit while the next one gets its noise.
        """
