"""From a finished rollout to its advantages and returns.

The equation of GAE is `maths.gae_by_steps`.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.training.rollout.buffer import Buffer, replaced_method
from ppo_lab.training.rollout.details import Bootstraps
from ppo_lab.training.rollout.source import require_unedited, rollout_of
from ppo_lab.training.rollout.values import in_chunks
from ppo_lab.utils.trees import Tree, tree_map
from ppo_lab.variant import results

# The update reads none of these fields. So an edit in `Variant.advantages` has its whole effect through the result.
_ONLY_FOR_ADVANTAGES = (
    *("rewards", "next_values", "dones", "terminated", "truncated", "bootstrap", "infos", "next_observations"),
    *("critic_latent", "next_critic_latent"),
)


def prepare_rollout(buffer: Buffer, engines: EngineSelector) -> None:
    """Run the variant's `prepare_rollout` on the environment's own rewards, and then add the bootstraps again."""
    networks = engines.networks
    own, cuts = _own_rewards(buffer, networks.device)
    rollout = rollout_of(buffer, networks, bootstrap=torch.zeros_like(own), advantages=None, returns=None)
    prepared = engines.context.variant.prepare_rollout(replace(rollout, rewards=own))
    require_unedited(buffer, "prepare_rollout")
    _write_rewards(buffer, prepared.rewards, cuts)
    buffer.details.extras = dict(prepared.extras)


def estimate_advantages(buffer: Buffer, engines: EngineSelector) -> None:
    """Set the buffer's advantages and returns: by the engine's GAE, unless the variant's hooks say otherwise."""
    variant, networks, details = engines.context.variant, engines.networks, buffer.details
    if replaced_method(buffer):  # by a callback, during this rollout
        assert details.last_values is not None
        return buffer.compute_returns_and_advantage(last_values=details.last_values, dones=details.last_dones)
    if variant.replaces("advantages") or variant.replaces("adjust_advantages"):
        details.estimate_advantages = partial(estimate_advantages, buffer, engines)
    if variant.replaces("advantages"):
        rollout = rollout_of(buffer, networks, advantages=None, returns=None)
        advantages, returns = variant.advantages(rollout)
        require_unedited(buffer, "advantages", _ONLY_FOR_ADVANTAGES)
    else:
        inputs = buffer.gae_inputs()
        advantages = engines.advantages(inputs)
        returns = advantages + inputs.values
    if variant.replaces("adjust_advantages"):
        known = {"advantages": advantages, "returns": returns}
        copies = {name: each.to(networks.device, copy=True) for name, each in known.items()}
        rollout, given = rollout_of(buffer, networks, **copies), copies["advantages"]
        advantages = variant.adjust_advantages(rollout, advantages.to(networks.device))
        require_unedited(buffer, "adjust_advantages", ["advantages"] if advantages.is_set_to(given) else [])
        buffer.details.extras = dict(results.extras(rollout.extras, rollout.values, "adjust_advantages"))
    buffer.set_advantages(advantages, returns)


def refresh_advantages(buffer: Buffer, engines: EngineSelector) -> None:
    """Compute the values, the bootstraps, the advantages and the returns again, with the critic as it is now."""
    networks, details = engines.networks, buffer.details

    def values(observations: Tree) -> Tensor:
        def of_chunk(chunk: Tree) -> Tensor:
            return networks.values(tree_map(lambda leaf: leaf.to(networks.device), chunk))

        return in_chunks(of_chunk, observations, engines.context.chunk_size)

    for reader in details.readers:
        reader.copy_results()
    with networks.evaluating():
        own, cuts = _own_rewards(buffer, networks.device)
        if cuts is not None:
            _write_rewards(buffer, own, cuts._replace(added=cuts.gamma * values(cuts.final_observations)))
        buffer.overwrite("values", values(buffer.critic_inputs_between(0, buffer.buffer_size)).view_as(own))
        details.last_values = values(tree_map(torch.as_tensor, details.last_inputs))
        estimate_advantages(buffer, engines)


def _own_rewards(buffer: Buffer, device: torch.device) -> tuple[Tensor, Bootstraps | None]:
    """The rewards without the bootstraps. A subtraction would round, so it serves only where a callback edited one."""
    rewards = torch.as_tensor(buffer.rewards).to(device, torch.float32, copy=True)
    if (cuts := buffer.details.joined_bootstraps(device)) is not None:
        now = rewards[cuts.steps, cuts.envs]
        rewards[cuts.steps, cuts.envs] = torch.where(now == cuts.own + cuts.added, cuts.own, now - cuts.added)
    return rewards, cuts


def _write_rewards(buffer: Buffer, own: Tensor, cuts: Bootstraps | None) -> None:
    if cuts is not None:
        buffer.details.bootstraps = [cuts._replace(own=own[cuts.steps, cuts.envs])]
        own = own.index_put((cuts.steps, cuts.envs), cuts.added, accumulate=True)
    buffer.overwrite("rewards", own)
