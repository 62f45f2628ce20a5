"""Models that write into their own parameters and buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import torchlot
from reference import (
    Lambda,
    assert_close,
    assert_step_rejected,
    classification_loss,
    make_classification_dataset,
    make_trainer,
)
from torchlot import PrivacyError


class MeanInExtraState(nn.Linear):
    mean = 0.0

    def forward(self, x):
        self.mean = x.mean().item()
        return super().forward(x)

    def get_extra_state(self):
        return torch.tensor(self.mean)

    def set_extra_state(self, state):
        self.mean = state.item()


def make_buffer_model(write):
    def forward(m, x):
        write(m, x)
        return m.fc(x)

    model = Lambda(forward, fc=nn.Linear(4, 3))
    model.register_buffer("stored", torch.zeros(4))
    return model


STATE_WRITE_CASES = {
    "module added": (
        lambda: make_buffer_model(
            lambda m, x: setattr(m, "cache", nn.Embedding.from_pretrained(x))
        ),
        "changes 'cache'",
    ),
    "extra state": (lambda: MeanInExtraState(4, 3), "changes '_extra_state'"),
    "batch norm": (
        lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
        "BatchNorm1d '1'.*GroupNorm",
    ),
    "batch norm on inputs": (
        lambda: nn.Sequential(
            nn.BatchNorm1d(4, affine=False, track_running_stats=False), nn.Linear(4, 3)
        ).eval(),
        "BatchNorm1d '0'",
    ),
    "instance norm": (
        lambda: nn.Sequential(
            nn.Unflatten(1, (1, 4)),
            nn.InstanceNorm1d(1, track_running_stats=True),
            nn.Flatten(),
            nn.Linear(4, 3),
        ),
        "InstanceNorm1d '1'.*track_running_stats",
    ),
    "max_norm": (
        lambda: Lambda(lambda m, x: m.table(x.argmax(1)), table=nn.Embedding(4, 3, max_norm=0.1)),
        "'table' has max_norm",
    ),
    "functional max_norm": (
        lambda: Lambda(
            lambda m, x: F.embedding(x.argmax(1), m.w, max_norm=0.1), w=torch.ones(4, 3)
        ),
        "changes 'w'",
    ),
    "functional batch norm": (
        lambda: make_buffer_model(
            lambda m, x: F.batch_norm(x, m.stored, torch.ones(4), training=True)
        ),
        "changes 'stored'",
    ),
    "buffer written": (
        lambda: make_buffer_model(lambda m, x: m.stored.data[:2].add_(x[0, :2])),
        "changes 'stored'",
    ),
    "buffer replaced": (
        lambda: make_buffer_model(lambda m, x: setattr(m, "stored", x.sum(0))),
        "changes 'stored'",
    ),
    "buffer added": (
        lambda: make_buffer_model(lambda m, x: m.register_buffer("new", x.sum(0))),
        "changes 'new'",
    ),
    "weights replaced": (
        lambda: make_buffer_model(lambda m, x: setattr(m.fc.bias, "data", x[0, :3])),
        "changes 'fc.bias'",
    ),
}


@pytest.mark.parametrize("name", STATE_WRITE_CASES)
def test_state_write_is_rejected(name):
    make_model, message = STATE_WRITE_CASES[name]
    assert_step_rejected(make_trainer(make_model()), message)


@pytest.mark.parametrize("view", [lambda buffer: buffer, lambda buffer: buffer.data])
def test_write_in_later_step_is_reverted(view):
    trainer = make_trainer(
        make_buffer_model(lambda m, x: trainer.steps_taken and view(m.stored).copy_(x[0]))
    )
    trainer.step()
    assert_step_rejected(trainer, "changes 'stored'")


WEIGHT_WRITES = {
    "data": lambda weight, row: weight.data[1].copy_(row),
    "detach": lambda weight, row: weight.detach()[1].add_(row),
    "NumPy": lambda weight, row: weight.detach().numpy().fill(row[0]),
    "assignment": lambda weight, row: setattr(weight, "data", row.repeat(3, 1)),
}


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("name", WEIGHT_WRITES)
def test_rare_write_to_weight_is_reverted_and_last_valid_state_is_saved(
    tmp_path, name, is_shared, is_trained
):
    def loss_fn(model, data):
        if trainer.steps_taken == 5:
            valid_weights.append(model.weight.detach().clone())
            WEIGHT_WRITES[name](model.weight, data[0][0])
        return classification_loss(model, data)

    model, valid_weights, path = nn.Linear(4, 3), [], tmp_path / "run.pt"
    model.weight.requires_grad_(is_trained)
    trainer = make_trainer(model.share_memory() if is_shared else model, loss_fn=loss_fn, epochs=2)
    with pytest.raises(PrivacyError, match="changes 'weight'"):
        trainer.fit(progress=False, checkpoint=path, checkpoint_every=100)
    assert trainer.steps_taken == 5
    assert torch.equal(model.weight, valid_weights[0])
    assert torch.equal(torch.load(path)["model"]["weight"], valid_weights[0])


class Int8Tensor(torch.Tensor):
    """A wrapper subclass, which has no storage of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)
        wrapper.codes = codes
        return wrapper

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes)
        return func(*tree_map_only(cls, lambda t: t.codes / 127, args), **kwargs or {})


@pytest.mark.parametrize("is_parameter", [False, True])
@pytest.mark.parametrize(
    "write", [lambda t: t.codes.zero_(), lambda t: setattr(t, "codes", t.codes * 0)]
)
def test_tensor_subclass_trains_and_is_guarded(device, is_parameter, write):
    def forward(m, x):
        if trainer.steps_taken == 2:
            write(m.frozen)
        return m.fc(x) @ m.frozen

    model = Lambda(forward, fc=nn.Linear(4, 3)).to(device)
    frozen = Int8Tensor(torch.full((3, 3), 9, dtype=torch.int8, device=device).tril())
    model.frozen = nn.Parameter(frozen, requires_grad=False) if is_parameter else nn.Buffer(frozen)
    trainer = make_trainer(model)
    trainer.step()
    trainer.step()
    with pytest.raises(PrivacyError, match=r"changes 'frozen\.codes'"):
        trainer.step()
    assert model.frozen.codes.sum() == 54


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantization_aware_training_requires_disabled_observers(device):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    model.qconfig = quantization.get_default_qat_qconfig()
    quantization.prepare_qat(model, inplace=True).to(device)(torch.randn(8, 4, device=device))
    trainer = make_trainer(model.apply(quantization.disable_observer))
    trainer.fit(progress=False)
    model.apply(quantization.enable_observer)
    assert_step_rejected(trainer, "writes into its own state")


def test_write_that_changes_no_value_is_accepted():
    trainer = make_trainer(make_buffer_model(lambda m, x: m.stored.clamp_(-1, 1)))
    trainer.fit(progress=False)
    assert trainer.steps_taken == 4


SPECTRAL_NORMS = [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]


@pytest.mark.parametrize("microbatch_size", [None, 3])
@pytest.mark.parametrize("apply_norm", SPECTRAL_NORMS)
def test_spectral_norm_runs_one_power_iteration_per_step(apply_norm, microbatch_size):
    model = nn.Sequential(apply_norm(nn.Linear(4, 5)), nn.Tanh(), apply_norm(nn.Linear(5, 3)))
    reference_model, dataset = copy.deepcopy(model), make_classification_dataset(8)
    options = {"noise_multiplier": 0.0, "max_grad_norm": 1e6, "microbatch_size": microbatch_size}
    trainer = make_trainer(model, dataset, batch_size=8, **options)
    optimizer = torch.optim.SGD(reference_model.parameters(), lr=1.0)
    for _ in range(4):
        trainer.step()
        optimizer.zero_grad()
        classification_loss(reference_model, dataset.tensors).mean().backward()
        optimizer.step()
    assert_close([*model.state_dict().values()], [*reference_model.state_dict().values()])


@pytest.mark.parametrize("apply_norm", SPECTRAL_NORMS)
def test_rejected_step_restores_spectral_norm_buffers(apply_norm):
    model = nn.Sequential(apply_norm(nn.Linear(4, 3)), nn.BatchNorm1d(3))
    assert_step_rejected(make_trainer(model), "BatchNorm1d")


def test_spectral_norm_of_data_dependent_weight_is_rejected():
    class Styled(nn.Module):
        style = 1.0

        def forward(self, weight):
            return weight * self.style

    def forward(m, x):
        styled.style = x[0]
        return m.fc(x)

    styled = Styled()
    layer = nn.utils.parametrize.register_parametrization(nn.Linear(4, 3), "weight", styled)
    model = Lambda(forward, fc=nn.utils.parametrizations.spectral_norm(layer))
    assert_step_rejected(
        make_trainer(model, microbatch_size=1), "changes 'fc.parametrizations.*_u'"
    )


@pytest.mark.parametrize("setter", [nn.Module.set_extra_state, lambda self, state: None])
def test_extra_state_that_cannot_be_restored_is_not_saved(tmp_path, setter):
    class Recorder(nn.Linear):
        last_input = None
        set_extra_state = setter

        def get_extra_state(self):
            return self.last_input

        def forward(self, x):
            if trainer.steps_taken == 2:
                self.last_input = x.detach().clone()
            return super().forward(x)

    trainer, path = make_trainer(Recorder(4, 3)), tmp_path / "run.pt"
    with pytest.raises(torchlot.PrivacyError):
        trainer.fit(progress=False, checkpoint=path, checkpoint_every=1)
    assert torch.load(path)["model"]["_extra_state"] is None
