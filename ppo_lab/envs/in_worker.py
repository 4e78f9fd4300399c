"""Functions that are sent to the workers of SB3's and Gymnasium's own classes. They must not import torch there."""

import inspect
from collections.abc import Callable
from typing import Any

from ppo_lab.envs.factory import chain_of


def worker_variable(name: str) -> Any:
    """Runs inside a worker of SB3's or Gymnasium's, which keeps its `env` and last `observation` in local variables."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("_worker", "_async_worker"):
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get(name)


def visit_chain(visit: Callable[..., Any], *arguments: Any) -> Any:
    return visit(chain_of(worker_variable("env")), *arguments)
