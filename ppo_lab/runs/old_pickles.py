"""Opens the pickles in model files of earlier releases, which name classes by the modules that they were in then.

A schedule or a variant's option is pickled with all that it refers to, which may be a variant, or the model itself.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

_MOVED = {
    "core.batch": "variant.batch",
    "core.errors": "errors",
    "core.phase": "variant.phase",
    "core.samples": "variant.rollout",
    "core.variant": "variant.variant",
    "rollout.buffer": "training.rollout.buffer",
    "rollout.tensor_buffer": "training.rollout.tensor_buffer",
    "update.optimizers": "training.update.optimizers",
    "update.usage": "training.update.usage",
}
_one_at_a_time = threading.RLock()


class _OldTrainer(dict[str, Any]):
    """Takes the place of a model's trainer, and holds its state as `Parts.state_for_copy` returns it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update({"_critic_only" if name == "critic_only" else name: value for name, value in state.items()})


@contextmanager
def under_old_names() -> Iterator[None]:
    """A context in which pickle finds the old modules."""
    old: dict[str, Any] = {f"ppo_lab.{name}": import_module(f"ppo_lab.{new}") for name, new in _MOVED.items()}
    old["ppo_lab.trainer"] = SimpleNamespace(Trainer=_OldTrainer)
    with _one_at_a_time:
        added = old.keys() - sys.modules.keys()
        sys.modules.update(old)
        try:
            yield
        finally:
            for name in added:
                del sys.modules[name]


def with_new_names(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled model's attributes, as they are called now."""
    return {"_lab_parts" if type(value) is _OldTrainer else name: value for name, value in attributes.items()}
