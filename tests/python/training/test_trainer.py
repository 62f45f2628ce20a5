import copy
import math
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import torchlot
from reference import (
    Lambda,
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    compute_norm,
    compute_reference_sum,
    make_classification_dataset,
    make_trainer,
    measure_update,
    output_loss,
)
from torchlot import PoissonSampler, PrivacyError


def find_seed_for_batch_size(count, size, batch):
    return next(
        seed
        for seed in range(10_000)
        if len(PoissonSampler(size, batch, seed=seed).batch(0)) == count
    )


@pytest.mark.parametrize("microbatch_size", [None, 1, 3])
@pytest.mark.parametrize("padding_multiple", [1, 32])
def test_steps_match_the_reference_and_rerun_identically(microbatch_size, padding_multiple):
    dataset = TensorDataset(torch.randn(16, 1, 6, 6), torch.randint(3, (16,)))
    initial = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(32, 3))
    runs = [copy.deepcopy(initial) for _ in range(2)]
    for model in runs:
        trainer = make_trainer(
            model,
            dataset,
            batch_size=4,
            noise_multiplier=0,
            max_grad_norm=0.1,
            microbatch_size=microbatch_size,
            loader_options={"padding_multiple": padding_multiple},
        )
        for step in range(5):
            expected = compute_reference_sum(
                model, classification_loss, dataset[trainer.loader.sampler.batch(step)], 0.1
            )
            trainer.step()
            assert_close([4 * param.grad for param in model.parameters()], expected)
    assert are_tensors_equal(*map(clone_weights, runs))


@pytest.mark.parametrize("sampled", [10, 17])
@pytest.mark.parametrize("microbatch_size", [None, 8])
def test_the_divisor_is_the_expected_batch_size(sampled, microbatch_size):
    model, dataset = nn.Linear(4, 2), TensorDataset(torch.ones(64, 4))
    example_gradient = compute_reference_sum(model, output_loss, dataset[:1], 0.1)
    sampler = PoissonSampler(64, 16, seed=find_seed_for_batch_size(sampled, 64, 16))
    trainer = make_trainer(
        model,
        dataset,
        output_loss,
        sampler=sampler,
        noise_multiplier=0,
        max_grad_norm=0.1,
        microbatch_size=microbatch_size,
    )
    assert_close(measure_update(trainer), [sampled * part / 16 for part in example_gradient])


@pytest.mark.parametrize("sampled", [0, 1, 4, 9])
def test_microbatches_include_every_example_and_get_noise_once(sampled):
    sizes = []

    def loss_fn(model, data):
        sizes.append(len(data[0]))
        return model(data[0])[:, 0]

    sampler = PoissonSampler(40, 4, seed=find_seed_for_batch_size(sampled, 40, 4))
    trainer = make_trainer(
        nn.Linear(40, 1, bias=False),
        TensorDataset(torch.eye(40)),
        loss_fn,
        sampler=sampler,
        microbatch_size=4,
        seed=9,
    )
    expected = torch.zeros(1, 40).index_fill_(1, sampler.batch(0), 1)
    torchlot.GaussianNoise(seed=9).add_([expected], 1.0)
    assert_close(measure_update(trainer), [expected.double() / 4])
    assert trainer.steps_taken == 1
    assert max(sizes) == 4


@pytest.mark.parametrize(("padding_multiple", "multiple"), [(None, 4), (32, 32)])
def test_padding_is_finer_unless_the_multiple_is_given(padding_multiple, multiple):
    sizes = []
    trainer = make_trainer(
        dataset=make_classification_dataset(1000),
        batch_size=128,
        loader_options={"padding_multiple": padding_multiple},
        loss_fn=lambda model, data: sizes.append(len(data[0])) or classification_loss(model, data),
    )
    for step in range(8):
        sizes.clear()
        trainer.step()
        # Validation runs after the step's own forward pass.
        assert sizes[0] == math.ceil(len(trainer.loader.sampler.batch(step)) / multiple) * multiple


def test_every_element_gets_noise_of_the_expected_std():
    model = Lambda(
        lambda m, x: 0 * m.used(x), used=nn.Linear(100, 100, bias=False), unused=torch.zeros(10_000)
    )
    trainer = make_trainer(
        model,
        TensorDataset(torch.ones(200, 100)),
        output_loss,
        batch_size=20,
        max_grad_norm=2.0,
        seed=0,
    )
    for update in measure_update(trainer):
        assert (update == 0).float().mean() < 0.03  # 2.5% of the noise rounds to zero
        assert update.std().item() == pytest.approx(0.1, rel=0.03)


def test_empty_batches_get_noise_and_are_recorded():
    sampler = PoissonSampler(10, 0.1, seed=0)
    trainer = make_trainer(
        nn.Linear(2, 1), TensorDataset(torch.randn(10, 2)), output_loss, sampler=sampler
    )
    assert all(compute_norm(measure_update(trainer)) > 0 for _ in range(50))
    assert sum(len(sampler.batch(step)) == 0 for step in range(50)) > 30
    assert sampler.state_dict()["step"] == trainer.steps_taken == 50
    assert trainer.epsilon() == torchlot.accounting.epsilon(sampler, 1.0, 50, 1e-5)


def test_fit_spends_the_budget_and_later_steps_raise(capsys):
    trainer = make_trainer(
        nn.Linear(2, 1),
        TensorDataset(torch.randn(200, 2)),
        output_loss,
        batch_size=20,
        epsilon=4,
        epochs=3,
    )
    assert trainer.epsilon() == 0
    assert trainer.fit() is None
    assert trainer.steps_taken == 30
    assert 3.99 < trainer.epsilon() <= 4
    # The progress bar shows steps, speed and epsilon. The pattern allows nothing else.
    captured = capsys.readouterr()
    assert captured.out == ""
    assert re.fullmatch(
        r"100%\|.*\| 30/30 \[[\d:<]+, +[\d.]+step/s, epsilon 4\]\s*", captured.err.split("\r")[-1]
    )

    before = clone_weights(trainer.model)
    with pytest.raises(PrivacyError, match="budget of epsilon=4 is spent"):
        trainer.step()
    assert are_tensors_equal(clone_weights(trainer.model), before)
    assert trainer.loader.state_dict()["step"] == trainer.steps_taken == 30


def test_a_callback_can_stop_fit_and_fit_can_continue():
    trainer, callback_steps = make_trainer(epochs=2, loader_options={"num_workers": 1}), []

    def callback(trainer):
        callback_steps.append(trainer.steps_taken)
        if trainer.steps_taken == 3:
            trainer.stop()

    trainer.fit(callback, progress=False)
    assert callback_steps == [1, 2, 3]
    trainer.fit(callback, progress=False)
    assert callback_steps == list(range(1, 9))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        torch.optim.AdamW,
        torch.optim.Adafactor,
        torch.optim.RMSprop,
        torch.optim.SparseAdam,
        lambda params: torch.optim.Adam(params, fused=True),
    ],
)
def test_any_optimizer_and_scheduler_is_stepped(make_optimizer):
    model = nn.Linear(4, 3)
    optimizer = make_optimizer(model.parameters())
    learning_rate = optimizer.param_groups[0]["lr"]
    trainer = make_trainer(
        model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    )
    for _ in range(3):
        assert all(update.any() for update in measure_update(trainer))
    assert optimizer.param_groups[0]["lr"] == learning_rate / 8


def test_frozen_parameters_modes_and_hooks_are_unchanged():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout().eval(), nn.Linear(4, 3))
    model(torch.ones(4)).sum().backward()
    model[0].requires_grad_(False)
    trainer = make_trainer(model)
    assert [bool(update.any()) for update in measure_update(trainer)] == [False, False, True, True]
    assert [module.training for module in model] == [True, False, True]
    assert not any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules()
    )
    assert re.search(
        r"0\.weight +not trained.*2\.weight +fast path, at AddmmBackward0", trainer.explain(), re.S
    )


def test_autocast_around_the_loop_uses_the_updated_weights():
    dataset, initial = make_classification_dataset(), nn.Linear(4, 3)
    inner_autocast = make_trainer(
        copy.deepcopy(initial), dataset, torch.autocast("cpu")(classification_loss), seed=0
    )
    outer_autocast = make_trainer(copy.deepcopy(initial), dataset, seed=0)
    inner_autocast.fit(progress=False)
    with torch.autocast("cpu"):
        outer_autocast.fit(progress=False)
    assert are_tensors_equal(
        clone_weights(outer_autocast.model), clone_weights(inner_autocast.model)
    )


def test_microbatch_size_1_is_exact_for_any_operator():
    model = Lambda(
        lambda m, x: m.act(m.lstm(x)[0]), lstm=nn.LSTM(4, 3, batch_first=True), act=nn.PReLU()
    )
    dataset = TensorDataset(torch.randn(8, 5, 4))
    expected = compute_reference_sum(model, output_loss, dataset[:], 1.0)
    make_trainer(
        model, dataset, output_loss, batch_size=8, noise_multiplier=0, microbatch_size=1
    ).step()
    assert_close([8 * param.grad for param in model.parameters()], expected)


def test_a_rewound_or_shared_sampler_repeats_no_batch():
    sampler, sampled = PoissonSampler(200, 50, seed=0), []
    start = sampler.state_dict()
    trainers = [
        make_trainer(
            nn.Linear(200, 1, bias=False),
            TensorDataset(torch.eye(200)),
            lambda m, data: m(data[0])[:, 0],
            sampler=sampler,
            noise_multiplier=0,
            loader_options={"num_workers": workers},
        )
        for workers in (0, 1)
    ]
    for trainer in trainers * 3:
        sampled.append(measure_update(trainer)[0][0].nonzero()[:, 0].tolist())
        sampler.load_state_dict(start)
    assert sampled == [sampler.batch(step).tolist() for step in range(6)]


def test_only_accountable_batches_are_accepted():
    model, dataset = nn.Linear(4, 3), make_classification_dataset()
    shuffled = torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True)
    with pytest.raises(PrivacyError, match=r"torchlot\.PoissonSampler"):
        torchlot.DPTrainer(
            model,
            torch.optim.SGD(model.parameters()),
            classification_loss,
            shuffled,
            max_grad_norm=1,
            delta=1e-5,
            epsilon=1,
        )
    with pytest.raises(PrivacyError, match="rank 1 of world_size 2"):
        make_trainer(sampler=PoissonSampler(64, 8, seed=0, rank=1, world_size=2))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: ConcatDataset([data, data]),
        lambda data: ConcatDataset([data, TensorDataset(*data.tensors)]),
        lambda data: ConcatDataset([data, Subset(data, [3])]),
        lambda data: ConcatDataset([Subset(data, range(40)), Subset(data, range(39, 64))]),
        lambda data: Subset(data, [0, 63, -1]),
        lambda data: Subset(ConcatDataset([data, data]), [1, 2, 65]),
        lambda data: Subset(ConcatDataset([data, Subset(data, []), data]), [64, 63, 0]),
    ],
)
def test_duplicates_are_rejected(wrap):
    with pytest.raises(PrivacyError, match="duplicates"):
        make_trainer(dataset=wrap(make_classification_dataset()), batch_size=2)


def test_disjoint_subsets_of_one_dataset_are_accepted():
    data = make_classification_dataset()
    parts = [
        *torch.utils.data.random_split(data, [0.5, 0.5]),
        Subset(ConcatDataset([data, make_classification_dataset()]), [70]),
    ]
    assert compute_norm(measure_update(make_trainer(dataset=ConcatDataset(parts)))) > 0


@pytest.mark.parametrize("name", ["max_grad_norm", "delta", "epsilon", "epochs", "microbatch_size"])
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_invalid_numbers_are_named_in_the_error(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}: use"):
        make_trainer(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_multiplier": -1}, "noise_multiplier is -1"),
        ({"noise_multiplier": None}, "exactly one"),
        ({"loss_fn": nn.CrossEntropyLoss()}, r"loss_fn is CrossEntropyLoss.*\(model, data\)"),
        ({"optimizer": torch.optim.SGD}, "optimizer is <class"),
        ({"loss_fn": "cross_entropy"}, "loss_fn is 'cross_entropy'"),
        ({"update": "zero"}, "update is 'zero'"),
        ({"scheduler": "cosine"}, "scheduler is 'cosine'"),
        ({"model": len, "optimizer": "adam"}, "model is <built-in"),
        ({"dataset": torch.utils.data.DataLoader(range(64))}, "DataLoader, which cannot be read"),
        ({"noise_multiplier": 1, "epsilon": 1}, "exactly one"),
        (
            {"optimizer": torch.optim.SGD(nn.Linear(7, 2).parameters())},
            r"optimizer holds .*\[2, 7\].* model lacks",
        ),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**options)


def test_an_integer_callback_is_rejected_before_any_step():
    trainer = make_trainer()
    with pytest.raises(ValueError, match=r"callback is 10.*epochs="):
        trainer.fit(10)
    assert trainer.steps_taken == 0


@pytest.mark.parametrize(
    "reshape", [torch.mean, lambda losses: losses[:, None], lambda losses: losses[:2], list]
)
def test_a_loss_of_the_wrong_shape_changes_no_weight(reshape):
    trainer = make_trainer(loss_fn=lambda model, data: reshape(classification_loss(model, data)))
    before = clone_weights(trainer.model)
    with pytest.raises(
        ValueError, match=r'loss_fn returned .*one loss per example.*reduction="none"'
    ) as error:
        trainer.step()
    assert not re.search(r"\d", str(error.value))  # the sampled batch size is private
    assert are_tensors_equal(clone_weights(trainer.model), before)
    assert trainer.steps_taken == 1


def test_the_demo_learns():
    output = subprocess.run(
        [sys.executable, "-m", "torchlot", "demo"], capture_output=True, text=True, check=True
    ).stdout
    accuracy, epsilon = re.fullmatch(
        r"accuracy +([\d.]+)%.*\nepsilon +([\d.]+).*\ncost +[\d.]+x.*\n", output
    ).groups()
    assert float(accuracy) > 80
    assert float(epsilon) == 3
