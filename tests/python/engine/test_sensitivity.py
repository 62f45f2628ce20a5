"""Adding any one example changes the clipped sum by at most the clip norm."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import faults
import torchlot
from reference import Lambda, compute_norm, make_trainer, measure_update
from torchlot._core.native import _C

VOCABULARY_SIZE = 7


class Product(torch.autograd.Function):
    """It has no rule, so its weight takes the slow path and upstream layers are probed."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


def wrap_linear(function):
    return lambda width: Lambda(lambda m, x: function(m.fc, x), fc=nn.Linear(width, width))


def wrap_vector(function):
    return lambda width: Lambda(lambda m, x: function(x, m.w), w=torch.rand(width) + 0.5)


def wrap_channels_first(make):
    return lambda width: Lambda(lambda m, x: m.layer(x.mT).mT, layer=make(width))


def apply_to_sorted_rows(fc, x):
    order = x[:, 0, 0].argsort()
    return fc(x[order])[order.argsort()]


def apply_attention(fc, x):
    heads = fc(x).unsqueeze(1)
    return x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).squeeze(1)


# Each keeps the shape [B, tokens, width].
LAYERS = {
    "linear": wrap_linear(lambda fc, x: fc(x)),
    "linear without bias": lambda width: nn.Linear(width, width, bias=False),
    "used twice": wrap_linear(lambda fc, x: fc(fc(x).tanh())),
    "used outside its layer": wrap_linear(lambda fc, x: fc(x) @ fc.weight),
    "tokens folded": wrap_linear(lambda fc, x: fc(x.flatten(0, 1)).view(x.shape)),
    "time-major": wrap_linear(lambda fc, x: fc(x.transpose(0, 1)).transpose(0, 1)),
    "residual": wrap_linear(lambda fc, x: x + F.gelu(fc(x))),
    "sorted": wrap_linear(apply_to_sorted_rows),
    "attention": wrap_linear(apply_attention),
    "layer norm": nn.LayerNorm,
    "group norm": wrap_channels_first(lambda width: nn.GroupNorm(1, width)),
    "convolution": wrap_channels_first(lambda width: nn.Conv1d(width, width, 3, padding=1)),
    "scale and shift": wrap_vector(lambda x, w: x * w + w),
    "function of a weight": wrap_vector(lambda x, w: x * w.exp()),
    "custom function": wrap_vector(Product.apply),
}


def make_model(names, width, has_embedding):
    def forward(m, x, ids):
        if not has_embedding:
            return m.layers(x)
        hidden = m.layers(x + m.table(ids))
        return hidden + F.linear(hidden, m.table.weight)[..., :1]

    table = {"table": nn.Embedding(VOCABULARY_SIZE, width)} if has_embedding else {}
    return Lambda(forward, layers=nn.Sequential(*(LAYERS[n](width) for n in names)), **table)


def loss_fn(model, data):
    x, ids, output_grads = data
    return (model(x, ids) * output_grads).sum((1, 2))


def make_cancelling(size):
    """Nearly equal tokens get gradients of opposite signs."""

    def transform(x, ids, output_grads, _):
        signs = (-1) ** torch.arange(len(ids))[:, None]
        return size * x[:1] + x, ids[:1].expand_as(ids), output_grads[:1] * signs

    return transform


def make_scaled(inputs_power, grads_power):
    """Scales by powers of the dtype's maximum."""
    return lambda x, ids, output_grads, max_value: (
        x * max_value**inputs_power,
        ids,
        output_grads * max_value**grads_power,
    )


def make_non_finite(column, value):
    def transform(*example):
        example[column][0, 0] = value
        return example[:3]

    return transform


EXAMPLE_TRANSFORMS = {
    "ordinary": make_scaled(0, 0),
    "equal values": lambda x, ids, output_grads, _: (
        x * 0 + 1.37,
        ids * 0,
        output_grads * 0 + 1.11,
    ),
    **{f"cancels at {size:g}": make_cancelling(size) for size in (10, 1e3, 1e6)},
    "squares overflow": make_scaled(0.6, 0),
    "gradient is huge": make_scaled(0, 0.8),
    "product overflows": make_scaled(0.6, 0.6),
    "squares underflow": make_scaled(-0.7, 0.9),
    "subnormal": make_scaled(-1.05, 0),
    "tiny gradient": make_scaled(0, -0.6),
    **{
        f"{value} in {location}": make_non_finite(column, value)
        for value in (math.nan, math.inf)
        for location, column in (("an input", 0), ("a gradient", 2))
    },
}

# The dtype of the weights, and of any autocast.
DTYPES = {
    "float32": (torch.float32, None),
    "float64": (torch.float64, None),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "bfloat16 autocast": (torch.float32, torch.bfloat16),
    "float16 autocast": (torch.float32, torch.float16),
}


@st.composite
def generate_cases(draw):
    return {
        "layers": draw(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3)),
        "has_embedding": draw(st.booleans()),
        "width": draw(st.sampled_from([4, 33, 64])),
        "tokens": draw(st.sampled_from([1, 2, 4, 18])),
        "example_count": draw(st.sampled_from([2, 3, 8])),
        "added_example": draw(st.sampled_from(list(EXAMPLE_TRANSFORMS))),
        "existing_example": draw(st.just("ordinary") | st.sampled_from(list(EXAMPLE_TRANSFORMS))),
        "max_norm": draw(st.sampled_from([1e-6, 0.1, 10.0])),
        "seed": draw(st.integers(0, 1000)),
    }


def compute_neighbouring_sums(
    dtype_name,
    layers,
    has_embedding,
    width,
    tokens,
    example_count,
    added_example,
    existing_example,
    max_norm,
    seed,
):
    """In clip norms, the sums without the added example, with it masked, and with it."""
    torch.manual_seed(seed)
    dtype, autocast = DTYPES[dtype_name]
    model = make_model(layers, width, has_embedding).to(dtype)
    x, output_grads = torch.randn(2, example_count + 1, tokens, width, dtype=torch.float64)
    ids, added_index = (
        torch.randint(VOCABULARY_SIZE, (example_count + 1, tokens)),
        seed % (example_count + 1),
    )
    is_existing = torch.arange(example_count + 1) != added_index

    def compute_sum(rows=slice(None), mask=None):
        with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
            losses = loss_fn(model, [x[rows].to(dtype), ids[rows], output_grads[rows].to(dtype)])
        try:
            sums = torchlot.clipped_grad(losses, model.parameters(), max_norm, mask)
        except _C.InseparableError:
            # The per-example retry, as in the engine.
            unmasked_rows = torch.arange(example_count + 1)[rows if mask is None else mask]
            return sum(compute_sum([row]) for row in unmasked_rows.tolist())
        return torch.cat([part.flatten() for part in sums]).double() / max_norm

    def transform_example(row, transform_name):
        example = (column[row].clone() for column in (x, ids, output_grads))
        x[row], ids[row], output_grads[row] = EXAMPLE_TRANSFORMS[transform_name](
            *example, torch.finfo(autocast or dtype).max
        )

    transform_example(added_index - 1, existing_example)
    without_example, padded = compute_sum(is_existing), compute_sum(mask=is_existing)
    transform_example(added_index, added_example)
    return without_example, padded, compute_sum()


@pytest.mark.parametrize("dtype_name", DTYPES)
@settings(max_examples=50)
@given(generate_cases())
def test_adding_an_example_changes_the_sum_by_at_most_the_clip_norm(dtype_name, case):
    without_example, padded, with_example = compute_neighbouring_sums(dtype_name, **case)
    assert compute_norm([with_example - padded]) <= 1 + 1e-5
    # In a batch of another size, torch may round each of the other examples differently.
    dtype, autocast = DTYPES[dtype_name]
    rounding = case["example_count"] * torch.finfo(autocast or dtype).eps
    assert compute_norm([with_example - without_example]) <= 1 + 1e-5 + rounding


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [256, 2048, 5000])
@pytest.mark.parametrize("tokens", [1, 3])
def test_adding_one_of_many_equal_rows_changes_the_sum_by_the_clip_norm(dtype, rows, tokens):
    model = make_model(["linear", "scale and shift"], 8, has_embedding=True).to(dtype)
    x, output_grads = torch.randn(2, 1, tokens, 8).to(dtype).expand(2, rows + 1, tokens, 8)
    ids = torch.zeros(rows + 1, tokens, dtype=torch.long)
    fewer, more = (
        torchlot.clipped_grad(
            loss_fn(model, [x[:n], ids[:n], output_grads[:n]]), model.parameters(), 0.1
        )
        for n in (rows, rows + 1)
    )
    distance = compute_norm([a - b for a, b in zip(more, fewer, strict=True)]) / 0.1
    # Each of the two float32 sums is rounded at its own size.
    assert distance == pytest.approx(1, abs=4 * rows * torch.finfo(torch.float32).eps)


def measure_trainer_sensitivity(added_example, microbatch_size):
    """In clip norms, for `added_example` before 4 or 5 others, at a sampling rate of 1."""
    x, output_grads = torch.randn(2, 6, 2, 4, dtype=torch.float64)
    ids = torch.randint(VOCABULARY_SIZE, (6, 2))
    x[0], ids[0], output_grads[0] = EXAMPLE_TRANSFORMS[added_example](
        x[0], ids[0], output_grads[0], torch.finfo().max
    )

    def compute_trainer_sum(start, end):
        torch.manual_seed(1)
        trainer = make_trainer(
            make_model(["residual"], 4, has_embedding=True),
            TensorDataset(x[start:end].float(), ids[start:end], output_grads[start:end].float()),
            loss_fn,
            batch_size=end - start,
            noise_multiplier=0,
            microbatch_size=microbatch_size,
        )
        return torch.cat([part.flatten() for part in measure_update(trainer)]) * (end - start)

    return max(
        compute_norm([compute_trainer_sum(0, end) - compute_trainer_sum(1, end)]) for end in (5, 6)
    )


@pytest.mark.parametrize("microbatch_size", [None, 4])
@pytest.mark.parametrize("added_example", ["ordinary", "gradient is huge", "nan in an input"])
def test_the_trainer_keeps_the_bound_through_padding_and_microbatches(
    added_example, microbatch_size
):
    distance = measure_trainer_sensitivity(added_example, microbatch_size)
    assert distance == pytest.approx(0 if "nan" in added_example else 1, abs=1e-5)


@pytest.mark.parametrize(
    "inject_fault", [faults.inject_unmasked_padding_row, faults.inject_disabled_clipping]
)
def test_an_injected_fault_breaks_the_bound(monkeypatch, inject_fault):
    inject_fault(monkeypatch)
    assert measure_trainer_sensitivity("ordinary", None) > 1.5
