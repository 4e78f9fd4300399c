"""The statistics of a comparison."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL, FEWEST_SEEDS = 0.05, 5


class Verdict(NamedTuple):
    """Whether an arm is better than the baseline."""

    word: str
    difference: float | None = None
    """The arm's mean return minus the baseline's."""
    p: float | None = None
    """The p-value, corrected for the number of arms."""


def interquartile_mean(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the middle half along the first axis, and the half-width of its 95% interval (NaN for one value).

    The interval is Yuen's: t(h - 1) sqrt(S / (h (h - 1))), for the h values kept and the winsorised sum of squares S.
    """
    ordered, cut = np.sort(values, axis=0), len(values) // 4
    kept = ordered[cut : len(values) - cut]
    if len(kept) < 2:
        return kept.mean(axis=0), np.full(values.shape[1:], np.nan)
    squares = ordered.clip(kept[0], kept[-1]).var(axis=0) * len(values)
    error = np.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return kept.mean(axis=0), stats.t.ppf(1 - LEVEL / 2, len(kept) - 1) * error


def verdicts(baseline: Sequence[float], others: Sequence[Sequence[float]]) -> list[Verdict]:
    """Test each arm's mean against the baseline's, with Holm's correction."""
    tested = [index for index, arm in enumerate(others) if min(len(arm), len(baseline)) >= FEWEST_SEEDS]
    found = [Verdict(f"none: under {FEWEST_SEEDS} seeds")] * len(others)
    corrected = 0.0
    for place, (p, index) in enumerate(sorted((_p_value(others[index], baseline), index) for index in tested)):
        corrected = min(1.0, max(corrected, (len(tested) - place) * p))
        difference = float(np.mean(others[index]) - np.mean(baseline))
        word = "no clear difference" if corrected >= LEVEL else "better" if difference > 0 else "worse"
        found[index] = Verdict(word, difference, corrected)
    return found


def _p_value(one: Sequence[float], other: Sequence[float]) -> float:
    """The larger of Welch's and Student's p-values."""
    if np.ptp(one) == np.ptp(other) == 0:  # without any spread, use the exact permutation test
        return 1.0 if one[0] == other[0] else 2 / math.comb(len(one) + len(other), len(one))
    moments = [value for arm in (one, other) for value in (np.mean(arm), np.std(arm, ddof=1), len(arm))]
    # With few seeds against many and skewed returns, Welch's alone finds three times too many winners. Between arms of
    # one size, Student's p is never the larger.
    return max(float(stats.ttest_ind_from_stats(*moments, equal_var=equal).pvalue) for equal in (False, True))
