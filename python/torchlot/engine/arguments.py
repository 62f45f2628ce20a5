"""Validates an engine's arguments before any step is recorded."""

from torch import nn

from torchlot._core import PrivacyError, get_rank_and_world_size
from torchlot.data import DataLoader, PoissonSampler


def validate_argument_types(model: object, loss_fn: object, loader: object) -> None:
    if type(loader) is not DataLoader:
        raise PrivacyError(
            f"loader is a {type(loader).__module__}.{type(loader).__name__}, whose batches "
            "cannot be accounted for: use torchlot.DataLoader(dataset, "
            "torchlot.PoissonSampler(len(dataset), expected_batch_size)). Shuffling is not "
            "Poisson sampling."
        )
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is {model!r}: use a torch.nn.Module")
    if not callable(loss_fn) or type(loss_fn).__module__ == nn.modules.loss.__name__:
        raise ValueError(
            f"loss_fn is {loss_fn!r}: use a function of (model, data) that runs the model and "
            "returns one loss per example"
        )


def validate_sampler_rank(sampler: PoissonSampler) -> None:
    rank, world_size = get_rank_and_world_size()
    if (sampler.rank, sampler.world_size) != (rank, world_size):
        raise PrivacyError(
            f"The sampler is for rank {sampler.rank} of world_size {sampler.world_size}, but this "
            f"process is rank {rank} of {world_size}: omit rank and world_size, and create the "
            "sampler after initializing any process group."
        )
