"""`explain()` does not depend on the records, and has no side effect."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from ranks import take_steps
from reference import Lambda, are_tensors_equal, clone_weights, make_trainer, output_loss
from resumable import make_random_trainer


def apply_rare_layer(model, x):
    is_rare = x[:, :1] > 100
    return model.common(x) + (model.rare(x) * is_rare if is_rare.any() else 0)


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize(
    ("make_model", "value"),
    [
        (lambda: Lambda(lambda m, x: m.layer(x, x), layer=nn.Bilinear(4, 4, 2)), math.nan),
        (lambda: Lambda(apply_rare_layer, common=nn.Linear(4, 2), rare=nn.Linear(4, 2)), 1000),
    ],
)
def test_one_record_does_not_change_the_explanation(make_model, value, index):
    def explain_after_step():
        trainer = make_trainer(make_model(), TensorDataset(records), output_loss, batch_size=8)
        return take_steps(trainer, 1).explain()

    records = torch.randn(8, 4)
    expected = explain_after_step()
    records[index] = value
    assert explain_after_step() == expected
    assert "not determined" not in expected


def test_methods_are_determined_for_masked_tokens_and_string_labels():
    def loss_fn(model, data):
        pooled = (model(data["tokens"]) * data["mask"][..., None]).sum((1, 2))
        return pooled / data["mask"].sum(1)

    def collate_records(records):
        tokens = torch.tensor([[{"yes": 1, "no": 2}[word]] * 3 for word in records])
        return {"tokens": tokens, "mask": torch.ones_like(tokens)}

    options = {"batch_size": 4, "loader_options": {"collate_fn": collate_records}}
    trainer = make_trainer(nn.Embedding(5, 4), ["yes", "no"] * 4, loss_fn, **options)
    assert "fast path" in trainer.explain()


def test_explain_changes_neither_buffers_nor_a_seeded_run():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    make_trainer(model).explain()
    assert not model[0].running_mean.any()

    expected = clone_weights(take_steps(make_random_trainer(), 2).model)
    trainer = take_steps(make_random_trainer(), 1)
    trainer.explain()
    assert are_tensors_equal(clone_weights(take_steps(trainer, 1).model), expected)
