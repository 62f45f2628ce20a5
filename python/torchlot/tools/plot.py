"""Plots a sampler's mixture over time, beside that of a uniform shuffle."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlot._core import _C
from torchlot.data import StratifiedSampler, StreamSampler
from torchlot.tools.reports import format_stream_label

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError(
        "A plot needs matplotlib, the `plot` extra: pip install matplotlib"
    ) from error

_MAX_BATCHES = 200
_MAX_BANDS = 20
_MAX_LABEL_LENGTH = 40
# Stream names are rendered literally, regardless of the user's matplotlibrc.
_STYLE: Any = {"text.usetex": False, "text.parse_math": False}


def plot_mixture(
    sampler: StreamSampler,
    generator: _C.BatchGenerator,
    method: str,
    steps: int,
    path: str | os.PathLike[str],
) -> None:
    """Stacks the streams' shares of single batches, one from each interval of the run."""
    shares = np.array(sampler.shares)
    edges = np.linspace(0, steps, min(steps, _MAX_BATCHES) + 1).astype(int)
    # Evenly spaced steps could alias with a stream's period, and never show that stream.
    plotted_steps = np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist()
    bands, labels = _assign_bands(shares, [stream.name for stream in sampler.streams])
    panels = {
        f"torchlot, {method}": (generator, [stream.size for stream in sampler.streams]),
        "uniform shuffle": _create_uniform_shuffle(generator, shares),
    }
    palette = matplotlib.colormaps["tab20"]
    colors = [palette(index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, 4.6), dpi=110, layout="constrained")
        axes_row = figure.subplots(1, 2, sharey=True)
        for axes, (title, (source, sizes)) in zip(axes_row, panels.items(), strict=True):
            stream_ends = np.cumsum(sizes)
            band_shares = [
                _compute_band_shares(source.generate_global_batch(step), stream_ends, bands)
                for step in plotted_steps
            ]
            areas = axes.stackplot(
                edges,
                np.transpose([*band_shares, band_shares[-1]]),
                colors=colors,
                step="post",
                linewidth=0,
            )
            targets = np.bincount(bands, shares).cumsum()[:-1]
            axes.hlines(targets, 0, steps, colors="black", linewidths=0.6, linestyles="dashed")
            axes.set(title=title, xlabel="step", xlim=(0, steps), ylim=(0, 1))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.xaxis.set_major_formatter("{x:,.0f}")
        axes_row[0].set_ylabel(
            f"share of a batch of {sampler.expected_batch_size:,.10g} (dashed: target)"
        )
        axes_row[0].yaxis.set_major_formatter(PercentFormatter(1))
        # A legend drops labels that start with an underscore, so they are set afterwards.
        legend = figure.legend(
            areas[::-1], ["-"] * len(areas), loc="outside right center", frameon=False
        )
        for text, name in zip(legend.get_texts(), reversed(labels), strict=True):
            text.set_text(name)
        _save_figure(figure, path)


def _save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    # Without a format, matplotlib would append a suffix to a path that has none.
    file_format = Path(path).suffix[1:] or "png"
    try:
        figure.savefig(path, format=file_format)
    except OSError:
        raise
    except Exception as error:  # each backend reports a missing program or codec differently
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"plot is {os.fspath(path)!r}, but matplotlib cannot write {file_format!r} files "
            f"({reason}): use a .png, .svg or .pdf path"
        ) from error


def _assign_bands(
    shares: NDArray[Any], names: Sequence[str | None]
) -> tuple[NDArray[Any], list[str]]:
    """Each stream's band, and the bands' labels. The smallest streams may share a band."""
    band_count = len(names) if len(names) <= _MAX_BANDS else _MAX_BANDS - 1
    plotted_streams = np.sort(np.argsort(-shares, kind="stable")[:band_count])
    bands = np.full(len(names), band_count)
    bands[plotted_streams] = np.arange(band_count)
    labels = [
        _truncate_label(format_stream_label(names[index], index))
        for index in plotted_streams.tolist()
    ]
    return bands, labels if band_count == len(names) else [
        *labels,
        f"{len(names) - band_count:,} others",
    ]


def _truncate_label(text: str) -> str:
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[-half:]}"


def _create_uniform_shuffle(
    generator: _C.BatchGenerator, shares: NDArray[Any]
) -> tuple[_C.BatchGenerator, list[int]]:
    """A shuffle of one dataset that has the streams in proportion, and the streams' sizes in it."""
    batch_size = max(round(generator.expected_batch_size), 1)
    total_size = min(max(generator.epoch_size, batch_size, len(shares)), 2.0**61)
    sizes = [round(share * total_size) for share in shares.tolist()]
    sampler = StratifiedSampler(sum(sizes), batch_size, rank=0, world_size=1)
    return sampler.create_simulation_generator(), sizes


def _compute_band_shares(
    indices: list[int], stream_ends: NDArray[Any], bands: NDArray[Any]
) -> NDArray[Any]:
    streams = stream_ends.searchsorted(np.array(indices, np.int64), "right")
    return np.bincount(bands[streams], minlength=bands.max() + 1) / max(len(streams), 1)
