"""Rejects calls that a signal handler or a hook makes during a step."""

from collections.abc import Callable
from typing import Any


class ReentrancyGuard:
    """During a step, torch's generators hold secret states and an update may be partly applied."""

    def __init__(self) -> None:
        self.is_active = False

    def validate_idle(self, call_name: str) -> None:
        if self.is_active:
            raise RuntimeError(
                f"{call_name} was called in the middle of a step, a save or a load: call it "
                "between steps. A signal handler can call DPTrainer's stop() and save()."
            )

    def run_exclusively(self, call_name: str, function: Callable[..., None], *args: Any) -> None:
        self.validate_idle(call_name)
        try:
            self.is_active = True
            function(*args)
        finally:
            self.is_active = False
