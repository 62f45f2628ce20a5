"""Computes a batch's clipped gradient sum operator by operator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution

from torchlot._core import GradientSink, LossFunction, Parameters, RngManager
from torchlot.clipping import ClippedSum
from torchlot.data import (
    Batch,
    DataLoader,
    LogicalBatch,
    clone_record,
    fetch_records,
    move_to_device,
)
from torchlot.engine.executors.base import Executor
from torchlot.engine.executors.isolation import RecordIsolator
from torchlot.engine.executors.methods import determine_methods
from torchlot.engine.executors.recurrent_layers import RecurrentLayerRouter
from torchlot.engine.executors.row_coupling import may_couple_rows
from torchlot.engine.executors.script_fusion import prevent_script_fusion
from torchlot.validation import CopyOnWriteError, ModelStateGuard, ModelValidator, StepValidator

_Result = TypeVar("_Result")

# A prime is unlikely to equal another dimension, which would make the batch axis ambiguous.
_SYNTHETIC_ROW_COUNT = 13


class EagerExecutor(Executor):
    """Runs the forward pass, the backward pass and clipping, under a `ModelValidator`."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        loader: DataLoader,
        microbatch_size: int | None,
        rng_manager: RngManager,
        on_overwrite: Callable[[str], None],
    ) -> None:
        self._model = model
        self._loss_fn = prevent_script_fusion(loss_fn, model)
        self._loader = loader
        self._microbatch_size = microbatch_size
        self._rng = rng_manager
        self._validator = ModelValidator(
            model,
            loader,
            self._compute_losses,
            requires_independence=microbatch_size != 1,
            fork_rng=self._fork_rng,
            on_overwrite=on_overwrite,
        )
        self._recurrent_layers = RecurrentLayerRouter(model)
        self._device = torch.device("cpu")
        self._methods_by_configuration: dict[int, dict[str, str]] = {}
        self._coupling_by_configuration: dict[int, bool] = {}
        self._create_guard = partial(ModelStateGuard, model, on_overwrite)

    def describe_methods(self, parameters: Parameters) -> Mapping[str, str]:
        row_count = min(self._microbatch_size or _SYNTHETIC_ROW_COUNT, _SYNTHETIC_ROW_COUNT)
        arguments = self._compute_losses, self._create_guard(), parameters, self._loader, row_count
        with self._rng.fork_shared_rng():
            return self._run_eagerly(parameters, determine_methods, *arguments)

    def compute_clipped_sum(
        self,
        batch: LogicalBatch,
        parameters: Parameters,
        max_grad_norm: float,
        on_gradient: GradientSink | None,
    ) -> list[Tensor]:
        arguments = batch, parameters, max_grad_norm, on_gradient
        return self._run_eagerly(parameters, self._clip_and_validate, *arguments)

    def _run_eagerly(
        self, parameters: Parameters, function: Callable[..., _Result], *args: Any
    ) -> _Result:
        # An autocast context around the training loop would reuse casts of the previous weights.
        torch.clear_autocast_cache()
        self._device = next(iter(parameters.values())).device
        is_cuda = self._device.type == "cuda"
        # Compilers merge operators into one autograd node, which hides the gradients that clipping
        # reads. They stay disabled in the backward pass, where checkpointing reruns the model.
        with (
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
            optimized_execution(False),
            self._recurrent_layers.wrap_layers(parameters.values()) if is_cuda else nullcontext(),
        ):
            return function(*args)

    def _clip_and_validate(
        self,
        batch: LogicalBatch,
        parameters: Parameters,
        max_grad_norm: float,
        on_gradient: GradientSink | None,
    ) -> list[Tensor]:
        step = self._validator.begin_step(parameters, batch)
        total = ClippedSum(parameters.items(), max_grad_norm)
        has_emitted = False

        def emit_gradient(index: int, gradient: Tensor) -> None:
            nonlocal has_emitted
            assert on_gradient is not None
            has_emitted = True
            if index in step.uncovered_indices and total.is_reached(index):
                step.observe_gradient(index, gradient)
            on_gradient(gradient)

        add_batch = partial(self._add_batch, step, parameters, on_gradient and emit_gradient)
        try:
            add_batch(total, batch)
        except CopyOnWriteError:
            if has_emitted:
                raise
            # The sums may hold part of a microbatch, and `loss_fn` may have modified the data.
            total = ClippedSum(parameters.items(), max_grad_norm)
            add_batch(total, self._reload_batch(batch))

        sums = [] if on_gradient else total.take()
        for index in () if on_gradient else step.uncovered_indices:
            if total.is_reached(index):
                step.observe_gradient(index, sums[index])
        step.finish()
        return sums

    def _add_batch(
        self,
        step: StepValidator,
        parameters: Parameters,
        on_gradient: Callable[[int, Tensor], None] | None,
        total: ClippedSum,
        batch: LogicalBatch,
    ) -> None:
        methods = self._methods_by_configuration.setdefault(step.configuration_id, {})
        checks_losses = self._needs_finite_check(step)
        watched = [each for name, each in parameters.items() if "slow" in methods.get(name, "slow")]

        def add_microbatch(index: int) -> None:
            data, mask, _ = batch.microbatches[index]
            is_last = index == len(batch.microbatches) - 1
            graphs = total.add_with_retry(
                self._compute_losses(data, len(mask)),
                mask,
                self._compute_example_losses(batch, index),
                on_gradient=on_gradient if is_last else None,
                after_backward=step.state_guard.start_comparison,
                checks_losses=checks_losses,
                watched=watched,
                isolate_records=partial(self._isolate_records, total, parameters, batch, index),
            )
            step.record_graphs(graphs, index)

        for index in range(len(batch.microbatches)):
            step.state_guard.run_guarded(partial(add_microbatch, index))
            # These depend on the data, so `explain()` must not show them.
            if not methods and total.has_batch_methods:
                methods.update(zip(parameters, total.methods, strict=True))

    def _reload_batch(self, batch: LogicalBatch) -> LogicalBatch:
        source = self._loader.create_source(self._microbatch_size, self._rng, self._device)
        microbatches = [
            Batch(self._load_rows(rows.tolist()), mask, stream)
            for rows, mask, stream in source.split_microbatches(batch.indices)
        ]
        return LogicalBatch(batch.indices, microbatches)

    def _needs_finite_check(self, step: StepValidator) -> bool:
        """Reading the losses synchronizes a GPU, so there it is done only if a NaN could spread."""
        if self._microbatch_size == 1 or self._device.type != "cuda":
            return self._microbatch_size != 1
        if step.configuration_id not in self._coupling_by_configuration:
            fork_rng = partial(self._fork_rng, [])
            test = partial(may_couple_rows, self._loader, self._compute_losses, fork_rng)
            may_couple = step.state_guard.run_idempotent(test)
            self._coupling_by_configuration[step.configuration_id] = may_couple
        return self._coupling_by_configuration[step.configuration_id]

    def _isolate_records(
        self, total: ClippedSum, parameters: Parameters, batch: LogicalBatch, microbatch_index: int
    ) -> dict[int, Tensor]:
        source = self._loader.create_source(self._microbatch_size, self._rng, self._device)
        isolator = RecordIsolator(
            total, parameters, source, self._loader.collate_fn, self._compute_losses, self._fork_rng
        )
        return isolator.add_records(_get_microbatch_indices(batch, microbatch_index))

    def _compute_example_losses(
        self, batch: LogicalBatch, microbatch_index: int
    ) -> Iterator[Tensor]:
        for index in _get_microbatch_indices(batch, microbatch_index):
            yield self._compute_losses(self._load_rows([index]), 1)

    def _load_rows(self, indices: list[int]) -> Any:
        with self._fork_rng(indices):
            records = fetch_records(self._loader.dataset, indices)
            return self._loader.collate_fn([*map(clone_record, records)])

    def _fork_rng(self, indices: list[int]) -> AbstractContextManager[None]:
        return self._rng.fork_rng_for_validation(self._loader.sampler.position, *indices)

    def _compute_losses(self, data: Any, row_count: int) -> Tensor:
        on_device = data if self._device.type == "cpu" else move_to_device(data, self._device)
        losses = self._loss_fn(self._model, on_device)
        if isinstance(losses, Tensor) and losses.shape == (row_count,):
            return losses
        raise ValueError(
            f"loss_fn returned {_describe_losses(losses, row_count)} for a batch of B rows, but "
            "must return one loss per example, in shape [B]: "
            'use reduction="none", then sum or average over every dimension but the first'
        )


def _get_microbatch_indices(batch: LogicalBatch, microbatch_index: int) -> list[int]:
    row_count = len(batch.microbatches[0].mask)
    return batch.indices[microbatch_index * row_count :][:row_count].tolist()


def _describe_losses(losses: object, row_count: int) -> str:
    """The sampled batch size is private, so sizes are shown symbolically."""
    if not isinstance(losses, Tensor):
        return f"a {type(losses).__name__}"
    sizes = ["B" if size == row_count else "n" for size in losses.shape]
    return f"shape [{', '.join(sizes)}]" if sizes else "a scalar"
