"""Saving and restoring positions with torchdata's Stateful protocol."""

import io
import itertools

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.stateful import Stateful

from torchlot import DataLoader, PoissonSampler, StratifiedSampler

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

SAMPLERS = [lambda: PoissonSampler(40, 10, seed=0), lambda: StratifiedSampler(40, 10)]


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("make_sampler", "options"),
    [
        (SAMPLERS[0], {}),
        (SAMPLERS[1], {}),
        (SAMPLERS[0], {"num_workers": 2}),
        (SAMPLERS[1], {"num_workers": 1, "persistent_workers": True, "snapshot_every_n_steps": 3}),
    ],
)
def test_torchdata_loader_resumes_a_sampler_at_any_step(make_sampler, options):
    def make_loader():
        return StatefulDataLoader(
            range(40), batch_sampler=make_sampler(), collate_fn=list, **options
        )

    batches = [make_sampler().batch(step).tolist() for step in range(12)]
    loader = make_loader()
    states = [(loader.state_dict(), 0, 4)]
    assert list(loader) == batches[:4]
    states.append((loader.state_dict(), 4, 8))
    # A state from after an epoch's last batch, but inside its loop, resumes an empty epoch.
    states += [(loader.state_dict(), step, 8) for step, _ in enumerate(loader, 5)]
    for state, step, end in states:
        resumed = make_loader()
        resumed.load_state_dict(save_and_load(state))
        assert list(resumed) == batches[step:end]
        assert list(resumed) == batches[end : end + 4]


@pytest.mark.parametrize("make_sampler", SAMPLERS)
def test_torchlot_loader_implements_the_stateful_protocol(make_sampler):
    def make_loader():
        return DataLoader(range(40), make_sampler(), collate_fn=list, num_workers=1)

    loader, resumed = make_loader(), make_loader()
    assert isinstance(loader, Stateful)
    list(itertools.islice(loader, 1))
    resumed.load_state_dict(save_and_load(loader.state_dict()))
    resumed.load_state_dict({})
    remaining_batches = [batch.data[: batch.mask.sum()] for batch in resumed]
    assert remaining_batches == [make_sampler().batch(step).tolist() for step in range(1, 4)]
