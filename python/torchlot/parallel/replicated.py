"""Data parallelism: reduce-scatter the clipped sums, add noise on their owners, and all-gather."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from torchlot._core import (
    GradientShard,
    LossFunction,
    Parameters,
    WeightUpdater,
    get_sum_dtype,
    set_gradients,
)
from torchlot.parallel import fingerprints
from torchlot.parallel.base import ParallelStrategy, RunContext, SumFunction
from torchlot.parallel.buckets import BucketLayout, GradientReducer, gather_buckets
from torchlot.parallel.communicator import Communicator
from torchlot.parallel.coordinator import Fingerprint, RankCoordinator, SyncPoint
from torchlot.parallel.model_checks import forbid_collectives, validate_no_parallel_wrappers
from torchlot.parallel.network import DEFAULT_NETWORK_PROFILE, NetworkProfile, measure_network


class Replicated(ParallelStrategy):
    """Every rank receives the complete noisy gradient, and runs the complete update.

    If `updater` is given, the ranks also compare their optimizers.
    """

    def __init__(self, model: nn.Module, updater: WeightUpdater | None) -> None:
        self._model = model
        self._updater = updater
        self._communicator = Communicator(next(model.parameters(), torch.empty(0)).device)
        self._coordinator = RankCoordinator(self._communicator)
        self._parameters: list[Tensor] = []
        self._layout_key: object = None
        self._step = 0
        self.rank = self._communicator.rank
        self.is_update_in_progress = False
        self.network_profile: NetworkProfile | None = None
        self.layout: BucketLayout | None = None

    def synchronize_on_exit(self, label: str) -> AbstractContextManager[SyncPoint]:
        return self._coordinator.synchronize_on_exit(label)

    def prepare_model(self, context: RunContext, loss_fn: LossFunction) -> LossFunction:
        self._context = context
        validate_no_parallel_wrappers(self._model)
        self._communicator.validate_device(context.device)
        return forbid_collectives(loss_fn)

    def start_run(self, run_id: str) -> str:
        rng_manager = self._context.rng_manager
        gathered: list[tuple[str, int]] = self._communicator.gather_objects(
            (run_id, rng_manager.seed)
        )
        run_id, rng_manager.seed = gathered[0]
        return run_id

    def broadcast_model_state(self) -> None:
        self._broadcast_tensors(self._get_settings_fingerprint)

    def begin_step(self, step: int, select_parameters: Callable[[], Parameters]) -> Parameters:
        with self.synchronize_on_exit("step()") as sync_point:
            parameters = select_parameters()
            self._validate_update_completed()
            update_mode = self._get_update_mode()
            layout_key = (
                update_mode,
                self._updater and list(self._updater.optimizers),
                [(id(p), p.shape, p.dtype, p.device) for p in parameters.values()],
                list(map(id, self._model.parameters())),
            )
            is_layout_stale = layout_key != self._layout_key
            sync_point.fingerprint = {
                "steps_taken": f"{step}",
                "the sampler's step": f"{self._context.loader.sampler.position}",
                "update": update_mode,
                **fingerprints.get_optimizer_fingerprint(self._updater, parameters),
                **fingerprints.get_tensor_fingerprint("trained parameter", parameters),
                **fingerprints.get_mode_fingerprint(self._model),
                "the set of parameters": "changed" if is_layout_stale else "unchanged",
            }
            sync_point.checksum = fingerprints.compute_model_checksum(self._model)
        if self.layout is None:
            self.broadcast_model_state()
        elif sync_point.checksums_differ or is_layout_stale:
            # Adding an example moves others between ranks, so all must run the same model. Each
            # rank has initialized any new layer from its own random numbers.
            self._broadcast_tensors(dict)
        if is_layout_stale:
            self._build_buckets(list(parameters.values()))
            self._layout_key = layout_key
        self._step = step
        return parameters

    def reduce_gradients(self, compute_sums: SumFunction) -> GradientShard:
        assert self.layout is not None
        reducer = GradientReducer(self._communicator, self.layout)
        with self.synchronize_on_exit("clipping"):
            try:
                compute_sums(reducer.add_gradient)
            finally:
                if not self._communicator.has_failed:
                    local_shard = reducer.finish_reduction()
        return GradientShard([[block] for block in local_shard], self.layout)

    def gather_gradients(self, noisy_buckets: Iterator[list[Tensor]]) -> None:
        self.is_update_in_progress = True
        gradients = self._gather_tensors(block for (block,) in noisy_buckets)
        try:
            # Conversion can run out of memory, which must be raised on every rank.
            with self.synchronize_on_exit("gathering gradients"):
                set_gradients(self._parameters, gradients)
        except BaseException:
            for parameter in self._parameters:
                parameter.grad = None
            raise
        self.is_update_in_progress = False

    def apply_gradients(self, updater: WeightUpdater) -> None:
        self.is_update_in_progress = True
        with self._fork_update_rng(), self.synchronize_on_exit("the optimizer's step"):
            updater.step_optimizer(self._parameters)
            updater.finish_update()
        self.is_update_in_progress = False

    def gather_optimizer_state(self, updater: WeightUpdater) -> Any:
        return updater.get_optimizer_state()

    def abort_communication(self) -> None:
        self._communicator.has_failed = True

    def can_save_collectively(self, error: BaseException) -> bool:
        return self._coordinator.is_raised_on_all_ranks(error) and not self.is_update_in_progress

    def can_save_locally(self) -> bool:
        return not self.is_update_in_progress

    def describe_strategy(self) -> list[str]:
        size = "" if self.layout is None else f" of {self.layout.block_bytes:,} bytes"
        return [
            f"{self._communicator.world_size} ranks share each batch. Blocks{size} reach their "
            "owners without noise, so the network must be trusted. Each rank's optimizer updates "
            f"{self._describe_update()}."
        ]

    def _describe_update(self) -> str:
        return "every parameter"

    def _get_update_mode(self) -> str:
        return "replicated"

    def _get_settings_fingerprint(self) -> Fingerprint:
        context = self._context
        return {
            **context.get_fingerprint(),
            "the checkpoint's model_seed": fingerprints.compute_digest(context.rng_manager.seed),
            **fingerprints.get_optimizer_state_fingerprint(self._updater),
            **fingerprints.get_sampler_fingerprint(context.loader.sampler),
            **fingerprints.get_dataset_fingerprint(context.loader.dataset),
        }

    def _broadcast_tensors(self, get_fingerprint: Callable[[], Fingerprint]) -> None:
        with self.synchronize_on_exit("comparing settings") as sync_point:
            tensors = fingerprints.get_model_tensors(self._model)
            sync_point.fingerprint = {
                **get_fingerprint(),
                "block_bytes": f"{self._context.block_bytes}",
                **fingerprints.get_tensor_fingerprint("the model's", tensors),
            }
        failure = None
        for tensor in tensors.values():
            values = self._communicator.broadcast_if_different(tensor)
            try:
                if values is not None:
                    _overwrite_tensor(tensor, values)
            except RuntimeError as error:
                failure = error  # raised later, since the other ranks continue to broadcast
        self._coordinator.synchronize_ranks("broadcasting rank 0's weights", error=failure)
        self.is_update_in_progress = False

    def _build_buckets(self, parameters: list[Tensor]) -> None:
        communicator, block_bytes = self._communicator, self._context.block_bytes
        if block_bytes is None:
            total_bytes = sum(p.numel() for p in parameters) * get_sum_dtype(parameters).itemsize
            self.network_profile = (
                DEFAULT_NETWORK_PROFILE
                if self._context.is_seeded
                else measure_network(communicator, parameters[0].device, total_bytes)
            )
            block_bytes = self.network_profile.get_block_bytes(total_bytes, communicator.world_size)
        self._parameters = parameters
        self.layout = BucketLayout(
            parameters, block_bytes, communicator.rank, communicator.world_size
        )

    def _gather_tensors(self, local_blocks: Iterable[Tensor]) -> list[Tensor]:
        """All-gathers one tensor per parameter.

        The ranks must synchronize before any weight changes, because NCCL reports a failed transfer
        late and leaves its output unwritten.
        """
        assert self.layout is not None
        tensors = gather_buckets(self._communicator, self.layout, local_blocks)
        device = self._parameters[0].device
        # A collective on the host does not wait for transfers that are queued on a GPU.
        if device.type != self._communicator.message_device.type:
            torch.accelerator.current_stream(device).synchronize()
        return tensors

    def _fork_update_rng(self) -> AbstractContextManager[None]:
        """A stochastic optimizer must get the same random numbers on every rank."""
        return self._context.rng_manager.fork_shared_rng(self._step, -1)

    def _validate_update_completed(self) -> None:
        communicator = self._communicator
        if self.is_update_in_progress and not communicator.has_failed:
            raise RuntimeError(
                f"The previous update did not complete (world_size={communicator.world_size}), so "
                "optimizer state may differ between ranks: load a checkpoint on every rank"
            )


def _overwrite_tensor(tensor: Tensor, values: Tensor) -> None:
    if 0 in tensor.stride():  # an expanded tensor cannot be written in place
        tensor.data = values.to(tensor.device)
    else:
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(values)
