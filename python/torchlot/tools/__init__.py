"""Audit, budget and simulation reports, and the command line."""

from torchlot.tools.auditing import Audit, audit
from torchlot.tools.budgeting import Budget, budget
from torchlot.tools.simulation import Simulation, simulate

__all__ = ["Audit", "Budget", "Simulation", "audit", "budget", "simulate"]
