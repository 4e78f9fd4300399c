"""Converts settings to JSON that is readable, and the same in every process."""

import inspect
import math
import os
import re
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from torch import Tensor


def to_json(value: Any) -> Any:
    """A value as JSON. A class or function becomes "module:name", and another object its `repr` without addresses."""
    if isinstance(value, (np.generic, np.ndarray)) or (isinstance(value, Tensor) and value.numel() == 1):
        return to_json(value.tolist())
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (FloatSchedule, ConstantSchedule)):
        return to_json(value.value_schedule if isinstance(value, FloatSchedule) else value.val)
    if isinstance(value, LinearSchedule) and (value.end, value.end_fraction) == (0, 1):
        return f"lin_{value.start}"
    if isinstance(value, partial):
        return {"call": to_json(value.func), "args": to_json(value.args), "kwargs": to_json(value.keywords)}
    if inspect.isclass(value) or inspect.isfunction(value):
        module = "variant" if value.__module__.startswith("_variant_") else value.__module__
        return f"{module}:{value.__qualname__}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def schedule_to_json(value: Any) -> Any:
    """`to_json` for a schedule. A function's name says little, so three of its values are added."""
    inner = value.value_schedule if isinstance(value, FloatSchedule) else value
    if not inspect.isfunction(inner):
        return to_json(value)
    return {"schedule": to_json(inner), "start_middle_end": [to_json(float(inner(left))) for left in (1.0, 0.5, 1e-9)]}
