"""Detects changes to tensors, with few operator calls and without stalling a GPU.

Comparisons are bitwise, so a NaN equals itself.
"""

import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._pytree import tree_leaves

# Whether a value differs. On a GPU it is a tensor that the host has not read yet.
ChangeFlag = bool | Tensor

# Above this element count, concatenating a tensor costs more than comparing it separately.
_MAX_CONCATENATED_SIZE = 2**14
_MAX_COPIED_BYTES = 2**30
# A prime, so that permuted values rarely stay in their columns.
_CHECKSUM_COLUMN_COUNT = 1021
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}

# Unlike `data_ptr`, it does not copy a shared storage.
_get_address = torch._C._data_address  # type: ignore[attr-defined]


class TensorSnapshot:
    """Detects and reverts writes to the memory of strided `tensors`, also those through `.data`.

    With `copy_on_write`, `capture` shares each storage with a lazy clone, and torch copies it when
    an operator requests a mutable pointer. A tensor that is only read is then neither copied nor
    compared, and no device is synchronized. Other storages are copied eagerly, up to
    `_MAX_COPIED_BYTES`. The remainder get a checksum, which cannot revert a write.
    """

    def __init__(self, tensors: Mapping[str, Tensor], *, copy_on_write: bool) -> None:
        self._views = {name: _view_memory(t) for name, t in tensors.items() if t.numel()}
        # The kernels for a subclass, such as packed 4-bit weights, usually take raw pointers.
        self._eager_names = {
            name
            for name, tensor in tensors.items()
            if not copy_on_write or type(tensor) not in (Tensor, nn.Parameter)
        }
        self._clones: list[Tensor] = []
        self._summaries: list[Tensor] = []
        self._assign_methods()

    def capture(self) -> None:
        if not all(map(UntypedStorage.resizable, self._lazy_cpu_storages)):
            self._assign_methods()
        try:
            self._clones = list(map(torch._lazy_clone, self._lazy_views))
        except RuntimeError:  # a storage has moved to shared memory
            self._assign_methods()
            self._clones = list(map(torch._lazy_clone, self._lazy_views))
        self._summaries = [summarize(group) for group, summarize in self._eager_groups]

    def compare_eager_copies(self) -> list[ChangeFlag]:
        pairs = zip(self._eager_groups, self._summaries, strict=True)
        return [
            _compare_bits(_concatenate(group) if summarize is _copy else summarize(group), summary)
            for (group, summarize), summary in pairs
        ]

    def revert_eager_copies(self) -> dict[str, bool]:
        """Returns the name of each changed tensor, and whether its values were restored."""
        changes: dict[str, bool] = {}
        for (group, summarize), summary in zip(self._eager_groups, self._summaries, strict=True):
            if summarize is _copy:
                originals = summary.split([len(view) for view in group.values()])
                changes |= self._revert(dict(zip(group, originals, strict=True)))
            elif _compare_bits(summarize(group), summary):
                changes |= dict.fromkeys(group, False)
        return changes

    def revert_lazy_clones(self) -> dict[str, bool]:
        """Like `revert_eager_copies`. It must be the last call before `release`."""
        # A write moves a storage. Its copy-on-write flag would be set again by another lazy clone.
        if [*map(_get_address, self._lazy_views)] == [*map(_get_address, self._clones)]:
            return {}
        originals = {
            name: clone
            for name, clone in zip(self._lazy_names, self._clones, strict=True)
            if _get_address(self._views[name]) != _get_address(clone)
        }
        changes = self._revert(originals)
        # Torch would copy these at every step, and each copy changes the tensor's address.
        self._eager_names |= originals.keys() - changes.keys()
        self._assign_methods()
        return changes

    def release(self) -> None:
        """Frees the saved values. The next write to each storage then needs no copy."""
        self._clones, self._summaries = [], []

    def restore_ownership(self) -> None:
        """Ends the copy-on-write state, which is not thread-safe. Call it after `release`."""
        deque(map(Tensor.data_ptr, self._lazy_views), maxlen=0)

    def _revert(self, originals: Mapping[str, Tensor]) -> dict[str, bool]:
        # All comparisons come first, because tensors may overlap.
        names = [name for name, old in originals.items() if _compare_bits(self._views[name], old)]
        for name in names:
            self._views[name].copy_(originals[name])
        return dict.fromkeys(names, True)

    def _assign_methods(self) -> None:
        lazy, copied, checksummed, copied_bytes = {}, {}, {}, 0
        for name, view in sorted(self._views.items(), key=lambda item: item[1].nbytes):
            if name not in self._eager_names and _supports_lazy_clone(view):
                lazy[name] = view
            elif (copied_bytes := copied_bytes + view.nbytes) <= _MAX_COPIED_BYTES:
                copied[name] = view
            else:
                checksummed[name] = view
        self._lazy_names, self._lazy_views = list(lazy), list(lazy.values())
        self._lazy_cpu_storages = [view.untyped_storage() for view in lazy.values() if view.is_cpu]
        self._eager_groups = [(group, _copy) for group in _group_tensors(copied)]
        self._eager_groups += [({name: view}, _checksum) for name, view in checksummed.items()]


def compute_checksums(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns one uint8 checksum for each device. It does not resist deliberate collisions.

    The bits are viewed as a matrix and summed by column, which reads each element once.
    """
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for group in _group_tensors(tensors):
        bits = _view_as_integers(_concatenate(group).detach())
        matrix_size = len(bits) // _CHECKSUM_COLUMN_COUNT * _CHECKSUM_COLUMN_COUNT
        sums = bits[:matrix_size].view(-1, _CHECKSUM_COLUMN_COUNT).sum(0, dtype=bits.dtype)
        by_device[bits.device] += [sums.view(torch.uint8), bits[matrix_size:].view(torch.uint8)]
    return [torch.cat(parts) for parts in by_device.values()]


def compare_trees(first: Any, second: Any) -> list[ChangeFlag]:
    """Compares the leaves of two nested structures of tensors and other values."""
    leaves = tree_leaves(first), tree_leaves(second)
    if len(leaves[0]) != len(leaves[1]):
        return [True]
    return [
        _compare_bits(a, b)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else pickle.dumps(a) != pickle.dumps(b)
        for a, b in zip(*leaves, strict=True)
    ]


def read_any_async(flags: Iterable[ChangeFlag]) -> Callable[[], bool]:
    """Starts reading `any(flags)`, and returns a function that waits for the result.

    That function does not wait for device work that is queued after this call.
    """
    by_device = defaultdict(list)
    for flag in flags:
        if isinstance(flag, Tensor):
            by_device[flag.device].append(flag)
        elif flag:
            return lambda: True
    reads = [_read_async(torch.stack(on_device).any()) for on_device in by_device.values()]
    return lambda: any(wait_for_result() for wait_for_result in reads)


def _read_async(flag: Tensor) -> Callable[[], bool]:
    on_host = flag.to("cpu", non_blocking=True)
    copy_event = torch.accelerator.current_stream(flag.device).record_event()

    def wait_for_result() -> bool:
        copy_event.synchronize()
        return bool(on_host)

    return wait_for_result


def _view_memory(tensor: Tensor) -> Tensor:
    """Returns an integer vector over the memory from the first element of `tensor` to its last."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    view = torch.empty(0, dtype=_INTEGER_DTYPES[tensor.element_size()], device=tensor.device)
    scale = tensor.element_size() // view.element_size()
    offset = tensor.storage_offset() * scale
    return view.set_(tensor.untyped_storage(), offset, (span * scale,), (1,))


def _supports_lazy_clone(view: Tensor) -> bool:
    # `numpy()` makes a storage non-resizable, and its array writes without notifying torch.
    if view.is_cpu and not view.untyped_storage().resizable():
        return False
    try:
        torch._lazy_clone(view)
    except RuntimeError:  # torch does not own the memory
        return False
    return True


def _copy(group: Mapping[str, Tensor]) -> Tensor:
    return torch.cat(list(group.values()))


def _checksum(group: Mapping[str, Tensor]) -> Tensor:
    return compute_checksums(group)[0]


def _group_tensors(tensors: Mapping[str, Tensor]) -> Iterable[dict[str, Tensor]]:
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        is_small = tensor.numel() <= _MAX_CONCATENATED_SIZE
        groups[(tensor.device, tensor.dtype) if is_small else name][name] = tensor
    return groups.values()


def _concatenate(group: Mapping[str, Tensor]) -> Tensor:
    vectors = [tensor.flatten() for tensor in group.values()]
    return torch.cat(vectors) if len(vectors) > 1 else vectors[0]


def _compare_bits(first: Tensor, second: Tensor) -> ChangeFlag:
    if (first.numel(), first.dtype, first.device) != (second.numel(), second.dtype, second.device):
        return True
    bits = _view_as_integers(first), _view_as_integers(second)
    return not torch.equal(*bits) if first.is_cpu else torch.ne(*bits).any()


def _view_as_integers(tensor: Tensor) -> Tensor:
    packed = tensor.resolve_conj().resolve_neg().contiguous()
    # A tensor with at most one element counts as contiguous for any stride.
    return packed.as_strided([packed.numel()], [1]).view(_INTEGER_DTYPES[tensor.element_size()])
