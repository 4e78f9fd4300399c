"""The `cpu_kernels` engine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ppo_lab.core.engine import Acted, Job
from ppo_lab.core.errors import Unsuited, on_made_up_data
from ppo_lab.core.networks import Networks
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.samples import Rollout
from ppo_lab.core.simulator import Rig
from ppo_lab.core.trees import Tree, tree_map
from ppo_lab.engines.kernels import blas, heads, losses
from ppo_lab.engines.kernels.crew import Crew
from ppo_lab.engines.kernels.layout import encoder_for, read_layers
from ppo_lab.engines.kernels.memory import Mirror
from ppo_lab.engines.kernels.stack import BLOCK_ROWS, Head, Passes, Stack
from ppo_lab.engines.kernels.stepper import KernelStepper, Mlp
from ppo_lab.engines.optimizer_state import require_cleared_gradients


class KernelEngine:
    name = "cpu_kernels"

    def __init__(self, networks: Networks, recipe: Recipe, micro_batch_size: int | None) -> None:
        self._networks = networks
        self._recipe = recipe
        self._micro_batch_size = micro_batch_size
        self._crew = Crew()
        self._steppers: dict[str, tuple[object, KernelStepper]] = {}
        self._noise_rows = 0
        self._acting_weights: list[Mirror] = []
        self._action_shape = (-1, *(networks.policy.action_space.shape or ()))

    def check(self, stage: str, jobs: Sequence[Job]) -> None:
        if not blas.takes_32_bit_sizes():
            raise Unsuited("this SciPy's BLAS takes 64-bit integers, and the CPU kernels pass 32-bit ones")
        if stage in ("act", "values"):
            stacks = [Stack(layers) for layers in read_layers(self._networks)]
            self._actor, self._critic = (Passes(self._crew, stack) for stack in stacks)
            self._acting_weights += [stack.weights for stack in stacks]
            policy = self._networks.policy
            self._encode = encoder_for(policy.observation_space, policy.normalize_images)
        if stage == "act":
            self._head = self._mlp.head
            self._acting_weights.append(self._head.weights)
        if stage == "update":
            for job in jobs:
                self._try(self.stepper(job), job)

    def check_rig(self, rig: Rig, with_values: bool) -> None:
        """Environments step in torch, whatever they do."""

    def start_rollout(self) -> None:
        for weights in self._acting_weights:
            weights.follow_moves()

    def act(self, observations: Tree, with_values: bool) -> Acted:
        head, features = self._head, self._encode(observations)
        n = len(features)
        if n != self._noise_rows:
            self._noise_rows, (self._noise, self._draws) = n, head.noise(n)
        for draw in self._draws:
            draw()
        actions, log_probs = np.empty((n, head.dimensions), np.float32), np.empty(n, np.float32)
        outputs = self._actor.forward(features)
        heads.sample(head.kind, head.bounds, outputs, head.log_std_array(), self._noise, actions, log_probs)
        taken = actions.astype(np.int64) if head.kind == heads.CATEGORICAL else actions
        values = self._critic.forward(features).flatten() if with_values else None
        return Acted(taken.reshape(self._action_shape), log_probs, values)

    def roll(self, rig: Rig, with_values: bool) -> None:
        actions, log_probs, values, _ = self.act(tree_map(Tensor.numpy, rig.observations), with_values)
        rig.advance(
            torch.from_numpy(actions), torch.from_numpy(log_probs), None if values is None else torch.from_numpy(values)
        )

    def values(self, observations: Tree) -> Tensor:
        features = self._encode(tree_map(Tensor.numpy, observations))
        values = np.empty(len(features), np.float32)
        for start in range(0, len(features), BLOCK_ROWS):
            values[start : start + BLOCK_ROWS] = self._critic.forward(features[start : start + BLOCK_ROWS])[:, 0]
        return torch.from_numpy(values)

    def advantages(self, rollout: Rollout) -> Tensor:
        floats = (part.float().contiguous().numpy() for part in (rollout.rewards, rollout.values, rollout.next_values))
        dones = rollout.dones.contiguous().numpy()
        return torch.from_numpy(losses.gae(*floats, dones, float(rollout.gamma), float(rollout.gae_lambda)))

    def stepper(self, job: Job) -> KernelStepper:
        mlp = self._mlp
        require_cleared_gradients(job)
        phase = job.phase
        shape = (
            phase.terms,
            job.samples.minibatches(phase.batch_size)[0],
            [id(p) for p in phase.parameters if p.requires_grad],
            list(map(id, phase.clip_apart)),
        )
        known, stepper = self._steppers.get(phase.name, (None, None))
        if stepper is None or known != shape:
            stepper = KernelStepper(job, mlp, self._networks, self._recipe, self._micro_batch_size)
            self._steppers[phase.name] = shape, stepper
        stepper.start(job)
        return stepper

    @cached_property
    def _mlp(self) -> Mlp:
        actor, critic = read_layers(self._networks)
        policy = self._networks.policy
        head = Head(policy, len(actor[-1].linear.weight))
        return Mlp(actor, critic, head, encoder_for(policy.observation_space, policy.normalize_images), self._crew)

    def _try(self, stepper: KernelStepper, job: Job) -> None:
        """Run an extra loss once, to see whether the per-sample head is all that it needs."""
        if "extra" not in job.phase.terms & self._recipe.custom_terms:
            return
        with on_made_up_data(), self._recipe.untouched(self._networks):
            stepper.gradient(job.samples.indices)
        if stepper.reached_networks:
            raise Unsuited(f"the extra loss of {self._recipe.name} needs the networks themselves")
