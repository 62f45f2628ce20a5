"""Custom functions and hooks that write into tensors during the backward pass."""

import operator
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchlot
from fallback_models import CustomMatmul
from reference import (
    Lambda,
    assert_matches_reference,
    assert_requires_retry,
    compute_norm,
    output_loss,
)


def compute_clipped_sum(model, loss_fn, data, mask=None):
    return torchlot.clipped_grad(loss_fn(model, data), model.parameters(), 1.0, mask)


class LeakyInPlace(torch.autograd.Function):
    """Its backward pass inverts its output in place, as memory-saving layers do."""

    @staticmethod
    def forward(ctx, x, hides_output):
        output = F.leaky_relu(x, 0.1)
        ctx.hidden = output.detach() if hides_output else None
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx, grad):
        output = ctx.saved_tensors[0] if ctx.hidden is None else ctx.hidden
        is_negative = output < 0
        output.data[is_negative] *= 10
        return torch.where(is_negative, grad / 10, grad), None


@pytest.mark.parametrize(
    "make_layer", [lambda: nn.Linear(8, 8), lambda: nn.Conv1d(8, 8, 3, padding=1)]
)
def test_custom_function_may_overwrite_saved_tensor(make_layer):
    def make_model(hides_output):
        return Lambda(
            lambda m, x: m.b(LeakyInPlace.apply(m.a(x), hides_output)),
            a=make_layer(),
            b=make_layer(),
        )

    data = [torch.randn(3, 8, 8)[:, : 8 if isinstance(make_layer(), nn.Conv1d) else 2]]
    assert_matches_reference(make_model(hides_output=False), output_loss, data)
    assert_requires_retry(make_model(hides_output=True), output_loss, data)


class SquareInPlace(torch.autograd.Function):
    """Reuses a saved tensor for the gradient, through `.data` as a raw kernel would."""

    @staticmethod
    def forward(ctx, x, storage):
        wide = torch.cat([x, x], 1)
        saved = {"slice": [wide[:, : x.size(1)]], "aliases": [wide, wide[:1]], "whole": [wide]}
        ctx.save_for_backward(*saved.get(storage, []))
        ctx.extra = {"input": wide} if storage == "attribute" else None
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        saved = ctx.extra["input"] if ctx.extra else ctx.saved_tensors[0]
        return saved.data[:, : grad.size(1)].mul_(2 * grad).clone(), None


def call_with_identity_hooks(function, *args):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return function(*args)


CALLERS = {
    "plain": operator.call,
    "hooks": call_with_identity_hooks,
    "checkpoint": partial(checkpoint, use_reentrant=False),
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("storage", ["whole", "slice", "aliases", "attribute"])
def test_overwritten_tensor_is_copied_or_detected(device, storage, caller):
    def forward(m, x):
        return m.b(CALLERS[caller](SquareInPlace.apply, m.a(x), storage))

    model = Lambda(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2)).to(device)
    assert_result = assert_matches_reference if storage == "whole" else assert_requires_retry
    assert_result(model, output_loss, [torch.randn(5, 4, device=device)])


def test_modified_input_of_custom_function_raises():
    def forward(m, x):
        hidden = m.fc(x)
        return CustomMatmul.apply(hidden, m.w) + hidden.mul_(2)

    model = Lambda(forward, fc=nn.Linear(2, 2), w=torch.randn(2, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compute_clipped_sum(model, output_loss, [torch.randn(3, 4, 2)])


class Sine(torch.autograd.Function):
    """Runs a nested backward pass that reaches the upstream layer."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        with torch.enable_grad():
            return torch.autograd.grad(x.sin(), x, grad)[0]


def test_nested_backward_pass_is_not_counted_twice():
    model = Lambda(lambda m, x: m.b(Sine.apply(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 2))
    assert_matches_reference(model, output_loss, [torch.randn(5, 8)])


class AssertSavedLayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        clone = x.clone()
        saved = x[:, ::2], x.new_ones(1).expand(3), clone, clone[:1]
        ctx.strides = [tensor.stride() for tensor in saved]
        ctx.save_for_backward(*saved)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        saved = ctx.saved_tensors
        assert [tensor.stride() for tensor in saved] == ctx.strides
        assert saved[2].data_ptr() == saved[3].data_ptr()
        return grad


def test_saved_tensors_keep_strides_and_aliasing():
    model = Lambda(lambda m, x: AssertSavedLayout.apply(m.fc(x)), fc=nn.Linear(4, 4))
    assert_matches_reference(model, output_loss, [torch.randn(3, 4)])


def scale_in_place(grads):
    grads[0].mul_(10)


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda h: h.register_hook(lambda grad: grad.mul_(10)),
        lambda h: h.grad_fn.register_prehook(scale_in_place),
        lambda h: h.grad_fn.register_hook(lambda _, grads: scale_in_place(grads)),
    ],
)
def test_in_place_gradient_hook_respects_bound(register_hook):
    def forward(m, x):
        hidden = (x + m.shift / 1000).tanh()
        register_hook(hidden)
        return hidden + m.fc(x)

    model = Lambda(forward, shift=torch.zeros(1), fc=nn.Linear(32, 32))
    data = [torch.randn(3, 32)]
    assert (
        compute_norm(
            compute_clipped_sum(model, output_loss, data, mask=torch.tensor([True, False, False]))
        )
        <= 1
    )
    assert_matches_reference(model, output_loss, data)


class InnerBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            output = 2 * leaf.sin()
        ctx.save_for_backward(leaf, output)
        return output.detach()

    @staticmethod
    def backward(ctx, grad):
        leaf, output = ctx.saved_tensors
        leaf.grad = None
        output.backward(grad, retain_graph=True)
        return leaf.grad


class Compressed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.quantize_per_tensor((x > 0).float(), 1.0, 0, torch.qint8))
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].dequantize()


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("function", [InnerBackward, Compressed])
def test_saved_tensors_that_cannot_be_cloned(function):
    model = Lambda(lambda m, x: m.b(function.apply(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    assert_matches_reference(model, output_loss, [torch.randn(3, 4)])


def test_retained_graph_detects_in_place_modification():
    layer, scale = nn.Linear(4, 4), torch.ones(4, 4)
    losses = CustomMatmul.apply(layer(torch.randn(3, 4)), scale).sum(1)
    torchlot.clipped_grad(losses, layer.parameters(), 1.0, retain_graph=True)
    scale.mul_(5)
    with pytest.raises(RuntimeError, match="inplace operation"):
        losses.sum().backward()


class OverwriteInputMatmul(CustomMatmul):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight_grad = x.T @ grad
        return torch.mm(grad, weight.T, out=x.data), weight_grad


def test_custom_function_may_overwrite_leaf_input():
    model = Lambda(
        lambda m, x: OverwriteInputMatmul.apply(x.clone().requires_grad_(), m.w),
        w=torch.randn(4, 4),
    )
    assert_matches_reference(model, output_loss, [torch.randn(4, 4)])
