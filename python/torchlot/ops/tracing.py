"""Tracing and compiler support for noise. torch_ext/ops/add_noise.cpp gives the reasons."""

from typing import NoReturn

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._library.effects import EffectType
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from torchlot._core import PrivacyError


def _infer_noised_outputs(
    tensors: list[Tensor], std: float, scale: float, handle: int | None
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]


torch.library.register_fake("torchlot::_noised", _infer_noised_outputs)
# Calls with an ordered effect pass a token from one to the next. So no two have equal arguments,
# none has only constant ones, and they keep their order.
torch.library._register_effectful_op("torchlot::_noised", EffectType.ORDERED)


def _reject_vmap(*_: object) -> NoReturn:
    raise PrivacyError("Under vmap, rows could share their noise: add it to vmap's result")


# These cover compiled code and direct calls of the operator.
torch.library.impl("torchlot::add_noise_", "FuncTorchVmapMode", _reject_vmap)
torch.library.impl("torchlot::_noised", "FuncTorchVmapMode", _reject_vmap)


def validate_noise_tracing(tensors: list[Tensor]) -> None:
    """Rejects the transforms that would silently drop, share or constant-fold the noise."""
    if torch.compiler.is_compiling():
        return
    for level in get_interpreter_stack() or ():
        if level.key() == TransformType.Vmap:
            _reject_vmap()
    if torch._C._get_tracing_state() and any(map(_is_constant_of_trace, tensors)):
        raise PrivacyError(
            "torch.jit.trace does not follow this tensor, so its graph would lose the noise: use "
            "detach() and not .data, on a tensor that the traced code receives or creates"
        )
    if is_fx_symbolic_tracing() and any(isinstance(tensor, Tensor) for tensor in tensors):
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is None:  # make_fx records every operator
            raise PrivacyError(
                "torch.fx.symbolic_trace treats this tensor as a constant, so its graph would "
                "repeat one noise sample: compute it from an input, or use torch.export"
            )


def _is_constant_of_trace(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    node = torch._C._get_value_trace(base).node()  # type: ignore[attr-defined]
    # Follows aliases upstream. `torch.tensor` is recorded as a constant and a `to` that copies it.
    while "(Tensor(a" in node.schema() and node.kind() != "aten::to":
        node = node.inputsAt(0).node()
    return bool(node.kind() == "prim::Constant")


def add_noise_in_graph(tensors: list[Tensor], std: float, scale: float, handle: int | None) -> None:
    """Records the operators that `_C.GaussianNoise.add_` does. Dynamo cannot trace into `_C`."""
    targets = [tensor.detach() for tensor in tensors]
    if targets:
        results = torch.ops.torchlot._noised(targets, std, scale, handle)
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
