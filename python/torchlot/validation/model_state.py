"""Detects and reverts writes to a model's state, which only the noised update may change."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from torchlot._core import ChangeFlag, PrivacyError, TensorSnapshot, compare_trees, read_any_async
from torchlot.data import clone_record

_Result = TypeVar("_Result")

_REGISTRY_NAMES = ("_modules", "_parameters", "_buffers")
_get_module_registries = attrgetter(*_REGISTRY_NAMES)
_get_training_flag = attrgetter("training")
_get_version = attrgetter("_version")
_LAYOUT_GETTERS = (Tensor.untyped_storage, Tensor.storage_offset, Tensor.size, Tensor.stride)


class CopyOnWriteError(RuntimeError):
    """A CPU kernel requested a mutable pointer inside `parallel_for`, where torch cannot copy."""


class ModelStateGuard:
    """Guards a model's submodules, parameters, buffers and extra state during `run_guarded`.

    It remains valid across steps, while `is_current`. The methods that run at every step iterate
    with `map`, because a Python loop over a large model takes as long as a small GPU step.
    `on_overwrite` receives the name of each tensor whose original values cannot be restored.
    """

    def __init__(
        self, model: nn.Module, on_overwrite: Callable[[str], None] = lambda _: None
    ) -> None:
        self._on_overwrite = on_overwrite
        self.modules = dict(model.named_modules())
        self._module_names = tuple(self.modules)
        self._extra_state_modules = {
            path: module
            for path, module in self.modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self.tensors: dict[str, Tensor] = {}  # strided, including those inside a subclass
        self._wrappers: dict[str, Tensor] = {}
        self._opaque_tensors: dict[str, Tensor] = {}  # compared by version only
        for path, module in self.modules.items():
            for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    self._register_tensor(_join_names(path, attribute), tensor)
        self._has_script_modules = any(
            isinstance(module, torch.jit.ScriptModule) for module in self.modules.values()
        )
        self._registries = list(map(dict, self._get_registries()))
        with DisableTorchFunction():
            self._aliases = {name: tensor.data for name, tensor in self.tensors.items()}
            self._snapshot = TensorSnapshot(self.tensors, copy_on_write=True)
            self.element_count = sum(map(Tensor.numel, self.tensors.values()))
        self._signature = self._compute_signature()
        self._extra_states: dict[str, Any] = {}
        self._pending_comparison: Callable[[], bool] | None = None

    def is_current(self) -> bool:
        """Whether the model has the same submodules and tensors, in the same memory."""
        return self._compute_signature() == self._signature

    def get_training_flags(self) -> tuple[tuple[str, ...], tuple[bool, ...]]:
        """Returns the module names, and the `training` attribute of each module."""
        return self._module_names, tuple(map(_get_training_flag, self.modules.values()))

    def run_guarded(self, function: Callable[[], _Result]) -> _Result:
        """Calls `function` once. If it changed any state, restores it and raises `PrivacyError`.

        After a `CopyOnWriteError` the guard uses eager copies, so that error does not recur.
        """
        try:
            return self._run_once(function)
        except RuntimeError as error:
            if "Materializing a storage in the loop function" not in str(error):
                raise
            with DisableTorchFunction():
                self._snapshot = TensorSnapshot(self.tensors, copy_on_write=False)
            raise CopyOnWriteError(*error.args) from error

    def run_idempotent(self, function: Callable[[], _Result]) -> _Result:
        """Like `run_guarded`, but calls `function` again after a `CopyOnWriteError`."""
        with contextlib.suppress(CopyOnWriteError):
            return self.run_guarded(function)
        return self.run_guarded(function)

    def start_comparison(self) -> None:
        """Queues the comparison of eager copies, so that a GPU gets more work before it is read.

        The model must not run between this call and the end of `run_guarded`.
        """
        flags = self._snapshot.compare_eager_copies()
        if self._extra_states:
            flags += chain(*self._compare_extra_states().values())
        self._pending_comparison = read_any_async(flags) if flags else bool

    def _run_once(self, function: Callable[[], _Result]) -> _Result:
        self._pending_comparison = None
        self._extra_states = {
            path: clone_record(module.get_extra_state())
            for path, module in self._extra_state_modules.items()
        }
        self._snapshot.capture()
        try:
            return function()
        except BaseException:
            self._pending_comparison = None  # the model may have run since it started
            raise
        finally:
            self._validate_unchanged()

    def _validate_unchanged(self) -> None:
        changes = {} if self.is_current() else self._restore_structure()
        if self._pending_comparison is None:
            self.start_comparison()
        assert self._pending_comparison is not None
        if self._pending_comparison():
            changes |= self._snapshot.revert_eager_copies() | self._restore_extra_states()
        changes |= self._snapshot.revert_lazy_clones()
        self._snapshot.release()
        self._snapshot.restore_ownership()
        if changes:
            for name, is_restored in changes.items():
                if not is_restored:
                    self._on_overwrite(self._get_outer_name(name))
            raise PrivacyError(
                f"The model writes into its own state: the forward pass changes '{min(changes)}'. "
                "The stored values get no noise, and are released with the model. Do not modify "
                "parameters or buffers in the forward pass. Make data-independent changes between "
                "steps, as in the callback of fit()."
            )

    def _register_tensor(self, name: str, tensor: Tensor) -> None:
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_wrapper and (inner_tensors := _get_inner_tensors(tensor)):
            self._wrappers[name] = tensor
            for attribute, inner_tensor in inner_tensors.items():
                self._register_tensor(f"{name}.{attribute}", inner_tensor)
        elif not is_wrapper and tensor.layout is torch.strided and not tensor.is_nested:
            self.tensors[name] = tensor
        elif not tensor.is_inference():  # which is immutable, and has no version
            self._opaque_tensors[name] = tensor

    def _get_outer_name(self, name: str) -> str:
        return next((outer for outer in self._wrappers if name.startswith(f"{outer}.")), name)

    def _get_registries(self) -> list[dict[str, Any]]:
        registries = chain.from_iterable(map(_get_module_registries, self.modules.values()))
        return [
            *(map(dict, registries) if self._has_script_modules else registries),
            *map(_get_inner_tensors, self._wrappers.values()),
        ]

    def _compute_signature(self) -> list[Any]:
        """`_registries` keeps the objects alive, so their ids are unique."""
        registries = self._get_registries()
        nonempty = list(filter(None, registries))
        signature: list[Any] = [
            *map(_get_version, self._opaque_tensors.values()),
            *map(len, registries),
            *chain.from_iterable(nonempty),
            *map(id, chain.from_iterable(map(dict.values, nonempty))),
        ]
        with DisableTorchFunction():
            for getter in _LAYOUT_GETTERS:
                signature += map(getter, self.tensors.values())
        return signature

    def _restore_structure(self) -> dict[str, bool]:
        """Returns the name of each replaced object, and whether it was restored."""
        versions = zip(self._opaque_tensors.items(), self._signature, strict=False)
        changes = {name: False for (name, tensor), old in versions if tensor._version != old}
        changes |= dict.fromkeys(self._restore_registries(), True)
        with DisableTorchFunction():
            for name, tensor in self.tensors.items():
                alias = self._aliases[name]
                if any(getter(tensor) != getter(alias) for getter in _LAYOUT_GETTERS):
                    tensor.data = alias
                    changes[name] = True
        return changes

    def _restore_registries(self) -> Iterator[str]:
        owners: list[tuple[str, Any, str | None]] = [
            *((*item, name) for item in self.modules.items() for name in _REGISTRY_NAMES),
            *((*item, None) for item in self._wrappers.items()),
        ]
        rows = zip(owners, self._registries, self._get_registries(), strict=True)
        for (path, owner, registry_name), old, new in rows:
            keys = [key for key in old | new if old.get(key, old) is not new.get(key, new)]
            if not keys and list(old) != list(new):
                keys = list(old)  # reordered
            yield from (_join_names(path, key) for key in keys)
            if keys and registry_name and isinstance(vars(owner).get(registry_name), dict):
                vars(owner)[registry_name].clear()
                vars(owner)[registry_name].update(old)
            else:  # a script module or a tensor subclass
                for key in keys:
                    setattr(owner, key, old.get(key))

    def _restore_extra_states(self) -> dict[str, bool]:
        paths = [path for path, flags in self._compare_extra_states().items() if any(flags)]
        for path in paths:
            if type(self.modules[path]).set_extra_state is not nn.Module.set_extra_state:
                self.modules[path].set_extra_state(self._extra_states[path])
        # A module's setter may be absent, or ignore its argument.
        flags = self._compare_extra_states()
        return {_join_names(path, "_extra_state"): not any(flags[path]) for path in paths}

    def _compare_extra_states(self) -> Mapping[str, list[ChangeFlag]]:
        return {
            path: compare_trees(self.modules[path].get_extra_state(), state)
            for path, state in self._extra_states.items()
        }


def _join_names(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute


def _get_inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    """Returns the tensors that hold the values of a subclass with `__torch_dispatch__`."""
    names = (
        wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else vars(wrapper)
    )
    return {name: value for name in names if isinstance(value := getattr(wrapper, name), Tensor)}
