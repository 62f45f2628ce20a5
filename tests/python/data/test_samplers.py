import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from forks import run_in_fork
from ranks import run_on_ranks
from torchlot import PoissonSampler, PrivacyError, Stream
from torchlot._core import key_from_seed


def sample_inclusion_matrix(sampler, size, steps):
    included = np.zeros((steps, size))
    for step in range(steps):
        included[step, sampler.batch(step)] = 1
    return included


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_examples_are_sampled_independently(rate):
    size, steps = 100, 10_000
    included = sample_inclusion_matrix(PoissonSampler(size, rate * size, seed=0), size, steps)
    scores = (included - rate) / math.sqrt(rate * (1 - rate))
    assert stats.chi2.sf((scores.sum(0) ** 2).sum() / steps, size) > 0.001
    # A batch of fixed size would have no variance, and shuffled epochs would be correlated.
    assert scores.sum(1).var() == pytest.approx(size, rel=0.06)
    assert abs((scores[:, 1:] * scores[:, :-1]).mean()) < 4 / math.sqrt(scores.size)
    assert abs((scores[1:] * scores[:-1]).mean()) < 4 / math.sqrt(scores.size)


@pytest.mark.parametrize("size", [10**8, 10**12, 2**62])
def test_tiny_rates_sample_uniformly(size):
    sampler = PoissonSampler(size, 1, seed=0)
    sampled = torch.cat([sampler.batch(step) for step in range(20_000)])
    assert len(sampled) == pytest.approx(20_000, abs=4 * math.sqrt(20_000))
    assert stats.kstest(sampled.double() / size, "uniform").pvalue > 0.001
    assert stats.chisquare((sampled % 64).bincount()).pvalue > 0.001


def test_truncation_keeps_a_uniform_subset():
    uncapped, capped = (
        PoissonSampler(40, 20, seed=0),
        PoissonSampler(40, 20, max_batch_size=18, seed=0),
    )
    sampled, kept = (
        sample_inclusion_matrix(uncapped, 40, 5000),
        sample_inclusion_matrix(capped, 40, 5000),
    )
    assert capped.caps == [18]
    assert (kept <= sampled).all()
    assert (kept.sum(1) == sampled.sum(1).clip(max=18)).all()
    assert stats.chisquare((sampled - kept).sum(0)).pvalue > 0.001


def test_rates_follow_the_streams_weights():
    by_count = PoissonSampler([Stream(100, repeat=2), Stream(1e3, choose=500), Stream(300)], 50)
    assert by_count.rates == pytest.approx([0.1, 0.025, 0.05])
    assert len(by_count) == 20
    by_share = PoissonSampler([Stream(100, proportion=3), Stream(900, proportion=1)], 40)
    assert by_share.rates == pytest.approx([0.3, 10 / 900])
    assert len(by_share) == 25


@given(
    size=st.integers(1, 500),
    rate=st.floats(0.01, 1),
    world_size=st.integers(1, 9),
    step=st.integers(0, 2**62),
)
def test_ranks_partition_one_global_batch(size, rate, world_size, step):
    global_batch = PoissonSampler(size, rate * size, seed=1).batch(step).tolist()
    parts = [
        PoissonSampler(size, rate * size, seed=1, rank=rank, world_size=world_size)
        .batch(step)
        .tolist()
        for rank in range(world_size)
    ]
    assert sorted(index for part in parts for index in part) == global_batch
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert set(global_batch) <= set(range(size))


def test_rate_one_samples_every_index():
    assert PoissonSampler(700, 700).batch(0).tolist() == list(range(700))


def test_rate_one_assigns_each_index_to_one_rank():
    parts = [PoissonSampler(7, 7, seed=0, rank=rank, world_size=3).batch(0) for rank in range(3)]
    assert sorted(torch.cat(parts).tolist()) == list(range(7))


def test_each_rank_samples_new_batches_in_its_second_epoch():
    for rank in range(2):
        sampler = PoissonSampler(100, 10, seed=0, rank=rank, world_size=2)
        assert list(sampler) != list(sampler)


@given(
    streams=st.lists(st.tuples(st.integers(3, 9), st.floats(-3, 0)), min_size=2, max_size=8),
    batch=st.integers(20, 900),
    headroom=st.floats(1, 1.6),
)
def test_caps_equalize_truncation_probability(streams, batch, headroom):
    sizes = np.array([10**power for power, _ in streams])
    mixture = [Stream(10**power, proportion=10**weight) for power, weight in streams]
    sampler = PoissonSampler(mixture, batch, max_batch_size=round(batch * headroom))
    caps = np.array(sampler.caps)
    assert caps.sum() == sampler.max_batch_size
    assert caps.min() >= 1
    # Lowering any cap by one would give at least about the current largest truncation probability.
    max_log_probability = stats.binom.logsf(caps, sizes + 1, sampler.rates).max()
    with_smaller_cap = stats.binom.logsf(caps - 1, sizes + 1, sampler.rates)
    assert (with_smaller_cap[caps > 1] >= max_log_probability - 0.1).all()


def test_streams_with_rate_one_are_not_truncated():
    streams = [Stream(10), Stream(5, choose=0), Stream(30)]
    assert PoissonSampler(streams, 40, max_batch_size=40).caps == [10, 0, 30]
    assert sum(PoissonSampler(streams, 40, max_batch_size=10**6).caps) == 10**6


def test_each_epoch_is_new_and_an_unused_iterator_consumes_nothing():
    sampler = PoissonSampler(100, 10)
    iter(sampler)
    assert list(sampler) + list(sampler) == [sampler.batch(step).tolist() for step in range(20)]


def test_loaded_state_finishes_the_interrupted_epoch():
    sampler, resumed = PoissonSampler(100, 10, seed=1), PoissonSampler(100, 10, seed=1)
    next(iter(sampler))
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == [sampler.batch(step).tolist() for step in range(1, 10)]


def test_key_is_secret_and_not_inherited_by_copies_or_forks():
    samplers = []
    for _ in range(2):
        torch.manual_seed(0)
        samplers.append(PoissonSampler(10**6, 20))
    first, second = samplers
    assert first.state_dict() == second.state_dict()
    assert pickle.dumps(first) == pickle.dumps(second)

    batches = [run_in_fork(lambda: first.batch(0).tolist())]
    batches += [sampler.batch(0).tolist() for sampler in (first, second, copy.copy(first))]
    assert len(set(map(tuple, batches))) == 4


def sample_in_process_group(rank):
    return PoissonSampler(1000, 100).batch(0).tolist()


def test_a_process_group_shares_one_key():
    parts = sorted(run_on_ranks(2, sample_in_process_group))
    global_batch = sorted(parts[0] + parts[1])
    assert parts == [global_batch[::2], global_batch[1::2]]


def test_ranks_need_a_seed_or_a_group():
    with pytest.raises(PrivacyError, match="no process group"):
        PoissonSampler(100, 10, rank=0, world_size=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"streams": 0}, "streams.* is 0"),
        ({"streams": -5}, "streams.* is -5"),
        ({"streams": math.nan}, "streams.* is nan"),
        ({"streams": 2**62 + 1}, "limit of 2\\^62"),
        ({"streams": []}, "streams is empty"),
        ({"streams": [1, 2]}, r"len\(dataset\)"),
        ({"streams": [Stream(50, name="a"), Stream(50, name="a")]}, "'a' is named twice"),
        ({"streams": [Stream(50, proportion=1), Stream(50)]}, "all streams or to none"),
        ({"streams": [Stream(50, repeat=math.nan, name="a")]}, "'a' has repeat=nan"),
        ({"streams": [Stream(50), Stream(0, choose=4)]}, "stream 1 has size 0"),
        (
            {"streams": [Stream(2, proportion=1, name="a"), Stream(98, proportion=1)]},
            "'a'.*above 1",
        ),
        ({"expected_batch_size": 0}, "expected_batch_size is 0"),
        ({"expected_batch_size": math.nan}, "expected_batch_size is nan"),
        ({"expected_batch_size": 101}, "expected_batch_size=101.*above 1"),
        ({"max_batch_size": 0}, "max_batch_size is 0"),
        ({"steps": -1}, "steps is -1"),
        ({"rank": 1}, "rank is 1"),
        ({"seed": 0.5}, "seed is 0.5"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        PoissonSampler(**{"streams": 100, "expected_batch_size": 10} | change)


def test_a_state_without_names_loads():
    sampler = PoissonSampler([Stream(100, name="a")], 10)
    sampler.load_state_dict({"kind": "torchlot sampler", "format": 1, "sizes": [100], "step": 7})
    assert len(list(sampler)) == 3


def test_state_with_other_sizes_is_rejected():
    with pytest.raises(ValueError, match=r"\[99\].*\[100\]"):
        PoissonSampler(100, 10).load_state_dict(PoissonSampler(99, 10).state_dict())


@pytest.mark.parametrize(
    "change",
    [{"sizes": None}, {"sizes": ["100"]}, {"order": {}}, {"step": -1}, {"step": 2**63 - 1}],
)
def test_corrupt_state_is_rejected(change):
    sampler = PoissonSampler(100, 10)
    with pytest.raises(ValueError, match=r"mistyped entry|step is -1|position is"):
        sampler.load_state_dict(sampler.state_dict() | {"step": 3} | change)
    assert sampler.position == 0


def test_seeded_sampler_detects_a_fork():
    seeded, unseeded = PoissonSampler(100, 10, seed=1), PoissonSampler(100, 10)
    seeded.validate_not_forked()
    run_in_fork(unseeded.validate_not_forked)
    with pytest.raises(PrivacyError, match="made before a fork"):
        run_in_fork(seeded.validate_not_forked)


@given(st.integers(-(2**300), 2**300))
def test_key_is_the_low_256_bits_of_the_seed(seed):
    assert sum(word << (32 * i) for i, word in enumerate(key_from_seed(seed))) == seed % 2**256
