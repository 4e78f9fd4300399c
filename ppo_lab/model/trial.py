"""Running a variant's methods once, so that a mistake in one shows before a run's folder is made."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ppo_lab.core.errors import NeedsRealData, TrainingError, UsageError, describe, explained
from ppo_lab.core.ranks import Ranks
from ppo_lab.core.samples import Rollout
from ppo_lab.engines.eager import TorchStepper
from ppo_lab.model.wiring import Wiring
from ppo_lab.update.loop import after_epoch
from ppo_lab.update.optimizers import require_plain_step
from ppo_lab.update.statistics import Epoch


def passes_trial(model: Wiring) -> bool:
    """Whether an update on made-up data runs. If not, the data may be at fault. Leaves the model as it was."""
    require_plain_step("policy's", model.policy.optimizer)
    if model._on_sb3s_loop():
        return True
    recipe, team = model._recipe, model._engines()
    if team.networks.stock and not team.networks.opaque:  # a user's code may need real observations
        with explained("the networks"), recipe.untouched(team.networks), torch.no_grad():
            team.networks.values(team.networks.example(2))
    if recipe.is_plain_ppo:
        return True
    zeros = torch.zeros(2, model.n_envs, device=model.device)
    try:
        with recipe.untouched(team.networks), suppress(NeedsRealData):
            if recipe.replaces("advantages"):
                team.advantages(Rollout(zeros, zeros, zeros, zeros != 0, model.gamma, model.gae_lambda))
            for job in model._stand_in_jobs(team.networks):
                stepper = TorchStepper(job, team.networks, recipe, model.micro_batch_size)
                stats = stepper.gradient(stepper.order(job.samples.indices))
                after_epoch(job.phase, Epoch(stepper.names, [stats]), recipe, Ranks())
    except Exception:
        return False
    return True


def require_first_update(model: Wiring) -> None:
    """Train on one real rollout, and raise if that fails. The model is of no use afterwards."""
    model.tensorboard_log, model.verbose = None, 0
    model._announce(lambda line: None)
    with _blaming_variant(model):
        model.learn(1)


@contextmanager
def _blaming_variant(model: Wiring) -> Iterator[None]:
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        raise UsageError(f"The variant {model._recipe.name} is broken: {describe(error)}") from error
