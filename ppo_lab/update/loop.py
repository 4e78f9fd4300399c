"""The minibatch loop, the same for every engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from ppo_lab.core.engine import KL, STATS, Job, Stepper, Team
from ppo_lab.core.errors import UsageError
from ppo_lab.core.phase import Phase
from ppo_lab.core.ranks import Ranks, ranks
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.samples import Samples
from ppo_lab.update.statistics import Epoch, read, summarize


@dataclass
class PhaseRun:
    phase: Phase
    epochs: list[Epoch] = field(default_factory=list)
    stopped_at_kl: float | None = None

    @property
    def is_over(self) -> bool:
        return len(self.epochs) >= self.phase.n_epochs or self.stopped_at_kl is not None

    @property
    def gradient_steps(self) -> int:
        return sum(len(epoch.rows) for epoch in self.epochs) - (self.stopped_at_kl is not None)


def run_phase(
    phase: Phase, samples: Callable[[], Samples], job_for: Callable[[Phase, Samples], Job], team: Team, recipe: Recipe
) -> PhaseRun:
    run = PhaseRun(phase)
    group, hooked = ranks(), recipe.replaces("after_epoch")
    while not run.is_over:
        job = job_for(run.phase, samples())
        stepper = team.stepper(job)
        try:
            run_epoch(run, job.samples, stepper, group)
            # The job serves on, unless the samples were edited or `after_epoch` may change anything.
            while not (run.is_over or hooked) and samples() is job.samples:
                run_epoch(run, job.samples, stepper, group)
        finally:
            stepper.finish()
        if hooked:
            run.phase = after_epoch(run.phase, run.epochs[-1], recipe, group)
    return run


def run_epoch(run: PhaseRun, samples: Samples, stepper: Stepper, group: Ranks) -> None:
    """One pass over the samples, which is added to `run`. It ends early at `target_kl`."""
    target_kl = run.phase.target_kl
    size, total = samples.minibatches(run.phase.batch_size)
    order = stepper.order(samples.shuffled(total))
    epoch = Epoch(stepper.names)
    for start in range(0, total, size):
        stats = stepper.gradient(order[start : start + size])
        if group.size > 1:  # the KL travels with the gradient, so that all ranks stop together
            group.average([*stepper.grads(), torch.as_tensor(stats)[: len(STATS)]])
        epoch.rows.append(stats)
        if target_kl is not None and (kl := np.float32(float(stats[KL]))) > 1.5 * target_kl:
            run.stopped_at_kl = float(kl)
            break
        stepper.apply()
    run.epochs.append(epoch)


def after_epoch(phase: Phase, epoch: Epoch, recipe: Recipe, group: Ranks) -> Phase:
    read([epoch])
    stats = summarize([epoch], phase.terms)
    if group.size > 1:
        summaries = group.gather(stats)
        names = dict.fromkeys(name for summary in summaries for name in summary)
        stats = {name: float(np.mean([summary[name] for summary in summaries if name in summary])) for name in names}
    changed = recipe.decider("after_epoch").after_epoch(phase, stats)
    recipe.pin_state()
    if changed is not None and not isinstance(changed, Phase):
        raise UsageError(f"after_epoch of the variant {recipe.name} must return a Phase or None, not {changed!r}.")
    return changed or phase
