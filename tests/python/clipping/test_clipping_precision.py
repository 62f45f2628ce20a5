"""Clipping at each precision that matrix products can have."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import torchlot
from reference import (
    Lambda,
    are_tensors_equal,
    assert_close,
    assert_matches_reference,
    compute_norm,
    compute_reference_sum,
    output_loss,
)


@pytest.fixture(params=["bfloat16", "highest", "high", "medium"])
def dtype(request):
    if request.param != "bfloat16":
        torch.set_float32_matmul_precision(request.param)
    yield torch.bfloat16 if request.param == "bfloat16" else torch.float32
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def margin(backend, dtype):
    return 1 / 32 if dtype == torch.bfloat16 and backend != "cpu" else 0


def make_tied_model(vocabulary_size, width):
    return Lambda(
        lambda m, ids: F.linear(m.norm(m.linear(m.table(ids))), m.table.weight) / width,
        table=nn.Embedding(vocabulary_size, width),
        linear=nn.Linear(width, width),
        norm=nn.LayerNorm(width),
    )


def clip_first_example(inputs, slopes, max_norm, uses_slow_path=False):
    """The clipped gradient of the first example, which is inputs[0]^T slopes[0] before clipping."""
    weight = inputs.new_zeros(inputs.shape[2], slopes.shape[2]).requires_grad_()
    slow = inputs.new_zeros(1).requires_grad_(uses_slow_path)
    losses = (inputs @ weight * slopes).sum((1, 2)) + inputs[:, 0, 0].sign() * slow.cos()
    actual, _ = torchlot.clipped_grad(
        losses, [weight, slow], max_norm, torch.arange(len(inputs)) == 0
    )
    return actual.double()


# One row, Gram matrices within a warp's width and past it, and dense gradients.
@pytest.mark.parametrize(("tokens", "vocabulary_size"), [(1, 90), (5, 4500), (37, 130), (150, 90)])
def test_a_make_tied_model_is_near_the_reference(margin, dtype, tokens, vocabulary_size):
    model, data = (
        make_tied_model(vocabulary_size, 100).to(dtype),
        [torch.randint(vocabulary_size, (3, tokens))],
    )
    actual = torchlot.clipped_grad(output_loss(model, data), list(model.parameters()), 0.01)
    assert_close(actual, compute_reference_sum(model, output_loss, data, 0.01 * (1 - margin)), 0.03)


@pytest.mark.parametrize("tokens", [2, 33, 70])
def test_full_precision_is_exact_on_every_backend(backend, tokens):
    assert_matches_reference(
        make_tied_model(150, 130), output_loss, [torch.randint(150, (3, tokens))]
    )


@pytest.mark.parametrize("tokens", [1, 2, 16])
@pytest.mark.parametrize("cancellation", [0, 0.7, 0.97])
@pytest.mark.parametrize("widths", [(64, 80), (80, 64)])
@pytest.mark.parametrize("uses_slow_path", [False, True])
def test_the_bound_holds_when_every_value_rounds_the_same_way(
    margin, dtype, tokens, cancellation, widths, uses_slow_path
):
    inputs, slopes = (torch.ones(2, tokens, width) for width in widths)
    slopes[:, 1::2] *= -cancellation
    for size in torch.linspace(1, 2, 9).tolist():
        actual = clip_first_example(
            (inputs * size).to(dtype), (slopes * size).to(dtype), 1e-3, uses_slow_path
        )
        assert (0.9999 - 2 * margin) * 1e-3 <= compute_norm([actual]) <= 1e-3


def test_the_bound_holds_when_a_long_sum_drops_its_small_terms(margin, dtype):
    inputs, slopes = torch.ones(2, 2, 8), torch.full((2, 2, 20_000), 2.0**-13)
    slopes[:, :, 0] = 1
    assert (
        0.9999 - 2 * margin
        <= compute_norm([clip_first_example(inputs.to(dtype), slopes.to(dtype), 1.0)])
        <= 1
    )


def test_the_bound_holds_when_only_the_dropped_terms_are_left(margin, dtype):
    inputs, slopes = torch.ones(2, 2, 8), torch.full((2, 2, 20_000), 2.0**-13)
    slopes[:, :, 0] = torch.tensor([1, -1])
    for max_norm in (1e-2, 0.05):
        actual = clip_first_example(inputs.to(dtype), slopes.to(dtype), max_norm)
        assert (0.9999 - 2 * margin) * max_norm <= compute_norm([actual]) <= max_norm


def test_padding_that_changes_the_method_keeps_the_margin(backend, dtype):
    # Values of few bits are multiplied exactly at any precision.
    inputs, slopes = torch.randint(-3, 4, (2, 2, 16, 64)).to(dtype)
    by_grams = clip_first_example(inputs, slopes, 1.0)
    dense = clip_first_example(*(F.pad(rows, (0, 0, 0, 32)) for rows in (inputs, slopes)), 1.0)
    rounding = 2**-8 if dtype == torch.bfloat16 else 2e-7
    assert compute_norm([by_grams]) == pytest.approx(compute_norm([dense]), rel=rounding)


@pytest.mark.parametrize("uses_onednn", [True, False])
@pytest.mark.parametrize(("examples", "tokens"), [(2, 1), (9, 7), (30, 37)])
def test_large_products_are_exact_in_either_library(monkeypatch, uses_onednn, examples, tokens):
    layer, data = nn.Linear(530, 510, bias=False), [torch.randn(examples, tokens, 530)]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", uses_onednn)
    assert_matches_reference(layer, output_loss, data)


@given(st.data())
def test_wide_convolutions_of_few_positions(data):
    # In float32 on the CPU, these keep their images and store no patches.
    torch.manual_seed(0)
    rank, frames = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    kernel, stride, padding = (
        data.draw(st.tuples(*[st.integers(low, low + 1)] * rank)) for low in (2, 1, 0)
    )
    layer = getattr(nn, f"Conv{rank}d")(40, 70, kernel, stride, padding)
    model = Lambda(lambda m, x: m.layer(x.flatten(0, 1)), layer=layer)
    assert_matches_reference(model, output_loss, [torch.randn(3, frames, 40, *[3] * rank)])


@pytest.mark.parametrize(
    ("kernel", "padding", "image"),
    [((3,), 1, (7,)), ((3, 2), (1, 0), (2, 9)), ((3, 3), 2, (3, 4)), ((2, 3, 3), 1, (2, 3, 2))],
)
def test_overlapping_patches_take_their_norm_from_the_pixels(kernel, padding, image):
    layer = getattr(nn, f"Conv{len(kernel)}d")(48, 96, kernel, padding=padding)
    assert_matches_reference(layer, output_loss, [torch.randn(5, 48, *image)])


@pytest.mark.parametrize("uses", [1, 2])
def test_convolution_gradients_larger_than_their_activations(uses):
    model = Lambda(
        lambda m, x: sum(m.layer(x + use) for use in range(uses)),
        layer=nn.Conv2d(8, 12, 3, groups=2),
    )
    assert_matches_reference(model, output_loss, [torch.randn(5, 8, 3, 4)])


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_a_non_finite_example_adds_zero(backend, dtype, non_finite_value):
    inputs, slopes = torch.randn(2, 2, 4, 64).to(dtype)
    expected = clip_first_example(inputs, slopes, 1.0)
    inputs[1, 2, 3] = non_finite_value
    assert torch.equal(clip_first_example(inputs, slopes, 1.0), expected)


def test_repeated_lookups_are_summed_in_one_order(backend):
    table, data = nn.Embedding(3, 40), [torch.randint(3, (40, 30))]
    runs = [torchlot.clipped_grad(output_loss(table, data), [table.weight], 1.0) for _ in range(2)]
    assert are_tensors_equal(*runs)


def test_many_lookups_do_not_excuse_the_rounding_of_scaled_rows(backend):
    """At this clip factor the two rows round apart, and their difference grows by 6%."""
    weight = torch.zeros(8, 8, requires_grad=True)
    rows, signs = torch.zeros(2, 2, 2, 8).bfloat16()
    rows[0, :, 0], signs[0, :, 0] = torch.tensor([148, 132]) / 128, torch.tensor([1, -1])
    max_norm = 0.2508450 * 16 / 128 / (31 / 32)
    for inputs, output_grads in ((rows, signs), (signs, rows)):
        losses = (F.linear(inputs, weight.bfloat16()) * output_grads).float().sum((1, 2))
        losses = losses + 0 * F.embedding(torch.zeros(2, 4096).long(), weight).sum((1, 2))
        assert compute_norm(torchlot.clipped_grad(losses, [weight], max_norm)) <= max_norm
