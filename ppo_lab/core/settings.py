"""The values that settings may take. Imports neither torch nor SB3."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from ppo_lab.core.errors import UsageError, unknown

# The keywords that PPO adds to SB3's.
OWN_SETTINGS = (
    "variant",
    "variant_kwargs",
    "engine",
    "batch_values",
    "max_mult",
    "tail",
    "micro_batch_size",
    "precision",
)
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")

CHOICES = {
    "engine": ("auto", "eager", "cuda_graph", "rehearsal", "cpu_kernels"),
    "tail": ("train", "drop", "pause"),
    "precision": ("fp32", "bf16"),
    "backend": ("sync", "workers", "tensor"),
}

Rule = tuple[Callable[[Any], bool], str]


def as_number(value: Any) -> Any:
    """The number in an array or a tensor that holds just one. Anything else passes through."""
    if not hasattr(value, "item") or math.prod(getattr(value, "shape", [0])) != 1:
        return value
    return value.flat[0] if hasattr(value, "flat") else value.item()  # NumPy's own scalar keeps NumPy's precision


def _number(test: Callable[[Any], bool], kind: type = Real) -> Callable[[Any], bool]:
    return lambda value: isinstance(value := as_number(value), kind) and not isinstance(value, bool) and test(value)


def _optional(rule: Rule) -> Rule:
    return (lambda value: value is None or rule[0](value)), rule[1]


def _scheduled(rule: Rule) -> Rule:
    return (lambda value: callable(value) or rule[0](value)), f"{rule[1]}, or a schedule"


COUNT: Rule = (_number(lambda value: value >= 1, Integral), "a whole number from 1")
NATURAL: Rule = (_number(lambda value: value >= 0, Integral), "a whole number from 0")
NOT_NEGATIVE: Rule = (_number(lambda value: value >= 0), "a number from 0")
RATE = _scheduled((_number(lambda value: 0 <= value < math.inf), "a finite number from 0"))
_FINITE: Rule = (_number(math.isfinite), "a finite number")
_DICT = _optional((lambda value: isinstance(value, Mapping), "a dict"))
_FRACTION: Rule = (_number(lambda value: 0 <= value <= 1), "a number from 0 to 1")

_SEED = _optional((_number(lambda value: 0 <= value < 2**32, Integral), "a whole number from 0 to 2**32 - 1"))
_RULES: dict[str, Rule] = {
    "n_steps": COUNT,
    "batch_size": COUNT,
    "n_epochs": COUNT,
    "n_envs": COUNT,
    "n_workers": _optional(COUNT),
    "frame_stack": COUNT,
    "total_timesteps": COUNT,
    "checkpoint_seconds": _optional(NOT_NEGATIVE),
    "checkpoint_steps": _optional(COUNT),
    "eval_episodes": NATURAL,
    "eval_every": _optional(COUNT),
    "micro_batch_size": _optional(COUNT),
    "stats_window_size": _optional(NATURAL),
    "learning_rate": RATE,
    "clip_range": _scheduled(NOT_NEGATIVE),
    "clip_range_vf": _optional(_scheduled((_number(lambda value: value > 0), "a number above 0"))),
    "gamma": _FRACTION,
    "gae_lambda": _FRACTION,
    "ent_coef": _FINITE,
    "vf_coef": _FINITE,
    "max_grad_norm": NOT_NEGATIVE,
    "target_kl": _optional(NOT_NEGATIVE),
    "seed": _SEED,
    "env_seed": _SEED,
    "max_mult": (_number(lambda value: 1 <= value < math.inf), "a finite number from 1"),
    "batch_values": (lambda value: value in (True, False), "True or False"),
    "variant_kwargs": _DICT,
    "policy_kwargs": _DICT,
    "env_kwargs": _DICT,
}


def require(name: str, value: object, rule: Rule) -> None:
    if not rule[0](value):
        raise UsageError(f"{name} must be {rule[1]}, not {value!r}.")


def check_settings(settings: Mapping[str, Any]) -> None:
    """Raise for the first setting that is out of range. Names without a rule pass."""
    for name, value in settings.items():
        if name in CHOICES and value not in CHOICES[name]:
            raise unknown(name, value, CHOICES[name])
        if name in _RULES:
            require(name, value, _RULES[name])


def max_rows(n_steps: int, max_mult: float) -> int:
    """ceil(n_steps * max_mult) in decimal: 100 and 1.1 give 110, where binary floats give 111."""
    return math.ceil(int(n_steps) * Decimal(str(max_mult)))
