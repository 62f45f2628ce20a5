"""Validation and conversion of the numbers and states that users pass in."""

import contextlib
import math
import numbers
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torchlot._core.native import _C

_INT64_MAX = 2**63 - 1


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: int = _INT64_MAX) -> int:
    """Returns `value` as an int. An integral float, such as 1e6, is accepted."""
    if not (_is_number(value) and minimum <= value <= maximum and value == int(value)):
        limit = f" and at most {maximum:,}" if _is_number(value) and value > maximum else ""
        raise ValueError(f"{name} is {value!r}: use an integer, at least {minimum}{limit}")
    return int(value)


def validate_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    is_finite = _is_number(value) and math.isfinite(value)
    if not (is_finite and (value > 0 or (allow_zero and value == 0))):
        expected = "that is not negative" if allow_zero else "above zero"
        raise ValueError(f"{name} is {value!r}: use a finite number {expected}")
    return float(value)


def validate_clip_norm(max_grad_norm: Any) -> float:
    if validate_positive("max_grad_norm", max_grad_norm) < _C.MIN_CLIP_NORM:
        raise ValueError(f"max_grad_norm is {max_grad_norm!r}: use at least {_C.MIN_CLIP_NORM:g}")
    return float(max_grad_norm)


def validate_delta(delta: Any) -> float:
    if not (_is_number(delta) and 0 < delta < 1):
        raise ValueError(
            f"delta is {delta!r}: use a number between 0 and 1, well below 1 / len(dataset), such "
            "as 1e-5"
        )
    return float(delta)


def key_from_seed(seed: int) -> list[int]:
    """Eight 32-bit words, so that a long secret seed keeps its entropy."""
    if not isinstance(seed, numbers.Integral):
        raise ValueError(f"seed is {seed!r}: use an integer, or None for a key from the system")
    return _C.key_from_seed(operator.index(seed))


def validate_state_format(source: str, state: Any, kind: str, version: int) -> None:
    """Checks the `kind` and `format` keys of a saved state. Errors refer to it as `source`."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise ValueError(
            f"{source} is not the state of a {kind}: pass the result of its state_dict()"
        )
    if state.get("format") != version:
        raise ValueError(
            f"{source} has format {state.get('format')}, and this release reads format {version}: "
            "upgrade torchlot"
        )


@contextlib.contextmanager
def add_error_context(source: str) -> Iterator[None]:
    """Names `source`, a saved state or its file, in errors that arise from reading it."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{source} is corrupt, or has another configuration: {error!r}") from error
    except (ValueError, RuntimeError) as error:
        error_type = ValueError if isinstance(error, ValueError) else RuntimeError
        raise error_type(f"{source} is incompatible with this run: {error}") from error


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
