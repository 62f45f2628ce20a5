"""Importing, and the build's detection of torch. `make package-check` tests full installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchlot

FIND_TORCH = Path(__file__).parents[2] / "cmake/find_torch.py"


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("fault", ["minor version", "missing library"])
def test_a_build_for_another_torch_names_both_versions_and_the_fix(tmp_path, fault):
    package = tmp_path / "torchlot"
    shutil.copytree(
        Path(torchlot.__file__).parent, package, ignore=shutil.ignore_patterns("libtorchlot.*")
    )
    major, minor, _ = torch.__version__.split(".", 2)
    built_with = f"{major}.{int(minor) - (fault == 'minor version')}.9+other"
    (package / "torch_version.txt").write_text(built_with)
    error = run_python("-c", "import torchlot", cwd=tmp_path).stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert all(part in error for part in (built_with, torch.__version__, "pip install"))
    assert ("libtorchlot" in error) == (fault == "missing library")


class FakeCudaTensor(torch.Tensor):
    """It has no memory, so it needs no GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, *shape, **options):
        return cls._make_wrapper_subclass(cls, shape, device="cuda:0", **options)

    @classmethod
    def __torch_dispatch__(cls, func, *_):
        pytest.fail(f"{func} was called on a tensor that should have been rejected")


CALLS = {
    "segment_reduce": lambda x, indices: torchlot.segment_reduce(x, indices),
    "example_norms": lambda x, _: torchlot.example_norms([x]),
    "clipped_sum": lambda x, _: torchlot.clipped_sum([x], 1.0),
    "pad_to_multiple": lambda _, indices: torchlot.pad_to_multiple(indices),
    "add_noise_": lambda x, _: torchlot.add_noise_(x, 1.0),
    "GaussianNoise": lambda x, _: torchlot.GaussianNoise().add_(x, 1.0),
    "clipped_grad's params": lambda x, _: torchlot.clipped_grad(torch.ones(3), x, 1.0),
    "clipped_grad's losses": lambda x, _: torchlot.clipped_grad(x, torch.ones(3), 1.0),
}


@pytest.mark.parametrize("call_name", CALLS)
def test_build_without_cuda_reports_how_to_rebuild(call_name):
    if b"libc10_cuda.so" in Path(torchlot.library_path()).read_bytes():
        pytest.skip("this build has CUDA")
    x, indices = FakeCudaTensor(3), FakeCudaTensor(2, dtype=torch.long)
    # Without Python dispatch they reach the same kernels as real CUDA tensors.
    with (
        torch._C._DisableTorchDispatch(),
        pytest.raises(ValueError, match=r"is on cuda:0, .* nvcc .* pip install"),
    ):
        CALLS[call_name](x, indices)


def test_import_loads_no_slow_dependency():
    program = (
        "import sys, torch; old = set(sys.modules); import torchlot; print(*set(sys.modules) - old)"
    )
    added = run_python("-c", program, check=True).stdout.split()
    slow_imports = (
        "dp_accounting",
        "scipy",
        "matplotlib",
        "sklearn",
        "sympy",
        "torch._dynamo",
        "torch._inductor",
    )
    assert "torchlot._C" in added
    assert not [name for name in added if name.startswith(slow_imports)]


def test_the_build_finds_the_torch_that_isolation_hides(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(site)!r})")
    isolated = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONNOUSERSITE": "1"}

    def find_torch():
        return subprocess.check_output(
            [tmp_path / "env/bin/python", FIND_TORCH], env=isolated, text=True
        )

    def install_torch(directory, version):
        (directory / "torch").mkdir()
        (directory / "torch/__init__.py").touch()
        (directory / "torch/version.py").write_text(f"__version__ = {version!r}")
        return f"{directory.resolve() / 'torch'};{version}\n"

    assert find_torch() == ""
    assert install_torch(site, "2.12.1+cpu") == find_torch()
    # A torch in the build environment takes precedence.
    assert install_torch(tmp_path, "2.13.0") == find_torch()
