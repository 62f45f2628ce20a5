"""Loads a sampler's batches, padded and masked."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Generic

import torch
from typing_extensions import TypeVar

from torchlot._core import PrivacyError, RngManager
from torchlot.data.batches import Batch, BatchPrefetcher, BatchSource
from torchlot.data.dataset_checks import validate_indexable, validate_stream_boundaries
from torchlot.data.device_batches import DevicePrefetcher
from torchlot.data.samplers import PoissonSampler
from torchlot.data.stream_sampler import StreamSampler

_BATCHING_OPTIONS = ("batch_size", "shuffle", "batch_sampler", "drop_last")

_SamplerT = TypeVar("_SamplerT", bound=StreamSampler, default=PoissonSampler)


class DataLoader(Generic[_SamplerT]):
    """Yields a `Batch` for each step of `sampler`, padded to a multiple of `padding_multiple`.

    That is 32 by default for a `PoissonSampler`, and 1 for a `StratifiedSampler`. The sampled rows
    come first, and padding rows copy the first of them. An empty batch is `padding_multiple`
    copies of record 0, all masked. Other options are passed to `torch.utils.data.DataLoader`.

    In-memory tensors are gathered in this process regardless of `num_workers`, unless there is a
    `collate_fn` or a `worker_init_fn` to run.
    """

    def __init__(
        self,
        dataset: Any,
        sampler: _SamplerT,
        *,
        padding_multiple: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(sampler, StreamSampler):
            raise PrivacyError(
                f"sampler is a {type(sampler).__name__}, which cannot be accounted for: "
                "use torchlot.PoissonSampler(len(dataset), expected_batch_size), or, without "
                "privacy, torchlot.StratifiedSampler(len(dataset), batch_size)"
            )
        validate_indexable(dataset)
        for name in _BATCHING_OPTIONS:
            if name in options:
                raise ValueError(
                    f"{name}={options[name]!r} is not supported, since the sampler forms the "
                    "batches: omit it"
                )
        if not options.get("in_order", True):
            raise ValueError("in_order=False would pair batches with the wrong masks: omit it")
        self._sampler = sampler
        self._has_default_padding = padding_multiple is None
        options = {name: value for name, value in options.items() if value is not None}
        self._source = BatchSource(
            dataset, sampler, sampler.resolve_padding_multiple(padding_multiple), options
        )
        self._source.validate_length()
        validate_stream_boundaries(dataset, sampler.streams)
        # Creating a torch loader also validates the options.
        self._collate_fn = self._source.create_torch_loader([], first_step=0).collate_fn
        self._persistent_prefetcher = (
            BatchPrefetcher(self._source) if options.get("persistent_workers") else None
        )

    @property
    def dataset(self) -> Any:
        return self._source.dataset

    @property
    def sampler(self) -> _SamplerT:
        return self._sampler

    @property
    def padding_multiple(self) -> int:
        return self._source.padding_multiple

    @property
    def collate_fn(self) -> Any:
        return self._collate_fn

    @property
    def num_workers(self) -> int:
        return int(self._source.options.get("num_workers", 0))

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Batch]:
        prefetcher = self._persistent_prefetcher or BatchPrefetcher(self._source)
        for _ in range(self.sampler.begin_epoch()):
            (batch,) = prefetcher.get_next_batch().microbatches
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state. Its position excludes prefetched batches."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As in torchdata's `StatefulDataLoader`, an empty state changes nothing."""
        if state != {}:
            self.sampler.load_state_dict(state)

    def create_prefetcher(
        self, microbatch_size: int | None, rng_manager: RngManager, device: torch.device
    ) -> BatchPrefetcher:
        """Returns the batches for private steps on `device`. `rng_manager` seeds its workers."""
        source = self.create_source(microbatch_size, rng_manager, device)
        if device.type == "cuda":
            return DevicePrefetcher(source, device)
        return BatchPrefetcher(source)

    def create_source(
        self, microbatch_size: int | None, rng_manager: RngManager, device: torch.device
    ) -> BatchSource:
        """Returns this loader's settings, with the padding of private steps on `device`."""
        multiple = max(self.padding_multiple, 2)
        if self._has_default_padding:
            rank_batch_size = self.sampler.expected_batch_size / self.sampler.world_size
            multiple = choose_padding_multiple(rank_batch_size, device)
        return dataclasses.replace(
            self._source,
            padding_multiple=multiple,
            microbatch_size=microbatch_size,
            rng_manager=rng_manager,
        )


def choose_padding_multiple(batch_size: float, device: torch.device) -> int:
    """A padding row costs as much as a sampled row at every step, but a new shape costs once."""
    if device.type != "cuda":
        return min(max(int(batch_size) // 32, 2), 32)
    # The first bound limits the mean padding to 2%. The second is about half a standard deviation
    # of the batch size, which gives a dozen shapes for cuDNN to plan.
    limit = min(1 + batch_size / 25, max(math.sqrt(batch_size) / 2, 32))
    return 1 << int(math.log2(limit))
