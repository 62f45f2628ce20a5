import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlot
from reference import are_tensors_equal, assert_close, compute_norm
from torchlot._core.native import _C, check_torch_version

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.movedim(1, -1) if t.dim() > 1 else t,
    "batch last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t[:1].expand(t.shape),
}


def compute_exact_norm(tensors):
    """The error of torch's float64 norm exceeds the operators' tolerance."""
    return math.hypot(*(value for tensor in tensors for value in tensor.flatten().tolist()))


@given(
    row_count=st.integers(0, 9),
    shapes=st.lists(st.lists(st.integers(0, 40), max_size=3), min_size=1, max_size=3),
    dtype=st.sampled_from(FLOATS),
    layout=st.sampled_from(list(LAYOUTS)),
    is_masked=st.booleans(),
)
def test_norms_and_sums_match_float64(backend, row_count, shapes, dtype, layout, is_masked):
    torch.manual_seed(0)
    grads = [LAYOUTS[layout](torch.randn(row_count, *shape).to(dtype)) for shape in shapes]
    mask = torch.rand(row_count) < (0.6 if is_masked else 1)
    norms = (
        torch.tensor(
            [compute_exact_norm(g[row] for g in grads) for row in range(row_count)],
            dtype=torch.float64,
        )
        * mask
    )
    weights = (3 / norms).clamp(max=1) * mask
    widened_dtype = torch.promote_types(dtype, torch.float32)

    torch.testing.assert_close(
        torchlot.example_norms(grads, mask if is_masked else None), norms.to(widened_dtype)
    )
    sums = torchlot.clipped_sum(grads, 3.0, mask if is_masked else None)
    assert all(part.dtype == widened_dtype and part.is_contiguous() for part in sums)
    assert_close(
        sums,
        [torch.tensordot(weights, g.double(), 1) for g in grads],
        8 * torch.finfo(widened_dtype).eps,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("non_finite_value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_row_adds_exactly_zero(backend, dtype, non_finite_value):
    grads = [torch.randn(3, 70).to(dtype), torch.randn(3, 5).to(dtype)]
    expected = torchlot.clipped_sum([g[::2] for g in grads], 1.0)
    grads[1][1, 4] = non_finite_value
    assert are_tensors_equal(torchlot.clipped_sum(grads, 1.0), expected)
    assert torchlot.example_norms(grads, torch.tensor([True, False, True]))[1] == 0


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float32, 1e37),
        (torch.float32, 1e-30),
        (torch.float16, 6e4),
        (torch.float64, 1e300),
        (torch.float64, 1e-300),
    ],
)
def test_norms_neither_overflow_nor_underflow(backend, dtype, value):
    grads = [torch.full((2, 50), value, dtype=dtype)] * 2
    assert torchlot.example_norms(grads).tolist() == pytest.approx(
        [10 * value] * 2, rel=1e-6, abs=0
    )
    assert compute_norm([part / 2 for part in torchlot.clipped_sum(grads, 1.0)]) == pytest.approx(
        min(10 * value, 1)
    )


def test_max_norm_holds_after_rounding(backend):
    for row in torch.randn(300, 1, 3):
        assert compute_norm(torchlot.clipped_sum([row], 0.1)) <= 0.1


def test_half_precision_sum_does_not_stagnate(backend):
    assert torchlot.clipped_sum([torch.ones(5000, 1, dtype=torch.bfloat16)], 2.0)[0].item() == 5000


@pytest.mark.parametrize(
    ("row_count", "widths"), [(700, [300, 0, 45]), (3, [20_000, 1]), (4, [2] * 300)]
)
def test_many_rows_many_columns_and_many_tensors(backend, row_count, widths):
    grads = [torch.randn(row_count, width) for width in widths]
    grads[0][1] = math.nan
    mask = torch.arange(row_count) != 2
    concatenated = torch.cat(grads, 1).double()[mask].nan_to_num(0)
    concatenated[1] = 0
    expected = (concatenated / concatenated.norm(dim=1, keepdim=True).clamp(min=1)).sum(0)
    assert_close(torchlot.clipped_sum(grads, 1.0, mask), expected.split(widths), 1e-6)


@pytest.mark.parametrize(("row_count", "width"), [(9, 300_000), (2000, 100)])
def test_results_do_not_depend_on_the_thread_count(set_threads, row_count, width):
    grads = [torch.randn(row_count, width), torch.randn(row_count, 777)]
    results = []
    for thread_count in (1, 3):
        set_threads(thread_count)
        results.append([torchlot.example_norms(grads), *torchlot.clipped_sum(grads, 1.0)])
    assert are_tensors_equal(*results)


def test_long_rows_have_the_same_sums_in_groups_as_in_two_passes(set_threads):
    # One thread processes these 68 MiB in nine groups, the last partial. Five make two passes.
    widths = [30_000, 50_001, 33_000, 33_000]
    grads = [torch.rand(125, width).to(dtype) for width, dtype in zip(widths, FLOATS, strict=True)]
    mask = torch.arange(125) % 7 != 0
    mask[:20] = False
    grads[0][::7] = grads[2][50, -1] = grads[1][124, 0] = math.nan
    concatenated = torch.cat(grads, 1)
    norms = concatenated.norm(dim=1)
    is_included = mask & norms.isfinite()
    results = []
    for thread_count in (1, 5):
        set_threads(thread_count)
        results.append(torchlot.clipped_sum(grads, 1.0, mask))
    assert are_tensors_equal(*results)
    assert_close(
        [torch.cat(results[0])], [(1 / norms[is_included]) @ concatenated[is_included]], 1e-6
    )


@pytest.mark.parametrize(("length", "padded_length"), [(0, 32), (1, 32), (32, 32), (33, 64)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_padding(backend, length, padded_length, dtype):
    indices = torch.arange(7, 7 + 2 * length, dtype=dtype)[::2]
    padded, mask = torch.ops.torchlot.pad_to_multiple(indices)
    assert padded.dtype == dtype
    assert padded.tolist() == indices.tolist() + [7 if length else 0] * (padded_length - length)
    assert mask.tolist() == [True] * length + [False] * (padded_length - length)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchlot.clipped_sum([torch.ones(2, 2)], 0.0), "max_norm is 0"),
        (lambda: torchlot.clipped_sum([torch.ones(2, 2)], math.nan), "max_norm is nan"),
        (lambda: torchlot.clipped_sum([], 1.0), "grads is empty"),
        (lambda: torchlot.example_norms([torch.ones(2), torch.ones(3)]), r"grads\[1\] has 3 rows"),
        (lambda: torchlot.example_norms([torch.ones(())]), r"grads\[0\] is a scalar"),
        (
            lambda: torchlot.example_norms([torch.ones(2, dtype=torch.long)]),
            r"grads\[0\] has type Long",
        ),
        (
            lambda: torchlot.example_norms([torch.ones(2), torch.ones(2, device="meta")]),
            r"grads\[1\] is on meta and",
        ),
        (lambda: torchlot.example_norms([torch.ones(2)], torch.ones(3, dtype=torch.bool)), "mask"),
        (lambda: torchlot.pad_to_multiple(torch.arange(3), 0), "multiple is 0"),
        (lambda: torchlot.pad_to_multiple(torch.ones(3)), "indices has type Float"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_library_works_without_the_package():
    program = (
        f"import torch; torch.ops.load_library({torchlot.library_path()!r});"
        "print(torch.ops.torchlot.example_norms([torch.tensor([[3., 4.]])]).item())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "5.0\n"


def test_different_torch_minor_version_is_rejected():
    check_torch_version("2.14.0", "2.14.1+cpu")
    with pytest.raises(ImportError, match=r"2\.14\.0.*2\.15\.0.*pip install"):
        check_torch_version("2.14.0", "2.15.0")


@pytest.mark.parametrize(
    "change", [lambda x: x.t().contiguous().t(), lambda x: x.half(), lambda x: x[:, :1].clone()]
)
def test_gather_rejects_a_replaced_tensor(change):
    parts = [torch.randn(4, 3), torch.randn(4, 3)]
    rows = _C.TensorTable.concatenate([_C.TensorTable.from_tensors([part]) for part in parts])
    assert torch.equal(rows.gather(torch.arange(8))[0], torch.cat(parts))
    parts[1].data = change(parts[1])
    with pytest.raises(ValueError, match="tensor 0 has changed"):
        rows.gather(torch.arange(8))
