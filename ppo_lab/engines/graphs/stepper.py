"""The captured minibatch step: one graph for the gradient, and one to clip and apply it.

The cut between them is where `target_kl` decides.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ppo_lab.core.engine import Job
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.samples import cycled
from ppo_lab.core.trees import leaves
from ppo_lab.engines.graphs import optimizers
from ppo_lab.engines.graphs.audit import Work, audit
from ppo_lab.engines.graphs.gradient import CapturableStepper
from ppo_lab.engines.graphs.graph import Graph
from ppo_lab.engines.graphs.shelf import Shelf
from ppo_lab.engines.optimizer_state import require_cleared_gradients


class GraphStepper:
    """Serves a phase from update to update, for as long as `fits` holds."""

    def __init__(self, job: Job, shelf: Shelf, recipe: Recipe, micro_batch_size: int | None) -> None:
        require_cleared_gradients(job)
        self._shelf = shelf
        self._recipe = recipe
        self._eager = CapturableStepper(job, shelf.networks, recipe, micro_batch_size)
        self._steps: dict[int, _Step] = {}
        self._marks: list[Any] = []
        if recipe.custom_terms:
            _ = shelf.networks.old_weights  # made outside of any capture
        self.names = self._eager.names

    def audit(self) -> None:
        """Look for hazards without capturing."""
        audit(self._gradient_work(self.order(self._eager.job.samples.indices)), self._shelf.backend)

    def fits(self, job: Job) -> bool:
        """Whether the job has the storage and the optimizer settings that were captured."""
        return _marks(job) == self._marks

    def graph_with_users_code(self, job: Job) -> Graph | None:
        """A gradient graph of this phase, or None if no layer or loss term in it is the user's."""
        if not job.phase.terms & self._recipe.custom_terms and self._shelf.networks.stock:
            return None
        return next(iter(self._steps.values())).gradient

    def start(self, job: Job) -> None:
        """Take up a job's numbers, and capture the sizes of minibatch that are new, before any step is taken."""
        self._eager.follow(job)
        size, total = job.samples.minibatches(job.phase.batch_size)
        for needed in dict.fromkeys((size, total % size or size)):
            if needed not in self._steps:
                indices = self.order(cycled(job.samples.indices, needed)).clone()
                with torch.enable_grad():
                    self._steps[needed] = _Step(self._gradient_work(indices), indices, self._eager, job, self._shelf)
                self._marks = _marks(job)  # a capture makes the optimizer's state
            self._steps[needed].follow_rates()
        self._bound: _Step | None = None

    def order(self, indices: Any) -> Tensor:
        return self._eager.order(indices)

    def gradient(self, indices: Tensor) -> Tensor:
        step = self._steps[len(indices)]
        if step is not self._bound:
            self._bound = step
            step.bind_grads()
        step.indices.copy_(indices)
        step.gradient.replay()
        return step.gradient.outputs[0].clone()

    def grads(self) -> list[Tensor]:
        return self._eager.grads()

    def apply(self) -> None:
        assert self._bound is not None
        self._bound.apply()

    def finish(self) -> None:
        """Each step has already written to the tensors themselves."""

    def _gradient_work(self, indices: Tensor) -> Work:
        def gradient() -> list[Tensor]:
            return [self._eager.gradient(indices), *self._eager.grads()]

        work = self._shelf.work(gradient, *self._recipe.parts, *self._recipe.modules())

        def setting() -> AbstractContextManager[Any]:
            if self._shelf.backend.device.type == "cuda":
                _renew_gradient_accumulators([*self._shelf.networks.policy.parameters(), *self._recipe.parameters()])
            return work.setting()

        return replace(work, setting=setting)


class _Step:
    """Both graphs for one size of minibatch. An optimizer that cannot be captured steps after them."""

    def __init__(self, work: Work, indices: Tensor, eager: CapturableStepper, job: Job, shelf: Shelf) -> None:
        self.indices = indices
        self.gradient = shelf.capture(work, "update")  # its self-check leaves real gradients for the next one's
        self._grads = {parameter: parameter.grad for parameter in eager.trained if parameter.grad is not None}
        groups = (group for optimizer in job.optimizers for group in optimizer.param_groups)
        self._bindings = [(parameter, self._grads.get(parameter)) for group in groups for parameter in group["params"]]
        device = shelf.backend.device
        captured = [optimizer for optimizer in job.optimizers if optimizers.can_capture(optimizer)]
        self._twins = [optimizers.FusedTwin(optimizer, self._grads, device) for optimizer in captured]
        self._uncaptured = [optimizer for optimizer in job.optimizers if optimizer not in captured]
        self.follow_rates()

        @torch.no_grad()
        def apply() -> list[Tensor]:
            eager.clip()
            for twin in self._twins:
                twin.step()
            return []

        self._apply = shelf.capture(shelf.work(apply), "update") if self._grads else None

    def follow_rates(self) -> None:
        for twin in self._twins:
            twin.follow_rates()

    def bind_grads(self) -> None:
        for parameter, grad in self._bindings:
            if parameter.grad is not grad:
                parameter.grad = grad

    def apply(self) -> None:
        if self._apply is not None:
            self._apply.replay()
        for optimizer in self._uncaptured:
            optimizer.step()


def _renew_gradient_accumulators(parameters: Iterable[Tensor]) -> None:
    """Make autograd forget the stream on which each parameter was last used.

    The node that accumulates a parameter's gradient runs on the stream where it was made, and lives as long as any
    graph that leads to it: a loss from pre-training, say, or gSDE's noise. On the default stream it breaks a capture.
    Torch makes a new node when a parameter's dtype changes, so change it and change it back.
    """
    for parameter in parameters:
        if parameter.requires_grad:
            data = parameter.data
            parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
            parameter.data = data


def _marks(job: Job) -> list[Any]:
    samples = job.samples
    stored = (*leaves(samples.observations), samples.actions, samples.values, samples.log_probs, samples.advantages)
    return [
        list(map(Tensor.data_ptr, (*stored, samples.returns, *job.phase.parameters))),
        [parameter.requires_grad for parameter in job.phase.parameters],
        list(map(id, job.phase.clip_apart)),
        [optimizers.fingerprint(optimizer) for optimizer in job.optimizers],
    ]
