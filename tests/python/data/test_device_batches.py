"""The GPU data path. On the CPU, it runs with mock streams."""

import contextlib
import dataclasses
import gc
import os
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import torchlot
from torchlot._core import RngManager
from torchlot.data import device_batches
from torchlot.data.device_batches import DevicePrefetcher
from torchlot.data.loader import choose_padding_multiple

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


class MockStream:
    """Appends each call to a log that the streams share."""

    def __init__(self, name, log):
        self.name, self._log = name, log

    def record_event(self):
        self._log.append(f"record event on {self.name}")
        return f"{self.name}'s event"

    def wait_event(self, event):
        self._log.append(f"{self.name} waits for {event}")

    @contextlib.contextmanager
    def make_current(self):
        self._log.append(f"enter {self.name}")
        yield
        self._log.append(f"exit {self.name}")


@pytest.fixture
def stream_log(monkeypatch):
    log = []
    monkeypatch.setattr(device_batches, "_get_copy_stream", lambda _: MockStream("copy", log))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: MockStream("compute", log))
    monkeypatch.setattr(torch.cuda, "stream", MockStream.make_current)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, stream: log.append(f"used on {stream.name}")
    )
    return log


@pytest.fixture(params=[CPU, pytest.param(CUDA, marks=pytest.mark.cuda)], ids=str)
def target(request):
    if request.param == CPU:
        request.getfixturevalue("stream_log")
    return request.param


@pytest.fixture
def always_prefetch(monkeypatch):
    monkeypatch.setattr(device_batches, "MIN_PREFETCH_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def size_class(request):
    if request.param == "large":
        request.getfixturevalue("always_prefetch")


def create_dataset(row_count=60, width=5):
    return TensorDataset(
        torch.randint(255, (row_count, 3), dtype=torch.uint8),
        torch.randn(row_count, 2, width, dtype=torch.float64),
        torch.arange(row_count),
    )


def create_host_prefetcher(dataset, batch_size=8, microbatch_size=None, **options):
    sampler = torchlot.PoissonSampler(len(dataset), batch_size, seed=1)
    loader = torchlot.DataLoader(dataset, sampler, **options)
    rng_manager = RngManager(CPU, is_secret=False, rank=None)
    return loader.create_prefetcher(microbatch_size, rng_manager, CPU)


def create_device_prefetcher(dataset, device, **options):
    return DevicePrefetcher(create_host_prefetcher(dataset, **options)._source, device)


def run_step(prefetcher):
    batch = prefetcher.get_next_batch()
    prefetcher.upload_next_batch()
    return batch


def assert_matches_dataset(batch, dataset):
    real_rows = [
        [field[mask.to(field.device)].cpu() for field in data]
        for data, mask, _ in batch.microbatches
    ]
    actual = [torch.cat(parts) for parts in zip(*real_rows, strict=True)]
    expected = torch.utils.data.default_collate([dataset[i] for i in batch.indices.tolist()])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("size_class")
@pytest.mark.parametrize(("batch_size", "microbatch_size"), [(8, None), (8, 3), (0.5, None)])
def test_batches_equal_those_of_the_host_path(target, batch_size, microbatch_size):
    dataset = ConcatDataset([create_dataset(), Subset(create_dataset(), torch.randperm(60)[:20])])
    options = {"batch_size": batch_size, "microbatch_size": microbatch_size}
    host = create_host_prefetcher(dataset, **options)
    prefetcher = create_device_prefetcher(dataset, target, **options)
    # All batches stay alive, so that a reused buffer would show.
    for actual in [run_step(prefetcher) for _ in range(12)]:
        torch.testing.assert_close(actual, run_step(host), rtol=0, atol=0, check_device=False)
        for data, mask, _ in actual.microbatches:
            assert type(data) is list
            assert {tensor.device for tensor in (*data, mask)} == {target}
            assert all(tensor.is_contiguous() and tensor.data_ptr() % 64 == 0 for tensor in data)


def test_several_threads_gather_a_large_batch(target, set_threads):
    set_threads(3)
    dataset = create_dataset(30, width=2**16)
    prefetcher = create_device_prefetcher(dataset, target, batch_size=15)
    for _ in range(3):
        assert_matches_dataset(run_step(prefetcher), dataset)
    assert prefetcher._batches._uploaded is not None


@pytest.mark.usefixtures("always_prefetch")
def test_the_compute_stream_waits_for_the_upload_only_at_its_step(stream_log):
    prefetcher = create_device_prefetcher(create_dataset(), CPU)
    run_step(prefetcher)
    assert stream_log == ["enter copy", "exit copy", "record event on copy"]
    prefetcher.get_next_batch()
    assert stream_log[3:] == ["compute waits for copy's event", "used on compute"]


def test_a_small_batch_uses_no_side_stream(stream_log):
    prefetcher = create_device_prefetcher(create_dataset(), CPU)
    for _ in range(3):
        run_step(prefetcher)
    assert stream_log == []


@pytest.mark.usefixtures("always_prefetch")
@pytest.mark.parametrize(
    "modify",
    [
        lambda features, _: features.add_(1),
        lambda features, _: features[:, 0].zero_(),
        lambda features, _: setattr(features, "data", features + 1),
        lambda _, indices: indices.copy_(indices.flip(0)),
    ],
    ids=["in place", "through a view", "new storage", "subset indices"],
)
def test_a_change_between_steps_is_visible_in_the_next_batch(target, modify):
    source, indices = create_dataset(), torch.arange(60)
    dataset = ConcatDataset([create_dataset(1), Subset(source, indices)])
    prefetcher = create_device_prefetcher(dataset, target)
    for _ in range(3):
        assert_matches_dataset(run_step(prefetcher), dataset)
        modify(source.tensors[1], indices)


@pytest.mark.usefixtures("always_prefetch")
def test_tensors_without_a_version_counter_are_not_prefetched(stream_log):
    with torch.inference_mode():
        dataset = create_dataset()
    prefetcher = create_device_prefetcher(dataset, CPU)
    for _ in range(3):
        assert_matches_dataset(run_step(prefetcher), dataset)
        with torch.inference_mode():
            dataset.tensors[1].add_(1)
    assert stream_log == []


@pytest.mark.usefixtures("always_prefetch")
def test_a_layout_change_raises_at_the_next_step(target):
    features = torch.randn(60, 60)
    prefetcher = create_device_prefetcher(TensorDataset(features), target)
    run_step(prefetcher)
    features.data = features.t()
    with pytest.raises(ValueError, match="dtype, device, shape or strides"):
        prefetcher.get_next_batch()


@pytest.mark.usefixtures("always_prefetch")
@pytest.mark.parametrize("position", [0, 5])
def test_moving_the_sampler_discards_the_prefetched_batch(target, position):
    dataset = create_dataset()
    prefetcher = create_device_prefetcher(dataset, target)
    sampler = prefetcher._source.sampler
    run_step(prefetcher)
    assert sampler.position == 1
    sampler.seek(position)
    batch = run_step(prefetcher)
    assert torch.equal(batch.indices, sampler.batch(position))
    assert_matches_dataset(batch, dataset)


@pytest.mark.usefixtures("always_prefetch")
def test_an_invalid_index_raises_at_the_step_that_samples_it(target):
    indices = torch.arange(60)
    prefetcher = create_device_prefetcher(Subset(create_dataset(), indices), target)
    sampler = prefetcher._source.sampler
    indices[min(set(sampler.batch(1).tolist()) - set(sampler.batch(0).tolist()))] = 1000
    run_step(prefetcher)
    with pytest.raises(IndexError, match="out of range"):
        prefetcher.get_next_batch()


@pytest.mark.usefixtures("always_prefetch")
def test_a_failed_upload_is_repeated_by_the_next_step(stream_log, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(device_batches, "AsyncUpload", raise_out_of_memory)
    dataset = create_dataset()
    prefetcher = create_device_prefetcher(dataset, CPU)
    for step in range(3):
        batch = run_step(prefetcher)
        assert torch.equal(batch.indices, prefetcher._source.sampler.batch(step))
        assert_matches_dataset(batch, dataset)


@pytest.mark.usefixtures("always_prefetch")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_use_its_parents_prefetched_batch(stream_log):
    dataset = TensorDataset(torch.arange(1000))
    source = create_host_prefetcher(dataset)._source
    sampler = torchlot.PoissonSampler(1000, 100)
    prefetcher = DevicePrefetcher(dataclasses.replace(source, sampler=sampler), CPU)
    run_step(prefetcher)
    parent_indices = sampler.batch(1)
    if (process_id := os.fork()) == 0:
        is_rekeyed = False
        try:
            indices = run_step(prefetcher).indices
            is_rekeyed = indices.equal(sampler.batch(1)) and not indices.equal(parent_indices)
        finally:
            os._exit(0 if is_rekeyed else 1)
    assert os.waitpid(process_id, 0)[1] == 0
    assert torch.equal(run_step(prefetcher).indices, parent_indices)


@pytest.mark.usefixtures("always_prefetch")
def test_user_code_runs_only_at_its_own_step_and_on_the_calling_thread(stream_log):
    calls = []

    def collate(records):
        calls.append(threading.current_thread())
        return torch.utils.data.default_collate(records)

    prefetcher = create_device_prefetcher(create_dataset(), CPU, collate_fn=collate)
    for step in range(3):
        run_step(prefetcher)
        assert calls == [threading.current_thread()] * (step + 1)


@pytest.mark.usefixtures("always_prefetch")
@pytest.mark.parametrize("reason", ["strided", "too large"])
def test_other_batches_stay_in_host_memory(target, monkeypatch, reason):
    features = torch.randn(4, 60).t() if reason == "strided" else torch.randn(60, 40)
    monkeypatch.setattr(device_batches, "MAX_STAGED_BYTES", 1000)
    prefetcher = create_device_prefetcher(TensorDataset(features), target)
    batch = run_step(prefetcher)
    assert_matches_dataset(batch, TensorDataset(features))
    ((data, mask, _),) = batch.microbatches
    assert data[0].is_cpu
    assert data[0].untyped_storage().data_ptr() != mask.untyped_storage().data_ptr()


def test_a_write_to_one_field_does_not_invalidate_another_for_autograd(target):
    prefetcher = create_device_prefetcher(create_dataset(), target)
    _, features, labels = run_step(prefetcher).microbatches[0].data
    weight = torch.ones((), device=target, requires_grad=True)
    loss = (weight * features).sum()
    labels.add_(1)
    loss.backward()
    torch.testing.assert_close(weight.grad, features.sum().float())


@pytest.mark.usefixtures("always_prefetch")
def test_a_gather_in_progress_outlives_its_dataset(stream_log):
    dataset = create_dataset(30, width=2**16)
    prefetcher = create_device_prefetcher(dataset, CPU, batch_size=15)
    prefetcher.get_next_batch()
    dataset.tensors[1].data = torch.zeros_like(dataset.tensors[1])
    gc.collect()
    prefetcher.upload_next_batch()
    assert_matches_dataset(run_step(prefetcher), dataset)


def train_model(device, **loader_options):
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(64, 6), torch.randint(3, (64,)))
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3)).to(device)
    sampler = torchlot.PoissonSampler(64, 8, seed=1)
    trainer = torchlot.DPTrainer(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        lambda model, data: nn.functional.cross_entropy(model(data[0]), data[1], reduction="none"),
        torchlot.DataLoader(dataset, sampler, **loader_options),
        max_grad_norm=1.0,
        noise_multiplier=1.0,
        delta=1e-5,
        microbatch_size=6,
        seed=2,
    )
    trainer.fit(progress=False)
    return model.state_dict()


@pytest.mark.usefixtures("always_prefetch")
def test_training_equals_that_with_the_host_path(target, monkeypatch):
    expected = train_model(target, collate_fn=lambda rows: torch.utils.data.default_collate(rows))
    create_prefetcher, get_buffer = (
        torchlot.DataLoader.create_prefetcher,
        device_batches.AsyncUpload.get_buffer,
    )
    used_uploads = []
    monkeypatch.setattr(
        torchlot.DataLoader,
        "create_prefetcher",
        lambda *args: DevicePrefetcher(create_prefetcher(*args)._source, target),
    )
    monkeypatch.setattr(
        device_batches.AsyncUpload,
        "get_buffer",
        lambda upload: used_uploads.append(upload) or get_buffer(upload),
    )
    torch.testing.assert_close(train_model(target), expected, rtol=0, atol=0)
    assert len(used_uploads) == 7


@pytest.mark.cuda
def test_uploads_do_not_overwrite_a_batch_that_queued_kernels_read():
    dataset = TensorDataset(torch.arange(256.0).unsqueeze(1).repeat(1, 2**15))
    prefetcher = create_device_prefetcher(dataset, CUDA, batch_size=32, padding_multiple=64)
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(12):
            indices, ((data, _, _),) = prefetcher.get_next_batch()
            torch.cuda._sleep(20_000_000)  # lets the host run several steps ahead
            results.append((indices, data[0].mean(1)))
            del data
            prefetcher.upload_next_batch()
    torch.cuda.synchronize()
    for indices, means in results:
        torch.testing.assert_close(means[: len(indices)].cpu(), indices.float())


@pytest.mark.cuda
@pytest.mark.usefixtures("size_class")
def test_loading_does_not_synchronize():
    prefetcher = create_device_prefetcher(create_dataset(), CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = [run_step(prefetcher) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(batch.microbatches[0].mask.is_cuda for batch in batches)


@pytest.mark.cuda
def test_batches_follow_a_model_that_moves_between_devices():
    model, devices = nn.Linear(2, 1), []
    loader = torchlot.DataLoader(TensorDataset(torch.randn(64, 2)), torchlot.PoissonSampler(64, 8))

    def compute_losses(model, data):
        devices.append(data[0].device)
        return model(data[0]).sum(1)

    engine = torchlot.PrivacyEngine(
        model, compute_losses, loader, max_grad_norm=1.0, noise_multiplier=1.0, delta=1e-5
    )
    for device in (CPU, CUDA, CPU):
        model.to(device)
        devices.clear()
        engine.compute_private_gradients()
        assert set(devices) == {device}


@pytest.mark.parametrize("batch_size", [2, 8, 16, 24, 25, 32, 75, 100, 256, 1000, 4096, 65_536])
def test_gpu_padding_is_under_two_percent_with_few_shapes(batch_size):
    multiple = choose_padding_multiple(batch_size, CUDA)
    sizes = torch.poisson(torch.full((1000,), float(batch_size))).long()
    padded_sizes = -(-sizes // multiple) * multiple
    assert padded_sizes.sum() <= 1.021 * sizes.sum()
    assert len(padded_sizes.unique()) <= 32


@pytest.mark.parametrize("microbatch_size", [None, 1, 2])
def test_a_gpu_microbatch_has_one_row_only_if_microbatch_size_is_one(microbatch_size):
    dataset = create_dataset()
    loader = torchlot.DataLoader(dataset, torchlot.PoissonSampler(60, 2, seed=1))
    rng_manager = RngManager(CPU, is_secret=False, rank=None)
    source = loader.create_prefetcher(microbatch_size, rng_manager, CUDA)._source
    sizes = set()
    for step in range(50):
        indices, parts = source.sample_microbatches(step)
        assert torch.equal(torch.cat([rows[mask] for rows, mask, _ in parts]), indices)
        sizes |= {(int(mask.sum()), len(mask)) for _, mask, _ in parts}
    assert sizes >= {(0, min(microbatch_size or 2, 2)), (1, min(microbatch_size or 2, 2))}
    assert all(padded == max(real, min(microbatch_size or 2, 2)) for real, padded in sizes)
