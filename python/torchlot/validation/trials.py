"""Runs batches of test records through `collate_fn`, `loss_fn` and clipping."""

import contextlib
import math
import random
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from torchlot.clipping import ClippedSum, GraphFeature, compute_graph_features
from torchlot.data import clone_record, count_elements
from torchlot.validation.deterministic_mode import DeterministicMode
from torchlot.validation.host_random import HostRandomStubs
from torchlot.validation.precision import select_float64_kernels
from torchlot.validation.sketches import compute_sketch


class Trial(NamedTuple):
    """A batch of records, and the rows whose losses and gradients are compared."""

    records: list[Any]
    rows: list[int]


class TrialRunner:
    """`compute_losses(data, row_count)` evaluates the user's loss on a collated batch."""

    def __init__(
        self,
        compute_losses: Callable[[Any, int], Tensor],
        collate_fn: Callable[[list[Any]], Any],
        host_stubs: HostRandomStubs,
        parameters: Mapping[str, Tensor],
    ) -> None:
        self._compute_losses = compute_losses
        self._collate_fn = collate_fn
        self.parameters = parameters
        self.host_stubs = host_stubs
        self.row_sizes: set[int] = set()  # the elements per row of each collated batch
        self.graph_features: set[GraphFeature] = set()
        self.has_non_finite_losses = False

    @property
    def has_padding(self) -> bool:
        return len(self.row_sizes) > 1

    def compute_gradient(
        self, mode: DeterministicMode, trials: list[Trial]
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the concatenated losses of `trials`, and sketches of their summed gradient."""
        total = ClippedSum(self.parameters.items(), math.inf)
        losses = torch.cat([self.run_trial(mode, trial, total) for trial in trials])
        return losses, [*map(compute_sketch, total.take())]

    def run_trial(
        self, mode: DeterministicMode, trial: Trial, total: ClippedSum | None = None
    ) -> Tensor:
        """Returns the losses of `trial.rows`, and adds their gradients to `total`."""
        records, rows = trial

        def compute_example_losses() -> Generator[Tensor, None, None]:
            for row in rows:
                mode.source.finish_trial()
                yield self._compute_losses(self._collate_fn([clone_record(records[row])]), 1)

        mask = torch.zeros(len(records), dtype=torch.bool)
        mask[rows] = True
        may_modify_records = self._collate_fn is not default_collate
        clones = [*map(clone_record, records)] if may_modify_records else records
        with self._activate(mode), contextlib.closing(compute_example_losses()) as example_losses:
            data = self._collate_fn(clones)
            del clones  # they are as large as the batch
            self.row_sizes.add(count_elements(data) // len(records))
            losses = self._compute_losses(data, len(records))
            if total is not None:
                for graph in total.add_with_retry(losses, mask, example_losses).values():
                    self.graph_features |= compute_graph_features(graph, self.parameters.values())
        losses = losses.detach().cpu()[rows].double()
        self.has_non_finite_losses |= not losses.isfinite().all()
        return losses

    @contextlib.contextmanager
    def _activate(self, mode: DeterministicMode) -> Iterator[None]:
        # Samplers that have no stub then at least repeat their values in each trial.
        seed = int(mode.source.variant.quantile * 2**32)
        random.seed(seed)
        np.random.seed(seed)
        torch.clear_autocast_cache()
        try:
            with (
                self.host_stubs.install_stubs(mode.source),
                select_float64_kernels() if mode.rounds_once else contextlib.nullcontext(),
                mode,
            ):
                yield
        finally:
            mode.source.finish_trial()
            torch.clear_autocast_cache()


@contextlib.contextmanager
def preserve_attributes(modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Discards what a trial caches in plain attributes, which may have another dtype."""
    saved = [(attributes, attributes.copy()) for attributes in map(vars, modules.values())]
    try:
        yield
    finally:
        for attributes, original in saved:
            for name in attributes.keys() - original.keys():
                del attributes[name]
            attributes.update(original)
