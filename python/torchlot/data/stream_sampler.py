"""The base class of the samplers: a Python interface to `_C.SamplerCore`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler

from torchlot._core import (
    _C,
    PrivacyError,
    broadcast_from_rank_0,
    get_rank_and_world_size,
    key_from_seed,
    validate_integer,
    validate_state_format,
)
from torchlot.data.streams import Stream, validate_streams

_STATE_KIND = "torchlot sampler"
_STATE_FORMAT = 1


class StreamSampler(Sampler[list[int]]):
    """A position in a sequence of batches, each a function of a key and a step.

    A pickle holds the constructor's arguments, `_position` and `_spent`. Released pickles fix
    these attribute names.
    """

    def __init__(
        self,
        streams: int | Sequence[Stream],
        steps: int | None,
        seed: int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self._streams = validate_streams(streams)
        group_rank, group_size = get_rank_and_world_size()
        self._world_size = validate_integer(
            "world_size", group_size if world_size is None else world_size
        )
        self._rank = validate_integer("rank", group_rank if rank is None else rank, minimum=0)
        self._seed = seed
        self._steps = None if steps is None else validate_integer("steps", steps)
        self._core = self._create_core()

    @property
    def streams(self) -> tuple[Stream, ...]:
        return self._streams

    @property
    def shares(self) -> list[float]:
        """The streams' mixture weights, normalized to sum to 1."""
        return self._core.get_shares()

    @property
    def total_size(self) -> int:
        return self._core.total_size

    @property
    def expected_batch_size(self) -> float:
        return self._core.expected_batch_size

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def position(self) -> int:
        """The step of the next batch."""
        return self._core.position

    def __len__(self) -> int:
        return self._core.steps

    def __iter__(self) -> Iterator[list[int]]:
        return _EpochIterator(self)

    def batch(self, step: int) -> Tensor:
        """This rank's indices at `step`, in stream order. It does not change the position."""
        if type(step) is not int or not 0 <= step < 2**63:
            step = validate_integer("step", step, minimum=0)
        return self._core.sample_batch(step)

    def state_dict(self) -> dict[str, Any]:
        """The position and the public settings, without the key. It is equal on all ranks."""
        state = self._core.get_state()
        entries = {
            "kind": _STATE_KIND,
            "format": _STATE_FORMAT,
            "sizes": state.sizes,
            "names": state.names,
            "step": state.position,
        }
        if order := state.order:
            entries["shares"] = state.shares
            entries["order"] = {
                "batch_size": order.batch_size,
                "method": order.method,
                "shuffle_block_size": order.shuffle_block_size,
                "seed": int(order.seed),
            }
        return entries

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seek(self.validate_state(state))

    def __getstate__(self) -> dict[str, Any]:
        arguments = {name: value for name, value in vars(self).items() if name != "_core"}
        return arguments | {"_position": self.position, "_spent": self._core.consumed_step_count}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._core = self._create_core()
        self._core.skip_consumed_steps(vars(self).pop("_spent", 0))
        self.seek(vars(self).pop("_position"))

    # The methods below are for the loader, the engine and the simulator.

    def validate_state(self, state: Mapping[str, Any]) -> int:
        """Returns the position in `state`, or raises if `state` is for other batches."""
        validate_state_format("state", state, _STATE_KIND, _STATE_FORMAT)
        try:
            position = validate_integer("the state's step", state["step"], minimum=0)
            names, shares = state.get("names") or [], state.get("shares", [])
            order = _parse_order(**state["order"]) if "order" in state else None
            parsed = _C.SamplerState(position, state["sizes"], names, shares, order)
        except (KeyError, TypeError) as error:
            raise ValueError(
                "state has a missing or mistyped entry: pass the result of a sampler's state_dict()"
            ) from error
        self._core.validate_state(parsed)
        return position

    def seek(self, position: int) -> None:
        """Sets the position, which may rewind it. The next iteration resumes from there."""
        self._core.seek(position)

    def begin_epoch(self) -> int:
        """Returns `len(self)`, or the remainder of the epoch that a loaded state resumes."""
        return self._core.begin_epoch()

    def advance_position(self) -> int:
        """Returns the position, and then increments it."""
        return self._core.advance_position()

    def sample_global_batch(self, step: int) -> Tensor:
        """The indices of all ranks at `step`."""
        return self._core.sample_global_batch(step)

    def resolve_padding_multiple(self, padding_multiple: int | None) -> int:
        if padding_multiple is not None:
            padding_multiple = validate_integer("padding_multiple", padding_multiple)
        return self._core.resolve_padding_multiple(padding_multiple)

    def split_and_pad(
        self, indices: Tensor, padding_multiple: int, microbatch_size: int | None
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns each microbatch's padded indices, mask and stream indices."""
        return self._core.split_and_pad(indices, padding_multiple, microbatch_size)

    def create_simulation_generator(self) -> _C.BatchGenerator:
        """Generates this sampler's batches if it is seeded, and otherwise uses another key."""
        return self._core.create_simulation_generator()

    def _create_settings(self) -> _C.PoissonSettings | _C.StratifiedSettings:
        raise NotImplementedError

    def _create_core(self) -> _C.SamplerCore:
        streams = [
            _C.Stream(stream.size, stream.proportion, stream.repeat, stream.choose, stream.name)
            for stream in self._streams
        ]
        key = None if self._seed is None else key_from_seed(self._seed)
        config = _C.SamplerConfig(
            self._create_settings(),
            key,
            self._steps,
            self._rank,
            self._world_size,
            functools.partial(_generate_shared_key, self._world_size),
        )
        return _C.SamplerCore(streams, config)


def _parse_order(
    batch_size: int, method: str, shuffle_block_size: int | None, seed: int
) -> _C.StratifiedSettings:
    return _C.StratifiedSettings(batch_size, method, shuffle_block_size, str(seed))


def _generate_shared_key(world_size: int) -> list[int]:
    if get_rank_and_world_size()[1] == 1:
        raise PrivacyError(
            f"world_size is {world_size}, but there is no process group to broadcast a key over: "
            "initialize the group before creating the sampler, or give every rank the same secret "
            "seed"
        )
    return broadcast_from_rank_0(_C.key_from_entropy())


class _EpochIterator(Iterator[list[int]]):
    """Its state lets torchdata's `StatefulDataLoader` distinguish an epoch's end from the next."""

    def __init__(self, sampler: StreamSampler) -> None:
        self._sampler = sampler
        # The epoch begins at the first batch, since torch's loader discards unused iterators.
        self._remaining_steps: int | None = None

    def __next__(self) -> list[int]:
        if self._remaining_steps is None:
            self._remaining_steps = self._sampler.begin_epoch()
        if self._remaining_steps <= 0:
            raise StopIteration
        self._remaining_steps -= 1
        return self._sampler.batch(self._sampler.advance_position()).tolist()

    def state_dict(self) -> dict[str, Any]:
        if self._remaining_steps is None:
            return {"end": None}
        return {"end": self._sampler.position + self._remaining_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The sampler's own state must be loaded first, as torchdata does."""
        end = state["end"]
        self._remaining_steps = None if end is None else end - self._sampler.position
