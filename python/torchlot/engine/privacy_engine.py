"""The private step: sample, clip, validate, account, and add noise."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchlot._core import (
    GradientShard,
    GradientSink,
    LossFunction,
    Parameters,
    PrivacyError,
    ReentrancyGuard,
    RngManager,
    add_error_context,
    get_rng_states,
    set_rng_states,
    validate_integer,
    validate_state_format,
)
from torchlot.accounting import resolve_stream_indices
from torchlot.data import DataLoader, validate_no_duplicates
from torchlot.engine.arguments import validate_argument_types, validate_sampler_rank
from torchlot.engine.executors import EagerExecutor, Executor
from torchlot.engine.overwrites import OverwriteTracker
from torchlot.engine.parameters import ParameterSelector, ParameterSource
from torchlot.engine.spectral_norms import has_spectral_norm, run_power_iteration
from torchlot.engine.state import STATE_FORMAT, STATE_KIND, ParsedState, read_ledger
from torchlot.mechanisms import DPSGD, Ledger, Mechanism, PrivacyBudget, create_run_id
from torchlot.parallel import (
    Fingerprint,
    ParallelStrategy,
    RunContext,
    compute_digest,
    create_strategy,
    get_sampler_fingerprint,
)


class PrivacyEngine:
    """Computes differentially private gradients of `model`, for a training loop of your own.

    The gradients of all steps together are (`epsilon()`, `delta`)-differentially private for adding
    or removing one example, which is one index of the dataset. That assumes that examples are
    independent, which is tested but cannot be proved, and that any seed is secret. It does not
    cover what `loss_fn` logs, or the duration of a step. Without a `seed`, dropout and augmentation
    get secret random numbers from torch, regardless of `torch.manual_seed`.

    `loss_fn(model, data)` returns one loss per row, and may run more than once per step. Pass
    either `epsilon`, a budget that sets the noise for `epochs * len(loader)` steps, or
    `noise_multiplier`. `microbatch_size` limits the rows in one forward pass, and does not change
    the gradients. `parameters` restricts clipping, noise and `.grad` to those given.

    In a process group, every rank creates the same engine and makes the same calls, and each gets
    the gradients that a single process would. `block_bytes` overrides the measured size of the
    blocks that ranks exchange. `strategy` is for training loops that shard the update.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        loader: DataLoader,
        *,
        max_grad_norm: float,
        delta: float,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        epochs: float = 1,
        microbatch_size: int | None = None,
        parameters: ParameterSource | None = None,
        seed: int | None = None,
        block_bytes: int | None = None,
        strategy: ParallelStrategy | None = None,
    ) -> None:
        self._strategy = strategy = strategy or create_strategy(model)
        with strategy.synchronize_on_exit("PrivacyEngine()"):
            validate_argument_types(model, loss_fn, loader)
            self._model, self._loader, self._sampler = model, loader, loader.sampler
            if microbatch_size is not None:
                microbatch_size = validate_integer("microbatch_size", microbatch_size)
            if block_bytes is not None:
                block_bytes = validate_integer("block_bytes", block_bytes)
            validate_sampler_rank(self._sampler)
            self._selector = ParameterSelector(model, parameters)
            selected_parameters = self._selector.select_parameters()
            validate_no_duplicates(loader.dataset)
            self._budget = PrivacyBudget(epsilon, delta, epochs, len(loader))
            self._mechanism: Mechanism = DPSGD(
                self._sampler, self._budget, max_grad_norm, noise_multiplier, seed
            )
            self._mechanism.validate_parameters(selected_parameters)
            if not strategy.rank:
                self._budget.warn_if_delta_is_large(sum(s.size for s in self._sampler.streams))
            self._is_seeded = seed is not None
            self._seed_digest = compute_digest([seed if seed is None else int(seed)])
            is_secret = not self._is_seeded and self.noise_multiplier > 0
            self._rng = RngManager(self.device, is_secret=is_secret, rank=strategy.rank)
            context = RunContext(
                loader, self._rng, self.device, block_bytes, self._is_seeded, self._get_fingerprint
            )
            loss_fn = strategy.prepare_model(context, loss_fn)

        self._run_id, self._run_pid = strategy.start_run(create_run_id()), os.getpid()
        self._ledger = Ledger({self._run_id: self._mechanism.get_privacy_events()})
        self._create_prefetcher = partial(loader.create_prefetcher, microbatch_size, self._rng)
        self._prefetcher = self._create_prefetcher(self._rng.device)
        self._failed_step_count = 0
        self._guard = ReentrancyGuard()
        self._overwrites = OverwriteTracker(model)
        self._has_spectral_norm = has_spectral_norm(model)
        self._executor: Executor = EagerExecutor(
            model, loss_fn, loader, microbatch_size, self._rng, self._overwrites.record_overwrite
        )

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def loader(self) -> DataLoader:
        return self._loader

    @property
    def device(self) -> torch.device:
        """The device of the trained parameters."""
        return self._selector.get_device()

    @property
    def max_grad_norm(self) -> float:
        return self._mechanism.max_grad_norm

    @property
    def noise_multiplier(self) -> float:
        return self._mechanism.noise_multiplier

    @property
    def steps_taken(self) -> int:
        """The steps in the ledger. Loading an earlier state does not lower it."""
        return self._ledger.steps.total()

    @property
    def planned_steps(self) -> int:
        return self._budget.planned_steps

    @property
    def ledger(self) -> Ledger:
        """A copy of the record of steps."""
        return self._ledger.merge_with(Ledger())

    @property
    def run_id(self) -> str:
        """The name under which the ledger records this engine's steps."""
        return self._run_id

    @property
    def failed_step_count(self) -> int:
        """The steps that this engine has recorded, but that raised before they had a gradient."""
        return self._failed_step_count

    @property
    def is_reproducible(self) -> bool:
        """Whether a resumed run repeats the same batches and the same noise."""
        return self._is_seeded and self._sampler.seeded

    @property
    def has_overwritten_weights(self) -> bool:
        """Whether the model may hold data without noise, until a checkpoint is loaded."""
        return self._overwrites.has_overwrites

    def compute_private_gradients(self, parameters: ParameterSource | None = None) -> None:
        """Samples a batch, and sets each `.grad` to (clipped sum + noise) / expected batch size.

        `parameters` replaces the constructor's for this step. Frozen parameters get no gradient.
        """
        self._guard.run_exclusively("compute_private_gradients()", self._run_step, parameters)

    def epsilon(self, stream: int | str | None = None) -> float:
        """The epsilon spent so far by one stream's examples, or by default the largest of any."""
        stream_indices = resolve_stream_indices(self._sampler, stream)
        return self._ledger.compute_epsilon(stream_indices, self._budget.delta)

    def explain(self) -> str:
        """Describes how each parameter is clipped, and what the guarantee covers."""
        trained = self._selector.select_parameters()
        # The model cannot be run in the middle of a step.
        known_methods = {} if self._guard.is_active else self._executor.describe_methods(trained)
        methods = {
            name: known_methods.get(name, "clipped; the method is not determined")
            if name in trained
            else "not trained"
            for name, _ in self._model.named_parameters()
        }
        width = max(map(len, methods))
        assumption = (
            "seed stays secret"
            if self._is_seeded or self._sampler.seeded
            else "process's memory stays private"
        )
        lines = [
            f"Each example's gradient is clipped to norm {self.max_grad_norm:g}, over all trained "
            "parameters:",
            *(f"  {name:<{width}}  {method}" for name, method in methods.items()),
            f"With noise multiplier {self.noise_multiplier:.4g}, the parameters after these "
            f"{self.steps_taken} steps are (epsilon={self.epsilon():.4g}, "
            f"delta={self._budget.delta:g})-differentially private for adding or removing one "
            "example.",
            f"That holds if examples are independent, each is at one index, and the {assumption}.",
            "It does not cover what loss_fn logs, or timing."
            if self._rng.is_secret
            else "It does not cover what loss_fn logs, timing, or the random state in a "
            "checkpoint. With dropout or augmentation, the global seeds must be secret too.",
            *self._strategy.describe_strategy(),
        ]
        return "\n".join(lines)

    def state_dict(self) -> dict[str, Any]:
        """The ledger, the sampler's position and torch's generator states: no weights or keys."""
        self._guard.validate_idle("state_dict()")
        self._overwrites.validate_no_overwrites()
        self._sampler.skip_consumed_steps()
        return {
            "kind": STATE_KIND,
            "format": STATE_FORMAT,
            **get_rng_states(self.device),
            "ledger": self._ledger.to_state(),
            "loader": self._loader.state_dict(),
            "model_seed": self._rng.seed,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Merges `state`'s ledger into this one. No batch and no noise is repeated.

        In a process group, every rank also takes rank 0's weights.
        """
        with self._strategy.synchronize_on_exit("load()"):
            validate_state_format("state", state, STATE_KIND, STATE_FORMAT)
            parsed = self.parse_state(state, "state")
        self.restore_state(parsed)

    def shutdown_workers(self) -> None:
        """Stops the loader's workers. The next step starts new ones."""
        self._prefetcher.shutdown_workers()

    def __reduce__(self) -> tuple[Any, ...]:
        raise PrivacyError(
            "A copy of a PrivacyEngine or DPTrainer would spend its budget again: use state_dict() "
            "and load_state_dict()"
        )

    def compute_replay_digest(self, salt: str) -> str | None:
        """Equal for engines with the same batches and noise. None unless `is_reproducible`."""
        if not self.is_reproducible:
            return None
        sampler_fingerprint = repr(get_sampler_fingerprint(self._sampler))
        settings = [self.max_grad_norm, self.noise_multiplier, self._seed_digest.hex()]
        return compute_digest([salt, sampler_fingerprint, settings]).hex()

    # The next two methods serve training loops that load weights together with the engine's state.

    def parse_state(self, state: Mapping[str, Any], source: str) -> ParsedState:
        """Validates `state` against the sampler and the budget. It changes nothing."""
        ledger = read_ledger(state, source)
        with add_error_context(source):
            position = self._sampler.validate_state(state["loader"])
        self._budget.validate_ledger(self._ledger.merge_with(ledger), self._run_id, source)
        return ParsedState(state, source, ledger, position)

    def restore_state(
        self,
        state: ParsedState,
        load_weights: Callable[[], None] = lambda: None,
        revert_weights: Callable[[], None] = lambda: None,
    ) -> None:
        """Loads `state` and calls `load_weights`. A failure on any rank reverts both on all."""
        self._guard.run_exclusively(
            "load_state_dict()", self._restore_state, state, load_weights, revert_weights
        )

    def _run_step(self, source: ParameterSource | None) -> None:
        validate_sampler_rank(self._sampler)
        step, strategy = self.steps_taken, self._strategy
        parameters = strategy.begin_step(step, partial(self._prepare_step, step, source))
        try:
            shard = self._reduce_clipped_sums(step, parameters)
        except PrivacyError:
            raise
        except BaseException:
            # A record can cause the error, so a count that omitted it would depend on the data.
            self._record_step()
            self._failed_step_count += 1
            raise
        # The ledger comes first, so that an interruption can only overstate epsilon. No rank has a
        # gradient without every rank's noise, and so not before every ledger has this step.
        self._record_step()
        strategy.gather_gradients(self._mechanism.add_noise_(shard, parameters, step))

    def _prepare_step(self, step: int, source: ParameterSource | None) -> Parameters:
        self._overwrites.validate_no_overwrites()
        self._budget.validate_next_step(step)
        if self._mechanism.noise_multiplier > 0:
            self._sampler.validate_not_forked()
        self._selector.set_source(source)
        parameters = self._selector.select_parameters()
        self._mechanism.validate_parameters(parameters)
        if (device := next(iter(parameters.values())).device) != self._rng.device:
            self._prefetcher.shutdown_workers()
            self._prefetcher = self._create_prefetcher(device)
            self._rng.device = device
        for parameter in parameters.values():
            parameter.grad = None
        self._sampler.skip_consumed_steps()
        return parameters

    def _reduce_clipped_sums(self, step: int, parameters: Parameters) -> GradientShard:
        compute_sums = partial(self._compute_clipped_sums, step, parameters)
        if not self._has_spectral_norm:
            return self._strategy.reduce_gradients(compute_sums)

        def iterate_and_compute_sums(on_gradient: GradientSink | None) -> list[Tensor]:
            exit_stack.enter_context(run_power_iteration(self._model))
            return compute_sums(on_gradient)

        # This exits after the ranks synchronize, so that an exception on any rank restores the
        # spectral-norm buffers on every rank.
        with contextlib.ExitStack() as exit_stack:
            return self._strategy.reduce_gradients(iterate_and_compute_sums)

    def _compute_clipped_sums(
        self, step: int, parameters: Parameters, on_gradient: GradientSink | None
    ) -> list[Tensor]:
        with self._rng.fork_rng_for_step(step):
            position = self._sampler.position
            try:
                batch = self._prefetcher.get_next_batch()
            finally:
                self._sampler.skip_consumed_steps(position + 1)  # also if loading failed
            self._rng.reseed_from_entropy()  # the dataset may have called torch.manual_seed
            try:
                return self._executor.compute_clipped_sum(
                    batch, parameters, self._mechanism.max_grad_norm, on_gradient
                )
            except BaseException:
                self._overwrites.record_versions()
                raise
            finally:
                self._prefetcher.upload_next_batch()

    def _record_step(self) -> None:
        if self._run_pid != os.getpid():
            # Under one run id, the steps of a fork and its parent would be merged and not added.
            self._run_id, self._run_pid = create_run_id(), os.getpid()
            self._ledger.events[self._run_id] = self._mechanism.get_privacy_events()
        self._ledger.steps[self._run_id] += 1

    def _restore_state(
        self,
        state: ParsedState,
        load_weights: Callable[[], None],
        revert_weights: Callable[[], None],
    ) -> None:
        previous_ledger, previous_seed = self._ledger, self._rng.seed
        previous_rng_states = get_rng_states(self.device)
        # The ledger changes first and reverts last, so that it always covers the weights.
        self._ledger = previous_ledger.merge_with(state.ledger)
        try:
            synchronize = self._strategy.synchronize_on_exit("load()")
            with synchronize as sync_point, add_error_context(state.source):
                sync_point.fingerprint = {
                    "steps_taken": f"{self.steps_taken}",
                    "the checkpoint's step": f"{state.sampler_position}",
                }
                load_weights()
                set_rng_states(self.device, state.values)
                self._rng.seed = int(state.values.get("model_seed", torch.initial_seed()))
            self._strategy.broadcast_model_state()
        except BaseException:
            revert_weights()
            self._overwrites.record_versions()
            set_rng_states(self.device, previous_rng_states)
            self._ledger, self._rng.seed = previous_ledger, previous_seed
            raise
        self._sampler.seek(state.sampler_position)
        self._sampler.skip_consumed_steps(state.sampler_position)
        self._overwrites.discard_reloaded()
        self.shutdown_workers()  # prefetched batches may have been augmented under another seed

    def _get_fingerprint(self) -> Fingerprint:
        return {
            "max_grad_norm": f"{self.max_grad_norm}",
            "delta": f"{self._budget.delta}",
            "epsilon": f"{self._budget.epsilon and float(self._budget.epsilon)}",
            "noise_multiplier": f"{self.noise_multiplier}",
            "epochs * len(loader)": f"{self.planned_steps}",
            "seed": self._seed_digest,
            "the ledger": compute_digest(sorted(self._ledger.steps.items())),
        }
