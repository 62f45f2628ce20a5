"""Checkpoints of unusual models, several optimizers and extra state, and damaged files."""

import errno
import fractions
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import AveragedModel

from ranks import assert_identical, make_adam_trainer, run_on_ranks, take_steps
from reference import are_tensors_equal, clone_weights, make_trainer, measure_update
from resumable import call_at_step, run_fit
from torchlot import DPTrainer, PrivacyError


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def make_muon_trainer(**options):
    torch.manual_seed(0)
    model = make_model()
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.1),
        torch.optim.AdamW([p for p in model.parameters() if p.dim() == 1], lr=0.1),
    ]
    schedulers = [StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    average = AveragedModel(model)
    defaults = {"optimizer": optimizers, "scheduler": schedulers, "seed": 3, "epochs": 2}
    return make_trainer(model, extra_state={"average": average}, **defaults | options), average


def resume_several_optimizers(rank, path):
    def train(last_step, **options):
        trainer, average = make_muon_trainer(update="sharded")
        stop = call_at_step(last_step, DPTrainer.stop)
        run_fit(trainer, lambda _: (average.update_parameters(trainer.model), stop(_)), **options)
        return clone_weights(trainer.model) + clone_weights(average)

    train(3, checkpoint=path)
    resumed = train(8, checkpoint=path)
    assert are_tensors_equal(resumed, train(8))
    return resumed


def test_several_optimizers_and_schedulers_all_step():
    trainer, _ = make_muon_trainer()
    for _ in range(2):
        assert all(update.any() for update in measure_update(trainer))
    assert [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizer] == [0.05, 0.05]


def test_several_optimizers_and_extra_state_resume_bitwise(tmp_path):
    resume_several_optimizers(0, tmp_path / "single.pt")
    assert_identical(run_on_ranks(2, resume_several_optimizers, tmp_path / "ranks.pt"))


def test_invalid_optimizer_lists_and_extra_state_are_rejected():
    model = make_model()
    sgd = torch.optim.SGD(model.parameters())
    for options, message in [
        ({"optimizer": [sgd, sgd]}, r"optimizer\[1\] shares a parameter"),
        ({"optimizer": [sgd, "adam"]}, "optimizer is 'adam'"),
        ({"extra_state": [model]}, "extra_state is a list"),
        ({"extra_state": {"best": 0.5}}, r"extra_state\['best'\] is a float"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer(model, **options)
    with pytest.raises(PrivacyError, match="LBFGS"):
        make_trainer(model, optimizer=[sgd, torch.optim.LBFGS(model.parameters())])


def test_a_state_of_other_objects_is_rejected_and_changes_nothing():
    trainer, average = make_muon_trainer()
    state = take_steps(trainer, 1).state_dict()
    average.update_parameters(take_steps(trainer, 1).model)
    before = clone_weights(trainer.model) + clone_weights(average)
    partial_average = dict(list(state["extra_state"]["average"].items())[:-1])
    for change, message in [
        ({"optimizer": state["optimizer"][0]}, r"1 optimizer\(s\), and the trainer has 2"),
        ({"extra_state": {}}, r"extra_state has \[\]"),
        ({"extra_state": {"average": partial_average}}, r"module\.2\.bias"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            trainer.load_state_dict(state | change)
    assert are_tensors_equal(clone_weights(trainer.model) + clone_weights(average), before)


def compile_model(model):
    return torch.compile(model, backend="eager")


def compile_first_layer(model):
    model[0] = compile_model(model[0])
    return model


def test_a_checkpoint_loads_whether_or_not_either_model_is_compiled(tmp_path):
    wrappers = [lambda model: model, compile_model, compile_first_layer]
    for save_wrapper in wrappers:
        saved = make_trainer(save_wrapper(make_model()))
        saved.save(tmp_path / "run.pt")
        for load_wrapper in wrappers:
            loaded = make_trainer(load_wrapper(make_model()))
            loaded.load(tmp_path / "run.pt")
            assert are_tensors_equal(clone_weights(loaded.model), clone_weights(saved.model))


class QuantizedLinear(nn.Module):
    """Like a 4-bit layer of bitsandbytes, it saves keys that it does not load."""

    def __init__(self, block_size):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(16, (4, 4)).byte(), requires_grad=False)
        self.scales, self.block_size = torch.rand(4), block_size

    def forward(self, x):
        return x @ (self.weight * self.scales)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = self.scales
        destination[f"{prefix}weight.quant_state"] = torch.tensor(self.block_size)

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        unexpected += [key for key in state if key.startswith(f"{prefix}weight.")]


def test_keys_that_a_layer_saves_but_does_not_load_are_restored():
    saved, resumed, other = (
        make_trainer(nn.Sequential(QuantizedLinear(size), nn.Linear(4, 3))) for size in (4, 4, 2)
    )
    state = take_steps(saved, 1).state_dict()
    resumed.load_state_dict(state)
    assert torch.equal(resumed.model(torch.eye(4)), saved.model(torch.eye(4)))
    before = other.model(torch.eye(4))
    with pytest.raises(ValueError, match=r"'0\.weight\.quant_state' differs"):
        other.load_state_dict(state)
    assert torch.equal(other.model(torch.eye(4)), before)


def test_a_damaged_file_is_named_or_loads_unchanged(tmp_path):
    trainer, path = take_steps(make_adam_trainer(), 2), tmp_path / "run.pt"
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        trainer.save(path)
    contents, expected, rng = path.read_bytes(), trainer.state_dict(), random.Random(0)
    variants = [contents[:i] + bytes(4096) + contents[i + 4096 :] for i in range(0, 12288, 1024)]
    for index in rng.sample(range(len(contents)), 150):
        flipped = contents[index] ^ 1 << rng.randrange(8)
        variants.append(contents[:index] + bytes([flipped]) + contents[index + 1 :])
    errors = []
    for variant in variants:
        path.write_bytes(variant)
        try:
            trainer.load(path)
        except ValueError as error:
            errors.append(str(error))
            continue
        actual = trainer.state_dict()
        for key in ("model", "torch_rng", "optimizer"):
            torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)
        assert torch.load(path)["ledger"] == expected["ledger"]
    assert len(errors) > 50
    assert all("run.pt" in error for error in errors)


def test_a_checkpoint_that_cannot_be_written_fails_before_the_first_step(tmp_path):
    trainer, path = make_adam_trainer(), tmp_path / "run.pt"
    # Permission bits would not stop the root user.
    read_only = mock.patch.object(Path, "open", side_effect=OSError(errno.EROFS, "Read-only"))
    with read_only, pytest.raises(OSError, match=r"Read-only.*run\.pt"):
        run_fit(trainer, checkpoint=path)
    with pytest.raises(OSError, match="too long"):
        run_fit(trainer, checkpoint=tmp_path / ("n" * 250))
    trainer.scheduler.gamma = fractions.Fraction(1, 2)
    with pytest.raises(ValueError, match="Fraction"):
        run_fit(trainer, checkpoint=path)
    assert (trainer.steps_taken, list(tmp_path.iterdir())) == (0, [])


def test_fit_reports_a_resume_and_that_no_steps_are_left(tmp_path, capsys):
    trainer = run_fit(make_trainer(), checkpoint=tmp_path / "run.pt")
    assert capsys.readouterr().err == ""
    trainer.fit()
    assert capsys.readouterr().err.startswith("torchlot: No steps are left: 4 of 4")

    model = nn.Linear(4, 3)
    rerun = make_trainer(model, optimizer=torch.optim.SGD(model.parameters(), 0.5), max_grad_norm=7)
    rerun.fit(checkpoint=tmp_path / "run.pt")
    resume_line, last_line = capsys.readouterr().err.splitlines()
    for text in ("run.pt at step 4 of 4", "from that file: lr=1 (not 0.5).", "max_grad_norm=7"):
        assert text in resume_line
    assert "No steps are left" in last_line
