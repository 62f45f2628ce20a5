"""The audit passes the unmodified trainer, and fails with each injected fault."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import faults
import torchlot
from ranks import run_on_ranks
from torchlot.__main__ import main
from torchlot.tools.epsilon_bounds import compute_independent_trials_bound, compute_one_run_bound

SMALL_AUDIT = {"canaries": 20_000, "seed": 0}


def get_failed_tests(report):
    assert not report.passed
    return {test.name for test in report.tests if test.lower_bound > test.epsilon}


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "published"),
    [(100, 100, 75, 1e-4, 0.699), (1000, 100, 75, 1e-4, 0.673), (10**5, 1510, 1439, 1e-5, 2.675)],
)
def test_one_run_bound_matches_the_published_values(canaries, guesses, correct, delta, published):
    actual = compute_one_run_bound(canaries, guesses, correct, delta, 0.05)
    assert actual == pytest.approx(published, abs=1e-3)


@pytest.mark.parametrize("epsilon", [0, 1, 3])
def test_one_run_bound_has_its_significance_level_for_randomised_response(epsilon):
    too_high = [
        compute_one_run_bound(200, 200, correct, 0, 0.05) > epsilon for correct in range(201)
    ]
    probability = stats.binom.pmf(range(201), 200, 1 / (1 + math.exp(-epsilon))) @ too_high
    assert 0.02 < probability <= 0.05


def test_trials_bound_is_valid_and_tight_for_the_gaussian_mechanism():
    # At this false positive rate and delta, the test attains the mechanism's exact epsilon of 1.
    false_positive_rate = stats.norm.sf(1.5)
    delta = stats.norm.sf(0.5) - math.e * false_positive_rate
    samples = np.random.default_rng(0).normal(size=(300, 2, 5000))
    bounds = np.array(
        [
            compute_independent_trials_bound(a + 1, b, false_positive_rate, delta, 0.2)
            for a, b in samples
        ]
    )
    assert 0 < np.mean(bounds > 1) <= 0.2
    assert np.median(bounds) > 0.8
    assert compute_independent_trials_bound(np.zeros(99), np.zeros(99), 0.1, 0, 0.2) == 0


def test_trainer_passes_with_a_bound_close_to_its_epsilon():
    report = torchlot.audit(seed=0)
    assert report.passed
    assert report.largest_move == pytest.approx(1, abs=1e-4)
    assert 0.2 * report.epsilon < report.lower_bound < report.epsilon
    assert report.tests[-1].lower_bound > 0.7 * report.tests[-1].epsilon


@pytest.mark.parametrize(
    ("inject_fault", "test"),
    [
        (faults.inject_halved_noise, "size, as separate trials"),
        (faults.inject_doubled_rate, "size, as separate trials"),
        (faults.inject_disabled_clipping, "size of the updates"),
        (faults.inject_noise_reuse_across_steps, "noise shared by steps"),
        (faults.inject_unrounded_noise, "low bits of the updates"),
    ],
)
def test_injected_fault_fails(monkeypatch, inject_fault, test):
    inject_fault(monkeypatch)
    assert test in get_failed_tests(torchlot.audit(**SMALL_AUDIT))


def test_unmasked_padding_row_fails(monkeypatch):
    faults.inject_unmasked_padding_row(monkeypatch)
    report = torchlot.audit(canaries=1000, steps=1, seed=0)
    assert not report.passed
    assert report.largest_move == pytest.approx(2, abs=1e-4)
    assert "FAILED: the ledger assumes" in str(report)


def run_audits_without_and_with_noise_reuse(rank):
    baseline = torchlot.audit(**SMALL_AUDIT)
    with pytest.MonkeyPatch.context() as patch:
        faults.inject_noise_reuse_across_ranks(patch)
        return baseline, torchlot.audit(**SMALL_AUDIT)


def test_ranks_pass_unless_they_repeat_each_others_noise():
    first, second = run_on_ranks(2, run_audits_without_and_with_noise_reuse)
    assert first == second
    baseline, faulty = first
    assert baseline.passed
    assert "noise shared by weights" in get_failed_tests(faulty)


def test_the_command_reports_and_exits_with_1_on_a_failure(capsys, monkeypatch):
    command = ["audit", "--canaries", "2e4", "--seed", "0"]
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out) == torchlot.audit(**SMALL_AUDIT).to_dict()
    faults.inject_disabled_clipping(monkeypatch)
    with pytest.raises(SystemExit, match="1"):
        main(command)
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--canaries 10", "canaries is 10"),
        ("--canaries 1e9", "at most 10,000,000"),
        ("--rate 1.5", "rate is 1.5"),
        ("--rate 0", "rate is 0"),
        ("--steps 0", "steps is 0"),
        ("--delta 1", "delta is 1"),
        ("--noise-multiplier 0.01", "infinite epsilon"),
        ("--device gpu", "device is 'gpu'"),
    ],
)
def test_invalid_options_are_rejected(capsys, option, message):
    with pytest.raises(SystemExit, match="2"):
        main(["audit", *option.split()])
    assert message in capsys.readouterr().err
