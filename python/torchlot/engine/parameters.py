"""Determines which parameters a step trains."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchlot._core import Parameters

# As from `parameters()` or `named_parameters()`, or a function that returns the current ones.
ParameterSource = (
    Iterable[Tensor | tuple[str, Tensor]] | Callable[[], Iterable[Tensor | tuple[str, Tensor]]]
)


class ParameterSelector:
    """Selects the requested parameters that require a gradient. The default is all of the model's.

    The result follows the model's order, so that seeded noise does not depend on the order of the
    request. It is cached until the request, a `requires_grad` flag or the module tree changes.
    """

    def __init__(self, model: nn.Module, default_source: ParameterSource | None) -> None:
        self._model = model
        self._default_source = self._source = _materialize_source(default_source)
        self._modules = [model]
        self._model_parameters: dict[str, Tensor] = {}
        self._model_signature: object = None
        self._request_signature: object = None
        self._selected: Parameters = {}

    def set_source(self, source: ParameterSource | None) -> None:
        """None selects the constructor's source."""
        self._source = self._default_source if source is None else _materialize_source(source)

    def get_device(self) -> torch.device:
        """Not cached, because the model can be moved."""
        requested = self._get_requested(self._model.parameters())
        return next((p.device for p in requested if p.requires_grad), torch.device("cpu"))

    def select_parameters(self) -> Parameters:
        if self._get_model_signature() != self._model_signature:
            # These references keep the objects alive, so the ids in the signatures stay unique.
            self._modules = list(self._model.modules())
            self._model_parameters = dict(self._model.named_parameters())
            self._model_signature, self._request_signature = self._get_model_signature(), None
        requested = self._get_requested(self._model_parameters.values())
        signature = [(id(parameter), parameter.requires_grad) for parameter in requested]
        if signature != self._request_signature:
            self._update_selection(requested)
            self._request_signature = signature
        return self._selected

    def _get_requested(self, model_parameters: Iterable[Tensor]) -> Iterable[Tensor]:
        if self._source is None:
            return model_parameters
        return _list_tensors(self._source()) if callable(self._source) else self._source

    def _get_model_signature(self) -> list[tuple[str, int]]:
        """Changes when any cached module gains, loses or replaces a parameter or a submodule."""
        return [
            (name, id(member))
            for module in self._modules
            for members in (module._parameters, module._modules)
            for name, member in members.items()
        ]

    def _update_selection(self, requested: Iterable[Tensor]) -> None:
        model_ids, trained_ids = set(map(id, self._model_parameters.values())), set()
        for index, parameter in enumerate(requested):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    "model has uninitialized lazy parameters: call it once on synthetic input"
                )
            if id(parameter) not in model_ids:
                raise ValueError(
                    f"parameters= or the optimizer holds a parameter of shape "
                    f"{list(parameter.shape)}, at index {index}, that the model lacks: take them "
                    "from model.parameters(), once the model is complete"
                )
            if parameter.requires_grad:
                trained_ids.add(id(parameter))
        if not trained_ids:
            raise ValueError(
                "The model, parameters= or the optimizer holds no parameter that requires a "
                "gradient: unfreeze at least one"
            )
        for parameter in self._selected.values():
            if not parameter.requires_grad:
                parameter.grad = None  # an optimizer would apply its last gradient at every step
        self._selected = {n: p for n, p in self._model_parameters.items() if id(p) in trained_ids}


def _materialize_source(
    source: ParameterSource | None,
) -> list[Tensor] | Callable[[], Iterable[Tensor | tuple[str, Tensor]]] | None:
    """A generator can be read only once. A module is callable, but is not a source."""
    if source is None or (callable(source) and not isinstance(source, nn.Module)):
        return source
    return _list_tensors(source)


def _list_tensors(items: object) -> list[Tensor]:
    if isinstance(items, Tensor) or not isinstance(items, Iterable):
        items = [items]
    tensors: list[Any] = [item[-1] if type(item) is tuple else item for item in items]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"parameters contains a {type(tensor).__name__}: pass tensors, as from "
                "model.parameters()"
            )
    return tensors
