"""Picks the engine for each stage, and picks again when the policy or a setting changes."""

import logging
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from ppo_lab.capture.budget import RecaptureBudget
from ppo_lab.capture.guard import Guard
from ppo_lab.engines.interface import (
    ActingSeries,
    ActOutput,
    DeviceStep,
    Engine,
    EngineContext,
    PhaseInputs,
    UpdateStep,
)
from ppo_lab.engines.table import ENGINES, STAGES, candidates
from ppo_lab.errors import Disagreement, NeedsRealData, UnsupportedError, UsageError, describe
from ppo_lab.maths import GaeInputs
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.policy.batching import UnchangedCritic, can_batch_values
from ppo_lab.policy.recurrent import actor_critic_of
from ppo_lab.utils.trees import Tree
from ppo_lab.variant.combined import CombinedVariant

log = logging.getLogger("ppo_lab")


@dataclass(frozen=True)
class Request:
    """The model's attributes on which the choice depends."""

    policy: ActorCriticPolicy
    engine: str
    batch_values: bool
    micro_batch_size: int | None
    precision: str
    action_masks: bool
    n_envs: int
    max_steps: int
    rollout_bytes: int
    batch_size: int = field(compare=False)


@contextmanager
def _all_running(engines: Sequence[Engine]) -> Iterator[None]:
    with ExitStack() as stack:
        for engine in engines:
            stack.enter_context(engine.running())
        yield


class EngineSelector:
    """Owns a model's engines, and forwards each call to the engine of its stage.

    Under `engine="auto"`, a stage that an engine refuses goes to the next in `table.ENGINES`. Under a named engine,
    the user gets an error. A stage whose graph has disagreed with plain torch goes to `eager` for good.
    Call `select` before anything else.
    """

    networks: ActorCritic
    context: EngineContext
    reasons: dict[str, str]
    """Why a stage runs on a slower engine."""

    def __init__(
        self,
        variant: CombinedVariant,
        read_policy: Callable[[], ActorCriticPolicy],
        read_request: Callable[[], Request],
        trial_inputs: Callable[[ActorCritic], Sequence[PhaseInputs]],
        device_note: str,
    ) -> None:
        """`trial_inputs` makes an update's inputs from made-up samples, for the engines to try."""
        self._variant = variant
        self._read_policy, self._read_request = read_policy, read_request
        self._make_trial_inputs = trial_inputs
        self._device_note = device_note
        self._policy: Guard | None = None  # None until a choice has succeeded
        self._budget = RecaptureBudget()
        self._has_run = False  # since the latest choice
        self._disagreements: dict[str, str] = {}  # by stage
        self._was_watched = False
        self._real_observations: Tree = None
        self._announced: set[str] = set()

    @property
    def names(self) -> dict[str, str]:
        """The name of each stage's engine."""
        return {stage: names[0] for stage, names in self._candidates.items()}

    @property
    def storage_device(self) -> torch.device | None:
        """The device on which the update's engine needs a copy of the rollout, if it needs one."""
        return self.networks.device if self._by_stage["update"].needs_device_storage else None

    def networks_of(self, policy: ActorCriticPolicy) -> ActorCritic:
        """The engines' `ActorCritic`, or a new one if no engines have been chosen for this policy."""
        is_chosen = self._policy is not None and self.networks.policy is policy
        return self.networks if is_chosen else actor_critic_of(policy)

    def announce(self, say: Callable[[str], None] | None = None) -> None:
        """Say which engines run: once, and again for each new reason to use a slower one. By default it is logged."""
        if news := {"", *self.reasons.values()} - self._announced:
            self._announced |= news
            stages = ", ".join(f"{stage}={name}" for stage, name in self.names.items())
            why = self._reason_text() or ("the fastest that fit" if self.context.automatic else "as asked")
            line = f"Engines on {self.networks.device}: {stages} ({why}{self._device_note})"
            (say or (log.warning if any(news) else log.info))(line)

    def select(self) -> None:
        """Choose the engines, unless the policy and the settings are those of the last choice."""
        if self._policy is None or self._read_request() != self._request or self._policy.changed():
            self._choose()

    def start_rollout(self, is_watched: bool) -> None:
        self._budget.next_round()
        if is_watched and not self._was_watched:
            self._was_watched, self._policy = True, None
        self.select()
        self.announce()
        self._has_run = True
        for engine in dict.fromkeys(self._by_stage.values()):
            engine.start_rollout()
        if self._critic is not None:
            self._critic.start_rollout()

    def end_rollout(self) -> None:
        """Raise if values that were left until now would be those of another critic."""
        if self._critic is not None:
            self._critic.end_rollout()

    def follow_changes(self) -> None:
        """A quicker `select`, for use after each step of a rollout that `is_watched`."""
        assert self._policy is not None
        unaffected = self._by_stage["act"].follows_policy and self._by_stage["values"].follows_policy
        if self._read_policy() is not self._request.policy or (not unaffected and self._policy.changed()):
            self._choose()
            self.announce()
            self._has_run = True

    def start_update(self, observe: Callable[[], Tree]) -> None:
        """`observe` returns a few of the rollout's observations.

        The first time, a policy of the user's class is tried again on those. Made-up observations may have made it
        fail, or may have missed a branch that real ones take.
        """
        self.select()
        if self.networks.needs_real_observations:
            self._real_observations = observe()
            self._choose()
        self.announce()
        self._has_run = True

    def running(self) -> AbstractContextManager[Any]:
        """Enter `Engine.running` of every engine in use."""
        first, *others = dict.fromkeys(self._by_stage.values())
        return _all_running([first, *others]) if others else first.running()

    def act(self, observations: Tree) -> ActOutput:
        try:  # this is `_call` written out, since it runs at every step
            return self._by_stage["act"].act(observations)
        except UnsupportedError as reason:
            self.refuse("act", reason)
        return self.act(observations)

    def check_rollout_step(self, device_step: DeviceStep) -> None:
        try:
            self._by_stage["act"].check_rollout_step(device_step)
        except UnsupportedError as reason:
            self._refuse("act", reason)

    def rollout_step(self, device_step: DeviceStep) -> None:
        self._call("act", lambda engine: engine.rollout_step(device_step))

    def acting_series(self, like: Any, steps: int, draws_ahead: bool) -> ActingSeries | None:
        return self._by_stage["act"].acting_series(like, steps, draws_ahead)

    def rollout_steps(self, device_step: DeviceStep, steps: int) -> Iterator[int]:
        try:
            yield from self._by_stage["act"].rollout_steps(device_step, steps)
        except UnsupportedError as reason:
            self.refuse("act", reason)

    def values(self, observations: Tree) -> Tensor:
        return self._call("values", lambda engine: engine.values(observations))

    def advantages(self, rollout: GaeInputs) -> Tensor:
        return self._call("values", lambda engine: engine.advantages(rollout))

    def update_step(self, inputs: PhaseInputs) -> UpdateStep:
        return self._call("update", lambda engine: engine.update_step(inputs))

    def refuse(self, stage: str, reason: UnsupportedError) -> None:
        """Hand a stage to another engine in the middle of training, and say so."""
        if isinstance(reason, Disagreement):
            self._by_stage[stage].release()  # so the other stages' graphs are captured again, and checked as new ones
        self._refuse(stage, reason)
        self.announce()

    def _call(self, stage: str, call: Callable[[Engine], Any]) -> Any:
        try:
            return call(self._by_stage[stage])
        except UnsupportedError as reason:
            self.refuse(stage, reason)
        return self._call(stage, call)

    def _choose(self) -> None:
        if self._has_run:  # so there may be graphs, which are lost
            self._budget.spend()
        self._policy, self.reasons, self._has_run = None, {}, False
        request = self._request = self._read_request()
        automatic = request.engine == "auto"
        bf16 = request.precision == "bf16"
        # On a CPU, our compiler chooses the layouts.
        channels_last = automatic and bf16 if request.policy.device.type == "cpu" else request.engine != "eager"
        networks = actor_critic_of(request.policy, bf16, channels_last, self._real_observations, request.action_masks)
        if self._variant.heads is not None and networks.heads is not self._variant.heads:
            raise UsageError(f"The variant {self._variant.name} was set up with another policy. Make a new model.")
        self.networks = networks
        runs_other_code = self._was_watched or self._variant.has_users_heads
        defers = request.batch_values and not runs_other_code and can_batch_values(networks)
        self._critic = UnchangedCritic(networks) if defers else None
        self.context = EngineContext(
            networks,
            self._variant,
            automatic,
            request.n_envs,
            request.batch_size,
            request.max_steps,
            request.rollout_bytes,
            request.micro_batch_size,
            chunk_size=min(networks.chunk_size, request.micro_batch_size or networks.chunk_size),
            is_watched=self._was_watched,
            defers_values=defers,
            # Later, a shared trunk or an LSTM would run a second time.
            values_with_acting=not defers or bool(networks.lstm_state_shape) or networks.shares_weights,
            budget=self._budget,
        )
        self._trial_inputs: Sequence[PhaseInputs] = []
        with suppress(NeedsRealData):
            self._trial_inputs = self._make_trial_inputs(networks)
        self._candidates = {stage: candidates(request.engine, networks.device.type, stage) for stage in STAGES}
        if automatic:
            self._candidates |= {stage: ["eager"] for stage in self._disagreements}
            self.reasons |= self._disagreements
        self._engines: dict[str, Engine] = {}
        self._by_stage: dict[str, Engine] = {}
        for stage in STAGES:
            self._try_first_candidate(stage)
        self._policy = networks.guard()

    def _try_first_candidate(self, stage: str) -> None:
        name = self._candidates[stage][0]
        try:
            if name not in self._engines:
                self._engines[name] = pkgutil.resolve_name(ENGINES[name].path)(self.context)
            self._by_stage[stage] = self._engines[name]
            self._engines[name].check(stage, self._trial_inputs)
        except UnsupportedError as reason:
            self._refuse(stage, reason)
        except NeedsRealData:
            pass  # the engine tries its functions again on real data, before it uses them
        except UsageError:
            raise
        except Exception as error:
            self._refuse(stage, UnsupportedError(f"setting up the engine failed with {describe(error)}"))

    def _refuse(self, stage: str, reason: UnsupportedError) -> None:
        """Hand a stage to its next engine, or raise if there is none."""
        name, *others = self._candidates[stage]
        if not others:
            raise UsageError(f"The engine {name} cannot run the stage {stage!r}: {reason}.") from reason.__cause__
        for affected in (stage, "values") if stage == "act" and self.context.values_with_acting else (stage,):
            if self._candidates[affected][0] == name:
                del self._candidates[affected][0]
                if isinstance(reason, Disagreement):
                    self._candidates[affected], self._disagreements[affected] = ["eager"], str(reason)
                self.reasons[affected] = str(reason)
                self._try_first_candidate(affected)

    def _reason_text(self) -> str:
        stages: dict[str, list[str]] = {}
        for stage, reason in self.reasons.items():
            stages.setdefault(reason, []).append(stage)
        return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in stages.items())
