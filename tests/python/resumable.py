"""Trainers with every type of state, for tests that interrupt a run."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from ranks import make_adam_trainer
from reference import make_classification_dataset

LONG_TEST = pytest.mark.skipif("TORCHLOT_LONG_TESTS" not in os.environ, reason="it takes minutes")


class AugmentedDataset(TensorDataset):
    """Adds random numbers from torch, and in workers also from Python and NumPy."""

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        in_worker = torch.utils.data.get_worker_info() is not None
        offset = random.random() + np.random.random() if in_worker else 0
        return inputs + torch.randn(4) + offset, label


def make_random_trainer(*, workers=0, **options):
    """Seeded, with dropout, augmentation, momentum and a schedule. An epoch is four steps."""
    torch.manual_seed(0)
    loading = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    defaults = {"epochs": 3, "dropout": 0.5, "loader_options": loading}
    return make_adam_trainer(
        dataset=AugmentedDataset(*make_classification_dataset().tensors), **defaults | options
    )


def run_fit(trainer, callback=None, **options):
    trainer.fit(callback, progress=False, **options)
    return trainer


def call_at_step(step, action):
    """Returns a callback that calls `action(trainer)` after `step`."""
    return lambda trainer: trainer.steps_taken == step and action(trainer)


def make_raiser(error):
    def action(*_):
        raise error

    return action


def read_step_counts(path):
    """Returns the step counts of the checkpoint's ledger and of its optimizer."""
    state = torch.load(path, weights_only=True)
    recorded = sum(run["steps"] for run in state["ledger"])
    return recorded, int(state["optimizer"]["state"][0]["step"])
