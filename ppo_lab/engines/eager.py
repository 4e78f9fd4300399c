"""The eager engine: plain torch. The graph engines capture these functions, and are tested against them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor
from torch.distributions import Distribution

from ppo_lab.core import distributions, maths
from ppo_lab.core.batch import Batch, Coefficients
from ppo_lab.core.devices import upload
from ppo_lab.core.engine import CLIP_FRACTION, KL, LOSS, STAT_OF_TERM, STATS, Acted, Job, Stepper
from ppo_lab.core.networks import Networks, reachable
from ppo_lab.core.phase import ACTOR_TERMS
from ppo_lab.core.recipe import Recipe, weighted_sum
from ppo_lab.core.samples import Rollout, Samples
from ppo_lab.core.simulator import Rig
from ppo_lab.core.trees import Tree, tree_map


class EagerEngine:
    name = "eager"

    def __init__(self, networks: Networks, recipe: Recipe, micro_batch_size: int | None) -> None:
        self._networks = networks
        self._recipe = recipe
        self._micro_batch_size = micro_batch_size

    def check(self, stage: str, jobs: Sequence[Job]) -> None:
        """It runs anything."""

    def check_rig(self, rig: Rig, with_values: bool) -> None:
        """It runs anything."""

    def start_rollout(self) -> None:
        """It remembers nothing that could go stale."""

    @torch.no_grad()
    def act(self, observations: Tree, with_values: bool) -> Acted:
        tensors = tree_map(lambda leaf: torch.as_tensor(leaf, device=self._networks.device), observations)
        actions, log_probs, values = self._networks.act(tensors, with_values)
        return Acted(actions.cpu().numpy(), log_probs.cpu().numpy(), None if values is None else values.cpu().numpy())

    @torch.no_grad()
    def values(self, observations: Tree) -> Tensor:
        return self._networks.values(tree_map(lambda leaf: leaf.to(self._networks.device), observations))

    @torch.no_grad()
    def roll(self, rig: Rig, with_values: bool) -> None:
        rig.advance(*self._networks.act(rig.observations, with_values))

    def advantages(self, rollout: Rollout) -> Tensor:
        if rollout.rewards.device.type != "cpu":
            return maths.gae(**vars(rollout))
        rewards, values, next_values, dones = (
            part.numpy() for part in (rollout.rewards, rollout.values, rollout.next_values, rollout.dones)
        )
        return torch.from_numpy(
            maths.gae_by_rows(rewards, values, next_values, dones, rollout.gamma, rollout.gae_lambda)
        )

    def stepper(self, job: Job) -> Stepper:
        return TorchStepper(job, self._networks, self._recipe, self._micro_batch_size)


class Knobs:
    """A job's numbers as 0-dim float64 tensors, which `set` changes in place."""

    def __init__(self, device: torch.device) -> None:
        self._vector = torch.zeros(7, dtype=torch.float64, device=device)
        *self._coefficients, self.max_grad_norm = self._vector.unbind()

    def set(self, job: Job) -> Coefficients[Tensor]:
        given = vars(job.coefficients).values()
        numbers = [float(value or 0.0) for value in (*given, job.phase.max_grad_norm)]
        self._vector.copy_(upload(torch.tensor(numbers, dtype=torch.float64), self._vector.device))
        pairs = zip(given, self._coefficients, strict=True)
        return Coefficients(*(None if value is None else knob for value, knob in pairs))  # type: ignore[arg-type]


class TorchStepper:
    """The minibatch step through autograd, with SB3's operators in SB3's order."""

    def __init__(self, job: Job, networks: Networks, recipe: Recipe, micro_batch_size: int | None) -> None:
        self.names = list(STATS)
        self.job = job
        self.trained = [parameter for parameter in job.phase.parameters if parameter.requires_grad]
        self._networks = networks
        self._recipe = recipe
        self._micro_batch_size = micro_batch_size
        self._knobs = Knobs(networks.device)
        self._coefficients = self._knobs.set(job)
        self._max_grad_norm = self._knobs.max_grad_norm
        self._absent = torch.full((), torch.nan, dtype=torch.float32, device=networks.device)
        self._clip_groups = job.phase.clip_groups()
        in_phase = set(job.phase.parameters)
        self._trains_all = in_phase.issuperset((*networks.policy.parameters(), *recipe.parameters()))
        self._trains_trunk = bool(networks.opaque) or in_phase.issuperset(
            networks.policy.features_extractor.parameters()
        )

    def order(self, indices: Any) -> Tensor:
        return upload(torch.as_tensor(indices), self.job.samples.actions.device)

    def gradient(self, indices: Tensor) -> Tensor:
        for optimizer in self.job.optimizers:
            optimizer.zero_grad()
        advantages = self._normalized(self.job.samples.advantages.index_select(0, indices).to(self._networks.device))
        size = self._micro_batch_size or len(indices)
        stats: dict[int, Tensor] = {}
        for piece, advantage in zip(indices.split(size), advantages.split(size), strict=True):
            share = len(piece) / len(indices)
            for index, value in self._accumulate(piece, advantage, share).items():
                stats[index] = value if share == 1 else stats.get(index, 0) + share * value
        self._recipe.pin_state()
        return torch.stack([stats.get(index, self._absent).float() for index in range(len(self.names))])

    def reached_by_value_loss_alone(self) -> set[Tensor]:
        """The phase's parameters that the value loss depends on, and no other term. Tried on one minibatch."""
        samples, phase = self.job.samples, self.job.phase
        indices = self.order(samples.indices[: min(phase.batch_size, self._micro_batch_size or phase.batch_size)])
        with self._recipe.untouched(self._networks), torch.enable_grad():
            advantage = samples.advantages.index_select(0, indices).to(self._networks.device)
            losses = self._recipe.losses(self._batch(indices, advantage), phase.terms)
            reached = {term: reachable(loss, self.trained) for term, loss in losses.items()}
        return reached.pop("value").difference(*reached.values())

    def grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.trained if parameter.grad is not None]

    def apply(self) -> None:
        self.clip()
        for optimizer in self.job.optimizers:
            optimizer.step()

    def finish(self) -> None:
        """Each step has already written to the tensors themselves."""

    def clip(self) -> None:
        for group in self._clip_groups:
            maths.clip_gradients([p.grad for p in group if p.grad is not None], self._max_grad_norm)

    def _normalized(self, advantages: Tensor) -> Tensor:
        return torch.where(self._coefficients.normalize_advantage != 0, maths.standardize(advantages), advantages)

    def _batch(self, indices: Tensor, advantage: Tensor) -> Batch:
        terms = self.job.phase.terms
        source = _TorchSource(self._networks, self.job.samples, indices, advantage, terms, self._trains_trunk)
        return Batch(source, self._coefficients)

    def _accumulate(self, indices: Tensor, advantage: Tensor, share: float) -> dict[int, Tensor]:
        """Add one piece's gradient. Its activations die on return."""
        terms, batch = self.job.phase.terms, self._batch(indices, advantage)
        losses = self._recipe.losses(batch, terms)
        loss = weighted_sum(losses, batch)
        if loss.requires_grad and self.trained:
            (loss if share == 1 else loss * share).backward(inputs=None if self._trains_all else self.trained)
        stats = {index: losses[term].detach() for term, index in STAT_OF_TERM.items() if term in losses}
        stats[LOSS] = loss.detach()
        if terms & ACTOR_TERMS:
            with torch.no_grad():
                log_ratio = batch.log_prob - batch.old_log_prob
                stats[KL] = maths.approx_kl(log_ratio)
                stats[CLIP_FRACTION] = ((log_ratio.exp() - 1).abs() > batch.clip_range).float().mean()
        return stats | logged_by_index(self.names, batch, losses)


def logged_by_index(names: list[str], batch: Batch, losses: dict[str, Tensor]) -> dict[int, Tensor]:
    """What a variant logged, by its place in `names`, which new ones join."""
    logged = batch._logged | ({"extra_loss": losses["extra"].detach()} if "extra" in losses else {})
    names += [name for name in logged if name not in names[len(STATS) :]]
    return {names.index(name, len(STATS)): value for name, value in logged.items()}


class _TorchSource:
    def __init__(
        self,
        networks: Networks,
        samples: Samples,
        indices: Tensor,
        advantage: Tensor,
        terms: frozenset[str],
        trains_trunk: bool,
    ) -> None:
        self._networks = networks
        self._samples = samples
        self._indices = indices
        self._trains_trunk = trains_trunk
        self._stored: dict[str, Tree] = {"advantages": advantage}
        self._actor: tuple[Tensor, Tensor] | None = None
        self._values: Tensor | None = None
        if terms & ACTOR_TERMS:
            self._evaluate(critic="value" in terms)

    def stored(self, name: str) -> Tree:
        if name not in self._stored:
            device = self._networks.device
            rows = tree_map(lambda leaf: leaf.index_select(0, self._indices).to(device), getattr(self._samples, name))
            discrete = name == "actions" and self._networks.discrete_actions
            self._stored[name] = rows.long().flatten() if discrete else rows
        return self._stored[name]

    def actor(self) -> tuple[Tensor, Tensor]:
        return self._actor or self._evaluate(critic=False)

    def critic(self) -> Tensor:
        if self._values is None and self._networks.opaque:
            self._evaluate(critic=True)
        if self._values is None:
            with torch.enable_grad():
                self._values = self._networks.values(self.stored("observations"), detach_trunk=not self._trains_trunk)
        return self._values

    def distribution(self, old: bool) -> Distribution:
        networks = self._networks
        if old:
            with networks.old_weights.standing_in():
                return distributions.from_sb3(networks.distribution(self.stored("observations")).distribution)
        self.actor()
        with torch.enable_grad():
            return distributions.from_sb3(self._inner)

    def policy(self) -> ActorCriticPolicy:
        return self._networks.policy

    def _evaluate(self, critic: bool) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():  # a variant may ask first under no_grad, and then again for its loss
            log_prob, entropy, values = self._networks.evaluate(
                self.stored("observations"), self.stored("actions"), critic
            )
        self._inner: Any = getattr(self._networks.policy.action_dist, "distribution", None)
        self._values = self._values if values is None else values
        self._actor = log_prob, entropy
        return self._actor
