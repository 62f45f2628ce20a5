"""The independence test compares sketches of large gradients, to bound its memory use."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from reference import compute_norm, make_classification_dataset, make_trainer
from torchlot import PrivacyError
from torchlot.validation import trials
from torchlot.validation.sketches import compute_sketch


def make_one_hot(index):
    return torch.zeros(300 * 301).index_fill_(0, torch.tensor(index), 1)


@pytest.mark.parametrize(
    "make_tensor",
    [
        lambda: torch.ones(300, 301),
        lambda: torch.randn(301, 300).T,
        lambda: torch.randn(300, 1) * torch.randn(301),
        lambda: torch.tensor([1.0, -1.0]).repeat(2**16).double(),
        lambda: make_one_hot(0),
        lambda: make_one_hot(300 * 301 - 1),
    ],
)
def test_sketch_is_small_linear_and_preserves_norm(make_tensor):
    tensor = make_tensor()
    other = torch.randn_like(tensor)
    with torch.autocast("cpu", torch.bfloat16):
        sketch = compute_sketch(tensor + other) - compute_sketch(other)
    assert sketch.numel() < tensor.numel() / 8
    assert 0.7 < compute_norm([sketch]) / compute_norm([tensor]) < 1.3
    assert compute_norm([sketch - compute_sketch(tensor)]) < 1e-3 * compute_norm([tensor])


def make_wide_layer():
    return nn.Linear(4, 20_000, bias=False)


def test_dependence_in_large_gradient_is_rejected():
    def loss_fn(model, data):
        logits = model(data[0])
        gradient_only_term = (logits - logits.detach()) * data[0].mean() / 100
        return F.cross_entropy(logits + gradient_only_term, data[1], reduction="none")

    with pytest.raises(PrivacyError, match="gradient of 'weight' changes"):
        make_trainer(make_wide_layer(), make_classification_dataset(), loss_fn).step()


def test_independence_test_stores_one_gradient_at_a_time():
    def record_sketch(tensor):
        live_storages.add(tensor.untyped_storage())
        counts.append(len(live_storages))
        return compute_sketch(tensor)

    live_storages, counts = weakref.WeakSet(), []
    with mock.patch.object(trials, "compute_sketch", record_sketch):
        make_trainer(make_wide_layer()).step()
    assert counts == [1] * 2
