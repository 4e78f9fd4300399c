"""Tests whether a user's critic gives the same values later, and in other batches, as batched values require."""

import torch
from torch import Tensor

from ppo_lab.errors import NeedsRealData, UsageError, describe
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.utils.trees import take


def why_values_cannot_be_deferred(networks: ActorCritic) -> str | None:
    """Try the critic on a few observations. Returns why its values must be computed while acting, or None.

    Raises `NeedsRealData` if the critic fails on made-up observations.
    """
    if networks.only_builtin_layers:
        return None
    observations = networks.example_inputs(4)
    with networks.trial(), torch.no_grad():
        networks.policy.set_training_mode(False)
        try:
            with networks.trial() as first_call:
                values = networks.values(take(observations, [0, 1, 2]))[:2]
                had_effects = first_call.had_effects()
            if had_effects:
                return "the critic draws random numbers or changes its own state"
            beside_another = networks.values(take(observations, [0, 1, 3]))[:2]
            alone = networks.values(take(observations, [0, 1]))
            if not torch.cat([values, beside_another, alone]).isfinite().all():
                raise FloatingPointError("its values are not finite")
        except UsageError:
            raise
        except Exception as error:
            if networks.observed is None:
                raise NeedsRealData from error
            return f"a trial of the critic on a few observations failed with {describe(error)}"
    # Batches of one size run the same kernels, so they agree closely. For another size a GPU may pick another
    # kernel, and by default some of its convolutions round to TF32, which keeps three digits.
    close, tf32, bf16 = (1e-3, 1e-5), (1e-2, 2e-3), (5e-2, 1e-2)
    same_size = bf16 if networks.bf16 else close
    other_size = tf32 if networks.device.type == "cuda" and not networks.bf16 else same_size
    if not (_agree(values, beside_another, *same_size) and _agree(values, alone, *other_size)):
        return "the critic's value for one observation depends on the others in its batch"
    return None


def _agree(values: Tensor, others: Tensor, relative: float, absolute: float) -> bool:
    return torch.allclose(values, others, rtol=0, atol=relative * values.abs().max().item() + absolute)
