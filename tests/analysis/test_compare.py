"""What `ppo-lab compare` prints and writes."""

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_lab.analysis.names import LONGEST, short_names
from tests.analysis.helpers import fake
from tests.cli.helpers import lab
from tests.files import arms, config
from tests.helpers import python

pytestmark = pytest.mark.usefixtures("auto_is_eager")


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
        ("2 diverged", "better"),
    ]
    assert [found["ppo"][key] for key in ("low", "high", "min", "max")] == ["", "", "1.0", "50.0"]
    assert "range & mean" in (here / "comparison/arms.tex").read_text()
    assert "95%" not in said + (here / "comparison/curves.svg").read_text().replace('"95%', "")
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
    escaped = r"=1+1\textbar{}{[}a](b)\textless{}i\textgreater{}\$\textbackslash{}x\$\_? &"
    assert escaped in (here / "comparison/arms.tex").read_text()


def test_a_curve_is_the_mean_of_the_episodes_near_each_point(here):
    fake(here, "ppo", [1, 1], total_timesteps=1000)
    rows = "".join(f"{step},0,{step},1,{step / 10}\n" for step in range(1, 1001))
    for path in here.rglob("episodes.csv"):
        path.write_text(f"header\n{rows}1001,0,9")
    assert lab("compare") == 0
    points = pandas.read_csv("comparison/curves.csv").query("axis == 'steps'")
    assert (points["x"].iloc[-1], points["iqm"].iloc[1]) == (1000, np.mean(range(20, 40)))


def test_a_seed_that_diverged_counts_as_the_worst_score(here, capsys):
    fake(here, "ppo", range(200, 210))
    fake(here, "wild", range(300, 305), gamma=0.5)
    fake(here, "wild", [0] * 5, "diverged", 5, curve=lambda seed: [1] * 8, gamma=0.5)
    assert lab("compare") == 0
    wild = arms(here)["wild"]
    assert (wild["seeds"], wild["verdict"], wild["remarks"]) == ("10", "no clear difference", "5 diverged")
    assert f"counts as the worst score, {float(wild['min']):.6g}." in capsys.readouterr().out
    assert float(wild["min"]) < 200
    assert set(pandas.read_csv("comparison/curves.csv")["runs"]) == {10}


def test_auc_ranks_arms_that_end_alike_and_bands_stay_under_the_ceiling(here):
    for name, solved in (("ppo", 6), ("quick", 3)):
        fake(
            here,
            name,
            [500] * 10,
            curve=lambda seed, at=solved: [9 + seed % 5] * at + [500] * (8 - at),
            gamma=solved / 10,
        )
    assert lab("compare") == 0
    assert arms(here)["quick"]["verdict"] == "no clear difference"
    assert lab("compare --metric auc") == 0
    assert arms(here)["quick"]["verdict"] == "better"
    assert float(arms(here)["quick"]["difference"]) == pytest.approx(3 / 8 * (500 - 11), rel=0.03)
    points = pandas.read_csv("comparison/curves.csv")
    assert (points["min"].min(), points["high"].max()) == (9, 500)


def test_three_environments_get_one_verdict_that_no_one_of_them_gives(here, capsys):
    for env, scale in (("a", 1), ("b", 10), ("c", 1000)):
        for name, lead in (("ppo,preset=tuned", 0), ("spo,preset=tuned", 2)):
            returns = [1 + scale * (4 + lead + each) for each in range(5)]
            fake(here, name, returns, curve=lambda seed: [1] * 8, env=env, gamma=lead / 10, variant=name[:3])
        fake(here, "λ", [0], "failed", env=env, gamma=0.5, variant="wild")
    fake(here, "alone", [1], env="a", gamma=1, variant="other")
    assert lab("compare") == 0
    said = capsys.readouterr().out
    assert set(pandas.read_csv("comparison/arms.csv").query("label == 'spo'")["verdict"]) == {"no clear difference"}
    # On each environment, the scores become 0.4 to 0.8 and 0.6 to 1. Of the 25 pairs, spo wins 19 and ties 3.
    base, other = pandas.read_csv("comparison/aggregate.csv").itertuples()
    assert (base.iqm, other.iqm, other.chance) == pytest.approx((0.6, 0.8, 20.5 / 25))
    assert other.verdict == "better"
    assert "c 1 to 10001" in " ".join(said.split())
    assert "for lack of scores on some: alone; λ" in said
    assert r"\quad $\lambda$: 1 failed" in (here / "comparison/arms.tex").read_text()
    assert "λ (3 failed in all)" in (here / "comparison/curves.svg").read_text()
    shares = pandas.read_csv("comparison/profiles.csv").query("score == 0.75")["share"]
    assert shares.tolist() == pytest.approx([0.2, 0.6])
    assert (here / "comparison/aggregate.pdf").read_bytes().startswith(b"%PDF")
    assert lab("compare runs/a") == 0
    assert not list(here.glob("comparison/aggregate.*"))


def test_an_arm_whose_code_differs_between_environments_is_not_pooled(here, capsys):
    for env in "ab":
        for name in ("ppo", "mine"):
            fake(here, name, [1, 2, 3], env=env, gamma=len(name) / 10)
    for folder in here.glob("runs/*/*/*"):
        for name in config(folder)["variant_sources"]:
            (folder / name).write_text(f"EDITED = {folder.parts[-3:-1] == ('b', 'mine')}")
    assert lab("compare") == 0
    assert "the variant of mine has other code" in capsys.readouterr().out


def test_long_names_fit_a_terminal(here, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for rate in (0.001, 0.003):
        name = f"ppo_split_optim,preset=tuned,critic_learning_rate={rate},total_timesteps=100000"
        fake(here, name, np.arange(5) * 1e3 * rate - 1234, gamma=rate)
    assert lab("compare --baseline ppo_split_optim,clr=0.003") == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.startswith("ppo_split_optim,clr=0.001") and "no clear difference" in line for line in lines)
    assert any(line.startswith("ppo_split_optim,clr=0.001: p = ") for line in lines)


def test_long_names_go_without_the_variant_that_all_have():
    names = [f"ppo_split_optim,critic_learning_rate={rate},n_steps={n}" for rate in (0.1, 0.2) for n in (64, 128)]
    assert short_names(names)[names[0]] == "clr=0.1,ns=64"


@given(
    st.sets(
        st.lists(st.sampled_from(["ppo", "a_b=1", "a_bc=1", "c" * 30]), min_size=1, max_size=4).map(",".join),
        min_size=1,
        max_size=12,
    )
)
def test_short_names_are_short_and_differ(names):
    found = short_names(names)
    assert len(set(found.values())) == len(names)
    assert max(map(len, found.values())) <= LONGEST


@pytest.mark.slow
def test_a_thousand_runs_are_read_without_torch(here):
    for arm in range(10):
        fake(here, f"arm{arm}", range(100), gamma=arm / 10)
    python("-c", "import sys, ppo_lab.cli.main as cli; cli.run(['compare']); assert 'torch' not in sys.modules")
    assert [row["seeds"] for row in arms(here).values()] == ["100"] * 10
