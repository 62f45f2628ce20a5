"""The peak memory that torch allocates during a CPU step, with weights and optimizer state."""

from collections.abc import Callable

import torch

from timing import Action

# The trainer validates the model at steps 1 and 4.
STEP_COUNT = 3


def measure_peak_bytes(create_step: Callable[[], Action]) -> tuple[int, int]:
    """Returns the peaks of the first step and of a steady-state step."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step = create_step()
        for _ in range(STEP_COUNT):
            with torch.profiler.record_function("step"):
                step()
    allocated_bytes, peaks = 0, []
    events = profile.profiler.kineto_results.events()
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "step":
            peaks.append(allocated_bytes)
        elif event.name() == "[memory]":
            allocated_bytes += event.nbytes()
            peaks[-1:] = [max(peak, allocated_bytes) for peak in peaks[-1:]]
    return peaks[0], peaks[-1]
