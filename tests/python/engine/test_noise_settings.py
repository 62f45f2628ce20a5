"""Clip norms and noise that would overflow, and deltas that promise too little."""

import warnings

import pytest
import torch
from torch import nn

from reference import make_trainer


@pytest.mark.parametrize(
    ("dtype", "max_grad_norm", "noise_multiplier"),
    [
        (torch.float32, 1e39, 1),
        (torch.float32, 1e39, 0),
        (torch.float32, 1e37, 1),
        (torch.float32, 1, 1e38),
        (torch.bfloat16, 1e20, 1e20),
        (torch.float16, 1e6, 1),
        (torch.float64, 1e308, 1),
    ],
)
def test_overflow_is_rejected(dtype, max_grad_norm, noise_multiplier):
    with pytest.raises(ValueError, match=r"max_grad_norm=.* can overflow"):
        make_trainer(
            nn.Linear(4, 3).to(dtype),
            max_grad_norm=max_grad_norm,
            noise_multiplier=noise_multiplier,
        )


def test_overflow_after_a_dtype_change_is_rejected_before_the_step():
    trainer = make_trainer(nn.Linear(4, 3).double(), max_grad_norm=1e39)
    trainer.model.float()
    with pytest.raises(ValueError, match=r"overflow torch\.float32"):
        trainer.step()
    assert trainer.steps_taken == 0


def test_a_huge_clip_norm_within_range_trains():
    trainer = make_trainer(max_grad_norm=1e35)
    trainer.step()
    assert trainer.model.weight.isfinite().all()


@pytest.mark.parametrize(("factor", "warning_count"), [(0.99, 0), (1, 1), (5, 1)])
def test_a_delta_of_one_over_the_dataset_size_warns_once(factor, warning_count):
    size = len(make_trainer().engine.loader.dataset)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = make_trainer(delta=factor / size)
        trainer.step()
        trainer.step()
    assert sum("1 / len(dataset)" in str(each.message) for each in caught) == warning_count
