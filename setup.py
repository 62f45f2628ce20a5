"""Delegates the build to CMake, and pins the package to the torch that it is built against."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
ANY_TORCH = "torch>=2.11"
# The demo's data comes with scikit-learn.
DEPENDENCIES = [
    # 0.7.0 cannot be installed beside torch: it pins typing-extensions~=4.9.0, and torch 2.16
    # requires 4.15 or later. Excluding it saves the installer from backtracking.
    "dp-accounting>=0.6,!=0.7.0",
    "numpy",
    "scikit-learn",
    "scipy",
    "tqdm",
    "typing-extensions>=4.4",
]


class CMakeBuild(build_ext):
    def run(self) -> None:
        # An editable install shares the Makefile's build directory, and is incremental. Any other
        # discards the CMake cache, since its tools may differ from the previous build's.
        build_directory = ROOT / "build" / ("cmake" if self.editable_mode else "package")
        options = [] if self.editable_mode else ["--fresh"]
        options += [
            f"-DPython_EXECUTABLE={sys.executable}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        package_directory = Path(self.get_ext_fullpath("torchlot._C")).parent.resolve()
        job_count = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        for arguments in (
            ["-S", ROOT, "-B", build_directory, "-G", "Ninja", *options],
            ["--build", build_directory, "--target", "_C", "--parallel", job_count],
            ["--install", build_directory, "--prefix", package_directory],
        ):
            subprocess.run(["cmake", *arguments], check=True)


def get_torch_requirement() -> str | None:
    """Pins the installed torch's minor version, which determines the ABI. None without torch."""
    root_and_version = subprocess.check_output(
        [sys.executable, ROOT / "cmake/find_torch.py"], text=True
    )
    if not root_and_version:
        return None
    major, minor, *_ = root_and_version.rpartition(";")[2].split(".")
    return f"torch=={major}.{minor}.*"


# With no torch, pip fetches one for the build, and then runs this again.
torch_requirement = get_torch_requirement()
setup(
    setup_requires=[] if torch_requirement else [ANY_TORCH],
    install_requires=[torch_requirement or ANY_TORCH, *DEPENDENCIES],
    ext_modules=[Extension("torchlot._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
