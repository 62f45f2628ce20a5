"""A dispatch mode that makes a row's values independent of its batch, if the model's are."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchlot.validation.precision import HALF_DTYPES, widen_value
from torchlot.validation.random_stubs import RANDOM_OP_STUBS, Arguments, QuantileSource

# Attention, dropout and RReLU sample internally. These arguments make them deterministic.
_ARGUMENT_OVERRIDES = {"dropout_p": 0.0, "train": False, "lower": 0.2, "upper": 0.2}
# These neither round nor sum, or they refer to their argument's memory.
_EXACT_OPS = (
    "_to_copy",
    "copy_",
    "clone",
    "cat",
    "empty",
    "new_",
    "set_",
    "resize",
    "embedding.",
    "_unsafe_view",
)


class _OpInfo(NamedTuple):
    argument_names: list[str]
    is_random: bool
    alias_indices: frozenset[int]  # of the arguments that it writes to or returns a view of
    is_view: bool
    may_round: bool


@functools.cache
def _get_op_info(func: Any) -> _OpInfo:
    arguments = func._schema.arguments
    names = [argument.name for argument in arguments]
    is_random = torch.Tag.nondeterministic_seeded in func.tags or "dropout_p" in names
    aliases = frozenset(index for index, argument in enumerate(arguments) if argument.alias_info)
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    may_round = not is_view and not func.__name__.startswith(_EXACT_OPS)
    return _OpInfo(names, is_random or "dropout_state" in names, aliases, is_view, may_round)


class DeterministicMode(TorchDispatchMode):
    """Takes random samples from `source`, and limits the rounding that depends on the batch.

    With `widens`, half-precision operands and casts become float32, which also cancels autocast.
    With `rounds_once`, each operator is computed in float64 and then rounded, so that neither its
    kernel nor its summation order affects the result.
    """

    def __init__(self, source: QuantileSource, *, widens: bool, rounds_once: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.source = source
        self.widens = widens
        self.rounds_once = rounds_once
        self._dtypes = {torch.float64}
        self._last_sample: Tensor | None = None

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding can explain."""
        epsilons = (torch.finfo(dtype).eps for dtype in self._dtypes if dtype.is_floating_point)
        return float(max(epsilons) ** 0.5)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(
            each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types
        ):
            return NotImplemented  # the subclass calls operators on plain tensors, in this mode
        info, kwargs = _get_op_info(func), kwargs or {}
        if info.is_view:
            return func(*args, **kwargs)
        if self.widens:
            args, kwargs = _widen_arguments(info, args, kwargs)
        if info.is_random:
            arguments = dict(zip(info.argument_names, args, strict=False)) | kwargs
            return self._run_random_op(func, info, arguments)
        if args and args[0] is self._last_sample and func.overloadpacket is torch.ops.aten.sort:
            # Sorting samples gives a random permutation. Equal ones would give the identity.
            values, indices = func(*args, **kwargs)
            dim = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            return values, indices.roll(1, dim)
        if self.rounds_once and info.may_round:
            return self._run_in_float64(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not self.rounds_once:
            self._record_dtype(result.dtype, is_rounded_once=self.widens)
        return result

    def _record_dtype(self, dtype: torch.dtype, *, is_rounded_once: bool) -> None:
        self._dtypes.add(torch.float32 if is_rounded_once and dtype.itemsize < 4 else dtype)

    def _run_in_float64(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        # The conversion comes first, because the operator may write to its arguments.
        wide_args, wide_kwargs = tree_map_only(Tensor, _copy_to_float64, (args, kwargs))
        result = func(*args, **kwargs)
        outputs, wide_outputs = tree_leaves(result), None
        if func.namespace == "aten" and any(map(_is_floating, outputs)):
            try:
                wide_outputs = tree_leaves(func(*wide_args, **wide_kwargs))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                pass  # it has no float64 kernel
        for index, output in enumerate(outputs):
            if _is_floating(output):
                is_rounded_once = wide_outputs is not None
                self._record_dtype(output.dtype, is_rounded_once=is_rounded_once or self.widens)
                if wide_outputs and _is_floating(wide_outputs[index]):
                    output.copy_(wide_outputs[index])
        return result

    def _run_random_op(self, func: Any, info: _OpInfo, arguments: Arguments) -> Any:
        names, name = info.argument_names, func.overloadpacket.__name__
        # cuDNN's recurrent layers have no backward pass if `train` is false.
        overrides = {"dropout": 0.0} if "dropout_state" in names else _ARGUMENT_OVERRIDES
        arguments = {**arguments, **{key: overrides[key] for key in overrides if key in names}}
        result = func(**arguments)
        if func is torch.ops.aten.bernoulli_.float:
            self.source.has_dropout = True
            keep_probability = arguments.get("p", 0.5)
            drops_all = self.source.variant.drops_all
            return result.fill_(keep_probability == 1 if drops_all else keep_probability > 0)
        if name not in RANDOM_OP_STUBS:
            for output in filter(_is_floating, tree_leaves(result)):
                self._record_dtype(output.dtype, is_rounded_once=self.widens)
            return result
        value = RANDOM_OP_STUBS[name](arguments, self.source.get_quantile(name))
        if isinstance(value, Tensor):
            return result.copy_(value)
        self._last_sample = result
        return result.fill_(value)


def _widen_arguments(info: _OpInfo, args: Any, kwargs: Arguments) -> tuple[Any, Arguments]:
    if kwargs.get("dtype") in HALF_DTYPES:
        kwargs = {**kwargs, "dtype": torch.float32}
    if not info.alias_indices:
        return [*map(widen_value, args)], kwargs
    if any(getattr(out, "dtype", None) in HALF_DTYPES for out in (*args[:1], kwargs.get("out"))):
        return args, kwargs
    return [a if i in info.alias_indices else widen_value(a) for i, a in enumerate(args)], kwargs


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.is_floating_point()


def _copy_to_float64(tensor: Tensor) -> Tensor:
    """Copies other dtypes too, because the operator runs twice."""
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
