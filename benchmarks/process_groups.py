"""Gloo process groups of single-threaded workers, which time training steps on request."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import torchlot
from steps import LEARNING_RATE, create_fixed_batch_step, load_random_batch
from torchlot.parallel import replicated
from torchlot.parallel.buckets import GradientReducer
from torchlot.parallel.coordinator import RankCoordinator
from torchlot.parallel.sharded_optimizer import ShardedOptimizer
from torchlot.parallel.single_process import SingleProcess
from workloads import (
    BATCHES_PER_DATASET,
    WORKLOADS,
    compute_losses,
    create_trainer,
    make_private_with_opacus,
)

GPT = WORKLOADS["gpt"]
COMMUNICATION, UPDATE = "communication", "update"


class RunConfig(NamedTuple):
    method: str  # a value of DPTrainer's update argument, "DDP" or "Opacus"
    rows_per_rank: int
    optimizer: str = "AdamW"
    block_bytes: int | None = None
    fixed_batch: bool = False  # a sampling rate of 1


class StepTiming(NamedTuple):
    """Seconds per step, for a batch of the expected size."""

    total: float
    communication: float
    update: float


class PhaseTimer:
    """Attributes elapsed time to the innermost active phase."""

    def __init__(self) -> None:
        self.seconds: Counter[str | None] = Counter()
        self._phase: str | None = None
        self._phase_start = time.perf_counter()

    def switch_phase(self, phase: str | None) -> str | None:
        now, previous = time.perf_counter(), self._phase
        self.seconds[previous] += now - self._phase_start
        self._phase, self._phase_start = phase, now
        return previous

    def instrument_method(self, owner: Any, name: str, phase: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            previous = self.switch_phase(phase)
            try:
                return original(*args, **kwargs)
            finally:
                self.switch_phase(previous)

        setattr(owner, name, call_timed)


class RankWorker:
    """The state of one worker process. A step function returns its mean row count per rank."""

    def __init__(self) -> None:
        self._world_size = dist.get_world_size()
        self._steps: dict[RunConfig, Callable[[], float]] = {}
        self._trainers: dict[RunConfig, torchlot.DPTrainer] = {}
        self._timer = PhaseTimer()
        for owner, name, phase in (
            (GradientReducer, "add_gradient", COMMUNICATION),
            (GradientReducer, "finish_reduction", COMMUNICATION),
            (RankCoordinator, "synchronize_ranks", COMMUNICATION),
            (replicated, "gather_buckets", COMMUNICATION),
            (replicated.Replicated, "apply_gradients", UPDATE),
            (ShardedOptimizer, "apply_gradients", UPDATE),
            (torchlot.GaussianNoise, "add_", UPDATE),
            (SingleProcess, "apply_gradients", UPDATE),
        ):
            self._timer.instrument_method(owner, name, phase)

    def time_steps(self, config: RunConfig, step_count: int) -> StepTiming:
        if config not in self._steps:
            self._steps[config] = self._create_step(config)
        dist.barrier()
        self._timer.switch_phase(None)
        self._timer.seconds.clear()
        row_count = sum(self._steps[config]() for _ in range(step_count))
        self._timer.switch_phase(None)
        seconds = self._timer.seconds
        return StepTiming(
            seconds.total() * config.rows_per_rank / row_count,
            seconds[COMMUNICATION] / step_count,
            seconds[UPDATE] / step_count,
        )

    def get_bucket_settings(self, config: RunConfig) -> tuple[Any, int, int]:
        strategy = self._trainers[config]._strategy
        return strategy.network_profile, strategy.layout.block_bytes, strategy.layout.bucket_count

    def _create_step(self, config: RunConfig) -> Callable[[], float]:
        torch.manual_seed(0)
        model = GPT.create_model()
        optimizer = getattr(torch.optim, config.optimizer)(model.parameters(), LEARNING_RATE)
        batch_count = 1 if config.fixed_batch else BATCHES_PER_DATASET
        dataset = TensorDataset(
            *GPT.create_data(batch_count * config.rows_per_rank * self._world_size)
        )
        create_step = {"DDP": self._create_ddp_step, "Opacus": self._create_opacus_step}.get(
            config.method, self._create_torchlot_step
        )
        return create_step(config, model, optimizer, dataset)

    def _create_torchlot_step(
        self, config: RunConfig, model: Any, optimizer: Any, dataset: Any
    ) -> Any:
        sampler = torchlot.PoissonSampler(len(dataset), config.rows_per_rank * self._world_size)
        trainer = self._trainers[config] = create_trainer(
            model,
            optimizer,
            compute_losses,
            dataset,
            sampler,
            update=config.method,
            block_bytes=config.block_bytes,
        )

        def run_step() -> float:
            batch_size = len(sampler.sample_global_batch(trainer.steps_taken))
            trainer.step()
            return batch_size / self._world_size

        return run_step

    def _create_ddp_step(self, config: RunConfig, model: Any, optimizer: Any, dataset: Any) -> Any:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        # The last gradient is the embedding's. From then on, backward only communicates.
        model.token_embedding.weight.register_hook(
            lambda _: self._timer.switch_phase(COMMUNICATION) and None
        )

        def run_step() -> float:
            optimizer.zero_grad()
            batch = load_random_batch(dataset, config.rows_per_rank)
            compute_losses(wrapped, batch).mean().backward()
            self._timer.switch_phase(UPDATE)
            optimizer.step()
            self._timer.switch_phase(None)
            return config.rows_per_rank

        return run_step

    def _create_opacus_step(
        self, config: RunConfig, model: Any, optimizer: Any, dataset: Any
    ) -> Any:
        model = DifferentiallyPrivateDistributedDataParallel(model)
        model, optimizer, reduce_losses = make_private_with_opacus(
            model, optimizer, dataset, config.rows_per_rank * self._world_size, "ghost"
        )
        self._timer.instrument_method(optimizer, "step", UPDATE)
        self._timer.instrument_method(optimizer, "reduce_gradients", COMMUNICATION)
        step = create_fixed_batch_step(
            dataset, config.rows_per_rank, model, optimizer, reduce_losses
        )

        def run_step() -> float:
            step()
            return config.rows_per_rank

        return run_step


class WorkerGroup:
    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes

    def call_all(self, method: str, *args: Any) -> list[Any]:
        for pipe in self._pipes:
            pipe.send((method, args))
        return [pipe.recv() for pipe in self._pipes]

    def time_steps(self, config: RunConfig, step_count: int) -> StepTiming:
        """Returns the mean over the ranks."""
        timings = self.call_all("time_steps", config, step_count)
        return StepTiming(*map(statistics.mean, zip(*timings, strict=True)))


@contextlib.contextmanager
def start_worker_group(world_size: int) -> Iterator[WorkerGroup]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchlot", "opacus", "torch._dynamo"])
    pipes = [context.Pipe() for _ in range(world_size)]
    with tempfile.TemporaryDirectory() as directory:
        processes = [
            context.Process(
                target=_serve_requests, args=(rank, world_size, directory, child_end), daemon=True
            )
            for rank, (_, child_end) in enumerate(pipes)
        ]
        for process, (_, child_end) in zip(processes, pipes, strict=True):
            process.start()
            child_end.close()
        try:
            yield WorkerGroup([parent_end for parent_end, _ in pipes])
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve_requests(rank: int, world_size: int, directory: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore")  # Opacus warns about its hooks and its insecure noise
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=world_size)
    worker = RankWorker()
    while True:
        method, args = pipe.recv()
        pipe.send(getattr(worker, method)(*args))
