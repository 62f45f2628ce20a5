"""Batch samplers: Poisson for private training, and stratified for non-private training."""

import numbers
from collections.abc import Sequence

from torchlot._core import _C, validate_integer, validate_positive
from torchlot.data.stream_sampler import StreamSampler
from torchlot.data.streams import Stream


class PoissonSampler(StreamSampler):
    """Includes each example of stream `s` in a batch independently, with probability `rates[s]`.

    Privacy amplification by sampling requires that, and requires the batches to stay secret: a
    `seed` that others know voids the guarantee. By default the key comes from operating-system
    entropy, is never stored, and is not inherited by a copy or a forked process.

    `streams` is a dataset's size, or a list of concatenated `Stream`s. With `max_batch_size`, a
    sample larger than `caps[s]` is truncated at random, which the accountant includes in epsilon.
    Batch sizes are global: the ranks' batches are disjoint, and their union does not depend on
    `world_size`.
    """

    def __init__(
        self,
        streams: int | Sequence[Stream],
        expected_batch_size: float,
        *,
        steps: int | None = None,
        max_batch_size: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._expected_batch_size = validate_positive("expected_batch_size", expected_batch_size)
        self._max_batch_size = (
            None if max_batch_size is None else validate_integer("max_batch_size", max_batch_size)
        )
        super().__init__(streams, steps, seed, rank, world_size)

    @property
    def max_batch_size(self) -> int | None:
        return self._max_batch_size

    @property
    def rates(self) -> list[float]:
        return self._core.get_rates()

    @property
    def caps(self) -> list[int] | None:
        return self._core.get_caps() or None

    @property
    def seeded(self) -> bool:
        return self._seed is not None

    def validate_not_forked(self) -> None:
        """Raises `PrivacyError` if this sampler is seeded, and was created in another process."""
        self._core.validate_not_forked()

    def skip_consumed_steps(self, consumed_step_count: int = 0) -> None:
        """Moves past every batch that a private step has used, even after a rewind."""
        self._core.skip_consumed_steps(consumed_step_count)

    def _create_settings(self) -> _C.PoissonSettings:
        return _C.PoissonSettings(self._expected_batch_size, self._max_batch_size)


class StratifiedSampler(StreamSampler):
    """Batches of `batch_size` rows that follow the mixture weights. They are not private.

    In each batch, and in each rank's part of it, a stream has the floor or the ceiling of its
    share, and its cumulative count stays within 4 examples of exact. With `method="per_stream"`
    each batch is from one stream, and cumulative counts stay within 4 batches.

    Each stream is read as a sequence of permutations, so every example occurs once before any
    occurs twice. A batch that spans two permutations may contain an example twice.
    `shuffle_block_size` reads shuffled blocks of that many consecutive examples, for sharded
    storage.

    Batch sizes are global, and the global batch does not depend on `world_size`.
    """

    def __init__(
        self,
        streams: int | Sequence[Stream],
        batch_size: int,
        *,
        steps: int | None = None,
        method: str = "stratified",
        shuffle_block_size: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(seed, numbers.Integral):
            raise ValueError(f"seed is {seed!r}: use an integer, the same on every rank")
        self._batch_size: int = validate_integer("batch_size", batch_size)
        # C++ validates it, and accepts only UTF-8.
        self._method: str = str(method).encode(errors="backslashreplace").decode()
        self._shuffle_block_size: int | None = (
            None
            if shuffle_block_size is None
            else validate_integer("shuffle_block_size", shuffle_block_size)
        )
        super().__init__(streams, steps, int(seed), rank, world_size)

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def method(self) -> str:
        return self._method

    @property
    def shuffle_block_size(self) -> int | None:
        return self._shuffle_block_size

    def _create_settings(self) -> _C.StratifiedSettings:
        return _C.StratifiedSettings(
            self._batch_size, self._method, self._shuffle_block_size, str(self._seed)
        )
