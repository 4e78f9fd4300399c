import codecs

import pytest
import stable_baselines3 as sb3
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ppo_lab
from ppo_lab.cli.building import build_env, build_model
from ppo_lab.cli.commands.train import read_run_spec
from ppo_lab.cli.documents import read_document
from ppo_lab.errors import UsageError
from tests.cli.helpers import QUICK, lab
from tests.files import config, write
from tests.helpers import ROOT, gap, python

pytestmark = pytest.mark.usefixtures("auto_is_eager")
PRESET = """\
Acrobot-v1: &shared
  n_timesteps: !!float 1e5
  policy: 'MlpPolicy'
  n_envs: 3
  learning_rate: lin_2.5e-4
  ent_coef: 0.001
  normalize: "{'norm_obs': True, 'norm_reward': False}"
CartPole-v1:
  <<: *shared
  n_envs: 2
  frame_stack: 2
  env_wrapper:
    - gymnasium.wrappers.TimeLimit:
        max_episode_steps: 9
  policy_kwargs: "dict(activation_fn=nn.ReLU,
                       net_arch=dict(pi=[8], vf=[4]))"
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
"""
TUNED = read_document(ROOT / "ppo_lab/cli/presets/tuned.yml")


def plan(line):
    return read_run_spec(["--seed", "0", *line.split()], "test")


def test_an_entry_becomes_settings_and_flags_win(here):
    write(here / "zoo.yml", PRESET)
    found = plan("--env CartPole-v1 --preset zoo.yml --ent-coef 0 --n-envs 2")
    assert found.name == "ppo,preset=zoo,ent_coef=0"
    assert found.settings.items() >= {"total_timesteps": 100_000, "n_envs": 2, "ent_coef": 0, "frame_stack": 2}.items()
    assert found.settings["learning_rate"](0.5) == 1.25e-4
    assert found.settings["policy_kwargs"] == {"activation_fn": nn.ReLU, "net_arch": {"pi": [8], "vf": [4]}}
    atari = plan("--env PongNoFrameskip-v4 --preset zoo.yml").settings
    assert (atari["atari"], atari["wrappers"], atari["frame_stack"]) == (True, [], 4)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PRESET.encode(),
        PRESET.replace("\n", "\r\n").encode(),
        *(PRESET.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("# réglages\n" + PRESET).encode("cp1252"),
        PRESET.replace("0.001", "1e-3").replace("!!float 1e5", "1e5").replace("steps: 9", "steps: 009").encode(),
        PRESET.replace("!!float 1e5", "100_000").replace("\n  n_", "  # note\n\n\n  n_").encode(),
    ],
    ids=range(9),
)
def test_a_preset_gives_the_same_run_however_it_was_saved(here, saved):
    write(here / "clean.yml", PRESET)
    (here / "saved.yml").write_bytes(saved)
    assert (
        plan("--env CartPole-v1 --preset saved.yml").request_hash
        == plan("--env CartPole-v1 --preset clean.yml").request_hash
    )


_BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  n_step: 8", "line 2: Unknown key 'n_step'. Did you mean 'n_steps'?"),
        ("  dual_clip: 2", "If it is a variant's option, name that --variant."),
        ("  gamma: 0.9\n  gamma: 0.8", "line 3: the key 'gamma' is repeated"),
        ("  gamma: 1\nCartPole-v1: {}", "line 3: the key 'CartPole-v1' is repeated"),
        ("  n_timesteps: 9\n  total_timesteps: 9", "line 3: total_timesteps repeats"),
        ("\tgamma: 0.9", "line 2: a tab"),
        ("  n_steps: 8\n  gamma:\xa00.9\n  n_envs: 2", "line 3: a no-break space"),
        ("  gamma: 2", "line 2: gamma must be"),
        ("  gamma: 0,9", "line 2: gamma: Expected a number"),
        ("  n_steps: 1:30", "line 2: '1:30' is not a decimal"),
        ("  policy_kwargs: \"dict(a=__import__('os').mkdir('x'))\"", "line 2: policy_kwargs: The call"),
        ("  callback:\n    - os.mkdir: {path: x}", "line 2: callback: calling os.mkdir is not allowed"),
        ("  gamma: !!python/object/apply:os.mkdir [x]", "line 2: could not determine a constructor"),
        ("  runs_dir: x", "line 2: runs_dir is given by the flag --runs-dir"),
        ("gamma: 0.9", "line 1: the entry CartPole-v1 must hold settings"),
        ("  a: &a [*a]", "nests deeper than the limit"),
        ("  a: " + "[" * 5000, "nests deeper than the limit"),
        (_BOMB, "more than the limit of 50,000 values"),
        ("#" * 2**19, "larger than the limit"),
    ],
    ids=range(19),
)
def test_a_mistake_names_its_key_or_line(here, capsys, text, message):
    write(here / "bad.yml", f"CartPole-v1:\n{text}\n")
    assert lab("train --env CartPole-v1 --preset bad.yml") == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert [path.name for path in here.iterdir()] == ["bad.yml"]


def test_a_damaged_preset_is_read_or_refused(here):
    junk = st.binary(max_size=4) | st.text(":-[]{}&*!<|>'\"\n\t ?#%1e", max_size=6).map(str.encode)

    @given(st.lists(st.tuples(st.integers(0, len(PRESET)), st.integers(0, 9), junk), min_size=1, max_size=20))
    def check(changes):
        for place, count, new in changes:
            (here / "bad.yml").write_bytes(PRESET.encode()[:place] + new + PRESET.encode()[place + count :])
            try:
                assert plan("--env CartPole-v1 --preset bad.yml").name == "ppo,preset=bad"
            except UsageError as error:
                assert "bad.yml" in str(error)  # noqa: PT017

    check()


@pytest.mark.slow
@pytest.mark.parametrize("env", [name for name in TUNED if not name.endswith("v4")])
def test_every_tuned_entry_trains(here, env):
    env = env.replace("atari", "ALE/Pong-v5")
    small = "--n-envs 1 --n-steps 8 --n-epochs 1 --total-timesteps 8 --eval-episodes 0"
    assert lab(f"train --env {env} --preset tuned {small}") == 0
    assert [config(folder)["status"] for folder in here.glob("runs/*/ppo,preset=tuned,*/seed-0")] == ["finished"]


def test_a_run_without_a_preset_hints_at_it(here, capsys):
    for line, hinted in ((QUICK, True), (f"{QUICK} --preset a2c", False), (f"{QUICK} --env FrozenLake-v1", False)):
        assert lab(f"train {line}") == 0
        assert ("--preset tuned" in capsys.readouterr().out) == hinted


@pytest.mark.parametrize(("env", "n_envs"), [("CartPole-v1", 1), ("Pendulum-v1", 4)])
def test_the_a2c_preset_is_sb3s_a2c(env, n_envs):
    found = plan(f"--env {env} --preset a2c --n-envs {n_envs} --seed 1 --device cpu")
    ours = build_model(found, build_env(found)).learn(100 * n_envs)
    theirs = sb3.A2C("MlpPolicy", ppo_lab.make_env(env, n_envs), seed=1, device="cpu").learn(100 * n_envs)
    assert gap(ours, theirs) < 1e-5


def test_networks_by_flag(here):
    found = plan("--env CartPole-v1 --net-arch 300,200 --activation leaky_relu --init xavier --seed 0")
    layers = build_model(found, build_env(found)).policy.mlp_extractor.policy_net
    assert [type(layer) for layer in layers] == [nn.Linear, nn.LeakyReLU] * 2
    assert layers[2].weight.abs().max().item() == pytest.approx((6 / 500) ** 0.5, rel=1e-3)
    assert not layers[2].bias.any()
    found = plan(
        "--env CartPole-v1 --net-arch dict(pi=[8,8],vf=[]) --init orthogonal --policy-kwargs dict(ortho_init=False)"
    )
    square = build_model(found, build_env(found)).policy.mlp_extractor.policy_net[2].weight
    assert torch.allclose(square @ square.T, 2 * torch.eye(8, device=square.device), atol=1e-5)


@pytest.mark.slow
def test_plain_sb3_loads_what_presets_and_flags_made(here):
    write(here / "zoo.yml", PRESET)
    write(here / "nets.py", "from stable_baselines3.common import policies, torch_layers\n"
          "class Mine(torch_layers.FlattenExtractor): pass\nclass Own(policies.ActorCriticPolicy): pass")  # fmt: skip
    lines = ["--preset zoo.yml", "--preset a2c", "--preset tuned", "--init xavier --net-arch 8 --activation elu"]
    for line in (*lines, "--extractor nets:Mine", "--policy nets:Own"):
        assert lab(f"train {QUICK} {line}") == 0
    script = "import sys, glob; sys.modules['ppo_lab'] = None; from stable_baselines3 import PPO\n"
    script += "print(len([PPO.load(path) for path in glob.glob('runs/*/*/*/model.zip')]))"
    assert python("-c", script).stdout.split() == ["6"]
    assert len({config(folder)["arm"] for folder in here.glob("runs/*/*/seed-0")}) == 6


def test_what_zoo_files_also_hold(here):
    entry = (
        "  env_wrapper: null\n  policy_kwargs: |\n    dict(  # two layers\n      net_arch=[8] * 2, log_std_init=-1 / 2)"
    )
    write(here / "zoo.yml", f"default:\n{entry}")
    found = plan("--env CartPole-v1 --preset zoo.yml").settings
    assert (found["wrappers"], found["policy_kwargs"]) == ([], {"net_arch": [8, 8], "log_std_init": -0.5})


def test_policy_kwargs_win_over_a_presets_networks(here):
    write(here / "nets.yml", "default: {net_arch: [8], activation: relu}")
    found = plan("--env CartPole-v1 --preset nets.yml --policy-kwargs dict(net_arch=[4])")
    assert build_model(found, build_env(found)).policy_kwargs == {"net_arch": [4], "activation_fn": nn.ReLU}


def test_swimmer_has_rl_zoos_values():
    zoo = {"n_envs": 4, "n_steps": 1024, "batch_size": 256, "learning_rate": 6e-4, "gae_lambda": 0.98, "gamma": 0.9999}
    assert plan("--env Swimmer-v5 --preset tuned").settings.items() >= zoo.items()


@pytest.mark.parametrize("env", ["Pong-v4", "Breakout-v0", "ale_py:Pong-v4", "ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_every_id_of_a_game_gets_the_atari_entry(env):
    pytest.importorskip("ale_py")
    assert plan(f"--env {env} --preset tuned").settings["atari"] is True


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Настройки для обучения агента в лабиринте"), ("shift_jis", "迷路でエージェントを訓練するための設定")],
)
def test_a_preset_in_a_national_encoding_is_read_with_a_warning(here, encoding, text):
    (here / "saved.yml").write_bytes(f"# {text}\ndefault:\n  env_kwargs:\n    title: {text}\n".encode(encoding))
    with pytest.warns(UserWarning, match=r"saved\.yml was read as \w+.* Save it as UTF-8"):
        assert plan("--env CartPole-v1 --preset saved.yml").settings["env_kwargs"] == {"title": text}


def test_tuned_says_which_entries_it_has(here, capsys):
    assert lab("train --env FrozenLake-v1 --preset tuned") == 2
    said = capsys.readouterr().err
    assert "entry in the preset tuned" in said
    assert lab("train --env CartPole-v0 --preset tuned") == 2
    assert "one for CartPole-v1" in capsys.readouterr().err
