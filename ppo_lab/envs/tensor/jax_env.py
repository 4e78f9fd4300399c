"""Stateless JAX environments as TensorEnvs. Contiguous arrays on one device are shared through DLPack."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from ppo_lab.envs.tensor.base import TensorEnv
from ppo_lab.errors import UsageError, describe, unknown
from ppo_lab.utils.imports import require_extra
from ppo_lab.utils.memory import keep_jax_from_preallocating
from ppo_lab.utils.trees import tree_map


def from_jax(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    *,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    max_episode_steps: int | None = None,
    observe: Callable[[Any], Any] | None = None,
) -> TensorEnv:
    """A TensorEnv from pure functions of one replica, which are vectorised and compiled here.

    :param reset: `reset(key) -> state`, where a state is any pytree of arrays
    :param step: `step(key, state, action) -> (state, reward, terminated)`
    :param observe: `observe(state) -> observation`; by default the state itself
    """
    require_extra("JAX", "from_jax", "jax")
    keep_jax_from_preallocating()
    return JaxEnv(reset, step, observe or (lambda state: state), observation_space, action_space, max_episode_steps)


def from_gymnax(env: Any, params: Any = None) -> TensorEnv:
    """A TensorEnv from a gymnax environment or its id. `params` defaults to the environment's own."""
    require_extra("JAX", "from_gymnax", "jax", "gymnax")
    keep_jax_from_preallocating()
    gymnax = import_module("gymnax")
    if isinstance(env, str):
        if env not in gymnax.registered_envs:
            raise unknown("gymnax environment", env, gymnax.registered_envs)
        env = gymnax.make(env)[0]
    params = env.default_params if params is None else params
    standard = getattr(import_module("gymnax.environments.environment").Environment, "is_truncated", None)
    if getattr(type(env), "is_truncated", None) is not standard:
        raise UsageError(f"{type(env).__name__} has its own is_truncated, and a TensorEnv has only a time limit.")
    # Before 1.0, and in environments written then, `done` includes the time limit. Without a limit it is termination.
    endless = params.replace(max_steps_in_episode=2**31 - 1)

    def reset(key: Any) -> Any:
        observation, state = env.reset_env(key, params)
        return {"observation": observation, "state": state}

    def step(key: Any, both: Any, action: Any) -> Any:
        observation, state, reward = env.step_env(key, both["state"], action, params)[:3]
        return (
            {"observation": observation, "state": state},
            reward,
            env.step_env(key, both["state"], action, endless)[3],
        )

    convert = import_module("gymnax.environments.spaces").gymnax_space_to_gym_space
    both_spaces = convert(env.observation_space(params)), convert(env.action_space(params))
    made = JaxEnv(reset, step, lambda both: both["observation"], *both_spaces, int(params.max_steps_in_episode))
    vars(made)["_required_reset_pool_keys"] = [name for name in made.names if name.startswith("observation")]
    return made


class JaxEnv(TensorEnv):
    """A `TensorEnv` that calls JAX. Its state is a dict of the pytree's leaves by their paths, or a single tensor."""

    def __init__(
        self,
        reset: Callable[..., Any],
        step: Callable[..., Any],
        observe: Callable[[Any], Any],
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        max_episode_steps: int | None,
    ) -> None:
        jax = self._jax = import_module("jax")
        self.observation_space, self.action_space = observation_space, action_space
        self.max_episode_steps = max_episode_steps
        try:
            paths, self._structure = jax.tree_util.tree_flatten_with_path(jax.eval_shape(reset, jax.random.key(0)))
        except Exception as error:
            raise UsageError(f"The JAX reset(key) raised {describe(error)}") from error
        self.names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
        self._dtypes = [leaf.dtype for _, leaf in paths]

        def keys(seed: Any, n: int) -> Any:
            return jax.random.split(jax.random.wrap_key_data(seed.astype("uint32"), impl="threefry2x32"), n)

        def stepped(seed: Any, state: Any, action: Any) -> Any:
            state, reward, terminated = jax.vmap(step)(keys(seed, len(action)), self._unpack(state), action)
            return self._pack(state), reward.astype("float32").reshape(-1), terminated.astype(bool).reshape(-1)

        self._reset = jax.jit(lambda seed, n: self._pack(jax.vmap(reset)(keys(seed, n))), static_argnums=1)
        self._observe = jax.jit(lambda state: jax.vmap(observe)(self._unpack(state)))
        self._step = jax.jit(stepped)

    def initial_state(self, n: int, generator: torch.Generator) -> Any:
        return self._to_torch(self._reset(self._seed(generator), n), generator.device)

    def observe(self, state: Any) -> Any:
        device = (next(iter(state.values())) if isinstance(state, dict) else state).device
        seen, space = self._to_torch(self._observe(tree_map(self._to_jax, state)), device), self.observation_space
        parts: Any = dict(space.spaces) if isinstance(space, spaces.Dict) else space
        if isinstance(seen, dict) != isinstance(parts, dict):
            return seen  # the checker says what is wrong
        return tree_map(lambda leaf, part: leaf.to(getattr(torch, str(part.dtype))), seen, parts)  # JAX has no int64

    def transition(self, state: Any, action: Tensor, generator: torch.Generator) -> tuple[Any, Tensor, Tensor]:
        action = action.int() if action.dtype == torch.int64 else action
        outputs = self._step(self._seed(generator), tree_map(self._to_jax, state), self._to_jax(action))
        state, reward, terminated = (self._to_torch(output, generator.device) for output in outputs)
        return state, reward, terminated

    def _seed(self, generator: torch.Generator) -> Any:
        return self._to_jax(
            torch.randint(2**31 - 1, (2,), generator=generator, device=generator.device, dtype=torch.int32)
        )

    def _to_jax(self, tensor: Tensor) -> Any:
        on_host = tensor.device.type != "cpu" and self._jax.default_backend() == "cpu"
        return self._jax.dlpack.from_dlpack((tensor.cpu() if on_host else tensor).contiguous())

    def _to_torch(self, tree: Any, device: torch.device) -> Any:
        return tree_map(lambda array: torch.from_dlpack(array).to(device), tree)

    def _pack(self, state: Any) -> Any:
        """Flatten a state for torch.

        Random keys and uint32 arrays become int32, since torch can do little with those.
        """
        jax, packed = self._jax, {}
        for name, dtype, leaf in zip(self.names, self._dtypes, self._structure.flatten_up_to(state), strict=True):
            leaf = jax.random.key_data(leaf) if self._is_key(dtype) else leaf.astype(dtype)
            packed[name] = leaf.view("int32") if leaf.dtype == "uint32" else leaf
        return packed.get("", packed)

    def _unpack(self, packed: Any) -> Any:
        leaves = []
        for name, dtype in zip(self.names, self._dtypes, strict=True):
            leaf = packed[name] if name else packed
            is_key = self._is_key(dtype)
            leaf = leaf.view("uint32") if is_key or dtype == "uint32" else leaf
            leaves.append(self._jax.random.wrap_key_data(leaf) if is_key else leaf)
        return self._structure.unflatten(leaves)

    def _is_key(self, dtype: Any) -> bool:
        return bool(self._jax.dtypes.issubdtype(dtype, self._jax.dtypes.prng_key))
