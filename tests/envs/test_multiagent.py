"""PettingZoo's games, through `from_pettingzoo` and through SuperSuit."""

import json
from functools import partial

import numpy as np
import pettingzoo
import pytest
import supersuit
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from mpe2 import simple_spread_v4 as spread
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecMonitor

import ppo_lab
from ppo_lab.envs import from_pettingzoo
from ppo_lab.errors import UsageError
from tests.cli.helpers import lab
from tests.helpers import GRAPHS, device_of, gap

TIME = spaces.Box(0, 99, (1,), np.float32)
LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 4, "net_arch": []}}


class Game:
    metadata, render_mode = {"name": "scripted"}, None

    def observation_space(self, agent):
        return spaces.Dict(time=TIME, action_mask=spaces.MultiBinary(2)) if self.masks == "observation" else TIME

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        time = np.array([self.time], np.float32)
        return {"time": time, "action_mask": self.mask()} if self.masks == "observation" else time

    def mask(self):
        return np.array([self.time % 2, 1 - self.time % 2], np.int8)

    def info(self):
        return {"cost": float(self.time)} | ({"action_mask": self.mask()} if self.masks == "info" else {})

    def check(self, action):
        assert not self.masks or self.mask()[action]


class Together(Game, pettingzoo.ParallelEnv):
    """Each agent sees the time, and earns 1 a step. It is in the game during its span. The time limit is 4."""

    def __init__(self, spans=((0, 4), (0, 4)), masks=None):
        self.spans, self.masks = {f"agent_{index}": span for index, span in enumerate(spans)}, masks
        self.possible_agents = list(self.spans)

    def reset(self, seed=None, options=None):
        self.time, self.agents = -1, []
        return self.step({})[::4]

    def step(self, actions):
        assert list(actions) == self.agents
        for action in actions.values():
            self.check(action)
        self.time += 1
        self.agents = [agent for agent, (start, end) in self.spans.items() if start <= self.time < end]
        shown = list(dict.fromkeys([*actions, *self.agents]))
        return (
            {agent: self.observe(agent) for agent in shown},
            {agent: float(agent in actions) for agent in shown},
            {agent: agent not in self.agents and self.time < 4 for agent in shown},
            dict.fromkeys(shown, self.time == 4),
            {agent: self.info() for agent in shown},
        )


class InTurns(Game, pettingzoo.AECEnv):
    """The agents move in this order, and see the time. The move at time t gives every agent t + 1."""

    def __init__(self, order="ababa", is_cut=False, masks=None):
        self.order, self.is_cut, self.masks, self.possible_agents = (
            order,
            is_cut,
            masks,
            ["a", "b", "c"][: 2 + ("c" in order)],
        )

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.show(0)

    def show(self, reward):
        is_over, self.agent_selection = self.time == len(self.order), self.order[self.time % len(self.order)]
        self.rewards, self.infos = dict.fromkeys(self.agents, reward), dict.fromkeys(self.agents, self.info())
        self.terminations = dict.fromkeys(self.agents, is_over and not self.is_cut)
        self.truncations = dict.fromkeys(self.agents, is_over and self.is_cut)
        self._accumulate_rewards()

    def step(self, action):
        if self.time == len(self.order):
            return self._was_dead_step(action)
        self.check(action)
        self.time, self._cumulative_rewards[self.agent_selection] = self.time + 1, 0
        self.show(self.time)


def rollout_on(env, n_steps, policy="MlpPolicy", value=10, **settings):
    """The targets are r + V / 2, unless `gae_lambda` is given."""
    settings = {"gamma": 0.5, "gae_lambda": 0, "engine": "eager", "device": "cpu", "seed": 0} | settings
    model = ppo_lab.PPO(policy, env, 0.0, n_steps, batch_size=4, n_epochs=1, **settings)
    if value is not None:
        model.policy.value_net.weight.data.zero_()
        model.policy.value_net.bias.data.fill_(value)
    return model.learn(1)


def column(model, field, slot):
    buffer = model.rollout_buffer
    return np.squeeze(getattr(buffer, field)[buffer.valid[:, slot], slot]).reshape(-1).tolist()


class Keeps(ppo_lab.Variant):
    def info_keys(self):
        return ("cost",)

    def after_update(self, update):
        Keeps.rollout = update.rollout


def through_supersuit(game, base_class):
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 1, base_class=base_class)


WAYS = {
    "ours": lambda game: from_pettingzoo(lambda: game),
    "the game itself": lambda game: game,
    "SuperSuit's for SB3": partial(through_supersuit, base_class="stable_baselines3"),
    "that under a monitor": lambda game: VecMonitor(through_supersuit(game, "stable_baselines3")),
    "SuperSuit's VectorEnv": partial(through_supersuit, base_class="gymnasium"),
}


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute", "ignore:The environment is already wrapped")
@pytest.mark.parametrize("masks", [None, "observation", "info"])
@pytest.mark.parametrize("way", WAYS)
def test_a_time_limit_is_bootstrapped_and_masks_are_kept(way, masks):
    policy = "MultiInputPolicy" if masks == "observation" else "MlpPolicy"
    model = rollout_on(WAYS[way](Together(masks=masks)), 8, policy, action_masks=bool(masks))
    assert model.rollout_buffer.returns.tolist() == [[6, 6]] * 8
    assert [(each["r"], each["l"]) for each in model.ep_info_buffer] == [(4, 4)] * 4


def test_agents_may_come_and_go():
    model = rollout_on(from_pettingzoo(partial(Together, ((0, 4), (0, 2), (1, 4))), 2), 8)
    assert (model.n_envs, model.num_timesteps) == (6, 2 * 2 * (4 + 2 + 3))
    assert [column(model, "observations", slot) for slot in (4, 5)] == [[0, 1] * 2, [1, 2, 3] * 2]
    assert [column(model, "returns", slot) for slot in (4, 5)] == [[6, 1] * 2, [6, 6, 6] * 2]
    assert column(model, "episode_starts", 5) == [1, 0, 0] * 2


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_transition_runs_from_one_turn_to_the_next(is_cut):
    model = rollout_on(from_pettingzoo(partial(InTurns, is_cut=is_cut)), 8, variant=Keeps)
    end, rollout = 5 * is_cut, Keeps.rollout
    # In the second game, b's move at time 1 is complete, and a's at time 2 is not.
    assert [column(model, "observations", slot) for slot in (0, 1)] == [[0, 2, 4, 0], [1, 3, 1]]
    assert column(model, "returns", 0) == [1 + 2 + 5, 3 + 4 + 5, 5 + end, 1 + 2 + 5]
    assert column(model, "returns", 1) == [2 + 3 + 5, 4 + 5 + end, 2 + 3 + 5]
    assert rollout.next_observations[:, 0, 0].tolist() == rollout.infos["cost"][:, 0].tolist() == [2, 4, 5, 2]
    assert rollout.next_observations[1:, 1, 0].tolist() == [3, 5, 3]
    assert (rollout.truncated if is_cut else rollout.terminated).nonzero().tolist() == [[2, 0], [2, 1]]
    assert (model.num_timesteps, [(x["r"], x["l"]) for x in model.ep_info_buffer]) == (8, [(15, 3), (15, 2)])


@given(st.text("abc", min_size=1, max_size=6), st.integers(3, 9), st.booleans())
def test_in_any_order_of_turns_each_agents_return_is_that_of_its_own_moves(order, n_steps, is_cut):
    """It checks the second rollout, which begins with moves of the first still open."""
    env = from_pettingzoo(partial(InTurns, order, is_cut))
    model = rollout_on(env, n_steps, gae_lambda=1).learn(1, reset_num_timesteps=False)
    size = len(order)
    for slot, agent in enumerate(env.agents):
        moves, expected, following = [], [], 10
        for move in range(n_steps, 2 * n_steps):
            later = (order + agent).index(agent, move % size + 1)
            if order[move % size] == agent and move - move % size + later <= 2 * n_steps:
                moves.append((sum(range(move % size + 1, later + 1)), later == size))
        for reward, is_last in reversed(moves):
            following = reward + 0.5 * (10 * is_cut if is_last else following)
            expected.insert(0, following)
        assert column(model, "returns", slot) == pytest.approx(expected)


@pytest.mark.parametrize("factory", [InTurns, partial(Together, ((0, 4), (2, 4)))], ids=["turns", "late"])
def test_an_lstm_remembers_only_its_own_agents_turns(factory):
    model = rollout_on(from_pettingzoo(factory), 10, value=None, **LSTM)
    seen, state, values = column(model, "observations", 1)[:2], (torch.zeros(1, 1, 4),) * 2, []
    for time in seen:
        features, state = model.policy.lstm_critic(torch.tensor([[[time]]]), state)
        values.append(model.policy.value_net(features).item())
    assert column(model, "values", 1)[:4] == pytest.approx(values * 2, abs=1e-6)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-10


def test_sb3s_wrappers_count_only_an_agents_own_turns():
    env = ppo_lab.make_env(InTurns, frame_stack=2, normalize={"norm_obs": False, "gamma": 0})
    model = rollout_on(VecMonitor(env), 10)
    assert column(model, "observations", 1) == [0, 1, 1, 3] * 2
    assert (env.ret_rms.mean, env.ret_rms.count) == pytest.approx((np.mean([3, 7, 5, 5, 9]), 10), rel=1e-3)
    assert [each["l"] for each in model.ep_info_buffer] == [3, 2, 3, 2]


@pytest.mark.parametrize("engine", GRAPHS)
def test_the_graphs_train_on_turns_as_eager_does(engine, without_cudnn):
    settings = LSTM | {
        "n_steps": 7,
        "batch_size": 6,
        "n_epochs": 1,
        "action_masks": True,
        "seed": 0,
        "device": device_of(engine),
    }
    envs = (from_pettingzoo(partial(InTurns, "abcab", True, "info"), 2) for _ in range(2))
    assert (
        gap(
            *(
                ppo_lab.PPO(env=env, engine=x, **settings).learn(40)
                for env, x in zip(envs, (engine, "eager"), strict=True)
            )
        )
        < 1e-4
    )


def test_an_evaluation_plays_whole_games_and_leaves_out_who_had_no_part(tmp_path):
    env = from_pettingzoo(partial(Together, ((0, 4), (1, 3), (9, 9)), "info"), 2)
    model = rollout_on(env, 4, action_masks=True).learn(1, run_dir=tmp_path, eval_episodes=3)
    assert json.loads((tmp_path / "config.json").read_text())["evaluation"]["returns"] == [4, 2] * 3
    assert evaluate_policy(model, from_pettingzoo(partial(InTurns, masks="info")), 2) == (15, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "more"),
    [
        ("mpe2.simple_spread_v4:parallel_env", "--normalize"),
        ("pettingzoo.classic.connect_four.connect_four:env", "--action-masks"),
    ],
)
def test_the_command_line_takes_both_kinds(env, more, here):
    flags = (
        "--n-envs 2 --n-steps 16 --batch-size all --n-epochs 1 --total-timesteps 32 --eval-episodes 1 --engine eager"
    )
    assert lab(f"train --env {env} {flags} {more}") == 0
    [folder] = here.glob("runs/*/*/seed-0")
    assert lab("resume --total-timesteps 128", folder) == lab("record --out game.npz", folder) == 0
    game = np.load("game.npz")
    assert np.bincount(game["episode"], game["rewards"]) == pytest.approx(game["returns"], rel=1e-5)
    assert np.bincount(game["episode"]).tolist() == game["lengths"].tolist()


@pytest.mark.parametrize(
    ("one", "other"),
    [(partial(InTurns, "abab"), partial(InTurns, "ab")), (spread.parallel_env, partial(spread.parallel_env, N=2))],
    ids=["scripted", "random world"],
)
def test_runs_are_pooled_if_their_games_are_alike(one, other, tmp_path):
    for name, (seed, factory) in {"a": (0, one), "b": (1, one), "c": (0, other)}.items():
        env = from_pettingzoo(lambda: factory(), 2)  # noqa: B023
        model = ppo_lab.PPO("MlpPolicy", env, n_steps=4, batch_size=4, n_epochs=1, seed=seed, engine="eager")
        model.learn(1, run_dir=tmp_path / name, eval_episodes=1)
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in "abc"]
    assert configs[0]["arm"] == configs[1]["arm"] != configs[2]["arm"]
    assert all("return" in config["evaluation"] for config in configs)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, {"agent_0": 1.0}, r"observation of the agent agent_0 must have shape \(1,\), not \(\)"),
        (0, {}, "agent_0 is in the game, and has no observation"),
        (1, {"agent_0": None}, "reward of the agent agent_0 must be a number, not None"),
        (slice(3, 4), [], "step must return 5 dicts"),
    ],
)
def test_a_wrong_result_of_a_game_is_named(position, value, message):
    class Spoiled(Together):
        def step(self, actions):
            outcome = list(super().step(actions))
            if actions:
                outcome[position] = value
            return tuple(outcome)

    with pytest.raises(UsageError, match=message):
        rollout_on(Spoiled(), 4)


def test_what_cannot_work_is_refused():
    class Unlike(Together):
        def action_space(self, agent):
            return spaces.Discrete(2 + (agent == "agent_1"))

    with pytest.raises(UsageError, match=r"agent_0 has Discrete\(2\), and agent_1 has Discrete\(3\)"):
        from_pettingzoo(Unlike)
    with pytest.raises(UsageError, match="a function that makes a game, not a Together"):
        from_pettingzoo(Together())
    with pytest.raises(UsageError, match="n_steps must be at least 3"):
        rollout_on(InTurns("abc"), 2)
    with pytest.raises(UsageError, match="PettingZoo game cannot take the partial steps"):
        rollout_on(InTurns(), 4, max_mult=2, tail="pause")
    with pytest.raises(UsageError, match="SB3's own loop would train on this step"):
        rollout_on(InTurns(), 4, rollout_buffer_class=type("Own", (RolloutBuffer,), {}))
