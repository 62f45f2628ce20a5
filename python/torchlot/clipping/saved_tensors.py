"""Protects or monitors the tensors that custom autograd functions keep for their backward pass.

A custom function may overwrite them, because it expects to be their last reader. Clipping calls it
several times, and afterwards reads the saved inputs of adjacent nodes.
"""

import functools
from collections import Counter
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchlot._core import _C, TensorSnapshot


class SavedTensorGuard:
    """Gives each backward call a copy of the saved tensors, and detects writes to the others.

    A single example needs no detection, because it takes one backward pass.
    """

    def __init__(self, *, detects_writes: bool) -> None:
        self._detects_writes = detects_writes
        self._snapshots: list[tuple[str, TensorSnapshot]] = []
        self._intercepted_nodes: list[tuple[Any, type]] = []
        self._overwriting_names: list[str] = []
        self._last_unpacked_node: Any = None
        self._unpacked_snapshots: list[tuple[str, TensorSnapshot]] = []

    def protect_node(self, node: Any) -> None:
        if not hasattr(node, "_raw_saved_tensors"):
            return  # a custom function that is written in C++
        attributes = [leaf for leaf in tree_leaves(vars(node)) if isinstance(leaf, Tensor)]
        slots = node._raw_saved_tensors
        if any(slot.unpack_hook not in (None, _unpack_clone) for slot in slots):
            # Checkpointing or offloading owns the hooks, and a slot accepts only one pair.
            node_type: type = type(node)
            self._intercepted_nodes.append((node, node_type))
            node.__class__ = _create_intercepting_type(node_type)
            node.torchlot_on_unpack = self._protect_unpacked
            self._monitor(self._snapshots, node, attributes)
            return
        _ = node.saved_tensors  # raises if one was modified in place, which a hook would conceal
        slots = [slot for slot in slots if slot.unpack_hook is None and slot.data is not None]
        tensors = [slot.data for slot in slots]
        for slot, tensor, is_cloneable in zip(
            slots, tensors, _find_cloneable(node, tensors), strict=True
        ):
            if is_cloneable:
                slot.register_hooks(_pack_tensor, _unpack_clone)
            else:
                attributes.append(tensor)
        self._monitor(self._snapshots, node, attributes)

    def validate_no_writes(self) -> None:
        """Call it after the last backward pass."""
        self._compare_snapshots(self._unpacked_snapshots)
        self._compare_snapshots(self._snapshots)
        if self._overwriting_names:
            raise _C.InseparableError(
                f"The backward pass of {self._overwriting_names[0]} overwrites a tensor that it "
                "saved and that cannot be copied, such as a slice or an attribute of ctx, but "
                "clipping a batch needs several backward passes. Clone the tensor before writing "
                "to it, or pass one example at a time, as DPTrainer does."
            )

    def restore_nodes(self) -> None:
        for node, node_type in self._intercepted_nodes:
            del node.torchlot_on_unpack
            node.__class__ = node_type

    def _protect_unpacked(self, node: Any, saved: tuple[Any, ...]) -> tuple[Any, ...]:
        # The previous function has returned, and its recomputed activations must not accumulate.
        if node is not self._last_unpacked_node:
            self._compare_snapshots(self._unpacked_snapshots)
            self._last_unpacked_node = node
        tensors = [tensor for tensor in saved if tensor is not None]
        with torch.enable_grad():  # for a nested backward pass
            clones = {t: t.clone() for t in compress(tensors, _find_cloneable(None, tensors))}
        self._monitor(self._unpacked_snapshots, node, [t for t in tensors if t not in clones])
        return tuple(clones.get(tensor, tensor) for tensor in saved)

    def _monitor(
        self, snapshots: list[tuple[str, TensorSnapshot]], node: Any, tensors: list[Tensor]
    ) -> None:
        # A write to a parameter is a write to the model's state, which is guarded separately.
        monitored = {
            str(index): tensor
            for index, tensor in enumerate(tensors if self._detects_writes else ())
            if type(tensor) is Tensor and _is_dense(tensor)
        }
        if monitored:
            # On the CPU a comparison needs no synchronization, and some kernels fail to copy.
            is_lazy = not any(tensor.is_cpu for tensor in monitored.values())
            snapshots.append((node.name(), TensorSnapshot(monitored, copy_on_write=is_lazy)))
            snapshots[-1][1].capture()

    def _compare_snapshots(self, snapshots: list[tuple[str, TensorSnapshot]]) -> None:
        self._overwriting_names += [
            name
            for name, snapshot in snapshots
            if snapshot.revert_eager_copies() | snapshot.revert_lazy_clones()
        ]
        snapshots.clear()


@functools.cache
def _create_intercepting_type(node_type: Any) -> type:
    def get_saved_tensors(node: Any) -> Any:
        return node.torchlot_on_unpack(node, node_type.saved_tensors.__get__(node))

    return type(node_type.__name__, (node_type,), {"saved_tensors": property(get_saved_tensors)})


def _find_cloneable(node: Any, tensors: list[Tensor]) -> list[bool]:
    """Whether a clone can replace each of the `tensors` that one function saved.

    `node` is None if they came from an unpack hook, and so are not the original objects.
    """
    storage_use_counts = Counter(t.untyped_storage() for t in tensors if _is_dense(t))
    edges = () if node is None else node.next_functions
    input_leaf_ids = {id(leaf.variable) for leaf, _ in edges if hasattr(leaf, "variable")}

    def is_cloneable(tensor: Tensor) -> bool:
        # A leaf that the function created is for a nested backward pass, which sets its `.grad`.
        is_inner_leaf = tensor.requires_grad and tensor.is_leaf and id(tensor) not in input_leaf_ids
        is_plain = type(tensor) is Tensor and not vars(tensor) and not tensor.is_quantized
        return (
            is_plain
            and _is_dense(tensor)
            and not (is_inner_leaf and node is not None)
            and storage_use_counts[tensor.untyped_storage()] == 1
            and torch.empty_like(tensor, device="meta").stride() == tensor.stride()
        )

    return list(map(is_cloneable, tensors))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _pack_tensor(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack_clone(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    # torch skips its version check when hooks are set, and the hooks persist on a retained graph.
    if tensor._version != version:
        raise RuntimeError(
            "A tensor that a custom function saved for its backward pass has been modified by an "
            f"inplace operation: it is at version {tensor._version}, expected version {version}"
        )
    return tensor.clone()
