"""Lower bounds on epsilon, from the success of membership inference on canaries.

Each exceeds the true epsilon at `delta` with a probability of at most `significance`.
"""

import math

import numpy as np

# Far above what any number of guesses that fits in memory can show.
_MAX_EPSILON = 30.0


def compute_one_run_bound(
    canary_count: int, guess_count: int, correct_count: int, delta: float, significance: float
) -> float:
    """From Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (2023).

    Each canary must be included independently with probability 1/2, and `guess_count` must be
    fixed in advance. Nothing is assumed about the training or the attack.
    """
    from scipy.optimize import brentq
    from scipy.special import bdtrc, expit

    shortfalls = np.arange(correct_count + 1)

    def compute_excess_probability(epsilon: float) -> float:
        # With a delta of 0, no attack beats randomised response. tails[k] is the probability
        # that randomised response makes at least `correct_count - k` correct guesses.
        tails = bdtrc(correct_count - shortfalls - 1, guess_count, expit(epsilon))
        slope = np.max((tails[1:] - tails[0]) / shortfalls[1:], initial=0)
        return float(tails[0] + 2 * canary_count * delta * slope - significance)

    if compute_excess_probability(0) >= 0:
        return 0.0
    return float(brentq(compute_excess_probability, 0, _MAX_EPSILON, xtol=1e-5))


def compute_independent_trials_bound(
    member_scores: np.ndarray,
    nonmember_scores: np.ndarray,
    false_positive_rate: float,
    delta: float,
    significance: float,
) -> float:
    """From independent scores, at the threshold that gives `false_positive_rate`.

    Privacy implies TPR <= exp(epsilon) * FPR + delta. Each rate is taken at the conservative end
    of its Clopper-Pearson interval. That stays exact for a threshold chosen by rank, since the
    probability of exceeding an order statistic has the same beta distribution.
    """
    from scipy.special import betaincinv

    false_positives = int(false_positive_rate * len(nonmember_scores))
    true_positives = int((member_scores > np.sort(nonmember_scores)[-false_positives - 1]).sum())
    fpr_upper_bound = betaincinv(
        false_positives + 1, len(nonmember_scores) - false_positives, 1 - significance / 2
    )
    tpr_lower_bound = (
        betaincinv(true_positives, len(member_scores) - true_positives + 1, significance / 2)
        if true_positives
        else 0
    )
    return math.log(max((tpr_lower_bound - delta) / fpr_upper_bound, 1))
