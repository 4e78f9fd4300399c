import json

import numpy as np
import pytest
from scipy import stats

from ppo_lab.analysis.curves import curve, read_episodes
from ppo_lab.analysis.verdicts import interquartile_mean, verdicts
from tests.cli.helpers import lab
from tests.files import arms, config
from tests.helpers import ROOT, python

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "solved or not": lambda rng, shape: np.where(rng.random(shape) < 0.6, 500, rng.uniform(9, 200, shape)),
    "capped": lambda rng, shape: rng.normal(500, 100, shape).clip(max=500),
    "two values": lambda rng, shape: rng.integers(2, size=shape),
}


def fake(root, name, returns, status="finished", first_seed=0, **settings):
    stored = config(ROOT / "tests/fixtures/run-format-1")
    for seed, value in enumerate(returns, first_seed):
        folder = root / "runs/env" / name / f"seed-{seed}"
        folder.mkdir(parents=True)
        own = {"arm": json.dumps(settings), "status": status, "evaluation": {"return": value}, "seconds": 2.0}
        own["settings"] = stored["settings"] | {"seed": seed, "variant": "ppo"} | settings
        (folder / "config.json").write_text(json.dumps(stored | own))
        (folder / "episodes.csv").write_text(f"header\n10,0,1,10,0.5\n60,0,{value},10,2\n")


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("seeds", [(5, 5), (5, 5, 5, 5, 5), (10, 10), (20, 5)], ids=str)
def test_identical_arms_seldom_have_a_winner(draw, seeds):
    rng = np.random.default_rng(0)
    trials = [[DRAWS[draw](rng, count) for count in seeds] for _ in range(2000)]
    winners = [any(found.word in ("better", "worse") for found in verdicts(each[0], each[1:])) for each in trials]
    assert np.mean(winners) <= 0.06  # 5%, and two standard errors


def test_a_large_difference_is_found_and_four_seeds_give_no_verdict():
    trials = np.random.default_rng(0).normal(size=(200, 3, 5)) + np.array([[0], [4], [-4]])
    assert np.mean([[v.word for v in verdicts(t[0], t[1:])] == ["better", "worse"] for t in trials]) > 0.97
    assert verdicts([0, 1, 2, 3], [[50, 51, 52, 53, 54]])[0].p is None
    assert [v.word for v in verdicts([9] * 5, [[500] * 5, [9] * 5])] == ["better", "no clear difference"]


def test_the_statistics_are_scipys():
    base, near, far = np.random.default_rng(1).normal(size=(3, 9)) + np.array([[0], [1], [4]])
    plain = [stats.ttest_ind(arm, base, equal_var=False).pvalue for arm in (near, far)]
    assert [v.p for v in verdicts(base, [near, far])] == pytest.approx([plain[0], 2 * plain[1]])
    assert interquartile_mean(base)[0] == pytest.approx(stats.trim_mean(base, 0.25))


@pytest.mark.parametrize("seeds", [3, 5, 12])
def test_the_interval_covers_the_truth(seeds):
    middle, half = interquartile_mean(np.random.default_rng(0).normal(size=(seeds, 5000)))
    assert 0.92 < np.mean(abs(middle) < half) < 0.97


def test_the_table_shows_what_differs_and_every_run(here, capsys):
    fake(here, "ppo", [1, 2, 3, 4, 50])
    fake(here, "ppo,gamma=0.5", [101, 102, 103, 104, 105], gamma=0.5)
    fake(here, "ppo,gamma=0.5", [0, 0], "diverged", 5, gamma=0.5)
    fake(here, "few", [7], ent_coef=3)
    fake(here, "few", [0], "running", 1, ent_coef=3)
    fake(here, "again", [1])
    fake(here, "torn", [1], vf_coef=1)
    (here / "runs/env/torn/seed-0/config.json").write_text('{"format": 1, "ar')
    (here / "runs/env/few/seed-0/episodes.csv").write_text("header\n5,0,1,5,0.1\n\0\0\n9,0,")
    assert lab("compare") == 0
    found, said = arms(here), capsys.readouterr().out
    assert list(found) == ["ppo", "few", "ppo,gamma=0.5"]
    assert [key for key in found["ppo"] if key.startswith("setting.")] == ["setting.gamma", "setting.ent_coef"]
    assert [found["ppo"][key] for key in ("iqm", "mean", "seeds", "steps", "steps_per_second")] == [
        "3.0",
        "12.0",
        "5",
        "64",
        "32",
    ]
    assert [(row["remarks"], row["verdict"]) for row in found.values()] == [
        ("", "baseline"),
        ("1 unfinished", "none: under 5 seeds"),
        ("2 diverged", "better, among the runs that survived"),
    ]
    assert "Counted once" in said
    assert "torn/seed-0/config.json is damaged" in said
    assert (here / "comparison/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "</svg>" in (here / "comparison/curves.svg").read_text()
    assert lab("compare --baseline ppo,gamma=0.5") == 0
    assert arms(here)["ppo"]["verdict"].startswith("worse")


def test_arms_must_have_asked_for_the_same_steps(here, capsys):
    fake(here, "short", [1])
    fake(here, "long", [1], total_timesteps=1000)
    assert lab("compare") == 2
    assert "short for 64, long for 1,000" in capsys.readouterr().err
    assert lab("compare --total-timesteps 1e3") == 0
    assert list(arms(here)) == ["long"]


def test_a_name_stays_text(here):
    fake(here, "=1+1|[a](b)<i>$\\x$_\n", [1])
    assert lab("compare") == 0
    assert list(arms(here)) == ["'=1+1|[a](b)<i>$\\x$_?"]
    assert r"| =1+1\|\[a\](b)\<i\>\$\\x\$\_? |" in (here / "comparison/arms.md").read_text()


def test_a_curve_is_the_mean_of_the_episodes_near_each_point(tmp_path):
    rows = "".join(f"{step},0,{step},1,{step / 10}\n" for step in range(1, 1001))
    (tmp_path / "episodes.csv").write_text(f"header\n{rows}1001,0,9")
    places, middle, _ = curve([read_episodes(tmp_path)] * 2, 0)
    assert (places[-1], middle[1]) == (1000, np.mean(range(20, 40)))


@pytest.mark.slow
def test_a_thousand_runs_are_read_without_torch(here):
    for arm in range(10):
        fake(here, f"arm{arm}", range(100), gamma=arm / 10)
    python("-c", "import sys, ppo_lab.cli.main as cli; cli.run(['compare']); assert 'torch' not in sys.modules")
    assert [row["seeds"] for row in arms(here).values()] == ["100"] * 10
