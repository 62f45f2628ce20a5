import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlot import segment_reduce

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
TORCH_REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
    "norm": lambda rows, dim: torch.linalg.vector_norm(rows, dim=dim),
    "logsumexp": torch.logsumexp,
    "argmin": torch.argmin,
    "argmax": torch.argmax,
}
REDUCTIONS = list(TORCH_REDUCTIONS)
DIFFERENTIABLE = REDUCTIONS[:7]
LAYOUTS = [
    lambda t: t,
    lambda t: torch.stack([t, t], 1)[:, 1],
    lambda t: torch.stack([t, t], -1)[..., 0],
    lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
]

# At and next to the boundaries of vectors, size classes and tiles.
BOUNDARY_LENGTHS = [0, 1, 2, 15, 16, 17, 33, 128, 129, 511, 513, 1024, 1025, 4095, 4097, 9000]
LENGTHS = st.lists(st.sampled_from(BOUNDARY_LENGTHS) | st.integers(0, 5), max_size=12)
TRAILING_SHAPES = st.sampled_from(
    [(), (), (1,), (2,), (3,), (5,), (8,), (15,), (16,), (2, 3, 7), (0,)]
)


def make_offsets(lengths, start=0, dtype=torch.int64):
    return torch.tensor(list(itertools.accumulate(lengths, initial=start)), dtype=dtype)


def compute_reference(data, offsets, reduce):
    """torch's reduction of each segment, in 64 bits. Empty segments yield 7."""
    is_floating = data.is_floating_point() or reduce in ("mean", "norm", "logsumexp")
    widened = data.to(torch.float64 if is_floating else torch.int64)
    results = [widened[:0].sum(0).expand(0, *data.shape[1:])]
    for start, end in itertools.pairwise(offsets.tolist()):
        result = (
            TORCH_REDUCTIONS[reduce](widened[start:end], 0)
            if end > start
            else widened[:0].sum(0) + 7
        )
        results.append((result + start if "arg" in reduce and end > start else result)[None])
    return torch.cat(results)


def make_random_data(row_count, trailing_shape, dtype, reduce):
    shape = (row_count, *trailing_shape)
    if not dtype.is_floating_point:
        return torch.randint(
            -9 if dtype.is_signed else 0, 2 if dtype == torch.bool else 9, shape
        ).to(dtype)
    if reduce == "prod":
        return (1 + torch.randn(shape, dtype=torch.float64) / 100).to(dtype)
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def assert_near(actual, expected, ulp_count=4):
    if not actual.is_floating_point():
        assert torch.equal(actual.long(), expected.long())
        return
    # The lower bound allows for the reference's rounding error.
    tolerance = max(ulp_count * torch.finfo(actual.dtype).eps, 1e-12)
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@settings(max_examples=30)
@given(
    lengths=LENGTHS,
    trailing_shape=TRAILING_SHAPES,
    dtype=st.sampled_from(FLOATS * 2 + INTEGERS[:-1]),
    layout=st.sampled_from(LAYOUTS),
    margin=st.integers(0, 3),
    offset_dtype=st.sampled_from([torch.int64, torch.int32]),
)
def test_matches_torch(
    backend, reduce, lengths, trailing_shape, dtype, layout, margin, offset_dtype
):
    data = layout(make_random_data(sum(lengths) + 2 * margin, trailing_shape, dtype, reduce))
    offsets = make_offsets(lengths, margin, offset_dtype)
    assert_near(
        segment_reduce(data, offsets, reduce, empty=7), compute_reference(data, offsets, reduce)
    )


@pytest.mark.parametrize("reduce", DIFFERENTIABLE)
@settings(max_examples=20)
@given(
    lengths=LENGTHS,
    trailing_shape=TRAILING_SHAPES,
    dtype=st.sampled_from([torch.float64, torch.float32]),
    layout=st.sampled_from(LAYOUTS),
    margin=st.integers(0, 3),
)
def test_gradients_match_torch(backend, reduce, lengths, trailing_shape, dtype, layout, margin):
    data = layout(
        make_random_data(sum(lengths) + 2 * margin, trailing_shape, dtype, reduce)
    ).requires_grad_()
    offsets = make_offsets(lengths, margin)
    weights = layout(torch.randn(len(lengths), *trailing_shape, dtype=dtype))
    (expected,) = torch.autograd.grad(
        compute_reference(data, offsets, reduce), data, weights.double()
    )
    (actual,) = torch.autograd.grad(segment_reduce(data, offsets, reduce), data, weights)
    assert_near(actual, expected, ulp_count=16)


@pytest.mark.parametrize(
    ("lengths", "column_count"),
    [
        ([1] * 5000, 1),
        ([0] * 9000 + [3], 1),
        ([2] + [0] * 5000 + [3], 9),
        ([17, 0, 40] * 200, 1),
        ([3, 1100, 0, 2], 1030),
    ],
)
@pytest.mark.parametrize("reduce", ["mean", "argmax"])
def test_many_segments_and_many_columns(backend, lengths, column_count, reduce):
    data, offsets = (
        torch.randn(sum(lengths), column_count, requires_grad=True),
        make_offsets(lengths),
    )
    actual = segment_reduce(data, offsets, reduce, empty=7)
    assert_near(actual.detach(), compute_reference(data.detach(), offsets, reduce))
    if reduce == "mean":
        actual.sum().backward()
        assert_near(
            data.grad,
            (1 / offsets.diff()).repeat_interleave(offsets.diff())[:, None].expand_as(data),
        )


@pytest.mark.parametrize("reduce", ["prod", "max", "logsumexp"])
def test_unaligned_long_segment_excludes_zero_padding(backend, reduce):
    data = -1 + torch.randn(50_000, dtype=torch.float64) / 1000
    offsets = make_offsets([33, 1024, 40_001], start=5)
    assert_near(segment_reduce(data, offsets, reduce), compute_reference(data, offsets, reduce))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_result_types_and_empty_segments(backend, dtype):
    data, offsets = torch.ones(2, dtype=dtype), torch.tensor([0, 2, 2])
    floating_dtype = dtype if dtype.is_floating_point else torch.float32
    limits = (-math.inf, math.inf)
    if not dtype.is_floating_point:
        limits = (
            (False, True)
            if dtype == torch.bool
            else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
    expected = {
        "sum": (data.sum().dtype, 2, 0),
        "mean": (floating_dtype, 1, 0),
        "prod": (data.prod().dtype, 1, 1),
        "min": (dtype, 1, limits[1]),
        "max": (dtype, 1, limits[0]),
        "norm": (floating_dtype, math.sqrt(2), 0),
        "logsumexp": (floating_dtype, 1 + math.log(2), -math.inf),
        "argmin": (torch.int64, 0, -1),
        "argmax": (torch.int64, 0, -1),
    }
    for reduce, (result_type, *values) in expected.items():
        torch.testing.assert_close(
            segment_reduce(data, offsets, reduce), torch.tensor(values, dtype=result_type)
        )


def test_dtype_is_applied_as_torch_applies_it(backend):
    data, offsets = (
        torch.tensor([1.7, 2.7, 2.0**-30, 256.5], requires_grad=True),
        torch.tensor([0, 4]),
    )
    for dtype in (torch.float64, torch.bfloat16, torch.int32):
        torch.testing.assert_close(
            segment_reduce(data, offsets, dtype=dtype)[0],
            data.detach().sum(dtype=dtype),
            rtol=0,
            atol=0,
        )
    segment_reduce(data, offsets, "max", dtype=torch.float64).backward()
    assert data.grad.tolist() == [0, 0, 0, 1]


SPECIAL_SEGMENTS = [
    [math.nan, 1, math.nan],
    [1, math.inf, -1],
    [-math.inf, -math.inf],
    [math.inf, -math.inf],
    [0.0, -0.0],
    [-0.0, 0.0],
    [2, -3, 2, -3],
    [0, 5, 2],
    [0, 5, 0],
    [math.inf, math.inf],
]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("column_count", [1, 16])
def test_nan_infinity_zeros_and_ties(backend, reduce, dtype, column_count):
    data = torch.tensor([*itertools.chain(*SPECIAL_SEGMENTS)], dtype=dtype)[:, None].repeat(
        1, column_count
    )
    offsets = make_offsets(map(len, SPECIAL_SEGMENTS))
    assert_near(segment_reduce(data, offsets, reduce), compute_reference(data, offsets, reduce))


@pytest.mark.parametrize("reduce", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_at_zeros_and_ties(backend, reduce, dtype, create_graph):
    segments = [
        *SPECIAL_SEGMENTS[4:9],
        [],
        *([SPECIAL_SEGMENTS[0]] if reduce in ("min", "max") else []),
    ]
    data = torch.tensor([*itertools.chain(*segments), math.nan], dtype=dtype, requires_grad=True)
    offsets = make_offsets(map(len, segments))
    (expected,) = torch.autograd.grad(compute_reference(data, offsets, reduce).sum(), data)
    (actual,) = torch.autograd.grad(
        segment_reduce(data, offsets, reduce, empty=0).sum(), data, create_graph=create_graph
    )
    assert_near(actual.detach(), expected)


@pytest.mark.parametrize("column_count", [1, 2, 3, 5, 8, 9, 17])
def test_ties_and_zeros_across_vectors_and_tiles(backend, column_count):
    offsets = make_offsets([3, 0, 70, 20_000 // column_count, 1, 300])
    data = torch.randint(1, 4, (int(offsets[-1]), column_count)).float()
    for reduce in ("argmin", "argmax"):
        assert_near(
            segment_reduce(data, offsets, reduce, empty=7), compute_reference(data, offsets, reduce)
        )
    signs = torch.where(data == 1, -1.0, 1.0)
    signs[[1, 5, 60, -400]] = 0
    for reduce, values in (("min", data), ("max", data), ("prod", signs)):
        actual = segment_reduce(values.requires_grad_(), offsets, reduce, empty=7)
        expected = compute_reference(values, offsets, reduce)
        assert_near(actual.detach(), expected.detach())
        assert_near(
            *(torch.autograd.grad(result.sum(), values)[0] for result in (actual, expected))
        )


@pytest.mark.parametrize("column_count", [1, 3, 17])
@pytest.mark.parametrize(("reduce", "value"), [("argmax", -(2**63)), ("argmin", 2**63 - 1)])
def test_arg_reductions_return_the_first_row_at_the_identity_value(
    backend, column_count, reduce, value
):
    offsets = make_offsets([1, 70, 20_000 // column_count, 5])
    actual = segment_reduce(torch.full((int(offsets[-1]), column_count), value), offsets, reduce)
    assert (actual == offsets[:-1, None]).all()


@pytest.mark.parametrize("reduce", DIFFERENTIABLE)
def test_double_backward(reduce):
    data = torch.randn(9, 2, dtype=torch.float64)
    if reduce == "prod":
        data[1, 0] = data[4, 1] = data[6, 1] = 0
    offsets = torch.tensor([1, 4, 4, 8])
    assert torch.autograd.gradgradcheck(
        lambda x: segment_reduce(x, offsets, reduce, empty=0), data.requires_grad_()
    )


def test_empty_segments_and_strided_offsets(backend):
    assert segment_reduce(torch.ones(5), make_offsets([2, 0, 3, 0, 0])).tolist() == [2, 0, 3, 0, 0]
    assert segment_reduce(torch.ones(6), torch.tensor([0])).shape == (0,)
    data = torch.ones(5, 2, requires_grad=True)
    segment_reduce(data, torch.tensor([0, 9, 2, 9, 4])[::2], "mean").sum().backward()
    assert data.grad.tolist() == [[0.5, 0.5]] * 4 + [[0, 0]]


@pytest.mark.parametrize(
    ("dtype", "row_count"),
    [(torch.bfloat16, 4992), (torch.float32, 2**24 + 2**10), (torch.int8, 300)],
)
def test_accumulators_do_not_stagnate(backend, dtype, row_count):
    if backend == "shim" and dtype == torch.float32:
        # The shim is too slow for that many rows, so start at the sum where float32 stagnates.
        data = torch.ones(2**10 + 1).index_fill_(0, torch.tensor(0), 2**24)
        assert segment_reduce(data, torch.tensor([0, len(data)])).item() == row_count
        return
    assert (
        segment_reduce(
            torch.ones(1, dtype=dtype).expand(row_count), torch.tensor([0, row_count])
        ).item()
        == row_count
    )


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, 3e4),
        (torch.bfloat16, 1e38),
        (torch.float32, 1.5e38),
        (torch.float32, 1e-30),
        (torch.float64, 8e307),
        (torch.float64, 1e-300),
        (torch.float64, 2.0**-450),
        (torch.float64, 2.0**450),
    ],
)
def test_representable_results_do_not_overflow_or_underflow(backend, dtype, value):
    data, offsets = (
        torch.tensor([1, 1, 1, 1.1], dtype=torch.float64).mul(value).to(dtype),
        torch.tensor([0, 4]),
    )
    values = data.tolist()
    expected = {
        "mean": sum(v / 4 for v in values),
        "norm": math.hypot(*values),
        "logsumexp": max(values) + math.log(sum(math.exp(v - max(values)) for v in values)),
    }
    for reduce, result in expected.items():
        assert segment_reduce(data, offsets, reduce).item() == pytest.approx(
            result, rel=2 * torch.finfo(dtype).eps, abs=0
        )


@pytest.mark.parametrize("column_count", [1, 16])
@pytest.mark.parametrize("zero_count", [0, 9000])
def test_an_integer_sum_is_exact_or_an_error(column_count, zero_count):
    def compute_sum(*values, **options):
        rows = torch.tensor([values[0], *[0] * zero_count, *values[1:]])[:, None].repeat(
            1, column_count
        )
        return segment_reduce(rows, torch.tensor([0, len(rows)]), **options)[0, 0].item()

    int64_max = 2**63 - 1
    assert compute_sum(int64_max, int64_max, -int64_max) == int64_max
    assert compute_sum(-int64_max, -1) == -int64_max - 1
    for values in ((int64_max, 1), (-int64_max, -2), (int64_max, int64_max, 2)):
        with pytest.raises(ValueError, match="overflows int64"):
            compute_sum(*values)
    with pytest.raises(ValueError, match="overflows int8"):
        compute_sum(100, 28, dtype=torch.int8)


@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
@pytest.mark.parametrize("column_count", [1, 3, 40])
def test_results_do_not_depend_on_the_thread_count(set_threads, reduce, column_count):
    offsets = make_offsets([5, 90_000, 0, 300, *[3] * 9000, 20_000])
    data = torch.randn(int(offsets[-1]), column_count, dtype=torch.float64, requires_grad=True)

    def compute_result_and_gradient(thread_count):
        set_threads(thread_count)
        result = segment_reduce(data, offsets, reduce, empty=0)
        return result, *torch.autograd.grad(result, data, result)

    assert all(map(torch.equal, compute_result_and_gradient(1), compute_result_and_gradient(3)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"offsets": torch.tensor([0, 9])}, r"offsets\[1\] is 9.* 6 rows"),
        ({"offsets": torch.tensor([-1, 2])}, r"offsets\[0\] is -1"),
        ({"offsets": torch.tensor([0, 4, 2, 6])}, r"offsets\[1\] is 4 and offsets\[2\] is 2"),
        ({"offsets": torch.tensor([0.0, 6])}, "offsets has type Float"),
        ({"offsets": torch.tensor([[0, 6]])}, r"offsets .*shape \[1, 2\]"),
        ({"offsets": torch.zeros(0, dtype=torch.int64)}, r"offsets .*shape \[0\]"),
        ({"offsets": torch.tensor([0, 6], device="meta")}, "offsets is on meta"),
        ({"data": torch.ones(())}, "data is a scalar"),
        ({"data": torch.ones(6, dtype=torch.complex64)}, "data has type ComplexFloat"),
        ({"reduce": "median"}, 'reduce is "median": use one of sum, mean'),
        ({"reduce": "mean", "dtype": torch.int64}, "dtype is Long"),
        ({"reduce": "argmax", "empty": 0.5}, "empty is 0.5"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises(ValueError, match=message):
        segment_reduce(**{"data": torch.ones(6), "offsets": torch.tensor([0, 6])} | overrides)
