"""The executor emits clipped sums one at a time, which distributed training relies on."""

import math

import pytest
import torch
from torch import nn

from reference import Lambda, are_tensors_equal, classification_loss, make_classification_dataset
from torchlot import DataLoader, PoissonSampler, PrivacyError
from torchlot._core import RngManager
from torchlot.engine.executors import EagerExecutor

COPY_ON_WRITE_MESSAGE = "Materializing a storage in the loop function of at::parallel_for"


def make_executor(model, loss_fn, microbatch_size=None, dataset=None):
    """Returns functions that clip a batch, and that fetch the next batch."""
    loader = DataLoader(dataset or make_classification_dataset(), PoissonSampler(64, 16, seed=1))
    rng_manager = RngManager(torch.device("cpu"), is_secret=True, rank=None)
    executor = EagerExecutor(model, loss_fn, loader, microbatch_size, rng_manager, pytest.fail)

    def clip_batch(batch, on_gradient=None):
        return executor.compute_clipped_sum(batch, dict(model.named_parameters()), 1.0, on_gradient)

    prefetcher = loader.create_prefetcher(microbatch_size, rng_manager, rng_manager.device)
    return clip_batch, prefetcher.get_next_batch


@pytest.mark.parametrize("microbatch_size", [None, 1, 5])
def test_each_sum_is_emitted_once_and_in_order(microbatch_size):
    model = Lambda(lambda m, x: m.used(x), unused=torch.ones(2), used=nn.Linear(4, 3))
    clip_batch, get_next_batch = make_executor(model, classification_loss, microbatch_size)
    batch, emitted = get_next_batch(), []
    assert clip_batch(batch, emitted.append) == []
    assert are_tensors_equal(emitted, clip_batch(batch))


def test_an_emitted_sum_that_becomes_nonzero_is_validated():
    def loss_fn(model, data):
        return classification_loss(model, data) * gate * (1 + gate * data[0].std())

    clip_batch, get_next_batch = make_executor(nn.Linear(4, 3), loss_fn)
    gate = 0.0
    clip_batch(get_next_batch(), [].append)
    gate = 1.0
    with pytest.raises(PrivacyError, match="cross-example dependence"):
        clip_batch(get_next_batch(), [].append)


@pytest.mark.parametrize("microbatch_size", [None, 5])
@pytest.mark.parametrize("is_emitted", [False, True])
def test_a_copy_on_write_error_adds_no_example_twice(microbatch_size, is_emitted):
    """The loss of some rows is infinite in a batch, so they are added alone before the error."""

    def loss_fn(model, data):
        nonlocal single_row_count
        single_row_count += len(data[0]) == 1
        if single_row_count == failing_count and torch._C._is_cow_tensor(model.weight):
            raise RuntimeError(COPY_ON_WRITE_MESSAGE)
        losses = classification_loss(model, [data[0].mul_(2), data[1]])
        return losses + torch.where(data[1] == 0, math.inf, 0)

    def compute_sums():
        clip_batch, get_next_batch = make_executor(model, loss_fn, microbatch_size, dataset)
        emitted = []
        return clip_batch(get_next_batch(), emitted.append if is_emitted else None) + emitted

    model, dataset = nn.Linear(4, 3), make_classification_dataset()
    single_row_count, failing_count = 0, None
    expected = compute_sums()
    assert single_row_count > 2
    for failing_count in (2, single_row_count):
        single_row_count = 0
        torch.testing.assert_close(compute_sums(), expected)
        assert single_row_count > failing_count


def test_a_copy_on_write_error_emits_no_sum_twice():
    def emit_gradient(gradient):
        emitted.append(gradient)
        raise RuntimeError(COPY_ON_WRITE_MESSAGE)

    clip_batch, get_next_batch = make_executor(nn.Linear(4, 3), classification_loss)
    emitted = []
    with pytest.raises(RuntimeError, match=COPY_ON_WRITE_MESSAGE):
        clip_batch(get_next_batch(), emit_gradient)
    assert len(emitted) == 1
