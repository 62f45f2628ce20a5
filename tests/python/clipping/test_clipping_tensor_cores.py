"""The GPU kernels that multiply tiles: fused Gram matrices, and implicit-GEMM convolutions.

Operands are small integers, whose products are exact in every precision, TF32 included.
"""

import math

import pytest
import torch
from torch import nn

import torchlot
from reference import OpRecorder, assert_close, compute_norm, compute_reference_sum


@pytest.fixture(params=["shim", pytest.param("cuda", marks=pytest.mark.cuda)], autouse=True)
def _gpu_kernels(request):
    if request.param == "shim":
        request.getfixturevalue("shim")
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield


@pytest.fixture(params=["float32", "tf32", "bfloat16", "float16"])
def dtype(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=request.param == "tf32"):
        yield getattr(torch, request.param.replace("tf32", "float32"))


def sample_integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(dtype)


def compute_linear_loss(layer, data):
    """The gradient of the layer's output is data[1]."""
    inputs, output_grads = data
    outputs = layer(inputs.flatten(0, 1)).view(output_grads.shape)
    return (outputs * output_grads).flatten(1).sum(1)


def get_margin(dtype):
    return 1 / 32 if dtype == torch.bfloat16 else 0


# Rows on both sides of the tile's 128, with several examples in a tile; columns on both sides of a
# stage's 64 and a chunk's 512, aligned and not.
@pytest.mark.parametrize(
    ("examples", "rows", "input_width", "output_width"),
    [
        (70, 2, 8, 9),
        (7, 37, 80, 577),
        (3, 64, 520, 129),
        (3, 65, 136, 200),
        (2, 128, 264, 264),
        (3, 129, 263, 272),
        (2, 270, 552, 576),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fused_gram_matrices_give_each_norm(dtype, examples, rows, input_width, output_width):
    layer = nn.Linear(input_width, output_width, bias=False).to(dtype)
    data = [
        sample_integers(examples, rows, width, dtype=dtype) for width in (input_width, output_width)
    ]
    data[0][1, -1, -1] = math.nan
    for index in (0, examples - 1) if examples > 2 else (0,):
        mask = torch.arange(examples) == index
        gradient = data[1][index].double().T @ data[0][index].double()
        # A clip factor of 1/4 scales bfloat16 exactly, and one that is 0.4% off does not.
        max_norm = compute_norm([gradient]) / 4 / (1 - get_margin(dtype))
        losses = compute_linear_loss(layer, data)
        actual = torchlot.clipped_grad(losses, [layer.weight], max_norm, mask)
        assert_close(actual, [gradient / 4], 1e-5)


def test_more_weights_than_one_launch_takes():
    layers = nn.ModuleList(nn.Linear(24, 20 + i, bias=False) for i in range(70)).bfloat16()

    def compute_loss(layers, data):
        return sum((layer(data[0]).sum(2) * data[1]).sum(1) for layer in layers)

    data = [sample_integers(4, 3, 24), sample_integers(4, 3)]
    data[0][1, 0, 0] = math.inf
    data[1][2] *= 1e25
    actual = torchlot.clipped_grad(compute_loss(layers, data), layers.parameters(), 1.0)
    assert_close(actual, compute_reference_sum(layers, compute_loss, data, 31 / 32), 2**-8)


def test_long_factors_that_cancel_are_scaled_in_float32():
    """Rounding the scaled factor would exceed the margin, and it is too long for the fallback."""
    rows, width = 770, 3090
    inputs, output_grads = torch.ones(2, 2, rows, width).bfloat16()
    output_grads[0, 1::2] = -31 / 32
    weight = torch.zeros(width, width).bfloat16().requires_grad_()
    if weight.is_cpu:
        pytest.skip("too large for the shim")
    losses = (inputs @ weight * output_grads).sum((1, 2))
    (actual,) = torchlot.clipped_grad(losses, [weight], 1.0, torch.arange(2) == 0)
    assert compute_norm([actual]) == pytest.approx(31 / 32, rel=1e-4)


# Gradients are recomputed at the first image size, stored at the second, and split into slices of
# positions at the third.
CONVOLUTIONS = {
    "3x3": (lambda: nn.Conv2d(16, 24, 3, padding=1), [(3, 5), (12, 13)]),
    "several tiles": (lambda: nn.Conv2d(24, 136, 3, padding=1), [(3, 3)]),
    "RGB stem": (lambda: nn.Conv2d(3, 16, 7, stride=2, padding=3), [(6, 6), (33, 31)]),
    "odd channels": (lambda: nn.Conv2d(5, 7, (2, 3), dilation=2), [(4, 5), (12, 12)]),
    "1x1": (lambda: nn.Conv2d(40, 48, 1), [(2, 3), (9, 9)]),
    "patches": (lambda: nn.Conv2d(3, 40, 4, stride=4), [(8, 9), (32, 32)]),
    "1d": (lambda: nn.Conv1d(8, 8, 5, padding=4), [(3,), (150,), (2100,)]),
    "3d": (lambda: nn.Conv3d(8, 8, (2, 3, 2), (1, 2, 1), 1), [(2, 3, 2), (5, 9, 6)]),
    "transposed": (lambda: nn.ConvTranspose2d(8, 16, 3, 2, 1, 1), [(2, 2), (9, 8)]),
}


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "image_size"),
    [(name, size) for name, (_, sizes) in CONVOLUTIONS.items() for size in sizes],
)
def test_convolutions(dtype, name, image_size, is_channels_last):
    layer = CONVOLUTIONS[name][0]().to(dtype)
    images_per_example = 2 if is_channels_last else 1
    images = sample_integers(4, images_per_example, layer.in_channels, *image_size, dtype=dtype)
    if is_channels_last:
        images = images.movedim(2, -1).contiguous().movedim(-1, 2)
    output_grads = sample_integers(4, *layer(images[0]).shape, dtype=dtype)
    images[1, 0, 0] = math.nan
    data, mask = [images, output_grads], torch.arange(4) != 2
    actual = torchlot.clipped_grad(compute_linear_loss(layer, data), layer.parameters(), 1.0, mask)
    expected = compute_reference_sum(layer, compute_linear_loss, data, 1 - get_margin(dtype), mask)
    # cuBLAS takes these in bfloat16, and rounds either the result or the scaled factor.
    is_rounded = dtype == torch.bfloat16 and name in ("1x1", "patches")
    assert_close(actual, expected, 2**-8 if is_rounded else 2e-5)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("uses_tf32", [False, True])
def test_the_bound_holds_for_recomputed_convolutions(scale, uses_tf32):
    layer = nn.Conv2d(16, 24, 3, bias=False)
    data = [torch.randn(2, 1, 16, 5, 5), scale**0.5 * torch.randn(2, 1, 24, 3, 3)]
    data[0] *= scale**0.5
    max_norm = max(scale, 1e-20)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=uses_tf32):
        losses = compute_linear_loss(layer, data)
        actual = torchlot.clipped_grad(losses, [layer.weight], max_norm, torch.arange(2) == 0)
    expected = compute_reference_sum(layer, compute_linear_loss, data, max_norm, [True, False])
    assert compute_norm(actual) <= max_norm
    assert_close(actual, expected, 2e-3 if uses_tf32 else 2e-5)


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("activation", [torch.clone, Identity.apply])
def test_a_convolution_under_autocast_stores_no_patches_or_float32_copies(activation):
    layer, images = nn.Conv2d(32, 32, 3, padding=1), torch.randn(3, 32, 4, 4).bfloat16()
    with torch.autocast(images.device.type, torch.bfloat16):
        losses = layer(activation(images.requires_grad_())).sum((1, 2, 3))
    with OpRecorder() as recorder:
        torchlot.clipped_grad(losses, layer.parameters(), 1.0)
    assert max(tensor.numel() for _, tensor in recorder.inputs) == layer.weight.numel()
    converted = [tensor for name, tensor in recorder.inputs if name == "_to_copy"]
    assert not [each for each in converted if each.dtype == torch.bfloat16 and each.dim() > 3]
