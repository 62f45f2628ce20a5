"""Counts the launches and memory traffic of a GPU step, without a GPU.

The CUDA shim of the tests makes torch's meta device take the GPU code paths. A meta tensor cannot
be read, so a step that synchronized to read a value would raise. `DPTrainer` reads values in its
validation, so the private step here is `clipped_grad`, noise and the optimizer. Bytes are those of
torch's operators and the noise: the shim does not report the traffic of the other kernels.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchlot
from gpu_workloads import GPU_WORKLOADS
from timing import Row, format_status, print_table

BENCHMARKS = ["launches"]
SHIM_PATH = Path(__file__).parents[1] / "build/cmake/tests/shim/libtorchlot_shim.so"
# Private launches over plain launches.
TARGETS = {"mlp": 1.5, "bert-32": 1.15}
TENSORS_PER_NOISE_LAUNCH = 128

aten = torch.ops.aten
# They launch nothing, although their schemas do not declare a view.
_ALLOCATIONS_AND_VIEWS = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
}


class LaunchCounter(TorchDispatchMode):
    """Counts each of torch's operators as one launch that reads and writes each tensor once."""

    def __init__(self) -> None:
        super().__init__()
        self.launch_count = self.byte_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_metadata_only = (
            operator.is_view
            or torch.Tag.inplace_view in operator.tags
            or operator.overloadpacket in _ALLOCATIONS_AND_VIEWS
        )
        leaves = tree_leaves((args, kwargs, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_meta]
        if tensors and operator.namespace == "aten" and not is_metadata_only:
            self.launch_count += 1
            self.byte_count += sum(tensor.nbytes for tensor in tensors)
        return result


def apply_fused_adamw(parameters: list[Tensor], grads: list[Tensor]) -> None:
    """`torch.optim.AdamW(fused=True)` rejects the meta device, so this calls its two operators."""
    first_moments, second_moments = ([*map(torch.empty_like, parameters)] for _ in range(2))
    steps = [parameter.new_empty(()) for parameter in parameters]
    options = {"lr": 1e-5, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    with torch.no_grad():
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            *(parameters, grads, first_moments, second_moments, [], steps),
            **options,
            amsgrad=False,
            maximize=False,
        )


def compute_plain_grads(losses: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    return list(torch.autograd.grad(losses.mean(), parameters))


def compute_private_grads(losses: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    mask = torch.empty_like(losses, dtype=torch.bool)
    return torchlot.clipped_grad(losses, parameters, 1.0, mask)


def count_step(
    model: nn.Module,
    data: list[Tensor],
    compute_grads: Callable[[Tensor, list[Tensor]], list[Tensor]],
) -> tuple[int, int, int]:
    """Returns torch's launch count, torchlot's launch count, and the bytes that torch moves."""
    parameters = list(model.parameters())
    torch.ops.torchlot_shim.take_launch_count()
    with LaunchCounter() as counter:
        output = model(data[0])
        logits = getattr(output, "logits", output)
        losses = nn.functional.cross_entropy(logits, data[1], reduction="none")
        apply_fused_adamw(parameters, compute_grads(losses, parameters))
    return counter.launch_count, torch.ops.torchlot_shim.take_launch_count(), counter.byte_count


def measure_row(name: str) -> Row:
    workload = GPU_WORKLOADS[name]
    with torch.device("meta"):
        model, data = workload.create_model(), list(workload.create_data(workload.batch_size))
    plain_count, _, plain_bytes = count_step(model, data, compute_plain_grads)
    operator_count, kernel_count, private_bytes = count_step(model, data, compute_private_grads)
    # On meta tensors, GaussianNoise takes its tracing path, so its cost is added by formula.
    parameter_bytes = [parameter.nbytes for parameter in model.parameters()]
    kernel_count += math.ceil(len(parameter_bytes) / TENSORS_PER_NOISE_LAUNCH)
    private_bytes += 2 * sum(parameter_bytes)
    ratio = (operator_count + kernel_count) / plain_count
    return [
        f"{workload.description}, batch {workload.batch_size}",
        f"{plain_count:,}",
        f"{operator_count:,} + {kernel_count:,}",
        f"{ratio:.2f}",
        f"{TARGETS[name]:.2f}, {format_status(ratio <= TARGETS[name])}",
        f"{private_bytes / plain_bytes:.2f}",
    ]


def print_report(_names: list[str]) -> None:
    torch.ops.load_library(SHIM_PATH)
    torch.ops.torchlot_shim.use_meta_as_gpu(True)
    try:
        print_table(
            "Launches of a float32 GPU step with fused AdamW, counted on the meta device",
            ["Workload", "Plain", "Private: torch + torchlot", "Ratio", "Target", "Bytes ratio"],
            map(measure_row, TARGETS),
        )
    finally:
        torch.ops.torchlot_shim.use_meta_as_gpu(False)
