"""The independence test has the same power in every precision."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from reference import Lambda, assert_step_rejected, classification_loss, make_trainer
from torchlot import PoissonSampler
from torchlot.validation import independence, precision

# The dtype of the weights, and that of autocast.
PRECISIONS = {
    "float32": (torch.float32, None),
    "bfloat16 autocast": (torch.float32, torch.bfloat16),
    "float16 autocast": (torch.float32, torch.float16),
    "bfloat16 weights": (torch.bfloat16, None),
}


def make_trainer_in(
    precision_name, device, model, dataset=None, loss_fn=classification_loss, **options
):
    weight_dtype, autocast_dtype = PRECISIONS[precision_name]
    autocast = torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None)
    return make_trainer(model.to(device, weight_dtype), dataset, autocast(loss_fn), **options)


def pad_records(records):
    sequences, targets = zip(*records, strict=True)
    return pad_sequence(list(sequences), batch_first=True), torch.stack(targets)


def make_encoder(has_mask):
    def forward(m, ids):
        mask = (ids > 0)[..., None]
        hidden = m.layer(m.table(ids), src_key_padding_mask=(ids == 0) if has_mask else None)
        return m.head((hidden * mask).sum(1) / mask.sum(1))

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return Lambda(forward, table=nn.Embedding(20, 16), layer=layer, head=nn.Linear(16, 3))


def make_sequences():
    lengths = torch.randint(20, 25, (64,)).tolist()
    return [(torch.randint(1, 20, (length,)), torch.randint(3, ())) for length in lengths]


PADDING = {"loader_options": {"collate_fn": pad_records}}


@pytest.mark.parametrize("precision_name", PRECISIONS)
@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_must_mask_padding(device, precision_name, has_mask):
    model = make_encoder(has_mask)
    trainer = make_trainer_in(precision_name, device, model, make_sequences(), **PADDING)
    if has_mask:
        trainer.fit(progress=False)
        assert {p.dtype for p in model.parameters()} == {PRECISIONS[precision_name][0]}
    else:
        assert_step_rejected(trainer, "lengths")


@pytest.mark.parametrize("precision_name", PRECISIONS)
@pytest.mark.parametrize("is_gradient_only", [False, True])
def test_dependence_below_half_precision_rounding_is_rejected(
    device, precision_name, is_gradient_only
):
    def loss_fn(model, data):
        losses = classification_loss(model, [data[0].to(model.weight.dtype), data[1]])
        term = losses - losses.detach() if is_gradient_only else losses
        return losses + term * len(losses) / 4000

    trainer = make_trainer_in(precision_name, device, nn.Linear(4, 3), None, loss_fn)
    assert_step_rejected(trainer, "gradient of" if is_gradient_only else "example's loss changes")


@pytest.mark.parametrize("precision_name", PRECISIONS)
def test_fitted_regression_through_attention_is_accepted(device, precision_name):
    """The residuals are 1e-5 of the outputs, so rounding dominates the losses."""
    model, records = make_encoder(has_mask=True).eval(), make_sequences()
    model.to(PRECISIONS[precision_name][0]).float()
    targets = 100 * model(pad_records(records)[0]).detach()[:, 0] + torch.randn(64) / 2000
    dataset = [(ids, target) for (ids, _), target in zip(records, targets, strict=True)]

    def loss_fn(model, data):
        return (1e4 * (100 * model(data[0])[:, 0] - data[1])).abs()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    trainer = make_trainer_in(
        precision_name, device, model, dataset, loss_fn, optimizer=optimizer, **PADDING
    )
    trainer.fit(progress=False)
    assert trainer.steps_taken == 4


@pytest.mark.parametrize("has_mask", [False, True])
def test_large_frozen_weights_are_widened_by_each_operator(device, has_mask):
    model = make_encoder(has_mask)
    model.layer.requires_grad_(False)
    dtypes = set()
    model.layer.register_forward_hook(lambda layer, *_: dtypes.add(layer.linear1.weight.dtype))
    trainer = make_trainer_in("bfloat16 weights", device, model, make_sequences(), **PADDING)
    with mock.patch.object(precision, "_MAX_WIDENED_FROZEN_BYTES", 0):
        trainer.step() if has_mask else assert_step_rejected(trainer, "lengths")
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("has_mask", [False, True])
def test_model_that_requires_half_precision_is_tested_in_it(device, has_mask):
    def require_bfloat16(_, inputs):
        assert inputs[0].dtype == torch.bfloat16

    model = make_encoder(has_mask)
    model.layer.register_forward_pre_hook(require_bfloat16)
    trainer = make_trainer_in("bfloat16 weights", device, model, make_sequences(), **PADDING)
    trainer.step() if has_mask else assert_step_rejected(trainer, "lengths")
    assert trainer.steps_taken == has_mask


def test_widened_values_do_not_outlive_the_test():
    def forward(m, x):
        if len(m.cache) != len(x):
            m.cache = torch.ones(len(x), 1, dtype=m.fc.weight.dtype)
        return m.fc(x * m.cache)

    model = Lambda(forward, fc=nn.Linear(4, 3), cache=()).bfloat16()
    dataset = TensorDataset(torch.randn(2, 4).bfloat16(), torch.arange(2))
    trainer = make_trainer(model, dataset, batch_size=2, epochs=3)
    trainer.fit(progress=False)
    assert model.cache.dtype == torch.bfloat16


def test_reduced_float32_is_disabled_only_during_the_test():
    def loss_fn(model, data):
        settings.append(torch.get_float32_matmul_precision())
        return classification_loss(model, data)

    settings = []
    torch.set_float32_matmul_precision("medium")
    try:
        make_trainer(loss_fn=loss_fn).step()
        settings.append(torch.get_float32_matmul_precision())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert settings == ["medium", *["highest"] * (len(settings) - 2), "medium"]


def test_large_model_is_tested_on_half_of_the_rows_at_a_time():
    def loss_fn(model, data):
        batches.append(data[0][:, 0].tolist())
        return classification_loss(model, data)

    batches, dataset = [], TensorDataset(torch.randn(16, 4), torch.zeros(16, dtype=torch.long))
    with mock.patch.object(independence, "_MAX_UNSPLIT_ELEMENTS", 0):
        make_trainer(dataset=dataset, loss_fn=loss_fn).step()
    assert max(map(len, batches[1:])) == 8
    assert {value for batch in batches[1:] for value in batch} == set(batches[0])


@pytest.mark.cuda
@pytest.mark.parametrize("precision_name", PRECISIONS)
def test_peak_memory_is_close_to_that_of_a_step(precision_name):
    layers = [nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(4096, 512), *layers, nn.Linear(512, 4096))

    def loss_fn(model, data):
        return F.cross_entropy(model(data[0]).mT, data[0], reduction="none").mean(1)

    dataset, peaks = TensorDataset(torch.randint(4096, (8, 1024))), []
    sampler = PoissonSampler(8, 8, seed=0)
    trainer = make_trainer_in(
        precision_name, torch.device("cuda"), model, dataset, loss_fn, sampler=sampler
    )
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        trainer.step()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] < 1.4 * peaks[2]
