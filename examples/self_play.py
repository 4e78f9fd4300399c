"""Self-play on PettingZoo's tic-tac-toe: one policy makes the moves of both players, and learns from all of them."""

import gymnasium
import numpy as np
import pettingzoo
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

import ppo_lab


class BothPlayers(gymnasium.Env):
    """A game of two players who take turns. A step is one move, with the observation and the reward of the mover."""

    def __init__(self) -> None:
        self.game = pettingzoo.make("aec", "classic/tictactoe-v3").unwrapped
        player = self.game.possible_agents[0]
        # The observation has an "action_mask" key, which is where the masks come from.
        self.observation_space, self.action_space = self.game.observation_space(player), self.game.action_space(player)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game.reset(seed=seed)
        return self.game.observe(self.game.agent_selection), {}

    def step(self, action):
        game, mover = self.game, self.game.agent_selection
        game.step(action)
        return game.observe(game.agent_selection), game.rewards[mover], game.terminations[mover], False, {}


class ZeroSum(ppo_lab.Variant):
    """The next position is the opponent's, so its value counts against the mover. That is GAE with -gamma."""

    def setup(self, policy: ActorCriticPolicy) -> None:
        self.policy = policy

    def advantages(self, rollout: ppo_lab.Rollout) -> tuple[Tensor, Tensor]:
        # Where a time limit cuts a game, these are the values of its last position, and not of the next game's first.
        next_values = self.policy.value_net(rollout.next_critic_latent)[..., 0]
        rewards = rollout.rewards - rollout.bootstrap
        advantages = rollout.gae(rewards, rollout.values, next_values, gamma=-rollout.gamma)
        return advantages, advantages + rollout.values


def against_random(model: ppo_lab.PPO, games: int = 200) -> dict[str, float]:
    """The shares of games that the model wins, draws and loses against random moves. It starts half of them."""
    env, rng, results = BothPlayers(), np.random.default_rng(0), []
    for game in range(games):
        observation, is_over, our_turn = env.reset()[0], False, game % 2 == 1
        while not is_over:
            mask, our_turn = observation["action_mask"], not our_turn
            if our_turn:
                move = model.predict(observation, deterministic=True, action_masks=mask)[0]
            else:
                move = rng.choice(np.flatnonzero(mask))
            observation, reward, is_over, _, _ = env.step(int(move))
        results.append(reward if our_turn else -reward)
    return {name: results.count(result) / games for name, result in (("wins", 1), ("draws", 0), ("losses", -1))}


def train(steps: int = 100_000, seed: int = 0) -> ppo_lab.PPO:
    env = ppo_lab.make_env(BothPlayers, n_envs=16)
    settings = {"n_steps": 64, "batch_size": 256, "learning_rate": 2e-3, "gae_lambda": 0.5, "ent_coef": 0.2}
    return ppo_lab.PPO("MultiInputPolicy", env, action_masks=True, variant=ZeroSum, seed=seed, **settings).learn(steps)


if __name__ == "__main__":
    print(against_random(train()))
