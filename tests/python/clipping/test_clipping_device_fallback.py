"""Clip factors and the float64 fallback, which need no synchronization with a GPU."""

import math

import pytest
import torch
from test_clipping_rules import CASES
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchlot
from reference import (
    Lambda,
    OpRecorder,
    are_tensors_equal,
    assert_close,
    assert_matches_reference,
    compute_reference_sum,
    make_trainer,
    output_loss,
)
from torchlot.engine.executors import EagerExecutor

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# A norm this far above the clip norm is unreliable, so every example takes the fallback.
TINY_CLIP_NORM = 1e-20


@pytest.fixture
def meta_device(shim):
    """Stands in for a GPU. It has no memory, so any read of it raises."""
    shim.use_meta_as_gpu(True)
    yield torch.device("meta")
    shim.use_meta_as_gpu(False)


def get_sum_shapes(model, data, mask=None):
    params = [p for p in model.parameters() if p.requires_grad]
    sums = torchlot.clipped_grad(output_loss(model, data), params, 1.0, mask)
    return [total.shape for total in sums], [p.shape for p in params]


# Their shapes depend on the values of indices, which the host must read.
INDEX_DEPENDENT_CASES = {
    "a token of each example",
    "the same tokens of all",
    "mean of a bag",
    "weighted bag",
    "ragged bags",
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in INDEX_DEPENDENT_CASES])
def test_rules_do_not_synchronize(meta_device, name):
    make_model, make_input = CASES[name]
    with meta_device:
        model, data, mask = make_model(), [make_input(5)], torch.arange(5) < 4
        with OpRecorder() as recorder:
            actual, expected = get_sum_shapes(model, data, mask)
    assert actual == expected
    # An upload from pageable memory would synchronize too.
    assert not [name for name, tensor in recorder.inputs if tensor.is_cpu and tensor.dim() > 0]


def make_tied_model(words=70, width=40):
    return Lambda(
        lambda m, ids: m.norm(m.linear(m.table(ids) + m.positions(ids))) @ m.table.weight.T,
        table=nn.Embedding(words, width),
        positions=nn.Embedding(words, width),
        linear=nn.Linear(width, width),
        norm=nn.LayerNorm(width),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("examples", "tokens"), [(2, 1), (3, 9), (3, 768), (3, 2000)])
def test_no_precision_synchronizes(shim, meta_device, dtype, examples, tokens):
    # Outside a capture, float16 reads whether any example overflowed.
    shim.replay(dtype == torch.float16)
    with meta_device:
        model, ids = make_tied_model(9000, 1000).to(dtype), torch.zeros(examples, tokens).long()
    actual, expected = get_sum_shapes(model, [ids], torch.arange(examples, device=meta_device) > 0)
    assert actual == expected


def test_a_batch_of_one_does_not_synchronize(meta_device):
    with meta_device:
        actual, expected = get_sum_shapes(nn.Linear(3, 3), [torch.ones(1, 3)], torch.ones(1) > 0)
    assert actual == expected


def test_a_capture_rejects_a_mask_that_a_replay_would_not_read(shim, meta_device):
    with meta_device:
        model, data = nn.Linear(3, 3), [torch.ones(2, 3)]
    shim.replay(True)
    with pytest.raises(ValueError, match="a replay would not see"):
        get_sum_shapes(model, data, torch.ones(2) > 0)
    actual, expected = get_sum_shapes(model, data, torch.ones(2, device=meta_device) > 0)
    assert actual == expected


@pytest.mark.parametrize("width", [2000, 4000])
def test_long_bfloat16_factors_need_no_synchronization(meta_device, width):
    with meta_device:
        layer, data = nn.Linear(width, width).bfloat16(), [torch.ones(2, 769, width).bfloat16()]
    actual, expected = get_sum_shapes(layer, data)
    assert actual == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 5])
def test_launch_count_is_independent_of_the_layer_count(shim, meta_device, tokens, dtype):
    def count_launches(layer_count):
        with meta_device:
            model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(layer_count))).to(dtype)
            get_sum_shapes(model, [torch.ones(4, tokens, 64).to(dtype)])
        return shim.take_launch_count()

    shim.take_launch_count()
    assert count_launches(2) == count_launches(12)


@pytest.mark.parametrize("name", CASES)
def test_fallback_for_every_example(backend, name):
    make_model, make_input = CASES[name]
    model, data, mask = make_model(), [make_input(4)], torch.arange(4) != 1
    params = [p for p in model.parameters() if p.requires_grad]
    actual = torchlot.clipped_grad(output_loss(model, data), params, TINY_CLIP_NORM, mask)
    assert_close(actual, compute_reference_sum(model, output_loss, data, TINY_CLIP_NORM, mask))


def compute_scaled_loss(model, data):
    return output_loss(model, data[:1]) * data[1]


# The tiles are 32 wide, and a warp scans 32 examples or lookups at a time.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("examples", "tokens", "width"), [(70, 1, 8), (5, 9, 33), (4, 35, 100)])
def test_fallback_for_huge_and_non_finite_examples(backend, dtype, examples, tokens, width):
    model = make_tied_model(width + 30, width).to(dtype)
    # The largest has squares past the type's range.
    scales = torch.tensor([1, torch.finfo(dtype).max ** 0.6, math.nan, 1e19], dtype=dtype)
    data = [torch.randint(width + 30, (examples, tokens)), scales[torch.arange(examples) % 4]]
    actual = torchlot.clipped_grad(compute_scaled_loss(model, data), model.parameters(), 0.1)
    # All are clipped, so their scales cancel.
    data[1] = data[1].clamp_max(1)
    expected = compute_reference_sum(model, compute_scaled_loss, data, 0.1)
    assert_close(actual, expected, 2e-5 if dtype == torch.float32 else 1e-11)


LAYOUTS = {
    "contiguous": lambda rows: rows,
    "time-major": lambda rows: rows.transpose(0, 1).contiguous().transpose(0, 1),
    "every other example": lambda rows: rows.repeat_interleave(2, 0)[::2],
    "expanded": lambda rows: rows[1:2].expand_as(rows),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [1, 3])
def test_nans_in_the_batch_are_restored(backend, dtype, layout, tokens):
    rows = torch.randn(3, tokens, 45).to(dtype)
    rows[1, -1, [0, 33, 44]] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    rows = LAYOUTS[layout](rows)
    before, layer = rows.clone(), nn.Linear(45, 20).to(dtype)
    actual = torchlot.clipped_grad(output_loss(layer, [rows]), layer.parameters(), 1.0)
    torch.testing.assert_close(rows, before, rtol=0, atol=0, equal_nan=True)
    finite = rows.isfinite().flatten(1).all(1)
    losses = output_loss(layer, [rows.nan_to_num_(0, 0, 0) if finite.any() else rows])
    assert are_tensors_equal(actual, torchlot.clipped_grad(losses, layer.parameters(), 1.0, finite))


def test_nans_in_the_batch_are_restored_when_a_product_fails(backend):
    class FailingProducts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten.mm:
                raise torch.OutOfMemoryError("out of memory")
            return func(*args, **kwargs or {})

    rows, layer = torch.full((2, 4), math.nan), nn.Linear(4, 4)
    losses = output_loss(layer, [rows])
    with FailingProducts(), pytest.raises(torch.OutOfMemoryError):
        torchlot.clipped_grad(losses, layer.parameters(), 1.0)
    assert rows.isnan().all()


def test_the_trainer_reads_no_device_value(shim, monkeypatch):
    # The CPU always checks its losses. A GPU does not for a model that keeps its rows separate.
    monkeypatch.setattr(EagerExecutor, "_needs_finite_check", lambda *_: False)
    model = nn.Linear(4, 3)
    model.unused = nn.Parameter(torch.ones(2))
    trainer = make_trainer(model)
    trainer.step()
    with OpRecorder() as recorder:
        trainer.step()
    names = {name for name, _ in recorder.inputs}
    assert "mm" in names
    assert not names & {"equal", "any", "_local_scalar_dense", "is_nonzero", "nonzero"}


def test_parallel_hidden_states_need_no_fallback(backend):
    """As in GPT-2. The fallback, unlike the batched product, would not round the scaled factor."""
    if backend == "cpu":
        pytest.skip("the CPU multiplies bfloat16 in float32")
    weight = torch.zeros(300, 8200).bfloat16().requires_grad_()
    hidden, slopes = torch.ones(2, 260, 300).bfloat16(), torch.randn(2, 260, 8200).bfloat16()
    losses = (hidden @ weight * slopes).sum((1, 2))
    with OpRecorder() as recorder:
        torchlot.clipped_grad(losses, [weight], 1.0)
    scaled = next(tensor for name, tensor in recorder.inputs if name == "mm" and len(tensor) == 300)
    assert scaled.all()


@pytest.mark.cuda
def test_branches_on_several_streams():
    def forward(m, x):
        main, outputs = torch.cuda.current_stream(), []
        for stream, layer in zip(streams, m.layers, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                outputs.append(layer(x))
        for stream in streams:
            main.wait_stream(stream)
        return sum(outputs)

    streams = [torch.cuda.Stream() for _ in range(4)]
    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(300, 300) for _ in streams)).cuda()
    assert_matches_reference(model, output_loss, [torch.randn(8, 100, 300, device="cuda")])


@pytest.mark.cuda
def test_a_steady_state_step_does_not_synchronize():
    dataset = torch.utils.data.TensorDataset(torch.randint(70, (64, 9)))
    trainer = make_trainer(make_tied_model().cuda(), dataset, output_loss)
    trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.steps_taken == 2


@pytest.mark.cuda
def test_clipping_can_be_captured_and_a_replay_takes_the_fallback():
    model = nn.Sequential(nn.Linear(40, 50), nn.Tanh(), nn.Linear(50, 3)).cuda()
    rows = torch.randn(6, 4, 40, device="cuda")

    def compute():
        return torchlot.clipped_grad(output_loss(model, [rows]), model.parameters(), 1.0)

    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        compute()
    with torch.cuda.graph(graph, stream=side_stream):
        captured = compute()
    rows[1, 0, 0], rows[2] = math.nan, 1e30 * rows[2]
    graph.replay()
    assert are_tensors_equal(captured, compute())
