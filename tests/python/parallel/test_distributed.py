"""Several ranks compute the update of a single process."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import torchlot
from deployed import assert_all_distinct
from ranks import assert_identical, make_adam_trainer, run_on_ranks, take_steps
from reference import (
    Lambda,
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    compute_reference_sum,
    make_classification_dataset,
    make_trainer,
    measure_update,
    output_loss,
)
from torchlot import GaussianNoise, PoissonSampler
from torchlot.parallel import UPDATE_MODES
from torchlot.parallel.buckets import BucketLayout, GradientReducer
from torchlot.parallel.communicator import Communicator
from torchlot.parallel.network import NetworkProfile, measure_network
from torchlot.parallel.optimizer_shard import ELEMENTWISE_OPTIMIZERS


def make_default_trainer(update, device="cpu"):
    return make_adam_trainer(update=update, device=device)


def make_microbatch_trainer(update, device="cpu"):
    return make_adam_trainer(update=update, device=device, microbatch_size=3, block_bytes=None)


def make_tiny_dataset_trainer(update, device="cpu"):
    torch.manual_seed(0)
    return make_adam_trainer(
        update=update, device=device, dataset=make_classification_dataset(2), batch_size=0.7
    )


def make_rare_parameter_trainer(update, device="cpu"):
    def forward(model, x):
        rare = x[:, :1] > 1
        return model.common(x) + model.rare(x) * rare if rare.any() else model.common(x)

    torch.manual_seed(0)
    model = Lambda(forward, rare=nn.Linear(4, 3), common=nn.Linear(4, 3), unused=torch.tensor(1.0))
    return make_trainer(model.to(device), batch_size=6, seed=5, update=update, block_bytes=16)


def make_mixed_dtype_trainer(update, device="cpu"):
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.head(m.conv(x).flatten(1).double()),
        conv=nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        head=nn.Linear(12, 2).double(),
    ).to(device)
    data = TensorDataset(torch.randn(32, 2, 3, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    return make_trainer(
        model, data, output_loss, optimizer=optimizer, seed=5, update=update, block_bytes=64
    )


def make_slow_path_trainer(update, device="cpu"):
    torch.manual_seed(0)
    model = Lambda(lambda m, x: torch.cdist(x, m.centers), centers=torch.randn(3, 4))
    return make_trainer(model.to(device), batch_size=6, seed=5, update=update, block_bytes=16)


TRAINER_FACTORIES = [
    make_default_trainer,
    make_microbatch_trainer,
    make_tiny_dataset_trainer,
    make_rare_parameter_trainer,
    make_mixed_dtype_trainer,
    make_slow_path_trainer,
]


def train_and_get_state(trainer):
    take_steps(trainer, 5)
    state = trainer.state_dict()
    return clone_weights(trainer.model), state["optimizer"]["state"], state["ledger"]


def train_all_configurations(rank, device="cpu"):
    return [
        train_and_get_state(create_trainer(update, device))
        for create_trainer in TRAINER_FACTORIES
        for update in UPDATE_MODES
    ]


def assert_matches_single_process(results, device="cpu"):
    expected = [
        item
        for create_trainer in TRAINER_FACTORIES
        for item in [train_and_get_state(create_trainer(UPDATE_MODES[0], device))] * 2
    ]
    for (weights, state, ledger), *by_rank in zip(expected, *results, strict=True):
        assert_identical([item[0] for item in by_rank])
        assert all(item[2] == by_rank[0][2] for item in by_rank)
        actual_weights, actual_state, actual_ledger = by_rank[-1]
        assert_close(actual_weights, weights)
        torch.testing.assert_close(actual_state, state)
        assert [run | {"run": ""} for run in actual_ledger] == [run | {"run": ""} for run in ledger]


@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_ranks_compute_the_single_process_update(world_size):
    assert_matches_single_process(run_on_ranks(world_size, train_all_configurations))


def train_with_nccl_collectives(rank):
    with mock.patch.object(Communicator, "_uses_all_to_all", return_value=False):
        return train_all_configurations(rank)


def test_nccl_collectives_compute_the_single_process_update():
    assert_matches_single_process(run_on_ranks(3, train_with_nccl_collectives))


def train_on_a_gpu(rank):
    torch.backends.cudnn.allow_tf32 = False
    with mock.patch("torchlot.parallel.factory._is_distributed", return_value=True):
        return train_all_configurations(rank, "cuda"), measure_noise(rank, "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(("backend", "world_size"), [("gloo", 2), ("nccl", 1)])
def test_ranks_on_a_gpu(backend, world_size, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # A fork cannot use CUDA if any import has queried it.
    results = run_on_ranks(world_size, train_on_a_gpu, backend=backend, start="spawn")
    trained, noised = zip(*results, strict=True)
    assert_matches_single_process(trained, "cuda")
    assert_independent_noise(noised)


def step_on_the_full_dataset(rank):
    data = make_classification_dataset(7)
    torch.manual_seed(rank)
    model = nn.Linear(4, 3)
    model.register_buffer("mask_buffer", torch.rand(3) < 0.5)
    model.register_buffer("empty", torch.ones(0, 2))
    model.register_buffer("expanded", torch.ones(1).expand(3))
    expected = compute_reference_sum(model, classification_loss, data.tensors, 1.0)
    expected = [old - grad / 7 for old, grad in zip(clone_weights(model), expected, strict=True)]
    mask_buffer = model.mask_buffer.clone()
    trainer = make_trainer(model, data, sampler=PoissonSampler(7, 7), noise_multiplier=0)
    batch = next(iter(torchlot.DataLoader(range(7), PoissonSampler(7, 7))))
    trainer.step()
    sampler = PoissonSampler(100, 10)
    return {
        "weights": [*clone_weights(model), model.mask_buffer],
        "expected": [*expected, mask_buffer],
        "sampled": batch.data[batch.mask].tolist(),
        "epochs": [list(sampler), list(sampler)],
    }


def test_each_example_counts_once_and_ranks_start_from_rank_0_weights():
    results = run_on_ranks(3, step_on_the_full_dataset)
    assert sorted(index for item in results for index in item["sampled"]) == list(range(7))
    assert_identical([item["weights"] for item in results])
    assert_close(results[2]["weights"], [t.double() for t in results[0]["expected"]])
    assert all(item["epochs"][0] != item["epochs"][1] for item in results)


def measure_noise(rank, device="cpu"):
    """For each strategy, seeded and not: two updates of pure noise, and the sample count."""
    results = []
    for update, seed in itertools.product(UPDATE_MODES, (None, 3)):
        model = Lambda(
            lambda m, x: 0 * m.layer(x.double()), layer=nn.Linear(4, 2400).double().to(device)
        )
        trainer = make_trainer(
            model, batch_size=20, max_grad_norm=2, seed=seed, update=update, block_bytes=1600
        )
        with mock.patch.object(
            GaussianNoise, "add_", autospec=True, side_effect=GaussianNoise.add_
        ) as add:
            steps = [torch.cat([t.flatten() for t in measure_update(trainer)]) for _ in range(2)]
        sample_count = None if seed else sum(call.args[1][0].numel() for call in add.call_args_list)
        results.append((torch.cat(steps).cpu(), sample_count))
    return results


def assert_independent_noise(results):
    for by_rank in zip(*results, strict=True):
        assert_identical([[noise] for noise, _ in by_rank])
        noise, sample_count = by_rank[0]
        assert noise.std().item() == pytest.approx(2 / 20, rel=0.03)
        assert noise.mean().abs() < 0.004
        # Reused noise would repeat a window of values, up to the rounding of the weights.
        assert_all_distinct([noise.round(decimals=9)])
        assert sample_count in (None, len(noise) // len(results))


@pytest.mark.parametrize("world_size", [2, 5])
def test_every_element_gets_one_independent_noise_sample(world_size):
    assert_independent_noise(run_on_ranks(world_size, measure_noise))


class CenteredSGD(torch.optim.SGD):
    """Needs complete gradients."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad -= param.grad.mean()
        super().step()


def make_hooked_optimizer(params, lr):
    params = list(params)
    optimizer = torch.optim.SGD(params, lr, momentum=0.9)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(params, 0.1) and None)
    return optimizer


SHARDABLE = [
    functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    functools.partial(torch.optim.Adam, amsgrad=True, foreach=True),
    *ELEMENTWISE_OPTIMIZERS[1:],
]
UNSHARDABLE = [CenteredSGD, make_hooked_optimizer, torch.optim.Adafactor]


def train_optimizers(rank):
    results = []
    for optimizer in SHARDABLE + UNSHARDABLE:
        trainer = make_adam_trainer(optimizer=optimizer, update="sharded")
        weights, state, _ = train_and_get_state(trainer)
        local_state = [
            v
            for parameter_state in trainer.optimizer.state.values()
            for v in parameter_state.values()
            if v.dim()
        ]
        results.append((weights, state, sum(map(torch.numel, local_state))))
    return results, trainer.explain()


def test_each_optimizer_is_sharded_or_replicated():
    (first, explanation), (second, _) = run_on_ranks(2, train_optimizers)
    single_process, _ = train_optimizers(0)
    for optimizer, full, *shards in zip(
        SHARDABLE + UNSHARDABLE, single_process, first, second, strict=True
    ):
        assert_identical([weights for weights, _, _ in shards])
        assert_close(shards[0][0], full[0])
        torch.testing.assert_close(shards[1][1], full[1])
        local_state = [count for _, _, count in shards]
        if optimizer in SHARDABLE:
            assert sum(local_state) == full[2]
            assert max(local_state) <= 0.55 * full[2]
        else:
            assert local_state == [full[2]] * 2
    assert "2 ranks" in explanation
    assert "cannot be sharded" in explanation


def train_through_changes(rank, update):
    trainer = make_adam_trainer(update=update, scheduler=None)
    for frozen in (trainer.model[0], trainer.model[3]):
        frozen.requires_grad_(False)
        take_steps(trainer, 2)
        frozen.requires_grad_(True)
    with trainer.optimizer.register_step_post_hook(lambda *_: None):
        trainer.step()
    trainer.step()
    trainer.optimizer = torch.optim.RMSprop(trainer.model.parameters())
    return train_and_get_state(trainer)[:2]


@pytest.mark.parametrize("update", UPDATE_MODES)
def test_the_trained_parameters_and_the_optimizer_can_change(update):
    for actual in run_on_ranks(3, train_through_changes, update):
        torch.testing.assert_close(actual, train_through_changes(0, update))


def train_in_bfloat16(rank):
    data = TensorDataset(torch.randn(64, 4).bfloat16())
    results = []
    for update in UPDATE_MODES:
        torch.manual_seed(0)
        model = nn.Linear(4, 9).bfloat16()
        trainer = make_trainer(model, data, output_loss, seed=1, update=update, block_bytes=16)
        results.append(measure_update(trainer))
    return results


def test_half_precision_updates_are_equal_on_all_ranks():
    updates = [*itertools.chain(*run_on_ranks(2, train_in_bfloat16))]
    assert_identical(updates)
    assert_close(updates[0], train_in_bfloat16(0)[0], 0.01)


def trace_step(rank):
    trainer = take_steps(make_adam_trainer(microbatch_size=2), 1)
    old_gradients = [(param.grad, param.grad.clone()) for param in trainer.model.parameters()]
    events = []

    def log_calls(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: events.append(name) or original(*args))

    with log_calls(GradientReducer, "add_gradient"), log_calls(Communicator, "start_reduce"):
        trainer.step()
    assert are_tensors_equal(*zip(*old_gradients, strict=True))
    return events, trainer._strategy.layout.bucket_count


def test_buckets_are_sent_early_and_once_and_old_gradients_are_unchanged():
    for events, bucket_count in run_on_ranks(2, trace_step):
        assert events[:2] == ["add_gradient", "start_reduce"]
        assert (events.count("add_gradient"), events.count("start_reduce")) == (4, bucket_count)


def fit_with_a_callback_on_one_rank(rank):
    def callback(trainer):
        if trainer.steps_taken == 3:
            trainer.stop()

    trainer = make_adam_trainer(seed=None, block_bytes=None, epochs=2)
    with mock.patch("torchlot.training.progress.tqdm", **{"return_value.n": 0}) as bar:
        trainer.fit(callback if rank == 1 else None)
    dist.barrier()
    return (
        trainer.steps_taken,
        bar.call_args.kwargs["disable"],
        trainer._strategy.network_profile,
        trainer.epsilon(),
    )


def test_fit_stops_on_every_rank_and_shows_one_bar():
    steps, is_bar_disabled, profiles, epsilons = zip(
        *run_on_ranks(2, fit_with_a_callback_on_one_rank), strict=True
    )
    assert (steps, is_bar_disabled) == ((3, 3), (False, True))
    assert profiles[0] == profiles[1]
    assert set(epsilons) == {take_steps(make_adam_trainer(), 3).epsilon()}


@given(
    st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=1, max_size=5),
    st.integers(1, 200),
    st.integers(1, 6),
)
def test_every_element_has_one_owner(shapes, block_bytes, world_size):
    params = [torch.randn(shape) for shape in shapes]
    layouts = [BucketLayout(params, block_bytes, rank, world_size) for rank in range(world_size)]
    full = torch.stack([layout.select_local_shard(params) for layout in layouts], 1)
    assert are_tensors_equal(layouts[0].split_full_buffer(full), params)
    assert layouts[0].block_bytes <= max(block_bytes, 16)


@pytest.mark.parametrize(
    "profile", [NetworkProfile(1e-5, 1e11), NetworkProfile(3e-4, 1e9), NetworkProfile(1e-2, 1e8)]
)
@pytest.mark.parametrize("world_size", [2, 256])
def test_the_block_size_is_optimal_for_the_network(profile, world_size, monkeypatch):
    monkeypatch.setattr(
        "torchlot.parallel.network._time_round_trip",
        lambda _, __, size: profile.latency + size / profile.bandwidth,
    )
    total = 5 * 10**8
    measured = measure_network(None, None, total)
    assert measured == pytest.approx(profile)

    def compute_cost(block):
        return (
            profile.latency * total / (block * world_size) + block * world_size / profile.bandwidth
        )

    assert compute_cost(measured.get_block_bytes(total, world_size)) <= min(
        compute_cost(1.3**k) for k in range(80)
    )
