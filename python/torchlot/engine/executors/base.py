"""The interface of an executor."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from torchlot._core import GradientSink, Parameters
from torchlot.data import LogicalBatch


class Executor(Protocol):
    """Forward pass, backward pass, clipping and model validation. No noise and no collectives."""

    def describe_methods(self, parameters: Parameters) -> Mapping[str, str]:
        """How each parameter is clipped, by name. It must not depend on any sampled batch."""

    def compute_clipped_sum(
        self,
        batch: LogicalBatch,
        parameters: Parameters,
        max_grad_norm: float,
        on_gradient: GradientSink | None,
    ) -> list[Tensor]:
        """Returns each parameter's clipped sum, or else passes it to `on_gradient`.

        `on_gradient` gets each sum while later ones are still to be computed. Validation can raise
        even after the last one.
        """
