"""Rejects models that communicate with other ranks."""

from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from torchlot._core import LossFunction, PrivacyError

# Matched by name, because importing FSDP takes a second.
_WRAPPER_NAMES = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")


def validate_no_parallel_wrappers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for base_class in type(module).__mro__:
            if base_class.__name__ in _WRAPPER_NAMES:
                raise PrivacyError(
                    f"{f'Module {name!r}' if name else 'model'} is a {base_class.__name__}, which "
                    "averages gradients before they are clipped. Remove the wrapper, or pass its "
                    ".module: torchlot distributes each batch over the ranks itself."
                )


def forbid_collectives(loss_fn: LossFunction) -> LossFunction:
    """Wraps `loss_fn`, so that a collective in it raises before anything is sent.

    Intercepting every operator is slow, so this applies only under the independence test's dispatch
    mode. A trial precedes the first forward pass, and ranks run tests at different steps.
    """

    def compute_losses(model: Any, data: Any) -> Tensor:
        if _get_current_dispatch_mode() is None:
            return loss_fn(model, data)
        with _NoCollectivesMode():  # type: ignore[no-untyped-call]
            return loss_fn(model, data)

    return compute_losses


class _NoCollectivesMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise PrivacyError(
                f"The model or loss_fn calls the collective {func}. That can make examples depend "
                "on those of other ranks, and ranks call loss_fn different numbers of times. "
                "Remove the call, and any DistributedDataParallel. Compute metrics of public data "
                "between steps, as in fit()'s callback."
            )
        return func(*args, **kwargs or {})
