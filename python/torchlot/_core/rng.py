"""The generator states that dropout and augmentation use during a step.

A row's random numbers depend on its index in the batch, so adding an example changes those of the
others. Clipping bounds an example's influence only if that change is unobservable, which requires
secret generator states.
"""

import contextlib
import ctypes
import os
import random
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# In 64-bit fields, the CPU generator's state holds the seed that it reports, two for its position,
# and then one for each 32-bit word of the Mersenne Twister.
_TWISTER_WORD_COUNT = 624
_TWISTER_FIELDS = slice(3, 3 + _TWISTER_WORD_COUNT)
_TEMPLATE_STATE = torch.Generator().get_state().numpy().view(np.uint64)

_spare_bit_generators: list[np.random.MT19937] = []


class RngManager:
    """Scopes the global generators of torch, NumPy and Python.

    They are secret if `is_secret`. Otherwise torch's are reproducible after a resume.
    `rank` is None in a single process. Ranks derive their states from `seed`, because a checkpoint
    holds the generator states of one rank only.
    """

    def __init__(self, device: torch.device, *, is_secret: bool, rank: int | None) -> None:
        self.is_secret = is_secret
        self.device = device
        self._rank = rank
        self._seed: int | None = None

    @property
    def seed(self) -> int:
        """The root of every non-secret state. The default is torch's seed at the first read."""
        if self._seed is None:
            self._seed = torch.initial_seed()
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    def fork_rng_for_step(self, step: int) -> AbstractContextManager[None]:
        """Spans a step's data loading, and its forward and backward passes."""
        if self.is_secret:
            return _ForkedRng(self.device, None)
        if self._rank is None:
            return contextlib.nullcontext()
        return self.fork_shared_rng(step, self._rank)

    def fork_rng_for_validation(self, *seed_parts: int) -> AbstractContextManager[None]:
        """Spans reads of records by index, which must neither advance nor seed the generators.

        A resumed run is validated at other steps than an uninterrupted one, and a dataset may call
        `torch.manual_seed`.
        """
        if self.is_secret:
            return _ForkedRng(self.device, None)
        return self.fork_shared_rng(*seed_parts)

    def fork_shared_rng(self, *seed_parts: int) -> AbstractContextManager[None]:
        """The state inside this context is never secret, and is equal on every rank."""
        return _ForkedRng(self.device, hash((self.seed, *seed_parts)))

    def reseed_from_entropy(self) -> None:
        """Inside `fork_rng_for_step`, overrides any seeding by the user's code."""
        if self.is_secret:
            _seed_all_generators(self.device, None)

    def get_batch_seed(self, step: int, microbatch_index: int) -> int | None:
        """Returns the argument of `seed_worker` for the worker that loads this microbatch."""
        if self.is_secret:
            return None
        return hash((self.seed, step, self._rank or 0, microbatch_index))


class _ForkedRng:
    """Seeds the generators on entry, and restores their states on exit."""

    def __init__(self, device: torch.device, seed: int | None) -> None:
        self._device = device
        self._seed = seed

    def __enter__(self) -> None:
        self._states = [(each, each.get_state()) for each in _get_generators(self._device)]
        self._python_state = random.getstate()
        # Exchanging NumPy's bit generator is 100 times faster than saving and restoring its state.
        self._bit_generator = get_bit_generator()
        self._cached_normal = _pop_cached_normal(self._bit_generator)
        self._spare = _spare_bit_generators.pop() if _spare_bit_generators else np.random.MT19937()
        try:
            set_bit_generator(self._spare)
            _seed_all_generators(self._device, self._seed)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for generator, state in self._states:
            generator.set_state(state)
        random.setstate(self._python_state)
        set_bit_generator(self._bit_generator)
        _spare_bit_generators.append(self._spare)
        if self._cached_normal is not None:
            numpy_state: Any = np.random.get_state(legacy=False)
            np.random.set_state(numpy_state | {"has_gauss": 1, "gauss": self._cached_normal})


def get_rng_states(device: torch.device) -> dict[str, torch.Tensor | None]:
    """Returns the states of the CPU's and `device`'s generators, under their checkpoint keys."""
    cuda_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"torch_rng": torch.get_rng_state(), "cuda_rng": cuda_state}


def set_rng_states(device: torch.device, states: Mapping[str, Any]) -> None:
    torch.set_rng_state(states["torch_rng"])
    if device.type == "cuda" and states["cuda_rng"] is not None:
        torch.cuda.set_rng_state(states["cuda_rng"], device)


def seed_worker(seed: int | None) -> None:
    """Seeds torch, Python and NumPy in a loader worker. None selects operating-system entropy."""
    _seed_all_generators(torch.device("cpu"), seed)


def _seed_all_generators(device: torch.device, seed: int | None) -> None:
    for generator in _get_generators(device):
        _seed_generator(generator, seed)
    random.seed(secrets.randbits(128) if seed is None else seed)
    np.random.seed(np.frombuffer(os.urandom(16), np.uint32) if seed is None else seed % 2**32)


def _pop_cached_normal(bit_generator: np.random.BitGenerator) -> float | None:
    """Returns the second sample of NumPy's last normal pair, which `set_bit_generator` discards."""
    if type(bit_generator) is not np.random.MT19937:
        state: Any = np.random.get_state(legacy=False)
        return state["gauss"] if state["has_gauss"] else None
    # `get_state` takes 40 us for a Mersenne Twister. A cached sample leaves its words and position
    # unchanged, and these are read from its address in 1 us.
    address, byte_count = bit_generator.ctypes.state_address, 4 * (_TWISTER_WORD_COUNT + 1)
    words = ctypes.string_at(address, byte_count)
    sample = np.random.standard_normal()
    if ctypes.string_at(address, byte_count) == words:
        return sample
    ctypes.memmove(address, words, byte_count)
    return None


def _get_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


def _seed_generator(generator: torch.Generator, seed: int | None) -> None:
    if seed is not None:
        generator.manual_seed(seed)
    elif generator.device.type != "cpu":
        generator.manual_seed(secrets.randbits(64))
    else:
        # On the CPU `manual_seed` uses only 32 bits, which an exhaustive search can recover.
        entropy, state = os.urandom(8 + 4 * _TWISTER_WORD_COUNT), _TEMPLATE_STATE.copy()
        state[0] = int.from_bytes(entropy[:8])
        state[_TWISTER_FIELDS] = np.frombuffer(entropy, np.uint32, offset=8)
        generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
