"""Audits the trainer: compares the empirical leakage of its updates with its reported epsilon."""

import math
import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from torchlot import accounting
from torchlot._core import broadcast_from_rank_0, validate_integer, validate_positive
from torchlot.data import DataLoader, PoissonSampler
from torchlot.tools.epsilon_bounds import compute_independent_trials_bound, compute_one_run_bound
from torchlot.tools.reports import Report, format_table
from torchlot.training import DPTrainer

CONFIDENCE = 0.95
MIN_CANARIES = 1000
MAX_CANARIES = 10**7

# It is not 1, so that the audit detects noise that is not scaled by it.
_CLIP_NORM = 4.0
_CANARY_NORM = 100 * _CLIP_NORM
# In clip norms. The tolerance is for rounding in the optimizer.
_MAX_SENSITIVITY = 1 + 1e-5
# One batch in 15 needs no padding, so several steps are needed to cover padding rows.
_NOISELESS_STEPS = 7
# Each test guesses on each of these fractions of the canaries. The largest bound is reported, so
# the significance level is divided among all fractions of all five tests.
_GUESS_FRACTIONS = (0.01, 0.03, 0.1, 0.3)
_SIGNIFICANCE = (1 - CONFIDENCE) / (5 * len(_GUESS_FRACTIONS))
# At a small delta, epsilon is set by events too rare to count. At this one it can be measured.
_LARGE_DELTA = 0.01
# With a power of two as the batch size, scaling an update preserves its low bits. The multiplier
# keeps the ledger's epsilon well below the bound that this many canaries can show.
_LOW_BIT_CANARIES = 4096
_LOW_BIT_NOISE_MULTIPLIER = 4.0
# The independence test reads a microbatch record by record.
_MICROBATCH_SIZE = 1024


@dataclass(frozen=True)
class AuditTest:
    """One membership inference test. `epsilon` is the ledger's, at this `delta`."""

    name: str
    delta: float
    lower_bound: float
    epsilon: float


@dataclass(frozen=True)
class Audit(Report):
    """At `confidence`, the true epsilon at `delta` is at least `lower_bound`.

    The ledger's is `epsilon`. The audit has `passed` if no test's bound is above the ledger's, and
    the `largest_move` of a weight by one canary, without noise, is at most one clip norm.
    """

    passed: bool
    lower_bound: float
    epsilon: float
    delta: float
    confidence: float
    canaries: int
    steps: int
    rate: float
    noise_multiplier: float
    tests: list[AuditTest]
    largest_move: float

    def __str__(self) -> str:
        rows = [
            [test.name, f"{test.delta:g}", f"{test.lower_bound:.2f}", f"{test.epsilon:.2f}"]
            for test in self.tests
        ]
        if self.largest_move <= _MAX_SENSITIVITY:
            conclusion = "passed: no bound" if self.passed else "FAILED: a bound"
            conclusion += f" is above the ledger's epsilon, at {self.confidence:.0%} confidence"
        else:
            conclusion = "FAILED: the ledger assumes that no example adds more than one clip norm"
        return (
            f"{self.canaries:,} canaries, {self.steps:,} steps at rate {self.rate:g}, noise "
            f"multiplier {self.noise_multiplier:g}\n\n"
            f"{format_table([['test', 'delta', 'epsilon at least', 'ledger'], *rows])}\n\n"
            f"without noise, a canary adds at most {self.largest_move:.4f} clip norms\n{conclusion}"
        )


def audit(
    *,
    noise_multiplier: float = 3.0,
    rate: float = 0.25,
    steps: int = 16,
    delta: float = 1e-5,
    canaries: int = 100_000,
    device: torch.device | str = "cpu",
    seed: int | None = None,
) -> Audit:
    """Trains on synthetic canaries with `DPTrainer`, and infers their membership from the updates.

    A failure shows that this installation leaks more than its ledger reports. A pass is not a
    proof: it misses small faults in the noise and the sampling. In a process group every rank
    calls it, and it audits their shared step.
    """
    canaries = validate_integer("canaries", canaries, MIN_CANARIES, MAX_CANARIES)
    steps = validate_integer("steps", steps, 1, accounting.MAX_STEPS)
    noise_multiplier = validate_positive("noise_multiplier", noise_multiplier)
    if (rate := validate_positive("rate", rate)) > 1:
        raise ValueError(f"rate is {rate}: use a sampling probability, at most 1")
    sampler = PoissonSampler(canaries, rate * canaries, seed=seed)
    if accounting.epsilon(sampler, noise_multiplier, steps, delta) == math.inf:
        raise ValueError(
            f"noise_multiplier={noise_multiplier} and delta={delta} give an infinite epsilon, "
            "which no audit could contradict: increase one of them"
        )
    device = _validate_device(device)

    members = _sample_membership(canaries, seed)
    trainer = _create_canary_trainer(members, sampler, noise_multiplier, delta, device, seed)
    log_odds, repeat_counts, duplicate_counts = _compute_scores(
        _iterate_updates(trainer, steps), canaries, rate, noise_multiplier
    )

    delta, epsilon = float(delta), trainer.epsilon()
    tests = [
        AuditTest(name, delta, _compute_guess_bound(scores, is_correct, delta), epsilon)
        for name, scores, is_correct in (
            ("size of the updates", log_odds, members),
            # If noise is reused, two values are equal unless a canary contributed to one.
            ("noise shared by steps", repeat_counts, ~members),
            ("noise shared by weights", duplicate_counts, ~members),
        )
    ]
    lower_bound = max(test.lower_bound for test in tests)
    tests.append(_run_low_bit_test(delta, device, seed))
    large_delta_epsilon = accounting.epsilon(
        sampler, noise_multiplier, trainer.steps_taken, _LARGE_DELTA
    )
    large_delta_bound = _compute_trial_bound(log_odds, members)
    tests.append(
        AuditTest("size, as separate trials", _LARGE_DELTA, large_delta_bound, large_delta_epsilon)
    )
    largest_move = _measure_sensitivity(delta, device, seed)
    return Audit(
        passed=largest_move <= _MAX_SENSITIVITY and all(t.lower_bound <= t.epsilon for t in tests),
        lower_bound=lower_bound,
        epsilon=epsilon,
        delta=delta,
        confidence=CONFIDENCE,
        canaries=canaries,
        steps=steps,
        rate=rate,
        noise_multiplier=noise_multiplier,
        tests=tests,
        largest_move=largest_move,
    )


def _validate_device(device: torch.device | str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if str(device) not in available:
        raise ValueError(f"device is {device!r}: use one of {available}")
    return torch.device(device)


def _sample_membership(count: int, seed: int | None) -> Tensor:
    """Uses torch's generator, so that membership is independent of the generator under audit."""
    seed = broadcast_from_rank_0(secrets.randbits(63) if seed is None else int(seed) % 2**63)
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed)).bool()


def _create_canary_trainer(
    members: Tensor,
    sampler: PoissonSampler,
    noise_multiplier: float,
    delta: float,
    device: torch.device,
    seed: int | None,
) -> DPTrainer:
    count = len(members)
    weights = nn.Embedding.from_pretrained(torch.zeros(count, 1, device=device), freeze=False)
    # With this learning rate, a clipped canary moves its weight by 1.
    learning_rate = sampler.expected_batch_size / _CLIP_NORM
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "delta=.* is at least")  # the canaries are synthetic
        return DPTrainer(
            weights,
            torch.optim.SGD(weights.parameters(), lr=learning_rate, maximize=True),
            _compute_canary_losses,
            # A non-member has a zero gradient, which gives the updates of a dataset without it.
            DataLoader(TensorDataset(torch.arange(count), members * _CANARY_NORM), sampler),
            max_grad_norm=_CLIP_NORM,
            delta=delta,
            noise_multiplier=noise_multiplier,
            microbatch_size=_MICROBATCH_SIZE,
            seed=seed,
        )


def _run_low_bit_test(delta: float, device: torch.device, seed: int | None) -> AuditTest:
    """Takes one step with every canary, and guesses from the lowest set bit of each update.

    Unrounded noise that nearly cancels a member's gradient leaves a multiple of that gradient's
    ulp, so an update with a lower bit set belongs to a non-member.
    """
    members = _sample_membership(_LOW_BIT_CANARIES, seed)
    sampler = PoissonSampler(_LOW_BIT_CANARIES, _LOW_BIT_CANARIES, seed=seed)
    trainer = _create_canary_trainer(
        members, sampler, _LOW_BIT_NOISE_MULTIPLIER, delta, device, seed
    )
    (update,) = _iterate_updates(trainer, 1)
    mantissas, exponents = update.abs().frexp()
    significands = (mantissas * 2**53).long()
    lowest_bits = torch.ldexp((significands & -significands).double(), exponents)
    scores = torch.where(update == 0, -math.inf, -lowest_bits)
    bound = _compute_guess_bound(scores, ~members, delta)
    return AuditTest("low bits of the updates", delta, bound, trainer.epsilon())


def _measure_sensitivity(delta: float, device: torch.device, seed: int | None) -> float:
    """The largest update in clip norms, over a few steps without noise and with every canary.

    Noise hides a fault that affects one row of a batch, such as an unmasked padding row.
    """
    sampler = PoissonSampler(MIN_CANARIES, MIN_CANARIES / 2, seed=seed)
    trainer = _create_canary_trainer(torch.ones(MIN_CANARIES), sampler, 0, delta, device, seed)
    return max(float(update.abs().max()) for update in _iterate_updates(trainer, _NOISELESS_STEPS))


def _compute_canary_losses(weights: nn.Module, data: Any) -> Tensor:
    indices, slopes = data
    losses: Tensor = weights(indices)[:, 0] * slopes
    return losses


def _iterate_updates(trainer: DPTrainer, steps: int) -> Iterator[Tensor]:
    (weight,) = trainer.model.parameters()
    for _ in range(steps):
        # The gradient does not depend on the weight, and from zero an update is read exactly.
        weight.detach().zero_()
        trainer.step()
        yield weight.detach()[:, 0].to("cpu", torch.float64)


def _compute_scores(
    updates: Iterator[Tensor], canaries: int, rate: float, noise_multiplier: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For each canary: its log odds of membership, the number of its updates that equal the
    previous one, and the number of canaries with an identical sequence of updates.
    """
    log_odds, repeat_counts, fingerprints, previous = torch.zeros(4, canaries, dtype=torch.float64)
    log_unsampled = torch.tensor(1 - rate, dtype=torch.float64).log()
    for update in updates:
        log_sampled = math.log(rate) + (update - 0.5) / noise_multiplier**2
        log_odds += torch.logaddexp(log_unsampled, log_sampled)
        repeat_counts += update == previous
        fingerprints = 0.99 * fingerprints + update
        previous = update
    _, group_indices, counts = fingerprints.unique(return_inverse=True, return_counts=True)
    return log_odds, repeat_counts, counts[group_indices]


def _compute_guess_bound(scores: Tensor, is_correct: Tensor, delta: float) -> float:
    """Guesses on the highest-scoring canaries. `is_correct` marks where a guess is correct."""
    ranked = is_correct[scores.argsort(descending=True, stable=True)]
    return max(
        compute_one_run_bound(len(ranked), len(guessed), int(guessed.sum()), delta, _SIGNIFICANCE)
        for guessed in (ranked[: round(fraction * len(ranked))] for fraction in _GUESS_FRACTIONS)
    )


def _compute_trial_bound(scores: Tensor, members: Tensor) -> float:
    """Under the ledger's mechanism, each canary's sampling and noise are independent."""
    member_scores, nonmember_scores = scores[members].numpy(), scores[~members].numpy()
    return max(
        compute_independent_trials_bound(
            member_scores, nonmember_scores, fraction, _LARGE_DELTA, _SIGNIFICANCE
        )
        for fraction in _GUESS_FRACTIONS
    )
