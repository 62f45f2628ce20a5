"""The parts of the guarantee that concern secret values and the order of rounding."""

import logging
import re

import torch
from torch import nn
from torch.utils.data import TensorDataset

from reference import are_tensors_equal, make_trainer, measure_update
from torchlot import GaussianNoise, PoissonSampler


def make_zero_lr_trainer(secret):
    """`secret` determines its data, batches and noise. Its weights never change."""
    torch.manual_seed(secret)
    dataset = TensorDataset(secret * torch.randn(400, 4), torch.randint(3, (400,)))
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    return make_trainer(
        model,
        dataset,
        sampler=PoissonSampler(400, 100, seed=secret),
        optimizer=torch.optim.SGD(model.parameters(), lr=0),
        seed=secret,
    )


def test_no_output_depends_on_the_data_or_the_sampled_batch(capfd, caplog, recwarn, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "run id")

    def collect_observable_output(secret):
        trainer = make_zero_lr_trainer(secret)
        caplog.clear()
        recwarn.clear()
        with caplog.at_level(logging.DEBUG):
            returned = [trainer.step(), trainer.fit(), trainer.explain(), trainer.epsilon()]
        public = [
            getattr(owner, name)
            for owner in (trainer, trainer.engine)
            for name in dir(owner)
            if not name.startswith("_")
        ]
        attributes = [repr(item) for item in public if not callable(item)]
        out, err = capfd.readouterr()
        # The progress bar depends on timing, so it is removed. The pattern allows nothing else.
        bar = r"\r *\d+%\|[^|]*\| \d/4 \[[\d:<?]+, +[\d.?]+(step/s|s/step)(, epsilon [^],]+)?\] *"
        return (
            returned,
            [re.sub(r"0x\w+", "", item) for item in attributes],
            out + re.sub(bar, "", err),
            caplog.messages,
            [str(item.message) for item in recwarn],
        )

    collect_observable_output(3)  # Imports may log and warn.
    assert collect_observable_output(1) == collect_observable_output(2)


def test_a_checkpoint_is_the_same_under_any_key(monkeypatch):
    def create_checkpoint(secret):
        trainer = make_zero_lr_trainer(secret)
        trainer.step()
        return trainer.state_dict()

    monkeypatch.setattr("secrets.token_hex", lambda _: "run id")
    with torch._tensor_str.printoptions(threshold=10**6, precision=10):
        assert repr(create_checkpoint(1)) == repr(create_checkpoint(2))


def test_torch_seed_does_not_affect_the_noise():
    def measure_first_update(**options):
        torch.manual_seed(0)
        return measure_update(make_trainer(**options))

    assert are_tensors_equal(measure_first_update(seed=0), measure_first_update(seed=0))
    assert not are_tensors_equal(measure_first_update(), measure_first_update())


def test_half_precision_weights_are_rounded_after_the_noise():
    # Rounded first, sums of 257 and 258 equal gradients would be 2 clip norms apart.
    model = nn.Linear(1, 1000, bias=False).bfloat16()
    make_trainer(
        model,
        TensorDataset(torch.ones(257, 1).bfloat16()),
        lambda m, data: m(data[0]).sum(1),
        batch_size=257,
        max_grad_norm=100,
        seed=0,
    ).step()
    expected = torch.full((1000, 1), 257.0)
    GaussianNoise(seed=0).add_(expected, 100, scale=1 / 257)
    assert torch.equal(model.weight.grad, expected.bfloat16())
