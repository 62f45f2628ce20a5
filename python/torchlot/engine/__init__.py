"""The private step."""

from torchlot.engine.arguments import validate_argument_types
from torchlot.engine.privacy_engine import PrivacyEngine
from torchlot.engine.state import read_ledger

__all__ = ["PrivacyEngine", "read_ledger", "validate_argument_types"]
