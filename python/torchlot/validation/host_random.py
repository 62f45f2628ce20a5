"""Replaces the samples of NumPy and of Python's `random`, as `random_stubs` does for torch."""

import contextlib
import gc
import random
import threading
from collections.abc import Callable, Iterator
from functools import partial
from statistics import NormalDist
from types import CellType
from typing import Any

import numpy as np

from torchlot.validation.random_stubs import QuantileSource

_NUMPY_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState)
_STATE_METHODS = {"seed", "getstate", "setstate", "get_state", "set_state", "spawn"}
_UNIFORM_SAMPLERS = {"rand", "random", "random_sample"}
_PERMUTATION_SAMPLERS = {"permutation", "permuted", "shuffle"}
_VECTOR_SAMPLERS = {"dirichlet", "multinomial", "multivariate_normal"}
# NumPy takes 128 bits from the operating system. A shorter seed was chosen by the user.
_MIN_SECRET_SEED = 2**96


class _ThreadState(threading.local):
    source: QuantileSource | None = None
    # Global generators that user code has seeded. Their samples are not secret, so get no stub.
    seeded_generators: frozenset[object] = frozenset()


_thread_state = _ThreadState()
_default_rng = np.random.default_rng
_bit_generator = np.random.MT19937()
_legacy_generator = np.random.RandomState(_bit_generator)


class _QuantileRandom(random.Random):
    """Its first uniform sample is `quantile`. Later ones vary, so that rejection loops end."""

    def __init__(self, quantile: float) -> None:
        super().__init__(quantile)
        self._samples = [quantile]

    def random(self) -> float:
        return self._samples.pop() if self._samples else super().random()

    def _randbelow(self, limit: int) -> int:
        return min(int(self.random() * limit), limit - 1)


def _sample_python(name: str, quantile: float, /, *args: Any, **kwargs: Any) -> Any:
    result = getattr(_QuantileRandom(quantile), name)(*args, **kwargs)
    return result[:1] * len(result) if name == "choices" else result


def _sample_numpy(generator: Any, name: str, quantile: float, /, *args: Any, **kwargs: Any) -> Any:
    def sample(*args: Any, **kwargs: Any) -> Any:
        _legacy_generator.seed(int(quantile * 2**32))
        return getattr(generator, name)(*args, **kwargs)

    def get_argument(index: int, keyword: str, default: Any) -> Any:
        return args[index] if index < len(args) else kwargs.get(keyword, default)

    result = sample(*args, **kwargs)
    if name in _PERMUTATION_SAMPLERS or (name == "choice" and not get_argument(2, "replace", True)):
        return result
    if name in _UNIFORM_SAMPLERS:
        value = quantile
    elif name == "uniform":
        low, high = np.asarray(get_argument(0, "low", 0)), np.asarray(get_argument(1, "high", 1))
        value = low + quantile * (high - low)
    elif name == "normal":
        scale = np.asarray(get_argument(1, "scale", 1))
        value = np.asarray(get_argument(0, "loc", 0)) + NormalDist().inv_cdf(quantile) * scale
    elif not isinstance(result, np.ndarray) or result.size == 0:
        return result
    elif name in _VECTOR_SAMPLERS:
        value = result.reshape(-1, result.shape[-1])[0]
    elif name == "choice":
        population_rank = max(np.ndim(get_argument(0, "a", 0)), 1)
        value = result[(0,) * (result.ndim - population_rank + 1)]
    elif any(hasattr(value, "__array__") and np.ndim(value) for value in (*args, *kwargs.values())):
        # Each element has its own parameters. Only a size can be a tuple.
        parameters = [value for value in args if not isinstance(value, tuple)]
        keywords = {key: value for key, value in kwargs.items() if key not in ("size", "dtype")}
        value = np.vectorize(sample)(*parameters, **keywords)
    else:
        value = result.flat[0]
    if not isinstance(result, np.ndarray):
        return type(result)(value)
    result[...] = value
    return result


class _SamplerStub:
    """Calls `original`, except in the thread of a trial. A reference may outlive the trial."""

    __slots__ = ("_name", "_original", "_prefix", "_sample")

    def __init__(self, original: Any, name: str, sample: Callable[..., Any], *prefix: Any) -> None:
        self._original, self._name, self._sample, self._prefix = original, name, sample, prefix

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        source, generator = _thread_state.source, getattr(self._original, "__self__", None)
        if source is None or generator in _thread_state.seeded_generators:
            return self._original(*args, **kwargs)
        quantile = source.get_quantile(self._name)
        return self._sample(*self._prefix, self._name, quantile, *args, **kwargs)


class _GeneratorStub:
    __slots__ = ("_original",)

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._original, name)
        if not callable(attribute) or name.startswith("_") or name in _STATE_METHODS:
            return attribute
        is_legacy = isinstance(self._original, np.random.RandomState)
        generator = _legacy_generator if is_legacy else np.random.Generator(_bit_generator)
        return _SamplerStub(attribute, name, _sample_numpy, generator)


def _create_default_rng(seed: Any = None) -> Any:
    if isinstance(seed, _GeneratorStub):
        return seed
    is_stubbed = seed is None and _thread_state.source is not None
    return _GeneratorStub(_default_rng()) if is_stubbed else _default_rng(seed)


def _seed_generator(original: Any, generator: object, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if next(iter((*args, *kwargs.values())), None) is not None:
        _thread_state.seeded_generators |= {generator}


def _create_module_stubs(module: Any, owner: type, *sampler: Any) -> list[tuple[Any, str, Any]]:
    stubs: dict[str, Any] = {
        name: _SamplerStub(getattr(module, name), name, *sampler)
        for name in module.__all__
        if hasattr(owner, name) and name not in _STATE_METHODS
    }
    stubs["seed"] = partial(_seed_generator, module.seed, module.shuffle.__self__)
    return [(vars(module), name, stub) for name, stub in stubs.items()]


class HostRandomStubs:
    """Replaces the references through which user code reaches these generators."""

    def __init__(self) -> None:
        # Each entry is a dictionary and a key, or a closure cell and None, and then the stub.
        self._references: list[tuple[Any, str | None, Any]] = [
            *_create_module_stubs(random, random.Random, _sample_python),
            *_create_module_stubs(
                np.random, np.random.RandomState, _sample_numpy, _legacy_generator
            ),
            (vars(np.random), "default_rng", _create_default_rng),
        ]
        self._module_stubs = {id(holder[key]): stub for holder, key, stub in self._references}
        self._module_reference_count = len(self._references)
        self._originals = tuple(holder[key] for holder, key, _ in self._references)
        self._seeded_by_dataset: frozenset[object] = frozenset()

    @contextlib.contextmanager
    def record_dataset_seeding(self) -> Iterator[None]:
        """Spans reads of records. A seed that the dataset sets also applies to `collate_fn`."""
        with self.install_stubs(None):
            yield
            self._seeded_by_dataset = _thread_state.seeded_generators

    @contextlib.contextmanager
    def install_stubs(self, source: QuantileSource | None) -> Iterator[None]:
        originals = [_exchange(*reference) for reference in self._references]
        try:
            _thread_state.source = source
            _thread_state.seeded_generators = self._seeded_by_dataset
            yield
        finally:
            _thread_state.source = None
            for (holder, key, _), original in zip(self._references, originals, strict=True):
                _exchange(holder, key, original)

    def find_references(self) -> bool:
        """Scans the heap for imported samplers and unseeded NumPy generators, which is slow.

        Returns whether the references have changed. A generator with an explicit seed is left to
        fail the test, because known samples that depend on a row's index void the guarantee.
        """
        generators = [
            each
            for each in gc.get_objects()
            if type(each) in _NUMPY_GENERATOR_TYPES and _has_secret_seed(each)
        ]
        stubs = self._module_stubs | {id(each): _GeneratorStub(each) for each in generators}
        found: dict[object, tuple[Any, str | None, Any]] = {}
        for holder in gc.get_referrers(*generators, *self._originals):
            if type(holder) is CellType:
                found[id(holder)] = holder, None, stubs[id(holder.cell_contents)]
                continue
            names = holder if type(holder) is dict else getattr(holder, "__dict__", None)
            if type(names) is dict and not _is_library_namespace(names):
                for key, value in list(names.items()):
                    if id(value) in stubs and isinstance(key, str):
                        found[id(names), key] = names, key, stubs[id(value)]
        old_count, count = len(self._references), self._module_reference_count
        self._references[count:] = found.values()
        return len(self._references) != old_count


def _has_secret_seed(generator: Any) -> bool:
    bit_generator = getattr(generator, "bit_generator", None) or generator._bit_generator
    entropy = getattr(bit_generator.seed_seq, "entropy", None)
    return (
        bit_generator is not _bit_generator
        and isinstance(entropy, int)
        and entropy >= _MIN_SECRET_SEED
    )


def _is_library_namespace(names: dict[Any, Any]) -> bool:
    name = names.get("__name__")
    return isinstance(name, str) and name.partition(".")[0] in ("numpy", "random", "torchlot")


def _exchange(holder: Any, key: str | None, value: Any) -> Any:
    if key is None:
        original, holder.cell_contents = holder.cell_contents, value
    else:
        original, holder[key] = holder[key], value
    return original
