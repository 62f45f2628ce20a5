"""The configure-time decisions of cmake/CudaToolchain.cmake, against stub programs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).parents[2] / "cmake/CudaToolchain.cmake"
# It accepts the host compilers whose names end in 13.
NVCC = """
case "$1 $2" in
  --version*) echo "Cuda compilation tools, release {version}, V{version}.1" ;;
  --list-gpu-arch*) printf 'compute_%s\\n' 75 80 86 89 90 100 120 ;;
  -ccbin*13) ;;
  *) echo "host_config.h: error: unsupported GNU version" >&2; exit 1 ;;
esac
"""


@pytest.fixture
def configure(tmp_path):
    """Returns a function that runs the module, and returns its exit status and output."""

    def write_program(name, body=""):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run_module(nvcc="13.0", compilers=("g++-13",), gpus=(), environment=None, **variables):
        if nvcc:
            write_program("nvcc", NVCC.format(version=nvcc))
        if gpus:
            write_program("nvidia-smi", f"printf '%s\\n' {' '.join(gpus)}")
        for name in ("g++-16", *compilers):
            write_program(name)
        script = tmp_path / "script.cmake"
        script.write_text(f"cmake_minimum_required(VERSION 4.4)\ninclude({MODULE})\n")
        defaults = {
            "TORCHLOT_CUDA": "ON",
            "TORCH_CUDA_VERSION": "13.2",
            "CMAKE_CXX_COMPILER": tmp_path / "g++-16",
            "CMAKE_IGNORE_PATH": "/usr/local/cuda;/usr/local/cuda/bin",
        }
        definitions = [f"-D{name}={value}" for name, value in (defaults | variables).items()]
        result = subprocess.run(
            [shutil.which("cmake"), *definitions, "-P", script],
            cwd=tmp_path,
            env={"PATH": str(tmp_path)} | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return result.returncode, " ".join(result.stdout.split())

    return run_module


@pytest.mark.parametrize("environment", [{}, {"CUDAHOSTCXX": "g++-16"}, {"CUDAHOSTCXX": "missing"}])
def test_finds_a_supported_host_compiler(configure, tmp_path, environment):
    status, output = configure(environment=environment)
    assert status == 0
    assert f"nvcc's host compiler: {tmp_path}/g++-13" in output
    assert ("cannot use the requested host compiler" in output) == bool(environment)


def test_prefers_the_requested_host_compiler(configure, tmp_path):
    _, output = configure(compilers=["g++-13", "own-13"], environment={"CUDAHOSTCXX": "own-13"})
    assert f"nvcc's host compiler: {tmp_path}/own-13" in output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "75-real;80-real;90"),
        ({"gpus": ["7.5"], "TORCHLOT_NATIVE": "ON"}, "75"),
        ({"gpus": ["9.0", "6.1", "8.6", "9.0"]}, "90;86"),
        ({"gpus": ["9.0"], "environment": {"TORCH_CUDA_ARCH_LIST": "native"}}, "90"),
        ({"gpus": ["9.0"], "environment": {"TORCH_CUDA_ARCH_LIST": "7.5"}}, "75-real"),
        (
            {"environment": {"TORCH_CUDA_ARCH_LIST": "7.0 8.0;9.0a 12.0+PTX"}},
            "80-real;90a-real;120",
        ),
        ({"environment": {"TORCH_CUDA_ARCH_LIST": "Turing;Ampere"}}, "75;80-real;86"),
        ({"environment": {"TORCH_CUDA_ARCH_LIST": "7.5"}, "TORCHLOT_NATIVE": "ON"}, "75-real"),
        ({"environment": {"TORCH_CUDA_ARCH_LIST": "7.5", "CUDAARCHS": "89"}}, "89"),
        ({"environment": {"CUDAARCHS": "89"}, "CMAKE_CUDA_ARCHITECTURES": "native"}, "native"),
    ],
)
def test_selects_architectures(configure, options, expected):
    status, output = configure(**options)
    assert status == 0
    assert output.endswith(f"GPU architectures: {expected}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compilers": []}, r"g\+\+-16: .*unsupported GNU version.* set CUDAHOSTCXX"),
        ({"nvcc": "12.0", "TORCH_CUDA_VERSION": "12.8"}, "12.0, but 12.1 or later .* toolkit 12.8"),
        ({"nvcc": "12.8"}, "nvcc 12.8, but torch was built with CUDA 13.2.* set CUDACXX"),
        ({"environment": {"CUDACXX": "missing"}}, "`missing --version` reported no nvcc release"),
        ({"environment": {"TORCH_CUDA_ARCH_LIST": "sm_90"}}, "invalid entry 'sm_90'"),
        ({"gpus": ["6.1"]}, "no architecture of sm_75 or later"),
        ({"gpus": ["13.0"]}, "does not support sm_130 .* Upgrade"),
    ],
)
def test_unusable_toolchain_fails_with_the_fix(configure, options, message):
    status, output = configure(**options)
    assert status != 0
    assert re.search(f"{message}.*-DTORCHLOT_CUDA=OFF", output)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"TORCHLOT_CUDA": "OFF"}, "TORCHLOT_CUDA is OFF"),
        ({"TORCH_CUDA_VERSION": ""}, "the installed torch has no CUDA support"),
        ({"TORCHLOT_NATIVE": "ON"}, "nvidia-smi lists no GPU"),
        ({"nvcc": None}, "nvcc was not found"),
        ({"nvcc": None, "gpus": ["9.0"]}, "nvcc was not found"),
    ],
)
def test_build_without_cuda_reports_the_reason(configure, options, reason):
    status, output = configure(**options)
    assert status == 0
    assert f"building without CUDA, because {reason}" in output
    assert ("CMake Warning" in output) == ("gpus" in options)
