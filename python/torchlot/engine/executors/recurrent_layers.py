"""Decides, at each call of a recurrent layer on a GPU, whether it runs on cuDNN.

Clipping has a rule for cuDNN's operator in most configurations. In the others that operator would
take one backward pass per example, so the layer runs without cuDNN, as one operator per time step.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

Method = Callable[..., Any]


class RecurrentLayerRouter:
    """Wraps the methods of a model's `nn.RNNBase` layers for the duration of a step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameter_ids: tuple[int, ...] | None = None
        self._layers: list[nn.RNNBase] = []

    @contextlib.contextmanager
    def wrap_layers(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Searches the model for layers only when its trainable `parameters` have changed."""
        if (parameter_ids := tuple(map(id, parameters))) != self._parameter_ids:
            self._layers = [m for m in self._model.modules() if isinstance(m, nn.RNNBase)]
            self._parameter_ids = parameter_ids
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                # A custom `forward` may pack its input, which the wrapper would not see.
                is_custom = _has_custom_forward(layer)
                wrapper = _call_without_cudnn if is_custom else partial(_route_forward, layer)
                # A model may call `forward` directly, which bypasses hooks.
                stack.enter_context(_wrap_method(layer, "forward", wrapper))
                # With cuDNN this reallocates the weights, which the state guard rejects as a write.
                stack.enter_context(_wrap_method(layer, "flatten_parameters", _call_without_cudnn))
            yield


def _has_custom_forward(layer: nn.RNNBase) -> bool:
    standard_methods = nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward
    return "forward" in vars(layer) or type(layer).forward not in standard_methods


@contextlib.contextmanager
def _wrap_method(layer: nn.RNNBase, name: str, wrapper: Method) -> Iterator[None]:
    instance_method = vars(layer).get(name)
    # Unlike a closure, a partial is rebound by deepcopy, so a copied layer uses its own weights.
    method = instance_method or partial(getattr(type(layer), name), layer)
    try:
        setattr(layer, name, partial(wrapper, method))
        yield
    finally:
        if instance_method is None:
            vars(layer).pop(name, None)
        else:
            setattr(layer, name, instance_method)


def _route_forward(layer: nn.RNNBase, forward: Method, /, input: Any, hx: Any = None) -> Any:
    if not _can_use_cudnn(layer, input):
        return _call_without_cudnn(forward, input, hx)
    with contextlib.ExitStack() as stack:
        # cuDNN copies weights that are not flattened, and advises a call that is disabled here.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        device_type = input.device.type
        if (
            torch.is_autocast_enabled(device_type)
            and torch.get_autocast_dtype(device_type) == torch.bfloat16
        ):
            # Autocast would run cuDNN in float16, which needs loss scaling and a synchronization.
            # So the layer runs in the dtype of its weights.
            stack.enter_context(torch.autocast(device_type, enabled=False))
            dtype = next(layer.parameters()).dtype
            input, hx = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), (input, hx))
        return forward(input, hx)


def _can_use_cudnn(layer: nn.RNNBase, input: Any) -> bool:
    return (
        layer.training  # cuDNN has no backward pass in evaluation mode
        and layer.dropout == 0  # even in one layer, cuDNN's generator synchronizes after reseeding
        and layer.proj_size == 0
        and not isinstance(input, PackedSequence)
    )


def _call_without_cudnn(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.backends.cudnn.flags` would reset cuDNN's other settings."""
    was_enabled = torch._C._get_cudnn_enabled()
    try:
        torch._C._set_cudnn_enabled(False)
        return method(*args, **kwargs)
    finally:
        torch._C._set_cudnn_enabled(was_enabled)
