"""Tests whether a user's critic gives the same values later, and in other batches, as batched values require."""

from typing import Any

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_lab.errors import NeedsRealData, UsageError, describe
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.policy.inspection import are_builtin
from ppo_lab.utils.snapshots import Snapshot
from ppo_lab.utils.trees import take

_WITHOUT_SETTINGS = (
    *(nn.Linear, nn.Conv2d, nn.LSTM, nn.Tanh, nn.ReLU, nn.Flatten),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict),
)


def depends_on_weights_alone(networks: ActorCritic) -> bool:
    """Whether the critic has no mode, setting or code through which a callback could change its values."""
    if "state_value" in networks.heads.owners:
        return False
    others = [module for module in networks.critic().modules() if type(module) not in _WITHOUT_SETTINGS]
    return are_builtin(others) and all(isinstance(module, BaseFeaturesExtractor) for module in others)


def why_values_cannot_be_deferred(networks: ActorCritic) -> str | None:
    """Try the critic on a few observations. Returns why its values must be computed while acting, or None.

    Raises `NeedsRealData` if the critic fails on made-up observations.
    """
    if networks.only_builtin_layers:
        return None
    observations = networks.example_inputs(4)
    with Snapshot(networks.code_owners, networks.device, networks.heads.state()), torch.no_grad():
        networks.policy.set_training_mode(False)
        before, draws = Snapshot(networks.code_owners, networks.device, networks.heads.state()), _RandomOperators()
        try:
            with draws:
                values = networks.values(take(observations, [0, 1, 2]))[:2]
            if before.changed(torch_draws=draws.seen):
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


class _RandomOperators(TorchDispatchMode):
    """Notes whether this thread runs a random operator. A generator's state would also show other threads' draws."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **kwargs or {})
