"""Intervals and verdicts, on made-up returns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.studies import simulation
from ppo_lab.analysis import aggregate
from ppo_lab.analysis.verdicts import interquartile_mean, verdicts

RETURNS = st.lists(st.sampled_from([500.0, 0.1]) | st.integers(-999, 999).map(float), min_size=10, max_size=25)
DRAWS = simulation.DRAWS | {"two values": lambda rng, shape: rng.integers(2, size=shape)}


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("seeds", [(5, 5), (5, 5, 5, 5, 5), (20, 5)], ids=str)
def test_identical_arms_seldom_have_a_winner(draw, seeds):
    rng = np.random.default_rng(0)
    trials = [[DRAWS[draw](rng, count) for count in seeds] for _ in range(1000)]
    winners = [any(found.word in ("better", "worse") for found in verdicts(each[0], each[1:])) for each in trials]
    assert np.mean(winners) <= 0.065  # 5%, and two standard errors


@pytest.mark.slow
@pytest.mark.parametrize("draw", ["skewed", "at a ceiling, 30% collapse"])
def test_nor_do_they_across_environments_where_a_real_difference_is_found(draw):
    assert simulation.winners(DRAWS[draw], 5, 400)[1] <= 0.07
    one, three = simulation.winners(DRAWS[draw], 5, 100, deviations=1.5)
    assert three > max(one, 0.85)


@pytest.mark.slow
def test_auc_tells_a_quicker_arm_from_one_that_only_ends_alike():
    rng = np.random.default_rng(0)

    def word(solved_at):
        return verdicts(simulation.areas(rng, 5), [simulation.areas(rng, 5, solved_at)])[0].word

    assert np.mean([word(500) != "no clear difference" for _ in range(500)]) <= 0.07
    assert np.mean([word(250) == "better" for _ in range(100)]) > 0.9


def test_a_large_difference_is_found_and_four_seeds_give_no_verdict():
    trials = np.random.default_rng(0).normal(size=(200, 3, 5)) + np.array([[0], [4], [-4]])
    assert np.mean([[v.word for v in verdicts(t[0], t[1:])] == ["better", "worse"] for t in trials]) > 0.97
    assert verdicts([0, 1, 2, 3], [[50, 51, 52, 53, 54]])[0].p is None
    assert [v.word for v in verdicts([9] * 5, [[500] * 5, [9] * 5])] == ["better", "no clear difference"]


def test_the_statistics_are_scipys():
    base, near, far = np.random.default_rng(1).normal(size=(3, 9)) + np.array([[0], [1], [4]])
    plain = [stats.ttest_ind(arm, base, equal_var=False).pvalue for arm in (near, far)]
    assert [v.p for v in verdicts(base, [near, far])] == pytest.approx([plain[0], 2 * plain[1]])
    assert interquartile_mean(base).middle == pytest.approx(stats.trim_mean(base, 0.25))
    assert aggregate.interquartile_mean([base, near]).middle == pytest.approx(stats.trim_mean([*base, *near], 0.25))
    wins = [stats.mannwhitneyu(arm, base).statistic / 81 for arm in (near, base)]
    assert aggregate.probability_of_improvement([near, base], [base, base]).middle == pytest.approx(np.mean(wins))


def test_the_test_across_environments_counts_the_ways_to_swap_runs():
    low, high = np.array([0, 0.1, 0.2]), np.array([0.5, 0.6, 1])
    # Each environment has 20 ways to choose three of six runs, and only one of the 400 is as good, or as bad.
    [found] = aggregate.verdicts([low, low], [[high, high]])
    assert found == ("better", pytest.approx(0.6), pytest.approx(2 / 400, abs=0.003))
    assert aggregate.verdicts([low, low[:2]], [[high, high]])[0].p is None


@pytest.mark.parametrize("draw", simulation.DRAWS)
def test_an_interval_holds_the_truth_at_every_number_of_seeds_for_which_it_is_shown(draw):
    shown = [n for n in range(1, 13) if np.isfinite(interquartile_mean(np.arange(n)).low)]
    assert shown[0] == 8
    assert min(simulation.coverage(DRAWS[draw], n, 4000) for n in shown) >= 0.9


def test_every_environment_counts_equally():
    scores = [np.zeros(4), np.ones(40)]
    assert aggregate.interquartile_mean(scores).middle == pytest.approx(0.5)
    assert aggregate.performance_profile(scores).middle[[0, 1, -1]].tolist() == [1, 0.5, 0.5]


@given(RETURNS)
def test_an_interval_stays_within_the_returns_and_is_a_point_only_if_they_are(returns):
    for middle, low, high in (
        interquartile_mean(np.array(returns)),
        aggregate.interquartile_mean([np.array(returns)] * 2),
    ):
        assert min(returns) <= low <= middle <= high <= max(returns)
        assert (low < high) == (len(set(returns)) > 1)


def test_one_collapsed_seed_widens_the_interval_at_a_ceiling():
    # The deviation is sqrt(20,000), so the mean's standard error is 50, and t(7) is 2.365.
    assert interquartile_mean(np.array([500] * 7 + [100])) == (
        500,
        pytest.approx(500 - 118.2, abs=0.1),
        500,
    )


@pytest.mark.parametrize("draw", simulation.DRAWS)
def test_the_intervals_cover_the_truth(draw):
    assert simulation.coverage(DRAWS[draw], 10, 5000) > 0.92
    assert min(simulation.coverage_across(DRAWS[draw], 10, 100)) > 0.85
