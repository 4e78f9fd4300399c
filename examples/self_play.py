"""Self-play on PettingZoo's board games: one policy makes the moves of both players, and learns from all of them."""

import sys
from functools import partial

import numpy as np
import pettingzoo

import ppo_lab
from ppo_lab.envs import from_pettingzoo

TIC_TAC_TOE = "classic/tictactoe-v3"


def against_random(model: ppo_lab.PPO, name: str = TIC_TAC_TOE, games: int = 200) -> dict[str, float]:
    """The shares of games that the model wins, draws and loses against random moves. It starts half of them."""
    game, rng, results = pettingzoo.make("aec", name), np.random.default_rng(0), []
    for number in range(games):
        game.reset()
        ours = game.agents[number % 2]
        for agent in game.agent_iter():
            observation, reward, terminated, truncated, _ = game.last()
            if terminated or truncated:
                results += [reward] * (agent == ours)
                game.step(None)
            elif agent == ours:
                game.step(model.predict(observation, deterministic=True, action_masks=observation["action_mask"])[0])
            else:
                game.step(rng.choice(np.flatnonzero(observation["action_mask"])))
    return {name: results.count(result) / games for name, result in (("wins", 1), ("draws", 0), ("losses", -1))}


def train(steps: int = 100_000, seed: int = 0, name: str = TIC_TAC_TOE) -> ppo_lab.PPO:
    env = from_pettingzoo(partial(pettingzoo.make, "aec", name), n_envs=16)
    settings = {"n_steps": 64, "batch_size": 256, "learning_rate": 2e-3, "gae_lambda": 0.5, "ent_coef": 0.2}
    return ppo_lab.PPO("MultiInputPolicy", env, action_masks=True, seed=seed, **settings).learn(steps)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else TIC_TAC_TOE
    print(against_random(train(name=name), name))
