import itertools
import math
import multiprocessing
import pickle
import re
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import TensorDataset

import torchlot
from reference import output_loss
from torchlot import PoissonSampler, PrivacyError, StratifiedSampler, Stream

weights = st.lists(st.integers(0, 1000) | st.floats(1e-4, 10), min_size=1, max_size=30).filter(any)


def make_streams(proportions, size=1000):
    return [Stream(size, proportion=proportion) for proportion in proportions]


def sample_batches(sampler, steps, first_step=0):
    return [sampler.batch(step).numpy() for step in range(first_step, first_step + steps)]


def count_stream_rows(sampler, steps, first_step=0):
    """Row counts, indexed by step and stream."""
    ends = np.cumsum([stream.size for stream in sampler.streams])
    return np.array(
        [
            np.bincount(ends.searchsorted(batch, "right"), minlength=len(ends))
            for batch in sample_batches(sampler, steps, first_step)
        ]
    )


def compute_exact_shares(proportions, rows):
    total = sum(map(Fraction, proportions))
    return [rows * Fraction(each) / total for each in proportions]


def assert_floor_or_ceiling(row_counts, shares):
    assert (row_counts >= [math.floor(share) for share in shares]).all()
    assert (row_counts <= [math.ceil(share) for share in shares]).all()


def compute_max_drift(row_counts, shares):
    exact = np.outer(np.arange(1, len(row_counts) + 1), np.array(shares, dtype=float))
    return np.abs(row_counts.cumsum(0) - exact).max()


@given(weights, st.integers(1, 300), st.integers(0, 10**12))
def test_every_batch_has_each_streams_share(proportions, batch, late_step):
    sampler, shares = (
        StratifiedSampler(make_streams(proportions), batch),
        compute_exact_shares(proportions, batch),
    )
    early = count_stream_rows(sampler, 200)
    row_counts = np.concatenate([early, count_stream_rows(sampler, 20, late_step)])
    assert (row_counts.sum(1) == batch).all()
    assert_floor_or_ceiling(row_counts, shares)
    assert compute_max_drift(early, shares) <= 4


@pytest.mark.parametrize("batch", [1, 32, 700, 4096])
def test_shares_hold_for_a_thousand_streams(batch):
    proportions = np.random.default_rng(0).lognormal(0, 2, 1000).tolist()
    row_counts = count_stream_rows(StratifiedSampler(make_streams(proportions), batch), 1000)
    assert_floor_or_ceiling(row_counts, compute_exact_shares(proportions, batch))
    assert compute_max_drift(row_counts, compute_exact_shares(proportions, batch)) <= 4


@pytest.mark.parametrize("rare_size", [200, 100])
def test_share_below_one_row_is_sampled_in_full(rare_size):
    sampler = StratifiedSampler([Stream(10_000 - rare_size), Stream(rare_size)], 32)
    assert set(itertools.chain(*sampler)) == set(range(10_000))


def test_ten_equal_streams_give_two_each():
    assert (count_stream_rows(StratifiedSampler([Stream(100)] * 10, 20), 100) == 2).all()


def test_mixture_and_shuffle_are_uniform_across_an_epoch():
    streams = [Stream(size, proportion=1) for size in (290, 300, 310)]
    sampler = StratifiedSampler(streams, 9)
    assert (count_stream_rows(sampler, len(sampler)) == 3).all()
    relative_indices = (np.array(list(sampler)).reshape(-1, 3, 3) - [[0], [290], [590]]) / [
        [290],
        [300],
        [310],
    ]
    for ten_batches in relative_indices[:10], relative_indices[-10:]:
        assert stats.kstest(ten_batches.ravel(), "uniform").pvalue > 0.01


def make_rank_samplers(streams, batch, world_size, **options):
    return [
        StratifiedSampler(streams, batch, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def test_stream_of_one_example_repeats_and_no_example_is_skipped():
    samplers = make_rank_samplers(
        [Stream(1, proportion=1), Stream(100, proportion=1)], 8, 4, steps=25
    )
    sampled = Counter(index for sampler in samplers for batch in sampler for index in batch)
    assert sampled == {0: 100} | dict.fromkeys(range(1, 101), 1)


@given(
    weights,
    st.integers(1, 100),
    st.integers(1, 9),
    st.none() | st.integers(1, 50),
    st.integers(0, 2**59),
)
def test_ranks_share_one_batch_and_each_is_stratified(
    proportions, batch, world_size, block_size, cycle
):
    streams, first_step = make_streams(proportions, size=37), cycle * world_size
    samplers = make_rank_samplers(streams, batch, world_size, shuffle_block_size=block_size)
    global_batches = sample_batches(
        StratifiedSampler(streams, batch, shuffle_block_size=block_size), 20, first_step
    )
    parts = [sample_batches(sampler, 20, first_step) for sampler in samplers]
    for expected, *local in zip(global_batches, *parts, strict=True):
        assert sorted(np.concatenate(local)) == sorted(expected)
        assert max(map(len, local)) - min(map(len, local)) <= 1
    totals = np.cumsum([list(map(len, local)) for local in parts], axis=1)
    assert np.ptp(totals, axis=0).max() <= 1
    for sampler in samplers:
        assert_floor_or_ceiling(
            count_stream_rows(sampler, 20),
            compute_exact_shares(proportions, Fraction(batch, world_size)),
        )


@pytest.mark.parametrize(
    ("proportions", "batch", "world_size"),
    [([1, 7], 8, 4), ([1, 15], 8, 2), ([1, 31], 8, 4), ([3, 3, 4], 10, 4), ([1, 1, 22], 6, 4)],
)
def test_remainders_rotate_among_the_ranks(proportions, batch, world_size):
    shares = compute_exact_shares(proportions, Fraction(batch, world_size))
    for sampler in make_rank_samplers(make_streams(proportions), batch, world_size):
        assert compute_max_drift(count_stream_rows(sampler, 2000), shares) < 6


@given(st.integers(1, 300), st.integers(1, 50), st.none() | st.integers(1, 400), st.integers())
def test_every_example_occurs_once_before_any_repeats(size, batch, block_size, seed):
    streams = [Stream(size, repeat=0.5), Stream(7, choose=size)]
    sampler = StratifiedSampler(streams, batch, shuffle_block_size=block_size, seed=seed)
    sampled = np.concatenate(sample_batches(sampler, 10 * size // batch + 9))
    for permutation in sampled[sampled < size][: 3 * size].reshape(3, size):
        assert sorted(permutation) == list(range(size))


def test_repeat_and_choose_set_the_epoch():
    sampler = StratifiedSampler(
        [Stream(6, repeat=2), Stream(24, repeat=0.5), Stream(9, choose=0)], 4
    )
    assert len(sampler) == 6
    sampled = Counter(itertools.chain(*sampler, *sampler))
    assert sampled == dict.fromkeys(range(6), 4) | dict.fromkeys(range(6, 30), 1)


def test_streams_epochs_and_seeds_have_distinct_orders():
    orders = [
        tuple(half % 50)
        for seed in (0, 1, 2**64)
        for batch in sample_batches(StratifiedSampler([Stream(50)] * 2, 100, seed=seed), 2)
        for half in np.split(batch, 2)
    ]
    assert len(set(orders)) == 12


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_all_orders_of_a_small_stream_are_equally_likely(size):
    orders = StratifiedSampler(size, size * 30_000).batch(0).view(-1, size).tolist()
    order_counts = Counter(map(tuple, orders))
    assert len(order_counts) == math.factorial(size)
    assert stats.chisquare(list(order_counts.values())).pvalue > 0.001


@pytest.mark.parametrize("size", [17, 100, 1000, 4097])
def test_adjacent_indices_are_independent(size):
    orders = StratifiedSampler(size, size * (10**6 // size)).batch(0).view(-1, size)
    for lag in (1, 2, 16):
        gaps = (orders[:, lag:] - orders[:, :-lag]) % size
        assert stats.chisquare(gaps.ravel().bincount()[1:]).pvalue > 0.001


@pytest.mark.parametrize("size", [10**6, 10**12, 2**62])
def test_shuffle_spans_a_huge_stream_at_both_ends_of_an_epoch(size):
    sampler = StratifiedSampler(size, 4000)
    for step in (0, len(sampler) - 2):
        batch = sampler.batch(step)
        assert len(batch.unique()) == 4000
        assert stats.kstest(batch.double() / size, "uniform").pvalue > 0.001


def test_blocks_are_contiguous_shuffled_and_shift_each_epoch():
    edges = set()
    for order in sample_batches(StratifiedSampler(5000, 5000, shuffle_block_size=100), 5):
        blocks, start = [], 0
        # A block is a run that fills a contiguous range, and is too long to do so by chance.
        for end in range(1, 5001):
            run = order[start:end]
            is_at_boundary = run.min() == 0 or run.max() == 4999
            is_last = end == 5000 or abs(order[end] - run.mean()) > len(run) / 2
            if np.ptp(run) == len(run) - 1 and (len(run) == 100 or (is_at_boundary and is_last)):
                blocks.append(run)
                start = end
        assert start == 5000
        assert abs(stats.spearmanr([b.min() for b in blocks], range(len(blocks)))[0]) < 0.5
        assert 0.45 < (np.diff(order) > 0).mean() < 0.55
        edges.add(max(run.min() for run in blocks) % 100)
    assert len(edges) == 5


@given(weights, st.integers(1, 20))
def test_per_stream_batches_have_one_stream_and_follow_the_weights(proportions, batch):
    sampler = StratifiedSampler(make_streams(proportions, size=4000), batch, method="per_stream")
    row_counts = count_stream_rows(sampler, 200)
    assert (row_counts.max(1) == batch).all()
    assert compute_max_drift(row_counts / batch, compute_exact_shares(proportions, 1)) <= 4
    assert len(np.unique(sample_batches(sampler, 200))) == 200 * batch


def test_restored_run_equals_an_uninterrupted_one():
    uninterrupted, interrupted, restored = (
        StratifiedSampler([Stream(6, repeat=2), Stream(24, repeat=0.5)], 4) for _ in range(3)
    )
    before = [*interrupted, *itertools.islice(interrupted, 3)]
    restored.load_state_dict(interrupted.state_dict())
    assert [*before, *restored, *restored] == [*uninterrupted, *uninterrupted, *uninterrupted]
    assert list(pickle.loads(pickle.dumps(restored))) == list(uninterrupted)


def test_a_run_resumes_late_on_another_number_of_ranks():
    streams = [Stream(10**12), Stream(10**11, repeat=3)]
    state = make_rank_samplers(streams, 64, 8)[5].state_dict() | {"step": 10**15}
    resumed = []
    for sampler in make_rank_samplers(streams, 64, 3):
        sampler.load_state_dict(state)
        resumed += next(iter(sampler))
    assert sorted(resumed) == sorted(StratifiedSampler(streams, 64).batch(10**15).tolist())


def make_two_rank_samplers():
    return [
        *make_rank_samplers(24, 3, 2),
        *(PoissonSampler(24, 3, seed=0, rank=r, world_size=2) for r in (0, 1)),
    ]


def resume_samplers(path):
    samplers = make_two_rank_samplers()
    for sampler, state in zip(samplers, torch.load(path, weights_only=True), strict=True):
        sampler.load_state_dict(state)
    return [[*sampler, *sampler] for sampler in samplers]


def test_ranks_resume_in_a_new_process(tmp_path):
    samplers = make_two_rank_samplers()
    before = [[*sampler, *itertools.islice(sampler, 2)] for sampler in samplers]
    torch.save([sampler.state_dict() for sampler in samplers], tmp_path / "states")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        after = pool.apply(resume_samplers, (tmp_path / "states",))
    for head, tail, uninterrupted in zip(before, after, make_two_rank_samplers(), strict=True):
        assert head + tail == [*uninterrupted, *uninterrupted, *uninterrupted]


@pytest.mark.parametrize("noise", [{"epsilon": 1}, {"noise_multiplier": 1}])
def test_trainer_rejects_stratified_sampler(noise):
    model = torch.nn.Linear(2, 1)
    loader = torchlot.DataLoader(TensorDataset(torch.ones(8, 2)), StratifiedSampler(8, 4))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(PrivacyError, match=r"StratifiedSampler.*accounted.*PoissonSampler"):
        torchlot.DPTrainer(
            model, optimizer, output_loss, loader, max_grad_norm=1, delta=1e-5, **noise
        )


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ([{"proportion": 1}, {"repeat": 2}], "'a' and stream 'b'.*all streams or to none"),
        ([{}, {"repeat": 2, "choose": 5}], "'b' sets more than one.*keep one"),
        ([{}, {"size": 0, "choose": 4}], "'b' has size 0.*choose=0"),
        ([{}, {"repeat": -1}], "'b' has repeat=-1.*non-negative"),
        ([{}, {"repeat": "2"}], "'b' has repeat='2': use a number"),
        ([{}, {"repeat": 1e300}], "'b' has .* lower its repeat"),
        ([{"proportion": math.nan}], "'a' has proportion=nan.*finite"),
        ([{"proportion": 0}], "sum to 0"),
        ([{}, {"name": "a"}], "'a' is named twice.*unique name"),
        ([{"name": "\udcff"}], "valid UTF-8"),
        ([{"name": 3}], "name is 3: use a string"),
        ([{"size": 2**62}, {"size": 2**62}], "'b' .* exceeds the limit.*smaller"),
        ([{"size": 2**63}], "size of stream 'a'.*at most"),
    ],
)
def test_invalid_streams_are_rejected(streams, message):
    settings = [
        {"size": 9, "name": name} | options for name, options in zip("ab", streams, strict=False)
    ]
    with pytest.raises(ValueError, match=message):
        StratifiedSampler([Stream(**each) for each in settings], 4)


@pytest.mark.parametrize(
    "change",
    [
        {"batch_size": 0},
        {"batch_size": 2**31},
        {"method": "random"},
        {"method": "\udcff"},
        {"shuffle_block_size": 0},
        {"seed": None},
    ],
)
def test_invalid_arguments_are_rejected(change):
    ((name, value),) = change.items()
    with pytest.raises(ValueError, match=re.escape(f"{name} is {value!r}: use")):
        StratifiedSampler(**{"streams": 100, "batch_size": 10} | change)


A, B = Stream(50, name="a"), Stream(50, name="b")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (StratifiedSampler([A, Stream(51)], 4), "'b' had size 51.*same streams"),
        (StratifiedSampler([B, A], 4), "'a' had name 'b'.*same order"),
        (StratifiedSampler([A], 4), "lacks stream 'b'"),
        (StratifiedSampler([A, B, Stream(1)], 4), "lacks its stream 2"),
        (StratifiedSampler([A, Stream(50, repeat=3)], 4), "'a' had share 0.25"),
        (StratifiedSampler([A, B], 5), "batch_size=5.*batch_size=4"),
        (StratifiedSampler([A, B], 4, seed=1), "seed=1.*seed=0"),
        (PoissonSampler([A, B], 4), "not from a StratifiedSampler"),
    ],
)
def test_state_from_another_mixture_is_rejected(other, message):
    with pytest.raises(ValueError, match=message):
        StratifiedSampler([A, B], 4).load_state_dict(other.state_dict())
