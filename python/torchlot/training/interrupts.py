"""Defers SIGINT until the trainer's state is consistent."""

# `signal` converts each handler to an enum, which in Python 3.11 costs more than everything else
# here. This is the module that it wraps.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable


class InterruptHandler:
    """Defers the first SIGINT. A second calls `on_forced` and raises at once, unless blocked."""

    def __init__(self, on_forced: Callable[[], None]) -> None:
        self.is_pending = False
        self.was_forced = False
        self._on_forced = on_forced
        self._is_blocked: Callable[[], bool] | None = None

    def defer_interrupt(
        self, function: Callable[[], None], is_blocked: Callable[[], bool] = lambda: False
    ) -> None:
        """Calls `function`. A deferred SIGINT raises KeyboardInterrupt after the outermost call.

        While `is_blocked()` holds, every SIGINT is deferred. A user's handler is not replaced.
        """
        outer_is_blocked = self._is_blocked
        is_outermost = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        try:
            self._is_blocked = is_blocked
            if is_outermost:
                self.is_pending = self.was_forced = False
                signal.signal(signal.SIGINT, self._handle_signal)
            function()
        finally:
            self._is_blocked = outer_is_blocked
            if is_outermost:
                current = signal.signal(signal.SIGINT, signal.default_int_handler)
                if current != self._handle_signal:
                    signal.signal(signal.SIGINT, current)
                if self.is_pending:
                    self.is_pending = False
                    raise KeyboardInterrupt

    def block_interrupts(self, function: Callable[[], None]) -> None:
        """Calls `function`, and defers every SIGINT until it has returned."""
        self.defer_interrupt(function, lambda: True)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if self.is_pending and self._is_blocked is not None and not self._is_blocked():
            self.is_pending, self.was_forced = False, True
            self._on_forced()
            raise KeyboardInterrupt
        self.is_pending = True
