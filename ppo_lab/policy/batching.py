"""The rule for batched values: a critic may run later, in any batch, only if it is built from layers known to allow it.

Such a layer treats each sample by itself in evaluation mode, and reads nothing but its input and its weights. No trial
could prove that of other code.
"""

import torch
from torch import Tensor, nn

from ppo_lab.errors import UsageError
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.users_code import is_library_class
from ppo_lab.utils.snapshots import same_numbers

# The modules that define such layers. `_treats_samples_apart` has their exceptions.
_KNOWN = (
    *(f"torch.nn.modules.{name}" for name in ("activation", "batchnorm", "container", "conv", "dropout", "flatten")),
    *(f"torch.nn.modules.{name}" for name in ("linear", "normalization", "padding", "pooling", "rnn")),
    *("stable_baselines3.common.torch_layers", "ppo_lab.policy.critic_only", "ppo_lab.policy.small_images"),
)
_PASS_THEIR_INPUT_ON = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout)


def can_batch_values(networks: ActorCritic) -> bool:
    """The actor must not run the user's code either, since that could change the critic during the rollout.

    A variant's heads are not looked at here.
    """
    if networks.custom_reason or not all(
        map(is_library_class, map(type, (*networks.modules, *networks.heads.modules)))
    ):
        return False
    layers = list(networks.critic().modules())
    first = next((x for x in layers if not x._modules and not isinstance(x, _PASS_THEIR_INPUT_ON)), None)
    return all(map(_treats_samples_apart, layers)) and not getattr(first, "inplace", False)


def _treats_samples_apart(layer: nn.Module) -> bool:
    if type(layer).__module__ not in _KNOWN or isinstance(layer, (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)):
        return False
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return layer.running_mean is not None
    axis = getattr(layer, "dim", getattr(layer, "start_dim", 1))  # of a softmax, say
    return isinstance(axis, int) and (axis > 0 or axis == -1)


class UnchangedCritic:
    """Finds a change during a rollout by code that no search has seen, such as another thread's."""

    def __init__(self, networks: ActorCritic) -> None:
        critic = networks.critic()
        self._tables = [module._modules for module in networks.modules]
        self._views = [
            torch.empty(0, device=networks.device),
            *map(_flat_view, (*critic.parameters(), *critic.buffers())),
        ]
        self.start_rollout()

    def start_rollout(self) -> None:
        self._layers, self._weights = list(map(dict, self._tables)), torch.cat(self._views)

    def end_rollout(self) -> None:
        if self._layers != self._tables or not same_numbers(self._weights, torch.cat(self._views)):
            raise UsageError(
                "Code that is not a callback has changed the policy during a rollout, so its values cannot be computed "
                'afterwards. Change it in a callback, or pass batch_values=False and engine="eager".'
            )


def _flat_view(tensor: Tensor) -> Tensor:
    """Its entries in the order of memory, whatever its layout."""
    return tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)
