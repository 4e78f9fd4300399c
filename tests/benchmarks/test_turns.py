"""Racing by turns, and an earlier commit as a contender. No time is judged here."""

import subprocess

import pytest

from benchmarks.speed import __main__ as speed
from benchmarks.speed import against, peers, quick
from benchmarks.speed.commits import unpack
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.turns import Contender, Result, Schedule, foreign_files, race, take_turns
from tests.helpers import ROOT

needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
TWO_ITERATIONS = Schedule(turns=2, turn_seconds=0)


def tiny(contender="ours", **settings):
    resize = {"settings": {"n_steps": 8, "batch_size": 8, "n_epochs": 1}}
    settings |= {"device": "cpu"} | ({"engine": "eager"} if contender == "ours" else {})
    return {"contender": contender, "workload": "cartpole-1", "threads": 1, "settings": settings, "resize": resize}


def test_a_row_has_the_median_of_the_turns_ratios_not_the_ratio_of_the_medians():
    mixed = {"act": "cpu_graph", "values": "cpu_graph", "update": "eager"}
    ours = Result([1000, 4000, 9000], 3.0, 300, mixed, [])
    rival = Result([2000, 1000, 3000], 4.5, 400, dict.fromkeys(mixed, "eager"), [])
    assert against.cells(ours, rival) == [
        "4,000 vs 2,000",
        "3.00 (0.50 to 4.00)",
        "3",
        "300 vs 400",
        "0.75",
        "3.0 vs 4.5",
        "`cpu_graph` / `cpu_graph` / `eager` vs `eager`",
    ]


def test_a_row_beside_the_peers_has_the_turns_ratios_and_the_cost_beside_the_physics():
    ours = Result([1000, 4000, 9000], 3.0, 300, {}, [], {"values": 0.1, "update": 0.3, "physics": 0.5})
    rival = Result([2000, 1000, 3000], 4.5, 400, {}, [], {"values": 0, "update": 0.75})
    theirs, own = peers.rows("hopper-8", {"SB3": (1, rival), "PPO Lab": (2, ours)})
    assert theirs[2:] == ["2,000 (1,000 to 3,000)", "", "1", "4.5", "400", "25 / 0 / 75"]
    assert own[3:] == ["3.0 SB3; 1.25 the cost of `mj_step` and the update", "2", "3.0", "300", "60 / 10 / 30"]


def test_the_sides_alternate_in_going_first():
    calls = iter(range(6))
    assert take_turns([lambda seconds: next(calls)] * 2, Schedule(turns=3)) == [[0, 3, 4], [1, 2, 5]]


@pytest.mark.parametrize(("seconds_a_side", "turns"), [(0.5, 15), (2, 5), (60, 3)])
def test_slow_sides_get_fewer_turns_but_at_least_three(seconds_a_side, turns):
    spent = []
    sides = [lambda seconds: spent.append(seconds_a_side)] * 2
    rates = take_turns(sides, Schedule(turns=15, budget_seconds=20), clock=lambda: sum(spent))
    assert [len(each) for each in rates] == [turns, turns]


def test_another_sources_modules_and_variants_are_foreign():
    commit = ROOT / ".bench_cache" / "abc"
    checkouts, commits = (
        [str(source / "ppo_lab" / "maths.py"), str(source / "variants" / "spo.py")] for source in (ROOT, commit)
    )
    files = [*checkouts, *commits, str(ROOT / "benchmarks" / "speed" / "user_variant.py")]
    assert foreign_files(files, commit) == checkouts
    assert foreign_files(files, ROOT) == commits


def test_the_quick_form_needs_only_the_peers_that_the_tests_install():
    assert {quick.row_for(workload, 1, None).rival_name for workload in CONTENDERS} == {"SB3", "sb3-contrib", "rsl_rl"}


def test_a_failed_race_is_reported_and_the_rest_go_on(monkeypatch, capsys):
    def fake_race(ours, rival, schedule):
        if ours.request["workload"] == "elu-4":
            raise RuntimeError("out of luck")
        return Result([30], 1, 1, {}, []), Result([10], 1, 1, {}, [])

    monkeypatch.setattr(against, "warm", list)
    monkeypatch.setattr(against, "race", fake_race)
    assert speed.main(["--quick", "elu-4", "lstm-1"]) == 1
    printed = capsys.readouterr()
    assert "| `elu-4` | PPO Lab | SB3 | failed |" in printed.out
    assert "| `lstm-1` | PPO Lab | sb3-contrib | 30 vs 10 | 3.00 " in printed.out
    assert "out of luck" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(("main", "flags"), [(against.main, []), (speed.main, ["--quick", "--against"])])
def test_an_unknown_commit_is_an_error_of_one_line(main, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*flags, "no-such-commit"])
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: git knows no commit 'no-such-commit'")


@pytest.mark.slow
@needs_git
def test_a_commit_is_unpacked_once(tmp_path):
    sha = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    (unpack("HEAD", tmp_path) / "compiled").touch()
    assert {path.name for path in unpack(sha, tmp_path).iterdir()} == {"ppo_lab", "variants", "compiled"}


@pytest.mark.slow
@needs_git
def test_each_side_runs_its_own_package_and_variants(tmp_path):
    sources = ROOT, unpack("HEAD", tmp_path)
    results = race(*(Contender(tiny(variant="spo"), source) for source in sources), TWO_ITERATIONS)
    for source, result in zip(sources, results, strict=True):
        assert {str(source / "ppo_lab" / "__init__.py"), str(source / "variants" / "spo.py")} <= set(result.files)
        assert len(result.rates) == 2
        assert 0 < result.shares["update"] < 1
        assert set(result.engines.values()) == {"eager"}


@pytest.mark.slow
def test_a_source_without_the_package_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"should run the code in .* loaded .*ppo_lab"):
        race(Contender(tiny("sb3")), Contender(tiny(), tmp_path), TWO_ITERATIONS)


@pytest.mark.slow
def test_a_side_that_fails_says_why():
    with pytest.raises(RuntimeError, match=r"(?s)status 1.*no_such_variant"):
        race(Contender(tiny(variant="no_such_variant")), Contender(tiny()), TWO_ITERATIONS)
