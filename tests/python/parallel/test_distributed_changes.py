"""Models and optimizers that change, or that do not support sharding."""

import functools

import pytest
import torch
from torch import nn

from ranks import assert_identical, make_adam_trainer, run_on_ranks, take_steps
from reference import (
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    make_classification_dataset,
    make_trainer,
)
from torchlot import PrivacyError
from torchlot.parallel.optimizer_shard import supports_sharding


def append_layer(rank, is_trained):
    trainer = take_steps(make_adam_trainer(scheduler=None), 1)
    torch.manual_seed(rank)
    trainer.model.append(nn.Linear(3, 3).requires_grad_(is_trained))
    if is_trained:
        trainer.optimizer.add_param_group({"params": trainer.model[-1].parameters()})
    return clone_weights(take_steps(trainer, 1).model)


def make_shared_memory_trainer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    model[2].weight = nn.Parameter(model[0].weight.t())
    return make_trainer(model, make_classification_dataset(), seed=3, update="sharded")


def make_wrapped_step_trainer():
    trainer = make_adam_trainer(update="sharded", optimizer=torch.optim.SGD)
    original_step = trainer.optimizer.step

    @functools.wraps(original_step)
    def step():
        nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.5)
        original_step()

    trainer.optimizer.step = step
    return trainer


def train_unshardable():
    factories = (make_shared_memory_trainer, make_wrapped_step_trainer)
    return [clone_weights(take_steps(create_trainer(), 2).model) for create_trainer in factories]


def make_spectral_norm_trainer(loss_fn=classification_loss):
    torch.manual_seed(0)
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 9)), nn.Tanh(), nn.Linear(9, 3))
    model.register_buffer("table", torch.arange(20_000.0))
    return take_steps(make_trainer(model, loss_fn=loss_fn, seed=3), 1)


def clone_state(trainer):
    return [tensor.clone() for tensor in trainer.model.state_dict().values()]


SINGLE_RANK_CHANGES = {
    "a forward pass, which updates spectral norm": lambda model: model(torch.zeros(1, 4)),
    "a weight": lambda model: model[2].weight.mul_(2),
    "a replaced buffer": lambda model: setattr(model[0], "weight_u", torch.ones(9) / 3),
    "an expanded buffer": lambda model: setattr(model, "table", torch.tensor(2.0).expand(20_000)),
    "two values swapped": lambda model: model.table[:2].copy_(torch.tensor([1, 0])),
    "a write without a version bump": lambda model: model[2].weight.data.neg_(),
}


def step_after_change(is_changed, change):
    trainer = make_spectral_norm_trainer()
    if is_changed:
        with torch.no_grad():
            SINGLE_RANK_CHANGES[change](trainer.model)
    return clone_state(take_steps(trainer, 1))


def fail_on_rank_1(rank):
    def loss_fn(model, data):
        if is_failing:
            raise ValueError("bad record")
        return classification_loss(model, data)

    is_failing = False
    trainer = make_spectral_norm_trainer(loss_fn)
    before, is_failing = clone_state(trainer), rank == 1
    with pytest.raises(ValueError, match="bad record"):
        trainer.step()
    assert are_tensors_equal(clone_state(trainer), before)
    is_failing = False
    trainer.model.train(rank == 0)
    with pytest.raises(PrivacyError, match="in training mode differs between ranks 0 and 1"):
        trainer.step()
    trainer.model.train()
    for make_buffer, message in (
        (lambda: torch.ones(1 + rank), "'extra' is .*1. on rank 0"),
        (lambda: torch.full([2], 1.0 + rank).to_sparse(), "sparse buffer 'extra' differs"),
    ):
        trainer.model.register_buffer("extra", make_buffer())
        with pytest.raises(PrivacyError, match=message):
            trainer.step()
    del trainer.model.extra
    return clone_state(take_steps(trainer, 1))


def train_all(rank):
    return {
        "appended": [append_layer(rank, is_trained) for is_trained in (True, False)],
        "unshardable": train_unshardable(),
        "failed": fail_on_rank_1(rank),
        **{
            (change, changed_rank): step_after_change(rank == changed_rank, change)
            for change in SINGLE_RANK_CHANGES
            for changed_rank in (0, 1)
        },
    }


@pytest.fixture(scope="module")
def by_rank():
    return run_on_ranks(2, train_all)


def test_a_new_layer_is_broadcast_from_rank_0(by_rank):
    for weights in zip(*(actual["appended"] for actual in by_rank), strict=True):
        assert_identical(weights)


@pytest.mark.parametrize("change", SINGLE_RANK_CHANGES)
@pytest.mark.parametrize("rank", [0, 1])
def test_after_a_change_on_one_rank_all_use_the_model_of_rank_0(by_rank, change, rank):
    assert_identical([actual[change, rank] for actual in by_rank])
    assert_close(by_rank[0][change, rank], step_after_change(rank == 0, change))


def test_ranks_stay_equal_after_a_step_fails_on_one(by_rank):
    assert_identical([actual["failed"] for actual in by_rank])


def test_an_unshardable_optimizer_computes_the_single_process_update(by_rank):
    for actual, expected in zip(by_rank[1]["unshardable"], train_unshardable(), strict=True):
        assert_close(actual, expected)


def test_torch_wrappers_and_disjoint_views_support_sharding():
    optimizer = torch.optim.Adam([nn.Parameter(row) for row in torch.zeros(3, 4)])
    torch.optim.lr_scheduler.StepLR(optimizer, 2)
    assert supports_sharding(optimizer)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert supports_sharding(optimizer)
