"""The engines that replay graphs: `cuda_graph`, and `rehearsal`, which runs the same code on a CPU for tests."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ppo_lab import maths
from ppo_lab.engines.graphs.audit import audit
from ppo_lab.engines.graphs.backend import Backend
from ppo_lab.engines.graphs.cache import GraphCache
from ppo_lab.engines.graphs.cuda import Cuda
from ppo_lab.engines.graphs.graph import Graph
from ppo_lab.engines.graphs.inference import CapturedActing, CapturedAdvantages, CapturedRolloutStep, CapturedValues
from ppo_lab.engines.graphs.rehearsal import Rehearsal
from ppo_lab.engines.graphs.update_step import GraphUpdateStep
from ppo_lab.errors import UnsupportedError, on_made_up_data
from ppo_lab.interfaces import ActOutput, Engine, EngineContext, PhaseInputs
from ppo_lab.maths import GaeInputs
from ppo_lab.policy.inspection import has_gradient_hook
from ppo_lab.utils.trees import Tree, leaves, length, tree_map

if TYPE_CHECKING:
    from ppo_lab.rollout.device_step import DeviceRolloutStep

# Under "auto", the update moves to the next engine once it has been captured again more often than this.
MAX_RECAPTURES = 2
# With more samples than this, GAE's launches no longer matter, and its graph would keep 50 bytes for each sample.
_MAX_CAPTURED_ADVANTAGES = 2**19
_TRACED_EACH_TIME = (
    "Your code can read %s, in which a change cannot be seen. So it is traced again before each stage, which is slow."
)
log = logging.getLogger("ppo_lab")


class GraphEngine(Engine):
    """Captures each function on real inputs when it is first needed, and keeps the graphs in a `GraphCache`."""

    needs_device_storage = True

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        if self.networks.hook_reason:
            raise UnsupportedError(self.networks.hook_reason)
        if self.networks.lstm_state_shape and self.networks.custom_reason:
            raise UnsupportedError(f"{self.networks.custom_reason}, so it needs padded sequences of changing shapes")
        self._cache = GraphCache(self.networks, self._make_backend(self.networks.device))
        self._verified: set[object] = set()
        self._recaptures: Counter[str] = Counter()
        self._warned_of_tracing = False

    def check(self, stage: str, trial_inputs: Sequence[PhaseInputs]) -> None:
        context, networks, cache = self.context, self.networks, self._cache
        if stage == "update" and context.rollout_bytes > cache.backend.free_bytes() / 2:
            raise UnsupportedError(f"a rollout of {context.rollout_bytes / 2**30:.3g} GiB is too large for the device")
        if stage == "update" and any(map(has_gradient_hook, context.variant.owned.parameters())):
            raise UnsupportedError("a parameter of the variant has a gradient hook")
        if stage == "update" and networks.lstm_state_shape and context.micro_batch_size:
            raise UnsupportedError("micro-batches of whole sequences differ in size")
        with on_made_up_data(), context.variant.owned.undone_afterwards(networks):
            networks.policy.set_training_mode(stage == "update")
            example = networks.example_inputs(context.n_envs)
            if stage == "update":
                for inputs in trial_inputs:
                    GraphUpdateStep(inputs, cache, context.variant, context.micro_batch_size).audit()
            elif stage == "values":
                audit(CapturedValues(cache, example, context.n_envs).capturable, cache.backend)
            else:
                cache.follow_noise()
                acting = CapturedActing(cache, tree_map(Tensor.cpu, example), context.values_with_acting)
                audit(acting.capturable, cache.backend)

    def check_rollout_step(self, device_step: DeviceRolloutStep) -> None:
        cache = self._cache
        if not any(isinstance(item, CapturedRolloutStep) for item in cache.items.values()):
            with self.context.variant.owned.undone_afterwards(self.networks):
                self.networks.policy.set_training_mode(False)
                step = CapturedRolloutStep(cache, device_step, self.context.values_with_acting)
                audit(step.capturable, cache.backend)

    def start_rollout(self) -> None:
        self._cache.evict_if_full()
        self._verified = set()

    def act(self, observations: Tree) -> ActOutput:
        cache, with_values = self._cache, self.context.values_with_acting
        cache.follow_noise()
        key = ("act", cache.modes(), *[leaf.dtype for leaf in leaves(observations)])
        self._verify(key)
        return cache.get(key, lambda: CapturedActing(cache, observations, with_values))(observations)

    def rollout_step(self, device_step: DeviceRolloutStep) -> None:
        cache, with_values = self._cache, self.context.values_with_acting
        cache.follow_noise()
        key = ("rollout_step", device_step, cache.modes(), device_step.env.cache_key())
        self._verify(key, device_step.env.runs_users_code)
        cache.get(key, lambda: CapturedRolloutStep(cache, device_step, with_values))()

    def values(self, observations: Tree) -> Tensor:
        """The batch is padded to one of two sizes, n_envs or a whole chunk, so that two graphs are enough."""
        context, cache, n = self.context, self._cache, length(observations)
        chunk = min(context.chunk_size, context.max_steps * context.n_envs)
        small = min(context.n_envs, chunk)
        size = max(n, small if n <= small else chunk) if context.defers_values else n
        key = ("values", size, cache.modes(), *[leaf.dtype for leaf in leaves(observations)])
        self._verify(key)
        return cache.get(key, lambda: CapturedValues(cache, observations, size))(observations)

    def advantages(self, rollout: GaeInputs) -> Tensor:
        steps, n_envs = max(len(rollout.rewards), self.context.max_steps), rollout.rewards.shape[1]
        if rollout.rewards.is_cuda and steps * n_envs > _MAX_CAPTURED_ADVANTAGES:
            return maths.gae(*rollout)
        return self._cache.get(("advantages", steps), lambda: CapturedAdvantages(self._cache, steps, n_envs))(rollout)

    def update_step(self, inputs: PhaseInputs) -> GraphUpdateStep:
        context, cache, phase = self.context, self._cache, inputs.phase
        trained = tuple(map(id, phase.parameters))
        absent = (inputs.coefficients.clip_range_vf is None, phase.loss is None, phase.data is None)
        key = ("update", phase.name, phase.terms, trained, absent, cache.modes())
        known = cache.items.get(key)
        if known is not None and not known.follow(inputs):
            cache.clear()
        elif known is not None and (place := self._stale_line(known.graph_with_users_code())) is not None:
            self._recapture(place, MAX_RECAPTURES, "Keep it in the variant's state or in a buffer to spare that.")
        step = cache.get(key, lambda: GraphUpdateStep(inputs, cache, context.variant, context.micro_batch_size))
        step.start(inputs)
        return step

    def _make_backend(self, device: torch.device) -> Backend:
        return Cuda(device) if device.type == "cuda" else Rehearsal(device)

    def _verify(self, key: object, users_env: bool = False) -> None:
        """Once per rollout, check that the Python values that the user's code reads are still the captured ones."""
        if not (self.networks.runs_users_code or users_env) or key in self._verified:
            return
        self._verified.add(key)
        item = self._cache.items.get(key)
        if item is not None and (place := self._stale_line(item.graph)) is not None:
            # The value may change in mid-rollout, where we would not notice. So "auto" gives up at the first change.
            self._recapture(place, 0, "A change in mid-rollout takes effect at once only if the value is in a buffer.")

    def _stale_line(self, graph: Graph | None) -> str | None:
        if graph is None:
            return None
        if graph.incomparable and not self._warned_of_tracing:
            self._warned_of_tracing = True
            log.warning(_TRACED_EACH_TIME, graph.incomparable)
        return graph.stale_line()

    def _recapture(self, place: str, allowed: int, advice: str) -> None:
        """Drop all graphs, so that they are captured again. Under "auto", refuse the stage after `allowed` times."""
        self._cache.clear()
        self._recaptures[advice] += 1
        if self.context.automatic and self._recaptures[advice] > allowed:
            raise UnsupportedError(f"a Python value that changes during training, read at {place}")
        if self._recaptures[advice] == 1:
            log.warning("A Python value read at %s has changed, so the graphs are captured again. %s", place, advice)
