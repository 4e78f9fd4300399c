"""The captured functions of collection: acting, the step of tensor environments, values and advantages."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo_lab import maths
from ppo_lab.capture.backend import Backend, Capturable
from ppo_lab.capture.graph import Graph
from ppo_lab.engines.captured.cache import GraphCache
from ppo_lab.engines.captured.latest_distribution import LatestDistribution
from ppo_lab.engines.interface import ActingSeries, ActOutput, DeviceStep, EngineContext
from ppo_lab.errors import NanOutputs
from ppo_lab.fields import Field, step_fields
from ppo_lab.hooks import methods_in
from ppo_lab.maths import GaeInputs
from ppo_lab.policy.building import is_maskable
from ppo_lab.utils.memory import upload
from ppo_lab.utils.trees import NEXT_STATES, Inputs, Tree, leaves, length, tree_map

# Up to this size, uploading a step's observations again with the whole rollout is cheaper than a launch to keep them.
_SMALL_OBSERVATION_BYTES = 4096


class CapturedFunction:
    """The base of the classes here. It captures their `_run` at the first `_replay`, when real inputs are in place."""

    graph: Graph | None = None
    checked_in = -1
    """The number of the latest rollout in which all that the graph has frozen was compared."""

    def __init__(self, cache: GraphCache, pool: str, capturable: Capturable) -> None:
        self._cache, self._pool, self.capturable = cache, pool, capturable

    def _replay(self) -> list[Tensor]:
        """A check comes before the replay, so a `Disagreement` leaves nothing to undo."""
        if (graph := self.graph) is None:
            graph = self.graph = self._cache.capture(self.capturable, self._pool)
        if graph.schedule.count_use():
            graph.check()
            graph.schedule.note_check()
        graph.replay()
        return graph.outputs


class CapturedActing(CapturedFunction):
    """Acts on NumPy observations with one launch and one wait. The copies to and from the device are in the graph."""

    def __init__(self, cache: GraphCache, like: Tree, context: EngineContext) -> None:
        self._with_values = with_values = context.values_with_acting
        self._latest = LatestDistribution(cache.networks.policy, context.is_watched)
        self._staged = tree_map(lambda leaf: _staged_like(cache.backend, torch.as_tensor(leaf)), like)
        self._inputs = tree_map(Tensor.numpy, self._staged)
        self.dtype = like.dtype if isinstance(like, np.ndarray) else None
        """That of its observations, if they are a single array."""
        device = cache.backend.device
        self._for_gpu = cache.backend.for_gpu
        self._on_device = tree_map(lambda x: torch.zeros_like(x, device=device) if self._for_gpu else x, self._staged)
        copies = [*leaves(self._staged), *leaves(self._on_device)]
        super().__init__(cache, "act", cache.capturable(self._run, samples=leaves(self._staged), read_only=copies))
        observations = Inputs.of(self._on_device).observations
        is_large = sum(leaf.nbytes for leaf in leaves(observations)) > _SMALL_OBSERVATION_BYTES
        uploaded = {"observations": observations} if is_large else {}
        policy, state_shape = cache.networks.policy, cache.networks.lstm_state_shape
        space = policy.action_space
        are_whole = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) or is_maskable(type(policy))
        actions = Field(space.shape or (), "int64" if are_whole else "float32", from_policy=True)
        fields = step_fields(space) | {"actions": actions}
        fields |= {NEXT_STATES: Field(state_shape, from_policy=True)} if state_shape else {}
        self._results = {
            name: cache.backend.staging((length(like), *field.shape), getattr(torch, field.dtype))
            for name, field in fields.items()
            if field.from_policy and (with_values or name != "values")
        }
        self._outputs = tree_map(Tensor.numpy, self._results) | uploaded
        self._kept = [name for name in ("actions", NEXT_STATES) if name in self._results]

    def __call__(self, observations: Tree) -> ActOutput:
        """This runs at every step, where each call of a Python function counts."""
        if self.dtype is None:
            tree_map(np.copyto, self._inputs, observations)
        else:
            self._inputs[...] = observations
        replayed = self._replay()
        if self._latest.is_read:
            self._latest.publish(replayed)
        if self._for_gpu:
            self._cache.backend.wait()
        outputs = self._outputs.copy()
        for name in self._kept:
            outputs[name] = outputs[name].copy()
        if math.isnan(sum(outputs["log_probs"].tolist())):
            self.require_numbers()
        return outputs

    def require_numbers(self) -> None:
        if (is_nan := np.isnan(self._outputs["log_probs"])).any():
            assert self.graph is not None
            self.graph.check()
            raise NanOutputs(int(is_nan.argmax()))

    def series(self, steps: int, draws_ahead: bool) -> ActingSeries | None:
        """See `Engine.acting_series`."""
        graph = self.graph
        if graph is None or graph.program is None or graph.schedule.is_pending or not self._inputs.flags.c_contiguous:
            return None
        from ppo_lab.engines.captured.series import CompiledActing

        outputs = {name: self._outputs[name] for name in self._results}
        return CompiledActing(graph, self._inputs, outputs, steps, draws_ahead, self.require_numbers)

    @torch.no_grad()
    def _run(self) -> list[Tensor]:
        if self._for_gpu:
            tree_map(lambda target, source: target.copy_(source, non_blocking=True), self._on_device, self._staged)
        for name, output in self._cache.networks.act(self._on_device, self._with_values).items():
            self._results[name].copy_(output, non_blocking=True)
        return self._latest.outputs()


class CapturedRolloutStep(CapturedFunction):
    """Acts on the device, and steps any tensor environments, with one launch and no wait."""

    def __init__(self, cache: GraphCache, device_step: DeviceStep, context: EngineContext) -> None:
        users = device_step.users_code
        capturable = cache.capturable(
            self._run,
            cache.networks.scope(*users, methods=methods_in("environment") if users else ()),
            generators=device_step.generators,
            samples=leaves(device_step.observations),
            settings=device_step.settings,
        )
        super().__init__(cache, "act", capturable)
        self._device_step, self._with_values = device_step, context.values_with_acting
        self._latest = LatestDistribution(cache.networks.policy, context.is_watched)

    def __call__(self) -> None:
        replayed = self._replay()
        if self._latest.is_read:
            self._latest.publish(replayed)

    def repeat(self, steps: int) -> Iterator[int]:
        """See `Engine.rollout_steps`."""
        if (graph := self.graph) is None or graph.schedule.is_pending:
            return
        if graph.program is not None:
            yield from self._replays.run(steps)
            return
        for _ in range(steps):
            graph.replay()
            yield 1

    @cached_property
    def _replays(self) -> Any:
        from ppo_lab.engines.captured.series import Replays

        assert self.graph is not None
        return Replays(self.graph)

    @torch.no_grad()
    def _run(self) -> list[Tensor]:
        self._device_step.advance(self._cache.networks.act(self._device_step.store_inputs(), self._with_values))
        return self._latest.outputs()


class CapturedValues(CapturedFunction):
    """The critic on a batch of fixed size. A smaller batch is padded with earlier inputs, whose values are dropped."""

    def __init__(self, cache: GraphCache, like: Tree, size: int) -> None:
        device = cache.backend.device
        self._inputs = tree_map(lambda leaf: leaf[:1].to(device).expand(size, *leaf.shape[1:]).clone(), like)
        inputs = leaves(self._inputs)
        super().__init__(cache, "values", cache.capturable(self._run, samples=inputs, read_only=inputs))

    def __call__(self, observations: Tree) -> Tensor:
        n = length(observations)
        tree_map(lambda to, new: to[:n].copy_(upload(new, to.device).view_as(to[:n])), self._inputs, observations)
        return self._replay()[0][:n].clone()

    @torch.no_grad()
    def _run(self) -> list[Tensor]:
        return [self._cache.networks.values(self._inputs)]


class CapturedAdvantages(CapturedFunction):
    """GAE over (max_steps, n_envs). A shorter rollout is padded with zeros, which add nothing to the sums."""

    def __init__(self, cache: GraphCache, max_steps: int, n_envs: int) -> None:
        super().__init__(cache, "advantages", Capturable(self._run))
        self._inputs = torch.zeros((4, max_steps, n_envs), dtype=torch.float32, device=cache.backend.device)
        self._discounts = self._inputs.new_zeros(2)

    def __call__(self, rollout: GaeInputs) -> Tensor:
        steps, device = len(rollout.rewards), self._inputs.device
        parts = (rollout.rewards, rollout.values, rollout.next_values, rollout.dones)
        self._inputs[:, :steps] = upload(torch.stack([part.float() for part in parts]), device)
        self._inputs[:, steps:].zero_()
        self._discounts.copy_(upload(torch.tensor([float(rollout.gamma), float(rollout.gae_lambda)]), device))
        return self._replay()[0][:steps].to(rollout.rewards.device, copy=True)

    def _run(self) -> list[Tensor]:
        rewards, values, next_values, dones = self._inputs
        return [maths.gae(rewards, values, next_values, dones != 0, *self._discounts)]


def _staged_like(backend: Backend, leaf: Tensor) -> Tensor:
    """A copy in host memory that a graph can read.

    Transposed images keep their strides, so that they are copied as one block and reach the CNN channels-last.
    """
    if leaf.ndim == 4 and not leaf.is_contiguous() and leaf.is_contiguous(memory_format=torch.channels_last):
        return backend.staging(tuple(leaf.permute(0, 2, 3, 1).shape), leaf.dtype).permute(0, 3, 1, 2).copy_(leaf)
    return backend.staging(tuple(leaf.shape), leaf.dtype).copy_(leaf)
