"""The values that the ranks compare."""

import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchlot._core import Parameters, WeightUpdater, compute_checksums
from torchlot.data import PoissonSampler, create_tensor_table, iterate_sources
from torchlot.parallel.communicator import copy_as_bytes
from torchlot.parallel.coordinator import Fingerprint

_COMPARED_RECORD_COUNT = 64
# Training never reaches these sampler steps.
_FIRST_RESERVED_STEP = 2**63
_MAX_RESERVED_STEPS = 4096


def compute_digest(tree: Any) -> bytes:
    """Hashes the tensors, numbers and strings in `tree`."""
    hasher = hashlib.sha256()
    for leaf in _get_comparable_leaves(tree):
        if isinstance(leaf, Tensor):
            hasher.update(copy_as_bytes(leaf).cpu().numpy().data)
        else:
            hasher.update(f"{leaf!r},".encode())
    return hasher.digest()


def get_sampler_fingerprint(sampler: PoissonSampler) -> Fingerprint:
    return {
        "expected_batch_size": f"{sampler.expected_batch_size}",
        "max_batch_size": f"{sampler.max_batch_size}",
        **{f"stream {index}": repr(stream) for index, stream in enumerate(sampler.streams)},
        "the sampling key (the sampler's seed)": _compute_key_digest(sampler),
    }


def get_dataset_fingerprint(dataset: Any) -> Fingerprint:
    """A record that has different indices on two ranks could be sampled twice in one step."""
    parts: list[Any] = [(len(source), indices) for source, indices in iterate_sources(dataset)]
    if table := create_tensor_table(dataset):
        ordinals = torch.arange(_COMPARED_RECORD_COUNT, device="cpu")
        parts.append(table.gather(ordinals * (len(dataset) - 1) // (_COMPARED_RECORD_COUNT - 1)))
    return {"the dataset": compute_digest(parts)}


def get_model_tensors(model: nn.Module) -> dict[str, Tensor]:
    named_tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in named_tensors if tensor.layout == torch.strided}


@torch.no_grad()
def compute_model_checksum(model: nn.Module) -> int:
    """Reads the values, because batch norm and fused optimizers write without a version bump."""
    return int.from_bytes(compute_digest(compute_checksums(get_model_tensors(model)))[:7])


def get_mode_fingerprint(model: nn.Module) -> Fingerprint:
    """Covers the state that affects the model's output and is not broadcast from rank 0."""
    training_flags = bytes(module.training for module in model.modules())
    fingerprint: Fingerprint = {"the set of modules in training mode": training_flags}
    for name, buffer in model.named_buffers():
        if buffer.layout != torch.strided:
            entries = buffer.to_sparse().coalesce()
            parts = {"indices": entries.indices(), "values": entries.values()}
            fingerprint[f"sparse buffer '{name}'"] = compute_digest(compute_checksums(parts))
    return fingerprint


def get_tensor_fingerprint(prefix: str, tensors: Mapping[str, Tensor]) -> Fingerprint:
    return {f"{prefix} '{name}'": f"{t.dtype} {list(t.shape)}" for name, t in tensors.items()}


def get_optimizer_fingerprint(updater: WeightUpdater | None, parameters: Parameters) -> Fingerprint:
    if updater is None:
        return {}
    names = {id(parameter): name for name, parameter in parameters.items()}
    order = [names.get(id(parameter)) for parameter in updater.get_parameters()]
    fingerprint: Fingerprint = {
        "the optimizer": _join_type_names(updater.optimizers),
        "the order of the optimizer's trained parameters": repr(order).encode(),
    }
    for index, group in enumerate(updater.param_groups):
        for name, setting in group.items():
            leaves = [len(setting)] if name == "params" else _get_comparable_leaves(setting)
            fingerprint[f"{name} of optimizer group {index}"] = ", ".join(
                str(leaf.tolist() if isinstance(leaf, Tensor) else leaf) for leaf in leaves
            )
    return fingerprint


def get_optimizer_state_fingerprint(updater: WeightUpdater | None) -> Fingerprint:
    if updater is None:
        return {}
    return {
        "the optimizer's state": compute_digest(
            [optimizer.state_dict()["state"] for optimizer in updater.optimizers]
        ),
        "the scheduler": _join_type_names(updater.schedulers or [None]),
    }


def _join_type_names(objects: Iterable[object]) -> str:
    return ", ".join(type(item).__name__ for item in objects)


def _get_comparable_leaves(tree: Any) -> list[Any]:
    """The repr of another object may contain its address, which differs between ranks."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor | numbers.Number | str)]


def _compute_key_digest(sampler: PoissonSampler) -> bytes:
    """The key is not readable, so this hashes enough reserved batches to distinguish two keys."""
    variance = sum(
        stream.size * rate * (1 - rate)
        for stream, rate in zip(sampler.streams, sampler.rates, strict=True)
    )
    count = min(math.ceil(32 / variance), _MAX_RESERVED_STEPS) if variance else 1
    batches = [sampler.sample_global_batch(_FIRST_RESERVED_STEP + step) for step in range(count)]
    return compute_digest([(len(batch), batch) for batch in batches])
