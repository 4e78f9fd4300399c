"""Choosing the engine for each stage, and choosing again when the policy changes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor
from torch.optim import Optimizer

from ppo_lab.core.engine import Acted, Engine, Job, Stepper
from ppo_lab.core.errors import NeedsRealData, Unsuited, UsageError, describe
from ppo_lab.core.networks import Networks
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.samples import Rollout
from ppo_lab.core.simulator import Rig
from ppo_lab.core.trees import Tree
from ppo_lab.engines.allocator import keep_freed_memory
from ppo_lab.engines.critic_probe import why_critic_cannot_wait
from ppo_lab.engines.eager import EagerEngine
from ppo_lab.engines.optimizer_state import is_plain
from ppo_lab.engines.watch import Watch

STAGES = ("act", "values", "update")
FASTEST = {"cuda": "cuda_graph", "cpu": "cpu_kernels"}
log = logging.getLogger("ppo_lab")


@dataclass(frozen=True)
class Request:
    """What the user asks of the engines."""

    policy: ActorCriticPolicy
    engine: str
    batch_values: bool
    micro_batch_size: int | None
    precision: str
    n_envs: int
    max_rows: int
    rollout_bytes: int
    device_note: str


class Engines:
    """Implements `Team`. Under `auto`, a stage that its fast engine turns down goes to `eager`."""

    def __init__(
        self, recipe: Recipe, request: Callable[[], Request], stand_in_jobs: Callable[[Networks], Sequence[Job]]
    ) -> None:
        self._recipe = recipe
        self._request = request
        self._stand_in_jobs = stand_in_jobs
        self._never_defer: str | None = None
        self._observed: Tree = None
        self._told: set[str] = set()
        self._choose()

    @property
    def names(self) -> dict[str, str]:
        return {stage: engine.name for stage, engine in self._by_stage.items()}

    @property
    def wants_resident_rollout(self) -> bool:
        return self._by_stage["update"].name in ("cuda_graph", "rehearsal")

    def line(self) -> str:
        """Which engines run, and why."""
        stages = ", ".join(f"{stage}={name}" for stage, name in self.names.items())
        why = self._reason_text() or ("as asked" if self._asked.engine != "auto" else "the fastest that fit")
        return f"Engines on {self.networks.device}: {stages} ({why}{self._asked.device_note})"

    def announce(self, say: Callable[[str], None] | None = None) -> None:
        """Give the choice once, and again whenever there is a new reason for a slower engine."""
        news = {"", *self.reasons.values()} - self._told
        if news:
            self._told |= news
            (say or (log.warning if any(news) else log.info))(self.line())

    def follow_changes(self) -> None:
        if self._watch is None or self._request() != self._asked or self._watch.changed():
            self._choose()

    def start_rollout(self) -> None:
        self.follow_changes()
        self.announce()
        if self.networks.policy.training and self.defers_values and not self.networks.stock:
            self.stop_deferring("a callback collects with the policy in training mode")
        for engine in dict.fromkeys(self._by_stage.values()):
            engine.start_rollout()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold what the engines need of the process while a stage runs."""
        with ExitStack() as stack:
            if "cpu_kernels" in self.names.values():
                from ppo_lab.engines.kernels.blas import single_threaded

                stack.enter_context(single_threaded())
            yield

    def refresh(self, policy: ActorCriticPolicy) -> bool:
        plain = self.networks.opaque or (self._by_stage["act"] is self._eager and not self.defers_values)
        if policy is self._asked.policy and self._watch and (plain or not self._watch.changed()):
            return False
        self._choose()
        self.announce()
        return True

    def repeat_trials(self, observe: Callable[[], Tree]) -> None:
        """Try the user's networks once more, on the real observations that `observe` gives.

        Made-up ones may have failed, or may have missed a branch that real ones take.
        """
        networks = self.networks
        if networks.wants_observations:
            self._observed = observe()
            self._choose()
        elif self._observed is None and self.defers_values and not networks.stock:
            networks.observed = self._observed = observe()
            if (reason := why_critic_cannot_wait(networks)) is not None:
                self.stop_deferring(reason)

    def stop_deferring(self, reason: str) -> None:
        self._never_defer = reason
        self._choose()
        self.announce()

    def act(self, observations: Tree) -> Acted:
        try:
            return self._by_stage["act"].act(observations, self._values_with_acting)
        except Unsuited as reason:
            return self._fall_back("act", reason).act(observations, self._values_with_acting)

    def roll(self, rig: Rig) -> bool:
        self._call("act", lambda engine: engine.roll(rig, self._values_with_acting))
        return self._values_with_acting

    def check_rig(self, rig: Rig) -> None:
        try:
            self._by_stage["act"].check_rig(rig, self._values_with_acting)
        except Unsuited as reason:
            self._rule_out("act", reason)

    def values(self, observations: Tree) -> Tensor:
        return self._call("values", lambda engine: engine.values(observations))

    def advantages(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        if not self._recipe.replaces("advantages"):
            advantages = self._call("values", lambda engine: engine.advantages(rollout))
            return advantages, advantages + rollout.values
        device = self.networks.device
        moved: Any = {
            name: value.to(device, copy=True) for name, value in vars(rollout).items() if torch.is_tensor(value)
        }
        with torch.no_grad():
            result = self._recipe.decider("advantages").advantages(replace(rollout, **moved))
        self._recipe.pin_state()
        shape = rollout.values.shape
        if not isinstance(result, tuple) or [getattr(part, "shape", None) for part in result] != [shape, shape]:
            raise UsageError(f"advantages of {self._recipe.name} must return two tensors of shape {tuple(shape)}.")
        return torch.as_tensor(result[0]).float(), torch.as_tensor(result[1]).float()

    def update_runs_users_code(self, optimizers: Sequence[Optimizer]) -> bool:
        networks = self.networks
        if networks.opaque or not networks.stock or not self._recipe.is_plain_ppo:
            return True
        return not all(is_plain(optimizer, [torch.optim.Adam]) for optimizer in optimizers)

    def stepper(self, job: Job) -> Stepper:
        return self._call("update", lambda engine: engine.stepper(job))

    def _call(self, stage: str, call: Callable[[Engine], Any]) -> Any:
        try:
            return call(self._by_stage[stage])
        except Unsuited as reason:
            return call(self._fall_back(stage, reason))

    def _fall_back(self, stage: str, reason: Unsuited) -> Engine:
        self._rule_out(stage, reason)
        self.announce()
        return self._eager

    def _rule_out(self, stage: str, reason: Unsuited) -> None:
        if self._asked.engine != "auto":
            message = f"The engine {self._asked.engine} cannot run the stage {stage!r}: {reason}."
            raise UsageError(message) from reason.__cause__
        for ruled_out in (stage, "values") if stage == "act" and self._values_with_acting else (stage,):
            self._by_stage[ruled_out] = self._eager
            self.reasons[ruled_out] = str(reason)

    def _choose(self) -> None:
        self._watch: Watch | None = None  # until the choice stands
        asked = self._asked = self._request()
        networks = Networks(asked.policy, asked.precision == "bf16", asked.engine == "auto", self._observed)
        self.networks = networks
        self.chunk_rows = min(networks.chunk_rows, asked.micro_batch_size or networks.chunk_rows)
        self.reasons: dict[str, str] = {}
        self._eager = EagerEngine(networks, self._recipe, asked.micro_batch_size)
        self._plan_values()
        fast = self._fast_engine()
        self._by_stage: dict[str, Engine] = dict.fromkeys(STAGES, fast)
        jobs: Sequence[Job] = []
        with suppress(NeedsRealData):
            jobs = self._stand_in_jobs(networks)
        for stage in STAGES:
            try:
                self._by_stage[stage].check(stage, jobs)
            except Unsuited as reason:
                self._rule_out(stage, reason)
            except NeedsRealData:
                pass  # an engine tries each function again, on real data, before it uses it
            except UsageError:
                raise
            except Exception as error:
                self._rule_out(stage, Unsuited(f"setting up the engine failed with {describe(error)}"))
        if asked.engine == "auto" and networks.device.type == "cpu" and self._by_stage["update"] is self._eager:
            keep_freed_memory()
        self._watch = Watch(asked.policy)
        fast.start_rollout()  # another thread may have moved a storage just before the watch began

    def _plan_values(self) -> None:
        networks, self.defers_values = self.networks, False
        if self._asked.batch_values:
            try:
                obstacle = networks.opaque or self._never_defer or why_critic_cannot_wait(networks)
            except NeedsRealData:
                networks.wants_observations = True
            else:
                self.defers_values = obstacle is None
                if obstacle is not None and not networks.opaque:
                    self.reasons["batch_values"] = obstacle
        # Batching would run a shared trunk twice.
        self._values_with_acting = not self.defers_values or networks.shares_weights

    def _fast_engine(self) -> Engine:
        asked, networks = self._asked, self.networks
        name = FASTEST.get(networks.device.type, "eager") if asked.engine == "auto" else asked.engine
        if name == "eager":
            return self._eager
        if name == "cpu_kernels":
            from ppo_lab.engines.kernels.engine import KernelEngine

            return KernelEngine(networks, self._recipe, asked.micro_batch_size)
        from ppo_lab.engines.graphs.engine import GraphEngine, Sizes

        sizes = Sizes(
            asked.n_envs,
            asked.max_rows,
            self.chunk_rows,
            asked.micro_batch_size,
            asked.rollout_bytes,
            self.defers_values,
        )
        return GraphEngine(name, networks, self._recipe, sizes, self._values_with_acting, asked.engine == "auto")

    def _reason_text(self) -> str:
        stages: dict[str, list[str]] = {}
        for stage, reason in self.reasons.items():
            stages.setdefault(reason, []).append("values come with acting" if stage == "batch_values" else stage)
        return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in stages.items())
