import math
from unittest import mock

import pytest
import torch
from torch import nn

from reference import OpRecorder, classification_loss, make_trainer
from torchlot import PrivacyError
from torchlot._core import snapshots
from torchlot.validation import model_state
from torchlot.validation.model_state import ModelStateGuard

BUFFERS = {
    "one strided element": lambda: torch.ones(2)[::2],
    "strided": lambda: torch.ones(6)[::2],
    "transposed": lambda: torch.ones(2, 3).T,
    "scalar": lambda: torch.tensor(3),
    "NaN": lambda: torch.tensor([math.nan, 1]),
    "bool": lambda: torch.ones(3, dtype=torch.bool),
    "bfloat16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "conjugate": lambda: torch.ones(3, dtype=torch.cdouble).conj(),
    "large": lambda: torch.ones(200, 200).T,
}


def make_model(**buffers):
    model = nn.Linear(4, 3)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("other_count", [0, 2])
@pytest.mark.parametrize("buffer_type", BUFFERS)
def test_write_through_data_is_reported_and_reverted(device, buffer_type, other_count, is_lazy):
    with device:
        others = {f"other{index}": BUFFERS[buffer_type]() for index in range(other_count)}
        model = make_model(**others, written=BUFFERS[buffer_type](), empty=torch.ones(0, 2).short())
        original = BUFFERS[buffer_type]()
    guard = ModelStateGuard(model)
    guard.run_guarded(lambda: is_lazy or [buffer.data_ptr() for buffer in model.buffers()])
    with pytest.raises(PrivacyError, match="changes 'written'"):
        guard.run_guarded(lambda: model.written.data[(-1,) * original.dim()].zero_())
    torch.testing.assert_close(model.written, original, rtol=0, atol=0, equal_nan=True)


def test_strided_and_expanded_buffers_train():
    trainer = make_trainer(make_model(one=torch.ones(2)[::2], many=torch.tensor(1).expand(3, 2)))
    trainer.step()
    assert trainer.steps_taken == 1


def record_steady_step(model):
    trainer = make_trainer(model)
    trainer.step()
    with OpRecorder() as recorder:
        trainer.step()
    return [name for name, _ in recorder.inputs]


def test_unmodified_state_is_neither_copied_nor_compared():
    model = make_model(table=torch.ones(3))
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    assert not {"equal", "ne"} & set(record_steady_step(model))
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses


def test_eager_copies_are_compared_before_sums_are_computed():
    """Otherwise reading the result would block on the sums, and leave a GPU's queue empty."""
    model = make_model(table=torch.ones(3).share_memory_())
    model.unused = nn.Parameter(torch.ones(2))
    op_names = record_steady_step(model)
    first_sum_index = op_names.index("mm")
    assert "equal" in op_names[:first_sum_index]
    assert not {"equal", "any", "_local_scalar_dense", "is_nonzero"} & set(
        op_names[first_sum_index:]
    )


def test_tensor_that_is_read_through_a_raw_pointer_moves_only_once(device):
    model = make_model().to(device)
    guard = ModelStateGuard(model)
    assert len({guard.run_guarded(model.weight.data_ptr) for _ in range(3)}) == 1
    with pytest.raises(PrivacyError, match="changes 'weight'"):
        guard.run_guarded(model.weight.data.zero_)
    assert model.weight.all()


def test_kernel_that_cannot_copy_on_write_is_rerun_with_eager_copies():
    def run_kernel():
        if torch._C._is_cow_tensor(model.weight):
            raise RuntimeError("Materializing a storage in the loop function of at::parallel_for")
        model.weight.data.zero_()

    model = make_model()
    with pytest.raises(PrivacyError, match="changes 'weight'"):
        ModelStateGuard(model).run_idempotent(run_kernel)
    assert model.weight.all()


def test_write_before_another_lazy_clone_is_reverted(device):
    """On a GPU, clipping takes a lazy clone of each tensor that a custom function keeps on ctx."""
    model = make_model(table=torch.ones(3)).to(device)
    with pytest.raises(PrivacyError, match="changes 'table'"):
        ModelStateGuard(model).run_guarded(lambda: torch._lazy_clone(model.table.data.zero_()))
    assert model.table.all()


def test_write_through_an_earlier_numpy_view_is_reverted():
    model = make_model()
    guard = ModelStateGuard(model)
    array = model.weight.detach().numpy()
    with pytest.raises(PrivacyError, match="changes 'weight'"):
        guard.run_guarded(lambda: array.fill(0))
    assert array.all()


def test_write_beyond_the_copy_limit_is_reported_as_an_overwrite():
    model, overwritten_names = make_model().share_memory(), []
    with mock.patch.object(snapshots, "_MAX_COPIED_BYTES", model.bias.nbytes):
        guard = ModelStateGuard(model, overwritten_names.append)
    guard.run_guarded(lambda: None)
    with pytest.raises(PrivacyError, match="changes 'bias'"):
        guard.run_guarded(lambda: [p.data.zero_() for p in model.parameters()])
    assert model.bias.all()
    assert overwritten_names == ["weight"]


class ChannelsFirst(nn.Module):
    def forward(self, hidden):
        return hidden.mT[..., None]


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_steady_step_with_buffers_does_not_synchronize(autocast):
    model = nn.Sequential(
        nn.Embedding(16, 32),
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True),
        nn.RMSNorm(32),
        ChannelsFirst(),
        nn.Conv2d(32, 8, 3, padding=1),
        nn.BatchNorm2d(8).eval(),
        nn.GroupNorm(2, 8),
        nn.Flatten(),
        nn.Linear(64, 3),
    ).cuda()
    dataset = torch.utils.data.TensorDataset(torch.randint(16, (64, 8)), torch.randint(3, (64,)))
    loss_fn = torch.autocast("cuda", torch.bfloat16, enabled=autocast)(classification_loss)
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    trainer = make_trainer(model, dataset, loss_fn)
    for _ in range(4):
        trainer.step()
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    with mock.patch.object(model_state, "read_any_async", side_effect=AssertionError):
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_write_in_backward_pass_is_rejected_and_reverted():
    def loss_fn(model, data):
        losses = classification_loss(model, data)
        if trainer.steps_taken == 1:
            losses.register_hook(lambda _: model.table.data.numpy().fill(data[0][0, 0]))
        return losses

    trainer = make_trainer(make_model(table=torch.ones(3)), loss_fn=loss_fn)
    trainer.step()
    with pytest.raises(PrivacyError, match="changes 'table'"):
        trainer.step()
    assert trainer.model.table.tolist() == [1, 1, 1]


def test_device_is_synchronized_once_when_result_is_read():
    # The meta device takes the same code path as CUDA, and raises on any read that is not mocked.
    buffers = {
        f"buffer{n}": make_buffer().to("meta") for n, make_buffer in enumerate(BUFFERS.values())
    }
    with mock.patch.object(snapshots, "_supports_lazy_clone", return_value=False):
        guard = ModelStateGuard(make_model(**buffers))
    with (
        mock.patch.object(torch.Tensor, "to", return_value=torch.tensor(False)) as copy_to_host,
        mock.patch.object(torch.accelerator, "current_stream") as stream,
    ):
        synchronize = stream.return_value.record_event.return_value.synchronize
        guard.run_guarded(lambda: (guard.start_comparison(), synchronize.assert_not_called()))
    copy_to_host.assert_called_with("cpu", non_blocking=True)
    synchronize.assert_called_once()


def test_pending_comparison_is_discarded_after_exception():
    model = make_model(table=torch.ones(3).share_memory_())
    guard = ModelStateGuard(model)

    def write_and_fail():
        guard.start_comparison()
        model.table.data.zero_()
        raise KeyError

    with pytest.raises(PrivacyError, match="changes 'table'"):
        guard.run_guarded(write_and_fail)
    assert model.table.tolist() == [1, 1, 1]


def test_write_during_per_example_retry_is_rejected_and_reverted():
    def loss_fn(model, data):
        (x,) = data
        if len(x) == 1 and trainer.steps_taken == 1:
            model.table.data.zero_()
        return torch.where(x > 0, x ** model.bias.exp(), 0).sum(1)

    records = torch.ones(4, 3)
    dataset = torch.utils.data.TensorDataset(records)
    trainer = make_trainer(make_model(table=torch.ones(3)), dataset, loss_fn, batch_size=4)
    trainer.step()
    records[0, 0] = -1  # gives a NaN in the unselected branch, which triggers the retry
    with pytest.raises(PrivacyError, match="changes 'table'"):
        trainer.step()
    assert trainer.model.table.tolist() == [1, 1, 1]
