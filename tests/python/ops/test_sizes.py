"""Indices above 32 bits, and bounds on scratch memory."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import torchlot
from torchlot import segment_reduce

GIB = 2**30


def require_memory(required_bytes):
    free_bytes = 1024 * int(
        re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]
    )
    if torch.get_default_device().type == "cuda":
        free_bytes = torch.cuda.mem_get_info()[0]
    if free_bytes < required_bytes:
        pytest.skip(f"needs {required_bytes // GIB} GiB of free memory")


def test_every_one_of_more_than_2_to_the_31_bytes_is_summed():
    require_memory(3 * GIB)
    data = torch.from_numpy(np.zeros(65_537 * 32_768, np.uint8))  # maps the shared zero page
    data[-1] = 1
    sums = segment_reduce(data, torch.arange(65_538) * 32_768)
    assert sums.tolist() == [0] * 65_536 + [1]


@pytest.mark.parametrize("shape", [(2**32 + 5,), (2**22 + 1, 2**10)])
def test_one_segment_of_more_than_2_to_the_32_elements(shape):
    ones = torch.ones((), dtype=torch.uint8).expand(shape)
    assert (segment_reduce(ones, torch.tensor([0, len(ones)])) == len(ones)).all()


def test_more_than_2_to_the_32_segments():
    require_memory(6 * GIB)
    offsets = torch.zeros((), dtype=torch.int32).expand(2**32 + 6)
    actual = segment_reduce(torch.ones(1, dtype=torch.uint8), offsets, "max", empty=3)
    assert len(actual) == 2**32 + 5
    assert (actual[:: 2**16 - 1] == 3).all()
    assert actual[-5:].tolist() == [3] * 5


@pytest.mark.parametrize("shape", [(2**32 + 9000,), (2**27 + 9000, 32)])
def test_rows_at_offsets_above_2_to_the_32(backend, shape):
    # Only the pages that are written become resident.
    require_memory(5 * GIB)
    data = torch.empty(shape, dtype=torch.uint8)
    data[:9000] = 0
    data[-9000:] = 1
    data[-2] = 5
    offsets = len(data) - torch.tensor([9000, 8997, 0])
    assert segment_reduce(data, offsets).reshape(2, -1)[:, -1].tolist() == [3, 9001]
    assert (segment_reduce(data, offsets, "argmax")[1] == len(data) - 2).all()


def test_gradient_rows_at_offsets_above_2_to_the_32(backend):
    require_memory(9 * GIB)
    grads = torch.empty(2**32 + 4, dtype=torch.bfloat16).as_strided((3, 4), (2**31, 1))
    grads.copy_(torch.tensor([[1], [2], [3]]))
    assert torchlot.example_norms([grads]).tolist() == [2, 4, 6]
    assert torchlot.clipped_sum([grads], 100.0)[0].tolist() == [6] * 4
    (grad,) = torch.autograd.grad(
        segment_reduce(grads.requires_grad_(), torch.tensor([0, 3]), "max").sum(), grads
    )
    assert grad.tolist() == [[0] * 4, [0] * 4, [1] * 4]


def measure_scratch_bytes(backend, action):
    """The peak allocation during `action`, excluding the tensors that it returns."""
    if backend == "cuda":
        torch.cuda.reset_peak_memory_stats()
        result = action()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = action()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocated_bytes = torch.tensor(
        [0] + [event.nbytes() for event in events if event.name() == "[memory]"]
    ).cumsum(0)
    del result
    return int(allocated_bytes.max() - allocated_bytes[-1])


@pytest.mark.parametrize(
    ("row_count", "column_count", "length"), [(2**18, 1, 4), (2**18, 1, 2**18), (2**14, 64, 64)]
)
def test_scratch_of_segment_reduce(backend, row_count, column_count, length):
    data = torch.randn(2 * row_count, column_count, dtype=torch.float64)[::2].requires_grad_()
    offsets = torch.arange(0, row_count + 1, length)
    bound = (row_count + len(offsets)) * column_count // 8 + 48 * column_count + 2048
    assert (
        0 < measure_scratch_bytes(backend, lambda: segment_reduce(data, offsets, "norm")) <= bound
    )

    assert 0 < measure_scratch_bytes(backend, lambda: segment_reduce(data, offsets, "max")) <= bound

    result = segment_reduce(data, offsets, "max")
    ones = torch.ones_like(result)
    # Freeing the graph's own tensors would count as scratch.
    assert (
        measure_scratch_bytes(backend, lambda: torch.autograd.grad(result, data, ones, True))
        <= bound
    )


@pytest.mark.parametrize(("row_count", "column_count"), [(8, 2**19), (512, 512)])
def test_scratch_of_the_clipping_operators(backend, row_count, column_count):
    grads = [torch.randn(row_count, column_count, dtype=torch.bfloat16), torch.randn(row_count, 3)]
    bound = 8 * row_count * (1 + len(grads) + (column_count + 3) // 8192) + 2048
    assert 0 < measure_scratch_bytes(backend, lambda: torchlot.example_norms(grads)) <= bound
    assert (
        0
        < measure_scratch_bytes(backend, lambda: torchlot.clipped_sum(grads, 1.0))
        <= bound + 2**22
    )


def test_noise_and_padding_allocate_no_scratch(backend):
    values, indices = torch.zeros(2**16), torch.arange(5000)
    assert measure_scratch_bytes(backend, lambda: torchlot.GaussianNoise().add_([values], 1.0)) == 0
    assert measure_scratch_bytes(backend, lambda: torchlot.pad_to_multiple(indices)) == 0
