"""The sensitivity bound of `clipped_grad`, and the models that it rejects."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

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


def compute_clipped_sum(model, data, max_norm, mask=None, loss_fn=output_loss):
    return torchlot.clipped_grad(loss_fn(model, data), model.named_parameters(), max_norm, mask)


def compute_contributions(model, data, max_norm, loss_fn=output_loss):
    masks = torch.eye(len(data[0]), dtype=torch.bool)
    return [compute_clipped_sum(model, data, max_norm, mask, loss_fn) for mask in masks]


def weighted_output_loss(model, data):
    """A loss whose gradient with respect to the model output is `data[1]`."""
    return (model(data[0]) * data[1]).flatten(1).sum(1)


def test_small_tied_embedding():
    model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11))
    model[1].weight = model[0].weight
    data = [torch.randint(11, (3, 5))]
    assert_close(
        compute_clipped_sum(model, data, 0.1), compute_reference_sum(model, output_loss, data, 0.1)
    )


def test_position_embedding_shared_by_batch():
    model = Lambda(
        lambda m, ids: m.fc(m.tokens(ids) + m.positions(torch.arange(5)[None])),
        tokens=nn.Embedding(11, 4),
        positions=nn.Embedding(5, 4),
        fc=nn.Linear(4, 2),
    )
    assert_matches_reference(model, output_loss, [torch.randint(11, (3, 5))])


def vectorized_token_loss(model, data):
    losses = F.cross_entropy(model(data[0]).transpose(1, 2), data[1], reduction="none")
    return losses.sum(1) / (data[1] != -100).sum(1)


def library_token_loss(model, data):
    return torchlot.token_cross_entropy(model(data[0]), data[1])


def looped_token_loss(model, data):
    return torch.stack(list(map(F.cross_entropy, model(data[0]), data[1])))


@pytest.mark.parametrize("loss_fn", [vectorized_token_loss, looped_token_loss, library_token_loss])
def test_loss_normalized_by_per_example_token_count(loss_fn):
    model = nn.Linear(4, 7)
    targets = torch.randint(7, (3, 6))
    targets[1, 2:] = targets[2] = -100
    data = [torch.randn(3, 6, 4), targets]
    assert_close(
        compute_clipped_sum(model, data, 0.5, loss_fn=loss_fn),
        compute_reference_sum(model, loss_fn, data, 0.5),
    )
    assert compute_norm(compute_contributions(model, data, 0.5, loss_fn)[2]) == 0


def test_layer_subclass_with_overridden_forward():
    class Doubled(nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(4, 4), Doubled(2, 4)).double()
    assert_matches_reference(model, output_loss, [torch.randn(3, 4, dtype=torch.float64)], 1e-9)


@pytest.mark.parametrize("mode", ["autocast", "parameters"])
def test_bfloat16_respects_bound(mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    data = [torch.randn(4, 8)]
    expected = compute_reference_sum(model, output_loss, data, 0.1)
    if mode == "parameters":
        model, data = model.bfloat16(), [data[0].bfloat16()]
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        actual = compute_clipped_sum(model, data, 0.1)
        contributions = compute_contributions(model, data, 0.1)
    assert {grad.dtype for grad in actual} == {torch.float32}
    assert_close(actual, expected, tolerance=0.05)
    assert all(0.0999 < compute_norm(grad) <= 0.1 for grad in contributions)


@pytest.mark.parametrize("row_count", [1, 3])
def test_float16_small_gradients_do_not_underflow(row_count):
    def loss_fn(model, data):
        return 1e-4 * model(data[0]).to(data[0].dtype).square().mean(1)

    model, data = nn.Linear(8, 4096), [torch.randn(row_count, 8)]
    with torch.autocast("cpu", torch.float16):
        actual = compute_clipped_sum(model, data, 1e-6, loss_fn=loss_fn)
    assert_close(actual, compute_reference_sum(model, loss_fn, data, 1e-6), tolerance=0.005)


@pytest.mark.parametrize("max_norm", [1.0, 1e9])
def test_float16_retries_only_the_examples_that_overflow(backend, max_norm):
    def loss_fn(model, data):
        return (model(data[0]).squeeze(1).to(data[1].dtype) - data[1]).square()

    def compute_sum(targets, mask):
        with torch.autocast(targets.device.type, torch.float16):
            losses = loss_fn(model, [inputs, targets])
        return torchlot.clipped_grad(losses, model.parameters(), max_norm, mask)

    model, inputs = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(6, 8)
    targets, mask = torch.tensor([1, 170, 1e5, math.nan, -170, 170]), torch.arange(6) < 5
    expected = compute_reference_sum(model, loss_fn, [inputs, targets], max_norm, mask)
    assert_close(compute_sum(targets, mask), expected, tolerance=0.005)
    is_first = torch.arange(6) == 0
    assert are_tensors_equal(compute_sum(targets, is_first), compute_sum(torch.ones(6), is_first))


LAYERS = {
    "one row": (lambda: nn.Linear(32, 32, bias=False), (32,)),
    "gram": (lambda: nn.Linear(32, 32, bias=False), (2, 32)),
    "dense": (lambda: nn.Linear(3, 3), (8, 3)),
    "convolution": (lambda: nn.Conv1d(2, 2, 1), (2, 8)),
    "patches": (lambda: nn.Conv1d(16, 16, 3, padding=1, bias=False), (16, 2)),
    "depthwise": (lambda: nn.Conv1d(2, 2, 3, padding=1, groups=2), (2, 8)),
}


@pytest.mark.parametrize("size", [10.0**power for power in range(-1, 8)])
def test_cancelling_token_gradients(backend, size):
    model = nn.Linear(32, 32, bias=False)
    inputs = size * torch.randn(5, 1, 32) + torch.randn(5, 2, 32)
    output_grads = torch.randn(5, 1, 32) * torch.tensor([[1.0], [-1.0]])
    data = [inputs, output_grads]
    assert_close(
        compute_clipped_sum(model, data, 1.0, loss_fn=weighted_output_loss),
        compute_reference_sum(model, weighted_output_loss, data, 1.0),
        tolerance=1e-4,
    )
    assert all(
        compute_norm(grad) <= 1
        for grad in compute_contributions(model, data, 1.0, weighted_output_loss)
    )


def test_cancelling_lookups_do_not_absorb_other_examples(backend):
    table = nn.Embedding(3, 4)
    output_grads = torch.stack(
        [torch.full((2, 4), 0.1), torch.tensor([[1e9], [-1e9]]).expand(2, 4)]
    )
    data = [torch.zeros(2, 2, dtype=torch.long), output_grads]
    assert_close(
        compute_clipped_sum(table, data, 1.0, loss_fn=weighted_output_loss),
        compute_reference_sum(table, weighted_output_loss, data, 1.0),
    )


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("inputs", "output_grads", "max_norm"),
    [
        (1e30, 1, 1),
        (1e-25, 1e30, 1),
        (1e-25, 1e17, 1e-12),
        (1e15, 1e15, 1e-15),
        (1e-8, 1e-8, 1e-19),
    ],
)
def test_overflow_and_underflow(backend, layer, inputs, output_grads, max_norm):
    make_model, shape = LAYERS[layer]
    model, data = (
        make_model(),
        [inputs * torch.randn(3, *shape), output_grads * torch.randn(3, *shape)],
    )
    for grad in compute_contributions(model, data, max_norm, weighted_output_loss):
        assert 0.999 * max_norm < compute_norm(grad) <= max_norm


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("bad_value", [math.nan, math.inf])
@pytest.mark.parametrize("is_masked", [False, True])
def test_non_finite_example_contributes_exactly_zero(backend, layer, bad_value, is_masked):
    make_model, shape = LAYERS[layer]
    model, inputs = make_model(), torch.randn(4, *shape)
    mask = torch.tensor([True, False, True, True])
    expected = compute_clipped_sum(model, [inputs], 0.5, mask)
    inputs[1].view(-1)[0] = bad_value
    assert are_tensors_equal(
        compute_clipped_sum(model, [inputs], 0.5, mask if is_masked else None), expected
    )


LAZY_TENSOR_CASES = {
    "negated input": lambda fc, x, w: fc(torch.complex(x, -x).conj().imag),
    "negated gradient": lambda fc, x, w: torch.complex(x, fc(x)).conj().imag,
    "negated weight gradient": lambda fc, x, w: x * torch.complex(w, w.flip(0)).conj().imag,
    "zero gradient": lambda fc, x, w: fc(x).sgn() + x * w.exp().sgn() + x * w,
}


# max_norm=1e-20 forces the per-example fallback for every example.
@pytest.mark.parametrize("max_norm", [1.0, 1e-20])
@pytest.mark.parametrize("example_count", [1, 3])
@pytest.mark.parametrize("name", LAZY_TENSOR_CASES)
def test_lazily_negated_and_zero_tensors(backend, name, example_count, max_norm):
    model = Lambda(
        lambda m, x: LAZY_TENSOR_CASES[name](m.fc, x, m.w), fc=nn.Linear(20, 20), w=torch.randn(20)
    )
    data = [torch.randn(example_count, 2, 20)]
    assert_close(
        compute_clipped_sum(model, data, max_norm),
        compute_reference_sum(model, output_loss, data, max_norm),
    )


def test_bfloat16_sum_of_equal_rows_does_not_saturate():
    model = nn.Linear(4, 4).bfloat16()
    single_sum = compute_clipped_sum(
        model, [torch.ones(2, 4).bfloat16()], 1.0, torch.tensor([True, False])
    )
    total = compute_clipped_sum(model, [torch.ones(5000, 4).bfloat16()], 1.0)
    assert_close(total, [5000 * grad.double() for grad in single_sum])


def test_retain_graph_and_grad_attribute_is_unchanged():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model[0].bias.requires_grad_(False)
    losses = output_loss(model, [torch.randn(3, 4)])
    first = torchlot.clipped_grad(losses, model.parameters(), 1.0, retain_graph=True)
    assert are_tensors_equal(torchlot.clipped_grad(losses, model.parameters(), 1.0), first)
    assert not first[1].any()
    assert all(param.grad is None for param in model.parameters())


def test_sums_are_not_aliased_and_have_parameter_strides():
    model = Lambda(
        lambda m, x: m.conv(x) + m.a + m.b,
        conv=nn.Conv2d(3, 4, 2),
        a=torch.zeros(1),
        b=torch.zeros(1),
    )
    model.conv.to(memory_format=torch.channels_last)
    for row_count in (1, 3):
        sums = compute_clipped_sum(model, [torch.randn(row_count, 3, 4, 4)], 1.0)
        assert len({grad.data_ptr() for grad in sums}) == len(sums)
        assert [grad.stride() for grad in sums] == [p.stride() for p in model.parameters()]


class HiddenLayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grad):
        ctx.layer(ctx.x.requires_grad_()).backward(grad)
        return ctx.x.grad, None


def apply_to_hidden(function):
    return lambda: Lambda(lambda m, x: function(m.fc(x)), fc=nn.Linear(4, 4))


def swap_rows_in_place(h):
    h[0] = h[1]
    return h


def make_hooked_model(register_hook):
    def forward(m, x):
        weight = m.w.T
        output = x @ weight
        register_hook(m.w, weight, output)
        return output

    return lambda: Lambda(forward, w=torch.ones(4, 4))


REJECTED_MODELS = {
    "hook on a parameter": (
        make_hooked_model(lambda w, _, __: w.register_hook(torch.neg)),
        "'w'.*hook",
    ),
    "hook on a weight": (
        make_hooked_model(lambda _, weight, __: weight.register_hook(torch.neg)),
        "'w'.*hook",
    ),
    "hook on a node": (
        make_hooked_model(lambda _, __, out: out.grad_fn.register_prehook(lambda g: (-g[0],))),
        "'w'.*hook",
    ),
    "batch norm": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
        r"'1\.bias'.*BatchNorm",
    ),
    "batch mean": (
        apply_to_hidden(lambda h: h - h.mean(0)),
        r"'fc\.\w+'.*cross-example dependence.*MeanBackward",
    ),
    "contrastive": (apply_to_hidden(lambda h: h @ h.T), "cross-example dependence.*MmBackward"),
    "softmax over the batch": (
        apply_to_hidden(lambda h: h.softmax(0)),
        r"'fc\.\w+'.*SoftmaxBackward",
    ),
    "cumulative sum over the batch": (apply_to_hidden(lambda h: h.cumsum(-2)), "CumsumBackward"),
    "roll of the flattened batch": (apply_to_hidden(lambda h: h.roll(1)), "RollBackward"),
    "transposed batch": (apply_to_hidden(lambda h: h + h.T), "cross-example dependence"),
    "adjacent row": (
        apply_to_hidden(lambda h: h + torch.cat([h[1:], h[:1]])),
        "cross-example dependence",
    ),
    "first row broadcast": (
        apply_to_hidden(lambda h: h + h[0]),
        "cross-example dependence.*SelectBackward",
    ),
    "rows swapped in place": (apply_to_hidden(swap_rows_in_place), "CopySlices"),
    "overlapping windows": (
        apply_to_hidden(lambda h: h.as_strided((4, 4), (2, 1))),
        "AsStridedBackward",
    ),
    "pooling over the batch": (
        apply_to_hidden(lambda h: F.avg_pool1d(h.T, 3, 1, 1).T),
        "AvgPool2DBackward",
    ),
    "layer norm over the batch": (
        apply_to_hidden(lambda h: F.layer_norm(h, (4, 4))),
        "LayerNormBackward",
    ),
    "attention over the batch": (
        lambda: nn.TransformerEncoderLayer(4, 1, 4, dropout=0),
        "Cannot clip",
    ),
    "batch mean after a frozen layer": (
        lambda: nn.Sequential(
            nn.Linear(4, 4),
            nn.Linear(4, 4).requires_grad_(False),
            Lambda(lambda _, h: h - h.mean(0)),
        ),
        r"'0\.\w+'.*cross-example dependence.*MeanBackward",
    ),
    "two towers": (
        lambda: Lambda(
            lambda m, x: m.a(x) @ F.normalize(m.b(x)).T, a=nn.Linear(4, 3), b=nn.Linear(4, 3)
        ),
        r"'b\.\w+'.*cross-example dependence.*MmBackward",
    ),
    "layer hidden in a custom function": (
        lambda: Lambda(
            lambda m, x: HiddenLayerFunction.apply(x.requires_grad_(), m.fc), fc=nn.Linear(4, 4)
        ),
        r"'fc\.weight'.*HiddenLayerFunctionBackward",
    ),
    "parameter with a batch axis": (
        lambda: Lambda(lambda m, x: x + m.w, w=torch.ones(4, 4)),
        "'w'.*not shared",
    ),
    "counts over the batch": (
        lambda: Lambda(
            lambda m, x: m.table(x.argmax(1)), table=nn.Embedding(4, 2, scale_grad_by_freq=True)
        ),
        "'table.weight'.*scale_grad_by_freq",
    ),
    "reentrant checkpoint": (
        lambda: Lambda(
            lambda m, x: checkpoint(m.fc, x.requires_grad_(), use_reentrant=True),
            fc=nn.Linear(4, 4),
        ),
        "use_reentrant=False",
    ),
}


@pytest.mark.parametrize("name", REJECTED_MODELS)
def test_rejection_names_parameter_and_operator(name):
    make_model, message = REJECTED_MODELS[name]
    model = make_model()
    with pytest.raises(torchlot.PrivacyError, match=message):
        compute_clipped_sum(model, [torch.randn(4, 4)], 1.0)
    assert all(param.grad is None for param in model.parameters())


def test_broadcast_mean_loss_is_rejected():
    model = nn.Linear(4, 2)
    losses = model(torch.randn(5, 4)).square().mean().expand(5)
    with pytest.raises(torchlot.PrivacyError, match=r"cross-example dependence.*MeanBackward"):
        torchlot.clipped_grad(losses, model.parameters(), 1.0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_norm": 0}, "max_norm is 0"),
        ({"max_norm": -1}, "max_norm is -1"),
        ({"max_norm": math.nan}, "max_norm is nan"),
        ({"mask": torch.ones(2, dtype=torch.bool)}, r"mask .*shape \[2\].* 3 examples"),
        ({"mask": torch.ones(3)}, "mask has type Float"),
        ({"losses": torch.ones((), requires_grad=True)}, "one loss per example"),
        ({"losses": torch.ones(3)}, "does not depend on any trainable parameter"),
        ({"params": []}, "params is empty"),
        ({"params": [torch.ones(2, requires_grad=True)] * 2}, "listed twice"),
    ],
)
def test_invalid_arguments(overrides, message):
    model = nn.Linear(4, 2)
    arguments = {
        "losses": model(torch.ones(3, 4)).sum(1),
        "params": model.parameters(),
        "max_norm": 1,
    }
    with pytest.raises(ValueError, match=message):
        torchlot.clipped_grad(**arguments | overrides)
