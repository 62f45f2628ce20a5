"""Secure Gaussian noise."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchlot._core import _C, PrivacyError, key_from_seed
from torchlot.ops import add_noise_in_graph, validate_noise_tracing


class GaussianNoise:
    """Gaussian noise from ChaCha. No two calls or elements share a sample, even across a fork.

    By default each call has a key from operating-system entropy, independent of
    `torch.manual_seed`. With a `seed` the noise is reproducible, and the seed must stay secret.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seeded = seed is not None
        self._generator = _C.GaussianNoise(None if seed is None else key_from_seed(seed))
        self._handle = self._generator.handle

    @property
    def seeded(self) -> bool:
        return self._seeded

    def add_(self, tensors: Tensor | Iterable[Tensor], std: float, *, scale: float = 1.0) -> None:
        """Sets each element x to `(x + std * z) * scale`, in place and in one pass.

        Before scaling, the sum is rounded to a multiple of the power of two in
        (std / 32, std / 16], so that its low bits do not reveal x. With `std=0` it is not rounded.
        """
        targets = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if torch.compiler.is_dynamo_compiling():
            add_noise_in_graph(targets, std, scale, self._handle)
        else:
            validate_noise_tracing(targets)
            self._generator.add_(targets, std, scale)

    def skip_to(self, call_count: int) -> None:
        """Advances a seeded generator to its state after `call_count` calls. It never rewinds."""
        self._generator.skip_to(call_count)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._seeded:
            raise PrivacyError(
                "A copy of a seeded GaussianNoise would repeat its noise: make one with another "
                "seed"
            )
        return GaussianNoise, ()
