"""The data sources of a mixture."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torchlot._core import validate_integer

_MAX_STREAMS = 10**6


@dataclass(frozen=True)
class Stream:
    """One data source of `size` examples.

    Its mixture weight is its `proportion` (relative; set on all streams or none), or else its
    examples per epoch: `size * repeat`, `choose`, or by default `size`.
    """

    size: int
    _: KW_ONLY
    proportion: float | None = None
    repeat: float | None = None
    choose: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not (self.name is None or _is_utf8_string(self.name)):
            raise ValueError(f"a Stream's name is {self.name!r}: use a string that is valid UTF-8")
        label = "Stream" if self.name is None else f"stream {self.name!r}"
        size = validate_integer(f"the size of {label}", self.size, minimum=0)
        object.__setattr__(self, "size", size)
        if self.choose is not None:
            choose = validate_integer(f"choose of {label}", self.choose, minimum=0)
            object.__setattr__(self, "choose", choose)
        # The sampler validates their range, since it can refer to an unnamed stream by index.
        for option, weight in (("proportion", self.proportion), ("repeat", self.repeat)):
            if weight is not None and not hasattr(weight, "__float__"):
                raise ValueError(f"{label} has {option}={weight!r}: use a number")


def _is_utf8_string(value: Any) -> bool:
    """Python decodes invalid bytes in arguments and file names to unencodable surrogates."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def validate_streams(streams: Any) -> tuple[Stream, ...]:
    """Converts a sampler's `streams` argument to a tuple."""
    if isinstance(streams, Stream):
        return (streams,)
    if not isinstance(streams, Sequence):
        return (Stream(validate_integer("streams, the dataset's size,", streams)),)
    if len(streams) > _MAX_STREAMS:
        raise ValueError(
            f"streams has {len(streams):,} items, above the limit of {_MAX_STREAMS:,}: pass "
            "len(dataset), or merge the sources that are sampled at the same rate"
        )
    if not all(isinstance(stream, Stream) for stream in streams):
        raise ValueError(
            f"streams is a {type(streams).__name__} with an item that is not a Stream: "
            "pass len(dataset), or a torchlot.Stream for each source"
        )
    return tuple(streams)
