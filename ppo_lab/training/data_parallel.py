"""Data-parallel training under torchrun: what the ranks agree on between stages.

The gradients themselves are averaged in `update/loop.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from torch import Tensor
from torch.nn import Parameter

from ppo_lab.distributed import ranks
from ppo_lab.envs.normalization import Statistics, merged, read_statistics, write_statistics
from ppo_lab.errors import UsageError
from ppo_lab.fields import FlatRollout
from ppo_lab.training.model import Model

# Attributes of the model that all ranks must have in common: at the start, and in each update.
_SAME_AT_START = ("n_envs", "n_steps", "max_mult", "tail", "num_timesteps")
_SAME_IN_UPDATES = ("batch_size", "n_epochs", "target_kl", "max_grad_norm")


class DataParallel:
    """Keeps the ranks' weights, step counts and normalisers the same. In a single process it changes nothing."""

    def __init__(self) -> None:
        self._common_statistics: Statistics | None = None  # those of `VecNormalize`, when they were last merged

    def start(self, model: Model, weights: Mapping[str, Tensor]) -> None:
        """Give every rank the first one's weights and normaliser, and seeds of its own. Only the first one logs."""
        group, normalizer = ranks(), model.get_vec_normalize_env()
        if group.size == 1:
            return
        mine = {name: getattr(model, name) for name in _SAME_AT_START} | {
            "networks": [(name, tensor.shape) for name, tensor in weights.items()],
            "normalisation": normalizer is not None,
        }
        _require_same(group.gather(mine))
        _reseed_ranks(model)
        group.broadcast(list(weights.values()))
        if normalizer is not None:
            self._common_statistics = group.gather(read_statistics(normalizer))[0]
            write_statistics(normalizer, self._common_statistics)
        if group.rank > 0:
            model.verbose = 0
            model.set_logger(Logger(None, []))

    def join_rollouts(self, model: Model, go_on: bool, start: int) -> bool:
        """Add up the steps that the ranks took since step `start`, and merge their normalisers.

        Returns False if a callback has stopped any rank.
        """
        if ranks().size == 1:
            return go_on
        normalizer = model.get_vec_normalize_env()
        mine = (go_on, model.num_timesteps - start, None if normalizer is None else read_statistics(normalizer))
        votes, steps, statistics = zip(*ranks().gather(mine), strict=True)
        model.num_timesteps = start + sum(steps)
        if normalizer is not None and self._common_statistics is not None:
            self._common_statistics = merged(self._common_statistics, statistics)
            write_statistics(normalizer, self._common_statistics)
        return all(votes)

    def pad_samples(self, model: Model, samples: FlatRollout, engine: str) -> FlatRollout | None:
        """Make this rank's epochs as long as the longest rank's. None if any rank has no sample to train on."""
        if ranks().size == 1:
            return samples if len(samples.indices) else None
        rates = [float(group["lr"]) for group in model.policy.optimizer.param_groups]
        mine = {name: getattr(model, name) for name in _SAME_IN_UPDATES} | {"learning_rate": rates, "engine": engine}
        counts, ragged, settings = zip(*ranks().gather((len(samples.indices), samples.ragged, mine)), strict=True)
        _require_same(settings)
        return replace(samples, min_epoch_size=max(counts), ragged=any(ragged)) if min(counts) else None

    def average_buffers(self, weights: Callable[[], Mapping[str, Tensor]]) -> None:
        """Average the tensors that no optimizer trains, such as batch norm's statistics and a variant's state."""
        if ranks().size == 1:
            return
        mine = {
            name: each
            for name, each in weights().items()
            if each.is_floating_point() and not each.requires_grad and not isinstance(each, Parameter)
        }
        everyone = ranks().gather({name: each.cpu() for name, each in mine.items()})
        for name in everyone[0].keys() & mine.keys():
            values = [theirs[name] for theirs in everyone if name in theirs]
            if any(value.shape != values[0].shape for value in values):
                raise UsageError(
                    f'The ranks cannot average {name}, whose shapes differ. A key of `state` that starts with "local/" '
                    "stays each rank's own."
                )
            if not all(value.equal(values[0]) for value in values):
                mine[name].copy_(sum(values[1:], values[0]) / len(values))

    def join_weights(self, weights: Callable[[], Mapping[str, Tensor]]) -> None:
        """After a hook has run on each rank's own rollout: average the state, and take rank 0's parameters."""
        if ranks().size > 1:
            self.average_buffers(weights)
            ranks().broadcast(
                [each for each in weights().values() if each.requires_grad or isinstance(each, Parameter)]
            )


def seed_environments(model: Model, first: int) -> None:
    """Seed the environments of all ranks with `first`, `first + 1` and so on, whatever the model's own seed is."""
    assert model.env is not None
    rank = ranks().rank
    if rank > 0 and first != model.seed and model.seed is not None:
        # This rank's usual seed for torch, seed + rank * n_envs, may be the seed of another run of the same sweep.
        seed = int(np.random.SeedSequence([model.seed, rank]).generate_state(1)[0])
        BaseAlgorithm.set_random_seed(model, seed)  # type: ignore[arg-type]
    model.env.seed((first + rank * model.n_envs) % 2**32)


def _reseed_ranks(model: Model) -> None:
    """Reseed a rank whose torch or environment seed is rank 0's, as when the user's script has set it."""
    assert model.env is not None
    rank, mine = ranks().rank, (torch.get_rng_state().numpy().tobytes(), model.env.unwrapped._seeds[0])
    states, seeds = zip(*ranks().gather(mine), strict=True)
    if rank > 0 and (states[rank] == states[0] or seeds[rank] == seeds[0] is not None):
        model.set_random_seed(int(torch.randint(2**31, ())))


def _require_same(settings: Sequence[dict[str, Any]]) -> None:
    if differing := [name for name, first in settings[0].items() if any(each[name] != first for each in settings)]:
        raise UsageError(f"The ranks must train alike, and differ in {', '.join(differing)}.")
