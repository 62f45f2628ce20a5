"""Runs a model in float32 or better, so that one tolerance serves every precision."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

HALF_DTYPES = (torch.float16, torch.bfloat16)

# Frozen tensors beyond this total are widened by each operator that reads them, to save memory.
_MAX_WIDENED_FROZEN_BYTES = 2**28
_FLOAT32_KERNELS = [(b, op) for b in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def widen_value(value: Any) -> Any:
    """Converts half-precision tensors and dtypes to float32, also inside a list."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    if type(value) is list:
        return [*map(widen_value, value)]
    return torch.float32 if type(value) is torch.dtype and value in HALF_DTYPES else value


@contextlib.contextmanager
def widen_state(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Converts half-precision `tensors` to float32 in place, and disables TF32 and its like."""
    halves = {
        t: t.data for t in tensors if type(t) in (Tensor, nn.Parameter) and t.dtype in HALF_DTYPES
    }
    try:
        frozen_bytes = 0
        for tensor in sorted(halves, key=Tensor.numel):
            frozen_bytes += 0 if tensor.requires_grad else tensor.nbytes
            if tensor.requires_grad or frozen_bytes <= _MAX_WIDENED_FROZEN_BYTES:
                tensor.data = tensor.data.float()
        with _disable_reduced_float32():
            yield
    finally:
        for tensor, original in halves.items():
            tensor.data = original


@contextlib.contextmanager
def select_float64_kernels() -> Iterator[None]:
    """Avoids fused attention and recurrent layers, which cannot be repeated in float64."""
    had_mkldnn, had_cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(had_mkldnn)
        torch._C._set_cudnn_enabled(had_cudnn)


@contextlib.contextmanager
def _disable_reduced_float32() -> Iterator[None]:
    """Changes the legacy matmul setting too, whose getters raise if the two disagree."""
    settings = {kernel: torch._C._get_fp32_precision_getter(*kernel) for kernel in _FLOAT32_KERNELS}
    reduced = {kernel: value for kernel, value in settings.items() if value in ("tf32", "bf16")}
    matmul_precision = "highest"
    with contextlib.suppress(RuntimeError):  # the user has set only the new one
        matmul_precision = torch.get_float32_matmul_precision()
    if matmul_precision != "highest":
        reduced |= {kernel: value for kernel, value in settings.items() if "matmul" in kernel}
    try:
        if matmul_precision != "highest":
            torch.set_float32_matmul_precision("highest")
        for kernel in reduced:
            torch._C._set_fp32_precision_setter(*kernel, "ieee")
        yield
    finally:
        if matmul_precision != "highest":
            torch.set_float32_matmul_precision(matmul_precision)
        for kernel, value in reduced.items():
            torch._C._set_fp32_precision_setter(*kernel, value)
