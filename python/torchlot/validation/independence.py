"""Tests that an example's loss and gradient do not depend on the other examples in its batch.

The autograd graph shows only differentiable dependence. Dependence through a detached statistic, a
token count or padding can only be detected by comparing batches. This is a test, not a proof.

Each comparison runs in float32. A mismatch is confirmed by repeating it with every operator
computed in float64, which removes the rounding that depends on the shape of the batch.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from torchlot._core import PrivacyError
from torchlot.data import count_elements
from torchlot.validation.deterministic_mode import DeterministicMode
from torchlot.validation.locate import locate_dependence
from torchlot.validation.model_state import ModelStateGuard
from torchlot.validation.precision import widen_state
from torchlot.validation.random_stubs import QuantileSource, Variant
from torchlot.validation.trials import Trial, TrialRunner, preserve_attributes

MIN_RECORD_COUNT = 4
DEFAULT_QUANTILE = 0.4
_EXTREME_QUANTILES = (0.0005, 0.9995)
_MAX_SAMPLING_RETRIES = 4
# A gradient below this fraction of the total norm may consist of rounding errors alone.
_MIN_GRADIENT_FRACTION = 1e-3
# Rounding can flip the sign of a few ReLU inputs, which changes a gradient by less than this.
_MAX_ROUNDING_ERROR = 0.02
# Above this many elements, float32 trials use half of the rows, to fit in the memory of a step.
_MAX_UNSPLIT_ELEMENTS = 2**21

_COMMON_CAUSES = """Common causes:
- a loss divided by the batch size, or by a weight sum or token count of the batch, like the loss
  that a transformers model returns: normalize per example, as torchlot.token_cross_entropy does
- batch statistics, even if detached: compute them per example
- a contrastive loss or mixup: losses that pair examples are not supported
- a collate_fn that pads to the longest record, if the model reads the padding: mask the padding
- a collate_fn that sorts or drops records: return one row per record, in order
- per-row random numbers from a generator that the step or the dataset seeds: remove the seed"""

Comparison = Callable[[DeterministicMode, list[Any]], None]


class _MismatchError(Exception):
    """Its argument is the quantity that changed."""


class IndependenceTest:
    """Compares batches of `records`, which are sorted by size. Failures raise `PrivacyError`."""

    def __init__(self, runner: TrialRunner, guard: ModelStateGuard, records: list[Any]) -> None:
        self._runner = runner
        self._guard = guard
        self._records = records
        self._groups = _split_records(records, guard.element_count)
        self._widens = True
        self._previous_differences: dict[int, Tensor] = {}
        self._compared_losses: list[Tensor] = []
        self.covered_indices: set[int] = set()  # the parameters with a nonzero gradient to compare
        self.gradient_quantile: float | None = None  # the first that gave a nonzero gradient

    def run_checks(self, checks: Callable[[], None]) -> None:
        """Calls `checks`, which may use the `compare_*` methods, with the model in float32."""

        def run_in_precision() -> None:
            tensors = self._guard.tensors.values()
            with (
                preserve_attributes(self._guard.modules),
                widen_state(tensors) if self._widens else contextlib.nullcontext(),
            ):
                checks()

        try:
            self._guard.run_idempotent(run_in_precision)
        except PrivacyError:
            raise
        except Exception:
            # A kernel requires half precision, or memory ran out. Any other error will recur.
            self._widens = False
        if not self._widens:
            self._guard.run_idempotent(run_in_precision)

    def run_forward_passes(self, row_count: int) -> None:
        """Runs the records in batches of `row_count`, and compares nothing."""
        source = QuantileSource(Variant(DEFAULT_QUANTILE), row_count)
        mode = DeterministicMode(source, widens=self._widens, rounds_once=False)
        for start in range(len(self._records) - row_count + 1):
            self._runner.run_trial(mode, Trial(self._records[start : start + row_count], [0]))

    def compare_losses(self, variant: Variant) -> None:
        """Costs 1.5 forward passes."""
        for records in self._groups:
            self._run_comparison(self._compare_losses, records, variant)

    def compare_gradients(
        self, quantile: float, expected_indices: Collection[int], grid_size: int | None
    ) -> None:
        """Varies `quantile` until the parameters at `expected_indices` have had a gradient.

        Unless `grid_size` is None, it then compares losses at the extreme quantiles and at that
        many others, to cover the low-probability branches of code that samples.
        """
        sources = []
        for candidate in dict.fromkeys((quantile, *_EXTREME_QUANTILES, DEFAULT_QUANTILE, 0.7)):
            for records in self._groups:
                sources += [self._run_comparison(self._compare_sums, records, Variant(candidate))]
            if self.covered_indices and self.gradient_quantile is None:
                self.gradient_quantile = candidate
            is_random = any(source.sampler_names for source in sources)
            if not is_random or self.covered_indices.issuperset(expected_indices):
                break
        if grid_size is None:
            return
        if any(source.has_dropout for source in sources):
            self._compare_variants([Variant(quantile, drops_all=True)])
        if is_random:
            sources += self._compare_variants(map(Variant, _EXTREME_QUANTILES))
        if any(source.needs_quantile_grid for source in sources):
            grid = [(index + 0.5) / grid_size for index in range(grid_size)]
            self._compare_variants(Variant(each, varies_by_site=True) for each in grid)

    def _compare_variants(self, variants: Iterable[Variant]) -> list[QuantileSource]:
        records = select_evenly(self._records, MIN_RECORD_COUNT)
        return [self._run_comparison(self._compare_new_losses, records, each) for each in variants]

    def _run_comparison(
        self, compare: Comparison, records: list[Any], variant: Variant
    ) -> QuantileSource:
        source = QuantileSource(variant, len(records))
        mode, quantity = self._find_mismatch(compare, records, source)
        if quantity and self._runner.host_stubs.find_references():
            mode, quantity = self._find_mismatch(compare, records, source)
        if quantity:
            raise self._create_error(mode, records, quantity)
        return source

    def _find_mismatch(
        self, compare: Comparison, records: list[Any], source: QuantileSource
    ) -> tuple[DeterministicMode, str | None]:
        self._previous_differences = {}
        for rounds_once in (False, True) if self._widens else (True,):
            mode = DeterministicMode(source, widens=self._widens, rounds_once=rounds_once)
            for _ in range(_MAX_SAMPLING_RETRIES):
                try:
                    compare(mode, records)
                    return mode, None
                except _MismatchError as mismatch:
                    (quantity,) = mismatch.args
                if not source.prepare_retry():
                    break
        return mode, quantity

    def _create_error(
        self, mode: DeterministicMode, records: list[Any], quantity: str
    ) -> PrivacyError:
        def compute_first_loss(batch: list[Any]) -> Tensor:
            return self._runner.run_trial(mode, Trial(batch, [0]))

        trial = Trial(records, list(range(len(records))))
        first, second = (self._runner.run_trial(mode, trial) for _ in range(2))
        if not _are_losses_close(first, second, mode.tolerance / 100):
            return PrivacyError(
                "loss_fn returns different losses when it is run twice on the same batch, so it "
                "cannot be tested for cross-example dependence. Make loss_fn and collate_fn "
                "stateless, and compute schedules from steps_taken. Sample with torch, np.random "
                "or random, and not with a seeded generator object, whose samples are not secret."
            )
        cause = "number, order or lengths" if self._runner.has_padding else "number or order"
        location = locate_dependence(
            self._guard.modules, compute_first_loss, records, mode.tolerance
        )
        return PrivacyError(
            "The model, loss_fn or collate_fn has cross-example dependence: an example's "
            f"{quantity} changes with the values, {cause} of the other examples in its batch, so "
            f"clipping cannot bound its influence. {location} {_COMMON_CAUSES}"
        )

    def _compare_losses(self, mode: DeterministicMode, records: list[Any]) -> None:
        losses = self._runner.run_trial(mode, Trial(records, list(range(len(records) // 2))))
        for trial in (_reverse_records(records[: len(losses)]), Trial(records[:1] * 2, [0])):
            _validate_losses(losses, self._runner.run_trial(mode, trial), mode)

    def _compare_new_losses(self, mode: DeterministicMode, records: list[Any]) -> None:
        """Skips a variant that takes the same branches as an earlier one."""
        losses = self._runner.run_trial(mode, Trial(records, list(range(len(records)))))
        if not any(torch.equal(losses, earlier) for earlier in self._compared_losses):
            subset = _reverse_records(records[:2])
            _validate_losses(losses[:2], self._runner.run_trial(mode, subset), mode)
            self._compared_losses.append(losses)

    def _compare_sums(self, mode: DeterministicMode, records: list[Any]) -> None:
        """Compares all records in one batch with the same records in two other batches."""
        half_count = len(records) // 2
        shorter, longer = records[:half_count], records[half_count:]
        # Masked copies of one record shift the statistics of the batch more than other records do.
        longer_rows = list(range(half_count, len(records)))[::-1]
        longer_trial = Trial(records[:1] * half_count + longer[::-1], longer_rows)

        whole_trial = Trial(records, list(range(len(records))))
        losses, grads = self._runner.compute_gradient(mode, [whole_trial])
        split_losses, split_grads = self._runner.compute_gradient(
            mode, [_reverse_records(shorter), longer_trial]
        )
        _validate_losses(losses, split_losses, mode)
        _validate_losses(losses, self._runner.run_trial(mode, Trial(records[:1] * 2, [0])), mode)
        self._validate_gradients(grads, split_grads, mode)

    def _validate_gradients(
        self, first: list[Tensor], second: list[Tensor], mode: DeterministicMode
    ) -> None:
        differences = list(map(torch.sub, first, second))
        first_norms, second_norms, errors = map(_compute_norms, (first, second, differences))
        norms = list(map(max, first_norms, second_norms))
        min_norm = _MIN_GRADIENT_FRACTION * math.hypot(*norms)
        mismatches = {
            index: differences[index]
            for index, (error, norm) in enumerate(zip(errors, norms, strict=True))
            if not error <= mode.tolerance * max(norm, min_norm)
        }
        max_error = max(_MAX_ROUNDING_ERROR, 3 * mode.tolerance) * math.hypot(*norms)
        if not mode.rounds_once:
            self._previous_differences = mismatches
        elif math.hypot(*errors) <= max_error:
            # Dependence causes the same difference in both precisions, and rounding does not.
            mismatches = {
                index: difference
                for index, difference in mismatches.items()
                if index in self._previous_differences
                and torch.dist(difference, self._previous_differences[index]) < errors[index] / 4
            }
        if mismatches:
            raise _MismatchError(f"gradient of '{list(self._runner.parameters)[min(mismatches)]}'")
        self.covered_indices.update(index for index, norm in enumerate(norms) if norm > 0)


def select_evenly(items: list[Any] | range, count: int) -> list[Any]:
    """Returns `count` evenly spaced items, from the first to the last."""
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def _split_records(records: list[Any], state_size: int) -> list[list[Any]]:
    is_small = state_size + len(records) * count_elements(records[-1]) <= _MAX_UNSPLIT_ELEMENTS
    if is_small or len(records) < 2 * MIN_RECORD_COUNT:
        return [records]
    # One group has both the shortest record and the longest, which causes the most padding.
    inner = records[1:-1]
    return [[records[0], *inner[1:-1:2], records[-1]], [*inner[:-1:2], inner[-1]]]


def _reverse_records(records: list[Any]) -> Trial:
    """Returns a trial whose results are in the original order."""
    return Trial(records[::-1], list(range(len(records)))[::-1])


def _validate_losses(first: Tensor, second: Tensor, mode: DeterministicMode) -> None:
    if not _are_losses_close(first, second, mode.tolerance):
        raise _MismatchError("loss")


def _are_losses_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Compares `len(second)` losses. Small losses have the rounding error of the mean loss."""
    mean_magnitude = first.nan_to_num(0, 0, 0).abs().mean().item()
    atol = tolerance * mean_magnitude + 8 * tolerance**2
    return torch.allclose(first[: len(second)], second, rtol=tolerance, atol=atol, equal_nan=True)


def _compute_norms(tensors: list[Tensor]) -> list[float]:
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in tensors]
    return torch.stack(norms).tolist()
