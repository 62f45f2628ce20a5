"""Noise mechanisms, and the ledger and budget that account for them."""

from torchlot.mechanisms.base import Mechanism
from torchlot.mechanisms.budget import PrivacyBudget
from torchlot.mechanisms.dpsgd import DPSGD
from torchlot.mechanisms.ledger import Ledger, create_run_id

__all__ = ["DPSGD", "Ledger", "Mechanism", "PrivacyBudget", "create_run_id"]
