"""The types that executors, mechanisms and parallel strategies exchange."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

# The trained parameters by name, in the model's order.
Parameters = Mapping[str, Tensor]
# Maps (model, collated data) to one loss per example.
LossFunction = Callable[[Any, Any], Tensor]
# Receives each parameter's clipped sum once, in parameter order.
GradientSink = Callable[[Tensor], None]


class ShardLayout(Protocol):
    """Converts between this rank's elements, one block per bucket, and one tensor per parameter."""

    def expand_local_shard(self, blocks: Iterable[Tensor]) -> list[Tensor]:
        """The elements of other ranks are zero."""

    def select_local_shard(self, tensors: Iterable[Tensor]) -> Tensor:
        """Returns one row per bucket."""


class GradientShard(NamedTuple):
    """The elements of the global clipped sum that this rank owns, before noise."""

    # Each bucket is sent as soon as it has its noise.
    buckets: list[list[Tensor]]
    # None if the only bucket holds the complete sum of every parameter.
    layout: ShardLayout | None = None
