"""From a plan to an environment, a model and its callbacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from ppo_lab.algorithm import PPO
from ppo_lab.core.errors import UsageError, explained
from ppo_lab.core.imports import load_object
from ppo_lab.core.ranks import ranks
from ppo_lab.envs.make import make_env
from ppo_lab.envs.recipe import build
from ppo_lab.lab import flags, values
from ppo_lab.lab.plan import Plan
from ppo_lab.model.trial import passes_trial, require_first_update
from ppo_lab.storage.describe import plain


@contextmanager
def checked_model(plan: Plan) -> Iterator[PPO]:
    """The plan's model, in an environment that is closed afterwards. A mistake in its variant is raised first."""
    with closing(build_env(plan)) as env:
        model = build_model(plan, env)
        if passes_trial(model):
            yield model
            return
        require_first_update(model)
    with closing(build_env(plan)) as env:  # only the made-up data was at fault, and that model is no longer fresh
        yield build_model(plan, env)


def build_env(plan: Plan) -> VecEnv:
    settings = plan.pick(flags.ENVIRONMENT)
    if settings["normalize"] is not False:  # returns are normalised with the model's own discount
        given = settings["normalize"] if isinstance(settings["normalize"], dict) else {}
        settings["normalize"] = {"gamma": plan.settings["gamma"]} | given
    with explained(f"the environment {plan.settings['env']}"):
        if plan.settings["remote"]:
            return _remote_env(plan, settings)
        return make_env(plan.settings["env"], seed=plan.env_seed(settings["n_envs"] * ranks().size), **settings)


def build_model(plan: Plan, env: VecEnv) -> PPO:
    settings, init = plan.pick((*flags.SB3, *flags.LAB)), plan.settings["init"]
    policy = settings.pop("policy") or _policy_for(env.observation_space)
    networks = {
        key: plan.settings[name] for name, key in flags.POLICY_KEYWORDS.items() if plan.settings[name] is not None
    }
    if init is not None:
        networks["ortho_init"] = init == "orthogonal"
    if networks:
        settings["policy_kwargs"] = (settings["policy_kwargs"] or {}) | networks
    if settings["batch_size"] == "all":
        settings["batch_size"] = settings["n_steps"] * env.num_envs
    with explained("the model"):
        model = PPO(policy if policy.isidentifier() else load_object(policy), env, **settings)
    if init == "xavier":  # here and not in the policy's class, which plain SB3 must be able to load
        model.policy.apply(_xavier)
    env_seed = plan.env_seed(env.num_envs * ranks().size)
    model._seed_environments(env_seed)
    from_flags: dict[str, Any] = {"env_seed": env_seed} | ({"init": init} if init == "xavier" else {})
    if plan.settings["callback"]:  # with their keywords
        from_flags["callback"] = plain(plan.settings["callback"])
    model._command = {
        "request": plan.request,
        "callback": plain(plan.given.get("callback", [])),
        "settings": from_flags,
    }
    return model


def build_callbacks(named: Sequence[Any]) -> list[BaseCallback]:
    callbacks = []
    for each in named:
        path, keywords = values.name_and_keywords(each)
        with explained(f"the callback {path}"):
            made = load_object(path)(**keywords)
        for callback in made if isinstance(made, list) else [made]:
            if not isinstance(callback, BaseCallback):
                raise UsageError(f"--callback {path} must make an SB3 callback, not {type(callback).__name__}.")
            callbacks.append(callback)
    return callbacks


def _remote_env(plan: Plan, settings: dict[str, Any]) -> VecEnv:
    """Normalising and stacking happen here, so that each observation crosses once. The rest is the server's to do."""
    env = build(settings | {"env": None, "remote": flags.remote_keywords(plan.settings)})
    served = vars(env.unwrapped)["made_with"] | {"n_envs": env.num_envs}
    for name in ("env", *(settings.keys() - {"normalize", "frame_stack"})):
        asked = plan.settings[name]
        if asked != flags.FLAGS[name].default and plain(asked) != served.get(name):
            env.close()
            raise UsageError(
                f"{flags.FLAGS[name].spelling} is for `ppo-lab serve` to set, and it has {served.get(name)!r}."
            )
    return env


def _xavier(module: nn.Module) -> None:
    if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def _policy_for(space: spaces.Space[Any]) -> str:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) else "MlpPolicy"
