"""The progress bar. It shows steps, speed and epsilon, and nothing computed from the data."""

import time
from collections.abc import Callable

from tqdm.auto import tqdm

# The fraction of the training time that computing epsilon may take.
_MAX_ACCOUNTING_FRACTION = 0.02


class ProgressBar:
    def __init__(
        self, initial: int, total: int, compute_epsilon: Callable[[], float], *, is_visible: bool
    ) -> None:
        self._bar = tqdm(initial=initial, total=total, unit="step", disable=not is_visible)
        self._compute_epsilon = compute_epsilon
        self._is_visible = is_visible
        self._next_refresh_time = time.monotonic() + 1

    def advance_to(self, step_count: int) -> None:
        self._bar.update(step_count - self._bar.n)
        if self._is_visible and (start := time.monotonic()) >= self._next_refresh_time:
            self._bar.set_postfix_str(f"epsilon {self._compute_epsilon():.3g} at step {step_count}")
            elapsed = time.monotonic() - start
            self._next_refresh_time = start + max(1, elapsed / _MAX_ACCOUNTING_FRACTION)

    def close(self) -> None:
        if self._is_visible:
            self._bar.set_postfix_str(f"epsilon {self._compute_epsilon():.3g}", refresh=False)
        self._bar.close()
