"""One update: its phases, planned and run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from stable_baselines3.common.preprocessing import get_action_dim
from torch import Tensor

from ppo_lab.core.batch import Coefficients
from ppo_lab.core.engine import Job, Team
from ppo_lab.core.errors import UsageError
from ppo_lab.core.networks import Networks
from ppo_lab.core.phase import MAIN, TERMS, Phase, Update
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.samples import Samples
from ppo_lab.update.loop import PhaseRun, run_phase
from ppo_lab.update.optimizers import Optimizers, recipe_of
from ppo_lab.update.statistics import read, summarize


@dataclass(frozen=True)
class UpdateSettings:
    n_epochs: int
    batch_size: int
    max_grad_norm: float
    target_kl: float | None
    coefficients: Coefficients[float]


class Updater:
    def __init__(
        self,
        recipe: Recipe,
        optimizers: Optimizers,
        networks: Networks,
        settings: UpdateSettings,
        reached_by_value_loss_alone: Callable[[Job], set[Tensor]],
    ) -> None:
        self._reached_by_value_loss_alone = reached_by_value_loss_alone
        self._recipe = recipe
        self._optimizers = optimizers
        self._networks = networks
        self._settings = settings
        self._brought = recipe.parameters()

    def phases(self, samples: Callable[[], Samples], made_up: bool = False) -> list[Phase]:
        policy, settings = self._networks.policy, self._settings
        parameters = (*policy.parameters(), *self._brought)
        first = Phase(
            MAIN,
            parameters,
            TERMS,
            policy.optimizer.param_groups[0]["lr"],
            settings.n_epochs,
            settings.batch_size,
            settings.max_grad_norm,
            settings.target_kl,
            *recipe_of(policy),
        )
        if not self._recipe.replaces("phases"):
            return [first]
        of_critic = self._networks.critic_only
        added = {p for p in parameters if p.requires_grad} - of_critic - set(self._recipe.stock.parameters)
        if added:  # only the losses can tell whether a variant's own head is the critic's
            with suppress(Exception) if made_up else nullcontext():  # the losses may need real samples
                added &= self._reached_by_value_loss_alone(Job(first, (), samples(), settings.coefficients))
                of_critic, self._optimizers.critics_by_loss = of_critic | added, added
        actor = tuple(p for p in parameters if p not in of_critic)
        critic = tuple(p for p in parameters if p in of_critic)
        phases = self._recipe.phases(first, Update(actor, critic, settings.coefficients.progress))
        self._recipe.pin_state()
        for phase in phases:
            if not phase.parameters:
                raise UsageError(f"The phase {phase.name!r} of the variant {self._recipe.name} has no parameters.")
        return phases

    def job(self, phase: Phase, samples: Samples) -> Job:
        optimizers = self._optimizers.for_phase(phase, self._networks.policy, self._brought)
        return Job(phase, optimizers, samples, self._settings.coefficients)

    def stand_in_jobs(self, most: int) -> list[Job]:
        """The update's jobs, each over one minibatch of made-up samples: `most` of them at most."""
        networks, rows = self._networks, 8
        zeros = torch.zeros(rows, device=networks.device)
        actions = zeros.new_zeros((rows, get_action_dim(networks.policy.action_space)))
        spread = torch.linspace(-1, 1, rows, device=networks.device)
        samples = Samples(
            networks.example(rows), actions, zeros, zeros - 1, spread, spread, np.arange(rows), most, False
        )

        def minibatch(size: int) -> Samples:
            return replace(samples, indices=np.arange(min(size, most)) % rows)

        with self._recipe.untouched(networks):
            phases = self.phases(lambda: minibatch(self._settings.batch_size), made_up=True)
        return [self.job(phase, minibatch(phase.batch_size)) for phase in phases]

    def run(self, samples: Callable[[], Samples], team: Team) -> list[PhaseRun]:
        """`samples` is asked before each epoch, since the user's code may have edited the rollout."""
        if self._recipe.custom_terms:
            self._networks.old_weights.refresh()
        runs = [run_phase(phase, samples, self.job, team, self._recipe) for phase in self.phases(samples)]
        read([epoch for run in runs for epoch in run.epochs])
        return [run for run in runs if run.epochs]


def scalars(runs: list[PhaseRun]) -> dict[str, float]:
    """What to log under `train/`. The loss adds up over phases; of other repeated names the last counts."""
    logged: dict[str, float] = {}
    for run in runs:
        summary = summarize(run.epochs, run.phase.terms)
        summary["loss"] += logged.get("loss", 0.0)
        if run.phase.name != MAIN:
            summary[f"{run.phase.name}_learning_rate"] = run.phase.learning_rate
        logged |= summary
    return logged
