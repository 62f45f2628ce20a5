import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import torchlot
from torchlot import DataLoader, PoissonSampler, StratifiedSampler, Stream, accounting, simulate
from torchlot.__main__ import main

SIZES = [40, 900, 200_000]
STREAMS = [Stream(size, proportion=weight) for size, weight in zip(SIZES, [2, 7, 4], strict=True)]


@pytest.mark.parametrize(
    ("sampler_type", "options"),
    [
        (StratifiedSampler, {}),
        (StratifiedSampler, {"method": "per_stream"}),
        (PoissonSampler, {"max_batch_size": 60}),
    ],
)
def test_simulation_matches_the_loaders(sampler_type, options):
    samplers = [
        sampler_type(STREAMS, 50, steps=60, seed=3, rank=r, world_size=3, **options)
        for r in range(3)
    ]
    report = simulate(samplers[1], padding_multiple=4)

    dataset = TensorDataset(torch.arange(sum(SIZES)))
    ranks = [list(DataLoader(dataset, sampler, padding_multiple=4)) for sampler in samplers]
    counts = np.array([[b.stream[b.mask].bincount(minlength=3).tolist() for b in r] for r in ranks])
    decile_counts = counts.sum(0).reshape(10, 6, 3).sum(1)
    batches = [batch for rank in ranks for batch in rank]
    for index, stream in enumerate(report.streams):
        sampled = torch.cat([b.data[0][b.mask & (b.stream == index)] for b in batches])
        assert stream.drawn == len(sampled)
        assert stream.repeats == len(sampled) - len(sampled.unique())
        assert stream.never_seen == SIZES[index] - len(sampled.unique())
        assert stream.share_by_tenth == pytest.approx(
            decile_counts[:, index] / decile_counts.sum(1)
        )

    shares = 50 * np.array([2, 7, 4]) / 13
    errors = counts.sum(0) - shares
    worst, rank_worst = report.worst_batch, report.worst_rank_batch
    assert worst.rows == counts[:, worst.step, worst.stream].sum()
    assert abs(worst.rows - worst.expected_rows) == pytest.approx(abs(errors).max())
    assert abs(rank_worst.rows - rank_worst.expected_rows) == pytest.approx(
        abs(counts - shares / 3).max()
    )
    assert report.largest_drift == pytest.approx(abs(errors.cumsum(0)).max())
    assert report.shapes == sorted({len(batch.mask) for batch in batches})
    assert report.padding_waste == pytest.approx(
        1 - counts.sum() / sum(len(b.mask) for b in batches)
    )


def test_shuffle_quality_distinguishes_a_full_shuffle_from_blocks():
    for sampler in StratifiedSampler(10**5, 100), PoissonSampler(10**5, 100, seed=0):
        assert simulate(sampler).shuffle_quality_by_tenth == pytest.approx([1] * 10, abs=0.05)
    block_report = simulate(StratifiedSampler(10**5, 100, shuffle_block_size=10**4))
    assert 0.05 < block_report.streams[0].shuffle_quality < 0.15


def test_simulation_does_not_reveal_secret_batches():
    sampler = PoissonSampler(STREAMS, 50, steps=50)
    assert simulate(sampler) != simulate(sampler)


def test_a_short_run_over_huge_streams():
    report = simulate(StratifiedSampler([Stream(10**15), Stream(0, choose=0)], 8), 3)
    assert report.streams[0].never_seen == 10**15 - 24
    assert report.streams[0].share_by_tenth == [1, 1, 1]
    assert report.streams[1].shuffle_quality is None


def test_stream_names_are_rendered_literally(tmp_path):
    import matplotlib

    names = ["_private", r"$\frac$", "a<b>&c", "two\nlines"]
    sampler = StratifiedSampler([Stream(50, name=name) for name in names], 8)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        report = simulate(sampler, plot=tmp_path / "mix.svg")
    expected_labels = {*names[:3], r"two\nlines"}
    assert expected_labels <= set(ElementTree.parse(tmp_path / "mix.svg").getroot().itertext())
    assert expected_labels <= {line.split()[0] for line in str(report).splitlines() if line}
    assert [stream["name"] for stream in json.loads(report.to_json())["streams"]] == names


def test_a_plot_groups_the_smallest_of_many_streams(tmp_path):
    sampler = PoissonSampler([Stream(size) for size in range(1, 100)], 2, seed=0)
    simulate(sampler, 30, plot=tmp_path / "mix.svg")
    assert "80 others" in (tmp_path / "mix.svg").read_text()


@pytest.mark.parametrize("max_batch_size", [None, 40])
def test_budget_is_set_by_the_worst_stream(max_batch_size):
    streams = [Stream(900), Stream(100, repeat=3, name="rare"), Stream(9, choose=0)]
    sampler = PoissonSampler(streams, 20, max_batch_size=max_batch_size)
    report = torchlot.budget(sampler, epsilon=2, delta=1e-5, steps=10)
    common, rare, unused = report.streams
    assert report.worst_stream == 1
    assert 1.99 < report.epsilon == rare.epsilon <= 2
    assert unused.epsilon == 0 < common.epsilon < 1.5
    expected = accounting.noise_multiplier(sampler, 2, 10, 1e-5)
    assert report.noise_multiplier == pytest.approx(expected, rel=2e-4)


def test_truncation_can_make_a_lower_rate_the_worst():
    sampler = PoissonSampler([Stream(10, repeat=1.1), Stream(5000)], 100, max_batch_size=105)
    report = torchlot.budget(sampler, epsilon=1, delta=1e-5, steps=10)
    assert sampler.rates[0] > sampler.rates[1]
    assert report.worst_stream == 1
    assert 0.99 < report.epsilon <= 1


def test_a_budget_needs_poisson_batches():
    with pytest.raises(torchlot.PrivacyError, match="PoissonSampler"):
        torchlot.budget(StratifiedSampler(100, 10), epsilon=1, delta=1e-5)


def run_command(capsys, command):
    main(command.split())
    return capsys.readouterr().out


def test_the_command_runs_the_same_simulation(capsys):
    command = "simulate --stream a 1e3 repeat=2 --stream b 2_000 choose=5e2 --stream c 500 "
    command += "--batch-size 30 --ranks 4 --epochs 1.5 --shuffle-block-size 1e2 --seed 4"
    streams = [
        Stream(1000, repeat=2, name="a"),
        Stream(2000, choose=500, name="b"),
        Stream(500, name="c"),
    ]
    sampler = StratifiedSampler(streams, 30, shuffle_block_size=100, seed=4, world_size=4)
    assert run_command(capsys, command) == f"{simulate(sampler, 150)}\n"
    assert json.loads(run_command(capsys, f"{command} --json")) == simulate(sampler, 150).to_dict()


def test_a_size_is_read_exactly(capsys):
    command = "simulate --stream a 9007199254740993 0.5 --batch-size 1 --steps 1 --json"
    assert json.loads(run_command(capsys, command))["streams"][0]["size"] == 2**53 + 1


def test_the_budget_command(capsys):
    command = "budget --stream all 25_600 --batch-size 256 --steps 1e3 --noise-multiplier"
    assert round(float(run_command(capsys, f"{command} 1").split()[-1]), 2) == 1.83
    assert json.loads(run_command(capsys, f"{command} 0 --json"))["epsilon"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--stream a", "NAME SIZE"),
        ("--stream a ten", "'ten' is not a number"),
        ("--stream a 1.5", "size of stream 'a' is 1.5"),
        ("--stream a 1e999999999", "size of stream 'a' is inf"),
        ("--stream a 9 -1", "'a' has proportion=-1"),
        ("--stream a 9 nan", "'a' has proportion=nan"),
        ("--stream a 9 twice=2", "repeat=R or choose=N"),
        ("--stream a 9 --epochs 0", "--epochs is 0"),
        ("--stream a 1e12", "set steps to 400,000,000 or fewer"),
        ("--stream a 1e12 --steps 1e8", "limit is 2 GiB: use fewer steps"),
        ("--stream a 3 --sampler poisson", "above 1"),
        ("--stream a 9 --max-batch-size 9", "add --sampler poisson"),
        ("--stream a 9 --sampler poisson --shuffle-block-size 3", "omit --shuffle"),
        ("--stream a 9 --plot missing/mix.png", "missing/mix.png"),
        ("--stream a 9 --plot mix.pgf", "'mix.pgf'.*use a .png"),
        ("--stream a 9 --plot mix.unknown", "'mix.unknown'.*use a .png"),
        ("--stream \udcff 9", "valid UTF-8"),
        ("--stream \x1b 9 -1", r"\\x1b"),
    ],
)
def test_invalid_commands_print_a_one_line_error(capsys, monkeypatch, tmp_path, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # hides any TeX installation from the pgf backend
    with pytest.raises(SystemExit, match="2"):
        run_command(capsys, f"simulate --batch-size 4 {options}")
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


def test_module_runs_without_slow_imports():
    command = "-X importtime -m torchlot simulate --stream a 100 --batch-size 10 --json"
    process = subprocess.run(
        [sys.executable, *command.split()], capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout)["steps"] == 10
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "torchlot.tools.simulation" in imported
    assert not imported & {"matplotlib", "dp_accounting", "torchlot.tools.demo"}
