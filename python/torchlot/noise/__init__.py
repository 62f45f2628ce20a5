"""Secure Gaussian noise."""

from torchlot.noise.gaussian import GaussianNoise

__all__ = ["GaussianNoise"]
