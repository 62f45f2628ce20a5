"""Random projections of gradients, so that several can be compared in the memory of one."""

import math

import torch
from torch import Tensor

_MAX_UNPROJECTED_SIZE = 2**16
# With 32 rows, the probability of underestimating a distance by a factor of 3 is below 1e-9.
_PROJECTION_ROW_COUNT = 32


def compute_sketch(tensor: Tensor) -> Tensor:
    """Applies a linear map that approximately preserves norms, and is fixed for each `numel`."""
    values = tensor.flatten()
    if len(values) <= _MAX_UNPROJECTED_SIZE:
        return values
    side = math.isqrt(len(values))
    square, remainder = values.split([side * side, len(values) - side * side])
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(_PROJECTION_ROW_COUNT, side, generator=generator, device="cpu")
    projection = projection.to(values) / math.sqrt(_PROJECTION_ROW_COUNT)
    with torch.autocast(values.device.type, enabled=False):
        return torch.cat([(projection @ square.view(side, side)).flatten(), remainder])
