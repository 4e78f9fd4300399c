"""Warnings for what SB3 would do and our own loop does not."""

import inspect
import warnings
from collections.abc import Collection
from functools import cache
from pathlib import Path

import stable_baselines3

# The minor versions of SB3 whose loop ours has been compared with.
TESTED_VERSIONS = ("2.9",)
_SB3_FOLDER = Path(stable_baselines3.__file__).parent


@cache
def warn_of_untested_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        warnings.warn(
            f"PPO Lab has been tested with Stable-Baselines3 {' and '.join(TESTED_VERSIONS)}, and this is {version}. "
            "It runs a loop of its own, which does not follow later changes to SB3's.",
            stacklevel=3,
        )


def warn_of_skipped_methods(model: object, ours: type, names: Collection[str]) -> None:
    """Warn of a user's version of one of these methods that `ours` overrides without calling it.

    That is a patch on SB3's own class, or a method of a base class that comes after ours.
    """
    classes = type(model).__mro__
    for kind in classes[classes.index(ours) + 1 :]:
        for name in [name for name in names if name in vars(kind)]:
            method = vars(kind)[name]
            if not inspect.isfunction(method) or not Path(method.__code__.co_filename).is_relative_to(_SB3_FOLDER):
                warnings.warn(
                    f"{kind.__name__}.{name} was patched or overridden, and does not run: ppo_lab.PPO has a {name} of "
                    f"its own. Override {name} in a subclass of ppo_lab.PPO instead.",
                    stacklevel=3,
                )
