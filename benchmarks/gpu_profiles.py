"""Profiles of a plain and a private step, for `gpu_steps.py --profile`."""

import cProfile
import pstats
import re
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from gpu_loops import PrivateLoop
from timing import Action

KERNEL_ROW_COUNT = 25
FUNCTION_ROW_COUNT = 30
PYTHON_STEP_COUNT = 5
MAX_NAME_LENGTH = 120
# cudaDeviceSynchronize is left out, because the measurement itself calls it.
SYNCHRONIZING_CALLS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaMemcpy")

_NAME_BOILERPLATE = re.compile(
    r"^void |\(anonymous namespace\)::|\b(at|native|std|c10|cuda|detail|torchlot)::"
    r"|::\{lambda[^}]*\}|::operator\(\)\(\) const|\((at::)?TensorIterator(Base)?&[^)]*\)"
)


def shorten_kernel_name(name: str) -> str:
    return _NAME_BOILERPLATE.sub("", name)[:MAX_NAME_LENGTH]


def measure_host_seconds(step: Action) -> float:
    """The time until `step` returns. It includes any wait for space in the launch queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def profile_kernels(step: Action) -> str:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    milliseconds, launches, api_calls = Counter(), Counter(), Counter()
    for event in profiler.events():
        if event.device_type != torch.autograd.DeviceType.CUDA:
            api_calls[event.name] += 1
        elif not event.is_user_annotation:
            name = shorten_kernel_name(event.name)
            milliseconds[name] += event.time_range.elapsed_us() / 1000
            launches[name] += 1
    copies = [name for name in launches if name.startswith(("Memcpy", "Memset"))]
    copy_count = sum(launches[name] for name in copies)
    copy_milliseconds = sum(milliseconds[name] for name in copies)
    return "\n".join(
        [
            f"{launches.total() - copy_count} kernel launches, "
            f"{milliseconds.total() - copy_milliseconds:.3f} ms; "
            f"{copy_count} copies and memsets, {copy_milliseconds:.3f} ms; "
            f"{sum(api_calls[name] for name in SYNCHRONIZING_CALLS)} synchronizations",
            ", ".join(f"{name} {count}" for name, count in api_calls.most_common(12)),
            f"{'ms':>9} {'count':>5}  kernel",
            *(
                f"{total:9.3f} {launches[name]:5}  {name}"
                for name, total in milliseconds.most_common(KERNEL_ROW_COUNT)
            ),
        ]
    )


def profile_python(loop: PrivateLoop) -> str:
    """Leaves out the steps that run validation or more than one microbatch."""
    statistics, step_count = pstats.Stats(), 0
    for _ in range(PYTHON_STEP_COUNT):
        torch.cuda.synchronize()
        forward_count, profiler = len(loop.forward_row_counts), cProfile.Profile()
        profiler.runcall(loop.trainer.step)
        if len(loop.forward_row_counts) == forward_count + 1:
            statistics.add(profiler)
            step_count += 1
    rows = sorted(statistics.stats.items(), key=lambda item: -item[1][2])[:FUNCTION_ROW_COUNT]
    scale = 1000 / max(step_count, 1)
    return "\n".join(
        [
            f"cProfile, mean of {step_count} private steps",
            f"{'self ms':>9} {'total ms':>9} {'calls':>7}  function",
            *(
                f"{self_seconds * scale:9.3f} {total * scale:9.3f} {calls / step_count:7.0f}  "
                f"{path.rpartition('/')[2]}:{line} {function}"
                for (path, line, function), (_, calls, self_seconds, total, _) in rows
            ),
        ]
    )


def profile_steps(plain_step: Action, loop: PrivateLoop) -> str:
    """Host times come first, because the CUDA profiler slows every later launch a little."""
    plain_host, private_host = (
        min(map(measure_host_seconds, [step] * 3)) * 1000
        for step in (plain_step, loop.trainer.step)
    )
    python_profile = profile_python(loop)
    sections = [
        f"Plain step: host {plain_host:.2f} ms; {profile_kernels(plain_step)}",
        f"Private step: host {private_host:.2f} ms; {loop.measure_typical_step(profile_kernels)}",
        python_profile,
    ]
    return "\n\n".join(sections)
