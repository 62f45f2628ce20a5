"""Behaviour specific to the CUDA backend: on the host shim, and where there is one, on a GPU."""

import copy
import subprocess
import sys
from collections import UserDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchlot
from reference import (
    are_tensors_equal,
    assert_close,
    clone_weights,
    make_classification_dataset,
    make_trainer,
)
from torchlot.data.records import move_to_device

NOISE_TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def sample_seeded_noise(device="cpu"):
    # More tensors than one launch takes, and enough elements that some are recomputed in double.
    tensors = [
        torch.ones(size, dtype=dtype, device=device)
        for size in [60_000, 0, *range(1, 34)]
        for dtype in NOISE_TYPES
    ]
    torchlot.GaussianNoise(seed=1).add_(tensors, 2.0, scale=0.5)
    return [tensor.cpu() for tensor in tensors]


def test_noise_has_the_same_bits_as_on_the_cpu(shim):
    actual = sample_seeded_noise()
    shim.use_cuda_kernels(False)
    assert are_tensors_equal(actual, sample_seeded_noise())


def test_a_replayed_launch_samples_fresh_noise(shim):
    shim.replay(True)
    assert not torch.equal(sample_seeded_noise()[0], sample_seeded_noise()[0])


@given(
    st.lists(
        st.integers(-50, 9000) | st.sampled_from([-(2**63), 2**40, 2**63 - 1]),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([1, 32]),
)
def test_invalid_offsets_fail_an_assertion_and_stay_in_bounds(shim, offsets, columns):
    # The shim continues after an assertion, so an out-of-bounds access would crash it.
    data = torch.ones(8000, columns, requires_grad=True)
    result = torchlot.segment_reduce(data, torch.tensor(offsets), "max", empty=1)
    is_valid = offsets == sorted(offsets) and offsets[0] >= 0 and offsets[-1] <= len(data)
    assert ("offsets must" in shim.take_failed_assertion()) != is_valid
    result.sum().backward()
    assert ("offsets must" in shim.take_failed_assertion()) != is_valid


def test_integer_overflow_fails_an_assertion(shim):
    torchlot.segment_reduce(torch.tensor([2**63 - 1, 1]), torch.tensor([0, 2]))
    assert "overflows" in shim.take_failed_assertion()


def test_batches_of_any_structure_are_moved():
    moved = move_to_device(
        {"ids": [torch.ones(2), "text"], "module": nn.Linear(1, 1)}, torch.device("meta")
    )
    assert moved["ids"][0].is_meta
    assert moved["ids"][1] == "text"
    assert moved["module"].weight.is_meta


def test_a_tokenizers_batch_is_moved_as_a_copy():
    batch = UserDict(ids=torch.ones(2))
    assert move_to_device(batch, torch.device("meta"))["ids"].is_meta
    assert batch["ids"].is_cpu


@pytest.mark.cuda
def test_a_pinned_batch_can_be_overwritten_after_its_upload_is_launched():
    batch = torch.ones(1000).pin_memory()
    torch.cuda._sleep(10**8)
    moved = move_to_device(batch, torch.device("cuda"))
    batch.zero_()
    assert moved.all()


@pytest.mark.cuda
@pytest.mark.parametrize("columns", [1, 3, 17, 48, 70])
def test_every_kernel_matches_the_cpu(columns):
    """It has few launches of torch's own, so that compute-sanitizer runs it quickly."""
    offsets = torch.tensor([2, 0, 0, 700, 1, 20_000, 0, *[3, 0, 40] * 60]).cumsum(0)
    data = torch.randn(offsets[-1] + 5, columns)
    tokens = torch.randn(3, 37, 600)
    model = nn.Sequential(nn.Linear(600, columns + 50), nn.LayerNorm(columns + 50))

    def compute(device):
        rows, actual = data.to(device).requires_grad_(), []
        for reduce in ("mean", "max", "logsumexp"):
            pooled = torchlot.segment_reduce(rows, offsets.to(device), reduce, empty=0)
            actual += [pooled.detach(), *torch.autograd.grad(pooled.sum(), rows)]
        actual += torchlot.clipped_sum([rows.detach(), rows.detach().half()], 1.0)
        # The last two examples take the fallback, and one of them is not finite.
        scales = torch.tensor([1, 1e25, torch.nan], device=device)
        losses = model.to(device)(tokens.to(device)).sin().sum((1, 2)) * scales
        actual += torchlot.clipped_grad(losses, model.parameters(), 1.0)
        return [tensor.cpu() for tensor in actual]

    for actual, expected in zip(compute("cuda"), compute("cpu"), strict=True):
        assert_close([actual], [expected.double()], 1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("columns", [1, 3, 48])
@pytest.mark.parametrize("length", [3, 3000])
def test_partitions_of_many_chunks_match_the_cpu(columns, length):
    data = -1 + torch.randn(2**23 // columns, columns) / 1000
    offsets = torch.randint(len(data), (len(data) // length,)).sort().values
    for reduce in ("sum", "prod", "max", "logsumexp", "argmax"):
        results = []
        for device in ("cuda", "cpu"):
            rows = data.to(device).detach().requires_grad_()
            pooled = torchlot.segment_reduce(rows, offsets.to(device), reduce, empty=0)
            grads = torch.autograd.grad(pooled.sum(), rows) if pooled.requires_grad else []
            results.append([tensor.detach().cpu() for tensor in (pooled, *grads)])
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.cuda
def test_gpu_noise_has_the_same_bits_as_on_the_cpu():
    assert are_tensors_equal(sample_seeded_noise("cuda"), sample_seeded_noise())


@pytest.mark.cuda
def test_every_operator_can_be_captured_and_noise_stays_fresh():
    data, offsets = torch.randn(9000, 3, device="cuda"), torch.tensor([0, 5, 9000], device="cuda")
    noisy, noise = torch.zeros(500, device="cuda"), torchlot.GaussianNoise(seed=0)

    def compute():
        noise.add_([noisy.zero_()], 1.0)
        rows = data.detach().requires_grad_()
        pooled = torchlot.segment_reduce(rows, offsets, "max")
        return [
            pooled,
            *torch.autograd.grad(pooled.sum(), rows),
            torchlot.example_norms([data]),
            *torchlot.clipped_sum([data], 1.0),
            *torchlot.pad_to_multiple(offsets),
        ]

    compute()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = compute()
    samples = []
    for _ in range(2):
        data.normal_()
        graph.replay()
        samples.append(noisy.clone())
        assert are_tensors_equal(captured, compute())
    assert not torch.equal(*samples)


@pytest.mark.cuda
def test_invalid_offsets_are_a_device_side_assertion():
    program = (
        "import torch, torchlot; torch.set_default_device('cuda');"
        "torchlot.segment_reduce(torch.ones(6), torch.tensor([0, 4, 2, 6])).cpu()"
    )
    assert (
        "offsets must not decrease"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


@pytest.mark.cuda
def test_a_model_on_a_gpu_trains_as_on_the_cpu():
    dataset, model = (
        make_classification_dataset(),
        nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)),
    )
    on_gpu = copy.deepcopy(model).cuda()
    for trained_model in (model, on_gpu):
        make_trainer(trained_model, dataset, seed=0, loader_options={"pin_memory": True}).fit(
            progress=False
        )
    assert_close([weight.cpu() for weight in clone_weights(on_gpu)], clone_weights(model), 1e-4)
