"""States, pickles and modules that torchlot 0.1.0 saved still load, and give the same batches."""

import pickle
from pathlib import Path

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from torchlot import DataLoader, PoissonSampler, StratifiedSampler, Stream
from torchscript import deserialize_module, ignore_warnings

pytestmark = [ignore_warnings, pytest.mark.filterwarnings("ignore:.*set_vital")]

FIXTURES = Path(__file__).parent / "released"
STREAMS = [Stream(200, repeat=0.5, name="web"), Stream(100, choose=60)]
COMMON_STATE = {
    "kind": "torchlot sampler",
    "format": 1,
    "sizes": [200, 100],
    "names": ["web", None],
    "step": 7,
}
ORDER = {"batch_size": 4, "method": "stratified", "shuffle_block_size": 8, "seed": -(2**70)}
STATES = {
    "poisson": COMMON_STATE,
    "stratified": COMMON_STATE | {"shares": [0.625, 0.375], "order": ORDER},
}
NEXT_BATCHES = {"poisson": [160, 175, 198, 273], "stratified": [56, 51, 291, 284]}
REMAINING_STEPS = {"poisson": 7, "stratified": 33}


def make_sampler(name):
    if name == "poisson":
        return PoissonSampler(STREAMS, 12, max_batch_size=14, seed=2**70 + 5, rank=1, world_size=2)
    return StratifiedSampler(STREAMS, **ORDER)


def unpickle_sampler(name):
    return pickle.loads((FIXTURES / "samplers.pkl").read_bytes())[name]


def load_sampler_state(name):
    sampler = make_sampler(name)
    sampler.load_state_dict(STATES[name])
    return sampler


def load_loader_state(name):
    loader = DataLoader(range(300), make_sampler(name))
    loader.load_state_dict(STATES[name])
    return loader.sampler


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("restore", [unpickle_sampler, load_sampler_state, load_loader_state])
def test_sampler_resumes_its_epoch(restore, name):
    sampler = restore(name)
    assert sampler.streams == tuple(STREAMS)
    assert sampler.state_dict() == STATES[name]
    batches = list(sampler)
    assert (batches[0], len(batches)) == (NEXT_BATCHES[name], REMAINING_STEPS[name])


def test_pickle_keeps_consumed_steps():
    sampler = pickle.loads(pickle.dumps(unpickle_sampler("poisson")))
    sampler.seek(0)
    sampler.skip_consumed_steps()
    assert sampler.position == 7


def test_unseeded_pickle_gets_a_new_key():
    first, second = unpickle_sampler("unseeded"), unpickle_sampler("unseeded")
    assert (first.position, first.rates) == (7, [0.1])
    assert list(first) != list(second)


def test_torchdata_state_resumes_its_epoch():
    loader = StatefulDataLoader(range(40), batch_sampler=StratifiedSampler(40, 4), collate_fn=list)
    sampler_state = COMMON_STATE | {
        "sizes": [40],
        "names": [None],
        "step": 3,
        "shares": [1.0],
        "order": ORDER | {"shuffle_block_size": None, "seed": 0},
    }
    loader.load_state_dict(
        loader.state_dict()
        | {"_index_sampler_state": sampler_state, "_sampler_iter_state": {"end": 10}}
    )
    batches = list(loader)
    assert (batches[0], len(batches)) == ([35, 29, 6, 25], 7)


def test_torchscript_module_continues_its_batches_and_noise():
    # It holds both samplers and a GaussianNoise, all with seed -3, and was saved after 7 calls.
    module = deserialize_module((FIXTURES / "module.pt").read_bytes())
    assert [output.tolist() for output in module()] == [
        [277],
        [33, 99, 232, 259],
        [round(16 * sample) / 16 for sample in (-1.2088783979415894, -0.4343414604663849)],
    ]
