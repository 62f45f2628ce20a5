"""Compares every rule with the reference, including at batch sizes equal to other dimensions."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from reference import (
    Lambda,
    assert_close,
    assert_matches_reference,
    compute_reference_sum,
    get_clipping_paths,
    output_loss,
)
from torchlot import clipped_grad
from torchlot.validation.deterministic_mode import DeterministicMode
from torchlot.validation.precision import select_float64_kernels
from torchlot.validation.random_stubs import QuantileSource, Variant

TOKEN_COUNT, WIDTH, VOCAB_SIZE = 4, 24, 50


def make_linear(in_features=WIDTH, out_features=WIDTH):
    return nn.Linear(in_features, out_features)


def apply_after_linear(function):
    return lambda: Lambda(lambda m, x: function(m.fc(x)), fc=make_linear())


def apply_with_weight(function, *shape):
    return lambda: Lambda(lambda m, x: function(x, m.w), w=torch.randn(*shape))


def randomize_state(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


def update_slice_in_place(x):
    x[:, 1:3, :5] *= x[:, :2, 5:10].detach().clone()
    x[:, 0] = 0
    return x


def make_tied_model():
    model = nn.Sequential(
        nn.Embedding(VOCAB_SIZE, WIDTH), nn.Tanh(), make_linear(WIDTH, VOCAB_SIZE)
    )
    model[2].weight = model[0].weight
    return model


def run_recurrence(m, x):
    state = None
    for token in x.unbind(1):
        state = m.cell(token, state)
    return state


def concatenate_lstm_outputs(m, x):
    start = m.start.repeat(1, len(x), 1)
    states, (hidden, cell) = m.lstm(x.transpose(0, 1), (start, start.tanh()))
    return torch.cat([part.transpose(0, 1).flatten(1) for part in (states, hidden, cell)], 1)


def pool_ragged_bags(m, ids):
    mask = ids > 1
    counts = mask.sum(1)
    return m.bag(ids[mask], counts.cumsum(0) - counts) + m.shift


def apply_with_table(function):
    return lambda: Lambda(lambda m, ids: function(m.w, ids), w=torch.randn(6, WIDTH))


# Inputs are [B, TOKEN_COUNT, WIDTH].
SEQUENCE_MODELS = {
    "linear": lambda: nn.Sequential(make_linear(), nn.GELU(), make_linear(WIDTH, 2)),
    "linear on one row": lambda: nn.Sequential(
        nn.Flatten(), make_linear(TOKEN_COUNT * WIDTH), nn.ReLU(), make_linear()
    ),
    "in-place relu on a view": lambda: nn.Sequential(
        make_linear(), nn.ReLU(inplace=True), make_linear()
    ),
    "in-place on a slice": apply_after_linear(update_slice_in_place),
    "layer used twice": lambda: Lambda(lambda m, x: m.fc(m.fc(x).tanh()), fc=make_linear()),
    "weight used outside its layer": lambda: Lambda(
        lambda m, x: m.fc(x).tanh() @ m.fc.weight, fc=make_linear()
    ),
    "weight as matrix and as scale": apply_with_weight(lambda x, w: (x @ w) * w[0], WIDTH, WIDTH),
    "tokens folded into the batch": lambda: Lambda(
        lambda m, x: m.fc(x.flatten(0, 1)), fc=make_linear()
    ),
    "time-major": lambda: Lambda(
        lambda m, x: m.fc(x.transpose(0, 1)).transpose(0, 1), fc=make_linear()
    ),
    "time-major and folded": lambda: Lambda(
        lambda m, x: m.fc(x.transpose(0, 1).flatten(0, 1)).view(TOKEN_COUNT, -1, WIDTH).mean(0),
        fc=make_linear(),
    ),
    "two views in one batch": lambda: Lambda(
        lambda m, x: torch.mul(*m.fc(torch.cat([x, x.flip(1)])).chunk(2)), fc=make_linear()
    ),
    "weight on the left": apply_with_weight(lambda x, w: (w @ x[:, 0].T).T, 30, WIDTH),
    "weight on the left of a batch": apply_with_weight(lambda x, w: w @ x, 7, TOKEN_COUNT),
    "vector on the right": apply_with_weight(lambda x, w: x @ w, WIDTH),
    "vector on the left": apply_with_weight(lambda x, w: w @ x, TOKEN_COUNT),
    "einsum": apply_with_weight(lambda x, w: torch.einsum("btd,hed->bthe", x, w), 2, 9, WIDTH),
    "a weight for each token": apply_with_weight(
        lambda x, w: torch.einsum("btd,tde->bte", x, w), TOKEN_COUNT, WIDTH, 5
    ),
    "expanded weight": apply_with_weight(lambda x, w: x.bmm(w.expand(len(x), -1, -1)), WIDTH, 3),
    "addmm with factors": lambda: Lambda(
        lambda m, x: torch.addmm(m.b, x[:, 0], m.w, beta=0.5, alpha=-2),
        w=torch.randn(WIDTH, 9),
        b=torch.randn(9),
    ),
    "sliced weight": apply_with_weight(lambda x, w: F.linear(x, w[3::2, -WIDTH:]), 60, 30),
    "concatenated weights": lambda: Lambda(
        lambda m, x: F.linear(x, torch.cat([m.a, m.b - m.a])),
        a=torch.randn(9, WIDTH),
        b=torch.randn(9, WIDTH),
    ),
    "scale and shift": lambda: Lambda(
        lambda m, x: (m.a * x - m.b) / m.c + m.b / (x.square() + 1),
        a=torch.randn(WIDTH),
        b=torch.randn(TOKEN_COUNT, 1),
        c=torch.tensor(1.5),
    ),
    "merged adapter": lambda: Lambda(
        lambda m, x: F.linear(x, m.fc.weight + m.b @ m.a * 0.5 - m.b @ m.a / 4),
        fc=make_linear().requires_grad_(False),
        a=torch.randn(12, WIDTH),
        b=torch.randn(WIDTH, 12),
    ),
    "merged adapter, on many rows": lambda: Lambda(
        lambda m, x: x[..., :3] @ (m.b @ m.a), a=torch.randn(2, 3), b=torch.randn(3, 2)
    ),
    "masked weight": apply_with_weight(lambda x, w: x @ (w * torch.ones_like(w).tril()), WIDTH, 5),
    "product of scales": lambda: Lambda(
        lambda m, x: x * (m.a * m.b), a=torch.randn(WIDTH), b=torch.randn(TOKEN_COUNT, 1)
    ),
    "prelu": lambda: nn.Sequential(make_linear(), nn.PReLU(TOKEN_COUNT), make_linear(), nn.PReLU()),
    "mask token": apply_with_weight(lambda x, w: torch.where(x[..., :1] > 0, w, x), WIDTH),
    "lstm": lambda: Lambda(
        lambda m, x: m.lstm(m.fc(x))[0], fc=make_linear(), lstm=nn.LSTM(WIDTH, 20, batch_first=True)
    ),
    "lstm in two layers and directions": lambda: Lambda(
        concatenate_lstm_outputs,
        lstm=nn.LSTM(WIDTH, 3, 2, bidirectional=True),
        start=torch.randn(4, 1, 3),
    ),
    "lstm without biases": lambda: Lambda(
        lambda m, x: m.lstm(x)[1][0][0], lstm=nn.LSTM(WIDTH, 5, bias=False, batch_first=True)
    ),
    "gru and rnn": lambda: Lambda(
        lambda m, x: m.rnn(m.gru(x)[0])[0],
        gru=nn.GRU(WIDTH, 5, batch_first=True),
        rnn=nn.RNN(5, 5, batch_first=True),
    ),
    "sliced positions": apply_with_weight(
        lambda x, w: (x + w[:, :TOKEN_COUNT]).tanh(), 1, 9, WIDTH
    ),
    "class token": apply_with_weight(
        lambda x, w: torch.cat([w.expand(len(x), 1, -1), x], 1).cumsum(1), 1, 1, WIDTH
    ),
    "repeated token": apply_with_weight(lambda x, w: w.repeat(len(x), 2, 1) * x, 2, WIDTH),
    "layer norm": lambda: nn.Sequential(make_linear(), randomize_state(nn.LayerNorm(WIDTH))),
    "layer norm over two dims": lambda: randomize_state(
        nn.LayerNorm([TOKEN_COUNT, WIDTH], bias=False)
    ),
    "rms norm": lambda: nn.Sequential(make_linear(), randomize_state(nn.RMSNorm(WIDTH))),
    "encoder layer": lambda: nn.TransformerEncoderLayer(WIDTH, 4, 32, dropout=0, batch_first=True),
    "cross attention": lambda: Lambda(
        lambda m, x: m.attention(x[:, :2], x, x)[0],
        attention=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
    ),
    "unrolled recurrence": lambda: Lambda(run_recurrence, cell=nn.GRUCell(WIDTH, 20)),
    "checkpointed": lambda: Lambda(
        lambda m, x: checkpoint(m.block, x, use_reentrant=False),
        block=nn.Sequential(make_linear(), nn.LayerNorm(WIDTH), nn.Tanh(), make_linear()),
    ),
    "unused and frozen": lambda: Lambda(
        lambda m, x: m.frozen(m.fc(x)),
        fc=make_linear(),
        frozen=make_linear().requires_grad_(False),
        unused=make_linear(),
    ),
    "reductions": apply_after_linear(
        lambda h: h.amax(1) + h.var(1) * h.logsumexp(-1, keepdim=True)[:, 0]
    ),
    "sorting within examples": apply_after_linear(
        lambda h: h.sort(1).values.topk(3).values.softmax(1)
    ),
    "a token of each example": apply_after_linear(
        lambda h: h[torch.arange(len(h)), h[:, :, 0].argmax(1)]
    ),
    "the same tokens of all": apply_after_linear(
        lambda h: h[:, [0, 2]][..., torch.arange(WIDTH) % 2 == 0]
    ),
    "padding and windows": apply_after_linear(
        lambda h: F.pad(h, (1, 2, 1, 0)).unfold(1, 2, 1).roll(1, 2)
    ),
    "a loop over examples": apply_after_linear(
        lambda h: torch.stack([h[i][1].norm() for i in range(len(h))])
    ),
    "a loop over rows": apply_after_linear(
        lambda h: torch.cat([row.sum(0, keepdim=True) for row in h])
    ),
}

# Inputs are [B, 4, 6, 6].
IMAGE_MODELS = {
    "conv, group norm, linear": lambda: nn.Sequential(
        nn.Conv2d(4, 6, 3),
        randomize_state(nn.GroupNorm(2, 6)),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        make_linear(24, 3),
    ),
    "few positions": lambda: nn.Sequential(
        nn.Conv2d(4, 40, 5), nn.Tanh(), nn.Conv2d(40, 30, 3, padding=1)
    ),
    "same padding": lambda: nn.Sequential(
        nn.Conv2d(4, 3, 3, padding="same"), nn.Conv2d(3, 3, 2, padding="same")
    ),
    "other paddings": lambda: nn.Sequential(
        *(
            nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode)
            for mode in ("reflect", "replicate", "circular")
        )
    ),
    "in-place residual": lambda: Lambda(
        lambda m, x: m.norm(m.conv(x)).add_(x).relu_(),
        conv=nn.Conv2d(4, 4, 1),
        norm=nn.GroupNorm(1, 4),
    ),
    "channels last": lambda: nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 3)
    ).to(memory_format=torch.channels_last),
    "pooled, channels last": lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.AdaptiveAvgPool2d(1)).to(
        memory_format=torch.channels_last
    ),
    "frames folded into the batch": lambda: Lambda(
        lambda m, x: m.norm(m.conv(x.reshape(-1, 2, 6, 6))),
        conv=nn.Conv2d(2, 4, 3),
        norm=nn.GroupNorm(2, 4),
    ),
    "convolution used twice": lambda: Lambda(
        lambda m, x: m.conv(m.conv(x).tanh()), conv=nn.Conv2d(4, 4, 3)
    ),
    "batch norm in eval mode": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3), randomize_state(nn.BatchNorm2d(4)).eval()
    ),
    "instance norm": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3, bias=False), randomize_state(nn.InstanceNorm2d(4, affine=True))
    ),
    "resampling": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.PixelShuffle(2),
        nn.AdaptiveAvgPool2d(3),
    ),
}

# Inputs are [B, TOKEN_COUNT] ids, with duplicates.
ID_MODELS = {
    "embedding": lambda: nn.Embedding(VOCAB_SIZE, WIDTH),
    "padding index": lambda: nn.Embedding(VOCAB_SIZE, WIDTH, padding_idx=1),
    "sparse embedding": lambda: nn.Embedding(VOCAB_SIZE, WIDTH, sparse=True),
    "indexed weight": apply_with_table(lambda w, ids: w[ids - 2]),
    "selected rows": apply_with_table(lambda w, ids: w.index_select(0, ids.flatten())),
    "rows indexed for the entire batch": apply_with_table(
        lambda w, ids: (ids[..., None] + w[torch.tensor([3, 0, 3, 1])]).tanh()
    ),
    "factorised table": lambda: Lambda(
        lambda m, ids: F.embedding(ids, m.a @ m.b),
        a=torch.randn(VOCAB_SIZE, 9),
        b=torch.randn(9, WIDTH),
    ),
    "mean of a bag": lambda: nn.EmbeddingBag(VOCAB_SIZE, WIDTH, padding_idx=1),
    "weighted bag": lambda: Lambda(
        lambda m, ids: m.bag(ids, per_sample_weights=(ids + 1).to(m.bag.weight)),
        bag=nn.EmbeddingBag(VOCAB_SIZE, WIDTH, mode="sum"),
    ),
    "ragged bags": lambda: Lambda(
        pool_ragged_bags, bag=nn.EmbeddingBag(VOCAB_SIZE, WIDTH), shift=torch.randn(WIDTH)
    ),
    "tied to the head": make_tied_model,
    "table used twice": lambda: Lambda(
        lambda m, ids: m.table(ids) * m.table(ids.flip(1) + 1),
        table=nn.Embedding(VOCAB_SIZE, WIDTH),
    ),
    "time-major lookups": lambda: Lambda(
        lambda m, ids: m.table(ids.T).prod(0), table=nn.Embedding(VOCAB_SIZE, WIDTH)
    ),
    "positions scaled, masked and padded": lambda: Lambda(
        lambda m, ids: (
            ids[..., None]
            + F.pad(3 * m.positions(torch.arange(TOKEN_COUNT)), (1, -2)).masked_fill(
                torch.eye(TOKEN_COUNT, WIDTH - 1) > 0, 1
            )
            / 2
        ),
        positions=nn.Embedding(9, WIDTH),
    ),
    "shared positions": lambda: Lambda(
        lambda m, ids: m.fc(m.tokens(ids) + m.positions(torch.arange(TOKEN_COUNT))),
        tokens=nn.Embedding(VOCAB_SIZE, WIDTH),
        positions=nn.Embedding(9, WIDTH),
        fc=make_linear(),
    ),
}

CASES = (
    {
        name: (make_model, lambda n: torch.randn(n, TOKEN_COUNT, WIDTH))
        for name, make_model in SEQUENCE_MODELS.items()
    }
    | {
        name: (make_model, lambda n: torch.randn(n, 4, 6, 6))
        for name, make_model in IMAGE_MODELS.items()
    }
    | {
        name: (make_model, lambda n: torch.randint(5, (n, TOKEN_COUNT)))
        for name, make_model in ID_MODELS.items()
    }
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("example_count", [1, 2, 3, TOKEN_COUNT, 6])
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, example_count):
    make_model, make_input = CASES[name]
    assert_matches_reference(make_model(), output_loss, [make_input(example_count)])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_matches_reference_in_float64(backend, name):
    make_model, make_input = CASES[name]
    data = make_input(5)
    data = data.double() if data.is_floating_point() else data
    assert_matches_reference(make_model().double(), output_loss, [data], tolerance=1e-11)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_uses_fast_path(name):
    make_model, make_input = CASES[name]
    assert set(get_clipping_paths(make_model(), output_loss, [make_input(3)]).values()) <= {
        "fast",
        "unused",
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("rounds_once", [False, True])
def test_runs_in_deterministic_mode(name, rounds_once):
    make_model, make_input = CASES[name]
    model, data = make_model(), [make_input(3)]
    expected = compute_reference_sum(model, output_loss, data, 0.1)
    params = [p for p in model.parameters() if p.requires_grad]
    mode = DeterministicMode(QuantileSource(Variant(0.4), 3), widens=True, rounds_once=rounds_once)
    with select_float64_kernels() if rounds_once else contextlib.nullcontext(), mode:
        assert_close(clipped_grad(output_loss(model, data), params, 0.1), expected)


@given(st.data())
def test_convolution_options(backend, data):
    torch.manual_seed(0)
    rank = data.draw(st.integers(1, 3))

    def sample_per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    groups = data.draw(st.sampled_from([1, 1, 2]))
    channels = [groups * data.draw(st.sampled_from([1, 3, 20])) for _ in range(2)]
    kernel, stride, padding, dilation = (
        sample_per_axis(1, 3),
        sample_per_axis(1, 3),
        sample_per_axis(0, 1),
        sample_per_axis(1, 2),
    )
    options = {"groups": groups, "dilation": dilation}
    name = f"Conv{rank}d"
    if data.draw(st.booleans()):
        name = f"ConvTranspose{rank}d"
        options["output_padding"] = [
            data.draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation, strict=True)
        ]
    layer = getattr(nn, name)(*channels, kernel, stride, padding, **options).double()
    images = torch.randn(3, channels[0], *sample_per_axis(5, 6), dtype=torch.float64)
    assert_matches_reference(layer, output_loss, [images], tolerance=1e-11)
