"""The planned step count, and the limit on epsilon."""

import math
import warnings
from typing import Any

from torchlot._core import PrivacyError, validate_delta, validate_positive
from torchlot.accounting import MAX_STEPS
from torchlot.mechanisms.ledger import Ledger


class PrivacyBudget:
    """If `epsilon` is None, steps beyond `planned_steps` are allowed."""

    def __init__(self, epsilon: Any, delta: Any, epochs: Any, steps_per_epoch: int) -> None:
        self.epsilon = epsilon
        self.delta = validate_delta(delta)
        step_count = validate_positive("epochs", epochs) * steps_per_epoch
        if step_count > MAX_STEPS:
            raise ValueError(
                f"epochs * len(loader) is {step_count:,.0f}: plan at most {MAX_STEPS:,} steps"
            )
        self.planned_steps = max(round(step_count), 1)

    def warn_if_delta_is_large(self, dataset_size: int) -> None:
        if self.delta >= 1 / dataset_size:
            warnings.warn(
                f"delta={self.delta:g} is at least 1 / len(dataset) = {1 / dataset_size:.3g}. A "
                "mechanism that publishes a random record meets such a guarantee: use a delta "
                "well below that.",
                stacklevel=2,
            )

    def validate_next_step(self, steps_taken: int) -> None:
        if self.epsilon is not None and steps_taken >= self.planned_steps:
            raise PrivacyError(
                f"The budget of epsilon={self.epsilon} is spent: it covers {self.planned_steps} "
                "steps. To train for longer, start a run with a larger epochs=."
            )
        if steps_taken >= MAX_STEPS:
            raise PrivacyError(
                f"The ledger is at its limit of {MAX_STEPS:,} steps: take fewer steps, with a "
                "larger expected_batch_size"
            )

    def validate_ledger(self, ledger: Ledger, run_id: str, source: str) -> None:
        """Checks that the budget covers `ledger` plus the remaining planned steps of `run_id`."""
        if self.epsilon is None:
            return
        final_ledger = ledger.add_steps(run_id, max(self.planned_steps - ledger.steps.total(), 0))
        stream_indices = list(range(len(ledger.events[run_id])))
        final_epsilon = final_ledger.compute_epsilon(stream_indices, self.delta)
        if final_epsilon > self.epsilon and not math.isclose(final_epsilon, self.epsilon):
            raise PrivacyError(
                f"{source} was trained with other settings, or in another run. With its steps, "
                f"epsilon would end at {final_epsilon:.4g}, past the budget of {self.epsilon}: "
                "resume with the same settings, or pass noise_multiplier instead of epsilon."
            )
