"""Measures the latency and bandwidth between the ranks, which determine the block size."""

import math
import statistics
import time
from typing import NamedTuple

import torch

from torchlot.parallel.communicator import Communicator

_TRIAL_COUNT = 5
_INITIAL_PROBE_BYTES = 2**20
# A probe measures the bandwidth once it takes this multiple of the latency.
_MIN_PROBE_LATENCIES = 8


class NetworkProfile(NamedTuple):
    """Reducing and gathering a bucket of n bytes takes `latency + n / bandwidth` seconds."""

    latency: float
    bandwidth: float

    def get_block_bytes(self, total_bytes: int, world_size: int) -> int:
        """Minimizes `latency * total_bytes / n + n / bandwidth` over the bucket size n.

        Every bucket costs one latency, and the last bucket's transfer overlaps no computation.
        """
        return math.ceil(math.sqrt(self.latency * self.bandwidth * total_bytes) / world_size)


# Seeded runs use this, because a measured block size varies between runs and changes the rounding.
DEFAULT_NETWORK_PROFILE = NetworkProfile(latency=3e-4, bandwidth=1.5e9)


def measure_network(
    communicator: Communicator, device: torch.device, total_bytes: int
) -> NetworkProfile:
    """Returns the same profile on every rank. No probe exceeds `total_bytes`."""
    latency = _time_round_trip(communicator, device, 0)
    probe_bytes = min(_INITIAL_PROBE_BYTES, total_bytes)
    seconds = _time_round_trip(communicator, device, probe_bytes)
    while seconds < _MIN_PROBE_LATENCIES * latency and probe_bytes < total_bytes:
        probe_bytes = min(4 * probe_bytes, total_bytes)
        seconds = _time_round_trip(communicator, device, probe_bytes)
    transfer_seconds = max(seconds - latency, latency / _MIN_PROBE_LATENCIES)
    return NetworkProfile(latency, probe_bytes / transfer_seconds)


def _time_round_trip(communicator: Communicator, device: torch.device, byte_count: int) -> float:
    block_size = max(byte_count // 4 // communicator.world_size, 1)
    block = torch.zeros(block_size, dtype=torch.float32, device=device)
    bucket = block.repeat(communicator.world_size, 1)
    nanoseconds = []
    for _ in range(1 + _TRIAL_COUNT):
        start = time.perf_counter_ns()
        communicator.wait_for(communicator.start_reduce(bucket, block))
        communicator.wait_for(communicator.start_gather(block, bucket))
        bucket[0, 0].item()  # synchronizes with a GPU
        nanoseconds.append(time.perf_counter_ns() - start)
    # The first trial includes connection setup.
    medians = communicator.gather_integers([statistics.median_low(nanoseconds[1:])])
    return statistics.median_low(median for (median,) in medians) / 1e9
