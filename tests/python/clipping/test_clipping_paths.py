"""The probe and the slow path, which handle the operators that have no rule."""

import contextlib
import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import torchlot
from fallback_models import (
    CASES,
    TOKEN_COUNT,
    WIDTH,
    Cube,
    CustomMatmul,
    init_weight,
    make_linear,
    make_pooling_matrix,
    select_valid_tokens,
)
from reference import (
    Lambda,
    are_tensors_equal,
    assert_close,
    assert_matches_reference,
    assert_requires_retry,
    compute_norm,
    compute_reference_sum,
    compute_trainer_sum,
    get_clipping_paths,
    make_trainer,
    measure_update,
    output_loss,
)
from torchlot._core.native import _C


def make_inputs(example_count):
    return torch.randn(example_count, TOKEN_COUNT, WIDTH)


def compute_clipped_sum(model, x, max_norm, mask=None):
    return torchlot.clipped_grad(output_loss(model, [x]), model.named_parameters(), max_norm, mask)


@pytest.mark.parametrize("example_count", [2, 3, TOKEN_COUNT, WIDTH])
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(device, name, example_count):
    assert_matches_reference(
        CASES[name][0]().to(device), output_loss, [make_inputs(example_count).to(device)]
    )


@pytest.mark.parametrize("name", CASES)
def test_matches_reference_in_float64(device, name):
    model, x = CASES[name][0]().to(device).double(), make_inputs(5).to(device).double()
    assert_matches_reference(model, output_loss, [x], tolerance=1e-11)


@pytest.mark.parametrize("name", CASES)
def test_unsupported_operator_affects_only_its_parameters(name):
    make_model, first_path, other_path = CASES[name]
    for parameter, path in get_clipping_paths(make_model(), output_loss, [make_inputs(5)]).items():
        expected = {"first": first_path, "last": "fast"}.get(parameter.split(".")[0], other_path)
        assert path == expected or expected is None, parameter


def make_random_model(choices):
    """Reuses two weights and earlier results, so that one parameter has uses on several paths."""
    weight_transforms = [
        lambda m: m.a,
        lambda m: m.b.T,
        lambda m: m.a @ m.b / 2,
        lambda m: m.a.tanh() + m.b,
        lambda m: torch.ones_like(m.a).tril() @ m.b / 3,
        lambda m: F.embedding(torch.arange(WIDTH).flip(0), m.a),
    ]

    def run_sorted(h, x, layer):
        order = x[..., 0].flatten().argsort()
        return layer(h.flatten(0, 1)[order])[order.argsort()].view_as(h)

    steps = [
        lambda h, x, w: h @ w,
        lambda h, x, w: h * w[1],
        lambda h, x, w: h + w[:TOKEN_COUNT],
        lambda h, x, w: h + w[x.argmax(2)],
        lambda h, x, w: CustomMatmul.apply(h, w),
        lambda h, x, w: Cube.apply(h) + w.sum(),
        lambda h, x, w: run_sorted(h, x, lambda rows: rows @ w),
        lambda h, x, w: h * (make_pooling_matrix(x) @ select_valid_tokens(h @ w, x))[:, None],
        lambda h, x, w: torch.stack([row @ w for row in h]),
        lambda h, x, w: (w @ h.flatten(0, 1).T).T.reshape(h.shape),
        lambda h, x, w: torch.cat([w[:1].expand(len(h), 1, -1), h], 1).cumsum(1)[:, 1:],
        lambda h, x, w: F.layer_norm(h.transpose(0, 1), [WIDTH], w[0], w[1]).transpose(0, 1),
    ]

    def forward(m, x):
        derived_weights = [transform(m) for transform in weight_transforms]
        results = [x]
        for step, weight, skip in choices:
            h = steps[step % len(steps)](
                results[-1], x, derived_weights[weight % len(derived_weights)]
            ).tanh()
            results.append(h + results[skip] if skip < len(results) else h)
        return results[-1]

    return Lambda(forward, a=init_weight(WIDTH, WIDTH)(), b=init_weight(WIDTH, WIDTH)())


@given(st.lists(st.tuples(*[st.integers(0, 11)] * 3), min_size=1, max_size=5), st.integers(2, 6))
def test_combined_paths_match_reference(choices, example_count):
    torch.manual_seed(0)
    model = make_random_model(choices).double()
    assert_matches_reference(
        model, output_loss, [make_inputs(example_count).double()], tolerance=1e-10
    )


def make_counting_loss():
    passes = []

    def loss_fn(model, data):
        losses = output_loss(model, data)
        losses.register_hook(lambda _: passes.append(1))
        return losses

    return loss_fn, passes


@pytest.mark.parametrize("name", ["routed", "packed lstm", "sorted", "custom layer"])
@pytest.mark.parametrize(("example_count", "digit_count"), [(64, 1), (70, 2)])
def test_probe_runs_one_backward_pass_per_digit(name, example_count, digit_count):
    model, data = CASES[name][0](), [make_inputs(example_count)]
    loss_fn, passes = make_counting_loss()
    actual = torchlot.clipped_grad(loss_fn(model, data), model.parameters(), 5.0)
    assert len(passes) == 2 + digit_count
    assert_close(actual, compute_reference_sum(model, output_loss, data, 5.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sorted", "weight norm", "pooled by segments"])
def test_half_precision_respects_bound(device, name, dtype):
    model, x = CASES[name][0]().to(device), make_inputs(5).to(device)
    with torch.autocast(device.type, dtype):
        contributions = [
            compute_clipped_sum(model, x, 0.01, mask) for mask in torch.eye(5, device=device).bool()
        ]
    target = 0.01 * (31 / 32 if (device.type, dtype) == ("cuda", torch.bfloat16) else 1)
    margin = 0.001 if target == 0.01 else 2**-8  # CUDA applies clip factors in bfloat16
    assert all(
        (1 - margin) * target < compute_norm(grad) <= min((1 + margin) * target, 0.01)
        for grad in contributions
    )
    actual = [sum(item) for item in zip(*contributions, strict=True)]
    assert_close(actual, compute_reference_sum(model, output_loss, [x], target), tolerance=0.05)


@pytest.mark.parametrize("bad_value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("name", [name for name in CASES if name != "pooled by matmul"])
def test_extreme_example_does_not_change_other_contributions(name, bad_value):
    """Excludes pooling by a one-hot matmul, whose forward pass propagates NaN to every loss."""
    model, x = CASES[name][0](), make_inputs(3)
    others = torch.tensor([True, False, True])
    expected = compute_reference_sum(model, output_loss, [x], 0.5, others)
    x[1, 0, 1] = bad_value
    with contextlib.suppress(_C.InseparableError):
        assert_close(compute_clipped_sum(model, x, 0.5, others), expected)
    try:
        actual = compute_clipped_sum(model, x, 0.5)
    except _C.InseparableError:
        actual = compute_trainer_sum(model, output_loss, [x], 0.5)
    contribution = [a - b for a, b in zip(actual, expected, strict=True)]
    assert compute_norm(contribution) <= (0.50001 if math.isfinite(bad_value) else 1e-5)


def test_non_finite_gradient_with_finite_loss():
    def loss_fn(model, data):
        return model(*data).abs().sqrt().sum((1, 2))

    model = Lambda(
        lambda m, x: CustomMatmul.apply(Cube.apply(x * m.a), m.w),
        a=torch.ones(WIDTH),
        w=torch.randn(WIDTH, 2),
    )
    data = [make_inputs(3)]
    data[0][1] = 0
    actual = torchlot.clipped_grad(loss_fn(model, data), model.parameters(), 0.5)
    assert_close(actual, compute_reference_sum(model, loss_fn, data, 0.5))


def test_nan_example_is_detected_with_linear_loss():
    model = Lambda(lambda m, x: CustomMatmul.apply(x, m.w), w=torch.randn(WIDTH, 2))
    x = make_inputs(3)
    x[1, 0, 0] = math.nan

    def loss_fn(model, data):
        return model(*data).sum((1, 2))

    assert_requires_retry(model, loss_fn, [x])


def test_shared_row_is_not_mapped_to_example_with_dominant_gradient():
    model = Lambda(
        lambda m, scales: CustomMatmul.apply(scales, m.fc(scales.new_ones(1, 2))),
        fc=nn.Linear(2, WIDTH),
    )
    data = [torch.tensor([[1.0], [1e8], [-2.0]])]
    assert_close(
        compute_clipped_sum(model, data[0], 0.1),
        compute_reference_sum(model, output_loss, data, 0.1),
    )


@pytest.mark.parametrize("scale", [1e-33, 1e-42])
def test_underflowing_rows_are_not_mapped_to_other_examples(scale):
    def loss_fn(model, data):
        return output_loss(model, data[:1]) * data[1]

    model, data = CASES["sorted"][0](), [make_inputs(3), torch.tensor([1, scale, 1])]
    for max_norm in (1.0, 1e-19):
        actual = torchlot.clipped_grad(loss_fn(model, data), model.parameters(), max_norm)
        assert_close(actual, compute_reference_sum(model, loss_fn, data, max_norm))


def test_weight_penalty_is_included_in_each_norm():
    def loss_fn(model, data):
        return output_loss(model, data) + model.weight.square().sum()

    assert_matches_reference(make_linear(), loss_fn, [make_inputs(3)])


def assert_training_matches_reference(model, records, steps=3):
    sampler = torchlot.PoissonSampler(len(records), 5, seed=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    trainer = make_trainer(
        model,
        TensorDataset(records),
        output_loss,
        sampler=sampler,
        optimizer=optimizer,
        noise_multiplier=0.0,
        max_grad_norm=0.5,
        loader_options={"padding_multiple": 4},
    )
    device = next(model.parameters()).device
    for step in range(steps):
        data = [records[sampler.batch(step)].to(device)]
        expected = compute_reference_sum(copy.deepcopy(model), output_loss, data, 0.5)
        assert_close([5 * grad for grad in measure_update(trainer)], expected, tolerance=5e-4)
    return trainer


@pytest.mark.parametrize("name", ["sorted", "routed", "packed lstm", "custom layer", "weight norm"])
def test_example_mapping_is_recomputed_at_each_step(device, name):
    assert_training_matches_reference(CASES[name][0]().to(device), make_inputs(20))


@pytest.mark.parametrize(
    ("path", "convolve"),
    [
        ("fast", lambda conv, x: conv(x)),
        ("probe", lambda conv, x: conv(x.flip(0)).flip(0)),
        ("slow", lambda conv, x: F.conv2d(x, conv.weight.sinh(), conv.bias)),
    ],
)
def test_every_path_is_bitwise_reproducible(path, convolve):
    model = Lambda(
        lambda m, x: m.fc(m.norm(convolve(m.conv, x)).flatten(1)),
        conv=nn.Conv2d(1, 2, 3),
        norm=nn.GroupNorm(1, 2),
        fc=nn.Linear(32, 3),
    )
    records, clone = torch.randn(20, 1, 6, 6), copy.deepcopy(model)
    assert get_clipping_paths(model, output_loss, [records[:4]])["conv.weight"] == path
    for item in (model, clone):
        assert_training_matches_reference(item, records, steps=5)
    assert are_tensors_equal(model.parameters(), clone.parameters())


def test_recurrent_layers_train_with_nan_examples(device):
    model = Lambda(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(WIDTH, 3, 2, batch_first=True))
    records = make_inputs(20)
    records[::3, 0, 0] = math.nan
    assert_training_matches_reference(model.to(device), records)


def test_explain_shows_each_path():
    trainer = assert_training_matches_reference(
        CASES["custom layer"][0](), make_inputs(20), steps=1
    )
    lines = {line.split()[0]: line for line in trainer.explain().splitlines()}
    assert lines["w"].endswith("slow path, one example at a time, from CustomMatmulBackward")
    assert lines["last.weight"].endswith("fast path, at AddmmBackward0")
    assert "probe" in lines["first.weight"]


def gradient_penalty_loss(model, data):
    x = data[0].detach().requires_grad_()
    output = model(x).sin().sum((1, 2))
    (input_grads,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return output + input_grads.square().sum((1, 2))


@pytest.mark.parametrize("loss_fn", [output_loss, gradient_penalty_loss])
@pytest.mark.parametrize("frozen", ["", "weight", "bias"])
def test_gradients_propagate_through_group_norm(loss_fn, frozen):
    """The group norm rule also computes the input gradient, replacing torch's backward."""
    model = nn.Sequential(nn.Conv1d(3, 6, 2), nn.GroupNorm(2, 6), nn.Tanh())
    for name, param in model[1].named_parameters():
        nn.init.normal_(param).requires_grad_(name != frozen)
    assert_matches_reference(model, loss_fn, [torch.randn(4, 3, 5)])
