"""Gymnasium's MuJoCo tasks, for all copies at once. `TASKS` describes each one, from the parts before it.

In every function, `sims` has MuJoCo's fields as (n, ...) arrays, and `env` is one of Gymnasium's objects, whose
attributes hold the keywords. Floats round by the order of the operations, so that order is Gymnasium's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

Array = np.ndarray
Reading = Callable[[Any, Any], Any]
"""From `sims` and `env` to an (n, ...) array."""
Terms = dict[str, Any]
"""A step's "reward", its "terminated" if the task can end, and the parts of the reward. Each has shape (n,)."""


@dataclass(frozen=True)
class Task:
    """What one task observes, pays and reports."""

    observed: Sequence[Reading]
    """The (n, ...) parts of an observation, in order. A part is None if a keyword leaves it out."""
    terms: Callable[[Any, Any, Array, Any], Terms]
    """From `sims` after a step, `env`, the actions, and what `before` gave."""
    before: Reading = lambda sims, env: None
    infos: Mapping[str, str | Callable[[Any, Any, Terms], Any]] = field(default_factory=dict)
    """For each key of the info: a term's name, which may start with a minus, or a function that is given the terms."""
    fields: Sequence[str] = ()
    """The fields of MuJoCo's data that it reads, beside those of the state."""

    def observe(self, sims: Any, env: Any) -> Array:
        parts = [part(sims, env) for part in self.observed]
        return np.concatenate([part.reshape(len(part), -1) for part in parts if part is not None], 1)

    def report(self, sims: Any, env: Any, terms: Terms) -> list[dict[str, Any]]:
        """Each copy's info."""
        columns = [
            source(sims, env, terms) if callable(source) else -terms[source[1:]] if source[0] == "-" else terms[source]
            for source in self.infos.values()
        ]
        rows = zip(*columns, strict=True) if columns else [()] * len(sims.qpos)
        return [dict(zip(self.infos, row, strict=True)) for row in rows]


def _sum_of_squares(values: Array) -> Array:
    return np.add.reduce(np.square(values).reshape(len(values), -1), 1)


def _norm(vectors: Array) -> Array:
    return np.sqrt(np.vecdot(vectors, vectors))


def _squared(values: Array) -> Array:
    """What `** 2` gives on a scalar, where it calls C's `pow`. On an array it multiplies, which rounds otherwise."""
    return np.float_power(values, 2)


def _within(values: Array, bounds: Any) -> Array:
    return (bounds[0] < values) & (values < bounds[1])


def _body(sims: Any, env: Any, name: int | str) -> Array:
    return sims.xpos[:, sims.body_id(name)]


def _gap(sims: Any, env: Any, one: str, other: str) -> Array:
    return _body(sims, env, one) - _body(sims, env, other)


# The parts of observations.


def _field(name: str, part: slice = slice(None), keyword: str | None = None, clip: float | None = None) -> Reading:
    """Some rows of a field. With `keyword`, only if that is true."""

    def read(sims: Any, env: Any) -> Array | None:
        if keyword is not None and getattr(env, keyword) is not True:
            return None
        rows = getattr(sims, name)[:, part]
        return rows if clip is None else rows.clip(-clip, clip)

    return read


def _positions(hidden: int) -> Reading:
    """The first few say where the robot is, and are left out by default."""
    return lambda sims, env: sims.qpos[:, hidden if env._exclude_current_positions_from_observation else 0 :]


def _clipped_forces(sims: Any, env: Any) -> Array:
    return sims.cfrc_ext.clip(*env._contact_force_range)


# The robots that run. They differ in what counts as their position, as healthy, and as costs.


def _root_x(sims: Any, env: Any) -> Array:
    return sims.qpos[:, :1].copy()


def _root_xy(sims: Any, env: Any) -> Array:
    return sims.qpos[:, :2].copy()


def _main_body(sims: Any, env: Any) -> Array:
    return _body(sims, env, getattr(env, "_main_body", "torso"))[:, :2].copy()


def _centre_of_mass(sims: Any, env: Any) -> Array:
    masses = env.model.body_mass
    return (np.einsum("b,nbj->nj", masses, sims.xipos) / masses.sum())[:, :2]


def _walker_is_healthy(sims: Any, env: Any) -> Array:
    return _within(sims.qpos[:, 1], env._healthy_z_range) & _within(sims.qpos[:, 2], env._healthy_angle_range)


def _hopper_is_healthy(sims: Any, env: Any) -> Array:
    state = np.concatenate([sims.qpos[:, 2:], sims.qvel], 1)
    return _walker_is_healthy(sims, env) & _within(state, env._healthy_state_range).all(1)


def _ant_is_healthy(sims: Any, env: Any) -> Array:
    (low, high), height = env._healthy_z_range, sims.qpos[:, 2]
    return np.isfinite(sims.qpos).all(1) & np.isfinite(sims.qvel).all(1) & (low <= height) & (height <= high)


def _humanoid_is_healthy(sims: Any, env: Any) -> Array:
    return _within(sims.qpos[:, 2], env._healthy_z_range)


def _ants_contact_cost(sims: Any, env: Any) -> Array | None:
    is_used = getattr(env, "_use_contact_forces", True)
    return env._contact_cost_weight * _sum_of_squares(_clipped_forces(sims, env)) if is_used else None


def _humanoids_contact_cost(sims: Any, env: Any) -> Array:
    return (env._contact_cost_weight * _sum_of_squares(sims.cfrc_ext)).clip(*env._contact_cost_range)


@dataclass(frozen=True)
class _Running:
    """reward = (forward + alive) - (ctrl + contact)."""

    position: Reading
    is_healthy: Reading | None = None
    contact_cost: Reading | None = None
    pays_last_step: bool = False
    """Whether the step that ends an episode still gets the reward for being alive, as in v4."""
    squares_doubles: bool = False
    """Whether the control cost is computed from MuJoCo's float64 copy of the actions."""

    def __call__(self, sims: Any, env: Any, actions: Array, before: Array) -> Terms:
        position = self.position(sims, env)
        velocity = (position - before) / sims.dt
        gains = forward = getattr(env, "_forward_reward_weight", 1) * velocity[:, 0]
        costs = ctrl = env._ctrl_cost_weight * _sum_of_squares(sims.ctrl if self.squares_doubles else actions)
        terms = {"position": position, "velocity": velocity, "forward": forward, "ctrl": ctrl}
        if self.is_healthy is not None:
            healthy, ends = self.is_healthy(sims, env), bool(env._terminate_when_unhealthy)
            alive = (healthy | ends).astype(float) if self.pays_last_step else healthy
            terms |= {"alive": alive * env._healthy_reward, "terminated": ~healthy & ends}
            gains = forward + terms["alive"]
        if self.contact_cost is not None and (contact := self.contact_cost(sims, env)) is not None:
            terms["contact"], costs = contact, ctrl + contact
        terms["reward"] = gains - costs
        return terms


def _runner(observed: Sequence[Reading], terms: _Running, infos: Any, fields: Sequence[str] = ()) -> Task:
    return Task(observed, terms, terms.position, infos, fields)


# The other tasks' rewards.


def _standing_up(sims: Any, env: Any, actions: Array, before: None) -> Terms:
    """v4 has no keywords, and the values that are v5's defaults."""
    height = sims.qpos[:, 2] / env.model.opt.timestep
    ctrl = getattr(env, "_ctrl_cost_weight", 0.1) * _sum_of_squares(sims.ctrl)
    impact = getattr(env, "_impact_cost_weight", 5e-7) * _sum_of_squares(sims.cfrc_ext)
    impact = impact.clip(*getattr(env, "_impact_cost_range", (-np.inf, 10.0)))
    return {"reward": height - ctrl - impact + 1, "height": height, "ctrl": ctrl, "impact": impact}


def _balancing(pays_last_step: bool, sims: Any, env: Any, actions: Array, before: None) -> Terms:
    state = np.concatenate([sims.qpos, sims.qvel], 1)
    fallen = ~np.isfinite(state).all(1) | (np.abs(state[:, 1]) > 0.2)
    return {"reward": (~fallen | pays_last_step).astype(int), "terminated": fallen}


def _balancing_two(pays_last_step: bool, sims: Any, env: Any, actions: Array, before: None) -> Terms:
    x, _, height = sims.site_xpos[:, 0].T
    fallen = height <= 1
    distance = 0.01 * _squared(x) + _squared(height - 2)
    speed = 1e-3 * _squared(sims.qvel[:, 1]) + 5e-3 * _squared(sims.qvel[:, 2])
    alive = getattr(env, "_healthy_reward", 10) * (~fallen | pays_last_step)
    parts = {"alive": alive, "distance": distance, "speed": speed}
    return parts | {"reward": alive - distance - speed, "terminated": fallen}


def _to_target(sims: Any, env: Any) -> Array:
    return _gap(sims, env, "fingertip", "target")


def _reaching(sims: Any, env: Any, actions: Array, before: Array | None) -> Terms:
    """v4 measures the distance before the step."""
    distance = -_norm(_to_target(sims, env) if before is None else before) * getattr(env, "_reward_dist_weight", 1)
    ctrl = -_sum_of_squares(actions) * getattr(env, "_reward_control_weight", 1)
    return {"reward": distance + ctrl, "distance": distance, "ctrl": ctrl}


def _pushing(sims: Any, env: Any, actions: Array, before: None) -> Terms:
    near = -_norm(_gap(sims, env, "object", "tips_arm")) * env._reward_near_weight
    distance = -_norm(_gap(sims, env, "object", "goal")) * env._reward_dist_weight
    ctrl = -_sum_of_squares(actions) * env._reward_control_weight
    return {"reward": distance + ctrl + near, "distance": distance, "ctrl": ctrl, "near": near}


# The entries of infos.


def _column(term: str, index: int) -> Any:
    return lambda sims, env, terms: terms[term][:, index]


def _as_python(term: str) -> Any:
    return lambda sims, env, terms: terms[term].tolist()


def _risen(index: int) -> Any:
    return {"z_distance_from_origin": lambda sims, env, terms: sims.qpos[:, index] - env.init_qpos[index]}


_X, _X_SPEED = {"x_position": _column("position", 0)}, {"x_velocity": _column("velocity", 0)}
_SPEEDS = _X_SPEED | {"y_velocity": _column("velocity", 1)}
_MOTION = _X | {"y_position": _column("position", 1)}
_MOTION |= {"distance_from_origin": lambda sims, env, terms: _norm(terms["position"])} | _SPEEDS
_ROOT = {"x_position": lambda sims, *_: sims.qpos[:, 0], "y_position": lambda sims, *_: sims.qpos[:, 1]}
_ROOTS_MOTION = {"distance_from_origin": lambda sims, *_: _norm(sims.qpos[:, :2])} | _SPEEDS
_TENDONS = {
    "tendon_length": lambda sims, *_: sims.ten_length.copy(),
    "tendon_velocity": lambda sims, *_: sims.ten_velocity.copy(),
}
_PAY = {"reward_forward": "forward", "reward_ctrl": "-ctrl"}
_PAY_ALIVE = _PAY | {"reward_survive": _as_python("alive")}
_STANDING_PAY = {"reward_linup": "height", "reward_quadctrl": "-ctrl", "reward_impact": "-impact"}
_REACHING_PAY = {"reward_dist": "distance", "reward_ctrl": "ctrl"}

# The observations that several tasks share.

_QVEL = _field("qvel")
_PLANAR = _positions(1), _field("qvel", clip=10)
_BODIES = "cinert", "cvel", "qfrc_actuator", "cfrc_ext"
_BODIES_V4 = _QVEL, *map(_field, _BODIES)
_BODIES_V5 = [
    _field(name, slice(first, None), f"_include_{name}_in_observation")
    for name, first in zip(_BODIES, (1, 1, 6, 1), strict=True)
]
_TWO_POLES = (
    _field("qpos", slice(1)),
    lambda sims, env: np.sin(sims.qpos[:, 1:]),
    lambda sims, env: np.cos(sims.qpos[:, 1:]),
    _field("qvel", clip=10),
)
_ARM = (
    lambda sims, env: np.cos(sims.qpos[:, :2]),
    lambda sims, env: np.sin(sims.qpos[:, :2]),
    _field("qpos", slice(2, None)),
    _field("qvel", slice(2)),
)

TASKS = {
    "half_cheetah_v4": _runner(
        (_positions(1), _QVEL), _Running(_root_x), _X | _X_SPEED | {"reward_run": "forward", "reward_ctrl": "-ctrl"}
    ),
    "half_cheetah_v5": _runner((_positions(1), _QVEL), _Running(_root_x), _X | _X_SPEED | _PAY),
    "swimmer_v4": _runner(
        (_positions(2), _QVEL),
        _Running(_root_xy),
        {"reward_fwd": "forward", "reward_ctrl": "-ctrl"} | _MOTION | {"forward_reward": "forward"},
    ),
    "swimmer_v5": _runner((_positions(2), _QVEL), _Running(_root_xy), _MOTION | _PAY),
    "hopper_v4": _runner(_PLANAR, _Running(_root_x, _hopper_is_healthy, pays_last_step=True), _X | _X_SPEED),
    "hopper_v5": _runner(_PLANAR, _Running(_root_x, _hopper_is_healthy), _X | _risen(1) | _X_SPEED | _PAY_ALIVE),
    "walker2d_v4": _runner(_PLANAR, _Running(_root_x, _walker_is_healthy, pays_last_step=True), _X | _X_SPEED),
    "walker2d_v5": _runner(
        _PLANAR, _Running(_root_x, _walker_is_healthy), _X | _risen(1) | _X_SPEED | _PAY | {"reward_survive": "alive"}
    ),
    "ant_v4": _runner(
        (_positions(2), _QVEL, lambda sims, env: _clipped_forces(sims, env) if env._use_contact_forces else None),
        _Running(_main_body, _ant_is_healthy, _ants_contact_cost, pays_last_step=True),
        _PAY_ALIVE
        | {"reward_ctrl": lambda sims, env, terms: -terms.get("contact", terms["ctrl"])}  # as Gymnasium has it
        | _MOTION
        | {"forward_reward": "forward"},
        ("xpos", "cfrc_ext"),
    ),
    "ant_v5": _runner(
        (
            _positions(2),
            _QVEL,
            lambda sims, env: _clipped_forces(sims, env)[:, 1:] if env._include_cfrc_ext_in_observation else None,
        ),
        _Running(_main_body, _ant_is_healthy, _ants_contact_cost),
        _ROOT | _ROOTS_MOTION | _PAY | {"reward_contact": "-contact", "reward_survive": "alive"},
        ("xpos", "cfrc_ext"),
    ),
    "humanoid_v4": _runner(
        (_positions(2), *_BODIES_V4),
        _Running(_centre_of_mass, _humanoid_is_healthy, pays_last_step=True, squares_doubles=True),
        {"reward_linvel": "forward", "reward_quadctrl": "-ctrl", "reward_alive": _as_python("alive")}
        | _MOTION
        | {"forward_reward": "forward"},
        ("xipos", *_BODIES),
    ),
    "humanoid_v5": _runner(
        (_positions(2), _QVEL, *_BODIES_V5),
        _Running(_centre_of_mass, _humanoid_is_healthy, _humanoids_contact_cost, squares_doubles=True),
        _ROOT | _TENDONS | _ROOTS_MOTION | {"reward_survive": "alive"} | _PAY | {"reward_contact": "-contact"},
        ("xipos", "ten_length", "ten_velocity", *_BODIES),
    ),
    "humanoidstandup_v4": Task(
        (_field("qpos", slice(2, None)), *_BODIES_V4), _standing_up, infos=_STANDING_PAY, fields=_BODIES
    ),
    "humanoidstandup_v5": Task(
        (_positions(2), _QVEL, *_BODIES_V5),
        _standing_up,
        infos=_ROOT | _risen(2) | _TENDONS | _STANDING_PAY,
        fields=("ten_length", "ten_velocity", *_BODIES),
    ),
    "inverted_pendulum_v4": Task((_field("qpos"), _QVEL), partial(_balancing, True)),
    "inverted_pendulum_v5": Task(
        (_field("qpos"), _QVEL), partial(_balancing, False), infos={"reward_survive": _as_python("reward")}
    ),
    "inverted_double_pendulum_v4": Task(
        (*_TWO_POLES, _field("qfrc_constraint", clip=10)),
        partial(_balancing_two, True),
        fields=("site_xpos", "qfrc_constraint"),
    ),
    "inverted_double_pendulum_v5": Task(
        (*_TWO_POLES, _field("qfrc_constraint", slice(1), clip=10)),
        partial(_balancing_two, False),
        infos={"reward_survive": _as_python("alive"), "distance_penalty": "-distance", "velocity_penalty": "-speed"},
        fields=("site_xpos", "qfrc_constraint"),
    ),
    "reacher_v4": Task((*_ARM, _to_target), _reaching, _to_target, _REACHING_PAY, ("xpos",)),
    "reacher_v5": Task(
        (*_ARM, lambda sims, env: _to_target(sims, env)[:, :2]), _reaching, infos=_REACHING_PAY, fields=("xpos",)
    ),
    "pusher_v5": Task(
        (
            _field("qpos", slice(7)),
            _field("qvel", slice(7)),
            *(partial(_body, name=name) for name in ("tips_arm", "object", "goal")),
        ),
        _pushing,
        infos=_REACHING_PAY | {"reward_near": "near"},
        fields=("xpos",),
    ),
}
"""By the name of their module in `gymnasium.envs.mujoco`. Pusher-v4 cannot be made with mujoco 3 or later."""


def task_of(entry_point: object) -> Task | None:
    """The task that a registered entry point makes, if it is one of these."""
    package, _, module = str(entry_point).partition(":")[0].rpartition(".")
    return TASKS.get(module) if package == "gymnasium.envs.mujoco" else None
