"""torch.compile, torch.export and meta tensors. test_cpp.py runs an AOTInductor package too."""

import io
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.export import Dim

import torchlot
from deployed import (
    AllOperators,
    GeneratorProbe,
    NoiseProbe,
    assert_all_distinct,
    make_operator_inputs,
)
from reference import are_tensors_equal, make_classification_dataset

ops = torch.ops.torchlot
FLOAT32 = 6  # the dtype's code in the private operators
REDUCTIONS = ["sum", "mean", "prod", "min", "max", "norm", "logsumexp", "argmin", "argmax"]


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def make_calls(device):
    def randn(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device).to(dtype)

    mask = torch.arange(5, device=device) != 1
    mixed = [randn(5, 3, 2).transpose(1, 2), randn(5, dtype=torch.bfloat16)]
    offsets = torch.tensor([1, 3, 3, 5], device=device)
    return {
        "norms": (ops.example_norms, (mixed, mask), {}),
        "float64 norms": (ops.example_norms, ([*mixed, randn(5, dtype=torch.float64)],), {}),
        "sums": (ops.clipped_sum, (mixed, 0.5, mask), {}),
        "sums of no rows": (ops.clipped_sum, ([randn(0, 3)], 0.5), {}),
        "padding": (ops.pad_to_multiple, (offsets.int(), 3), {}),
        "padding of no indices": (ops.pad_to_multiple, (offsets[:0],), {}),
        # With std=0 the outputs can be compared too.
        "noise": (ops.add_noise_, (randn(3, 4).t(), 0.0, 2.0), {}),
        "noised": (ops._noised, (mixed, 0.0, 2.0, None), {}),
        "typed segments": (ops._segment_reduce, (mask, offsets, "sum", None, FLOAT32), {}),
        "with extra": (
            ops._segment_reduce_with_extra,
            (randn(5).requires_grad_(), offsets, "min", 0, None),
            {},
        ),
        "segment gradient": (
            ops._segment_grad,
            (randn(3, 2), None, None, None, offsets, "mean", 6, FLOAT32),
            {},
        ),
        "integer segments": (ops.segment_reduce, (mask, offsets.int()), {"empty": 7}),
        "narrowed segments": (
            ops.segment_reduce,
            (randn(5).requires_grad_(), offsets, "max"),
            {"dtype": torch.bfloat16},
        ),
    } | {
        reduce: (
            ops.segment_reduce,
            (randn(3, 6).t().requires_grad_(), offsets, reduce),
            {"empty": 0},
        )
        for reduce in REDUCTIONS
    }


@pytest.mark.parametrize("case", make_calls("meta"))
def test_opcheck(device, case):
    op, args, kwargs = make_calls(device)[case]
    torch.library.opcheck(op.default, args, kwargs)


@pytest.mark.parametrize("case", make_calls("meta"))
def test_meta_tensors_get_the_real_shapes_and_types(case):
    def get_metadata(device):
        op, args, kwargs = make_calls(device)[case]
        results = torch.utils._pytree.tree_leaves([op(*args, **kwargs), args[0]])
        return [(t.shape, t.dtype, t.stride()) for t in results if t is not None]

    assert get_metadata("meta") == get_metadata("cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torchlot.clipped_sum([x], 0.0), "max_norm is 0"),
        (lambda x: torchlot.example_norms([x, x[1:]]), r"grads\[1\] has 2 rows"),
        (lambda x: torchlot.pad_to_multiple(x), r"type Float and shape \[3\]"),
        (lambda x: torchlot.segment_reduce(x, x), "offsets has type Float"),
        (lambda x: torchlot.segment_reduce(x, x.long(), "median"), "reduce is"),
        (lambda x: torchlot.add_noise_(x, -1.0), "std is -1"),
    ],
)
def test_meta_tensors_are_checked(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, device="meta"))


def test_backward_operator_rejects_inconsistent_tensors():
    with pytest.raises(ValueError, match="do not match one segment_reduce call"):
        ops._segment_grad(torch.ones(1), None, None, None, torch.tensor([0, 2]), "max", 2, FLOAT32)


def assert_runs_every_operator(module, device):
    for row_count in (10, 23, 64):
        inputs = make_operator_inputs(row_count, True, device)
        actual, expected = module(*inputs), AllOperators()(*inputs)
        torch.testing.assert_close(list(actual), list(expected))
        grads = (torch.autograd.grad(each[0].sum(), inputs[0]) for each in (actual, expected))
        torch.testing.assert_close(*grads)


def test_one_compiled_graph_handles_every_size(device):
    compiled = torch.compile(AllOperators(), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_runs_every_operator(compiled, device)


def test_compiled_autograd_runs_the_backward_pass():
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        data, offsets, mask = make_operator_inputs(10, True)
        AllOperators()(data, offsets, mask)[0].sum().backward()
    expected = torch.autograd.grad(AllOperators()(data, offsets, mask)[0].sum(), data)
    assert are_tensors_equal([data.grad], expected)


def serialize_program(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def deserialize_program(file):
    return torch.export.load(io.BytesIO(file)).module()


@pytest.mark.parametrize("strict", [False, True])
def test_one_exported_graph_handles_every_size(device, strict):
    program = torch.export.export(
        AllOperators(),
        make_operator_inputs(17, True, device),
        dynamic_shapes=[{0: Dim.DYNAMIC}] * 3,
        strict=strict,
    )
    assert_runs_every_operator(deserialize_program(serialize_program(program)), device)
    assert_runs_every_operator(
        deserialize_program(serialize_program(program.run_decompositions())), device
    )


def test_sizes_may_depend_on_the_data():
    def sum_selected(grads, is_selected):
        indices = is_selected.nonzero().flatten()
        padded, mask = torchlot.pad_to_multiple(indices, 4)
        return torchlot.clipped_sum([grads[padded]], 1.0, mask)

    grads = torch.randn(9, 2)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(sum_selected, fullgraph=True, backend="aot_eager")
        for count in (0, 1, 6):
            is_selected = torch.arange(9) < count
            assert are_tensors_equal(compiled(grads, is_selected), sum_selected(grads, is_selected))


class BothProbes(nn.Module):
    def __init__(self, seed=None):
        super().__init__()
        self.operator, self.generator = NoiseProbe(), GeneratorProbe(torchlot.GaussianNoise(seed))

    def forward(self, x):
        return *self.operator(x), *self.generator(x)


def make_zeros(device):
    return torch.zeros(50, dtype=torch.float64, device=device)


# Equal calls are merged in graphs that have a backward pass, and constants folded in frozen ones.
@pytest.mark.parametrize("mode", ["training", "frozen"])
def test_compiled_noise_is_neither_merged_nor_folded(device, mode):
    x = make_zeros(device).requires_grad_(mode == "training")
    compiled = torch.compile(BothProbes().to(device).eval(), fullgraph=True)
    with (
        torch.set_grad_enabled(x.requires_grad),
        torch._inductor.config.patch(freezing=mode == "frozen"),
    ):
        assert_all_distinct(sample for _ in range(3) for sample in compiled(x))


@pytest.mark.cuda
def test_noise_is_not_repeated_in_inductor_cuda_graphs():
    compiled = torch.compile(
        GeneratorProbe(torchlot.GaussianNoise()), fullgraph=True, mode="reduce-overhead"
    )
    assert_all_distinct([sample.cpu() for _ in range(5) for sample in compiled(make_zeros("cuda"))])


def test_compiled_noise_keeps_its_order_and_its_unused_samples(device):
    def run(convert):
        probe = GeneratorProbe(torchlot.GaussianNoise(seed=1))

        def discard_first_call(x):
            probe(x)
            return probe(x)

        function = convert(discard_first_call)
        return [sample for _ in range(2) for sample in function(make_zeros(device))]

    assert are_tensors_equal(run(lambda f: torch.compile(f, fullgraph=True)), run(lambda f: f))


def test_compiled_noise_modifies_the_input_tensors():
    noise, weight, base = (
        torchlot.GaussianNoise(),
        nn.Parameter(make_zeros("cpu")),
        torch.zeros(4, 6),
    )
    torch.compile(noise.add_, fullgraph=True, backend="aot_eager")([weight, base[:, ::2]], 1.0)
    assert_all_distinct([weight, base[:, ::2]])
    assert not base[:, 1::2].any()


@pytest.mark.parametrize("strict", [False, True])
def test_no_call_or_load_of_an_exported_program_repeats_noise(device, strict):
    program = torch.export.export(BothProbes().to(device), (make_zeros(device),), strict=strict)
    files = [serialize_program(program), serialize_program(program.run_decompositions())]
    modules = [program.module(), *map(deserialize_program, files * 2)]
    assert_all_distinct(
        sample for module in modules for _ in range(2) for sample in module(make_zeros(device))
    )


def test_noise_cannot_be_compiled_without_its_effect():
    program = (
        f"import torch; torch.ops.load_library({torchlot.library_path()!r});"
        "torch.ops.torchlot.add_noise_(torch.ones(2, device='meta'), 1.0)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "torchlot.ops.tracing" in result.stderr


def test_padding_bounds_the_number_of_compilations():
    sampler = torchlot.PoissonSampler(2000, 64, steps=40, seed=0)
    counter = CompileCounter()
    compiled = torch.compile(lambda x, mask: x.sum(1) * mask, backend=counter, dynamic=False)
    for (features, _), mask, _ in torchlot.DataLoader(make_classification_dataset(2000), sampler):
        compiled(features, mask)
    sizes = {len(sampler.batch(step)) for step in range(40)}
    assert 1 < counter.frame_count <= math.ceil(max(sizes) / 32) < len(sizes)
