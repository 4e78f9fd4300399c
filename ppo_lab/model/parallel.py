"""Data-parallel training: what the ranks agree on between stages. The gradients meet in the minibatch loop."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from torch.nn import Parameter

from ppo_lab.core.errors import UsageError
from ppo_lab.core.ranks import ranks
from ppo_lab.core.samples import Samples
from ppo_lab.envs.statistics import Statistics, merged, read_statistics, write_statistics
from ppo_lab.model.guarding import Guarding
from ppo_lab.storage.model_file import Place

_ALIKE = ("n_envs", "n_steps", "max_mult", "tail", "num_timesteps")
_ALIKE_IN_UPDATES = ("batch_size", "n_epochs", "target_kl", "max_grad_norm")


class Parallel(Guarding):
    _agreed: Statistics | None = None
    """The normaliser as all ranks last had it."""
    _TRANSIENT = (*Guarding._TRANSIENT, "_agreed")

    def set_random_seed(self, seed: int | None = None) -> None:
        """Ranks count on from each other's environments."""
        super().set_random_seed(seed if seed is None else (seed + ranks().rank * self.n_envs) % 2**32)

    def _seed_environments(self, first: int) -> None:
        """Seed the environments from `first` on, apart from the model's own seed."""
        assert self.env is not None
        rank = ranks().rank
        if rank > 0 and first != self.seed and self.seed is not None:  # counting on would reach another run's seed
            super().set_random_seed(int(np.random.SeedSequence([self.seed, rank]).generate_state(1)[0]))
        self.env.seed((first + rank * self.n_envs) % 2**32)

    def save(self, path: Place, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Under torchrun, only rank 0 writes a file."""
        if ranks().rank == 0 or not isinstance(path, (str, os.PathLike)):
            super().save(path, exclude, include)

    def _start_together(self) -> None:
        group = ranks()
        if group.size == 1:
            return
        weights, normalizer = self._weights(), self.get_vec_normalize_env()
        mine = {name: getattr(self, name) for name in _ALIKE} | {
            "networks": [(name, tensor.shape) for name, tensor in weights.items()],
            "normalisation": normalizer is not None,
        }
        _require_alike(group.gather(mine))
        self._part_ways()
        group.follow_first(list(weights.values()))
        if normalizer is not None:
            self._agreed = group.gather(read_statistics(normalizer))[0]
            write_statistics(normalizer, self._agreed)
        if group.rank > 0:
            self.verbose = 0
            self.set_logger(Logger(None, []))

    def _part_ways(self) -> None:
        """A script that seeds torch or the environments by itself would have every rank collect the same data."""
        assert self.env is not None
        states, seeds = zip(
            *ranks().gather((torch.get_rng_state().numpy().tobytes(), self.env.unwrapped._seeds[0])), strict=True
        )
        if ranks().rank > 0 and (states[ranks().rank] == states[0] or seeds[ranks().rank] == seeds[0] is not None):
            self.set_random_seed(int(torch.randint(2**31, ())))

    def _join_rollouts(self, go_on: bool, start: int) -> bool:
        """Count every rank's steps, and merge the normalisers. A callback that stops one rank stops them all."""
        if ranks().size == 1:
            return go_on
        normalizer = self.get_vec_normalize_env()
        mine = (go_on, self.num_timesteps - start, None if normalizer is None else read_statistics(normalizer))
        votes, steps, statistics = zip(*ranks().gather(mine), strict=True)
        self.num_timesteps = start + sum(steps)
        if normalizer is not None and self._agreed is not None:
            self._agreed = merged(self._agreed, statistics)
            write_statistics(normalizer, self._agreed)
        return all(votes)

    def _share_out(self, samples: Samples) -> Samples | None:
        """Filled up to the longest rank's count. None if a rank has nothing to train on."""
        if ranks().size == 1:
            return samples if len(samples.indices) else None
        settings = {name: getattr(self, name) for name in _ALIKE_IN_UPDATES} | {  # a callback may have changed any
            "learning_rate": [float(group["lr"]) for group in self.policy.optimizer.param_groups],
            "engine": self._engines().names["update"],
        }
        counts, ragged, theirs = zip(*ranks().gather((len(samples.indices), samples.ragged, settings)), strict=True)
        _require_alike(theirs)
        return replace(samples, least=max(counts), ragged=any(ragged)) if min(counts) else None

    def _share_state(self) -> None:
        """Average what each rank has drawn from its own data, such as batch-norm statistics."""
        if ranks().size > 1:
            untrained = {name: each for name, each in self._weights().items() if not isinstance(each, Parameter)}
            mine = {
                name: each for name, each in untrained.items() if each.is_floating_point() and not each.requires_grad
            }
            everyone = ranks().gather({name: each.cpu() for name, each in mine.items()})
            for name in everyone[0].keys() & mine.keys():
                values = [theirs[name] for theirs in everyone if name in theirs]
                if not all(value.equal(values[0]) for value in values):
                    mine[name].copy_(sum(values[1:], values[0]) / len(values))


def _require_alike(settings: Sequence[dict[str, Any]]) -> None:
    if differing := [name for name, first in settings[0].items() if any(each[name] != first for each in settings)]:
        raise UsageError(f"The ranks must train alike, and differ in {', '.join(differing)}.")
