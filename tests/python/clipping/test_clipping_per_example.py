"""An example's contribution equals that in a batch of one, on every clipping path."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchlot
from fallback_models import CustomMatmul
from reference import (
    Lambda,
    assert_close,
    assert_matches_reference,
    assert_requires_retry,
    compute_norm,
    compute_reference_sum,
    compute_trainer_sum,
    make_trainer,
    output_loss,
)
from torchlot.clipping.gradients import is_recomputation_error


def compute_clipped_sum(model, loss_fn, data, max_norm=1.0, mask=None):
    return torchlot.clipped_grad(loss_fn(model, data), model.parameters(), max_norm, mask)


def run_on_reversed_batch(layer, *columns):
    return layer(*(column.flip(0) for column in columns)).flip(0)


def first_tokens_loss(model, data):
    return model(*data)[:, :2].flatten(1).sum(1)


@pytest.mark.parametrize("has_finite_example", [False, True])
@pytest.mark.parametrize(
    "make_layer",
    [lambda: nn.Linear(3, 2), lambda: nn.LayerNorm(3), nn.PReLU, lambda: nn.RMSNorm(3)],
)
def test_nan_in_unused_token_drops_only_its_example(make_layer, has_finite_example):
    model = Lambda(
        lambda m, x: run_on_reversed_batch(m.layer, x.flatten(0, 1)).view(len(x), 4, -1),
        layer=make_layer(),
    )
    x = torch.randn(5, 4, 3)
    x[int(has_finite_example) :, 3] = math.nan
    expected = compute_reference_sum(model, first_tokens_loss, [x], 0.5)
    assert compute_norm(expected) == pytest.approx(0.5 * has_finite_example)
    assert_close(compute_trainer_sum(model, first_tokens_loss, [x], 0.5), expected)


def test_nan_weight_in_unused_bag():
    def forward(m, ids, weights):
        def pool(ids, weights):
            return m.bag(ids, per_sample_weights=weights)

        return run_on_reversed_batch(pool, ids.flatten(0, 1), weights.flatten(0, 1)).view(
            len(ids), 3, -1
        )

    model = Lambda(forward, bag=nn.EmbeddingBag(5, 2, mode="sum"))
    data = [torch.randint(5, (3, 3, 2)), torch.randn(3, 3, 2)]
    data[1][0, 2, 0] = math.nan
    assert_requires_retry(model, first_tokens_loss, data)


def test_nan_in_unselected_branch():
    model = Lambda(lambda m, x: torch.where(x > 0, x**m.power, 0), power=torch.tensor(0.5))
    assert_requires_retry(model, output_loss, [torch.tensor([[3.0, -1.0], [3.0, 4.0]])])


def test_nan_in_unused_ragged_row_drops_only_its_example():
    def forward(m, x, lengths):
        hidden = m.fc(x[torch.arange(3) < lengths[:, None]])
        return hidden[lengths.cumsum(0) - 1]

    x = torch.randn(2, 3, 4)
    x[1, 0] = math.nan
    model = Lambda(forward, fc=nn.Linear(4, 2))
    assert_requires_retry(model, output_loss, [x, torch.tensor([1, 3])])


def test_nan_in_truncated_row_drops_only_its_example():
    model = Lambda(
        lambda m, x: m.fc(torch.cat([x[:, 0], x[:, 1].flip(0)]))[: len(x)], fc=nn.Linear(4, 2)
    )
    x = torch.randn(2, 2, 4)
    x[1, 1] = math.nan
    assert_requires_retry(model, output_loss, [x])


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("token_count", [3, 4])
def test_dropped_example_does_not_conceal_unused_nan_of_another(time_first, token_count):
    def forward(m, x):
        if time_first:
            return CustomMatmul.apply(x.transpose(0, 1), m.w).transpose(0, 1)
        return CustomMatmul.apply(x, m.w)

    def loss_fn(model, data):
        return model(data[0]).where(data[1][..., None], 0).sum((1, 2))

    x, token_mask = torch.randn(3, token_count, 2), torch.ones(3, token_count, dtype=torch.bool)
    # Only the first example reads its last token, and the second has a NaN there too.
    x[:2, -1], token_mask[1:, -1] = math.nan, False
    assert_requires_retry(Lambda(forward, w=torch.randn(2, 2)), loss_fn, [x, token_mask])


def test_nan_loss_does_not_conceal_unused_nans_at_same_time_step():
    def loss_fn(model, data):
        x, lengths = data
        steps = torch.addcmul(model.b, x.T, model.w)
        return steps.where(torch.arange(3)[:, None] < lengths, 0).sum(0).square()

    model = Lambda(None, b=torch.ones(1), w=torch.ones(1))
    x = torch.tensor([[1, 2, math.nan]] * 3 + [[1, 2, 3]])
    assert_requires_retry(model, loss_fn, [x, torch.tensor([2, 2, 3, 2])])


def test_nan_loss_with_attention_mask_of_batch_size():
    def forward(m, x):
        query, key, value = m.project(x)[:, None].chunk(3, -1)
        causal = torch.ones(6, 6, dtype=torch.bool).tril()
        hidden = F.scaled_dot_product_attention(query, key, value, attn_mask=causal)
        return m.head(hidden, hidden)

    model = Lambda(forward, project=nn.Linear(8, 24), head=nn.Bilinear(8, 8, 1))
    x = torch.randn(6, 6, 8)
    x[0, 0, 0] = math.nan
    assert_requires_retry(model, output_loss, [x])


def float16_loss(model, data):
    with torch.autocast("cpu", torch.float16):
        return model(data[0]).to(data[0].dtype).sum(1) * data[1]


FLOAT16_PATHS = {
    "fast": lambda m, x: x @ m.w,
    "probed": lambda m, x: run_on_reversed_batch(lambda x: x @ m.w, x),
    "slow": lambda m, x: x @ m.w.sinh(),
}


@pytest.mark.parametrize("microbatch_size", [None, 1])
@pytest.mark.parametrize("path", FLOAT16_PATHS)
@pytest.mark.parametrize(
    ("loss_scale", "is_included"),
    [(100, True), (1000, True), (1e6, True), (1e11, True), (math.nan, False)],
)
def test_float16_drops_only_non_finite_examples(path, microbatch_size, loss_scale, is_included):
    """Every weight gradient in this test exceeds the range of float16."""
    model = Lambda(FLOAT16_PATHS[path], w=torch.zeros(4, 2))
    data = [1000 + 100 * torch.rand(3, 4), torch.tensor([100, loss_scale, 100.0])]
    expected = compute_reference_sum(model, float16_loss, data, 1.0, [True, is_included, True])
    actual = compute_trainer_sum(model, float16_loss, data, 1.0, microbatch_size=microbatch_size)
    assert_close(actual, expected, tolerance=5e-3)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x @ (torch.eye(4) @ m.w),
        lambda m, x: x @ F.embedding(torch.arange(4), m.w),
        lambda m, x: x.half() * F.embedding(torch.tensor(0), m.w).half(),
        lambda m, x: x.half() * m.w[:1].half(),
    ],
)
@pytest.mark.parametrize(("size", "loss_scale"), [(1000, 100.0), (1, 1000.0)])
def test_float16_overflow_is_independent_of_batch(forward, size, loss_scale):
    model = Lambda(forward, w=torch.zeros(4, 4))
    data = [
        torch.rand(3, 4) * torch.tensor([[1], [size], [1]]),
        torch.tensor([100, loss_scale, 100]),
    ]
    per_example_sum = compute_trainer_sum(model, float16_loss, data, 1.0, microbatch_size=1)
    assert compute_norm(per_example_sum) > 1
    assert_close(compute_clipped_sum(model, float16_loss, data), per_example_sum, tolerance=5e-3)


def pad_with_positions(m, x, lengths):
    positions = m.table(torch.arange(4))
    rows = [row[:n] + positions[:n] for row, n in zip(x, lengths, strict=True)]
    return m.fc(pad_sequence(rows, batch_first=True)).sum(1)


def concatenate_with_token(m, x, lengths):
    token = m.table(torch.tensor([0]))
    rows = [torch.cat([token, row[:n]]) for row, n in zip(x, lengths, strict=True)]
    hidden = m.fc(torch.cat(rows)).tanh()
    return torch.stack([part.mean(0) for part in hidden.split((lengths + 1).tolist())])


def assign_token(m, x, lengths):
    hidden, token = m.fc(x).clone(), m.table(torch.tensor(0))
    for row, n in enumerate(lengths):
        hidden[row, n - 1] = token
    return hidden.tanh()


def make_loop_forward(get_positions):
    def forward(m, x, lengths):
        positions = get_positions(m.table)
        rows = [m.fc(row[:n] + positions[:n]).tanh() for row, n in zip(x, lengths, strict=True)]
        return torch.stack([row.sum(0) for row in rows])

    return forward


def encode_with_prototypes(m, x, _):
    hidden = m.fc(torch.cat([x[:, 0], m.table.weight[:6]])).tanh()
    return hidden[: len(x)] @ hidden[len(x) :].T + hidden[: len(x)].sum(1, keepdim=True)


SHARED_TENSOR_CASES = {
    "padded with positions": pad_with_positions,
    "concatenated with a token": concatenate_with_token,
    "token assigned in place": assign_token,
    "a loop over positions": make_loop_forward(lambda table: table(torch.arange(8))),
    "a loop over a table": make_loop_forward(lambda table: table.weight),
    "encoded with prototypes": encode_with_prototypes,
}


@pytest.mark.parametrize("example_count", [2, 3, 4, 8])
@pytest.mark.parametrize("name", SHARED_TENSOR_CASES)
def test_shared_tensor_derived_from_weights_is_accepted(name, example_count):
    model = Lambda(
        SHARED_TENSOR_CASES[name], table=nn.Embedding(8, 4), fc=nn.Linear(4, 4, bias=False)
    )
    lengths = torch.tensor([max(8 // example_count, 1), 1, 3, 2, 4, 2, 1, 3])[:example_count]
    assert_matches_reference(model, output_loss, [torch.randn(example_count, 4, 4), lengths])


DEPENDENT_CASES = {
    "in a loop": lambda h: torch.stack([row - h.mean(0) for row in h]),
    "before a loop": lambda h: torch.stack([row.tanh() for row in h - h.mean(0)]),
    "before indexing": lambda h: (h - h.mean(0))[torch.arange(4), torch.arange(4) % 2],
    "before chunking": lambda h: torch.mul(*torch.cat([h, h.tanh()]).softmax(0).chunk(2)),
    "with a column slice": lambda h: h[:, 0] - h.mean(),
}


@pytest.mark.parametrize("name", DEPENDENT_CASES)
def test_dependence_is_detected_through_slices(name):
    model = Lambda(lambda m, x: DEPENDENT_CASES[name](m.fc(x)), fc=nn.Linear(4, 4))
    with pytest.raises(torchlot.PrivacyError, match="cross-example dependence"):
        compute_clipped_sum(model, output_loss, [torch.randn(4, 4)])


TABLES = {
    "low rank": lambda m: m.w @ torch.ones_like(m.w[:1].T * m.w[0]).tril(),
    "projected": lambda m: m.fc(m.w),
    "from ids": lambda m: m.fc(F.embedding(torch.arange(len(m.w)), m.w)),
}


@pytest.mark.parametrize(("rows", "ids"), [(8, [1, 5]), (8, [5, 1]), (2, [0, 1]), (2, [1, 1])])
@pytest.mark.parametrize("name", TABLES)
def test_ordered_table_ids_are_not_treated_as_batch_axis(name, rows, ids):
    model = Lambda(
        lambda m, x, ids: x * TABLES[name](m)[ids],
        w=torch.randn(rows, 3),
        fc=nn.Linear(3, 3).requires_grad_(False),
    )
    assert_matches_reference(model, output_loss, [torch.randn(2, 3), torch.tensor(ids)])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_inputs(sparse):
    model = Lambda(
        lambda m, x: m.fc(sparse(x)) + torch.mm(sparse(x), m.w),
        fc=nn.Linear(20, 3),
        w=torch.randn(20, 3),
    )
    data = [torch.randn(5, 20).relu()]
    assert_matches_reference(model, output_loss, data)
    expected = compute_reference_sum(model, output_loss, data, 0.5)
    assert_close(compute_trainer_sum(model, output_loss, data, 0.5), expected)


def test_gradient_penalty_through_group_norm():
    def loss_fn(model, data):
        x = data[0].clone().requires_grad_()
        scores = model(x)[:, 0]
        (input_grads,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores + input_grads.flatten(1).square().sum(1)

    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 1)
    )
    assert_matches_reference(model.double(), loss_fn, [torch.randn(5, 1, 5, 5).double()], 1e-10)


def checkpoint_selectively(function, x):
    def create_contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    return checkpoint(function, x, use_reentrant=False, context_fn=create_contexts)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: checkpoint_selectively(lambda x: m.net(x)[:, [0, 1, 1]], x),
        lambda m, x: checkpoint_selectively(
            lambda x: m.square(m.square(x).tanh()[:, [0, 1, 1, 3]]), x
        ),
        lambda m, x: run_on_reversed_batch(lambda x: checkpoint_selectively(m.net, x), x),
    ],
)
def test_selective_checkpoint_recomputation_triggers_retry(forward):
    net = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    model = Lambda(forward, net=net, square=nn.Linear(4, 4))
    assert_requires_retry(model, output_loss, [torch.randn(3, 4)])


def test_torch_recomputation_error_is_recognized():
    """Fails if torch changes the error text that `is_recomputation_error` matches."""
    loss = checkpoint_selectively(
        nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    ).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError) as raised:
        loss.backward()
    assert is_recomputation_error(raised.value)
    assert not is_recomputation_error(RuntimeError("out of memory"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    def forward(m, x, lengths):
        rows = [row[:n] for row, n in zip(x, lengths, strict=True)]
        return m.fc(torch.nested.as_nested_tensor(rows, layout=layout)).to_padded_tensor(0.0).sum(1)

    model = Lambda(forward, fc=nn.Linear(4, 3))
    assert_requires_retry(model, output_loss, [torch.randn(3, 4, 4), torch.tensor([2, 4, 3])])


def test_explain_does_not_reveal_that_nan_record_was_sampled():
    model = Lambda(lambda m, x: torch.where(x > 0, x**m.power, 0), power=torch.tensor(0.5))
    records = torch.rand(4, 2) + 1
    trainer = make_trainer(
        model, torch.utils.data.TensorDataset(records), output_loss, batch_size=4
    )
    trainer.step()
    before = trainer.explain().splitlines()[1]
    records[0, 0] = -1
    trainer.step()
    assert trainer.explain().splitlines()[1] == before
    assert " path" in before
