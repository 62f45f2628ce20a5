import collections
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from torchlot import (
    DataLoader,
    EmptySafeCollate,
    PoissonSampler,
    PrivacyError,
    StratifiedSampler,
    Stream,
)

Point = collections.namedtuple("Point", "x y")


class NestedRecords(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {
            "id": index,
            "text": f"record {index}",
            "nested": [Point(1.0, torch.ones(3)), "tag"],
        }


class DoubledDataset(TensorDataset):
    def __getitem__(self, index):
        return (2 * super().__getitem__(index)[0],)


class RowByRowDataset(TensorDataset):
    """Not gathered, so it goes through torch's loader and its workers."""

    def __getitem__(self, index):
        return super().__getitem__(index)


class BatchedReadDataset:
    """Has `__getitems__`, like Hugging Face's datasets."""

    def __init__(self, values):
        self.values = values
        self.call_count = 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        raise AssertionError("read row by row")

    def __getitems__(self, indices):
        self.call_count += 1
        return [(self.values[index],) for index in indices]


def make_index_dataset(size):
    return TensorDataset(torch.arange(size))


def make_records(start, end):
    return [(index,) for index in range(start, end)]


def load_sampled_rows(loader):
    return [batch.data[0][batch.mask].tolist() for batch in loader]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pin_memory": True},
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
@pytest.mark.parametrize("dataset_type", [TensorDataset, RowByRowDataset])
def test_batches_are_padded_with_copies_of_the_first_row(dataset_type, options):
    sampler = PoissonSampler(400, 60)
    loader = DataLoader(dataset_type(torch.arange(400)), sampler, **options)
    for step, ((rows,), mask, stream) in enumerate([*loader, *loader]):
        sampled = sampler.batch(step).tolist()
        padding = math.ceil(len(sampled) / 32) * 32 - len(sampled)
        assert rows.tolist() == sampled + sampled[:1] * padding
        assert mask.tolist() == [True] * len(sampled) + [False] * padding
        assert stream.tolist() == [0] * len(rows)
    assert step == 2 * len(loader) - 1


def test_padding_limits_the_number_of_shapes():
    batches = list(
        DataLoader(make_index_dataset(5000), PoissonSampler(5000, 100, steps=300, seed=0))
    )
    max_batch_size = max(int(batch.mask.sum()) for batch in batches)
    assert len({len(batch.mask) for batch in batches}) <= math.ceil(max_batch_size / 32)


def test_empty_batch_of_any_structure_is_all_padding():
    loader = DataLoader(
        NestedRecords(), PoissonSampler(10, 1e-6, steps=1, seed=0), padding_multiple=4
    )
    ((data, mask, _),) = loader
    assert mask.tolist() == [False] * 4
    assert data["text"] == ["record 0"] * 4
    assert data["nested"][0].y.shape == (4, 3)


def test_rows_have_their_stream_indices():
    sampler = PoissonSampler([Stream(30), Stream(70)], 50)
    for (rows,), _, stream in DataLoader(make_index_dataset(100), sampler):
        assert torch.equal(stream, (rows >= 30).long())


@pytest.mark.parametrize(
    "dataset",
    [
        Subset(Subset(make_index_dataset(50), range(10, 40)), [-1, 5, 3, 0]),
        Subset(DoubledDataset(torch.arange(9)), [4, 2, 7]),
        ConcatDataset([make_index_dataset(3), DoubledDataset(torch.arange(4))]),
    ],
)
def test_wrapped_tensors_match_indexing(dataset):
    loader = DataLoader(dataset, PoissonSampler(len(dataset), len(dataset)))
    assert load_sampled_rows(loader) == [
        [dataset[index][0].item() for index in range(len(dataset))]
    ]


def load_in_one_batch(dataset, **options):
    """The loader's batch of every record, and a function that collates them with torch."""
    sampler = StratifiedSampler(len(dataset), len(dataset))
    (batch,) = DataLoader(dataset, sampler, **options)
    return batch.data, lambda: default_collate([dataset[i] for i in sampler.batch(0).tolist()])


def make_tensor_dataset(rows, layout):
    images = torch.randn(2 * rows, 3, 4)
    fields = {
        "packed": images[:rows],
        "every other": images[::2],
        "transposed": images[:rows].mT.contiguous().mT,
        "expanded": images[:1].expand(rows, 3, 4),
    }
    return TensorDataset(fields[layout], torch.randn(rows) > 0, torch.empty(rows, 0))


def generate_subsets(dataset):
    rows = st.lists(st.integers(-len(dataset), len(dataset) - 1), min_size=1, max_size=9)
    backwards = st.just(range(len(dataset) - 1, -1, -2))
    return (rows | rows.map(torch.tensor) | backwards).map(lambda each: Subset(dataset, each))


nested_datasets = st.recursive(
    st.builds(
        make_tensor_dataset,
        st.integers(1, 9),
        st.sampled_from(["packed", "every other", "transposed", "expanded"]),
    ),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(ConcatDataset) | parts.flatmap(generate_subsets)
    ),
    max_leaves=6,
)


@given(nested_datasets, st.sampled_from([0, 1]))
def test_any_nesting_of_tensors_is_gathered(dataset, worker_count):
    with mock.patch.object(TensorDataset, "__getitem__", side_effect=AssertionError):
        gathered, expected = load_in_one_batch(dataset, num_workers=worker_count)
    torch.testing.assert_close(gathered, expected(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "parts",
    [
        (torch.arange(3), torch.rand(4)),
        (torch.randn(3, dtype=torch.cfloat), torch.randn(4, dtype=torch.cfloat).conj()),
        (torch.randn(3, 2), torch.randn(0, 2), torch.randn(4, 2, requires_grad=True)),
        (torch.randn(300, 500), torch.randn(200, 500)),
    ],
)
def test_gather_matches_collation_for_special_tensors(parts):
    gathered, expected = load_in_one_batch(ConcatDataset(map(TensorDataset, parts)))
    torch.testing.assert_close(gathered, expected(), rtol=0, atol=0)
    assert gathered[0].requires_grad == parts[-1].requires_grad


@pytest.mark.parametrize("index", [5, -6])
def test_out_of_range_subset_index_raises(index):
    with pytest.raises(IndexError, match="out of range for a dataset of 5"):
        load_in_one_batch(Subset(make_index_dataset(5), [0, index]))


def test_getitems_is_called_once_per_batch():
    first, second = BatchedReadDataset(range(30)), BatchedReadDataset(range(30, 50))
    dataset = Subset(
        ConcatDataset([Subset(first, range(30)), second, make_records(50, 60)]), range(-60, 0)
    )
    sampler = StratifiedSampler([Stream(30), Stream(20), Stream(10)], 12)
    assert load_sampled_rows(DataLoader(dataset, sampler)) == [
        sampler.batch(s).tolist() for s in range(5)
    ]
    assert (first.call_count, second.call_count) == (5, 5)
    list(DataLoader(first, PoissonSampler(30, 10)))
    assert first.call_count == 8


def test_stratified_batches_are_labelled_and_not_padded():
    sampler = StratifiedSampler([Stream(30), Stream(70)], 10)
    for (rows,), mask, stream in DataLoader(make_index_dataset(100), sampler):
        assert mask.tolist() == [True] * 10
        assert stream.tolist() == (rows >= 30).tolist() == [0] * 3 + [1] * 7


def test_restored_run_equals_an_uninterrupted_one():
    def make_loader():
        return DataLoader(make_index_dataset(12), PoissonSampler(12, 3, seed=2))

    uninterrupted, first, second = make_loader(), make_loader(), make_loader()
    batches = load_sampled_rows(first) + load_sampled_rows(first)
    second.load_state_dict(first.state_dict())
    batches += load_sampled_rows(second) + load_sampled_rows(second)
    assert len(batches) == 16
    assert batches == [rows for _ in range(4) for rows in load_sampled_rows(uninterrupted)]


def test_position_excludes_prefetched_batches():
    sampler = PoissonSampler(100, 10)
    loader = DataLoader(
        RowByRowDataset(torch.arange(100)),
        sampler,
        num_workers=1,
        prefetch_factor=4,
        persistent_workers=True,
    )
    start = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict()["step"] == 1
    loader.load_state_dict(start)
    assert load_sampled_rows(loader) == [sampler.batch(step).tolist() for step in range(10)]


def test_torch_loader_collates_an_empty_batch():
    dataset, sampler = NestedRecords(), PoissonSampler(10, 0.5, steps=20, seed=0)
    batches = list(
        torch.utils.data.DataLoader(
            dataset, batch_sampler=sampler, collate_fn=EmptySafeCollate(dataset)
        )
    )
    assert [batch["id"].tolist() for batch in batches] == [
        sampler.batch(s).tolist() for s in range(20)
    ]
    empty = next(batch for batch in batches if len(batch["id"]) == 0)
    assert empty["text"] == []
    assert len(empty["nested"][1]) == 0
    assert empty["nested"][0].y.shape == (0, 3)
    assert empty["nested"][0].y.untyped_storage().size() == 0


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (99, {}, "dataset has 99 examples, but the sampler was made for 100"),
        (100, {"padding_multiple": 0}, "padding_multiple is 0"),
        (100, {"shuffle": True}, "shuffle=True"),
        (100, {"batch_size": 8}, "batch_size=8"),
        (100, {"in_order": False}, "in_order=False"),
        (100, {"num_workers": -1}, "num_workers"),
    ],
)
def test_invalid_arguments_are_rejected(size, options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(make_index_dataset(size), PoissonSampler(100, 10), **options)


def test_torch_sampler_is_rejected():
    with pytest.raises(PrivacyError, match="RandomSampler"):
        DataLoader(make_index_dataset(10), torch.utils.data.RandomSampler(range(10)))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
@pytest.mark.parametrize("is_torch_loader", [True, False])
@pytest.mark.parametrize("sampler_type", [PoissonSampler, StratifiedSampler])
def test_epoch_is_complete_after_an_abandoned_iterator(sampler_type, is_torch_loader, options):
    sampler = sampler_type(40, 4, seed=0)
    if is_torch_loader:
        loader = torch.utils.data.DataLoader(
            range(40), batch_sampler=sampler, collate_fn=list, **options
        )
    else:
        loader = DataLoader(range(40), sampler, collate_fn=list, **options)
    next(iter(loader))
    batches = [batch if is_torch_loader else batch.data[: batch.mask.sum()] for batch in loader]
    assert batches == [sampler.batch(step).tolist() for step in range(10, 20)]


def test_only_the_first_epoch_after_a_load_is_partial():
    sampler = StratifiedSampler(40, 4)
    state = sampler.state_dict() | {"step": 3}
    sampler.load_state_dict(state)
    assert [len(list(sampler)) for _ in range(2)] == [7, 10]
    sampler.load_state_dict(state)
    next(iter(sampler))
    assert len(list(sampler)) == 10


def test_nested_iterator_does_not_shorten_the_epoch_or_repeat_a_batch():
    sampler = PoissonSampler(1000, 100)
    pairs = [(batch, next(iter(sampler))) for batch in sampler]
    assert len({tuple(batch) for pair in pairs for batch in pair}) == 20


def test_epoch_too_long_to_skip_continues():
    sampler = StratifiedSampler(40, 4, steps=2**63 - 1)
    batches = [next(iter(sampler)) for _ in range(3)]
    assert batches == [sampler.batch(step).tolist() for step in range(3)]
