"""Loads the compiled code, once it is known to match the torch that is running."""

from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]

# For CMAKE_PREFIX_PATH, so that a C++ project can call find_package(torchlot).
cmake_prefix_path = str(_PACKAGE / "share" / "cmake")


def _mismatch(built_with: str, running: str) -> str:
    return (
        f"torchlot was built against torch {built_with}, but torch {running} is installed. "
        "Rebuild it from its source directory: "
        "pip install --force-reinstall --no-deps --no-cache-dir ."
    )


def check_torch_version(built_with: str, running: str) -> None:
    if built_with.split(".")[:2] != running.split(".")[:2]:
        raise ImportError(_mismatch(built_with, running))


def library_path() -> str:
    """The shared library that holds every operator and TorchScript class. It needs no Python."""
    return str(next(_PACKAGE.glob("libtorchlot.*")))


_BUILT_WITH = (_PACKAGE / "torch_version.txt").read_text().strip()
check_torch_version(_BUILT_WITH, torch.__version__)

try:
    from torchlot import _C
    from torchlot._C import PrivacyError
except ImportError as error:
    # Builds of one version differ too: CUDA kernels do not load under a CPU-only torch.
    raise ImportError(f"{error}. {_mismatch(_BUILT_WITH, torch.__version__)}") from error

__all__ = ["_C", "PrivacyError", "cmake_prefix_path", "library_path"]
