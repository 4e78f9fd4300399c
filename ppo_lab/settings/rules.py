"""The checks that a setting's value must pass. `schema.py` says which setting has which."""

import math
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from inspect import signature
from numbers import Integral, Real
from typing import Any, NamedTuple

from ppo_lab.errors import UsageError


class Rule(NamedTuple):
    """A test of a value, with the words for what passes it."""

    test: Callable[[Any], bool]
    expected: str

    def or_none(self) -> "Rule":
        return Rule(lambda value: value is None or self.test(value), self.expected)

    def or_schedule(self) -> "Rule":
        return Rule(lambda value: callable(value) or self.test(value), f"{self.expected}, or a schedule")


def as_number(value: Any) -> Any:
    """The number in an array or a tensor of one element. Any other value is returned as it is."""
    if not hasattr(value, "item") or math.prod(getattr(value, "shape", [0])) != 1:
        return value
    return value.flat[0] if hasattr(value, "flat") else value.item()  # a NumPy scalar keeps the array's precision


def _number(test: Callable[[Any], bool], expected: str, kind: type = Real) -> Rule:
    return Rule(lambda x: isinstance(x := as_number(x), kind) and not isinstance(x, bool) and test(x), expected)


def up_to(most: int) -> Rule:
    return _number(lambda value: 1 <= value <= most, f"a whole number from 1 to {most:,}", Integral)


COUNT = _number(lambda value: value >= 1, "a whole number from 1", Integral)
NATURAL = _number(lambda value: value >= 0, "a whole number from 0", Integral)
SEED = _number(lambda value: 0 <= value < 2**32, "a whole number from 0 to 2**32 - 1", Integral).or_none()
NOT_NEGATIVE = _number(lambda value: value >= 0, "a number from 0")
POSITIVE = _number(lambda value: value > 0, "a number above 0")
FINITE = _number(math.isfinite, "a finite number")
FRACTION = _number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
AT_LEAST_ONE = _number(lambda value: 1 <= value < math.inf, "a finite number from 1")
RATE = _number(lambda value: 0 <= value < math.inf, "a finite number from 0").or_schedule()
BOOLEAN = Rule(lambda value: value in (True, False), "True or False")
KEYS = Rule(
    lambda value: isinstance(value, Collection) and all(isinstance(key, str) for key in value), "a list of keys"
).or_none()
KEYWORDS = Rule(lambda value: isinstance(value, Mapping), "a dict").or_none()


def require(name: str, value: object, rule: Rule) -> None:
    if not rule.test(value):
        raise UsageError(f"{name} must be {rule.expected}, not {value!r}.")


def arguments_of(function: Callable[..., Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a function's arguments from its `locals()`. That dict cannot be looped over, since a debugger adds to it."""
    return {name: variables[name] for name in signature(function).parameters}


def max_steps(n_steps: int, max_mult: float) -> int:
    """The longest that a rollout can be: ceil(n_steps * max_mult).

    It is computed in decimal, so that 100 and 1.1 give 110. Binary floats would give 111.
    """
    return int(n_steps) if max_mult == 1 else math.ceil(int(n_steps) * Decimal(str(max_mult)))
