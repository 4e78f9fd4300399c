"""Measurements from before an update that help to explain a run. None of them waits for the device."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.fields import FlatRollout
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.training.model import Model
from ppo_lab.utils.memory import upload
from ppo_lab.utils.trees import Inputs, leaves, tree_map

# Dormant units are counted at the last update and once in this many gradient steps, on up to this many samples.
_DORMANT_EVERY, _DORMANT_SAMPLES = 512, 256
_DORMANT_BELOW = 0.025
_FEW_INPUTS = 2**17
_ACTIVATIONS = (
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Hardswish),
    *(nn.ReLU6, nn.Tanh, nn.Sigmoid),
)


def diagnostics(model: Model, samples: FlatRollout, engines: EngineSelector, steps_taken: int) -> dict[str, Any]:
    """Each is a vector of one number, as an array or on the networks' device. `steps_taken` are gradient steps."""
    advantages, indices, networks = samples.fields["advantages"], samples.indices, engines.networks
    found: dict[str, Any] = {}
    if advantages.is_cpu:  # NumPy is several times quicker on so few numbers
        valid = advantages.numpy().take(indices)
        centred = valid - valid.sum() / len(valid)
        found["advantage_std"] = np.sqrt([(centred * centred).sum() / len(valid)])
    else:
        valid = advantages.index_select(0, upload(torch.as_tensor(indices), advantages.device))
        found["advantage_std"] = valid.std(correction=0)[None]
    steps = model.n_epochs * math.ceil(len(indices) / model.batch_size)
    counts_dormant = steps_taken % _DORMANT_EVERY < steps or model._current_progress_remaining <= 0
    # One more pass must change nothing. A capture has shown that for a user's code, and `eager` has not.
    if counts_dormant and not (networks.runs_users_code and engines.names["update"] == "eager"):
        chosen = upload(torch.as_tensor(indices[:: -(-len(indices) // _DORMANT_SAMPLES)]), advantages.device)
        inputs = samples.inputs(lambda name: tree_map(lambda leaf: leaf.index_select(0, chosen), samples.fields[name]))
        with engines.context.variant.owned.trial(networks) if networks.runs_users_code else nullcontext():
            flags = list(_dormant_units(networks, tree_map(lambda leaf: upload(leaf, networks.device), inputs)))
        found |= {"dormant_fraction": torch.cat(flags).float().mean()[None]} if flags else {}
    return found


def _dormant_units(networks: ActorCritic, inputs: Inputs) -> Iterator[Tensor]:
    """Booleans for the units behind each activation layer of the actor and the critic."""
    seen: list[tuple[nn.Module, Tensor]] = []
    with ExitStack() as hooks, networks.evaluating():
        # After work of their own, torch's threads would spin for milliseconds, on the cores that our kernels need.
        if sum(leaf.numel() for leaf in leaves(inputs)) <= _FEW_INPUTS:
            hooks.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        for module in networks.modules:
            if isinstance(module, _ACTIVATIONS):
                hooks.enter_context(module.register_forward_hook(lambda own, _, out: seen.append((own, out.float()))))
        networks.run_hidden_layers(inputs)
    return (_is_dormant(*each) for each in seen if each[1].ndim > 1)


def _is_dormant(layer: nn.Module, outputs: Tensor) -> Tensor:
    """A unit is dormant if its mean size is a tiny share of its layer's, or if it is saturated: its slope is tiny."""
    outputs = outputs.movedim(1 if outputs.ndim > 3 else -1, 0).flatten(1)  # a convolution's units are its channels
    sizes = outputs.abs().mean(1)
    is_silent = sizes <= _DORMANT_BELOW * sizes.mean()
    if not isinstance(layer, (nn.Tanh, nn.Sigmoid)):
        return is_silent
    centred = outputs if isinstance(layer, nn.Tanh) else 2 * outputs - 1
    return is_silent | (1 - centred.square().mean(1) <= _DORMANT_BELOW)
