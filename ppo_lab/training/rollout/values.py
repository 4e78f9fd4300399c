"""Completes a rollout's values. Batched values come from running the critic once over all of it, in large chunks."""

from collections.abc import Callable

import torch
from torch import Tensor

from ppo_lab.engines.selector import EngineSelector
from ppo_lab.training.rollout.buffer import Buffer
from ppo_lab.utils.trees import Tree, length, take, tree_map


def complete_values(buffer: Buffer, engines: EngineSelector, last_inputs: Tree) -> Tensor:
    """Give the buffer all values and bootstraps that it lacks. Returns the (n_envs,) values of `last_inputs`."""
    context = engines.context
    if buffer.lacks_values:
        buffer.set_values(in_chunks(engines.values, buffer.critic_inputs_between(0, buffer.pos), context.chunk_size))
    bootstrap(buffer, engines)
    buffer.details.last_inputs = last_inputs = tree_map(torch.as_tensor, last_inputs)
    # A critic that couples the samples of a batch must see the same batch as in SB3, and so no chunks.
    return in_chunks(engines.values, last_inputs, context.chunk_size if context.defers_values else buffer.n_envs)


def bootstrap(buffer: Buffer, engines: EngineSelector) -> None:
    """Value the final observations of the episodes that a time limit has cut since the last call."""
    if (cut := buffer.take_truncations()) is not None:
        one_by_one = not engines.context.defers_values and not buffer.holds_tensors  # as SB3 does
        size = 1 if one_by_one else engines.context.chunk_size
        buffer.add_bootstraps(cut, in_chunks(engines.values, cut.final_observations, size))


def in_chunks(network: Callable[[Tree], Tensor], observations: Tree, size: int) -> Tensor:
    if length(observations) <= size:
        return network(observations)
    starts = range(0, length(observations), size)
    return torch.cat([network(take(observations, slice(start, start + size))) for start in starts])
