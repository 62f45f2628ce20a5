"""Replaces torch's random samples by quantiles of their distributions.

A fixed seed is not sufficient to compare batches, because a row's samples would depend on its index
and on the batch size. A quantile is equal for all elements, and for all calls from one call site.
"""

import itertools
import math
import sys
from collections.abc import Callable, Mapping
from statistics import NormalDist
from types import FrameType
from typing import Any, NamedTuple

import torch

Arguments = Mapping[str, Any]
CallSite = tuple[str, tuple[int | None, ...]]  # a file name, and a position in it

# Its multiples are evenly distributed modulo 1.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

# A threshold on one of these samples is covered by the two extreme quantiles.
_MONOTONIC_SAMPLERS = ("randn", "normal", "standard_normal", "gauss", "bernoulli")
_LIBRARY_PREFIXES = ("torch.", "torchlot.")


class Variant(NamedTuple):
    """The outcome of all random choices in a trial."""

    quantile: float
    varies_by_site: bool = False
    drops_all: bool = False  # otherwise dropout keeps every element


class QuantileSource:
    """Assigns a quantile to each call site, for all the trials of one comparison.

    Rejection sampling needs another value to terminate. So the quantile advances when one function
    call repeats a site more often than a loop over the rows would.
    """

    def __init__(self, variant: Variant, row_count: int) -> None:
        self.variant = variant
        self._repeat_limit = self._initial_repeat_limit = 2 * row_count + 16
        self._sites: dict[tuple[int, int], CallSite] = {}
        self._offsets: dict[CallSite, int] = {}
        self._repeats: dict[CallSite, tuple[FrameType, int]] = {}  # in the current trial
        self._excess_repeats: dict[CallSite, int] = {}  # the largest counts above the limit
        self._sites_by_trial: set[frozenset[CallSite]] = set()
        self._has_raised_limit = False
        self.has_dropout = False
        self.sampler_names: set[str] = set()  # other than dropout

    @property
    def needs_quantile_grid(self) -> bool:
        return not all(name.startswith(_MONOTONIC_SAMPLERS) for name in self.sampler_names)

    def get_quantile(self, sampler_name: str) -> float:
        self.sampler_names.add(sampler_name)
        frame, site = self._get_caller()
        offset = self._offsets.setdefault(site, len(self._offsets) * self.variant.varies_by_site)
        last_frame, count = self._repeats.get(site, (frame, 0))
        count = count + 1 if frame is last_frame else 1
        self._repeats[site] = frame, count
        if count >= self._repeat_limit:
            self._repeat_limit = self._initial_repeat_limit
            self._excess_repeats[site] = max(count, self._excess_repeats.get(site, 0))
        return (self.variant.quantile + (offset + count // self._repeat_limit) * GOLDEN_RATIO) % 1

    def finish_trial(self) -> None:
        self._sites_by_trial.add(frozenset(self._repeats))
        self._repeats.clear()

    def prepare_retry(self) -> bool:
        """Returns whether the trials may have had unequal samples, and if so removes a cause."""
        excess_repeats, self._excess_repeats = self._excess_repeats, {}
        if self.variant.varies_by_site and len(self._sites_by_trial) > 1:
            self.variant = self.variant._replace(varies_by_site=False)
            self._offsets.clear()
            return True
        if excess_repeats and not self._has_raised_limit:
            # A long loop, as over all tokens, may need no new value.
            self._repeat_limit, self._has_raised_limit = 2 * max(excess_repeats.values()), True
        else:
            # Otherwise start at the last value, which the loop accepted.
            for site, count in excess_repeats.items():
                self._offsets[site] += count // self._repeat_limit
        return bool(excess_repeats)

    def _get_caller(self) -> tuple[FrameType, CallSite]:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARY_PREFIXES):
            frame = frame.f_back
        code, key = frame.f_code, (id(frame.f_code), frame.f_lasti)
        if key not in self._sites:
            # `f_lasti` itself changes when the interpreter specializes a call.
            position = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
            self._sites[key] = code.co_filename, position
        return frame, self._sites[key]


def _stub_uniform(arguments: Arguments, quantile: float) -> Any:
    low, high = arguments.get("from", 0), arguments.get("to", 1)
    return low + quantile * (high - low)


def _stub_normal(arguments: Arguments, quantile: float) -> Any:
    return arguments.get("mean", 0) + NormalDist().inv_cdf(quantile) * arguments.get("std", 1)


def _stub_integer(arguments: Arguments, quantile: float) -> Any:
    low = arguments.get("low", arguments.get("from", 0))
    high = arguments.get("high", arguments.get("to"))
    return low + math.floor(quantile * ((2 if high is None else high) - low))


def _stub_multinomial(arguments: Arguments, quantile: float) -> Any:
    cumulative = arguments["self"].cumsum(-1)
    return (cumulative < quantile * cumulative[..., -1:]).sum(-1, keepdim=True)


# For each random operator, a value in its support that depends on no other row's parameters.
RANDOM_OP_STUBS: dict[str, Callable[[Arguments, float], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform", "uniform_"), _stub_uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_", "cauchy_"), _stub_normal),
    **dict.fromkeys(("randint", "randint_like", "random_"), _stub_integer),
    **dict.fromkeys(("bernoulli", "bernoulli_"), lambda args, q: args.get("p", args["self"]) > q),
    **dict.fromkeys(("exponential_", "log_normal_"), lambda _, q: -math.log(q)),
    "geometric_": lambda _, q: math.ceil(-math.log(q)),
    "multinomial": _stub_multinomial,
    "poisson": lambda args, q: (2 * q * args["self"]).round(),
    "binomial": lambda args, q: (q * args["count"]).round(),
    "_standard_gamma": lambda args, q: 2 * q * args["self"],
    "_sample_dirichlet": lambda args, _: args["self"] / args["self"].sum(-1, keepdim=True),
    # The identity permutation would conceal dependence on a randomly paired example.
    "randperm": lambda args, _: torch.arange(args["n"]).roll(1),
}
