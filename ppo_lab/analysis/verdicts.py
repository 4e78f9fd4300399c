"""The statistics of a comparison on one environment."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

LEVEL, FEWEST_SEEDS = 0.05, 5
# With fewer seeds, a collapse too often goes unseen, and no interval within their range holds the truth often enough.
SEEDS_FOR_INTERVAL = 8


class Verdict(NamedTuple):
    """Whether an arm is better than the baseline."""

    word: str
    difference: float | None = None
    """The arm's mean score minus the baseline's."""
    p: float | None = None
    """The p-value, corrected for the number of arms."""


class Estimate(NamedTuple):
    """A statistic and its 95% interval, as numbers or as arrays. The ends are NaN if there is too little data."""

    middle: Any
    low: Any
    high: Any

    @classmethod
    def around(cls, middle: Any, half: Any, lowest: Any, highest: Any) -> "Estimate":
        middle = np.clip(middle, lowest, highest)  # a mean of equal numbers may be off by rounding
        return cls(middle, np.maximum(middle - half, lowest), np.minimum(middle + half, highest))


def interquartile_mean(values: np.ndarray) -> Estimate:
    """The mean of the middle half along the first axis, with an interval that is cut to the range of the values.

    Its half-width is Yuen's: t(h - 1) sqrt(S / (h (h - 1))), for the h values kept and the winsorised sum of squares S.
    That is zero if the middle half is at a ceiling, so Student's half-width for the mean is used where it is larger.
    """
    ordered, n = np.sort(values, axis=0), len(values)
    kept = ordered[n // 4 : n - n // 4]
    if n < SEEDS_FOR_INTERVAL:
        return Estimate.around(kept.mean(axis=0), np.nan, ordered[0], ordered[-1])
    h = len(kept)
    yuens = t_factor(h - 1) * np.sqrt(ordered.clip(kept[0], kept[-1]).var(axis=0) * n / (h * (h - 1)))
    students = t_factor(n - 1) * np.sqrt(ordered.var(axis=0) / (n - 1))
    return Estimate.around(kept.mean(axis=0), np.maximum(yuens, students), ordered[0], ordered[-1])


@cache
def t_factor(degrees_of_freedom: int) -> float:
    """The half-width of a 95% interval, in standard errors."""
    return float(stats.t.ppf(1 - LEVEL / 2, degrees_of_freedom))


def verdicts(baseline: Sequence[float], others: Sequence[Sequence[float]]) -> list[Verdict]:
    """Test each arm's mean against the baseline's, with Holm's correction."""
    tests = [
        (_p_value(arm, baseline), float(np.mean(arm) - np.mean(baseline)))
        if min(len(arm), len(baseline)) >= FEWEST_SEEDS
        else None
        for arm in others
    ]
    return holm(tests, FEWEST_SEEDS)


def holm(tests: Sequence[tuple[float, float] | None], fewest_seeds: int) -> list[Verdict]:
    """The verdicts from each arm's p-value and difference. An arm that had too few seeds has None."""
    tested = sorted((*test, index) for index, test in enumerate(tests) if test is not None)
    found, corrected = [Verdict(f"none: under {fewest_seeds} seeds")] * len(tests), 0.0
    for place, (p, difference, index) in enumerate(tested):
        corrected = min(1.0, max(corrected, (len(tested) - place) * p))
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
