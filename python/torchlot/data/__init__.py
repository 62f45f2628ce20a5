"""Samplers, and the loader of their batches."""

import sys

from torchlot.data import samplers, streams
from torchlot.data.batches import Batch, BatchPrefetcher, BatchSource, LogicalBatch
from torchlot.data.collate import EmptySafeCollate
from torchlot.data.dataset_checks import validate_no_duplicates
from torchlot.data.datasets import create_tensor_table, fetch_records, iterate_sources
from torchlot.data.loader import DataLoader
from torchlot.data.records import clone_record, count_elements, move_to_device
from torchlot.data.samplers import PoissonSampler, StratifiedSampler
from torchlot.data.stream_sampler import StreamSampler
from torchlot.data.streams import Stream

# Samplers that were pickled by torchlot 0.1 refer to these module names.
sys.modules["torchlot.samplers"] = samplers
sys.modules["torchlot._streams"] = streams

__all__ = [
    "Batch",
    "BatchPrefetcher",
    "BatchSource",
    "DataLoader",
    "EmptySafeCollate",
    "LogicalBatch",
    "PoissonSampler",
    "StratifiedSampler",
    "Stream",
    "StreamSampler",
    "clone_record",
    "count_elements",
    "create_tensor_table",
    "fetch_records",
    "iterate_sources",
    "move_to_device",
    "validate_no_duplicates",
]
