"""Faults to inject into the engine. Each function takes a `pytest.MonkeyPatch`."""

import math

import torch

from torchlot import GaussianNoise, PoissonSampler
from torchlot._core.native import _C
from torchlot.engine.executors import eager
from torchlot.mechanisms import DPSGD


def inject_halved_noise(patch):
    add = GaussianNoise.add_
    patch.setattr(
        GaussianNoise,
        "add_",
        lambda self, sums, std, **options: add(self, sums, std / 2, **options),
    )


def inject_unrounded_noise(patch):
    """The noisy sum keeps its low bits, as in release 0.1.0."""
    generator = torch.Generator().manual_seed(0)

    def add_unrounded_noise(_, sums, std, scale):
        for tensor in sums:
            tensor.add_(std * torch.randn(tensor.shape, generator=generator)).mul_(scale)

    patch.setattr(GaussianNoise, "add_", add_unrounded_noise)


def inject_disabled_clipping(patch):
    create_sum = eager.ClippedSum
    patch.setattr(eager, "ClippedSum", lambda params, _: create_sum(params, math.inf))


def inject_doubled_rate(patch):
    """The sampler samples at twice the rate that it reports, which is at most 1/2."""
    get_rates = PoissonSampler.rates.fget
    get_batch_size = PoissonSampler.expected_batch_size.fget
    overrides = {
        "_create_settings": lambda self: _C.PoissonSettings(
            min(2 * self._expected_batch_size, sum(stream.size for stream in self.streams)), None
        ),
        "rates": property(lambda self: [rate / 2 for rate in get_rates(self)]),
        "expected_batch_size": property(lambda self: get_batch_size(self) / 2),
    }
    for name, value in overrides.items():
        patch.setattr(PoissonSampler, name, value)


def inject_noise_reuse_across_steps(patch):
    add = GaussianNoise.add_
    patch.setattr(
        GaussianNoise,
        "add_",
        lambda _, *args, **options: add(GaussianNoise(seed=0), *args, **options),
    )


def inject_noise_reuse_across_ranks(patch):
    """Ranks that share a seed each read its stream from the start."""
    add_noise_ = DPSGD.add_noise_
    patch.setattr(
        DPSGD,
        "add_noise_",
        lambda self, shard, *args: add_noise_(self, shard._replace(layout=None), *args),
    )


def inject_unmasked_padding_row(patch):
    split_and_pad = PoissonSampler.split_and_pad

    def unmask_first_padding_row(*args):
        return [
            (indices, torch.arange(len(mask)) <= mask.sum(), stream)
            for indices, mask, stream in split_and_pad(*args)
        ]

    patch.setattr(PoissonSampler, "split_and_pad", unmask_first_padding_row)
