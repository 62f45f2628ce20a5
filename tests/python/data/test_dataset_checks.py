"""Datasets that the loader rejects, and similar ones that it accepts."""

import pandas as pd
import pytest
from torch.utils.data import ConcatDataset, Subset

from torchlot import DataLoader, PoissonSampler, StratifiedSampler, Stream


def concatenate(*parts):
    """An integer stands for a dataset of that size."""
    return ConcatDataset([range(part) if isinstance(part, int) else part for part in parts])


def make_loader(dataset, stream_sizes, sampler_type=PoissonSampler):
    streams = [Stream(size, proportion=int(size > 0)) for size in stream_sizes]
    return DataLoader(dataset, sampler_type(streams, 4))


@pytest.mark.parametrize("sampler_type", [PoissonSampler, StratifiedSampler])
@pytest.mark.parametrize(
    ("dataset", "stream_sizes"),
    [
        (concatenate(500, 9500), [9500, 500]),
        (concatenate(9500, 500), [500, 9500]),
        (concatenate(50, 50), [49, 51]),
        (concatenate(30, 10, 20), [10, 20, 30]),
        (concatenate(concatenate(10, 20), 10, 20), [10, 20, 30]),
        (concatenate(concatenate(5, 95), 40), [95, 5, 40]),
        (concatenate(10, 10, 80), [90, 10]),
        (Subset(concatenate(20, 180), range(0, 200, 2)), [90, 10]),
    ],
)
def test_misaligned_streams_are_rejected(dataset, stream_sizes, sampler_type):
    with pytest.raises(ValueError, match=rf"sizes \[{stream_sizes[0]}, .*ConcatDataset.*order"):
        make_loader(dataset, stream_sizes, sampler_type)


@pytest.mark.parametrize(
    ("dataset", "stream_sizes"),
    [
        (concatenate(5, 0, 95), [5, 95, 0]),
        (concatenate(5, 95), [100]),
        (concatenate(10, 20, 30), [30, 30]),
        (concatenate(100, 50), [40, 60, 50]),
        (concatenate(concatenate(10, 20), 70), [10, 90]),
        (concatenate(100), [30, 70]),
        (Subset(concatenate(20, 180), range(0, 200, 2)), [10, 90]),
        (Subset(concatenate(20, 80), [*range(0, 100, 2), *range(1, 100, 2)]), [50, 50]),
    ],
)
def test_streams_may_split_a_part_or_span_entire_parts(dataset, stream_sizes):
    assert len(make_loader(dataset, stream_sizes)) == (sum(stream_sizes) + 3) // 4


FRAME = pd.DataFrame({"x": range(8), "y": range(8)})


@pytest.mark.parametrize(
    "wrap", [lambda dataset: dataset, concatenate, lambda dataset: Subset(dataset, [0, 1])]
)
@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (FRAME, r"DataFrame.*to_dict\('records'\)"),
        (pd.DataFrame([[1, 2], [3, 4]]), "DataFrame.*selects columns"),
        (FRAME.x[FRAME.x != 1], r"Series.*tolist\(\)"),
        (FRAME.to_dict("list"), "dict.*list of records"),
    ],
)
def test_containers_indexed_by_label_are_rejected(wrap, dataset, message):
    dataset = wrap(dataset)
    with pytest.raises(ValueError, match=message):
        DataLoader(dataset, PoissonSampler(len(dataset), 1))


def test_arrow_table_is_rejected():
    table = pytest.importorskip("pyarrow").table({"x": [1, 2]})
    with pytest.raises(ValueError, match=r"Table.*to_pylist\(\)"):
        DataLoader(table, PoissonSampler(2, 1))


@pytest.mark.parametrize(
    "dataset",
    [
        FRAME.x,
        FRAME.x.tolist(),
        {index: index for index in range(8)},
        Subset({str(index): index for index in range(8)}, list("01234567")),
    ],
)
def test_containers_indexed_by_position_load(dataset):
    ((data, _, _),) = DataLoader(dataset, StratifiedSampler([Stream(4), Stream(4)], 8))
    assert sorted(data.tolist()) == list(range(8))
