"""Builds examples/cpp against the installed package, and runs it with no Python in the process."""

import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import torchlot
import torchscript
from deployed import (
    AllOperators,
    GeneratorProbe,
    NoiseProbe,
    assert_all_distinct,
    make_operator_inputs,
)

pytestmark = torchscript.ignore_warnings

ROOT = Path(__file__).parents[3]


def configure_example(build, *options):
    prefix = f"-DCMAKE_PREFIX_PATH={torchlot.cmake_prefix_path}"
    command = ["cmake", "-S", ROOT / "examples/cpp", "-B", build, "-G", "Ninja", prefix, *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def program_directory():
    # A persistent directory keeps the build incremental.
    build = ROOT / f"build/example-{torch.__version__}"
    result = configure_example(build, "-Utorchlot_DIR")
    assert result.returncode == 0, result.stderr
    subprocess.run(["cmake", "--build", build], check=True)
    return build


@pytest.mark.parametrize("model_type", ["nn", "TorchScript"])
def test_training_converges_unless_the_noise_is_large(program_directory, model_type, tmp_path):
    def run_training(noise_multiplier):
        output = subprocess.check_output(
            [program_directory / "train", noise_multiplier, *model], text=True
        )
        return {name: float(value) for name, value in map(str.split, output.splitlines())}

    model = []
    if model_type == "TorchScript":
        model = [tmp_path / "model.pt"]
        torchscript.script(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))).save(
            *model
        )
    result = run_training("0.897")
    assert result["steps"] == 200
    assert result["accuracy"] > 0.9
    assert run_training("1e5")["accuracy"] < 0.85


class OperatorsAndNoise(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.operators, self.noise, self.generator = (
            AllOperators(),
            NoiseProbe(),
            GeneratorProbe(noise),
        )

    def forward(self, data, offsets, mask, x):
        return self.operators(data, offsets, mask) + self.noise(x) + self.generator(x)


def make_inputs(row_count, device="cpu"):
    return *make_operator_inputs(row_count, device=device), torch.zeros(
        50, dtype=torch.float64, device=device
    )


def save_script(directory):
    torchscript.script(OperatorsAndNoise(torch.classes.torchlot.GaussianNoise())).save(
        directory / "model.pt"
    )
    return directory / "model.pt"


@torch.inference_mode()
def save_package(directory, device="cpu"):
    program = torch.export.export(
        OperatorsAndNoise(torchlot.GaussianNoise()).to(device),
        make_inputs(17, device),
        dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 3 + [None],
    )
    return torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(directory / "model.pt2"),
        inductor_configs={"aot_inductor.use_runtime_constant_folding": True},
    )


def assert_correct_with_distinct_noise(run, device="cpu"):
    samples = []
    for row_count in (10, 40):
        inputs = make_inputs(row_count, device)
        actual, expected = run(inputs), AllOperators()(*inputs[:3])
        torch.testing.assert_close(tuple(actual[: len(expected)]), expected)
        samples += actual[len(expected) :]
    assert_all_distinct(samples)


@pytest.mark.parametrize("save", [save_script, save_package])
def test_saved_model_runs_in_cpp_with_distinct_noise(program_directory, save, tmp_path):
    def run_in_cpp(inputs):
        torch.save(inputs, tmp_path / "in.pt")
        subprocess.run(
            [program_directory / "predict", model, "in.pt", "out.pt"], cwd=tmp_path, check=True
        )
        return torch.load(tmp_path / "out.pt")

    model = save(tmp_path)
    assert_correct_with_distinct_noise(run_in_cpp)
    if save is save_package:
        python_model = torch._inductor.aoti_load_package(model)
        assert_correct_with_distinct_noise(lambda inputs: python_model(*inputs))


@pytest.mark.cuda
def test_package_runs_on_a_gpu_with_distinct_noise(tmp_path):
    model = torch._inductor.aoti_load_package(save_package(tmp_path, "cuda"))
    assert_correct_with_distinct_noise(lambda inputs: model(*inputs), "cuda")


@pytest.mark.parametrize("prefix", ["libtorch", "links"])
def test_other_libtorch_version_is_rejected(tmp_path, prefix):
    header = tmp_path / "libtorch/include/torch/headeronly/version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 99\n")
    # conda's torch has no headers of its own, only links to the libraries beside them.
    library, link = (tmp_path / each / "lib/libc10.so" for each in ("libtorch", "links"))
    for path in (library, link):
        path.parent.mkdir(parents=True)
    library.touch()
    link.symlink_to(library)
    result = configure_example(tmp_path / "build", f"-DTORCH_INSTALL_PREFIX={tmp_path / prefix}")
    message = " ".join(result.stderr.split())
    assert result.returncode != 0
    assert f"built against torch {'.'.join(torch.__version__.split('.')[:2])}" in message
    assert "is 2.99" in message
