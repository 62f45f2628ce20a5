import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchlot  # noqa: F401 (the shim links to its library)

# A job in the background starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("reference")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")

BUILD = Path(__file__).parents[2] / "build"
# Inductor's outputs are kept between runs. Its traced graphs are not, since they depend on this
# library's code and its keys would miss a change there.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(BUILD / "inductor"))
os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
os.environ.setdefault("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")

SHIM = BUILD / "cmake/tests/shim/libtorchlot_shim.so"


def pytest_collection_modifyitems(items):
    # Files run side by side, and the longest would leave a core idle if it came near the end.
    items.sort(key=lambda item: item.path.name != "test_sizes.py")
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def shim():
    """Puts the CUDA kernels, compiled for the host, behind CPU tensors."""
    torch.ops.load_library(SHIM)
    controls = torch.ops.torchlot_shim
    controls.use_cuda_kernels(True)
    yield controls
    controls.use_cuda_kernels(False)
    controls.replay(False)
    assert controls.take_failed_assertion() == ""


@pytest.fixture(params=["cpu", "shim", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """Runs a test on each backend. New tensors are created on its device."""
    request.getfixturevalue("full_precision_cudnn")
    if request.param == "shim":
        request.getfixturevalue("shim")
    with torch.device("cuda") if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, full_precision_cudnn):
    """For tests that are too large for the shim."""
    return torch.device(request.param)


@pytest.fixture
def full_precision_cudnn():
    """By default cuDNN runs the model itself in TF32, whose error exceeds the tests' tolerances."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
