from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MIN_CLIP_NORM: float

class PrivacyError(RuntimeError): ...
class InseparableError(PrivacyError): ...

def segment_reduce(
    data: Tensor, offsets: Tensor, reduce: str, empty: float | None, dtype: torch.dtype | None, /
) -> Tensor | None: ...
def example_norms(grads: list[Tensor], mask: Tensor | None, /) -> Tensor | None: ...
def clipped_sum(
    grads: list[Tensor], max_norm: float, mask: Tensor | None, /
) -> list[Tensor] | None: ...
def pad_to_multiple(indices: Tensor, multiple: int, /) -> tuple[Tensor, Tensor] | None: ...
def add_noise_(tensor: Tensor, std: float, scale: float, /) -> bool | None: ...
def key_from_entropy() -> list[int]: ...
def key_from_seed(seed: int, /) -> list[int]: ...

class Stream:
    def __init__(
        self,
        size: int,
        proportion: float | None,
        repeat: float | None,
        choose: int | None,
        name: str | None,
        /,
    ) -> None: ...

class PoissonSettings:
    def __init__(self, expected_batch_size: float, max_batch_size: int | None, /) -> None: ...

class StratifiedSettings:
    batch_size: int
    method: str
    shuffle_block_size: int | None
    seed: str
    def __init__(
        self, batch_size: int, method: str, shuffle_block_size: int | None, seed: str, /
    ) -> None: ...

class SamplerConfig:
    def __init__(
        self,
        settings: PoissonSettings | StratifiedSettings,
        seed: Sequence[int] | None,
        steps: int | None,
        rank: int,
        world_size: int,
        generate_shared_key: Callable[[], list[int]],
        /,
    ) -> None: ...

class SamplerState:
    position: int
    sizes: list[int]
    names: list[str | None]
    shares: list[float]
    order: StratifiedSettings | None
    def __init__(
        self,
        position: int,
        sizes: Sequence[int],
        names: Sequence[str | None],
        shares: Sequence[float],
        order: StratifiedSettings | None,
        /,
    ) -> None: ...

class BatchGenerator:
    expected_batch_size: float
    epoch_size: float
    def generate_global_batch(self, step: int, /) -> list[int]: ...

class SamplerCore:
    expected_batch_size: float
    total_size: int
    steps: int
    position: int
    consumed_step_count: int
    def __init__(self, streams: Sequence[Stream], config: SamplerConfig, /) -> None: ...
    def get_shares(self) -> list[float]: ...
    def get_rates(self) -> list[float]: ...
    def get_caps(self) -> list[int]: ...
    def sample_batch(self, step: int, /) -> Tensor: ...
    def sample_global_batch(self, step: int, /) -> Tensor: ...
    def create_simulation_generator(self) -> BatchGenerator: ...
    def validate_not_forked(self) -> None: ...
    def resolve_padding_multiple(self, padding_multiple: int | None, /) -> int: ...
    def split_and_pad(
        self, indices: Tensor, padding_multiple: int, microbatch_size: int | None, /
    ) -> list[tuple[Tensor, Tensor, Tensor]]: ...
    def advance_position(self) -> int: ...
    def seek(self, position: int, /) -> None: ...
    def skip_consumed_steps(self, step_count: int, /) -> None: ...
    def begin_epoch(self) -> int: ...
    def get_state(self) -> SamplerState: ...
    def validate_state(self, state: SamplerState, /) -> None: ...

class StreamCounts:
    sampled_count: int
    pair_count: int
    distance_sum: float

class MaxDeviation:
    step: int
    stream: int
    row_count: int
    expected_row_count: float

class SamplerTotals:
    streams: list[StreamCounts]
    global_deviation: MaxDeviation
    rank_deviation: MaxDeviation
    max_drift: float
    padding_row_count: int
    padded_lengths: set[int]

class SamplerStatistics:
    def __init__(
        self,
        generator: BatchGenerator,
        planned_steps: int,
        world_size: int,
        padding_multiple: int,
        /,
    ) -> None: ...
    def advance_to(self, end_step: int, /) -> None: ...
    def get_totals(self) -> SamplerTotals: ...
    def count_distinct(self) -> list[int]: ...

class TensorTable:
    @staticmethod
    def from_tensors(fields: Sequence[Tensor], /) -> TensorTable | None: ...
    @staticmethod
    def concatenate(parts: Sequence[TensorTable | None], /) -> TensorTable | None: ...
    @staticmethod
    def select_subset(parent: TensorTable, subset_indices: Tensor, /) -> TensorTable | None: ...
    def gather(self, indices: Tensor, /) -> list[Tensor]: ...
    def get_packed_row_bytes(self) -> int | None: ...
    def has_version_counters(self) -> bool: ...

class StagedBatch:
    def __init__(
        self,
        table: TensorTable,
        microbatches: Sequence[tuple[Tensor, Tensor, Tensor]],
        pin_memory: bool,
        in_background: bool,
        /,
    ) -> None: ...
    def take_buffer(self) -> Tensor: ...
    def is_current(self) -> bool: ...
    def unpack_buffer(self, buffer: Tensor, /) -> list[list[Tensor]]: ...

class GaussianNoise:
    def __init__(self, seed: Sequence[int] | None, /) -> None: ...
    @property
    def handle(self) -> int | None: ...
    def add_(self, tensors: Sequence[Tensor], std: float, scale: float, /) -> None: ...
    def skip_to(self, call_count: int, /) -> None: ...

class ClippedGradSum:
    def __init__(
        self,
        params: Sequence[Tensor],
        max_norm: float,
        names: Sequence[str],
        /,
    ) -> None: ...
    def add(
        self,
        losses: Tensor,
        mask: Tensor | None,
        retain_graph: bool,
        receive: Callable[[int, Tensor], None] | None,
        after_backward: Callable[[], None] | None,
        on_custom_function: Callable[[torch.autograd.graph.Node], None],
        /,
    ) -> int: ...
    def is_reached(self, parameter: int, /) -> bool: ...
    def take(self) -> list[Tensor]: ...
    @property
    def methods(self) -> list[str]: ...
