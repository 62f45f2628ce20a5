"""Schedules the independence test, whenever a step differs from those already tested."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from torchlot._core import PrivacyError
from torchlot.clipping import GraphFeature, compute_graph_features, find_non_finite_records
from torchlot.data import DataLoader, LogicalBatch, clone_record, count_elements, fetch_records
from torchlot.validation.host_random import HostRandomStubs
from torchlot.validation.independence import (
    DEFAULT_QUANTILE,
    MIN_RECORD_COUNT,
    IndependenceTest,
    select_evenly,
)
from torchlot.validation.layers import validate_layers
from torchlot.validation.model_state import ModelStateGuard
from torchlot.validation.random_stubs import GOLDEN_RATIO, Variant
from torchlot.validation.trials import TrialRunner

# Periodic checks run at steps 4, 8, 16 and so on, and then at this interval.
_PERIODIC_CHECK_INTERVAL = 128
# The number of quantiles that are tried for a graph with an untested operator.
_QUANTILE_GRID_SIZE = 16
# Graphs that only recombine tested edges get this many checks, and one more at each interval.
_INITIAL_RECOMBINATION_CHECKS = 2
_RECOMBINATION_CHECK_INTERVAL = 256
# Gradients are compared again once the rows have grown by this factor.
_MAX_ROW_GROWTH = 1.5


@dataclass
class ValidationCache:
    """The test coverage of one configuration: the training flags and the trained parameters."""

    configuration_id: int
    uncovered_indices: set[int]  # parameters for which no test has compared a nonzero gradient
    deferred_indices: set[int] = field(default_factory=set)  # those that a test failed to cover
    retry_step: int = 0  # for the deferred parameters
    graph_signatures: set[int] = field(default_factory=set)
    graph_features: set[GraphFeature] = field(default_factory=set)
    recombination_check_count: int = 0
    loss_check_count: int = 0
    gradient_quantile: float | None = None
    max_row_size: int = -1
    max_padded_row_size: int = 0  # in a comparison of gradients between different paddings
    constant_loss: float | None = None  # of the batches that had no graph


class ModelValidator:
    """Holds the test coverage of a model across steps.

    `compute_losses(data, row_count)` evaluates the user's loss on a collated batch.
    `requires_independence` is false if every microbatch has one example. Tests run inside
    `fork_rng(indices)`. `on_overwrite` is passed to `ModelStateGuard`.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader,
        compute_losses: Callable[[Any, int], Tensor],
        *,
        requires_independence: bool,
        fork_rng: Callable[[list[int]], AbstractContextManager[None]],
        on_overwrite: Callable[[str], None],
    ) -> None:
        self.may_pad = loader.collate_fn is not default_collate
        self.requires_independence = requires_independence
        self.step_count = 0
        self._create_guard = partial(ModelStateGuard, model, on_overwrite)
        self._stubs = HostRandomStubs()
        self._create_runner = partial(TrialRunner, compute_losses, loader.collate_fn, self._stubs)
        self._loader = loader
        self._compute_losses = compute_losses
        self._fork_rng = fork_rng
        self._guard: ModelStateGuard | None = None
        self._caches: dict[object, ValidationCache] = {}

    def begin_step(self, parameters: Mapping[str, Tensor], batch: LogicalBatch) -> "StepValidator":
        """Call it before the forward pass."""
        self.step_count += 1
        if self._guard is None or not self._guard.is_current():
            self._guard = self._create_guard()
        configuration = self._guard.get_training_flags(), tuple(parameters)
        if (cache := self._caches.get(configuration)) is None:
            validate_layers(self._guard.modules, self.requires_independence)
            if self._loader.sampler.world_size > 1:
                # A trial rejects a collective in `loss_fn`, on which the step itself would hang.
                row_count = MIN_RECORD_COUNT if self.requires_independence else 1
                check = partial(IndependenceTest.run_forward_passes, row_count=row_count)
                self.run_test(check, parameters, batch.indices.tolist(), row_count)
            indices = range(len(parameters) if self.requires_independence else 0)
            cache = self._caches[configuration] = ValidationCache(len(self._caches), set(indices))
        if cache.deferred_indices and self.step_count >= cache.retry_step:
            cache.uncovered_indices |= cache.deferred_indices
            cache.deferred_indices.clear()
        return StepValidator(self, self._guard, cache, parameters, batch)

    def run_test(
        self,
        checks: Callable[[IndependenceTest], None],
        parameters: Mapping[str, Tensor],
        indices: list[int],
        row_count: int,
    ) -> tuple[IndependenceTest, TrialRunner]:
        """Runs `checks` on `row_count` records, from the shortest at `indices` to the longest."""
        assert self._guard is not None
        validate_layers(self._guard.modules, self.requires_independence)
        dataset, count = self._loader.dataset, max(row_count, MIN_RECORD_COUNT)
        with self._fork_rng(indices):
            # A small batch is supplemented with records from across the dataset.
            indices = indices + select_evenly(range(len(dataset)), max(count - len(indices), 0))
            # Each record is fetched once, so that augmentation does not affect the comparison.
            with self._stubs.record_dataset_seeding():
                records = fetch_records(dataset, indices)
        if self.may_pad:
            records.sort(key=count_elements)
        # A second fork discards any seed that the dataset has set.
        with self._fork_rng(indices):
            while True:
                runner = self._create_runner(parameters)
                test = IndependenceTest(runner, self._guard, select_evenly(records, count))
                try:
                    test.run_checks(partial(checks, test))
                except PrivacyError as error:
                    if "dependence" in str(error) and self._remove_non_finite(records, parameters):
                        continue
                    raise
                # NaN losses compare equal, which could conceal dependence.
                if not (
                    runner.has_non_finite_losses and self._remove_non_finite(records, parameters)
                ):
                    return test, runner

    def _remove_non_finite(self, records: list[Any], parameters: Mapping[str, Tensor]) -> bool:
        """Removes the records that a step runs alone, if that leaves enough. Returns whether so."""

        def compute_losses(group: list[Any]) -> Tensor:
            data = self._loader.collate_fn([*map(clone_record, group)])
            return self._compute_losses(data, len(group))

        assert self._guard is not None
        search = partial(find_non_finite_records, records, compute_losses, parameters)
        found = self._guard.run_idempotent(search)
        if not 0 < len(found) <= len(records) - 2:
            return False
        records[:] = [record for index, record in enumerate(records) if index not in found]
        return True


class StepValidator:
    """Validates one step. `state_guard.run_guarded` and `finish` may raise `PrivacyError`.

    The executor runs each microbatch in `state_guard.run_guarded`, and calls `record_graphs`. It
    passes the sums at `uncovered_indices` to `observe_gradient`, and finally calls `finish`.
    """

    def __init__(
        self,
        validator: ModelValidator,
        state_guard: ModelStateGuard,
        cache: ValidationCache,
        parameters: Mapping[str, Tensor],
        batch: LogicalBatch,
    ) -> None:
        self.state_guard = state_guard
        self.configuration_id = cache.configuration_id
        self.uncovered_indices: Collection[int] = cache.uncovered_indices
        self._validator = validator
        self._cache = cache
        self._parameters = parameters
        self._batch = batch
        self._new_graphs: dict[int, tuple[int, set[GraphFeature]]] = {}  # by signature
        self._nonzero_flags: dict[int, Tensor] = {}
        self._tested_microbatches: set[int | None] = set()

    def record_graphs(
        self, losses_by_signature: Mapping[int, Tensor], microbatch_index: int
    ) -> None:
        for signature, losses in losses_by_signature.items():
            if not losses.requires_grad:
                self._validate_constant_losses(losses)
            elif (
                signature not in self._cache.graph_signatures and signature not in self._new_graphs
            ):
                features = compute_graph_features(losses, self._parameters.values())
                self._new_graphs[signature] = microbatch_index, features

    def observe_gradient(self, index: int, gradient: Tensor) -> None:
        """Takes the sum of an uncovered parameter. `finish` reads it, which synchronizes a GPU.

        To avoid that synchronization, skip parameters that the backward pass did not reach.
        """
        self._nonzero_flags[index] = gradient.any()

    def finish(self) -> None:
        """Runs the tests that are due. The step's activations must have been freed."""
        cache, step = self._cache, self._validator.step_count
        if not self._validator.requires_independence:
            cache.graph_signatures.update(self._new_graphs)
            return
        expected_indices = self._read_nonzero_indices()
        for signature, (microbatch_index, features) in self._new_graphs.items():
            if self._validate_graph(microbatch_index, features, expected_indices):
                cache.graph_signatures.add(signature)
        if expected_indices:
            self._cover_parameters(expected_indices)
        if (row_size := self._compute_row_size()) > cache.max_row_size:
            self._validate_row_size(row_size, expected_indices)
        if _is_periodic_check_due(step) and not self._is_batch_tested():
            # A rare record or a schedule can introduce dependence without changing the graph.
            self._check_losses(None)

    def _validate_constant_losses(self, losses: Tensor) -> None:
        """Distinguishes a loss that skips the model for some batches from a detached loss."""
        cache = self._cache
        if cache.graph_signatures or self._new_graphs:
            return
        for value in losses[losses.isfinite()].unique().tolist():
            if cache.constant_loss not in (None, value):
                raise ValueError(
                    "losses does not depend on any trainable parameter: compute it from the "
                    "model, outside no_grad() and without detach() or item()"
                )
            cache.constant_loss = value

    def _read_nonzero_indices(self) -> set[int]:
        if not self._nonzero_flags:
            return set()
        flags = torch.stack(list(self._nonzero_flags.values())).tolist()
        return {index for index, flag in zip(self._nonzero_flags, flags, strict=True) if flag}

    def _validate_graph(
        self, microbatch_index: int, features: set[GraphFeature], expected_indices: set[int]
    ) -> bool:
        """Returns whether the graph was tested. Otherwise it remains new, for a later step."""
        cache = self._cache
        if not features <= cache.graph_features:
            known_operators = {feature[0] for feature in cache.graph_features}
            has_new_operator = any(feature[0] not in known_operators for feature in features)
            grid_size = _QUANTILE_GRID_SIZE if has_new_operator else 0
            self._compare_gradients(microbatch_index, expected_indices, grid_size)
            cache.graph_features |= features
        elif microbatch_index not in self._tested_microbatches:
            # Layer dropout and expert routing have exponentially many such graphs.
            earned_count = self._validator.step_count // _RECOMBINATION_CHECK_INTERVAL
            if cache.recombination_check_count >= _INITIAL_RECOMBINATION_CHECKS + earned_count:
                return False
            self._check_losses(microbatch_index)
            cache.recombination_check_count += 1
        return True

    def _cover_parameters(self, expected_indices: set[int]) -> None:
        """Tests the parameters whose tested gradients were zero, and that now have a gradient."""
        cache = self._cache
        for index in range(len(self._batch.microbatches)):
            if (
                expected_indices & cache.uncovered_indices
                and index not in self._tested_microbatches
            ):
                # Without any gradient, the earlier tests may have compared constant losses.
                grid_size = _QUANTILE_GRID_SIZE if cache.gradient_quantile is None else None
                self._compare_gradients(index, expected_indices, grid_size)
        if remaining := expected_indices & cache.uncovered_indices:
            cache.uncovered_indices -= remaining
            cache.deferred_indices |= remaining
            cache.retry_step = 8 * self._validator.step_count

    def _validate_row_size(self, row_size: int, expected_indices: set[int]) -> None:
        cache = self._cache
        is_first_test = cache.max_row_size < 0 and not self._tested_microbatches
        if self._is_batch_tested() or (row_size == 0 and not is_first_test):
            pass
        elif is_first_test or row_size > _MAX_ROW_GROWTH * cache.max_padded_row_size:
            self._compare_gradients(None, expected_indices, 0 if is_first_test else None)
        else:
            self._check_losses(None)
        cache.max_row_size = row_size

    def _is_batch_tested(self) -> bool:
        is_single = len(self._batch.microbatches) == 1
        return (0 if is_single else None) in self._tested_microbatches

    def _compare_gradients(
        self, microbatch_index: int | None, expected_indices: set[int], grid_size: int | None
    ) -> None:
        cache = self._cache
        quantile = cache.gradient_quantile or DEFAULT_QUANTILE
        missing_indices = expected_indices & cache.uncovered_indices
        test, runner = self._run_test(
            lambda test: test.compare_gradients(quantile, missing_indices, grid_size),
            microbatch_index,
        )
        self._tested_microbatches.add(0 if len(self._batch.microbatches) == 1 else microbatch_index)
        cache.uncovered_indices -= test.covered_indices
        cache.deferred_indices -= test.covered_indices
        cache.graph_features |= runner.graph_features
        cache.gradient_quantile = cache.gradient_quantile or test.gradient_quantile
        if runner.has_padding:
            cache.max_padded_row_size = max(cache.max_padded_row_size, *runner.row_sizes)

    def _check_losses(self, microbatch_index: int | None) -> None:
        """Uses a new quantile each time, unless that may leave no loss to compare."""
        cache = self._cache
        cache.loss_check_count += 1
        quantile = cache.gradient_quantile or DEFAULT_QUANTILE
        variant = Variant(quantile)
        if quantile == DEFAULT_QUANTILE or cache.loss_check_count % 2 == 0:
            variant = Variant(cache.loss_check_count * GOLDEN_RATIO % 1, varies_by_site=True)
        self._run_test(lambda test: test.compare_losses(variant), microbatch_index)

    def _run_test(
        self, checks: Callable[[IndependenceTest], None], microbatch_index: int | None
    ) -> tuple[IndependenceTest, TrialRunner]:
        """Selects records from one microbatch, or from all if `microbatch_index` is None."""
        indices, row_count = self._batch.indices.tolist(), len(self._batch.microbatches[0].mask)
        if microbatch_index is not None:
            indices = indices[microbatch_index * row_count :][:row_count]
        return self._validator.run_test(checks, self._parameters, indices, row_count)

    def _compute_row_size(self) -> int:
        """Returns the elements per row, which grow when `collate_fn` pads to a longer record."""
        if not self._validator.may_pad:
            return 0
        return max(count_elements(data) // len(mask) for data, mask, _ in self._batch.microbatches)


def _is_periodic_check_due(step: int) -> bool:
    return step % _PERIODIC_CHECK_INTERVAL == 0 or (step >= 4 and step.bit_count() == 1)
