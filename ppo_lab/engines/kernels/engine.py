"""The `cpu_kernels` engine, which runs SB3's own MLPs with hand-written Numba kernels and BLAS."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ppo_lab.engines.kernels import blas, losses
from ppo_lab.engines.kernels.acting import Actor
from ppo_lab.engines.kernels.layout import encoder_for, read_layers
from ppo_lab.engines.kernels.mlp import BLOCK_SAMPLES, ActionHead, MlpBuffers, MlpRunner
from ppo_lab.engines.kernels.threads import ThreadPool
from ppo_lab.engines.kernels.update_step import KernelUpdateStep, PolicyParts
from ppo_lab.engines.optimizer_state import require_cleared_gradients
from ppo_lab.errors import UnsupportedError, on_made_up_data
from ppo_lab.fields import step_fields
from ppo_lab.interfaces import ActOutput, Engine, EngineContext, PhaseInputs
from ppo_lab.maths import GaeInputs
from ppo_lab.utils.trees import Tree, tree_map

if TYPE_CHECKING:
    from ppo_lab.rollout.device_step import DeviceRolloutStep


class KernelEngine(Engine):
    """Works in place on torch's parameters and optimizer state, so the policy itself is always up to date."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        blas.require_32_bit_sizes()
        policy, self._threads = self.networks.policy, ThreadPool()
        self._layers = read_layers(self.networks)
        mlps = [MlpBuffers(layers) for layers in self._layers]
        self._actor_mlp, self._critic = mlps[0], MlpRunner(self._threads, mlps[1])
        self._actor: Actor | None = None
        self._encode = encoder_for(policy.observation_space, policy.normalize_images)
        self._head = ActionHead(policy, len(self._layers[0][-1].linear.weight))
        self._mirrors = [self._head.weights, *(mlp.weights for mlp in mlps)]

        self._update_steps: dict[str, tuple[object, KernelUpdateStep]] = {}

    def check(self, stage: str, trial_inputs: Sequence[PhaseInputs]) -> None:

        wanted = {name for name, field in step_fields(self.networks.policy.action_space).items() if field.from_policy}
        if stage == "act" and (others := wanted - {"actions", "log_probs", "values"}):
            raise UnsupportedError(f"the CPU kernels do not compute {', '.join(sorted(others))}")
        for inputs in trial_inputs if stage == "update" else ():
            self._try_extra_loss(self.update_step(inputs), inputs)

    def start_rollout(self) -> None:
        for mirror in self._mirrors:
            mirror.follow_moves()

    def running(self) -> AbstractContextManager[None]:
        return blas.SINGLE_THREADED

    def act(self, observations: Tree) -> ActOutput:
        features = self._encode(observations)
        if self._actor is None or self._actor.n != len(features):
            space = self.networks.policy.action_space
            self._actor = Actor(self._actor_mlp, self._head, space, self._threads, len(features))
        fields = self._actor(features)
        if self.context.values_with_acting:
            fields["values"] = self._critic.forward(features).flatten()
        return fields

    def rollout_step(self, device_step: DeviceRolloutStep) -> None:
        fields = self.act(tree_map(Tensor.numpy, device_step.observations))
        device_step.advance({name: torch.from_numpy(array) for name, array in fields.items()})

    def values(self, observations: Tree) -> Tensor:
        features = self._encode(tree_map(Tensor.numpy, observations))
        values = np.empty(len(features), np.float32)
        for start in range(0, len(features), BLOCK_SAMPLES):
            block = slice(start, start + BLOCK_SAMPLES)
            values[block] = self._critic.forward(features[block])[:, 0]
        return torch.from_numpy(values)

    def advantages(self, rollout: GaeInputs) -> Tensor:
        return losses.advantages_of(rollout)

    def update_step(self, inputs: PhaseInputs) -> KernelUpdateStep:
        require_cleared_gradients(inputs)
        phase = inputs.phase
        trained = [id(p) for p in phase.parameters if p.requires_grad]
        size = inputs.samples.minibatches(phase.batch_size)[0]
        key = (phase.terms, phase.loss is None, size, trained, list(map(id, phase.clip_apart)))
        known, step = self._update_steps.get(phase.name, (None, None))
        if step is None or known != key:
            parts = PolicyParts(*self._layers, self._head, self._encode, self._threads)
            step = KernelUpdateStep(inputs, parts, self.networks, self.context.variant, self.context.micro_batch_size)
            self._update_steps[phase.name] = key, step
        step.start(inputs)
        return step

    def _try_extra_loss(self, step: KernelUpdateStep, inputs: PhaseInputs) -> None:
        """Run a variant's extra loss once, and refuse it if it needs more than the networks' outputs."""
        variant = self.context.variant
        if "extra" in variant.custom_terms_of(inputs.phase):
            with on_made_up_data(), variant.owned.undone_afterwards(self.networks):
                step.gradient(inputs.samples.indices)
            if step.reached_networks:
                raise UnsupportedError(f"the extra loss of {variant.name} needs the networks themselves")
