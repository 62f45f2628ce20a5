"""The input shapes and the torch baseline of the `clipped_sum` benchmarks."""

import torch
from torch import Tensor

# (example count, width of each tensor)
CLIPPING_SHAPES = [
    (256, [1024, 16, 8192, 32, 16_384, 32, 320, 10]),
    (64, [2**20]),
    (32, [65_536, 256] * 54 + [256] * 4),
    (65_536, [200]),
]


def compute_reference_clipped_sum(grads: list[Tensor]) -> list[Tensor]:
    norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads], 1).norm(dim=1)
    factors = (1 / (norms + 1e-6)).clamp(max=1)
    return [torch.einsum("b,b...->...", factors, grad) for grad in grads]
