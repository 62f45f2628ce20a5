"""Defers termination signals and the errors of loader workers, until `fit` can save."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

_Handler = Callable[[int, FrameType | None], Any]


class DeferredSignals:
    """Holds the signals that have arrived inside `install_handlers`."""

    def __init__(self) -> None:
        self.termination_signal: int | None = None
        self.worker_error: Exception | None = None
        self._process_id = os.getpid()

    @contextlib.contextmanager
    def install_handlers(self, *, has_workers: bool) -> Iterator[None]:
        """On exit, delivers `termination_signal`. A signal that the user handles is unaffected."""
        handlers: dict[signal.Signals, _Handler] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    handlers[number] = self._defer_termination
            if has_workers:
                _set_SIGCHLD_handler()  # otherwise the first step would replace the wrapper
            if callable(child_handler := signal.getsignal(signal.SIGCHLD)):
                handlers[signal.SIGCHLD] = partial(self._defer_worker_error, child_handler)
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        except BaseException:
            if self.termination_signal is not None:
                traceback.print_exc()  # the process ends before it could be reported
            raise
        finally:
            for number, handler in handlers.items():
                if signal.getsignal(number) is handler:
                    signal.signal(number, previous[number])
            if self.termination_signal is not None:
                _terminate_process(self.termination_signal)

    def _defer_termination(self, signal_number: int, frame: FrameType | None) -> None:
        self.termination_signal = signal_number
        if os.getpid() != self._process_id:  # a forked child has inherited the handler
            signal.signal(signal_number, signal.SIG_DFL)
            _terminate_process(signal_number)

    def _defer_worker_error(
        self, handler: _Handler, signal_number: int, frame: FrameType | None
    ) -> None:
        """torch raises a worker's failure at any instruction, even during an update or a save."""
        try:
            handler(signal_number, frame)
        except Exception as error:
            if os.getpid() != self._process_id or _is_waiting_for_batch(frame):
                raise
            self.worker_error = error


def _is_waiting_for_batch(frame: FrameType | None) -> bool:
    return frame is not None and any(
        (caller.f_globals.get("__name__"), caller.f_code.co_name)
        == (DataLoader.__module__, "__next__")
        for caller, _ in traceback.walk_stack(frame)
    )


def _terminate_process(signal_number: int) -> None:
    signal.raise_signal(signal_number)
    raise SystemExit(128 + signal_number)  # a container's first process ignores the default action
