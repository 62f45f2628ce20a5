"""Models and collate functions that sample, and how often they are tested."""

import random
from random import gauss

import numpy as np
import pytest
import torch
import transformers
from numpy.random import standard_normal
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate
from torchvision.transforms import RandomCrop, RandomResizedCrop

import torchlot
from reference import (
    Lambda,
    assert_step_rejected,
    classification_loss,
    compute_norm,
    make_classification_dataset,
    make_trainer,
    measure_update,
)

UNSEEDED_GENERATOR = np.random.default_rng()


def map_rows(function):
    return lambda x: torch.stack([function(row) for row in x])


def map_images(transform):
    return map_rows(lambda row: transform(row.view(1, 2, 2)).flatten())


def add_samples(sample):
    return lambda x: x + torch.as_tensor(np.asarray(sample(x.shape)), dtype=x.dtype)


def sample_other_index(row):
    while (index := random.randrange(4)) == row.argmax():
        pass
    return row * row[index]


INDEPENDENT_TRANSFORMS = {
    "crop": map_images(RandomCrop(2, padding=1)),
    "resized crop": map_images(RandomResizedCrop(2)),
    "noise in a loop": map_rows(lambda row: row + torch.randn(4)),
    "noise for some rows": map_rows(lambda row: row + torch.rand(4) if row[0] > 0 else row),
    "rejection in a loop": map_rows(
        lambda row: row + nn.init.trunc_normal_(torch.empty(4), a=0.5, b=2)
    ),
    "rejection that reads the row": map_rows(sample_other_index),
    "loop over all elements": lambda x: (
        x + torch.tensor([random.random() for _ in range(x.numel())]).view_as(x)
    ),
    "feature order": lambda x: x.gather(1, torch.rand(x.shape).argsort(1)),
    "branch on the batch size": lambda x: (
        x + torch.rand_like(x) if len(x) > 2 else torch.rand_like(x) + x
    ),
    "random.choice": map_rows(lambda row: row * random.choice([-1, 1])),
    "random.choices": lambda x: x * torch.tensor(random.choices([1, 2, 3], k=len(x)))[:, None],
    "imported gauss": map_rows(lambda row: row + gauss(0, 1)),
    "np.random.normal": add_samples(lambda shape: np.random.normal(0, 1, shape)),
    "np.random.uniform": add_samples(lambda shape: np.random.uniform(-1, 1, size=shape)),
    "np.random.randint": add_samples(lambda shape: np.random.randint(9, size=shape)),
    "np.random.choice": add_samples(lambda shape: np.random.choice(np.arange(9), shape)),
    "np.random.dirichlet": add_samples(lambda shape: np.random.dirichlet([1] * 4, shape[0])),
    "np.random.poisson": lambda x: torch.tensor(np.random.poisson(x.abs().numpy())).float(),
    "imported standard_normal": add_samples(lambda shape: standard_normal(shape)),
    "seed from entropy": add_samples(lambda shape: np.random.seed() or np.random.random(shape)),
    "seed from the row": map_rows(lambda row: random.seed(row[0].item()) or row + random.random()),
    "new generator": add_samples(lambda shape: np.random.default_rng().normal(size=shape)),
    "global generator": add_samples(lambda shape: UNSEEDED_GENERATOR.integers(9, size=shape)),
}


@pytest.mark.parametrize("name", INDEPENDENT_TRANSFORMS)
@pytest.mark.parametrize("location", ["loss_fn", "collate_fn"])
def test_independent_samples_are_accepted(name, location):
    def transform(data):
        return INDEPENDENT_TRANSFORMS[name](data[0]), data[1]

    options = {"loss_fn": lambda model, data: classification_loss(model, transform(data))}
    if location == "collate_fn":
        options = {"loader_options": {"collate_fn": lambda rows: transform(default_collate(rows))}}
    originals = np.random.normal, random.choice, UNSEEDED_GENERATOR, gauss
    trainer = make_trainer(**options)
    for _ in range(4):
        assert compute_norm(measure_update(trainer)) > 0
    assert originals == (np.random.normal, random.choice, UNSEEDED_GENERATOR, gauss)


DEPENDENT_TRANSFORMS = {
    "sorted samples": lambda x: x + x[torch.rand(len(x)).argsort()],
    "partner in a loop": lambda x: torch.stack([row + random.choice(x) for row in x]),
    "np.random.permutation": lambda x: x + x[np.random.permutation(len(x))],
    "generator object": lambda x: x + x[UNSEEDED_GENERATOR.permutation(len(x))],
    "noise scaled by the batch": add_samples(lambda shape: np.random.randn(*shape) / shape[0]),
    "gate of 1 in 500": lambda x: x + x.flip(0) * (np.random.rand() > 0.998),
    "one of ten choices": lambda x: x + x.flip(0) * (random.randrange(10) == 6),
    "two gates": lambda x: x + x.flip(0) * (torch.rand(()) < 0.4) * (torch.rand(()) > 0.6),
    "generator seeded in each call": add_samples(
        lambda shape: np.random.default_rng(0).random(shape)
    ),
    "np.random.seed": add_samples(lambda shape: np.random.seed(0) or np.random.random(shape)),
    "random.seed": lambda x: random.seed(0) or map_rows(lambda row: row + random.random())(x),
}


@pytest.mark.parametrize("name", DEPENDENT_TRANSFORMS)
def test_dependent_samples_are_rejected(name):
    def loss_fn(model, data):
        return classification_loss(model, [DEPENDENT_TRANSFORMS[name](data[0]), data[1]])

    assert_step_rejected(make_trainer(loss_fn=loss_fn), "cross-example dependence")


def test_samples_in_collate_fn_are_rejected_if_the_dataset_seeds_their_generator():
    class SeedingDataset(TensorDataset):
        def __getitem__(self, index):
            np.random.seed(index)
            return super().__getitem__(index)

    def collate_with_noise(records):
        inputs, labels = default_collate(records)
        return add_samples(lambda shape: np.random.random(shape))(inputs), labels

    dataset = SeedingDataset(*make_classification_dataset().tensors)
    make_trainer(dataset=dataset).step()
    trainer = make_trainer(dataset=dataset, loader_options={"collate_fn": collate_with_noise})
    assert_step_rejected(trainer, "cross-example dependence")


def test_generator_object_with_known_seed_is_rejected():
    transform, generator = (
        add_samples(lambda shape: generator.random(shape)),
        np.random.default_rng(0),
    )
    trainer = make_trainer(
        loss_fn=lambda m, data: classification_loss(m, [transform(data[0]), data[1]])
    )
    assert_step_rejected(trainer, "seeded generator object")


def test_numpy_and_python_generators_are_secret_during_a_step_and_then_restored():
    def run_step():
        def loss_fn(model, data):
            samples.append((np.random.rand(), random.random()))
            return classification_loss(model, data)

        samples = []
        np.random.seed(42)
        random.seed(42)
        make_trainer(loss_fn=loss_fn).step()
        return samples[0], (np.random.rand(), random.random())

    (first, first_after), (second, second_after) = run_step(), run_step()
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert (
        first_after
        == second_after
        == (np.random.RandomState(42).rand(), random.Random(42).random())
    )


def count_calls(trainer_options, loss_fn, step_count):
    """Returns the number of calls of `loss_fn` in each step."""
    calls, counts = [], []
    trainer = make_trainer(
        loss_fn=lambda *args: calls.append(1) or loss_fn(*args), seed=0, **trainer_options
    )
    for _ in range(step_count):
        calls.clear()
        trainer.step()
        counts.append(len(calls))
    return counts


def compute_masked_losses(model, data):
    is_target = torch.bernoulli(torch.full(data[0].shape, 0.15)).bool()
    logits = model(data[0].masked_fill(is_target, 0))
    return torchlot.token_cross_entropy(logits, data[0].masked_fill(~is_target, -100))


def make_token_options(model):
    return {
        "model": model,
        "dataset": TensorDataset(torch.randint(3, 16, (64, 8))),
        "batch_size": 8,
    }


def test_masked_prediction_is_tested_once():
    model = nn.Sequential(nn.Embedding(16, 4), nn.Linear(4, 16))
    assert count_calls(make_token_options(model), compute_masked_losses, 15)[8:] == [1] * 7


def test_gradients_of_masked_prediction_are_compared():
    model = nn.Sequential(nn.Embedding(16, 4), nn.Linear(4, 16))

    def scale_gradient(module, inputs, output):
        output.register_hook(lambda grad: grad / len(grad))

    model[0].register_forward_hook(scale_gradient)
    trainer = make_trainer(loss_fn=compute_masked_losses, **make_token_options(model))
    assert_step_rejected(trainer, "gradient of '0.weight'")


def test_layer_dropout_is_rarely_retested():
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_attention_heads": 1}
    config = transformers.OPTConfig(vocab_size=16, num_hidden_layers=6, layerdrop=0.2, **sizes)

    def loss_fn(model, data):
        return torchlot.token_cross_entropy(model(data[0], use_cache=False).logits, data[0])

    counts = count_calls(make_token_options(transformers.OPTForCausalLM(config)), loss_fn, 31)
    assert sum(count > 1 for count in counts[16:]) <= 1


def test_new_operator_is_tested_after_the_budget_for_recombined_graphs_is_spent():
    def forward(m, x):
        for index, layer in enumerate(m.layers):
            x = x if trainer.steps_taken % 7 == index else layer(x)
        return x - x.detach().mean(0) if trainer.steps_taken == 10 else x

    trainer = make_trainer(Lambda(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(6))))
    for _ in range(10):
        trainer.step()
    assert_step_rejected(trainer, "cross-example dependence")


def test_parameter_that_no_test_can_cover_is_rarely_retested():
    def forward(m, x):
        samples = torch.rand_like(x)
        return m.fc(x) + m.scale * samples.std(1, keepdim=True)

    model = Lambda(forward, fc=nn.Linear(4, 3), scale=torch.ones(3))
    assert count_calls({"model": model}, classification_loss, 15)[8:] == [1] * 7


@pytest.mark.parametrize("microbatch_size", [None, 1, 3])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_batch_without_labels_is_a_step_of_noise(device, microbatch_size, requires_grad):
    def loss_fn(model, data):
        if (data[1] < 0).all():
            return torch.zeros(len(data[1]), device=device, requires_grad=requires_grad)
        return F.cross_entropy(model(data[0]), data[1], ignore_index=-1, reduction="none")

    dataset = make_classification_dataset()
    dataset.tensors[1][4:] = -1
    model, options = nn.Linear(4, 3).to(device), {"microbatch_size": microbatch_size}
    trainer = make_trainer(model, dataset, loss_fn, batch_size=8, noise_multiplier=0.0, **options)
    has_labels = [bool((trainer.loader.sampler.batch(step) < 4).any()) for step in range(12)]
    assert len(set(has_labels)) == 2
    assert [compute_norm(measure_update(trainer)) > 0 for _ in range(12)] == has_labels
    dataset.tensors[1][:] = -1
    assert compute_norm(measure_update(make_trainer(model, dataset, loss_fn, **options))) > 0


@pytest.mark.parametrize("microbatch_size", [None, 1])
def test_detached_loss_is_an_error(microbatch_size):
    trainer = make_trainer(
        loss_fn=lambda *args: classification_loss(*args).detach(), microbatch_size=microbatch_size
    )
    with pytest.raises(ValueError, match="does not depend on any trainable parameter"):
        trainer.step()
