"""The independence test, which detects dependence that the autograd graph does not show."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from reference import (
    Lambda,
    assert_step_rejected,
    classification_loss,
    compute_norm,
    make_classification_dataset,
    make_trainer,
    measure_update,
    output_loss,
)
from torchlot import PoissonSampler


def transform_inputs(function):
    return lambda model, data: classification_loss(model, [function(data[0]), data[1]])


def transform_losses(function):
    return lambda model, data: function(classification_loss(model, data), data[1])


def centered_gradient_loss(model, data):
    logits = model(data[0])
    logits.register_hook(lambda grad: grad - grad.mean(0))
    return F.cross_entropy(logits, data[1], reduction="none")


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(0)


DEPENDENT_LOSSES = {
    "batch size": transform_losses(lambda losses, _: losses / len(losses)),
    "count of targets": transform_losses(lambda losses, labels: losses / (1 + labels.sum())),
    "hardest examples": transform_losses(lambda losses, _: losses * (losses >= losses.median())),
    "position": transform_losses(lambda losses, _: losses * torch.arange(1, len(losses) + 1)),
    "input statistics": transform_inputs(lambda x: x - x.mean(0)),
    "largest input": transform_inputs(lambda x: x / x.max()),
    "next row": transform_inputs(lambda x: x + 0.01 * x.roll(1, 0)),
    "mixup": transform_inputs(lambda x: x + x[torch.randperm(len(x))]),
    "rare mixup": transform_inputs(lambda x: x + x.flip(0) * (torch.rand(()) < 0.1)),
    "mixup gated by NumPy": transform_inputs(lambda x: x + x.flip(0) * (np.random.rand() < 0.2)),
    "mixup gated by random.random": transform_inputs(
        lambda x: x + x.flip(0) * (random.random() < 0.2)
    ),
    "mixup gated by multinomial": transform_inputs(
        lambda x: x + x.flip(0) * torch.multinomial(torch.tensor([0.9, 0.1]), 1)
    ),
    "mixup gated by a dropout mask": transform_inputs(
        lambda x: x + x.flip(0) * (1 - torch.empty(len(x), 1).bernoulli_(0.9))
    ),
    "gradients only": centered_gradient_loss,
    # In the graph these are indistinguishable from sorting, which is allowed.
    "another row's output": lambda model, data: F.cross_entropy(
        model(data[0])[torch.arange(len(data[0])).roll(1)], data[1], reduction="none"
    ),
    "custom function": lambda model, data: F.cross_entropy(
        Flip.apply(model(data[0])), data[1], reduction="none"
    ),
    "mean over a second pass": lambda model, data: F.cross_entropy(
        model(data[0]) + model(data[0]).mean(0), data[1], reduction="none"
    ),
}


@pytest.mark.parametrize("name", DEPENDENT_LOSSES)
@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_dependence_is_rejected(name, microbatch_size):
    assert_step_rejected(
        make_trainer(loss_fn=DEPENDENT_LOSSES[name], microbatch_size=microbatch_size),
        "cross-example dependence",
    )


@pytest.mark.parametrize(
    ("loss_fn", "is_centered", "location"),
    [
        (classification_loss, True, "in the output of Lambda '1'"),
        (DEPENDENT_LOSSES["input statistics"], False, "before the model is called"),
        (DEPENDENT_LOSSES["count of targets"], False, "after the last module"),
    ],
)
def test_error_message_gives_location(loss_fn, is_centered, location):
    middle = Lambda(lambda _, h: h - is_centered * h.detach().mean(0))
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 3))
    assert_step_rejected(make_trainer(model, loss_fn=loss_fn), location)


def test_dependence_is_detected_if_first_batch_is_empty():
    sampler = PoissonSampler(64, 1e-6, steps=1, seed=0)
    assert_step_rejected(
        make_trainer(loss_fn=DEPENDENT_LOSSES["input statistics"], sampler=sampler),
        "cross-example dependence",
    )


def test_in_batch_negatives_from_second_table_are_rejected():
    model = Lambda(
        lambda m, users, items: m.users(users) @ m.items(items).T,
        users=nn.Embedding(64, 4),
        items=nn.Embedding(64, 4),
    )

    def loss_fn(model, data):
        return F.cross_entropy(model(*data), torch.arange(len(data[0])), reduction="none")

    assert_step_rejected(
        make_trainer(model, TensorDataset(torch.arange(64), torch.arange(64)), loss_fn),
        "contrastive",
    )


def make_padded_trainer(lengths, pool, **options):
    dataset = [torch.randint(1, 9, (length,)) for length in lengths]
    model = Lambda(lambda m, ids: pool(m.table(ids), ids[..., None] > 0), table=nn.Embedding(9, 4))
    collate = {"collate_fn": lambda records: [pad_sequence(records, batch_first=True)]}
    return make_trainer(model, dataset, output_loss, loader_options=collate, **options)


def test_unmasked_padding_is_rejected_and_masked_padding_is_accepted():
    lengths = list(range(1, 65))
    assert_step_rejected(
        make_padded_trainer(lengths, lambda h, mask: h.mean(1)), "collate_fn.*lengths"
    )
    make_padded_trainer(lengths, lambda h, mask: (h * mask).sum(1) / mask.sum(1)).fit(
        progress=False
    )


def test_rare_long_record_is_tested_when_sampled():
    sampler = PoissonSampler(1000, 32, seed=0)
    rare_index = next(
        i for i in sampler.batch(3).tolist() if all(i not in sampler.batch(s) for s in range(3))
    )
    trainer = make_padded_trainer(
        [50 if i == rare_index else 3 for i in range(1000)],
        lambda h, mask: h.mean(1),
        sampler=sampler,
    )
    for _ in range(3):
        trainer.step()
    assert_step_rejected(trainer, "lengths")


def test_parameter_is_retested_once_its_gradient_is_nonzero():
    def forward(m, x):
        hidden = m.body(x)
        hidden.register_hook(lambda grad: grad * grad.norm())
        return m.head(hidden)

    model = Lambda(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 3))
    nn.init.zeros_(model.head.weight)
    trainer = make_trainer(model)
    trainer.step()
    assert_step_rejected(trainer, "gradient of 'body.weight'")


@pytest.mark.parametrize("trigger", ["flag", "graph"])
def test_dependence_in_later_step_is_rejected(trigger):
    def forward(m, x):
        hidden = m.fc(x)
        return hidden - hidden.mean(0).detach() if m.training or m.late else hidden

    model = Lambda(forward, fc=nn.Linear(4, 3), late=False).eval()
    trainer = make_trainer(model)
    trainer.step()
    model.train(trigger == "flag").late = trigger == "graph"
    assert_step_rejected(trainer, "cross-example dependence")


def test_periodic_check_detects_dependence_with_unchanged_graph():
    def loss_fn(model, data):
        losses = classification_loss(model, data)
        return losses * (losses >= (losses.median() if trainer.steps_taken > 4 else 0))

    # With some noise seeds, the subset and the full batch split at the same median by chance.
    trainer = make_trainer(loss_fn=loss_fn, seed=0)
    for _ in range(7):
        trainer.step()
    assert_step_rejected(trainer, "cross-example dependence")


def test_branch_of_one_microbatch_is_tested_on_its_records():
    def loss_fn(model, data):
        losses = classification_loss(model, data)
        return losses / losses.detach().mean() if data[0].max() > 100 else losses

    dataset = make_classification_dataset()
    dataset.tensors[0][30] = 1000
    assert_step_rejected(
        make_trainer(dataset=dataset, loss_fn=loss_fn, batch_size=64, microbatch_size=4),
        "cross-example dependence",
    )


def test_stateful_loss_is_rejected_as_nondeterministic():
    calls = itertools.count(1)
    assert_step_rejected(
        make_trainer(loss_fn=transform_losses(lambda losses, _: losses * next(calls))), "run twice"
    )


def sample_distributions(x):
    jitter = nn.init.trunc_normal_(torch.empty_like(x), a=-1, b=1)
    return jitter + torch.poisson(torch.ones_like(x)) * torch.distributions.Beta(2, 2).sample(
        x.shape
    )


INDEPENDENT_MODELS = {
    "rejection sampling": lambda: Lambda(
        lambda m, x: m.fc(x + sample_distributions(x)), fc=nn.Linear(4, 3)
    ),
    "dropout": lambda: nn.Sequential(
        nn.Linear(4, 32), nn.Dropout(0.7), nn.RReLU(), nn.Linear(32, 3)
    ),
    "attention dropout": lambda: nn.Sequential(
        nn.Linear(4, 32),
        nn.Unflatten(1, (4, 8)),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        nn.Flatten(),
    ),
    "sampling": lambda: Lambda(
        lambda m, x: (
            m.fc(x + torch.randn_like(x) * torch.randint(9, (len(x), 1)))
            * torch.bernoulli(torch.rand(len(x), 1))
        ),
        fc=nn.Linear(4, 3),
    ),
    "batch norm in eval mode": lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3).eval()),
    "squeeze": lambda: Lambda(lambda m, x: m.fc(x[:, None]).squeeze(), fc=nn.Linear(4, 3)),
}


@pytest.mark.parametrize("name", INDEPENDENT_MODELS)
@pytest.mark.parametrize("autocast", [False, True])
def test_independent_model_is_accepted(name, autocast):
    dataset = make_classification_dataset()
    dataset.tensors[0][::7] = torch.nan
    trainer = make_trainer(
        INDEPENDENT_MODELS[name](),
        dataset,
        torch.autocast("cpu", enabled=autocast)(classification_loss),
    )
    for _ in range(3):
        assert 0 < compute_norm(measure_update(trainer)) < 100


@pytest.mark.parametrize("seed", range(10))
def test_loss_with_catastrophic_cancellation_is_accepted(seed):
    torch.manual_seed(seed)
    model, inputs = nn.Linear(300, 1), 300 * torch.randn(200, 300)
    targets = model(inputs).detach()[:, 0] + torch.randn(200) / 100
    trainer = make_trainer(
        model,
        TensorDataset(inputs, targets),
        lambda m, data: (m(data[0])[:, 0] - data[1]).square(),
        batch_size=64,
    )
    assert compute_norm(measure_update(trainer)) > 0


@dataclasses.dataclass
class Record:
    pixels: np.ndarray
    labels: list


def test_collate_fn_may_modify_records():
    def collate(records):
        for record in records:
            record.pixels /= 64
        return torch.tensor(np.stack([r.pixels for r in records])), torch.tensor(
            [r.labels.pop() for r in records]
        )

    class RecordDataset:
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return Record(np.full(4, index, np.float32), [index % 3])

    assert (
        compute_norm(
            measure_update(
                make_trainer(dataset=RecordDataset(), loader_options={"collate_fn": collate})
            )
        )
        > 0
    )


def test_steady_state_step_calls_loss_fn_once():
    calls = []
    trainer = make_trainer(
        loss_fn=lambda *arguments: calls.append(1) or classification_loss(*arguments)
    )
    for _ in range(8):
        trainer.step()
    calls.clear()
    for _ in range(7):
        trainer.step()
    assert len(calls) == 7
