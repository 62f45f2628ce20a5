"""The costs outside the steps: startup, accounting, checkpoints and the commands."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import opacus.accountants.utils
import torch
from torch import nn
from torch.utils.data import ConcatDataset, TensorDataset, random_split

import torchlot
from timing import Action, Row, format_duration, print_table, time_interleaved
from torchlot import PoissonSampler, Stream, accounting
from torchlot.accounting import accountant
from workloads import create_trainer

DELTA = 1e-5


def measure_row(
    label: str, action: Action, peer_name: str = "", peer_action: Action | None = None
) -> Row:
    actions = {"torchlot": action} | ({"peer": peer_action} if peer_action else {})
    times = time_interleaved(actions, seconds=1, warmup_count=0, min_round_count=3)
    return [
        label,
        format_duration(times["torchlot"]),
        peer_name,
        format_duration(times["peer"]) if peer_action else "",
    ]


def create_linear_trainer(dataset, model=None, **options) -> torchlot.DPTrainer:
    model = model or nn.Linear(1, 1)
    optimizer, sampler = torch.optim.Adam(model.parameters()), PoissonSampler(len(dataset), 64)
    return create_trainer(
        model, optimizer, lambda model, data: model(data[0]).sum(1), dataset, sampler, **options
    )


def create_zero_dataset(row_count: int, width: int = 1) -> TensorDataset:
    return TensorDataset(torch.zeros(row_count, width))


def measure_startup() -> Iterator[Row]:
    shards = ConcatDataset(create_zero_dataset(10_000) for _ in range(1000))
    for name, dataset in (
        ("1,000 rows", create_zero_dataset(1000)),
        ("a random split of 1e+07 rows in 1,000 parts", random_split(shards, [0.9, 0.1])[0]),
    ):
        yield measure_row(
            f"`DPTrainer()`, {name}", lambda dataset=dataset: create_linear_trainer(dataset)
        )


def measure_calibration_row(
    name: str, sampler: PoissonSampler, step_count: int, *, with_opacus: bool = False
) -> Row:
    def calibrate_torchlot() -> None:
        accountant.compute_epsilon.cache_clear()
        accountant._build_step_distribution.cache_clear()
        accounting.noise_multiplier(sampler, 3, step_count, DELTA)

    def calibrate_opacus() -> None:
        settings = {"target_epsilon": 3, "target_delta": DELTA, "sample_rate": sampler.rates[0]}
        with warnings.catch_warnings(action="ignore"):
            opacus.accountants.utils.get_noise_multiplier(
                **settings, steps=step_count, accountant="prv"
            )

    label = f"Calibrating {step_count:,} steps, {name}"
    return measure_row(
        label, calibrate_torchlot, *(("Opacus", calibrate_opacus) if with_opacus else ())
    )


def measure_calibration() -> Iterator[Row]:
    def create_streams(stream_count: int) -> list[Stream]:
        return [
            Stream(10**6 // stream_count + n, proportion=1 + n / stream_count)
            for n in range(stream_count)
        ]

    for dataset_size, batch_size, step_count in (
        (200, 20, 30),
        (60_000, 256, 2500),
        (10**6, 1024, 25_000),
    ):
        name, sampler = (
            f"{batch_size:,} of {dataset_size:,}",
            PoissonSampler(dataset_size, batch_size),
        )
        yield measure_calibration_row(name, sampler, step_count, with_opacus=True)
    yield measure_calibration_row("4,096 of 1e+08", PoissonSampler(10**8, 4096), 10**6)
    mixture = PoissonSampler(create_streams(1000), 4096)
    yield measure_calibration_row("4,096 of 1e+06 in 1,000 streams", mixture, 2500)
    capped = PoissonSampler(create_streams(10), 4096, max_batch_size=5000)
    yield measure_calibration_row("4,096 of 1e+06 in 10 streams, truncated at 5,000", capped, 2500)

    sampler, steps = PoissonSampler(60_000, 256), itertools.count(1000)
    peer_accountant = opacus.accountants.PRVAccountant()
    peer_accountant.history = [(1.0, sampler.rates[0], 1000)]
    with warnings.catch_warnings(action="ignore"):
        yield measure_row(
            "Epsilon after one more step, 256 of 6e+04",
            lambda: accounting.epsilon(sampler, 1.0, next(steps), DELTA),
            "Opacus",
            lambda: peer_accountant.get_epsilon(DELTA),
        )


def measure_fit() -> Iterator[Row]:
    def fit(**options) -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            create_linear_trainer(create_zero_dataset(64_000), epochs=2).fit(**options)

    def fit_and_save() -> None:
        with tempfile.TemporaryDirectory() as directory:
            fit(checkpoint=Path(directory, "run.pt"))

    def run_step_loop() -> None:
        trainer = create_linear_trainer(create_zero_dataset(64_000), epochs=2)
        for _ in range(trainer.planned_steps):
            trainer.step()

    yield measure_row("`fit()`, 2,000 tiny steps", fit, "`step()` in a loop", run_step_loop)
    yield measure_row(
        "The same with `checkpoint=`", fit_and_save, "`step()` in a loop", run_step_loop
    )


def measure_checkpoint_rows(layer_count: int, width: int, directory: Path) -> Iterator[Row]:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layer_count)))
    trainer = create_linear_trainer(create_zero_dataset(1000, width), model)
    trainer.step()
    path, peer_path = directory / "torchlot.pt", directory / "torch.pt"

    def save_with_torch() -> None:
        with peer_path.open("wb") as file:
            torch.save([model.state_dict(), trainer.optimizer.state_dict()], file)
            os.fsync(file.fileno())

    def load_with_torch() -> None:
        for component, state in zip((model, trainer.optimizer), torch.load(peer_path), strict=True):
            component.load_state_dict(state)

    size = f"{sum(map(torch.numel, model.parameters())):,} weights in {layer_count} layers"
    yield measure_row(
        f"`save`, {size}", lambda: trainer.save(path), "`torch.save`, `fsync`", save_with_torch
    )
    yield measure_row(
        "`load`, same model", lambda: trainer.load(path), "`torch.load`", load_with_torch
    )
    yield measure_row("`explain()`, same model", trainer.explain)


def measure_checkpoints() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_checkpoint_rows(2, 16, Path(directory))
        yield from measure_checkpoint_rows(48, 1024, Path(directory))


def measure_record_loading() -> Iterator[Row]:
    dataset = [(np.zeros(64, np.float32), 0) for _ in range(50_000)]
    for worker_count in (0, 2):
        torchlot_loader = torchlot.DataLoader(
            dataset, PoissonSampler(len(dataset), 256), num_workers=worker_count
        )
        peer_loader = torch.utils.data.DataLoader(
            dataset, 256, shuffle=True, num_workers=worker_count
        )
        yield measure_row(
            f"An epoch of 50,000 NumPy records, {worker_count} workers",
            lambda loader=torchlot_loader: sum(1 for _ in loader),
            "torch's loader",
            lambda loader=peer_loader: sum(1 for _ in loader),
        )


def measure_commands() -> Iterator[Row]:
    def create_python_action(arguments: str) -> Action:
        command = [sys.executable, *arguments.split()]
        return lambda: subprocess.run(command, capture_output=True, check=True)

    yield measure_row("Python with `import torch`", create_python_action("-c __import__('torch')"))
    for command in (
        "simulate --stream a 1e8 --batch-size 1024",
        "budget --stream a 6e4 --batch-size 256 --epochs 10 --epsilon 3",
        "audit",
        "demo",
    ):
        yield measure_row(f"`torchlot {command}`", create_python_action(f"-m torchlot {command}"))


BENCHMARKS = {
    "start-up": measure_startup,
    "calibration": measure_calibration,
    "fit": measure_fit,
    "checkpoints": measure_checkpoints,
    "records": measure_record_loading,
    "commands": measure_commands,
}


def print_report(names: list[str]) -> None:
    # Triggers the lazy imports, which only the rows for the commands include.
    create_linear_trainer(create_zero_dataset(1000)).fit(progress=False)
    accounting.epsilon(PoissonSampler(10, 1), 1, 1, DELTA)
    rows = itertools.chain.from_iterable(BENCHMARKS[name]() for name in names)
    print_table("Outside the steps", ["Operation", "torchlot", "Peer", "Peer time"], rows)
