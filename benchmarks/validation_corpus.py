"""Measures the error rates and the cost of validation, on a seeded corpus in four precisions.

A dependent model must be rejected at its first step, both freshly initialized and trained. An
independent one must complete its run, and then pass the first test of a new trainer.
"""

import argparse
import copy
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import torchlot
from torchlot.validation import ModelValidator, StepValidator
from torchlot.validation.model_state import ModelStateGuard
from validation_models import DEPENDENT_CASES, INDEPENDENT_CASES, Case

# The dtype of the weights, and that of autocast.
PRECISIONS = {
    "float32": (torch.float32, None),
    "bfloat16 autocast": (torch.float32, torch.bfloat16),
    "bfloat16 weights": (torch.bfloat16, None),
    "float16 autocast": (torch.float32, torch.float16),
}
TIMED_STEP_COUNT = 1000
PRETRAINING_STEP_COUNT = 150


def seed_generators(seed: int) -> None:
    for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
        seed_generator(seed)


def create_loader(case: Case, dataset: Any, seed: int) -> torchlot.DataLoader:
    sampler = torchlot.PoissonSampler(len(dataset), case.batch_size, seed=seed)
    return torchlot.DataLoader(dataset, sampler, collate_fn=case.collate_fn)


def create_trainer(
    case: Case, model: nn.Module, dataset: Any, precision: str, seed: int
) -> torchlot.DPTrainer:
    weight_dtype, autocast_dtype = PRECISIONS[precision]
    model = copy.deepcopy(model).to(weight_dtype)
    autocast = torch.autocast("cpu", autocast_dtype, enabled=autocast_dtype is not None)
    return torchlot.DPTrainer(
        model,
        torch.optim.AdamW(model.parameters(), 3e-3),
        autocast(case.compute_losses),
        create_loader(case, dataset, seed),
        max_grad_norm=1.0,
        noise_multiplier=0.5,
        delta=1e-5,
        seed=seed,
    )


def pretrain_model(case: Case, model: nn.Module, dataset: Any, seed: int) -> nn.Module:
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    batches = itertools.chain.from_iterable(itertools.repeat(create_loader(case, dataset, seed)))
    for batch in itertools.islice(batches, PRETRAINING_STEP_COUNT):
        case.compute_losses(model, batch.data).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def is_rejected(trainer: torchlot.DPTrainer, step_count: int) -> bool:
    try:
        for _ in range(step_count):
            trainer.step()
    except torchlot.PrivacyError:
        return True
    return False


@contextmanager
def time_validation() -> Iterator[list[float]]:
    """Yields a list whose sum is the CPU time of the state guard and of all tests."""
    durations: list[float] = []
    is_in_test = False

    def add_timer(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def run_timed(*args: Any) -> Any:
            start = time.thread_time()
            result = function(*args)
            durations.append(sign * (time.thread_time() - start))
            return result

        return run_timed

    def finish(step: StepValidator, original: Any = StepValidator.finish) -> None:
        nonlocal is_in_test
        is_in_test = True
        try:
            add_timer(original)(step)
        finally:
            is_in_test = False

    def run_guarded(guard: Any, function: Any, original: Any = ModelStateGuard.run_guarded) -> Any:
        if is_in_test:
            return original(guard, function)
        return add_timer(original)(guard, add_timer(function, -1))

    patches = [
        (ModelValidator, "begin_step", add_timer(ModelValidator.begin_step)),
        (StepValidator, "record_graphs", add_timer(StepValidator.record_graphs)),
        (StepValidator, "finish", finish),
        (ModelStateGuard, "run_guarded", run_guarded),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield durations


def run_dependent_case(case: Case, precisions: list[str], seed: int) -> tuple[list[str], int]:
    """Returns a table cell for each precision, and the number of errors."""
    seed_generators(seed)
    dataset, model = case.create_dataset(), case.create_model()
    models = {"fresh": model, "trained": pretrain_model(case, model, dataset, seed)}
    accepted = [
        [
            state
            for state, each in models.items()
            if not is_rejected(create_trainer(case, each, dataset, precision, seed), 1)
        ]
        for precision in precisions
    ]
    cells = [f"ACCEPTED {', '.join(states)}" if states else "rejected" for states in accepted]
    return cells, sum(map(len, accepted))


def run_independent_case(
    case: Case, precisions: list[str], seed: int, step_count: int
) -> tuple[list[str], int]:
    cells = []
    for precision in precisions:
        seed_generators(seed)
        dataset, model = case.create_dataset(), case.create_model()
        create_trainer(case, model, dataset, precision, seed).step()  # loads and compiles kernels
        trainer = create_trainer(case, model, dataset, precision, seed)
        timed_count, start = min(step_count, TIMED_STEP_COUNT), time.thread_time()
        with time_validation() as durations:
            has_failed = is_rejected(trainer, timed_count)
        elapsed = time.thread_time() - start
        has_failed = has_failed or is_rejected(trainer, step_count - timed_count)
        has_failed |= is_rejected(create_trainer(case, trainer.model, dataset, precision, seed), 1)
        cost = f"{sum(durations) / elapsed:.1%} of {1000 * elapsed / timed_count:.1f} ms"
        cells.append(f"REJECTED at step {trainer.steps_taken + 1}" if has_failed else cost)
    return cells, sum(cell.startswith("REJECTED") for cell in cells)


def main() -> int:
    cases = DEPENDENT_CASES | INDEPENDENT_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases), metavar="NAME")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # so that one thread's CPU time is the total

    print(
        f"| Model | {' | '.join(options.precisions)} |\n|{'---|' * (len(options.precisions) + 1)}"
    )
    total_error_count = 0
    for name in options.cases:
        arguments = cases[name], options.precisions, options.seed
        cells, error_count = (
            run_dependent_case(*arguments)
            if name in DEPENDENT_CASES
            else run_independent_case(*arguments, options.steps)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        total_error_count += error_count
    print(f"\n{total_error_count} errors")
    return int(total_error_count > 0)


if __name__ == "__main__":
    sys.exit(main())
