"""Says why some of Gymnasium's MuJoCo environments cannot be stepped as a batch."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from ppo_lab.envs.factory import Env, EpisodeEnds, EpisodeStats, chain_of, wrappers_of
from ppo_lab.envs.mujoco.tasks import Task
from ppo_lab.errors import describe
from ppo_lab.utils.patches import callees_in, patches_on

_KNOWN_WRAPPERS = EpisodeStats, TimeLimit, OrderEnforcing, PassiveEnvChecker
_OF_A_STEP = "step", "do_simulation", "_step_mujoco_simulation", "_get_obs", "_get_rew", "control_cost"
# Within so many steps, the robots that start in the air have landed.
_TRIED_STEPS, _TRIED_COPIES = 16, 2


def why_not_batched(task: Task, envs: Sequence[Env]) -> str | None:
    """For environments that have just been made. They are tried for a few steps, and left as they were."""
    if find_spec("mujoco.batch") is None:
        return "this version of mujoco has no mujoco.batch, which came with 4.2"
    kinds = wrappers_of(envs[0])
    if others := [kind for kind in kinds if kind not in _KNOWN_WRAPPERS or kinds.count(kind) > 1]:
        return f"{'a wrapper' if others[-1] is EpisodeEnds else others[-1].__name__} must see each step"
    if envs[0].render_mode == "human":
        return "each step is rendered"
    model = envs[0].get_wrapper_attr("model")
    if model.opt.enableflags or model.nplugin:
        return "the model has a plugin or an optional feature, whose state may not be copied whole"
    if reason := why_patched(tuple(map(type, chain_of(envs[0])))):
        return reason
    try:
        return _difference(task, [env.unwrapped for env in envs[:_TRIED_COPIES]])
    except Exception as error:  # such as for another Gymnasium's attributes
        return f"trying the batch failed with {describe(error)}"


def why_patched(kinds: tuple[type, ...]) -> str | None:
    """`kinds` are the classes of a chain, outermost first. The functions that a step calls count too."""
    name = patches_on(kinds).find() or callees_in(kinds[-1].__mro__[:-1], _OF_A_STEP).replaced()
    return name and f"{name} was replaced"


def why_called_back() -> str | None:
    """A batch takes only callbacks in C."""
    import mujoco

    callbacks = {name: getattr(mujoco, name)() for name in dir(mujoco) if name.startswith("get_mjcb_")}
    return next((f"{name[4:]} is set" for name, callback in callbacks.items() if callback is not None), None)


def _difference(task: Task, envs: Sequence[Any]) -> str | None:
    """Take the same steps both ways. Nothing draws from the environments' own generators."""
    import mujoco

    from ppo_lab.envs.mujoco.simulations import Simulations

    generator, space = np.random.default_rng(0), envs[0].action_space
    twins = [_Twin(env) for env in envs]
    sims = Simulations(task, twins, threads=1)
    try:
        for index, env in enumerate(envs):
            qpos, qvel = (start + generator.uniform(-0.1, 0.1, len(start)) for start in (env.init_qpos, env.init_qvel))
            env.set_state(qpos, qvel)
            mujoco.mj_copyData(twins[index].data, env.model, env.data)
            sims.load(index)
        for _ in range(_TRIED_STEPS):
            actions = generator.uniform(-1, 1, (len(envs), *space.shape)).astype(space.dtype)
            actions = actions.clip(space.low, space.high) if space.is_bounded() else actions
            observations, terms = sims.step(actions)
            ends = terms.get("terminated", [False] * len(envs))
            outcomes = zip(observations, terms["reward"], ends, sims.infos(terms), strict=True)
            for env, action, ours in zip(envs, actions, outcomes, strict=True):
                if what := _unlike(ours, env.step(action)):
                    return f"its {what} differs from that of Gymnasium's own step"
    finally:
        for env in envs:
            mujoco.mj_resetData(env.model, env.data)
    return None


class _Twin:
    """An environment's keywords and model, with other data."""

    def __init__(self, env: Any) -> None:
        self._env, self.data = env, type(env.data)(env.model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def _unlike(ours: Sequence[Any], theirs: Sequence[Any]) -> str | None:
    observation, reward, terminated, info = ours
    if list(info) != list(theirs[4]):
        return "info"
    pairs = {"observation": (observation, theirs[0]), "reward": (float(reward), float(theirs[1]))}
    pairs |= {"end": ((bool(terminated), False), (bool(theirs[2]), bool(theirs[3])))}
    pairs |= {f"info[{key!r}]": (value, theirs[4][key]) for key, value in info.items()}
    return next((what for what, pair in pairs.items() if len({np.asarray(x).tobytes() for x in pair}) > 1), None)
