import pytest
import torch
from torch import nn
from torch.nn import functional as F

from torchlot import replace_batch_norm, token_cross_entropy


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("shift", [False, True])
def test_token_cross_entropy_matches_per_example_loss(reduction, shift):
    logits, labels = torch.randn(3, 6, 7), torch.randint(7, (3, 6))
    labels[1, 3:] = labels[2] = -1
    options = {"reduction": reduction, "ignore_index": -1, "label_smoothing": 0.1}
    pairs = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
    expected = [F.cross_entropy(pairs[0][row], pairs[1][row], **options) for row in range(2)]
    actual = token_cross_entropy(logits, labels, shift=shift, **options)
    torch.testing.assert_close(actual, torch.tensor([*expected, 0]))
    assert token_cross_entropy(logits.bfloat16(), labels, **options).dtype == torch.float32


def test_token_cross_entropy_rejects_invalid_arguments():
    labels = torch.zeros(3, 6, dtype=torch.long)
    with pytest.raises(ValueError, match="classes last"):
        token_cross_entropy(torch.ones(3, 7, 6), labels)
    with pytest.raises(ValueError, match="reduction is 'none'"):
        token_cross_entropy(torch.ones(3, 6, 7), labels, reduction="none")


def test_replace_batch_norm_preserves_parameters_and_sharing():
    shared = nn.BatchNorm2d(256, eps=1e-3)
    model = nn.Sequential(
        shared,
        nn.Sequential(shared, nn.BatchNorm3d(30).eval()),
        nn.BatchNorm1d(32, affine=False),
        nn.SyncBatchNorm(3),
    )
    params = list(model.parameters())
    assert replace_batch_norm(model) is model
    assert model[0] is model[1][0]
    assert [
        (m.num_groups, m.num_channels, m.training)
        for m in model.modules()
        if isinstance(m, nn.GroupNorm)
    ] == [(32, 256, True), (6, 30, False), (1, 32, True), (1, 3, True)]
    assert model[0].eps == 1e-3
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert not list(model.buffers())


def test_replace_batch_norm_rejects_overridden_forward():
    class Doubled(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.BatchNorm1d(4), Doubled(4))
    with pytest.raises(ValueError, match="'1' is a Doubled"):
        replace_batch_norm(model)
    assert isinstance(model[0], nn.BatchNorm1d)
