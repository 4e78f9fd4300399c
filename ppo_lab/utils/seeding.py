"""Keeps a run on its own seed. Loading a model seeds the global generators, with the seed that it was saved with."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from unittest import mock

import numpy as np
import torch
from stable_baselines3.common import base_class

from ppo_lab.utils.snapshots import RngState

_training_on: ContextVar[torch.device | None] = ContextVar("_training_on", default=None)


@contextmanager
def keeping_the_seed(device: torch.device) -> Iterator[None]:
    """For a variant's `setup`. Here no SB3 model seeds the generators, and any other seeding is undone at the end."""
    before, seed = RngState(device), torch.initial_seed()
    with (
        mock.patch.object(base_class, "set_random_seed"),
        mock.patch.object(np.random, "seed", wraps=np.random.seed) as numpys,
        mock.patch.object(random, "seed", wraps=random.seed) as pythons,
    ):
        yield
    if numpys.called or pythons.called:
        before.restore_host()
    if torch.initial_seed() != seed:
        before.restore_torch()


@contextmanager
def training(device: torch.device) -> Iterator[None]:
    """For `learn`, whose callbacks, hooks and environments may load other models."""
    token = _training_on.set(device)
    try:
        yield
    finally:
        _training_on.reset(token)


@contextmanager
def loading() -> Iterator[None]:
    """For `load`. If another model is training, the generators end as they began."""
    before = None if (device := _training_on.get()) is None else RngState(device)
    try:
        yield
    finally:
        if before is not None:
            before.restore()
