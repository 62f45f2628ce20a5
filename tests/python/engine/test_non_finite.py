"""A non-finite record adds zero, and leaves the other records' contributions unchanged."""

import contextlib
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import torchlot
from ranks import run_on_ranks
from reference import Lambda, assert_close, compute_norm
from torchlot import DataLoader, PoissonSampler, PrivacyEngine, PrivacyError
from torchlot.engine.executors.row_coupling import may_couple_rows


def get_owners(x):
    return torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])


def create_one_hot(x):
    return F.one_hot(get_owners(x), len(x)).T.to(x.dtype)


def pool_segments(x):
    offsets = torch.arange(len(x) + 1, device=x.device) * x.shape[1]
    return torchlot.segment_reduce(x.flatten(0, 1), offsets, "sum")


def pool_prefix_sums(x):
    prefix_sums = x.flatten(0, 1).double().cumsum(0)[x.shape[1] - 1 :: x.shape[1]]
    return prefix_sums.diff(dim=0, prepend=prefix_sums.new_zeros(1, 4)).to(x.dtype)


# Each sums the tokens of `[B, tokens, width]`, and multiplies other examples' rows by zero.
POOLINGS = {
    "one-hot product": lambda x: create_one_hot(x) @ x.flatten(0, 1),
    "broadcast mask": lambda x: (create_one_hot(x)[..., None] * x.flatten(0, 1)).sum(1),
    "loop over masks": lambda x: torch.stack(
        [(x.flatten(0, 1) * (get_owners(x) == i)[:, None]).sum(0) for i in range(len(x))]
    ),
    "masked neighbour": lambda x: (x + 0 * x.roll(1, 0)).sum(1),
    "masked total": lambda x: (x + 0 * x.sum(0)).sum(1),
    "prefix sums": pool_prefix_sums,
}
pool_one_hot = POOLINGS["one-hot product"]


def create_model(forward):
    torch.manual_seed(0)
    return Lambda(forward, first=nn.Linear(4, 4), head=nn.Linear(4, 1))


def create_records(count=13):
    return torch.rand(count, 3, 4, generator=torch.Generator().manual_seed(1)) + 0.5


def squared_loss(model, data):
    return (model(data[0]) - 3).square().sum(1)


def create_engine(model, x, loss_fn=squared_loss, **options):
    loader = DataLoader(TensorDataset(x), PoissonSampler(len(x), len(x), seed=1))
    options = {"max_grad_norm": 0.5, "delta": 1e-5, "noise_multiplier": 0.0, **options}
    return PrivacyEngine(model, loss_fn, loader, **options)


def compute_sum(model, x, loss_fn=squared_loss, step_count=1, **options):
    """Returns the clipped sum of all records, as the last of `step_count` steps computes it."""
    engine = create_engine(model, x, loss_fn, **options)
    for _ in range(step_count):
        engine.compute_private_gradients()
    return [torch.zeros_like(p) if p.grad is None else len(x) * p.grad for p in model.parameters()]


def assert_adds_zero(model, value, rows=(5,), loss_fn=squared_loss, **options):
    x = create_records()
    others = x[[row for row in range(len(x)) if row not in rows]]
    x[list(rows), 1] = value
    expected = compute_sum(model, others, loss_fn, **options)
    assert compute_norm(expected) > 2
    assert_close(compute_sum(model, x, loss_fn, **options), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_record_that_spreads_through_pooling_adds_zero(pooling, value, device):
    assert_adds_zero(create_model(lambda m, x: m.head(POOLINGS[pooling](x))).to(device), value)


@pytest.mark.parametrize("microbatch_size", [None, 1, 2, 4])
@pytest.mark.parametrize("rows", [(0,), (12,), (0, 1, 2, 3, 7, 12)])
def test_any_position_microbatch_and_periodic_check(rows, microbatch_size):
    model = create_model(lambda m, x: m.head(pool_one_hot(x)))
    assert_adds_zero(model, math.nan, rows, microbatch_size=microbatch_size, step_count=4)


def pool_before_square_root(m, x):
    """Where the factor is zero, the loss is finite and the backward pass gives NaN."""
    return m.head((pool_one_hot(m.first(x)).square() * x[:, 1]).sqrt())


@pytest.mark.parametrize(
    ("forward", "value"),
    [
        (lambda m, x: m.head(pool_one_hot(x.log())), -1),
        (lambda m, x: m.head(pool_one_hot(x.exp())), 1e3),
        (lambda m, x: m.head(pool_one_hot(m.first(x))), math.nan),
        (lambda m, x: m.head(pool_one_hot(x).squeeze()), math.nan),
        (pool_before_square_root, 0),
    ],
    ids=["logarithm", "overflow", "pooled activations", "squeeze", "backward pass"],
)
def test_record_that_becomes_non_finite_in_the_model_adds_zero(forward, value):
    assert_adds_zero(create_model(forward), value)


def test_loss_that_replaces_nan_with_zero():
    model = create_model(lambda m, x: m.head(pool_one_hot(x)))
    assert_adds_zero(model, math.nan, loss_fn=lambda *args: squared_loss(*args).nan_to_num())


def test_record_that_is_finite_alone_contributes_without_affecting_others():
    x = create_records()
    x[5, 1, 2] = math.inf
    expected = compute_sum(create_model(lambda m, x: m.head(x.sum(1).tanh())), x)
    model = create_model(lambda m, x: m.head(pool_one_hot(x).tanh()))
    assert_close(compute_sum(model, x), expected)


def test_batch_of_only_non_finite_records_adds_zero():
    model = create_model(lambda m, x: m.head(x.sum(1)))
    assert compute_norm(compute_sum(model, create_records() * math.nan)) == 0


@pytest.mark.parametrize("value", [math.nan, math.inf, 0], ids=["nan", "inf", "backward pass"])
def test_rounding_of_equal_bfloat16_rows_is_unchanged(value):
    def autocast_loss(model, data):
        with torch.autocast("cpu", torch.bfloat16):
            losses = squared_loss(model, data).float()
        return (losses * data[0][:, 1, 2]).sqrt()

    x = create_records(1).repeat(129, 1, 1)
    x[30, 1, 2] = value
    others = torch.cat([x[:30], x[31:]])
    model = create_model(lambda m, x: m.head(pool_segments(m.first(x))))
    sums = [compute_sum(model, records, autocast_loss) for records in (x, others)]
    # Only the division by the expected batch size rounds differently.
    assert compute_norm([a - b for a, b in zip(*sums, strict=True)]) < 1e-4


def test_only_the_non_finite_record_runs_alone_when_others_overflow_float16():
    row_counts = []

    def overflowing_loss(model, data):
        row_counts.append(len(data[0]))
        with torch.autocast("cpu", torch.float16):
            return 1e6 * squared_loss(model, data).float()

    model = create_model(lambda m, x: m.head((x + 0 * x.roll(1, 0)).sum(1)))
    assert_adds_zero(model, math.nan, loss_fn=overflowing_loss)
    assert row_counts.count(1) == 1


def test_explain_does_not_reveal_the_record():
    def describe_first_step(x):
        engine = create_engine(create_model(lambda m, x: m.head(pool_one_hot(m.first(x)))), x)
        engine.compute_private_gradients()
        return engine.explain()

    x = create_records()
    expected = describe_first_step(x)
    x[5] = math.nan
    assert describe_first_step(x) == expected


@pytest.mark.parametrize("row", [0, 5])
def test_non_finite_record_does_not_conceal_cross_example_dependence(row):
    x = create_records()
    x[row] = math.nan
    with pytest.raises(PrivacyError, match="cross-example dependence"):
        compute_sum(create_model(lambda m, x: m.head((x - x.mean(0)).sum(1))), x)


def check_on_rank(rank):
    assert_adds_zero(create_model(lambda m, x: m.head(pool_one_hot(x))), math.nan)


def test_record_on_one_of_two_ranks_adds_zero():
    run_on_ranks(2, check_on_rank)


def detect_coupling(forward):
    loader = DataLoader(TensorDataset(create_records()), PoissonSampler(13, 4))
    return may_couple_rows(loader, lambda data, _: forward(data[0]), contextlib.nullcontext)


@pytest.mark.parametrize(
    "forward", [*POOLINGS.values(), lambda x: x.flatten(0, 1)[x[..., 0].long() * 0] * 0]
)
def test_shapes_reveal_operators_that_can_spread_nan(forward):
    assert detect_coupling(forward)


@pytest.mark.parametrize(
    "create_layer",
    [
        partial(nn.Linear, 4, 2),
        partial(nn.Conv1d, 3, 2, 2),
        partial(nn.GroupNorm, 1, 3),
        partial(nn.TransformerEncoderLayer, 4, 2, 8, batch_first=True),
        lambda: pool_segments,
        lambda: lambda x: nn.Embedding(2, 4)(x.long())[:, 0],
        lambda: lambda x: F.cross_entropy(x, x[:, 0].long(), reduction="none").mean(1),
    ],
)
def test_ordinary_layers_need_no_check_on_a_gpu(create_layer):
    assert not detect_coupling(create_layer())
