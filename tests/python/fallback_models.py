"""Models whose parameters need the probe or the slow path, with the expected path of each."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import torchlot
from reference import (
    Lambda,
)

TOKEN_COUNT, WIDTH = 4, 6


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0].square() * grad


class CustomMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.flatten(0, -2).T @ grad.flatten(0, -2)


def make_linear():
    return nn.Linear(WIDTH, WIDTH)


def wrap_in_linears(function, **factories):
    """Returns a model factory: `function(model, hidden, inputs)` between `first` and `last`."""
    return lambda: Lambda(
        lambda m, x: m.last(function(m, m.first(x), x)),
        first=make_linear(),
        last=make_linear(),
        **{name: factory() for name, factory in factories.items()},
    )


def init_weight(*shape):
    return lambda: torch.randn(shape) / 2


def compute_lengths(x):
    return 1 + (x[:, 1:, 0] > 0).sum(1)


def select_valid_tokens(h, x):
    return h[torch.arange(TOKEN_COUNT, device=x.device) < compute_lengths(x)[:, None]]


def forward_sorted(m, h, x):
    order = x[:, 0, 0].argsort()
    return m.inner(h[order]).tanh()[order.argsort()]


def forward_packed(m, h, x):
    sequences = rnn.pack_padded_sequence(h, compute_lengths(x).cpu(), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.rnn(sequences)[0], batch_first=True)[0].sum(1)


def forward_routed(m, h, x):
    tokens = h.flatten(0, 1)
    gates, expert_indices = m.router(tokens).softmax(1).topk(2)
    output = torch.zeros_like(tokens)
    for expert_index, expert in enumerate(m.experts):
        rows, ranks = torch.where(expert_indices == expert_index)
        output.index_add_(0, rows, expert(tokens[rows]) * gates[rows, ranks, None])
    return output.view_as(h)


def pool_by_segments(m, h, x):
    offsets = F.pad(compute_lengths(x).cumsum(0), (1, 0))
    return torchlot.segment_reduce(m.inner(select_valid_tokens(h, x)), offsets, "mean")


def make_pooling_matrix(x):
    example_indices = torch.arange(len(x), device=x.device).repeat_interleave(compute_lengths(x))
    return F.one_hot(example_indices).T.to(x)


def pool_by_matmul(m, h, x):
    return make_pooling_matrix(x) @ m.inner(select_valid_tokens(h, x))


def apply_spectral_filter(m, h, postprocess):
    return postprocess(torch.fft.rfft(h) * torch.view_as_complex(m.w))


def make_positions(x):
    return torch.arange(TOKEN_COUNT, device=x.device)


def make_coordinates(x):
    return make_positions(x)[:, None].to(x).cos()


def make_eval_spectral_norm():
    return parametrizations.spectral_norm(make_linear()).eval()


def make_frozen_factor_layer():
    return Lambda(lambda m, h: h @ (torch.ones_like(m.w).tril().T @ m.w), w=torch.randn(2, WIDTH))


# (model factory, path of `first`, path of the other parameters but `last`). None is not checked.
# Inputs are [B, TOKEN_COUNT, WIDTH].
CASES = {
    "custom activation": (wrap_in_linears(lambda m, h, x: Cube.apply(h)), "probe", None),
    "custom layer": (
        wrap_in_linears(lambda m, h, x: CustomMatmul.apply(h, m.w), w=init_weight(WIDTH, WIDTH)),
        "probe",
        "slow",
    ),
    "custom layer, used twice": (
        wrap_in_linears(
            lambda m, h, x: CustomMatmul.apply(CustomMatmul.apply(h, m.w).tanh(), m.w) @ m.w,
            w=init_weight(WIDTH, WIDTH),
        ),
        "probe",
        "slow",
    ),
    "checkpointed custom layer": (
        wrap_in_linears(
            lambda m, h, x: checkpoint(CustomMatmul.apply, h, m.w, use_reentrant=False),
            w=init_weight(WIDTH, WIDTH),
        ),
        "probe",
        "slow",
    ),
    "custom function of weights": (
        wrap_in_linears(lambda m, h, x: h @ Cube.apply(m.w), w=init_weight(WIDTH, WIDTH)),
        "fast",
        "slow",
    ),
    "positions upstream of a custom function": (
        wrap_in_linears(
            lambda m, h, x: Cube.apply(h + m.table(make_positions(x))),
            table=lambda: nn.Embedding(TOKEN_COUNT, WIDTH),
        ),
        "probe",
        "probe",
    ),
    "weight norm": (
        wrap_in_linears(
            lambda m, h, x: m.fc(h), fc=lambda: parametrizations.weight_norm(make_linear())
        ),
        "fast",
        None,
    ),
    "spectral norm": (
        wrap_in_linears(lambda m, h, x: m.fc(h), fc=make_eval_spectral_norm),
        "fast",
        None,
    ),
    "normalized weight": (
        wrap_in_linears(lambda m, h, x: h @ F.normalize(m.w), w=init_weight(WIDTH, WIDTH)),
        "fast",
        "slow",
    ),
    "frozen factor": (
        wrap_in_linears(lambda m, h, x: m.fc(h), fc=make_frozen_factor_layer),
        "fast",
        None,
    ),
    "learned temperature": (
        wrap_in_linears(lambda m, h, x: h * m.w.exp(), w=init_weight()),
        "fast",
        "slow",
    ),
    "interpolation": (
        wrap_in_linears(lambda m, h, x: torch.lerp(h, x, m.w), w=init_weight(WIDTH)),
        "fast",
        "slow",
    ),
    "distances to prototypes": (
        wrap_in_linears(lambda m, h, x: torch.cdist(h, m.w), w=init_weight(WIDTH, WIDTH)),
        "probe",
        "slow",
    ),
    "bilinear": (
        wrap_in_linears(
            lambda m, h, x: m.fc(h, x), fc=lambda: nn.Bilinear(*[WIDTH] * 3, bias=False)
        ),
        "probe",
        "slow",
    ),
    "max-mode embedding bag": (
        wrap_in_linears(
            lambda m, h, x: h.mean(1) + m.bag(x.argmax(2)),
            bag=lambda: nn.EmbeddingBag(WIDTH, WIDTH, mode="max"),
        ),
        "fast",
        "slow",
    ),
    "positions from a network": (
        wrap_in_linears(
            lambda m, h, x: h + m.fc(make_coordinates(x)).tanh(), fc=lambda: nn.Linear(1, WIDTH)
        ),
        "fast",
        None,
    ),
    "positions from a network, upstream of a custom function": (
        wrap_in_linears(
            lambda m, h, x: Cube.apply(h + m.fc(make_coordinates(x)).tanh()),
            fc=lambda: nn.Linear(1, WIDTH),
        ),
        "probe",
        None,
    ),
    "a table from a network": (
        wrap_in_linears(
            lambda m, h, x: h + m.fc(make_coordinates(x))[x[..., :TOKEN_COUNT].argmax(2)],
            fc=lambda: nn.Linear(1, WIDTH),
        ),
        "fast",
        None,
    ),
    "per-example loop": (
        wrap_in_linears(
            lambda m, h, x: torch.stack([m.inner(row).tanh() for row in h]), inner=make_linear
        ),
        "fast",
        "slow",
    ),
    "positions in a per-example loop": (
        wrap_in_linears(
            lambda m, h, x: torch.stack([(row + m.table(make_positions(x))).tanh() for row in h]),
            table=lambda: nn.Embedding(TOKEN_COUNT, WIDTH),
        ),
        "fast",
        "slow",
    ),
    "token stacked per example": (
        wrap_in_linears(lambda m, h, x: h * torch.stack([m.w] * len(h)), w=init_weight(1, WIDTH)),
        "fast",
        "slow",
    ),
    "spectral filter": (
        wrap_in_linears(
            lambda m, h, x: apply_spectral_filter(m, h, torch.fft.irfft),
            w=init_weight(WIDTH // 2 + 1, 2),
        ),
        "probe",
        None,
    ),
    "complex magnitudes": (
        wrap_in_linears(
            lambda m, h, x: apply_spectral_filter(m, x, lambda z: (z + 1).abs()).sum(2, True) + h,
            w=init_weight(WIDTH // 2 + 1, 2),
        ),
        "fast",
        "slow",
    ),
    "lookups pooled by matmul": (
        wrap_in_linears(
            lambda m, h, x: (
                h.mean(1) + make_pooling_matrix(x) @ m.table(select_valid_tokens(x, x).argmax(1))
            ),
            table=lambda: nn.Embedding(WIDTH, WIDTH),
        ),
        "fast",
        "probe",
    ),
    "scores against an entire table": (
        wrap_in_linears(
            lambda m, h, x: h.mean(1) @ m.table(torch.arange(WIDTH, device=x.device)).T,
            table=lambda: nn.Embedding(WIDTH, WIDTH),
        ),
        "fast",
        None,
    ),
    "sorted": (wrap_in_linears(forward_sorted, inner=make_linear), None, None),
    "packed lstm": (
        wrap_in_linears(forward_packed, rnn=lambda: nn.LSTM(WIDTH, WIDTH)),
        "probe",
        None,
    ),
    "packed gru": (
        wrap_in_linears(
            forward_packed, rnn=lambda: nn.GRU(WIDTH, WIDTH // 2, 2, bidirectional=True)
        ),
        "probe",
        None,
    ),
    "routed": (
        wrap_in_linears(
            forward_routed,
            router=lambda: nn.Linear(WIDTH, 4),
            experts=lambda: nn.ModuleList(make_linear() for _ in range(4)),
        ),
        "probe",
        "probe",
    ),
    "pooled by segments": (wrap_in_linears(pool_by_segments, inner=make_linear), "probe", "probe"),
    "pooled by matmul": (wrap_in_linears(pool_by_matmul, inner=make_linear), "probe", "probe"),
}
