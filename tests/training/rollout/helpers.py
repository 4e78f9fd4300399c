"""One rollout on scripted environments, with a critic that says V = 10 + the observation."""

from functools import partial

import torch
from stable_baselines3.common.vec_env import DummyVecEnv

import ppo_lab
from tests.toys import Scripted


def collect(lengths, truncates=False, steps=1, env=None, **settings):
    env = env or DummyVecEnv([partial(Scripted, length, truncates) for length in lengths])
    settings = {"n_steps": 4, "batch_size": 4, "n_epochs": 1, "gamma": 0.5, "gae_lambda": 1.0} | settings
    model = ppo_lab.PPO("MlpPolicy", env, learning_rate=0.0, policy_kwargs={"net_arch": []}, **settings)
    with torch.no_grad():
        model.policy.value_net.weight.fill_(1)
        model.policy.value_net.bias.fill_(10)
    logged = {}
    model.dump_logs = lambda _: logged.update(model.logger.name_to_value)
    return model.learn(steps), model.rollout_buffer, logged
