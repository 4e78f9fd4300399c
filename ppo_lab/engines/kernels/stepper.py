"""A minibatch step in which the kernels do the networks.

PPO's own loss terms are compiled. A variant's terms go through autograd, on the per-sample outputs alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor
from torch.distributions import Distribution

from ppo_lab.core.batch import Batch
from ppo_lab.core.engine import LOSS, STAT_OF_TERM, STATS, Job
from ppo_lab.core.networks import Networks
from ppo_lab.core.phase import ACTOR_TERMS
from ppo_lab.core.recipe import Recipe, weighted_sum
from ppo_lab.core.trees import Tree, tree_map
from ppo_lab.engines.eager import Knobs, logged_by_index
from ppo_lab.engines.kernels import adam, heads, losses
from ppo_lab.engines.kernels.crew import BACKWARD, FORWARD, Crew
from ppo_lab.engines.kernels.layout import Encoder, Layer
from ppo_lab.engines.kernels.stack import BLOCK_ROWS, Head, Passes, Stack, lanes_for


@dataclass(frozen=True)
class Mlp:
    actor: list[Layer]
    critic: list[Layer]
    head: Head
    encode: Encoder
    crew: Crew


class KernelStepper:
    def __init__(self, job: Job, mlp: Mlp, networks: Networks, recipe: Recipe, micro_batch_size: int | None) -> None:
        self.names = list(STATS)
        self.reached_networks = False
        self.mlp = mlp
        self.networks = networks
        self._recipe = recipe
        self._custom = job.phase.terms & recipe.custom_terms
        self._compiled = job.phase.terms - recipe.custom_terms
        self._has_actor_terms = bool(job.phase.terms & ACTOR_TERMS)
        # A variant's loss may couple its samples, so it sees the minibatch whole.
        self._block = min(micro_batch_size or math.inf, math.inf if self._custom else BLOCK_ROWS)
        together, apart = ([p for p in group if p.requires_grad] for group in job.phase.clip_groups())
        self._trained = together + apart
        # Each lane adds to a gradient of its own, and each parameter's starts on a cache line.
        starts = [0, *accumulate(-(-parameter.numel() // 16) * 16 for parameter in self._trained)]
        self.lanes = lanes_for(int(min(self._block, job.samples.minibatches(job.phase.batch_size)[0])))
        flat = torch.zeros((self.lanes, starts[-1]), dtype=torch.float32)
        self._flat, self._summed = flat.numpy(), flat[0]
        self._clipped = [part for part in np.split(self._flat[0], [starts[len(together)]]) if len(part)]
        pairs = zip(self._trained, starts, strict=False)
        self._grads = {p: flat.as_strided(p.shape, p.stride(), start) for p, start in pairs}
        self._grad_arrays = {parameter: grad.numpy() for parameter, grad in self._grads.items()}
        self.actor, self.critic = (
            Stack(layers, self._grads, lane_bytes=4 * starts[-1]) for layers in (mlp.actor, mlp.critic)
        )
        groups = ((self.actor,), (self.critic,), (self.actor, self.critic))
        self.passes: dict[tuple[Stack, ...], Passes] = {group: Passes(mlp.crew, *group) for group in groups}
        wanted = (self._has_actor_terms, "value" in job.phase.terms)
        self.needed = tuple(stack for stack, needed in zip(groups[2], wanted, strict=True) if needed)
        self._d_log_std = self._grads.get(mlp.head.log_std, torch.zeros_like(mlp.head.log_std)).numpy()
        self._knobs = Knobs(networks.device)
        self._weights = [part.weights for part in (self.actor, self.critic, mlp.head)]
        # Looking for tensors that have moved costs a sixth of a small step. While only kernels use the weights, these
        # optimizers step their arrays alone, and `finish` looks once.
        self._on_arrays: list[adam.CompiledAdam] = []

    def start(self, job: Job) -> None:
        """Take up a job of the shape that this stepper was made for."""
        self._job = job
        self.observations = tree_map(Tensor.numpy, job.samples.observations)
        self.actions = job.samples.actions.numpy()
        self._stored = [getattr(job.samples, name).numpy() for name in losses.STORED]
        self._bound_to: set[Any] | None = None
        if self._custom:
            self._coefficients = self._knobs.set(job)

    def order(self, indices: Any) -> np.ndarray:
        return np.asarray(indices)

    def gradient(self, indices: np.ndarray) -> np.ndarray:
        if not self._on_arrays:
            for mirror in self._weights:
                mirror.follow_moves()
        self._flat.fill(0)
        self._reached: set[Any] = set()  # stacks, and parameters that autograd reached by itself
        self._logged: dict[int, float] = {}
        stats = np.zeros(len(STATS))
        stored = losses.gather(indices, *self._stored, bool(self._job.coefficients.normalize_advantage))
        size = int(min(self._block, len(indices)))
        for first in range(0, len(indices), size):
            self._accumulate(_Piece(self, indices[first : first + size], stored, first), 1 / len(indices), stats)
        for lane in range(1, self.lanes):
            self._flat[0] += self._flat[lane]
        if not self._custom:
            return stats
        self._recipe.pin_state()
        return np.append(stats, [self._logged.get(index, np.nan) for index in range(len(STATS), len(self.names))])

    def grads(self) -> list[Tensor]:
        return [self._summed]

    def apply(self) -> None:
        if self._reached != self._bound_to:
            self._bind()
        elif not self._all_compiled:
            self._hand_out_grads()
        for part in self._clipped:
            adam.clip(part, float(self._job.phase.max_grad_norm))
        if self._on_arrays:
            for compiled in self._on_arrays:
                compiled.step_arrays()
        else:
            for optimizer in self._optimizers:
                optimizer.step()

    def finish(self) -> None:
        for optimizer in self._on_arrays:
            for mirror in optimizer.mirrors:
                mirror.copy_out()
        self._on_arrays = []

    @cached_property
    def old_actor(self) -> Passes:
        return Passes(self.mlp.crew, Stack(self.mlp.actor, weights=self.networks.old_weights.of))

    def _accumulate(self, piece: _Piece, share: float, stats: np.ndarray) -> None:
        numbers, head = self._job.coefficients, self.mlp.head
        n, d_scores, d_values = len(piece.features), None, None
        found: dict[str, np.ndarray] = {}
        if self._has_actor_terms:
            scores = piece.scores()
            d_scores = np.empty_like(scores)
            clipped, with_entropy = "surrogate" in self._compiled, "entropy" in self._compiled
            losses.actor_loss(
                piece.table, piece.first, scores, clipped, numbers.clip_range, with_entropy, numbers.ent_coef,
                share, d_scores, stats,
            )  # fmt: skip
        if "value" in self._compiled:
            values = piece.values()
            d_values = self.critic.d_outputs[:n]
            limit = math.inf if numbers.clip_range_vf is None else numbers.clip_range_vf
            losses.critic_loss(piece.table, piece.first, values, limit, numbers.vf_coef, share, d_values, stats)
        if self._custom:
            found = self._differentiate(piece, share * n, stats)
            for row, name in enumerate(("log_prob", "entropy")):
                if name in found:
                    d_scores = np.zeros_like(piece.scores()) if d_scores is None else d_scores
                    d_scores[row] += found[name]
            if "values" in found:
                total = found["values"].reshape(-1, 1) + (0 if d_values is None else d_values)
                d_values = self.critic.d_outputs[:n] = total
        if d_scores is not None:
            heads.chain(head.kind, piece.slopes, d_scores, self.actor.d_outputs[:n], self._d_log_std)
            self._reached.add(head)
        if "outputs" in found:
            self.actor.d_outputs[:n] = found["outputs"] + (0 if d_scores is None else self.actor.d_outputs[:n])
        reached = ((self.actor, d_scores is not None or "outputs" in found), (self.critic, d_values is not None))
        if stacks := tuple([stack for stack, has_gradient in reached if has_gradient and stack.trained]):
            self.passes[stacks].run(BACKWARD, piece.features, piece.lanes)
            self._reached.update(stacks)

    def _differentiate(self, piece: _Piece, share: float, stats: np.ndarray) -> dict[str, np.ndarray]:
        """The variant's terms. Returns their gradient by the name of the output that they read."""
        batch = Batch(piece, self._coefficients)
        terms = self._recipe.losses(batch, self._custom)
        loss = weighted_sum(terms, batch)
        stats[LOSS] += share * loss.item()
        for term in terms.keys() & STAT_OF_TERM:
            stats[STAT_OF_TERM[term]] += share * terms[term].item()
        for index, value in logged_by_index(self.names, batch, terms).items():
            self._logged[index] = self._logged.get(index, 0.0) + share * value.item()
        inputs = [*piece.leaves.values(), *self._trained]
        if not loss.requires_grad or not inputs:
            return {}
        grads = torch.autograd.grad(loss if math.isclose(share, 1) else loss * share, inputs, allow_unused=True)
        for parameter, grad in zip(self._trained, grads[len(piece.leaves) :], strict=True):
            if grad is not None:
                self._grads[parameter] += grad
                self._reached.add(parameter)
                self.reached_networks |= any(
                    parameter is own for own in (*self.actor.parameters, *self.critic.parameters)
                )
        pairs = zip(piece.leaves, grads, strict=False)
        return {name: grad.contiguous().numpy() for name, grad in pairs if grad is not None}

    def _bind(self) -> None:
        """As under autograd, a parameter that the loss does not reach has no gradient, and takes no step."""
        reached = set(self._reached)
        for stack in reached & {self.actor, self.critic}:
            reached.update(stack.parameters)
        if self.mlp.head in reached:
            reached.add(self.mlp.head.log_std)
        self._stepped = {parameter: grad for parameter, grad in self._grads.items() if parameter in reached}
        self._hand_out_grads()
        self._optimizers = [adam.compile_optimizer(optimizer, self._stepped) for optimizer in self._job.optimizers]
        self._bound_to = self._reached
        compiled = [optimizer for optimizer in self._optimizers if isinstance(optimizer, adam.CompiledAdam)]
        self._all_compiled = len(compiled) == len(self._optimizers)
        if self._all_compiled and not self._custom:
            for mirror in self._weights:
                mirror.follow_moves()
            mirrors = [*self._weights, *(mirror for optimizer in compiled for mirror in optimizer.mirrors)]
            self._on_arrays = [] if any(mirror.elsewhere for mirror in mirrors) else compiled

    def _hand_out_grads(self) -> None:
        """Each `grad` is a new tensor over the kernels' memory, so that sharing it moves nothing that they use."""
        for optimizer in self._job.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    reached = parameter in self._stepped
                    parameter.grad = torch.from_numpy(self._grad_arrays[parameter]) if reached else None


class _Piece:
    """A block of a minibatch. It is a variant's `Source`, and runs a network outside the phase when asked."""

    def __init__(self, stepper: KernelStepper, indices: np.ndarray, table: np.ndarray, first: int) -> None:
        self._stepper = stepper
        self.table = table
        self.first = first
        self._observations = tree_map(lambda leaf: leaf.take(indices, axis=0), stepper.observations)
        self._actions = stepper.actions.take(indices, axis=0)
        self.features = stepper.mlp.encode(self._observations)
        self.leaves: dict[str, Tensor] = {}
        self._scores: np.ndarray | None = None
        self.lanes = min(stepper.lanes, lanes_for(len(indices)))
        self._done: tuple[Stack, ...] = stepper.needed
        if self._done:
            stepper.passes[self._done].run(FORWARD, self.features, self.lanes)

    def scores(self) -> np.ndarray:
        if self._scores is None:
            head = self._stepper.mlp.head
            self.outputs = self._outputs_of(self._stepper.actor)
            self._scores = np.empty((2, len(self.features)), np.float32)
            self.slopes = np.empty((2, *self.outputs.shape), np.float32)
            heads.score(
                head.kind, head.bounds, self.outputs, head.log_std_array(), self._actions, self._scores, self.slopes
            )
        return self._scores

    def values(self) -> np.ndarray:
        return self._outputs_of(self._stepper.critic)

    def stored(self, name: str) -> Tree:
        if name == "observations":
            return tree_map(torch.tensor, self._observations)
        if name == "actions":
            actions = torch.from_numpy(self._actions)
            return actions.long().flatten() if self._stepper.networks.discrete_actions else actions
        return torch.from_numpy(self.table[losses.STORED.index(name), self.first : self.first + len(self.features)])

    def actor(self) -> tuple[Tensor, Tensor]:
        return self._leaf("log_prob", self.scores()[0]), self._leaf("entropy", self.scores()[1])

    def critic(self) -> Tensor:
        return self._leaf("values", self.values()[:, 0])

    def distribution(self, old: bool) -> Distribution:
        stepper = self._stepper
        head = stepper.mlp.head
        if old:
            outputs = torch.tensor(stepper.old_actor.forward(self.features))
            return head.distribution(outputs, stepper.networks.old_weights.of.get(head.log_std, head.log_std))
        self.scores()
        with torch.enable_grad():
            return head.distribution(self._leaf("outputs", self.outputs), head.log_std)

    def policy(self) -> ActorCriticPolicy:
        self._stepper.reached_networks = True
        return self._stepper.networks.policy

    def _outputs_of(self, stack: Stack) -> np.ndarray:
        if stack not in self._done:
            self._done += (stack,)
            self._stepper.passes[stack,].run(FORWARD, self.features, self.lanes)
        return stack.outputs[: len(self.features)]

    def _leaf(self, name: str, array: np.ndarray) -> Tensor:
        if name not in self.leaves:
            self.leaves[name] = torch.from_numpy(array).requires_grad_()
        return self.leaves[name]
