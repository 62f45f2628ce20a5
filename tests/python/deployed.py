"""Modules for the tests of TorchScript, the compilers and C++."""

import torch
from torch import Tensor, nn

import torchlot


class AllOperators(nn.Module):
    """Only the first result is differentiable."""

    def forward(self, data: Tensor, offsets: Tensor, mask: Tensor):
        pooled = torchlot.segment_reduce(data, offsets, "max", empty=0)
        pooled = pooled + torchlot.segment_reduce(data, offsets, "mean")
        grads = [data.detach(), data.detach().t()[0]]
        sums = torchlot.clipped_sum(grads, 0.5, mask)
        padded, padding_mask = torchlot.pad_to_multiple(offsets, 4)
        widened = torchlot.segment_reduce(data.detach(), offsets, dtype=torch.float64)
        scaled = data.detach().clone()
        torchlot.add_noise_(scaled, 0.0, scale=2.0)
        return (
            pooled,
            torchlot.example_norms(grads, mask),
            sums[0],
            sums[1],
            padded,
            padding_mask,
            widened,
            scaled,
        )


def make_operator_inputs(row_count, requires_grad=False, device="cpu"):
    offsets = torch.tensor([0, *range(0, row_count, 3)], device=device)
    data = torch.randn(row_count, 3, device=device, requires_grad=requires_grad)
    return data, offsets, torch.arange(row_count, device=device) != 1


class NoiseProbe(nn.Module):
    """Noise calls that a compiler could deduplicate, constant-fold or eliminate."""

    def __init__(self):
        super().__init__()
        self.register_buffer("stored", torch.zeros(50, dtype=torch.float64))

    def forward(self, x: Tensor):
        first, second = x * 1, x * 1
        torchlot.add_noise_(first, 1.0)
        torchlot.add_noise_(second, 1.0)
        constant = torch.zeros(50, dtype=torch.float64, device=x.device)
        torchlot.add_noise_(constant, 1.0)
        single = torch.tensor([0.0], dtype=torch.float64)
        for exponent in range(5):  # one rounded sample has too few bits to be unique
            torchlot.add_noise_(single, 0.01**exponent)
        stored, base = self.stored.clone(), x + 0
        torchlot.add_noise_(stored, 1.0)
        torchlot.add_noise_(base.view(5, 10), 1.0)
        # Arithmetic, to detect a read that is reordered before its write.
        return first * 2, second * 2, constant * 2, single * 2, stored * 2, base * 2


class GeneratorProbe(nn.Module):
    """The same for a generator, which is Python's or TorchScript's."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, x: Tensor):
        first, second, constant = x * 1, x * 1, torch.zeros(50, dtype=x.dtype, device=x.device)
        self.noise.add_([first], 1.0)
        self.noise.add_([second], 1.0)
        self.noise.add_([constant], 1.0)
        return constant * 2, second * 2, first * 2


def assert_all_distinct(samples):
    """No window of values is repeated, and none is zero, as it would be without noise.

    Rounded noise repeats single values by chance, so its windows have up to 8 of them.
    """
    windows = []
    for sample in samples:
        length = min(sample.numel(), 8) if sample.is_floating_point() else 1
        windows += map(tuple, sample.detach().flatten().unfold(0, length, 1).tolist())
    assert all(map(any, windows))
    assert len(set(windows)) == len(windows)
