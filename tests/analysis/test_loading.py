"""`load_runs`."""

import shutil

import pytest

import ppo_lab
from tests.analysis.helpers import fake
from tests.files import config, curves, episodes
from tests.helpers import ROOT, SMALL

pytestmark = pytest.mark.usefixtures("auto_is_eager")


def test_the_frames_hold_what_the_folders_do_and_join(here):
    settings = {"variant": "ppo_dual_clip", "policy_kwargs": {"net_arch": [4]}, "engine": "eager"}
    ppo_lab.PPO("MlpPolicy", "CartPole-v1", **SMALL, **settings).learn(96, run_dir="runs/new", eval_episodes=1)
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "runs/released")
    loaded = ppo_lab.load_runs("runs/new", here / "runs")
    runs = loaded.runs.set_index("arm")
    assert runs.loc["new", ["variant", "policy_kwargs.net_arch", "ent_coef"]].tolist() == ["ppo_dual_clip", "[4]", 0.3]
    assert runs["action_masks"].tolist() == [False, False]
    for arm, row in runs.iterrows():
        folder, scalars = here / "runs" / arm, loaded.scalars[loaded.scalars["run"] == row["run"]]
        assert row["final_return"] == config(folder)["evaluation"]["return"]
        joined = loaded.episodes.merge(loaded.runs[["run", "arm"]]).query("arm == @arm")
        assert list(joined[["timesteps", "return", "length"]].itertuples(index=False)) == episodes(folder)
        assert {tag: list(zip(x["step"], x["value"], strict=True)) for tag, x in scalars.groupby("tag")} == curves(
            folder
        )


def test_damaged_files_give_what_is_whole(here):
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1", here / "runs/a")
    whole = len(ppo_lab.load_runs().scalars)
    events = max(run.glob("events.*"), key=lambda path: path.stat().st_size)
    events.write_bytes(events.read_bytes()[:-60])
    (run / "episodes.csv").unlink()
    fake(here, "torn", [1])
    (here / "runs/env/torn/seed-0/config.json").write_text("{")
    with pytest.warns(UserWarning, match="torn/seed-0/config.json is damaged"):
        loaded = ppo_lab.load_runs()
    assert 0 < len(loaded.scalars) < whole
    assert (len(loaded.runs), len(loaded.episodes), loaded.runs["auc"].isna().all()) == (1, 0, True)


def test_a_folder_without_runs_is_an_error(here):
    with pytest.raises(ppo_lab.UsageError, match="no runs in"):
        ppo_lab.load_runs(here)
