"""The format of an engine's saved state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchlot._core import add_error_context
from torchlot.mechanisms import Ledger

STATE_KIND = "torchlot engine"
STATE_FORMAT = 1


class ParsedState(NamedTuple):
    """A saved state that an engine has validated."""

    values: Mapping[str, Any]
    source: str  # its name in error messages
    ledger: Ledger
    sampler_position: int


def read_ledger(state: Mapping[str, Any], source: str) -> Ledger:
    with add_error_context(source):
        return Ledger.from_state(state["ledger"], len(state["loader"]["sizes"]))
